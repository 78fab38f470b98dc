"""Calls csrc/mlp.c, which runs a whole model of MLPs, after checking what that code trusts."""

import ctypes
from collections.abc import Sequence
from ctypes import c_double, c_float, c_int, c_int64, c_void_p
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppg_mpi.kernels import library
from ppg_mpi.kernels.buffers import aligned_zeros
from ppg_mpi.kernels.encoder import is_plain

MAX_DEPTH = 8  # As in mlp.c.
ACTIVATIONS = {"tanh": 1, "relu": 2, "elu": 3, "silu": 4}


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class _Layer(ctypes.Structure):
    _fields_ = _fields(c_int64, "inputs outputs") + _fields(c_void_p, "weight bias d_weight d_bias")


class _Model(ctypes.Structure):
    _fields_ = (
        *_fields(c_int64, "depth activation dual detach"),
        ("towers", _Layer * MAX_DEPTH * 2),
        ("heads", _Layer * 2),
        *_fields(c_void_p, "mean std log_std policy_columns d_log_std scratch"),
        ("limit", c_float),
    )


class LossSettings(ctypes.Structure):
    """PPO's settings. The clips bound the log ratio, and `log_cap` the log importance ratio; inf is none."""

    _fields_ = _fields(c_float, "clip_low clip_high log_cap entcoef kl_penalty vfcoef clip_value")


class Sums(ctypes.Structure):
    """The logged terms of the loss, over the steps of a minibatch."""

    _fields_ = _fields(c_double, "entropy pg clipped kl capped value exact_kl")


class Rollout(NamedTuple):
    """Tensors that begin with the axes (sequence, time)."""

    obs: Tensor
    mask: Tensor | None
    action: Tensor
    old_policy: Tensor | None  # the output from which `exact_kl` is measured
    log_prob: Tensor
    proximal: Tensor
    advantage: Tensor
    value: Tensor
    target: Tensor


Linear = tuple[Tensor, Tensor]  # A weight and its bias.


class MlpCalls:
    """Runs a model from its weights' own memory. Each call of `backward` overwrites `gradients`."""

    def __init__(
        self,
        towers: Sequence[Sequence[Linear]],
        heads: Sequence[Linear],
        log_std: Tensor | None,
        normalizer: tuple[Tensor, Tensor, float] | None,  # mean, spread and limit
        activation: str,
        detach: bool,
        policy_columns: Tensor | None = None,  # of an observation, if the policy's tower reads only some
    ) -> None:
        self._model = model = _Model(len(towers[0]), ACTIVATIONS[activation], len(towers) == 2, detach)
        self._inputs, self._actions = towers[-1][0][0].shape[-1], len(heads[0][0])
        self._gaussian = log_std is not None
        self.gradients: dict[Tensor, Tensor] = {}
        self._tensors: list[Tensor] = []
        self._kept: list[Tensor] = []  # Keeps alive what C points at, even if a `.data` is swapped.
        first_sizes = [self._inputs] * len(towers)
        if policy_columns is not None:
            first_sizes[0] = len(policy_columns)
            # A copy, so that the numbers stay as they were checked.
            self._columns = _checked(policy_columns, torch.int64, (first_sizes[0],)).clone()
            columns = self._columns.tolist()
            if len(towers) < 2 or len(set(columns) & set(range(self._inputs))) < len(columns):
                raise ValueError("the policy needs a tower of its own, and columns of the observation")
            model.policy_columns = self._columns.data_ptr()
        for side, tower in enumerate(towers):
            sizes = [first_sizes[side], *(len(weight) for weight, _ in towers[0])]
            for index, (linear, inputs, outputs) in enumerate(zip(tower, sizes[:-1], sizes[1:], strict=True)):
                model.towers[side][index] = self._layer(linear, inputs, outputs)
        model.heads[:] = self._layer(heads[0], sizes[-1], self._actions), self._layer(heads[1], sizes[-1], 1)
        if log_std is not None:
            model.log_std, model.d_log_std = self._address(log_std, self._actions), self._gradient(log_std)
        if normalizer is not None:
            model.mean, model.std = (self._address(tensor, self._inputs) for tensor in normalizer[:2])
            model.limit = normalizer[2]
        self._addresses = list(map(Tensor.data_ptr, self._tensors))

        self._model_address = ctypes.addressof(model)
        self._scratch = aligned_zeros(
            library.function("mlp_scratch_length", c_int64, c_void_p)(self._model_address)
        )
        model.scratch = self._scratch.ctypes.data
        self._forward = library.function("mlp_forward", None, c_void_p, c_int64, *[c_void_p] * 4)
        self._backward = library.function(
            "mlp_gradient", c_int, *[c_void_p] * 3, c_int64, c_int64, c_void_p, c_int, c_int, c_void_p
        )

    def is_current(self) -> bool:
        """False once a tensor has moved to other memory."""
        return self._addresses == list(map(Tensor.data_ptr, self._tensors))

    def forward(self, obs: Tensor, mask: Tensor | None, policy: bool, value: bool) -> tuple[Any, Any]:
        """The policy's output and the value, each None unless it is asked for."""
        sequences, length, _ = shape = obs.shape
        obs = _checked(obs, torch.float32, (sequences, length, self._inputs))
        mask = None if mask is None else _checked(mask, torch.bool, (sequences, length, self._actions))
        policies = obs.new_empty(sequences, length, self._actions * (1 + self._gaussian)) if policy else None
        values = obs.new_empty(shape[:2]) if value else None
        self._forward(self._model_address, sequences * length, *_addresses((obs, mask, policies, values)))
        return policies, values

    def checked(self, rollout: Rollout) -> Rollout:
        """The rollout as `backward` needs it."""
        steps = rollout.obs.shape[:2]
        each, outputs = (*steps, self._actions), (*steps, self._actions * (1 + self._gaussian))
        return Rollout(
            _checked(rollout.obs, torch.float32, (*steps, self._inputs)),
            None if rollout.mask is None else _checked(rollout.mask, torch.bool, each),
            _checked(rollout.action, *((torch.float32, each) if self._gaussian else (torch.int64, steps))),
            None if rollout.old_policy is None else _checked(rollout.old_policy, torch.float32, outputs),
            *(_checked(tensor, torch.float32, steps) for tensor in rollout[4:]),
        )

    def backward(
        self, rollout: Rollout, steps: Tensor, settings: LossSettings, policy: bool, value: bool
    ) -> Sums:
        """Fill `gradients`, for the mean loss over some steps of a rollout that `checked` has returned."""
        steps, sums = _checked(steps, torch.int64, steps.shape), Sums()
        addresses = (c_void_p * len(rollout))(*_addresses(rollout))
        rows = rollout.value.numel(), steps.numel(), steps.data_ptr()
        if not self._backward(
            self._model_address, ctypes.byref(settings), addresses, *rows, policy, value, ctypes.byref(sums)
        ):
            raise IndexError("The steps are not all in the rollout.")
        return sums

    def _layer(self, linear: Linear, inputs: int, outputs: int) -> _Layer:
        weight, bias = linear
        addresses = self._address(weight, outputs, inputs), self._address(bias, outputs)
        return _Layer(inputs, outputs, *addresses, self._gradient(weight), self._gradient(bias))

    def _address(self, tensor: Tensor, *shape: int) -> int:
        if _checked(tensor, torch.float32, shape) is not tensor:
            raise ValueError("a weight is not contiguous")
        self._tensors.append(tensor)
        self._kept.append(tensor.detach())
        return tensor.data_ptr()

    def _gradient(self, weight: Tensor) -> int:
        if weight in self.gradients:
            raise ValueError("two layers share a weight")
        self.gradients[weight] = torch.empty_like(weight)
        return self.gradients[weight].data_ptr()


def _checked(tensor: Tensor, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    if not is_plain(tensor, dtype) or tensor.shape != shape:
        raise ValueError(f"the fused MLP needs a {dtype} tensor of shape {tuple(shape)} on the CPU")
    return tensor.contiguous()


def _addresses(tensors: Sequence[Tensor | None]) -> list[int | None]:
    return [None if tensor is None else tensor.data_ptr() for tensor in tensors]
