"""The built-in losses with their gradient, in C and without autograd. objectives.py is the plain form."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ppg_mpi.config import Config
from ppg_mpi.data.batch import Batch
from ppg_mpi.kernels.mlp import DISTILS, WITH_POLICY, WITH_VALUE, LossSettings, Rollout, Sums
from ppg_mpi.machine.runtime import Runtime
from ppg_mpi.models.fused import FusedImpala, FusedModel
from ppg_mpi.models.phasic import POLICY, PhasicValueModel
from ppg_mpi.parallel.flat_gradient import Gradients
from ppg_mpi.training.objectives import PPO, Distillation, Objective, Terms, ValueRegression


class FusedLosses:
    """For one learner and one run of its phase."""

    @classmethod
    def covering(
        cls,
        objectives: Sequence[Objective],
        config: Config,
        runtime: Runtime,
        model: PhasicValueModel,
        places: Gradients,
    ) -> "FusedLosses | None":
        """None unless the model is on a kernel, as machine/kernels.py decides, and C has each loss."""
        kinds = set(map(type, objectives))
        is_ppo = kinds <= {PPO, ValueRegression}
        if runtime.fused_mlp and is_ppo:
            return cls(config, objectives, runtime.fused_mlp)
        if runtime.fuses_frames and (is_ppo or (kinds == {Distillation} and model.log_std is None)):
            with contextlib.suppress(ValueError):  # Autograd then runs the encoder's kernel, if that can run.
                return cls(config, objectives, FusedImpala(model, places), runtime.micro_batch)
        return None

    def __init__(
        self,
        config: Config,
        objectives: Sequence[Objective],
        fused: FusedModel[Any],
        most_steps: float = math.inf,  # of a minibatch
    ) -> None:
        self._config, self.fused, self.most_steps, clip = config, fused, most_steps, config.clip_param
        self._settings = LossSettings(
            *((math.log1p(-clip), math.log1p(clip)) if clip else (-math.inf, math.inf)),
            math.log(config.imp_samp_max) if config.imp_samp_max > 0 else math.inf,
            config.entcoef,
            config.kl_penalty,
            config.vfcoef,
            config.clip_value or math.inf,
            config.beta_clone,
            config.vf_true_weight,
        )
        needs = frozenset().union(*(objective.needs for objective in objectives))
        self._policy, self._value, self._weights = (
            "policy" in needs,
            "value" in needs,
            fused.reached_by(needs),
        )
        self._distils = next((one for one in objectives if isinstance(one, Distillation)), None)
        self._losses = WITH_POLICY * self._policy + WITH_VALUE * self._value + DISTILS * bool(self._distils)
        ewma = next((objective.ewma for objective in objectives if isinstance(objective, PPO)), None)
        self._ewma = ewma and fused.like(ewma)
        self._calls = fused.calls
        self.gradients = {weight: self._calls.gradients[weight] for weight in self._weights}
        self._rollouts: dict[int, tuple[Batch, Rollout]] = {}  # by worker

    def backward(self, batch: Batch, steps: Tensor, log: bool) -> Terms:
        """Fill `gradients` with that of the mean loss over these steps."""
        calls, count = self.fused.calls, steps.numel()
        sums = calls.backward(self._rollout(batch, steps), steps, self._settings, self._losses)
        if calls is not self._calls:
            self._calls, self.gradients = calls, {weight: calls.gradients[weight] for weight in self._weights}
        if self._distils:
            logged = {"pol_distance": sums.exact_kl, "vf_aux": sums.aux_value, "vf_true": sums.value}
            total = sum(weight * logged[name] for name, weight in self._distils.weights.items())
        else:
            sums.entropy += self._policy * self.fused.log_scale * count
            total, logged = self._of_ppo(sums, batch, log)
        loss, *means = (torch.scalar_tensor(one / count) for one in (total, *logged.values()))
        return Terms(loss, dict(zip(logged, means, strict=True)))

    def forget_rollouts(self) -> None:
        """Their frames should not stay in memory while the next ones are played."""
        self._rollouts = {}

    def _of_ppo(self, sums: Sums, batch: Batch, log: bool) -> tuple[float, dict[str, float]]:
        negent, pi_kl = -self._config.entcoef * sums.entropy, self._config.kl_penalty * sums.kl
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
        return loss_pi + sums.value, logged

    def _rollout(self, batch: Batch, steps: Tensor) -> Rollout:
        fused, (known, rollout) = self.fused, self._rollouts.get(batch.worker, (None, None))
        if known is not batch or rollout is None:
            # C has the Gaussian in units of the actions' scale.
            log_probs = batch.log_prob, batch.log_prob if batch.proximal is None else batch.proximal
            log_prob, proximal = (one if one is None else one + fused.log_scale for one in log_probs)
            action, old_policy = fused.in_own_units(batch.action), fused.policy_in_own_units(batch.old_policy)
            tensors = (batch.obs, batch.mask, action, old_policy, log_prob, proximal, batch.advantage)
            rollout = fused.calls.checked(Rollout(*tensors, batch.value, batch.target), self._losses)
            self._rollouts[batch.worker] = batch, rollout
        if self._ewma:
            taken, distribution = batch.take(steps), fused.model.distribution
            rollout.proximal.view(-1)[steps] = fused.log_scale + distribution.log_prob(
                self._ewma.run(taken, POLICY).policy, taken.action
            )
        return rollout
