"""Between an environment's own units and those near 1, in which a network learns."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


class ObsNormalizer(nn.Module):
    """Standardises observations. The statistics are buffers, so they are saved with the weights.

    A feature that has hardly varied so far must not explode when it first does. So the result is clipped;
    or, in a model of version 1, no spread counts as less than 0.02, which hides smaller signals.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, size: int, clips: bool = True) -> None:
        super().__init__()
        self.limit = 10.0 if clips else math.inf
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("std", torch.ones(size))

    @property
    def is_fitted(self) -> bool:
        return bool(self.mean.any() or (self.std != 1).any())

    def set(self, mean: Tensor, std: Tensor) -> None:
        self.mean.copy_(mean)
        if self.limit == math.inf:
            self.std.copy_(std.clamp(min=0.02))
        else:
            # Less than this is the rounding of float32 around the mean, or of float64 around 0.
            rounding = (2.5e-7 * mean.abs()).clamp(min=1e-12)
            self.std.copy_(torch.where(std > rounding, std, 1.0))

    def forward(self, obs: Tensor) -> Tensor:
        scaled = (obs - self.mean) / self.std
        return scaled if self.limit == math.inf else scaled.clamp(-self.limit, self.limit)


class ActionScale(nn.Module):
    """Moves and stretches a policy's Gaussian, so that it begins in the middle of its bounds and spans them.

    `choices` logits come before the Gaussian in the policy's output, and stay as they are.
    """

    factor: Tensor
    offset: Tensor

    def __init__(self, centers: np.ndarray, scales: np.ndarray, choices: int) -> None:
        super().__init__()
        self.log_volume = float(np.log(scales).sum())
        factor = np.concatenate([np.ones(choices), scales, np.ones_like(scales)])
        offset = np.concatenate([np.zeros(choices), centers, np.log(scales)])
        # Not saved, since they follow from the action space.
        self.register_buffer("factor", torch.tensor(factor, dtype=torch.float32), persistent=False)
        self.register_buffer("offset", torch.tensor(offset, dtype=torch.float32), persistent=False)

    def forward(self, policy: Tensor) -> Tensor:
        return torch.addcmul(self.offset, policy, self.factor)

    def undo(self, action: Tensor) -> Tensor:
        """For actions that are all continuous."""
        size = action.shape[-1]
        return (action - self.offset[:size]) / self.factor[:size]


class ScaledImages(nn.Module):
    """An image encoder, with the things that it does not do by itself.

    It stretches images whose space says that their `brightest` value is not 255 (for floats, 1). And it can
    `standardize` the features, which grow into the hundreds and would saturate a tanh or a gate after it.

    Where the space gives no scale, as for depths in millimetres, it can `compress` the values: it takes their
    logarithm, and then nine tenths of the picture's mean away. Any picture then has a level of 1 or less,
    and nothing is lost.
    """

    def __init__(
        self, encoder: nn.Module, brightest: float, standardize: bool, compress: bool = False
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self.brightest = brightest
        self.standardize = standardize
        self.compress = compress
        self.outsize = encoder.outsize

    def forward(self, images: Tensor, **more: Any) -> Any:
        """`more` goes to the encoder. With `with_map`, that returns its last map after its features."""
        if self.compress:
            images = images.sign() * images.abs().log1p()
            images = images - 0.9 * images.mean((1, 2), keepdim=True)
        elif self.brightest and images.dtype == torch.uint8:
            # Still as bytes, which the fused encoder takes.
            images = images.clamp(max=int(self.brightest)) * (255 // int(self.brightest))
        elif self.brightest:
            images = images / self.brightest
        if more.get("with_map"):
            features, last_map = self.encoder(images, **more)
            return self._standardized(features), last_map
        return self._standardized(self.encoder(images, **more))

    def _standardized(self, features: Tensor) -> Tensor:
        return nn.functional.layer_norm(features, features.shape[1:]) if self.standardize else features
