"""The policy phase's losses on one micro-batch: PPO's and V-trace's."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import mse_loss

from ppg_mpi.config import Config
from ppg_mpi.data.batch import as_steps
from ppg_mpi.machine.runtime import Runtime
from ppg_mpi.models.phasic import PhasicValueModel
from ppg_mpi.ops.distributions import Categorical
from ppg_mpi.ops.losses import approximate_kl, capped_behaviour, clip_log_ratio, surrogate_loss
from ppg_mpi.ops.vtrace import vtrace_loss, vtrace_loss_from_log_probs
from ppg_mpi.training.returns import Batch, vtrace_settings
from ppg_mpi.training.stage import Loss

LOGGED = (
    "entropy", "negent", "pg", "pi_kl", "clipfrac", "approxkl", "imp_samp_clipfrac", "loss_pi", "loss_vf"
)  # fmt: skip


class Objectives:
    """`steps` index a batch as (environment x time). With `log`, a loss also brings its log figures."""

    def __init__(
        self, config: Config, model: PhasicValueModel, ewma: PhasicValueModel | None, runtime: Runtime
    ) -> None:
        self._config, self._model, self._ewma, self._runtime = config, model, ewma, runtime

    def joint(self, batch: Batch, steps: np.ndarray, log: bool) -> Loss:
        obs = self._take(batch.rollout.obs, steps)
        params, value = self._model.policy_and_value(obs)
        policy_loss = self._ppo(batch, steps, obs, params, log)
        value_loss = self._regression(batch, steps, value, log)
        return Loss(policy_loss.value + value_loss.value, len(steps), policy_loss.logged | value_loss.logged)

    def policy(self, batch: Batch, steps: np.ndarray, log: bool) -> Loss:
        obs = self._take(batch.rollout.obs, steps)
        return self._ppo(batch, steps, obs, self._model.policy(obs), log)

    def value(self, batch: Batch, steps: np.ndarray, log: bool) -> Loss:
        return self._regression(batch, steps, self._model.value(self._take(batch.rollout.obs, steps)), log)

    def vtrace(self, batch: Batch, steps: np.ndarray, log: bool) -> Loss:
        """`steps` must be whole trajectories."""
        config, rollout, distribution = self._config, batch.rollout, self._model.distribution

        def by_time(tensor: Tensor) -> Tensor:
            return tensor.unflatten(0, (-1, config.nstep)).transpose(0, 1)

        params, value = map(by_time, self._model.policy_and_value(self._take(rollout.obs, steps)))
        arrays = (rollout.action, batch.behaviour, batch.reward, rollout.done)
        action, behaviour, reward, done = (by_time(self._take(array, steps)) for array in arrays)
        last_obs = rollout.last_obs[steps[:: config.nstep] // config.nstep]
        value = torch.cat([value, self._runtime.infer(self._model.value, last_obs).unsqueeze(0)])
        settings: dict[str, Any] = vtrace_settings(config) | {"done": done}

        if isinstance(distribution, Categorical):
            logits = _logits_with(behaviour, action, distribution.size)
            losses = vtrace_loss(params, logits, action, value, reward, kernel=config.kernel, **settings)
        else:
            log_prob, entropy = distribution.log_prob_and_entropy(params, action)
            losses = vtrace_loss_from_log_probs(log_prob, behaviour, entropy, value, reward, **settings)
        negent = -config.entcoef * losses.entropy_loss
        loss_pi, loss_vf = losses.policy_loss + negent, config.vfcoef * losses.value_loss
        if not log:
            return Loss(loss_pi + loss_vf, len(steps), {})
        log_prob = distribution.log_prob(params.detach(), action)
        logged = {
            "entropy": losses.entropy_loss,
            "negent": negent,
            "pg": losses.policy_loss,
            "approxkl": approximate_kl(log_prob, behaviour),
            "imp_samp_clipfrac": ((log_prob - behaviour).exp() > config.rho_pg_clip_ratio).float().mean(),
            "loss_pi": loss_pi,
            "loss_vf": loss_vf,
        }
        return Loss(loss_pi + loss_vf, len(steps), logged)

    def _ppo(self, batch: Batch, steps: np.ndarray, obs: Tensor, params: Tensor, log: bool) -> Loss:
        config, distribution = self._config, self._model.distribution
        action, recorded = self._take(batch.rollout.action, steps), self._take(batch.behaviour, steps)
        if config.entcoef or log:
            log_prob, entropy = distribution.log_prob_and_entropy(params, action)
        else:
            log_prob = distribution.log_prob(params, action)
        if self._ewma is None:
            proximal = recorded if batch.proximal is batch.behaviour else self._take(batch.proximal, steps)
        else:
            with torch.no_grad():
                proximal = distribution.log_prob(self._ewma.policy(obs), action)
        behaviour = capped_behaviour(log_prob, recorded, config.imp_samp_max)
        advantage = self._take(batch.advantage, steps)

        loss = pg = surrogate_loss(log_prob, behaviour, proximal, advantage, config.clip_param)
        if config.entcoef:
            loss = loss - config.entcoef * entropy.mean()
        if config.kl_penalty:
            loss = loss + config.kl_penalty * approximate_kl(log_prob, proximal)
        if not log:
            return Loss(loss, len(steps), {})
        with torch.no_grad():
            log_ratio, kl = log_prob - proximal, approximate_kl(log_prob, proximal)
            logged = {
                "entropy": entropy.mean(),
                "negent": -config.entcoef * entropy.mean(),
                "pg": pg,
                "pi_kl": config.kl_penalty * kl,
                "clipfrac": (clip_log_ratio(log_ratio, config.clip_param) != log_ratio).float().mean(),
                "approxkl": kl,
                "imp_samp_clipfrac": (behaviour != recorded).float().mean(),
                "loss_pi": loss,
            }
        return Loss(loss, len(steps), logged)

    def _regression(self, batch: Batch, steps: np.ndarray, value: Tensor, log: bool) -> Loss:
        loss = self._config.vfcoef * mse_loss(value, self._take(batch.target, steps))
        return Loss(loss, len(steps), {"loss_vf": loss} if log else {})

    def _take(self, array: np.ndarray, steps: np.ndarray) -> Tensor:
        return self._runtime.tensor(as_steps(array).take(steps, 0))


def _logits_with(log_prob: Tensor, action: Tensor, size: int) -> Tensor:
    """Logits under which `action` has `log_prob`. V-trace reads no more of the behaviour policy than that,
    so rollouts need not keep its logits."""
    others = (-torch.expm1(log_prob) / max(size - 1, 1)).log()
    return others.unsqueeze(-1).repeat(1, 1, size).scatter_(-1, action.unsqueeze(-1), log_prob.unsqueeze(-1))
