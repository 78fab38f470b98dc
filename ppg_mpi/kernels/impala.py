"""Runs a whole IMPALA model without autograd, by chaining the encoder, head and loss kernels."""

import ctypes
from collections.abc import Mapping, Sequence
from ctypes import c_double, c_float, c_int64, c_void_p
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ppg_mpi.kernels import library
from ppg_mpi.kernels.encoder import FusedEncoder, Trace
from ppg_mpi.kernels.encoder_calls import LastAction, Tensors
from ppg_mpi.kernels.mlp import (
    WITH_CHANGE,
    WITH_POLICY,
    WITH_VALUE,
    HeadCalls,
    Linear,
    LossSettings,
    Rollout,
    Sums,
    checked,
)


class EncoderWeights(NamedTuple):
    """One encoder's kernel and parameters."""

    kernel: FusedEncoder
    weights: Sequence[Tensor]  # `weights` lists each layer's weight and then its bias, layer by layer.
    # `of_last_action` is the previous action's embedding table, of shape (actions, features), or None.
    of_last_action: Tensor | None


class _Tower(NamedTuple):
    kernel: FusedEncoder
    weights: Tensors
    gradients: Tensors | None  # `gradients` is None if all of the encoder's weights are frozen.
    of_last_action: Tensor | None


class _ChangeHead(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in ("actions", "channels", "places")),
        *((name, c_void_p) for name in ("weight", "bias", "d_weight", "d_bias")),
    )


class ImpalaCalls(HeadCalls):
    """The forward and backward passes of an IMPALA model.

    Args:
        encoders: One shared encoder, or the policy's and then the value function's.
        heads: The policy, value and auxiliary value heads.
        change_head: The head that predicts which pixels an action changes, if there is one.
        log_std: A Gaussian policy's log standard deviations, or None for a categorical policy.
        detach: Whether the value loss is kept from training the encoder.
        places: For some parameters, the tensors into which their gradients are written.
    """

    def __init__(
        self,
        encoders: Sequence[EncoderWeights],
        heads: Sequence[Linear],
        change_head: Linear | None,
        log_std: Tensor | None,
        detach: bool,
        places: Mapping[Tensor, Tensor],
    ) -> None:
        super().__init__(heads, log_std, len(encoders) == 2, detach)
        self._towers = [self._tower(encoder, places) for encoder in encoders]
        self._value_head = heads[1]
        self._change_head = None
        if change_head:
            channels, map_places = encoders[0].kernel.map_shape
            layer = self._layer(change_head, channels, self._actions + 1)
            addresses = layer.weight, layer.bias, layer.d_weight, layer.d_bias
            self._change_head = _ChangeHead(self._actions, channels, map_places, *addresses)
            self._change_errors = torch.empty(map_places, dtype=torch.float32)
            kinds = c_void_p, c_int64, *[c_void_p] * 4, c_float, c_void_p, c_void_p
            self._change_loss = library.function("change_loss", c_double, *kinds)
        self._make_scratch()

    def _tower(self, encoder: EncoderWeights, places: Mapping[Tensor, Tensor]) -> _Tower:
        kernel, weights, of_last_action = encoder
        own = kernel.checked(weights)
        if len(weights[-1]) != self._features:
            raise ValueError("the heads do not fit the encoder: their input size must equal its output size")
        for weight in weights:
            self._address(weight, *weight.shape)
            self._gradient(weight, places.get(weight))
        if of_last_action is not None:
            self._address(of_last_action, self._actions, self._features)
            self._gradient(of_last_action)
        is_frozen = not any(weight.requires_grad for weight in weights)
        gradients = None if is_frozen else Tensors([self.gradients[weight] for weight in weights])
        return _Tower(kernel, own, gradients, of_last_action)

    def forward(
        self, obs: Tensor, mask: Tensor | None, last_action: Tensor | None, policy: bool, value: bool
    ) -> tuple[Tensor | None, Tensor | None]:
        frames = obs.flatten(0, 1)
        last_action = None if last_action is None else last_action.flatten(0, 1)
        # `traces` keeps the encoders' features alive until the heads have run, since C reads them by address.
        traces = []
        for side in range(len(self._towers)):
            if (policy and side == 0) or (value and side == self._model.dual):
                traces.append(self._encode(side, frames, last_action, differentiable=False))
        return self._heads_forward(obs, mask, policy, value)

    def backward(
        self, rollout: Rollout, steps: Tensor, settings: LossSettings, losses: int, share: float
    ) -> Sums:
        steps = steps.reshape(-1).contiguous()
        frames = rollout.obs.flatten(0, 1).index_select(0, steps)
        last_action = rollout.last_action
        if last_action is not None:
            last_action = last_action.flatten(0, 1).index_select(0, steps)
        through = partial(self._backward_through, rollout, steps, frames, last_action, settings, share)
        if not (self._model.dual and losses & WITH_POLICY and losses & WITH_VALUE):
            return through(0 if losses & WITH_POLICY else self._model.dual, losses)

        # The value encoder's passes end before the policy encoder's begin, so only one holds
        # activations in memory.
        value_sums = through(1, losses & ~(WITH_POLICY | WITH_CHANGE))
        # Save the value head's gradients, because each call of the heads' kernel clears those of all heads.
        of_value_head = [self.gradients[weight].clone() for weight in self._value_head]
        sums = through(0, losses & ~WITH_VALUE)
        torch._foreach_copy_([self.gradients[weight] for weight in self._value_head], of_value_head)
        sums.value = value_sums.value
        return sums

    def _backward_through(
        self,
        rollout: Rollout,
        steps: Tensor,
        frames: Tensor,
        last_action: Tensor | None,
        settings: LossSettings,
        share: float,
        side: int,
        losses: int,
    ) -> Sums:
        """Run the forward and backward pass for `losses`, whose heads must all read encoder `side`."""
        kernel, weights, gradients, of_last_action = self._towers[side]
        learns = bool(losses & WITH_POLICY) or not self._model.detach
        trace = self._encode(side, frames, last_action, differentiable=learns and gradients is not None)
        # The heads' backward pass overwrites `trace.features` with their gradient.
        sums = super().backward(rollout, steps, settings, losses, share)
        d_maps = None
        if losses & WITH_CHANGE:
            scale = settings.change_coef * share * len(steps)
            unexplained, d_maps = self._change_backward(rollout, steps, trace.maps, scale)
            sums.change = unexplained * len(steps)
        if learns and gradients:
            kernel.backward(trace, weights, trace.features, gradients, d_maps)
        if learns and of_last_action is not None and last_action is not None:
            torch.mm(last_action.T, trace.features, out=self.gradients[of_last_action])
        return sums

    def _encode(self, side: int, frames: Tensor, last_action: Tensor | None, differentiable: bool) -> Trace:
        kernel, weights, _, of_last_action = self._towers[side]
        given = (
            None if last_action is None or of_last_action is None else LastAction(last_action, of_last_action)
        )
        trace = kernel.forward(frames, weights, differentiable, given)
        self._model.features[side] = trace.features.data_ptr()
        return trace

    def _change_backward(
        self, rollout: Rollout, steps: Tensor, maps: Tensor, scale: float
    ) -> tuple[float, Tensor]:
        """Return the unexplained fraction of the pixel change, and `scale` times its gradient by `maps`."""
        if self._change_head is None or rollout.change is None or self._gaussian:
            raise ValueError(
                "change_coef's loss needs the model's change_head, the rollout's pixel-change targets and "
                "Discrete actions"
            )
        targets = checked(rollout.change, torch.float32, (*rollout.action.shape, self._change_head.places))
        d_maps = torch.empty_like(maps)
        inputs = map(Tensor.data_ptr, (steps, rollout.action, targets, maps))
        outputs = self._change_errors.data_ptr(), d_maps.data_ptr()
        unexplained = self._change_loss(ctypes.byref(self._change_head), len(steps), *inputs, scale, *outputs)
        return unexplained, d_maps


def changed_pixels(frames: Tensor, last: Tensor, cell: int) -> Tensor:
    """Count the pixels that each step changes, in each square cell of the frame.

    Args:
        frames: A uint8 tensor of shape (sequence, time, height, width, channel).
        last: The frame after each sequence, (sequence, 1, height, width, channel).
        cell: A cell's side in pixels.

    Returns:
        A float32 tensor of shape (sequence, time, rows of cells, columns of cells).
    """
    sequences, length, height, width, channels = frames.shape
    frames = checked(frames, torch.uint8, frames.shape)
    last = checked(last, torch.uint8, (sequences, 1, height, width, channels))
    counts = torch.empty(sequences, length, -(-height // cell), -(-width // cell), dtype=torch.float32)
    tally = np.empty(width * channels, np.uint16)
    count = library.function("changed_pixels", None, *[c_int64] * 6, *[c_void_p] * 4)
    count(*frames.shape, cell, frames.data_ptr(), last.data_ptr(), tally.ctypes.data, counts.data_ptr())
    return counts
