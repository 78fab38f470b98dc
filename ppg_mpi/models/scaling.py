"""Scaling between an environment's own units and values near 1, with which a network learns best."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


class ObsNormalizer(nn.Module):
    """Standardises observations. The statistics are buffers, so they are saved with the weights.

    A feature that has hardly varied so far must not become huge when it first does. With `clips`, the result
    is therefore clipped to [-10, 10]. Without it, as in models of version 1, the standard deviation is at
    least 0.02, which has the drawback of hiding smaller signals.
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
        """Whether the statistics have left their initial values of mean 0 and standard deviation 1."""
        return bool(self.mean.any() or (self.std != 1).any())

    def set(self, mean: Tensor, std: Tensor) -> None:
        """Replace the statistics. Both tensors have one entry for each feature."""
        self.mean.copy_(mean)
        if self.limit == math.inf:
            self.std.copy_(std.clamp(min=0.02))
        else:
            # A feature counts as constant, and is not scaled, if its standard deviation is within rounding
            # error (of float32 around the mean, or of float64 around 0).
            rounding = (2.5e-7 * mean.abs()).clamp(min=1e-12)
            self.std.copy_(torch.where(std > rounding, std, 1.0))

    def forward(self, obs: Tensor) -> Tensor:
        scaled = (obs - self.mean) / self.std
        return scaled if self.limit == math.inf else scaled.clamp(-self.limit, self.limit)


class ActionScale(nn.Module):
    """Shifts and scales a policy's Gaussian, so that it starts centred in the bounds and spans them.

    Args:
        centers: For each continuous action, the value that a network output of 0 stands for.
        scales: For each continuous action, the size of one network unit in the environment's units.
        choices: The number of logits that precede the Gaussian in the policy's output. They stay unchanged.
    """

    factor: Tensor
    offset: Tensor

    def __init__(self, centers: np.ndarray, scales: np.ndarray, choices: int) -> None:
        super().__init__()
        self.log_volume = float(np.log(scales).sum())
        factor = np.concatenate([np.ones(choices), scales, np.ones_like(scales)])
        offset = np.concatenate([np.zeros(choices), centers, np.log(scales)])
        # `factor` and `offset` are not saved with the weights, since they follow from the action space.
        self.register_buffer("factor", torch.tensor(factor, dtype=torch.float32), persistent=False)
        self.register_buffer("offset", torch.tensor(offset, dtype=torch.float32), persistent=False)

    def forward(self, policy: Tensor) -> Tensor:
        """Convert a (..., P) policy output from the network's units to the environment's."""
        return torch.addcmul(self.offset, policy, self.factor)

    def undo(self, action: Tensor) -> Tensor:
        """Convert actions to the network's units. The actions must have no discrete part."""
        size = action.shape[-1]
        return (action - self.offset[:size]) / self.factor[:size]


class ScaledImages(nn.Module):
    """Wraps an image encoder, and scales its input and its output.

    Args:
        encoder: The image encoder.
        brightest: The largest pixel value by the observation space, if that is not the usual 255 (1 for
            floats). Images are then stretched to the usual range. 0 leaves them unchanged.
        standardize: Whether to apply layer normalisation to the features. They can grow into the hundreds,
            which would saturate a tanh or a recurrent gate that follows.
        compress: Whether to take the signed logarithm of the pixels and subtract nine tenths of each image's
            mean. This suits a space that gives no scale, such as depths in millimetres: it brings any image
            to a level of about 1 or less, and loses no information.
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
        """Encode (N, height, width, channels) images. The keywords in `more` go to the encoder.

        With `with_map=True`, return the encoder's last feature map after the features.
        """
        if self.compress:
            images = images.sign() * images.abs().log1p()
            images = images - 0.9 * images.mean((1, 2), keepdim=True)
        elif self.brightest and images.dtype == torch.uint8:
            # The rescaled images stay uint8, because the fused encoder takes only uint8 frames.
            images = images.clamp(max=int(self.brightest)) * (255 // int(self.brightest))
        elif self.brightest:
            images = images / self.brightest
        if more.get("with_map"):
            features, last_map = self.encoder(images, **more)
            return self._standardized(features), last_map
        return self._standardized(self.encoder(images, **more))

    def _standardized(self, features: Tensor) -> Tensor:
        return nn.functional.layer_norm(features, features.shape[1:]) if self.standardize else features
