"""Weight initialisation.

A model on torch's meta device is built only to count its weights. Arithmetic on that device would import
torch's compiler, which takes a second or two, so these functions leave such weights as they are.
"""

from typing import TypeVar

import torch
from torch import Tensor, nn

Layer = TypeVar("Layer", nn.Linear, nn.Conv2d)


def normed(layer: Layer, norm: float) -> Layer:
    """Rescale each output unit's weights to this L2 norm, and zero the bias."""
    rescale(layer.weight, norm)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


@torch.no_grad()
def rescale(weight: Tensor, norm: float) -> None:
    """Rescale each output unit's weights to this L2 norm, in place."""
    if not weight.is_meta:
        weight *= norm / torch.linalg.vector_norm(weight, dim=tuple(range(1, weight.ndim)), keepdim=True)


@torch.no_grad()
def make_unit_rows(weight: Tensor) -> None:
    """Rescale each row of a matrix to an L2 norm of 1, in place."""
    if not weight.is_meta:
        weight /= torch.linalg.vector_norm(weight, dim=1, keepdim=True)


def more_columns(layer: nn.Linear, count: int, norm: float) -> nn.Parameter:
    """Return new (count, out_features) weights, with which a layer can read `count` extra inputs.

    The entries have the same scale as those of a layer that `normed` has initialised with `norm`.
    """
    if layer.weight.is_meta:
        return nn.Parameter(torch.empty(count, layer.out_features))
    return nn.Parameter(torch.randn(count, layer.out_features) * norm / layer.in_features**0.5)
