"""The update in C, without autograd. objectives.py defines the same losses in plain torch."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ppg_mpi.data.batch import Batch, Minibatch
from ppg_mpi.kernels.mlp import (
    DISTILS,
    WITH_CHANGE,
    WITH_POLICY,
    WITH_VALUE,
    HeadCalls,
    LossSettings,
    Rollout,
    Sums,
)
from ppg_mpi.models.fused import FusedMlp, fused_form
from ppg_mpi.models.phasic import POLICY, required
from ppg_mpi.parallel.flat_gradient import Gradients
from ppg_mpi.training.objectives import PPO, ChangePrediction, Distillation, ValueRegression
from ppg_mpi.training.update import Backward, Update

if TYPE_CHECKING:
    from ppg_mpi.training.learner import Learner

LOSSES = {
    PPO: WITH_POLICY,
    ValueRegression: WITH_VALUE,
    ChangePrediction: WITH_CHANGE,
    Distillation: DISTILS | WITH_POLICY | WITH_VALUE,
}


class FusedUpdate(Update):
    """Computes gradients in C, for a built-in model on a CPU and the objectives in LOSSES.

    The C code reads a minibatch's steps directly from the rollout, without copying them.
    """

    def __init__(self, learner: "Learner") -> None:
        super().__init__(learner)
        config = self._config = learner.config
        clip = config.clip_param
        ppo = next((one for one in learner.objectives if isinstance(one, PPO)), None)
        self._entcoef = ppo.entcoef if ppo else 0.0
        self._settings = LossSettings(
            clip_low=math.log1p(-clip) if clip else -math.inf,
            clip_high=math.log1p(clip) if clip else math.inf,
            log_cap=math.log(config.imp_samp_max) if config.imp_samp_max > 0 else math.inf,
            entcoef=self._entcoef,
            kl_penalty=config.kl_penalty,
            vfcoef=config.vfcoef,
            clip_value=config.clip_value or math.inf,
            beta_clone=config.beta_clone,
            vf_true_weight=config.vf_true_weight,
            change_coef=config.change_coef,
        )
        self._losses = sum(LOSSES[type(objective)] for objective in learner.objectives)
        self._ewma = fused_form(ppo.ewma) if ppo and ppo.ewma else None
        self._fused = fused_form(learner.model, learner.solver.gradient_places())
        self._weights = self._fused.reached_by(learner.needs)
        self._is_mlp = isinstance(self._fused, FusedMlp)
        # `_calls` is the set of C entry points into whose buffers `_gradients` points.
        self._calls: HeadCalls | None = None
        self._gradients: Gradients = {}
        # `_rollouts` caches each worker's last Batch, with the form of it that the C kernel reads.
        self._rollouts: dict[int, tuple[Batch, Rollout]] = {}

    def backward(self, minibatch: Minibatch, log: bool) -> Backward:
        batch, steps, count = minibatch
        # Padding steps are dropped and not masked, since nothing on a CPU needs fixed shapes.
        if count < steps.numel():
            steps = steps[required(batch.real).reshape(-1)[steps]]
        calls = self._fused.calls
        if calls is not self._calls:
            self._calls = calls
            self._gradients = {weight: calls.gradients[weight] for weight in self._weights}
        rollout = self._rollout(batch)
        if self._is_mlp:  # An MLP needs no micro-batches, because its C kernel cuts a minibatch into blocks.
            sums = self._pass(batch, rollout, steps, count)
        else:
            # `gradient_places` adds the previous worker's gradient to the sum, before its
            # buffer is overwritten.
            self._learner.solver.gradient_places()
            sums = self._passes(batch, rollout, steps.reshape(-1).split(self._runtime.micro_batch), count)
        return Backward(self._loss(sums) / count, self._logged(sums, batch) if log else {}, self._gradients)

    def _passes(self, batch: Batch, rollout: Rollout, passes: Sequence[Tensor], count: int) -> Sums:
        """Run several micro-batches. Each overwrites the gradients, so their sum is kept in a copy."""
        total = self._pass(batch, rollout, passes[0], count)
        if len(passes) == 1:
            return total
        gradients = list(self._gradients.values())
        earlier = [gradient.clone() for gradient in gradients]
        for steps in passes[1:]:
            total.add(self._pass(batch, rollout, steps, count))
            if steps is passes[-1]:
                torch._foreach_add_(gradients, earlier)
            else:
                torch._foreach_add_(earlier, gradients)
        return total

    def _pass(self, batch: Batch, rollout: Rollout, steps: Tensor, count: int) -> Sums:
        """Compute what these steps contribute to the gradient of a mean over `count` steps."""
        assert self._calls is not None
        self._runtime.world.heartbeat()
        if self._ewma:
            required(rollout.proximal).view(-1)[steps.view(-1)] = self._ewma_log_prob(batch, steps)
        sums = self._calls.backward(rollout, steps, self._settings, self._losses, 1 / count)
        if self._fused.log_scale and self._losses & WITH_POLICY:
            sums.entropy += self._fused.log_scale * steps.numel()
        return sums

    def _loss(self, sums: Sums) -> float:
        config = self._config
        if self._losses & DISTILS:
            return config.beta_clone * sums.exact_kl + sums.aux_value + config.vf_true_weight * sums.value
        return self._policy_loss(sums) + sums.value + config.change_coef * sums.change

    def _policy_loss(self, sums: Sums) -> float:
        return sums.pg - self._entcoef * sums.entropy + self._config.kl_penalty * sums.kl

    def _logged(self, sums: Sums, batch: Batch) -> dict[str, float]:
        """Return the kernel's sums under the names that objectives.py logs them by."""
        if self._losses & DISTILS:
            return {"pol_distance": sums.exact_kl, "vf_aux": sums.aux_value, "vf_true": sums.value}
        logged = {}
        if self._losses & WITH_POLICY:
            logged = {
                "Opt/entropy": sums.entropy,
                "Opt/negent": -self._entcoef * sums.entropy,
                "Opt/pg": sums.pg,
                "Opt/pi_kl": self._config.kl_penalty * sums.kl,
                "Opt/clipfrac": sums.clipped,
                "Opt/approxkl": sums.kl,
                "Opt/imp_samp_clipfrac": sums.capped,
                "Opt/loss_pi": self._policy_loss(sums),
            }
            if batch.old_policy is not None:
                logged["Opt/kl"] = sums.exact_kl
        if self._losses & WITH_CHANGE:
            logged["Opt/change_unexplained"] = sums.change
        if self._losses & WITH_VALUE:
            logged["Opt/loss_vf"] = sums.value
        return logged

    def _rollout(self, batch: Batch) -> Rollout:
        """Convert the batch for the C kernel, which takes continuous actions in the network's units."""
        known, rollout = self._rollouts.get(batch.worker, (None, None))
        if known is batch and rollout is not None:
            return rollout
        fused = self._fused
        log_prob = proximal = batch.log_prob
        if log_prob is not None:
            proximal = (log_prob if batch.proximal is None else batch.proximal) + fused.log_scale
            log_prob = log_prob + fused.log_scale
        rollout = Rollout(
            obs=batch.obs,
            mask=batch.mask,
            action=fused.in_network_units(batch.action),
            old_policy=fused.policy_in_network_units(batch.old_policy),
            log_prob=log_prob,
            proximal=proximal,
            advantage=batch.advantage,
            value=batch.value,
            target=required(batch.target),
            last_action=batch.state,
            change=batch.change,
        )
        rollout = fused.calls.checked_rollout(rollout, self._losses)
        # The auxiliary phase's batches are not cached: each is used once, and its frames
        # should not stay in memory.
        if not self._losses & DISTILS:
            self._rollouts[batch.worker] = batch, rollout
        return rollout

    def _ewma_log_prob(self, batch: Batch, steps: Tensor) -> Tensor:
        assert self._ewma is not None
        taken = batch.take(steps.view(-1, 1))
        policy = required(self._ewma.run(taken, POLICY).policy)
        log_prob = self._fused.model.distribution.log_prob(policy, taken.action)
        return log_prob.view(-1) + self._fused.log_scale
