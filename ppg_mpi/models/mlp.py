"""The encoder for vector observations."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from ppg_mpi.models.init import normed

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "tanh": torch.tanh,
    "relu": torch.relu,
    "elu": nn.functional.elu,
    "silu": nn.functional.silu,
}


class MlpEncoder(nn.Module):
    """Linear layers, each followed by the activation. Images are flattened, and uint8 is divided by 255.

    Args:
        obs_shape: The shape of one observation.
        hidden_sizes: The width of each layer. The last width is the encoder's `outsize`.
        activation: A key of ACTIVATIONS.
    """

    def __init__(
        self, obs_shape: Sequence[int], hidden_sizes: Sequence[int], activation: str = "tanh"
    ) -> None:
        super().__init__()
        sizes = [math.prod(obs_shape), *hidden_sizes]
        self.layers = nn.ModuleList(normed(nn.Linear(a, b), 1.0) for a, b in pairwise(sizes))
        self.outsize = sizes[-1]
        self.activation = activation

    def forward(self, obs: Tensor) -> Tensor:
        """Map (N, ...) observations to (N, outsize) features."""
        features = obs.flatten(1)
        if features.dtype == torch.uint8:
            features = features / 255
        for layer in self.layers:
            features = ACTIVATIONS[self.activation](layer(features))
        return features
