"""Calls csrc/mlp.c, which runs a whole MLP model, after checking the inputs that the C code trusts."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Sequence
from ctypes import c_double, c_float, c_int, c_int64, c_void_p
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppg_mpi.kernels import library
from ppg_mpi.kernels.buffers import aligned_zeros
from ppg_mpi.kernels.encoder import is_plain

MAX_DEPTH = 8  # MAX_DEPTH must match the limit in mlp.c.
# These bit flags select a fused update's losses. DISTILS selects the auxiliary phase's in place of PPO's. All
# must match mlp.c except WITH_CHANGE, whose loss impala.py computes.
WITH_POLICY = 1
WITH_VALUE = 2
DISTILS = 4
WITH_CHANGE = 8
ACTIVATIONS = {"tanh": 1, "relu": 2, "elu": 3, "silu": 4}


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class _Layer(ctypes.Structure):
    _fields_ = _fields(c_int64, "inputs outputs") + _fields(c_void_p, "weight bias d_weight d_bias")


class _Model(ctypes.Structure):
    _fields_ = (
        *_fields(c_int64, "depth activation dual detach"),
        ("towers", _Layer * MAX_DEPTH * 2),
        ("heads", _Layer * 3),
        ("features", c_void_p * 2),
        *_fields(c_void_p, "mean std log_std policy_columns d_log_std scratch"),
        ("limit", c_float),
    )


class LossSettings(ctypes.Structure):
    """The losses' coefficients.

    `clip_low` and `clip_high` bound PPO's log probability ratio, and `log_cap` bounds the log importance
    ratio. An infinite bound has no effect.
    """

    _fields_ = _fields(c_float, "clip_low clip_high log_cap entcoef kl_penalty vfcoef clip_value") + _fields(
        c_float, "beta_clone vf_true_weight change_coef"
    )


class Sums(ctypes.Structure):
    """The logged terms of the loss, each summed over the steps of a minibatch."""

    _fields_ = _fields(c_double, "entropy pg clipped kl capped value exact_kl aux_value change")

    def add(self, other: "Sums") -> None:
        """Add another minibatch's sums to these."""
        for name, *_ in self._fields_:
            setattr(self, name, getattr(self, name) + getattr(other, name))


class Rollout(NamedTuple):
    """A rollout's tensors, each with the leading axes (sequence, time).

    The auxiliary phase does not read `log_prob`, `proximal`, `advantage` or `value`.
    """

    obs: Tensor
    mask: Tensor | None
    action: Tensor
    # `old_policy` holds the old policy's outputs, from which the exact KL divergence is measured.
    old_policy: Tensor | None
    log_prob: Tensor | None
    proximal: Tensor | None
    advantage: Tensor | None
    value: Tensor | None
    target: Tensor
    # Only an IMPALA model reads `last_action`, which is one-hot, and `change`. mlp.c has no such fields.
    last_action: Tensor | None = None
    change: Tensor | None = None


Linear = tuple[Tensor, Tensor]  # A Linear is a layer's (weight, bias).


class HeadCalls(ABC):
    """Runs a model's heads and losses in C, directly on the parameters' memory. A subclass adds the encoders.

    Args:
        heads: The policy, value and auxiliary value heads.
        log_std: A Gaussian policy's log standard deviations, or None for a categorical policy.
        dual: Whether the value function has an encoder of its own.
        detach: Whether the value loss is kept from training the encoder.

    Attributes:
        gradients: Each parameter's gradient, which every call of `backward` overwrites.
    """

    def __init__(self, heads: Sequence[Linear], log_std: Tensor | None, dual: bool, detach: bool) -> None:
        model = self._model = _Model(dual=dual, detach=detach)
        self._actions, self._features = heads[0][0].shape
        self._gaussian = log_std is not None
        self.gradients: dict[Tensor, Tensor] = {}
        self._tensors: list[Tensor] = []
        # `_kept` keeps alive the memory that the C code points at, even if a weight's `.data` is swapped.
        self._kept: list[Tensor] = []
        self._addresses: list[int] = []
        for index, outputs in enumerate([self._actions, 1, 1]):
            model.heads[index] = self._layer(heads[index], self._features, outputs)
        if log_std is not None:
            model.log_std = self._address(log_std, self._actions)
            model.d_log_std = self._gradient(log_std)
        self._model_address = ctypes.addressof(model)
        self._forward = library.function("mlp_forward", None, c_void_p, c_int64, *[c_void_p] * 4)
        kinds = *[c_void_p] * 3, c_int64, c_int64, c_void_p, c_int, c_float, c_void_p
        self._backward = library.function("mlp_gradient", c_int, *kinds)

    @abstractmethod
    def forward(
        self, obs: Tensor, mask: Tensor | None, last_action: Tensor | None, policy: bool, value: bool
    ) -> tuple[Tensor | None, Tensor | None]:
        """Return the policy's output and the value. Each is None unless its flag is set."""

    def is_current(self) -> bool:
        """Return False if a parameter has moved to other memory, so that this object must be rebuilt."""
        return self._addresses == list(map(Tensor.data_ptr, self._tensors))

    def checked_rollout(self, rollout: Rollout, losses: int) -> Rollout:
        """Check the rollout's shapes and dtypes for `losses`, and return it in the form that `backward`
        needs.
        """
        steps = rollout.obs.shape[:2]
        each = (*steps, self._actions)
        outputs = (*steps, self._actions * (1 + self._gaussian))
        mask = rollout.mask
        old_policy = rollout.old_policy
        if losses & DISTILS and (old_policy is None or self._gaussian):
            raise ValueError(
                "the fused auxiliary update needs discrete actions, and the rollout's old_policy to distil"
            )
        for_ppo: list[Tensor | None] = []
        for field in (rollout.log_prob, rollout.proximal, rollout.advantage, rollout.value):
            if losses & DISTILS:
                for_ppo.append(field)
            elif field is None:
                raise ValueError(
                    "the policy phase's losses need the rollout's log_prob, proximal, advantage and value"
                )
            else:
                for_ppo.append(checked(field, torch.float32, steps))
        return Rollout._make(
            [
                self._checked_obs(rollout.obs),
                None if mask is None else checked(mask, torch.bool, each),
                checked(rollout.action, *((torch.float32, each) if self._gaussian else (torch.int64, steps))),
                None if old_policy is None else checked(old_policy, torch.float32, outputs),
                *for_ppo,
                checked(rollout.target, torch.float32, steps),
                rollout.last_action,
                rollout.change,
            ]
        )

    def backward(
        self, rollout: Rollout, steps: Tensor, settings: LossSettings, losses: int, share: float
    ) -> Sums:
        """Fill `gradients` with the gradient of `share` times the summed losses of a minibatch.

        Args:
            rollout: A result of `checked_rollout`.
            steps: The minibatch, as int64 indices into the rollout's flattened (sequence, time) axes.
            settings: The losses' coefficients.
            losses: A combination of the flags WITH_POLICY, WITH_VALUE and DISTILS.
            share: The weight of each step's loss.

        Returns:
            The sums of the logged terms.
        """
        steps = checked(steps, torch.int64, steps.shape)
        sums = Sums()
        addresses = (c_void_p * len(rollout))(*_addresses(rollout))
        rows = rollout.target.numel(), steps.numel(), steps.data_ptr()
        if not self._backward(
            self._model_address, ctypes.byref(settings), addresses, *rows, losses, share, ctypes.byref(sums)
        ):
            raise IndexError("The minibatch's steps are not all in the rollout: an index is out of range.")
        return sums

    def _heads_forward(
        self, obs: Tensor, mask: Tensor | None, policy: bool, value: bool
    ) -> tuple[Tensor | None, Tensor | None]:
        sequences, length, *_ = obs.shape
        mask = None if mask is None else checked(mask, torch.bool, (sequences, length, self._actions))
        width = self._actions * (1 + self._gaussian)
        policies = obs.new_empty(sequences, length, width, dtype=torch.float32) if policy else None
        values = obs.new_empty(sequences, length, dtype=torch.float32) if value else None
        self._forward(self._model_address, sequences * length, *_addresses((obs, mask, policies, values)))
        return policies, values

    def _checked_obs(self, obs: Tensor) -> Tensor:
        return obs.contiguous()

    def _make_scratch(self) -> None:
        """Allocate the C code's scratch memory. Call this after all layers have been registered."""
        size = library.function("mlp_scratch_length", c_int64, c_void_p)(self._model_address)
        self._scratch = aligned_zeros(size)
        self._model.scratch = self._scratch.ctypes.data

    def _layer(self, linear: Linear, inputs: int, outputs: int) -> _Layer:
        weight, bias = linear
        addresses = self._address(weight, outputs, inputs), self._address(bias, outputs)
        return _Layer(inputs, outputs, *addresses, self._gradient(weight), self._gradient(bias))

    def _address(self, tensor: Tensor, *shape: int) -> int:
        if checked(tensor, torch.float32, shape) is not tensor:
            raise ValueError("a weight is not contiguous in memory, so the fused kernel cannot read it")
        self._tensors.append(tensor)
        self._kept.append(tensor.detach())
        self._addresses.append(tensor.data_ptr())
        return self._addresses[-1]

    def _gradient(self, weight: Tensor, place: Tensor | None = None) -> int:
        if weight in self.gradients:
            raise ValueError("two layers share a weight, which the fused kernel does not support")
        self.gradients[weight] = torch.empty_like(weight) if place is None else place
        return self.gradients[weight].data_ptr()


class MlpCalls(HeadCalls):
    """Runs a model with MLP encoders. Each forward or backward pass is a single C call.

    `heads`, `log_std` and `detach` are as for HeadCalls.

    Args:
        towers: The layers of one shared encoder, or of the policy's and then the value function's.
        normalizer: The observations' mean and standard deviation, and the bound for clipping the result.
        activation: A key of ACTIVATIONS.
        policy_columns: The indices of the observation's entries that the policy reads, if it reads only some.
    """

    def __init__(
        self,
        towers: Sequence[Sequence[Linear]],
        heads: Sequence[Linear],
        log_std: Tensor | None,
        normalizer: tuple[Tensor, Tensor, float] | None,
        activation: str,
        detach: bool,
        policy_columns: Tensor | None = None,
    ) -> None:
        super().__init__(heads, log_std, len(towers) == 2, detach)
        model = self._model
        model.depth = len(towers[0])
        model.activation = ACTIVATIONS[activation]
        self._inputs = towers[-1][0][0].shape[-1]
        first_sizes = [self._inputs] * len(towers)
        if policy_columns is not None:
            first_sizes[0] = len(policy_columns)
            # `policy_columns` is copied, so that the caller cannot change the indices after
            # their range is checked.
            self._columns = checked(policy_columns, torch.int64, (first_sizes[0],)).clone()
            columns = self._columns.tolist()
            if len(towers) < 2 or len(set(columns) & set(range(self._inputs))) < len(columns):
                raise ValueError(
                    "with policy_columns, the policy needs an encoder of its own, "
                    "and distinct columns of the "
                    "observation"
                )
            model.policy_columns = self._columns.data_ptr()
        for side, tower in enumerate(towers):
            sizes = [first_sizes[side], *(len(weight) for weight, _ in towers[0][:-1]), self._features]
            for index, (linear, inputs, outputs) in enumerate(zip(tower, sizes[:-1], sizes[1:], strict=True)):
                model.towers[side][index] = self._layer(linear, inputs, outputs)
        if normalizer is not None:
            model.mean, model.std = (self._address(tensor, self._inputs) for tensor in normalizer[:2])
            model.limit = normalizer[2]
        self._make_scratch()
        self._some_values = library.function("mlp_some_values", None, c_void_p, c_int64, *[c_void_p] * 3)

    def forward(
        self, obs: Tensor, mask: Tensor | None, last_action: Tensor | None, policy: bool, value: bool
    ) -> tuple[Tensor | None, Tensor | None]:
        return self._heads_forward(self._checked_obs(obs), mask, policy, value)

    def some_values(self, obs: Tensor, wanted: Tensor) -> Tensor:
        """Return the values, (sequence, time), computed only where `wanted` is True and 0 elsewhere."""
        obs = self._checked_obs(obs)
        wanted = checked(wanted, torch.bool, obs.shape[:2])
        values = obs.new_empty(wanted.shape)
        self._some_values(self._model_address, wanted.numel(), *_addresses((obs, wanted, values)))
        return values

    def _checked_obs(self, obs: Tensor) -> Tensor:
        return checked(obs, torch.float32, (*obs.shape[:2], self._inputs))


def checked(tensor: Tensor, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    """Return a contiguous form of the tensor. Raise ValueError for a wrong dtype, shape or device."""
    if not is_plain(tensor, dtype) or tensor.shape != shape:
        raise ValueError(f"the fused kernel needs a {dtype} tensor of shape {tuple(shape)} on the CPU")
    return tensor.contiguous()


def _addresses(tensors: Sequence[Tensor | None]) -> list[int | None]:
    return [None if tensor is None else tensor.data_ptr() for tensor in tensors]
