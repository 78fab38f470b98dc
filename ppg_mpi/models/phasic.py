"""The policy, its auxiliary value head and the value function (arXiv 2009.04416)."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ppg_mpi.models.init import normed
from ppg_mpi.models.mlp import ObsNormalizer
from ppg_mpi.ops.distributions import Categorical, DiagonalGaussian, Distribution

HEAD_NORM = 0.1


class Outputs(NamedTuple):
    policy: Tensor  # (N, P): logits, or means followed by log standard deviations
    value: Tensor  # (N,)
    aux_value: Tensor  # (N,)


class PhasicValueModel(nn.Module):
    """Three heads on one or two encoders.

    `make_encoder()` returns a new module that maps observations to (N, outsize) features and has an
    `outsize` attribute. `actions` is the number of discrete actions, or a distribution. The value head reads
    its own encoder (`arch="dual"`), the policy's ("shared"), or the policy's without gradient ("detach").

    Calling the model gives all three outputs. The other methods run only what they need.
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

    def forward(self, obs: Tensor) -> Outputs:
        features = self._encode(self.policy_encoder, obs)
        aux_value = self.aux_value_head(features).squeeze(-1)
        return Outputs(self._policy(features), self._value(obs, features), aux_value)

    def policy(self, obs: Tensor) -> Tensor:
        return self._policy(self._encode(self.policy_encoder, obs))

    def value(self, obs: Tensor) -> Tensor:
        if self.value_encoder is not None:
            return self.value_head(self._encode(self.value_encoder, obs)).squeeze(-1)
        with torch.set_grad_enabled(torch.is_grad_enabled() and self.arch == "shared"):
            features = self._encode(self.policy_encoder, obs)
        return self._value(obs, features)

    def policy_and_value(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        features = self._encode(self.policy_encoder, obs)
        return self._policy(features), self._value(obs, features)

    def policy_beside_value(self, obs: Tensor) -> Tensor:
        """The same as one tensor, (N, P + 1), with the value in the last column."""
        policy, value = self.policy_and_value(obs)
        return torch.cat([policy, value.unsqueeze(1)], 1)

    def _encode(self, encoder: nn.Module, obs: Tensor) -> Tensor:
        if self.normalizer is not None:
            obs = self.normalizer(obs)
        if not self.bf16:
            return encoder(obs)
        with torch.autocast(obs.device.type, torch.bfloat16):
            return encoder(obs).float()

    def _policy(self, features: Tensor) -> Tensor:
        params = self.policy_head(features)
        return params if self.log_std is None else torch.cat([params, self.log_std.expand_as(params)], -1)

    def _value(self, obs: Tensor, policy_features: Tensor) -> Tensor:
        if self.value_encoder is not None:
            return self.value(obs)
        features = policy_features.detach() if self.arch == "detach" else policy_features
        return self.value_head(features).squeeze(-1)
