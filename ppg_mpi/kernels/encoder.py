"""The IMPALA encoder's stacks on the fused CPU kernel. The C code trusts what this file checks."""

import ctypes
import math
import threading
import weakref
from collections.abc import Sequence
from ctypes import c_int, c_int32, c_int64, c_void_p
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from ppg_mpi.kernels import library
from ppg_mpi.kernels.buffers import BufferPool, aligned_zeros

_MAX_STACKS = 8  # As in plan.h.
_CONVS_PER_STACK = 5
# These keep every offset that the C code holds in an int far below 2**31.
_MAX_SIDE = 2048
_MAX_CHANNELS = 2048
_MAX_FRAME_BYTES = 2**24


def why_not_covered(obs_shape: Sequence[int], chans: Sequence[int]) -> str | None:
    """Why the kernel cannot run an encoder of this shape; None if it can."""
    if len(obs_shape) != 3 or not chans or min(*obs_shape, *chans) < 1:
        return f"the kernel needs (height, width, channels) frames and a stack, not {obs_shape} and {chans}"
    if len(chans) > _MAX_STACKS:
        return f"the kernel covers up to {_MAX_STACKS} stacks, not {len(chans)}"
    if max(obs_shape[2], *chans) > _MAX_CHANNELS:
        return f"the kernel covers up to {_MAX_CHANNELS} channels, not {max(obs_shape[2], *chans)}"
    if max(obs_shape[:2]) > _MAX_SIDE or math.prod(obs_shape) > _MAX_FRAME_BYTES:
        return f"the kernel covers frames up to {_MAX_SIDE} pixels a side and 16 MiB, not {tuple(obs_shape)}"
    return library.why_unavailable()


class _Layout:
    """The C functions and the buffers for one shape and instruction set. Equal encoders share them."""

    def __init__(self, obs_shape: tuple[int, ...], chans: tuple[int, ...], isa: str) -> None:
        self.shape = (c_int32 * (4 + _MAX_STACKS))(*obs_shape, len(chans), *chans)
        sizes = (c_int64 * 3)()
        library.function("encoder_sizes", None, c_void_p, c_void_p, isa=isa)(self.shape, sizes)
        self.packed_bytes, self.scratch_bytes, self.record_bytes = sizes
        self.scratches, self.tapes = BufferPool(), BufferPool()
        batch = [c_void_p, c_int64, *[c_void_p] * 5]
        self.refresh = library.function("encoder_refresh", None, *[c_void_p] * 3, c_int, isa=isa)
        self.forward = library.function("encoder_forward", None, *batch, c_int, isa=isa)
        self.backward = library.function("encoder_backward", None, *batch, c_void_p, c_int, isa=isa)


_layouts: weakref.WeakValueDictionary[tuple[Any, ...], _Layout] = weakref.WeakValueDictionary()


def _addresses(tensors: Sequence[Tensor]) -> ctypes.Array[c_void_p]:
    return (c_void_p * len(tensors))(*[tensor.data_ptr() for tensor in tensors])


class FusedStacks:
    """Maps uint8 frames to the last stack's output, (N, channels, height, width).

    It keeps the transformed weights, so each encoder should have its own.
    """

    def __init__(self, obs_shape: tuple[int, ...], chans: tuple[int, ...]) -> None:
        if reason := why_not_covered(obs_shape, chans):
            raise Unsupported(reason)
        self._obs_shape, self._chans = obs_shape, chans
        height, width, inputs = obs_shape
        self._weight_shapes: list[tuple[int, ...]] = []
        for channels in chans:
            for _ in range(_CONVS_PER_STACK):
                self._weight_shapes += [(channels, inputs, 3, 3), (channels,)]
                inputs = channels
            height, width = (height + 1) // 2, (width + 1) // 2
        self._map_shape = (inputs, height, width)
        key = (obs_shape, chans, library.instruction_set())
        self._layout = _layouts.get(key) or _layouts.setdefault(key, _Layout(*key))
        self._packed = torch.from_numpy(aligned_zeros(self._layout.packed_bytes))
        self._packed_lock = threading.Lock()  # ctypes releases the interpreter's lock.

    def __call__(self, frames: Tensor, weights: Sequence[Tensor]) -> Tensor:
        """`weights` has each convolution's weight and bias in turn. Raises Unsupported before any work."""
        self._check(frames, weights)
        frames, weights = frames.contiguous(), [weight.contiguous() for weight in weights]
        if torch.is_grad_enabled() and any(weight.requires_grad for weight in weights):
            return _Differentiable.apply(self, frames, *weights)
        return self._forward(frames, weights, None)

    def _check(self, frames: Tensor, weights: Sequence[Tensor]) -> None:
        if not _is_plain(frames, torch.uint8) or frames.shape[1:] != self._obs_shape:
            raise Unsupported(f"it takes uint8 {self._obs_shape} frames on the CPU, not {_describe(frames)}")
        for weight, shape in zip(weights, self._weight_shapes, strict=True):
            if not _is_plain(weight, torch.float32) or weight.shape != shape:
                raise Unsupported(f"it takes a float32 {shape} weight on the CPU, not {_describe(weight)}")

    def _forward(self, frames: Tensor, weights: Sequence[Tensor], tape: Tensor | None) -> Tensor:
        maps = torch.empty(len(frames), *self._map_shape, dtype=torch.float32, device="cpu")
        self._run(self._layout.forward, frames, weights, maps, None if tape is None else tape.data_ptr())
        return maps

    def _backward(
        self, frames: Tensor, weights: Sequence[Tensor], tape: Tensor, d_maps: Tensor
    ) -> list[Tensor]:
        # `.data` can be swapped between the passes without autograd noticing.
        self._check(frames, weights)
        weights = [weight.contiguous() for weight in weights]
        gradients = [torch.empty_like(weight) for weight in weights]
        self._run(
            self._layout.backward,
            frames,
            weights,
            d_maps.contiguous(),
            tape.data_ptr(),
            _addresses(gradients),
        )
        return gradients

    def _run(
        self, function: Any, frames: Tensor, weights: Sequence[Tensor], maps: Tensor, *more: Any
    ) -> None:
        layout, packed = self._layout, self._packed.data_ptr()
        threads = max(1, min(torch.get_num_threads(), len(frames)))
        scratch = layout.scratches.borrow(threads * layout.scratch_bytes)
        with self._packed_lock:
            layout.refresh(layout.shape, _addresses(weights), packed, threads)
            function(
                layout.shape,
                len(frames),
                frames.data_ptr(),
                maps.data_ptr(),
                packed,
                scratch.data_ptr(),
                *more,
                threads,
            )


class Unsupported(ValueError):
    """The kernel cannot take these tensors."""


def _is_plain(tensor: Tensor, dtype: torch.dtype) -> bool:
    """Subclasses, such as fake and distributed tensors, may have no memory behind their pointer."""
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.dtype is dtype
        and tensor.is_cpu
        and tensor.layout is torch.strided
    )


def _describe(tensor: Tensor | None) -> str:
    if tensor is None:
        return "None"
    return f"a {type(tensor).__name__} of {tensor.dtype} and shape {tuple(tensor.shape)} on {tensor.device}"


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stacks: FusedStacks, frames: Tensor, *weights: Tensor) -> Tensor:
        tape = stacks._layout.tapes.borrow(len(frames) * stacks._layout.record_bytes)
        ctx.stacks = stacks
        # Saved like any tensor, the tape lives exactly as long as a backward pass may still need it.
        ctx.save_for_backward(frames, tape, *weights)
        return stacks._forward(frames, weights, tape)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_maps: Tensor) -> tuple[Tensor | None, ...]:
        frames, tape, *weights = ctx.saved_tensors
        return None, None, *ctx.stacks._backward(frames, weights, tape, d_maps)
