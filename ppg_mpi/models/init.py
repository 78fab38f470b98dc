"""Weight initialisation."""

from typing import TypeVar

import torch
from torch import nn

Layer = TypeVar("Layer", nn.Linear, nn.Conv2d)


def normed(layer: Layer, norm: float) -> Layer:
    """Rescale each output unit's weights to this L2 norm, and zero the bias."""
    with torch.no_grad():
        unit_dims = tuple(range(1, layer.weight.ndim))
        layer.weight *= norm / torch.linalg.vector_norm(layer.weight, dim=unit_dims, keepdim=True)
        if layer.bias is not None:
            layer.bias.zero_()
    return layer
