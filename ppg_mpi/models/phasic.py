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

# HEAD_NORM is the initial L2 norm of each output unit's weights in the model's heads.
HEAD_NORM = 0.1
# POLICY, VALUE and the like each name a field of Outputs. Join them with | to tell
# `PhasicValueModel.run` what to compute.
POLICY = frozenset(["policy"])
VALUE = frozenset(["value"])
AUX_VALUE = frozenset(["aux_value"])
FEATURES = frozenset(["features"])
LAST_MAP = frozenset(["last_map"])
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
    """The model's inputs for a batch of sequences.

    Attributes:
        obs: (sequence, time, ...), the observations.
        mask: (sequence, time, choices), true for the legal actions. None if every action is legal.
        state: (sequence, K, state_size), the model's state before each of K equal spans of time. It holds the
            recurrent cores' states, followed by the one-hot last action. If the model reads the last action,
            every step is a span. None stands for zeros.
        done: (sequence, time), true on an episode's last step, after which the recurrent state is cleared.
    """

    obs: Tensor
    mask: Tensor | None = None
    state: Tensor | None = None
    done: Tensor | None = None

    def map_inputs(self, function: Callable[[Tensor], Tensor]) -> "Inputs":
        """Apply `function` to each of the four input tensors that is not None."""
        return Inputs(
            function(self.obs),
            None if self.mask is None else function(self.mask),
            None if self.state is None else function(self.state),
            None if self.done is None else function(self.done),
        )


class Outputs(NamedTuple):
    """The model's outputs for a batch of sequences. An output that was not asked for is None.

    Attributes:
        policy: (sequence, time, P), the parameters of the action distribution: logits, or means followed by
            log standard deviations.
        value: (sequence, time), the value function's estimate.
        aux_value: (sequence, time), the estimate of the auxiliary value head, which reads the policy's
            features.
        features: (sequence, time, features), the input of the policy head.
        last_map: (sequence, time, channel, position), the last feature map of the policy's encoder, if that
            is an IMPALA encoder with `peaks`.
        state: (sequence, 1, size), the next recurrent state. It is only given for sequences of one step.
    """

    policy: Tensor | None = None
    value: Tensor | None = None
    aux_value: Tensor | None = None
    features: Tensor | None = None
    last_map: Tensor | None = None
    state: Tensor | None = None


class Heads(NamedTuple):
    """The result of `model(obs)` for N observations.

    Attributes:
        policy: (N, P), logits, or means followed by log standard deviations.
        value: (N,), the value function's estimate.
        aux_value: (N,), the auxiliary value head's estimate.
    """

    policy: Tensor
    value: Tensor
    aux_value: Tensor


class Privileged(NamedTuple):
    """Describes an asymmetric actor-critic, whose value function sees more than its policy does.

    Attributes:
        make_encoder: Makes the value function's encoder, which reads the whole observation.
        policy_columns: For vector observations, the indices of the entries that the policy sees.
        policy_parts: For named observations, the names of the parts that the policy sees.
    """

    make_encoder: Callable[[], nn.Module]
    policy_columns: Tensor | None
    policy_parts: Collection[str] | None


class PhasicValueModel(nn.Module):
    """A policy head, a value head and an auxiliary value head, on one or two encoders.

    `model(obs)` returns the three heads' outputs for N separate observations. `model.run(batch)` takes
    sequences, as the batches of an extension hold them.

    Args:
        make_encoder: Returns a new module that maps N observations to (N, outsize) features and has an
            `outsize` attribute. It is called once for each encoder.
        actions: The number of discrete actions, or an action distribution.
        arch: What the value head reads: an encoder of its own ("dual"), the policy's encoder ("shared"), or
            the policy's encoder without passing gradients to it ("detach").
        normalizer: Standardises vector observations before the encoders read them.
        bf16: Whether the encoders run under bfloat16 autocast. The heads stay in float32.
        make_core: For a recurrent model, takes an encoder's `outsize` and returns the core that follows it.
        log_std_init: The initial log standard deviation of continuous actions.
        named: The layout of observations that have named parts, images among them.
        action_scale: Maps the policy's Gaussian to the units of the environment's actions.
        privileged: Lets the value function see parts of the observation that the policy does not.
        map_channels: The channels of the policy encoder's last feature map, if the model is to have the head
            that `change_coef` trains. Otherwise 0.
        last_action: Whether the encoders also read the previous action.

    Attributes:
        distribution: The action distribution. Its methods `log_prob(policy, action)`,
            `log_prob_and_entropy(policy, action)` and `kl(old_policy, policy)` take the policy's output.
        normalizer: The observation normaliser, or None.
        channel_sizes: The size of each entry of `batch.channels`. The trainer sets this before it makes an
            extension.
        state_size: The length of the state that the model carries between steps, or 0 if it has none.
    """

    policy_columns: Tensor | None
    policy_parts: Collection[str] | None
    channel_sizes: dict[str, int]
    # `one_hot` is an identity matrix that encodes actions. It exists only if the
    # encoders read the last action.
    one_hot: Tensor
    # `training_modules` holds the modules of a custom encoder that are in training mode during updates.
    training_modules: Sequence[nn.Module] = ()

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
        map_channels: int = 0,
        last_action: bool = False,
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
            cores = 2 if arch == "dual" else 1
            self.state_size = cores * self.policy_core.state_size
        self.reads_last_action = last_action
        # The first `recurrent_size` entries of the model's state belong to the GRU or LSTM.
        self.recurrent_size = self.state_size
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
        # `change_head` predicts where the image changes, for `change_coef`. It has an output for each action,
        # and one more that is added to all of them.
        self.change_head = (
            normed(nn.Linear(map_channels, self.distribution.size + 1), HEAD_NORM) if map_channels else None
        )

    def run(self, inputs: Inputs, wanted: Set[str] = EVERYTHING) -> Outputs:
        """Run the model on a batch of sequences.

        Args:
            inputs: A Batch, or other Inputs, whose tensors begin with the axes (sequence, time).
            wanted: The names of the outputs to compute. The default is "policy", "value", "aux_value" and
                "features". An encoder that none of them needs is not run.

        Returns:
            The wanted outputs, which also begin with the axes (sequence, time). The others are None.
        """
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
            features = self._apply_core("policy", features, shape, inputs.done, states)
            found["last_map"] = last_map.unflatten(0, shape)
        elif wanted != VALUE or self.arch != "dual":
            # With arch="detach", the value loss does not train the encoder, which then needs no autograd
            # graph.
            is_trained = wanted != VALUE or self.arch == "shared"
            with nullcontext() if is_trained else torch.no_grad():
                features = self._encode("policy", obs, **more)
                features = self._apply_core("policy", features, shape, inputs.done, states)

        # Reordering the heads' calls would change the rounding, since autograd adds their
        # gradients in reverse order.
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
                features = self._apply_core("value", features, shape, inputs.done, states)
            if self.arch == "detach":
                features = features.detach()
            found["value"] = self.value_head(features).view(shape)
        if states and shape[1] == 1:
            found["state"] = torch.cat(list(states.values()), 1).unsqueeze(1)
        return Outputs(**found)

    def next_state(self, outputs: Outputs, action: Tensor) -> Tensor | None:
        """Return the model's state for the next step, after sequences of a single step.

        Args:
            outputs: The result of `run` for that step.
            action: The action that each sequence took.

        Returns:
            A (sequence, 1, state_size) tensor, or None if the model has no state.
        """
        if not self.reads_last_action:
            return outputs.state
        one_hot = F.embedding(action.reshape(-1, 1), self.one_hot)
        return torch.cat([required(outputs.state), one_hot], 2) if self.recurrent_size else one_hot

    def _for_encoders(self, obs: Any) -> Any:
        """Normalise the observations, and merge their (sequence, time) axes into one."""
        if self.named:
            parts = obs if isinstance(obs, dict) else self.named.unpack(obs)
            return self.named.normalized(
                {name: part.flatten(0, 1) for name, part in parts.items()}, self.normalizer
            )
        return obs.flatten(0, 1) if self.normalizer is None else self.normalizer(obs.flatten(0, 1))

    def _first_states(self, inputs: Inputs, rows: Tensor) -> dict[str, Tensor]:
        """Return each recurrent core's state at the start of the sequences, under "policy" and "value"."""
        if not self.recurrent_size:
            return {}
        if inputs.state is None:
            state = rows.new_zeros(rows.shape[0], self.recurrent_size, dtype=torch.float32)
        else:
            state = inputs.state[:, 0, : self.recurrent_size]
        return dict(zip(("policy", "value"), state.split(self.policy_core.state_size, 1), strict=False))

    def _encode(self, side: str, obs: Any, **more: Any) -> Any:
        """Run the "policy" or the "value" encoder. With `with_map=True`, also return its last feature map."""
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

    def _apply_core(
        self, side: str, features: Tensor, shape: torch.Size, done: Tensor | None, states: dict[str, Tensor]
    ) -> Tensor:
        """Pass the features through the "policy" or "value" recurrent core, if any, and update `states`."""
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
        """Run the model on N separate observations. A recurrent model starts each from a zero state.

        Args:
            obs: An (N, ...) tensor, or a dict of such tensors if the observations have named parts.

        Returns:
            A named tuple of `policy` (N, P), `value` (N,) and `aux_value` (N,).
        """
        rows = self.named.pack(obs) if self.named and isinstance(obs, dict) else obs
        outputs = self.run(Inputs(rows.unsqueeze(1)), POLICY | VALUE | AUX_VALUE)
        return Heads(*(required(output).squeeze(1) for output in outputs[:3]))
