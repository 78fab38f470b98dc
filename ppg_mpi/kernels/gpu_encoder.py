"""The IMPALA encoder's stacks on a GPU, as one autograd function each over the kernels of conv_triton.py."""

import functools
import importlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

# One program of a kernel computes all channels of its pixels. With more than MOST_CHANNELS, the arithmetic
# matters more than the memory traffic, and cuDNN is left to do it.
MOST_CHANNELS = 64
MOST_VALUES = 2**31 - 2**24  # The kernels index a map with 32 bits, and a last tile reaches past its end.

_precision: ContextVar[str | None] = ContextVar("precision of the GPU encoder", default=None)


@contextmanager
def using(precision: str | None) -> Iterator[None]:
    """Let encoders use the kernels within the block, in "float32", "tf32" or "bf16". None turns them off.

    Only the trainer does so, after checking its model. Anywhere else an encoder on a GPU is plain torch, on
    which hooks, second derivatives and export work as usual.
    """
    token = _precision.set(precision)
    try:
        yield
    finally:
        _precision.reset(token)


def takes(frames: Tensor, chans: Sequence[int]) -> bool:
    """Whether the kernels are in use, and can encode these frames in stacks of these widths."""
    if not frames.is_cuda or frames.dtype != torch.uint8 or torch.compiler.is_compiling():
        return False
    most_values = frames.shape[:3].numel() * max(frames.shape[3], *chans)
    return _precision.get() is not None and 0 < most_values <= MOST_VALUES


def stack(maps: Tensor, weights: Sequence[Tensor], stride: int) -> Tensor:
    """Run a convolution, a max pool and some residual blocks, within a `using` block.

    Args:
        maps: (N, height, width, channels), uint8 frames or the result of the stack before.
        weights: The weight and the bias of each convolution, in order.
        stride: The stride of the first convolution. It may be 2 only for frames, which need no gradient.

    Returns:
        The (N, height, width, channels) result.
    """
    return _Stack.apply(maps.contiguous(), stride, _precision.get(), *weights)


@functools.cache
def _kernels() -> Any:
    return importlib.import_module("ppg_mpi.kernels.conv_triton")


class _Stack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, maps: Tensor, stride: int, precision: str, *weights: Tensor) -> Tensor:
        kernels = _kernels()
        entered = kernels.convolve(maps, *weights[:2], precision, stride=stride)
        x, places = kernels.pool(entered)
        inputs = [maps]
        for first in range(2, len(weights), 4):
            hidden = kernels.convolve(x, *weights[first : first + 2], precision, relu=True)
            inputs += x, hidden
            x = kernels.convolve(hidden, *weights[first + 2 : first + 4], precision, relu=True, add=x)
        ctx.save_for_backward(places, *inputs, *weights[::2])
        ctx.settings = stride, precision, entered.shape
        return x

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        kernels = _kernels()
        stride, precision, entered_shape = ctx.settings
        places, *saved = ctx.saved_tensors
        count = len(saved) // 2
        # `layers` holds each convolution's input and weight.
        layers = list(zip(saved[:count], saved[count:], strict=True))
        gradient = gradient.contiguous()
        found: list[Tensor] = []
        while len(layers) > 1:
            hidden, second = layers.pop()
            x, first = layers.pop()
            found[:0] = kernels.weight_gradients(hidden, gradient, precision, relu=True)
            of_hidden = kernels.input_gradient(gradient, second, precision, gate=hidden)
            found[:0] = kernels.weight_gradients(x, of_hidden, precision, relu=True)
            gradient = kernels.input_gradient(of_hidden, first, precision, gate=x, add=gradient)
        maps, entry = layers.pop()
        gradient = kernels.pool_gradient(gradient, places, entered_shape)
        found[:0] = kernels.weight_gradients(maps, gradient, precision, stride=stride)
        of_maps = kernels.input_gradient(gradient, entry, precision) if ctx.needs_input_grad[0] else None
        return of_maps, None, None, *found
