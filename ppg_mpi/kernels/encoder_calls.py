"""Thin wrappers of the encoder's C functions. They trust encoder.py to pass checked, contiguous tensors."""

import ctypes
import math
import threading
import weakref
from collections.abc import Sequence
from ctypes import c_int, c_int32, c_int64, c_void_p
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppg_mpi.kernels import library, threads
from ppg_mpi.kernels.buffers import BufferPool, aligned_zeros

MAX_STACKS = 8  # MAX_STACKS must match the limit in plan.h.
# The backward pass sums the gradient in slices of the batch. Each slice has a fixed cost for clearing its
# sums and adding them to the total, which is small beside the work on 12 frames of 64 x 64 pixels.
_SLICE_FRAMES = 12
_SLICE_PIXELS = 12 * 64 * 64
_MOST_SLICES = 32


class Stacks(NamedTuple):
    """The shape of an encoder's convolutional part."""

    obs_shape: tuple[int, ...]
    stride: int
    chans: tuple[int, ...]
    blocks: tuple[int, ...]  # `blocks` holds the number of residual blocks in each stack: 0, 1 or 2.


class LastAction(NamedTuple):
    """An embedding of the previous action: `one_hot @ table` is added to the features before their ReLU."""

    one_hot: Tensor  # `one_hot` has the shape (frames, actions).
    table: Tensor  # `table` has the shape (actions, features).


class Pooling(ctypes.Structure):
    """How the last feature map is pooled. `places` is its pixel count, and `peaks` adds channel maxima."""

    _fields_ = tuple((name, c_int64) for name in ("channels", "places", "peaks", "outputs"))


class _Layout:
    """The C functions and buffer pools for one shape and instruction set, shared by all such encoders."""

    def __init__(self, stacks: Stacks, isa: str) -> None:
        unused = (0,) * (MAX_STACKS - len(stacks.chans))
        self.shape = (c_int32 * (5 + 2 * MAX_STACKS))(
            *stacks.obs_shape, stacks.stride, len(stacks.chans), *stacks.chans, *unused, *stacks.blocks
        )
        sizes = (c_int64 * 4)()
        library.function("encoder_sizes", None, c_void_p, c_void_p, isa=isa)(self.shape, sizes)
        self.packed_bytes, self.scratch_bytes, self.record_bytes, self.sums_bytes = sizes
        self.scratches = BufferPool()
        self.tapes = BufferPool()
        self.sums = BufferPool()
        pixels = math.prod(stacks.obs_shape[:2]) / stacks.stride**2
        self.slice_frames = min(_SLICE_FRAMES, math.ceil(_SLICE_PIXELS / pixels))
        batch = [c_void_p, c_int64, *[c_void_p] * 5]
        dense = [*[c_int64] * 3, *[c_void_p] * 3]
        self.refresh = library.function("encoder_refresh", None, *[c_void_p] * 3, c_int, isa=isa)
        self.forward = library.function("encoder_forward", None, *batch, c_int, isa=isa)
        self.backward = library.function(
            "encoder_gradients", None, *batch, c_void_p, c_void_p, c_int, c_int, isa=isa
        )
        self.features_forward = library.function(
            "features_forward", None, *batch, c_void_p, c_void_p, c_int64, c_int, isa=isa
        )
        self.pool_gradient = library.function("pool_gradient", None, *batch, isa=isa)
        self.dense_backward = library.function(
            "dense_backward", None, *dense, c_void_p, c_void_p, c_int, isa=isa
        )


_layouts: weakref.WeakValueDictionary[tuple[Any, ...], _Layout] = weakref.WeakValueDictionary()


def _addresses(tensors: Sequence[Tensor | None]) -> list[int | None]:
    return [None if tensor is None else tensor.data_ptr() for tensor in tensors]


class Tensors:
    """An encoder's weights or their gradients: each layer's weight and then its bias."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        *self._of_stacks, self.dense, self.bias = tensors
        self.stacks = (c_void_p * len(self._of_stacks))(*_addresses(self._of_stacks))


def _threads(batch: Tensor) -> int:
    return max(1, min(threads.available(), batch.shape[0]))


def _count_slices(frames: int, least_frames: int) -> int:
    """Return the number of slices into which the backward pass cuts a batch.

    The slices fix the order of the gradient's sums, so their number must not depend on the thread count. It
    is a power of two, which divides evenly among common thread counts.
    """
    return min(_MOST_SLICES, 2 ** (max(1, frames // least_frames).bit_length() - 1))


class EncoderCalls:
    """The C calls for one encoder, with a cache of its transformed convolution weights."""

    def __init__(self, stacks: Stacks) -> None:
        key = (stacks, library.instruction_set())
        self._layout = _layouts.get(key) or _layouts.setdefault(key, _Layout(*key))
        self._packed = aligned_zeros(self._layout.packed_bytes)
        self._packed_address = self._packed.ctypes.data
        # The buffer of packed weights needs a lock, because ctypes releases the GIL during a call.
        self._packed_lock = threading.Lock()

    def borrow_tape(self, frames: int) -> Tensor:
        """Return a buffer for the activations that a backward pass over `frames` frames needs."""
        return self._layout.tapes.borrow(frames * self._layout.record_bytes)

    def stacks_forward(self, frames: Tensor, weights: Tensors, tape: Tensor | None, maps: Tensor) -> None:
        """Run the convolutions. Write the last feature map to `maps`, and activations to `tape` if given."""
        self._run(self._layout.forward, frames, weights, maps, None if tape is None else tape.data_ptr())

    def stacks_backward(
        self, frames: Tensor, weights: Tensors, tape: Tensor, d_maps: Tensor, gradients: Tensors
    ) -> None:
        """Backpropagate `d_maps` through the convolutions, and write their gradients to `gradients`."""
        slices = _count_slices(len(frames), self._layout.slice_frames)
        # With one thread, each batch slice's gradient is added to the total at once, so
        # two buffers are enough.
        places = min(slices, 2) if _threads(frames) == 1 else slices
        sums = self._layout.sums.borrow(places * self._layout.sums_bytes)
        more = tape.data_ptr(), gradients.stacks, sums.data_ptr(), slices
        self._run(self._layout.backward, frames, weights, d_maps, *more)

    def features_forward(
        self, pooling: Pooling, maps: Tensor, weights: Tensors, last_action: LastAction | None
    ) -> tuple[Tensor, Tensor]:
        """Return the dense layer's input and the features.

        With peaks, this applies ReLU to `maps` in place.
        """
        count = maps.shape[0]
        x = maps.new_empty(count, pooling.channels * (1 + pooling.peaks))
        y = maps.new_empty(count, pooling.outputs)
        addresses = _addresses([maps, x, weights.dense, weights.bias, *(last_action or (None, None)), y])
        options = last_action.table.shape[0] if last_action else 0
        self._layout.features_forward(ctypes.byref(pooling), count, *addresses, options, _threads(x))
        return x, y

    def pool_gradient(
        self, pooling: Pooling, maps: Tensor | None, x: Tensor, d_x: Tensor, more: Tensor | None
    ) -> Tensor:
        """Return the last feature map's gradient. `maps` and the extra gradient `more` are for peaks only."""
        d_maps = x.new_empty(len(x), pooling.channels, pooling.places)
        self._layout.pool_gradient(ctypes.byref(pooling), len(x), *_addresses([maps, x, d_x, more, d_maps]))
        return d_maps

    def dense_backward(self, x: Tensor, weight: Tensor, d_y: Tensor, d_weight: Tensor) -> Tensor:
        """Write the dense layer's weight gradient to `d_weight`, and return the gradient of its input `x`."""
        d_x = torch.empty_like(x)
        addresses = _addresses([x, weight, d_y, d_x, d_weight])
        self._layout.dense_backward(*x.shape, len(weight), *addresses, _threads(x))
        return d_x

    def _run(self, function: Any, frames: Tensor, weights: Tensors, maps: Tensor, *more: Any) -> None:
        layout = self._layout
        packed = self._packed_address
        count = _threads(frames)
        scratch = layout.scratches.take(count * layout.scratch_bytes)
        buffers = frames.data_ptr(), maps.data_ptr(), packed, scratch.address
        with self._packed_lock:
            layout.refresh(layout.shape, weights.stacks, packed, count)
            function(layout.shape, frames.shape[0], *buffers, *more, count)
        layout.scratches.give_back(scratch)
