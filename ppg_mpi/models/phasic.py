"""The policy, its auxiliary value head and the value function (arXiv 2009.04416)."""

from collections.abc import Callable, Set
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ppg_mpi.models.init import normed
from ppg_mpi.models.mlp import ObsNormalizer
from ppg_mpi.ops.distributions import Categorical, DiagonalGaussian, Distribution

HEAD_NORM = 0.1
POLICY, VALUE, AUX_VALUE, FEATURES = (
    frozenset([name]) for name in ("policy", "value", "aux_value", "features")
)
EVERYTHING = POLICY | VALUE | AUX_VALUE | FEATURES
ABSENT: Any = None  # The default of a tensor field that is filled only where it is needed.


@dataclass(frozen=True)
class Inputs:
    """What the model reads. Tensors begin with the axes (sequence, time)."""

    obs: Tensor


class Outputs(NamedTuple):
    """Tensors begin with the axes (sequence, time). Those that were not asked for are None."""

    policy: Tensor = ABSENT  # logits, or means followed by log standard deviations
    value: Tensor = ABSENT
    aux_value: Tensor = ABSENT
    features: Tensor = ABSENT  # what the policy head reads


class Heads(NamedTuple):
    """The result of `model(obs)`, for N observations."""

    policy: Tensor  # (N, P)
    value: Tensor  # (N,)
    aux_value: Tensor  # (N,)


class PhasicValueModel(nn.Module):
    """Three heads on one or two encoders.

    `make_encoder()` returns a new module that maps observations to (N, outsize) features and has an
    `outsize` attribute. `actions` is the number of discrete actions, or a distribution. The value head reads
    its own encoder (`arch="dual"`), the policy's ("shared"), or the policy's without gradient ("detach").

    `model(obs)` gives the three heads' outputs for N observations. `model.run(batch)` takes sequences.
    """

    def __init__(
        self,
        make_encoder: Callable[[], nn.Module],
        actions: int | Distribution,
        arch: str = "dual",
        *,
        normalizer: ObsNormalizer | None = None,
        bf16: bool = False,
    ) -> None:
        super().__init__()
        if arch not in ("dual", "shared", "detach"):
            raise ValueError(f"arch must be dual, shared or detach, not {arch!r}.")
        self.arch, self.bf16, self.normalizer = arch, bf16, normalizer
        self.distribution = actions if isinstance(actions, Distribution) else Categorical(int(actions))
        self.policy_encoder = make_encoder()
        self.value_encoder = make_encoder() if arch == "dual" else None
        features = self.policy_encoder.outsize
        assert isinstance(features, int)
        self.policy_head = normed(nn.Linear(features, self.distribution.size), HEAD_NORM)
        self.value_head = normed(nn.Linear(features, 1), HEAD_NORM)
        self.aux_value_head = normed(nn.Linear(features, 1), HEAD_NORM)
        continuous = isinstance(self.distribution, DiagonalGaussian)
        self.log_std = nn.Parameter(torch.zeros(self.distribution.size)) if continuous else None

    def run(self, inputs: Inputs, wanted: Set[str] = EVERYTHING) -> Outputs:
        """The `wanted` fields of Outputs. An encoder that none of them needs is not run."""
        shape, obs = inputs.obs.shape[:2], inputs.obs.flatten(0, 1)
        if self.normalizer is not None:
            obs = self.normalizer(obs)
        if wanted != VALUE or self.arch == "shared":
            features = self._encode(self.policy_encoder, obs)
        elif self.arch == "detach":
            with torch.no_grad():
                features = self._encode(self.policy_encoder, obs)

        # Autograd adds the heads' gradients in the reverse of this order, so the order decides the rounding.
        found = {}
        if "aux_value" in wanted:
            found["aux_value"] = self.aux_value_head(features).view(shape)
        if "policy" in wanted:
            found["policy"] = self._policy(features).unflatten(0, shape)
        if "features" in wanted:
            found["features"] = features.unflatten(0, shape)
        if "value" in wanted:
            if self.value_encoder is not None:
                features = self._encode(self.value_encoder, obs)
            found["value"] = self.value_head(features.detach() if self.arch == "detach" else features).view(
                shape
            )
        return Outputs(**found)

    def _encode(self, encoder: nn.Module, obs: Tensor) -> Tensor:
        if not self.bf16:
            return encoder(obs)
        with torch.autocast(obs.device.type, torch.bfloat16):
            return encoder(obs).float()

    def _policy(self, features: Tensor) -> Tensor:
        params = self.policy_head(features)
        return params if self.log_std is None else torch.cat([params, self.log_std.expand_as(params)], -1)

    # The rest is for users' code that has N separate observations. The trainer calls only `run`.

    def forward(self, obs: Tensor) -> Heads:
        return Heads(*self._run_steps(obs, POLICY | VALUE | AUX_VALUE))

    def policy(self, obs: Tensor) -> Tensor:
        return self._run_steps(obs, POLICY)[0]

    def value(self, obs: Tensor) -> Tensor:
        return self._run_steps(obs, VALUE)[0]

    def policy_and_value(self, obs: Tensor) -> tuple[Tensor, ...]:
        return self._run_steps(obs, POLICY | VALUE)

    def policy_beside_value(self, obs: Tensor) -> Tensor:
        """One tensor, (N, P + 1), with the value in the last column."""
        return torch.column_stack(self.policy_and_value(obs))

    def _run_steps(self, obs: Tensor, wanted: Set[str]) -> tuple[Tensor, ...]:
        outputs = self.run(Inputs(obs.unsqueeze(1)), wanted)
        return tuple(output.squeeze(1) for output in outputs if output is not None)
