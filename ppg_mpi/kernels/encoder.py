"""Runs the IMPALA encoder on the fused CPU kernel, with input checks and an autograd function."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ppg_mpi.kernels import library
from ppg_mpi.kernels.encoder_calls import MAX_STACKS, EncoderCalls, LastAction, Pooling, Stacks, Tensors

# Up to _MAX_SIDE and _MAX_CHANNELS, every offset that the C encoder holds in an int stays below 2**31.
_MAX_SIDE = 512
_MAX_CHANNELS = 1024


class Unsupported(ValueError):
    """The kernel does not support this input. The error comes before any work, and says why."""


def why_not_covered(obs_shape: Sequence[int], chans: Sequence[int]) -> str | None:
    """Return the reason why the kernel cannot run an encoder of this shape, or None if it can."""
    if len(obs_shape) != 3 or not chans or min(*obs_shape, *chans) < 1:
        return f"the kernel needs (height, width, channels) frames and a stack, not {obs_shape} and {chans}"
    if len(chans) > MAX_STACKS:
        return f"the kernel covers up to {MAX_STACKS} stacks, not {len(chans)}"
    if max(obs_shape[2], *chans) > _MAX_CHANNELS:
        return f"the kernel covers up to {_MAX_CHANNELS} channels, not {max(obs_shape[2], *chans)}"
    if max(obs_shape[:2]) > _MAX_SIDE:
        return f"the kernel covers frames up to {_MAX_SIDE} pixels a side, not {tuple(obs_shape)}"
    if reason := library.why_unavailable():
        return reason
    # `instruction_set` raises for a bad PPG_MPI_ISA variable, which should stop a run before its first step.
    library.instruction_set()
    return None


class Trace(NamedTuple):
    """A forward pass's result, and the tensors that the backward pass needs."""

    features: Tensor
    frames: Tensor
    x: Tensor  # `x` is the input of the encoder's dense layer.
    tape: Any  # `tape` holds the activations for the backward pass, or None if no gradient is needed.
    maps: Any  # `maps` is the last feature map, or None unless the encoder uses max pooling over it.


class FusedEncoder:
    """Maps uint8 frames to features with the fused kernel.

    An instance caches transformed convolution weights, so each encoder module should have its own.

    Args:
        stacks: The shape of the convolutional part.
        outsize: The number of features.
        pool: Whether the last feature map is averaged over its pixels, instead of flattened.
        peaks: Whether each channel's maximum is used as well as its mean.
    """

    def __init__(self, stacks: Stacks, outsize: int, pool: bool, peaks: bool) -> None:
        obs_shape, stride, chans, blocks = stacks
        if reason := why_not_covered(obs_shape, chans):
            raise Unsupported(reason)
        if stride not in (1, 2):
            raise Unsupported(f"the fused encoder's kernel covers strides of 1 and 2, not {stride}")
        if not set(blocks) <= {0, 1, 2}:
            raise Unsupported(f"the fused encoder's kernel covers up to 2 blocks a stack, not {blocks}")
        height, width, inputs = obs_shape
        height = math.ceil(height / stride)
        width = math.ceil(width / stride)
        self._weight_shapes: list[tuple[int, ...]] = []
        for channels, count in zip(chans, blocks, strict=True):
            for _ in range(1 + 2 * count):
                self._weight_shapes += [(channels, inputs, 3, 3), (channels,)]
                inputs = channels
            height = (height + 1) // 2
            width = (width + 1) // 2
        # Without pooling, treat every entry of the last feature map as a channel with one pixel.
        self.map_shape = (inputs, height * width) if pool else (inputs * height * width, 1)
        self._pooling = Pooling(*self.map_shape, peaks, outsize)
        self._weight_shapes += [(outsize, self.map_shape[0] * (1 + peaks)), (outsize,)]
        self._obs_shape = obs_shape
        self._calls = EncoderCalls(stacks)

    def __call__(
        self, frames: Tensor, weights: Sequence[Tensor], last_action: LastAction | None = None
    ) -> tuple[Tensor, Any]:
        """Encode a batch of frames, with autograd support.

        Args:
            frames: A uint8 tensor of shape (frames, height, width, channels).
            weights: Each layer's weight and then its bias, in the order of the layers.
            last_action: An optional embedding of the previous action.

        Returns:
            The features, (frames, outsize), and the last feature map, which is None without `peaks`.
        """
        one_hot, table = last_action or (None, None)
        inputs = one_hot, table, *weights
        if torch.is_grad_enabled() and any(getattr(one, "requires_grad", False) for one in inputs):
            return _FusedPass.apply(self, frames, *inputs)
        trace = self.forward(frames, self.checked(weights), differentiable=False, last_action=last_action)
        return trace.features, trace.maps

    def checked(self, weights: Sequence[Tensor]) -> Tensors:
        """Return the weights in the form that C reads.

        Raise Unsupported for a wrong shape, dtype or device.
        """
        if len(weights) != len(self._weight_shapes):
            raise Unsupported(
                f"the fused encoder's kernel takes {len(self._weight_shapes)} weights and "
                f"biases, not {len(weights)}"
            )
        for weight, shape in zip(weights, self._weight_shapes, strict=True):
            if not is_plain(weight, torch.float32) or weight.shape != shape:
                raise Unsupported(
                    f"the fused encoder's kernel takes a float32 {shape} weight on the CPU, "
                    f"not {_describe(weight)}"
                )
        return Tensors([weight.contiguous() for weight in weights])

    def forward(
        self, frames: Tensor, weights: Tensors, differentiable: bool, last_action: LastAction | None = None
    ) -> Trace:
        """Run the forward pass without autograd. With `differentiable`, save what `backward` needs."""
        frames = self._checked_frames(frames)
        count = frames.shape[0]
        tape = self._calls.borrow_tape(count) if differentiable else None
        if last_action:
            last_action = self._checked_last_action(last_action, count)
        maps = weights.dense.new_empty(count, *self.map_shape)
        self._calls.stacks_forward(frames, weights, tape, maps)
        x, features = self._calls.features_forward(self._pooling, maps, weights, last_action)
        return Trace(features, frames, x, tape, maps if self._pooling.peaks else None)

    def backward(
        self, trace: Trace, weights: Tensors, d_y: Tensor, gradients: Tensors, d_map: Tensor | None = None
    ) -> None:
        """Run the backward pass without autograd.

        Args:
            trace: The result of a differentiable `forward`.
            weights: The weights that `forward` used.
            d_y: The gradient of the features before their ReLU, (frames, outsize).
            gradients: The tensors that receive the weights' gradients.
            d_map: An optional additional gradient of `trace.maps`.
        """
        _, frames, x, tape, maps = trace
        floats = [tensor for tensor in (d_y, x, maps, d_map) if tensor is not None]
        if not (all(is_plain(tensor, torch.float32) for tensor in floats) and is_plain(tape, torch.uint8)):
            raise Unsupported("the fused encoder's backward pass needs plain CPU tensors; use kernel='torch'")
        x = x.contiguous()
        maps, d_map = (None if tensor is None else tensor.contiguous() for tensor in (maps, d_map))
        torch.sum(d_y, 0, out=gradients.bias)
        d_x = self._calls.dense_backward(x, weights.dense, d_y.contiguous(), gradients.dense)
        d_maps = self._calls.pool_gradient(self._pooling, maps, x, d_x, d_map)
        self._calls.stacks_backward(self._checked_frames(frames), weights, tape, d_maps, gradients)

    def _checked_last_action(self, last_action: LastAction, count: int) -> LastAction:
        actions = last_action.table.shape[0]
        for tensor, shape in zip(
            last_action, [(count, actions), (actions, self._pooling.outputs)], strict=True
        ):
            if not is_plain(tensor, torch.float32) or tensor.shape != shape:
                raise Unsupported(
                    f"in the fused encoder, the last action needs float32 {shape} on the CPU, "
                    f"not {_describe(tensor)}"
                )
        return LastAction(last_action.one_hot.contiguous(), last_action.table.contiguous())

    def _checked_frames(self, frames: Tensor) -> Tensor:
        if not is_plain(frames, torch.uint8) or frames.shape[1:] != self._obs_shape:
            raise Unsupported(
                f"the fused encoder's kernel takes uint8 {self._obs_shape} frames on the CPU, "
                f"not {_describe(frames)}"
            )
        return frames.contiguous()


class _FusedPass(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, encoder: FusedEncoder, frames: Tensor, one_hot: Any, table: Any, *weights: Tensor
    ) -> tuple[Tensor, Any]:
        last_action = None if table is None else LastAction(one_hot, table)
        trace = encoder.forward(
            frames, encoder.checked(weights), differentiable=True, last_action=last_action
        )
        ctx.encoder = encoder
        ctx.set_materialize_grads(False)
        # save_for_backward keeps the C kernel's activations alive exactly as long as a
        # backward pass may need them.
        ctx.save_for_backward(one_hot, table, *trace._replace(frames=frames), *weights)
        return trace.features, trace.maps

    @staticmethod
    def backward(ctx: Any, d_y: Tensor | None, d_map: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_second_gradients("fused encoder")
        one_hot, table, *saved = ctx.saved_tensors
        count = len(Trace._fields)
        # The backward pass checks the weights again, because autograd does not notice if
        # their `.data` was swapped.
        trace = Trace(*saved[:count])
        weights = ctx.encoder.checked(saved[count:])
        gradients = [weight.new_empty(weight.shape) for weight in saved[count:]]
        d_y = torch.zeros_like(trace.features) if d_y is None else _relu_backward(d_y, trace.features)
        ctx.encoder.backward(trace, weights, d_y, Tensors(gradients), d_map)
        d_one_hot = d_y @ table.T if ctx.needs_input_grad[2] else None
        d_table = one_hot.T @ d_y if ctx.needs_input_grad[3] else None
        return None, None, d_one_hot, d_table, *gradients


def refuse_second_gradients(kernel: str) -> None:
    """Raise an error if a kernel's backward pass is run with create_graph=True.

    Torch's `once_differentiable` misses some such cases, whose second derivatives would silently be zero.
    """
    if torch.is_grad_enabled():
        raise RuntimeError(
            f"The {kernel} has no gradients of gradients, which create_graph=True asks for. "
            "Set kernel='torch'."
        )


def _relu_backward(gradient: Tensor, output: Tensor) -> Tensor:
    return torch.ops.aten.threshold_backward.default(gradient, output, 0)


def is_plain(tensor: Tensor, dtype: torch.dtype) -> bool:
    """Return whether C can read the tensor. Subclasses, such as fake tensors, may have no memory."""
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
