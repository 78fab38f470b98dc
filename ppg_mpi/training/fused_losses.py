"""PPO's and the value's loss, with their gradient, in one native call. objectives.py is the plain form."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ppg_mpi.config import Config
from ppg_mpi.data.batch import Batch
from ppg_mpi.kernels.mlp import LossSettings, Rollout
from ppg_mpi.models.fused_mlp import FusedMlp
from ppg_mpi.models.phasic import POLICY
from ppg_mpi.training.objectives import PPO, Objective, Terms, ValueRegression


class FusedLosses:
    """For one learner and one iteration."""

    @classmethod
    def covering(
        cls, objectives: Sequence[Objective], config: Config, mlp: FusedMlp | None
    ) -> "FusedLosses | None":
        """None unless the model is on the fused MLP, as machine/kernels.py decides, and C has each loss."""
        in_c = mlp and all(type(objective) in (PPO, ValueRegression) for objective in objectives)
        return cls(config, objectives, mlp) if mlp and in_c else None

    def __init__(self, config: Config, objectives: Sequence[Objective], mlp: FusedMlp) -> None:
        self._config, self.mlp, clip = config, mlp, config.clip_param
        self._settings = LossSettings(
            *((math.log1p(-clip), math.log1p(clip)) if clip else (-math.inf, math.inf)),
            math.log(config.imp_samp_max) if config.imp_samp_max > 0 else math.inf,
            config.entcoef,
            config.kl_penalty,
            config.vfcoef,
            config.clip_value or math.inf,
        )
        needs = frozenset().union(*(objective.needs for objective in objectives))
        self._policy, self._value, self._weights = "policy" in needs, "value" in needs, mlp.reached_by(needs)
        ewma = next((objective.ewma for objective in objectives if isinstance(objective, PPO)), None)
        self._ewma = ewma and FusedMlp(ewma)
        self._calls = mlp.calls
        self.gradients = {weight: self._calls.gradients[weight] for weight in self._weights}
        self._rollouts: dict[int, tuple[Batch, Rollout]] = {}  # by worker

    def backward(self, batch: Batch, steps: Tensor, log: bool) -> Terms:
        """Fill `gradients` with that of the mean loss over these steps."""
        config, calls = self._config, self.mlp.calls
        sums = calls.backward(self._rollout(batch, steps), steps, self._settings, self._policy, self._value)
        if calls is not self._calls:
            self._calls, self.gradients = calls, {weight: calls.gradients[weight] for weight in self._weights}
        sums.entropy += self._policy * self.mlp.log_scale * steps.numel()
        negent, pi_kl = -config.entcoef * sums.entropy, config.kl_penalty * sums.kl
        loss_pi, logged = sums.pg + negent + pi_kl, {}
        if log and self._policy:
            logged = {
                "Opt/entropy": sums.entropy,
                "Opt/negent": negent,
                "Opt/pg": sums.pg,
                "Opt/pi_kl": pi_kl,
                "Opt/clipfrac": sums.clipped,
                "Opt/approxkl": sums.kl,
                "Opt/imp_samp_clipfrac": sums.capped,
                "Opt/loss_pi": loss_pi,
            } | ({} if batch.old_policy is None else {"Opt/kl": sums.exact_kl})
        if log and self._value:
            logged["Opt/loss_vf"] = sums.value
        loss, *means = (
            torch.scalar_tensor(total / steps.numel()) for total in (loss_pi + sums.value, *logged.values())
        )
        return Terms(loss, dict(zip(logged, means, strict=True)))

    def _rollout(self, batch: Batch, steps: Tensor) -> Rollout:
        known, rollout = self._rollouts.get(batch.worker, (None, None))
        if known is not batch or rollout is None:
            # C has the Gaussian in units of the actions' scale.
            action, log_prob = self.mlp.in_own_units(batch.action), batch.log_prob + self.mlp.log_scale
            proximal = (batch.log_prob if batch.proximal is None else batch.proximal) + self.mlp.log_scale
            old_policy = self.mlp.policy_in_own_units(batch.old_policy)
            tensors = (batch.obs, batch.mask, action, old_policy, log_prob, proximal, batch.advantage)
            rollout = self.mlp.calls.checked(Rollout(*tensors, batch.value, batch.target))
            self._rollouts[batch.worker] = batch, rollout
        if self._ewma:
            taken, distribution = batch.take(steps), self.mlp.model.distribution
            rollout.proximal.view(-1)[steps] = self.mlp.log_scale + distribution.log_prob(
                self._ewma.run(taken, POLICY).policy, taken.action
            )
        return rollout
