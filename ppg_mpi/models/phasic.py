"""The policy, its auxiliary value head and the value function (arXiv 2009.04416)."""

from collections.abc import Callable, Collection, Sequence, Set
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ppg_mpi.models.init import normed
from ppg_mpi.models.named import NamedObservations
from ppg_mpi.models.recurrent import RecurrentCore
from ppg_mpi.models.scaling import ActionScale, ObsNormalizer
from ppg_mpi.ops.distributions import IMPOSSIBLE, Categorical, DiagonalGaussian, Distribution, Mixed

HEAD_NORM = 0.1
POLICY, VALUE, AUX_VALUE, FEATURES, LAST_MAP = (
    frozenset([name]) for name in ("policy", "value", "aux_value", "features", "last_map")
)
EVERYTHING = POLICY | VALUE | AUX_VALUE | FEATURES


def required(field: Tensor | None) -> Tensor:
    """Return an optional field of a Batch or of Outputs, where the caller knows that it has been filled."""
    if field is None:
        raise TypeError(
            "A field of the batch or of the model's outputs is None here, but a tensor is needed."
        )
    return field


@dataclass(frozen=True)
class Inputs:
    """What the model reads. Tensors begin with the axes (sequence, time)."""

    obs: Tensor
    mask: Tensor | None = None  # which choices are legal
    # (sequence, K, size): the state before each of K equal spans of time. None is zeros. It holds the
    # recurrent cores' states, and then the last action, one-hot. With a last action, each step is a span.
    state: Tensor | None = None
    done: Tensor | None = None  # true on an episode's last step, after which the state is cleared

    def map_inputs(self, function: Callable[[Tensor], Tensor]) -> "Inputs":
        """Apply `function` to each of the four input tensors that is not None."""
        return Inputs(
            function(self.obs),
            None if self.mask is None else function(self.mask),
            None if self.state is None else function(self.state),
            None if self.done is None else function(self.done),
        )


class Outputs(NamedTuple):
    """Tensors begin with the axes (sequence, time). Those that were not asked for are None."""

    policy: Tensor | None = None  # logits, or means followed by log standard deviations
    value: Tensor | None = None
    aux_value: Tensor | None = None
    features: Tensor | None = None  # what the policy head reads
    last_map: Tensor | None = (
        None  # (sequence, time, channel, place): the policy's encoder's, if that has peaks
    )
    state: Tensor | None = None  # (sequence, 1, size): a recurrent model's after sequences of one step


class Heads(NamedTuple):
    """The result of `model(obs)`, for N observations."""

    policy: Tensor  # (N, P)
    value: Tensor  # (N,)
    aux_value: Tensor  # (N,)


class Privileged(NamedTuple):
    """For a value function that sees more than the policy does."""

    make_encoder: Callable[[], nn.Module]  # the value's
    policy_columns: Tensor | None  # what the policy sees of a vector,
    policy_parts: Collection[str] | None  # or of named parts


class PhasicValueModel(nn.Module):
    """Three heads on one or two encoders.

    `make_encoder()` returns a new module that maps observations to (N, outsize) features and has an
    `outsize` attribute. `actions` is the number of discrete actions, or a distribution. The value head reads
    its own encoder (`arch="dual"`), the policy's ("shared"), or the policy's without gradient ("detach").

    `model(obs)` gives the three heads' outputs for N observations. `model.run(batch)` takes sequences.
    """

    policy_columns: Tensor | None
    policy_parts: Collection[str] | None
    channel_sizes: dict[str, int]  # The task's. The trainer puts them here for an extension's constructor.
    one_hot: Tensor  # A row for each action, if the encoders read the last one.
    training_modules: Sequence[nn.Module] = ()  # Those of a user's encoder that updates run in training mode.

    def __init__(
        self,
        make_encoder: Callable[[], nn.Module],
        actions: int | Distribution,
        arch: str = "dual",
        *,
        normalizer: ObsNormalizer | None = None,
        bf16: bool = False,
        make_core: Callable[[int], RecurrentCore] | None = None,
        log_std_init: float = 0.0,
        named: NamedObservations | None = None,
        action_scale: ActionScale | None = None,
        privileged: Privileged | None = None,
        map_channels: int = 0,  # of the policy encoder's last map, if a head predicts the picture's change
        last_action: bool = False,  # whether the encoders read it
    ) -> None:
        super().__init__()
        if arch not in ("dual", "shared", "detach"):
            raise ValueError(f"arch must be dual, shared or detach, not {arch!r}.")
        self.arch = arch
        self.bf16 = bf16
        self.normalizer = normalizer
        self.named = named
        self.action_scale = action_scale
        self.state_size = 0
        self.distribution = actions if isinstance(actions, Distribution) else Categorical(int(actions))
        make_value_encoder, columns, self.policy_parts = privileged or (make_encoder, None, None)
        self.register_buffer("policy_columns", columns, persistent=False)
        self.policy_encoder = make_encoder()
        self.value_encoder = make_value_encoder() if arch == "dual" else None
        features: Any = self.policy_encoder.outsize
        value_features: Any = features if self.value_encoder is None else self.value_encoder.outsize
        assert isinstance(features, int)
        if make_core:
            self.policy_core: RecurrentCore = make_core(features)
            self.value_core = make_core(value_features) if arch == "dual" else None
            features = value_features = self.policy_core.outsize
            self.state_size = self.policy_core.state_size * (1 + (arch == "dual"))
        self.reads_last_action = last_action
        self.recurrent_size = self.state_size  # The part of the state that belongs to the cores.
        if last_action:
            self.state_size += self.distribution.size
            self.register_buffer(
                "one_hot",
                torch.from_numpy(np.eye(self.distribution.size, dtype=np.float32)),
                persistent=False,
            )
        self.policy_head = normed(nn.Linear(features, self.distribution.size), HEAD_NORM)
        self.value_head = normed(nn.Linear(value_features, 1), HEAD_NORM)
        self.aux_value_head = normed(nn.Linear(features, 1), HEAD_NORM)
        gaussian = self.distribution.numbers if isinstance(self.distribution, Mixed) else self.distribution
        continuous = isinstance(gaussian, DiagonalGaussian)
        self.log_std = nn.Parameter(torch.full((gaussian.size,), float(log_std_init))) if continuous else None
        # For `change_coef`: an output for each action, and one that is added to them all.
        self.change_head = (
            normed(nn.Linear(map_channels, self.distribution.size + 1), HEAD_NORM) if map_channels else None
        )

    def run(self, inputs: Inputs, wanted: Set[str] = EVERYTHING) -> Outputs:
        """The `wanted` fields of Outputs. An encoder that none of them needs is not run."""
        rows: Tensor = next(iter(inputs.obs.values())) if isinstance(inputs.obs, dict) else inputs.obs
        shape = rows.shape[:2]
        obs = self._for_encoders(inputs.obs)
        states = self._first_states(inputs, rows)
        found = {}
        more: dict[str, Any] = {}
        if self.reads_last_action and inputs.state is not None:
            more["last_action"] = inputs.state[..., self.recurrent_size :].flatten(0, 1)
        if "last_map" in wanted:
            features, last_map = self._encode("policy", obs, with_map=True, **more)
            features = self._remember("policy", features, shape, inputs.done, states)
            found["last_map"] = last_map.unflatten(0, shape)
        elif wanted != VALUE or self.arch != "dual":
            # A detached value head trains nothing below itself.
            is_trained = wanted != VALUE or self.arch == "shared"
            with nullcontext() if is_trained else torch.no_grad():
                features = self._encode("policy", obs, **more)
                features = self._remember("policy", features, shape, inputs.done, states)

        # Autograd adds the heads' gradients in the reverse of this order, so the order decides the rounding.
        if "aux_value" in wanted:
            found["aux_value"] = self.aux_value_head(features).view(shape)
        if "policy" in wanted:
            found["policy"] = self._policy(features).unflatten(0, shape)
            if inputs.mask is not None:
                found["policy"] = found["policy"].masked_fill(~inputs.mask, IMPOSSIBLE)
        if "features" in wanted:
            found["features"] = features.unflatten(0, shape)
        if "value" in wanted:
            if self.value_encoder is not None:
                features = self._encode("value", obs, **more)
                features = self._remember("value", features, shape, inputs.done, states)
            if self.arch == "detach":
                features = features.detach()
            found["value"] = self.value_head(features).view(shape)
        if states and shape[1] == 1:
            found["state"] = torch.cat(list(states.values()), 1).unsqueeze(1)
        return Outputs(**found)

    def next_state(self, outputs: Outputs, action: Tensor) -> Tensor | None:
        """After sequences of one step, in which `action` was taken. None if the model has no state."""
        if not self.reads_last_action:
            return outputs.state
        one_hot = F.embedding(action.reshape(-1, 1), self.one_hot)
        return torch.cat([required(outputs.state), one_hot], 2) if self.recurrent_size else one_hot

    def _for_encoders(self, obs: Any) -> Any:
        """Normalised, and with one axis in place of (sequence, time)."""
        if self.named:
            parts = obs if isinstance(obs, dict) else self.named.unpack(obs)
            return self.named.normalized(
                {name: part.flatten(0, 1) for name, part in parts.items()}, self.normalizer
            )
        return obs.flatten(0, 1) if self.normalizer is None else self.normalizer(obs.flatten(0, 1))

    def _first_states(self, inputs: Inputs, rows: Tensor) -> dict[str, Tensor]:
        """For each recurrent core, its part of the state."""
        if not self.recurrent_size:
            return {}
        if inputs.state is None:
            state = rows.new_zeros(rows.shape[0], self.recurrent_size, dtype=torch.float32)
        else:
            state = inputs.state[:, 0, : self.recurrent_size]
        return dict(zip(("policy", "value"), state.split(self.policy_core.state_size, 1), strict=False))

    def _encode(self, side: str, obs: Any, **more: Any) -> Any:
        """The features of one side's encoder, "policy" or "value". With `with_map`, its last map too."""
        encoder = getattr(self, f"{side}_encoder")
        if side == "policy" and self.policy_columns is not None:
            obs = obs.index_select(1, self.policy_columns)
        elif side == "policy" and self.policy_parts is not None:
            obs = {name: obs[name] for name in self.policy_parts}
        if not self.bf16:
            return encoder(obs, **more)
        with torch.autocast(self.policy_head.weight.device.type, torch.bfloat16):
            encoded = encoder(obs, **more)
        return [part.float() for part in encoded] if more.get("with_map") else encoded.float()

    def _remember(
        self, side: str, features: Tensor, shape: torch.Size, done: Tensor | None, states: dict[str, Tensor]
    ) -> Tensor:
        """The features after that side's recurrent core, if it has one. It updates the entry in `states`."""
        if not states:
            return features
        core = getattr(self, f"{side}_core")
        features, states[side] = core(features.unflatten(0, shape), states[side], done)
        return features.flatten(0, 1)

    def _policy(self, features: Tensor) -> Tensor:
        params = self.policy_head(features)
        if self.log_std is not None:
            params = torch.cat([params, self.log_std.expand(params.shape[0], -1)], -1)
        return params if self.action_scale is None else self.action_scale(params)

    def forward(self, obs: Any) -> Heads:
        """For users' code that has N separate observations. The trainer calls `run`."""
        rows = self.named.pack(obs) if self.named and isinstance(obs, dict) else obs
        outputs = self.run(Inputs(rows.unsqueeze(1)), POLICY | VALUE | AUX_VALUE)
        return Heads(*(required(output).squeeze(1) for output in outputs[:3]))
