"""From rollouts to what the policy phase learns from: scaled rewards, value targets and advantages."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppg_mpi.config import Config
from ppg_mpi.data.batch import Rollout, as_steps
from ppg_mpi.machine.runtime import Runtime
from ppg_mpi.models.phasic import PhasicValueModel
from ppg_mpi.ops.gae import gae
from ppg_mpi.ops.vtrace import vtrace_targets
from ppg_mpi.parallel.moments import Moments, pool

REWARD_LIMIT = 10.0
EPSILON = 1e-8


@dataclass(frozen=True)
class Batch:
    """One worker's rollout, ready to train on. Arrays are (environment, time)."""

    rollout: Rollout
    reward: np.ndarray  # scaled, and with the value beyond a time limit added
    target: np.ndarray
    advantage: np.ndarray
    behaviour: np.ndarray  # log-probabilities of the actions
    proximal: np.ndarray


class Returns:
    """Holds the running statistics of rewards and advantages, which are pooled over all workers."""

    def __init__(self, config: Config, model: PhasicValueModel, runtime: Runtime) -> None:
        self._config, self._model, self._runtime = config, model, runtime
        # Mean 0 and variance 1, with next to no weight.
        self._running_return = Moments(1e-4, 0.0, 1e-4)
        self._advantage = Moments()

    def compute(self, rollouts: list[Rollout]) -> tuple[list[Batch], dict[str, float]]:
        """The batches, and their log columns."""
        config, world = self._config, self._runtime.world
        parts = [{"return": Moments.of(rollout.running_return.ravel())} for rollout in rollouts]
        self._running_return += pool(world, parts)["return"]
        rewards = [self._scale(rollout.reward) for rollout in rollouts]
        batches = list(map(self._batch, rollouts, rewards))

        pooled = pool(world, map(_moments, batches, rewards))
        self._advantage = self._advantage * config.adv_ewma_decay + pooled["Adv"]
        if config.normalize_advantage:
            mean, std = float(self._advantage.mean), float(self._advantage.std)
            batches = [
                replace(batch, advantage=(batch.advantage - mean) / (std + EPSILON)) for batch in batches
            ]
        return batches, _columns(pooled | {"AdvEwma": self._advantage})

    def _scale(self, reward: np.ndarray) -> np.ndarray:
        if not self._config.normalize_reward:
            return reward
        return np.clip(
            reward / math.sqrt(self._running_return.variance + EPSILON), -REWARD_LIMIT, REWARD_LIMIT
        )

    def _batch(self, rollout: Rollout, scaled_reward: np.ndarray) -> Batch:
        config = self._config
        reward = scaled_reward + config.gamma * rollout.timeout_value
        behaviour = proximal = rollout.log_prob
        ratios_matter = config.staleness or min(config.rho_clip_ratio, config.c_clip_ratio) < 1
        if ratios_matter and config.objective == "vtrace" and config.has_aux_phase:
            target, advantage = self._vtrace(rollout, reward)
        else:
            # With ratios of 1 these are V-trace's targets too. Without an auxiliary phase it only logs them.
            value = self._with_last_value(rollout.value, rollout)
            advantage = _by_env(
                gae(
                    value,
                    _by_time(reward),
                    _by_time(rollout.done),
                    gamma=config.gamma,
                    lambda_=config.lambda_,
                )
            )
            target = rollout.value + advantage
        if config.staleness and config.objective == "ppo":
            if config.staleness_loss == "proximal":
                behaviour = proximal = self._current_log_prob(rollout)
            elif config.staleness_loss == "decoupled" and config.kl_ewma_decay is None:
                proximal = self._current_log_prob(rollout)
        return Batch(rollout, reward, target, advantage, behaviour, proximal)

    def _vtrace(self, rollout: Rollout, reward: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        both = self._runtime.infer(self._model.policy_beside_value, as_steps(rollout.obs))
        log_ratio = self._log_prob(both[:, :-1], rollout) - rollout.log_prob
        value = self._with_last_value(both[:, -1].view(reward.shape).cpu().numpy(), rollout)
        target, advantage = vtrace_targets(
            _by_time(log_ratio),
            value,
            _by_time(reward),
            _by_time(rollout.done),
            **vtrace_settings(self._config),
        )
        return _by_env(target), _by_env(advantage)

    def _with_last_value(self, value: np.ndarray, rollout: Rollout) -> Tensor:
        last = self._runtime.infer(self._model.value, rollout.last_obs).cpu()
        return torch.cat([_by_time(value), last.unsqueeze(0)])

    def _current_log_prob(self, rollout: Rollout) -> np.ndarray:
        return self._log_prob(self._runtime.infer(self._model.policy, as_steps(rollout.obs)), rollout)

    def _log_prob(self, params: Tensor, rollout: Rollout) -> np.ndarray:
        action = self._runtime.tensor(as_steps(rollout.action))
        log_prob = self._model.distribution.log_prob(params, action)
        return log_prob.view(rollout.reward.shape).cpu().numpy()

    def state_dict(self) -> dict[str, Any]:
        return {
            "running_return": self._running_return.state_dict(),
            "advantage": self._advantage.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._running_return = Moments.from_state_dict(state["running_return"])
        self._advantage = Moments.from_state_dict(state["advantage"])


def vtrace_settings(config: Config) -> dict[str, Any]:
    names = ("gamma", "lambda_", "rho_clip_ratio", "c_clip_ratio", "rho_pg_clip_ratio")
    return {name: getattr(config, name) for name in names}


def _by_time(array: np.ndarray) -> Tensor:
    return torch.from_numpy(array.T.copy())


def _by_env(tensor: Tensor) -> np.ndarray:
    return tensor.numpy().T.copy()


def _moments(batch: Batch, scaled_reward: np.ndarray) -> dict[str, Moments]:
    arrays = {
        "reward": scaled_reward,
        "error": batch.target - batch.rollout.value,
        "Vpred": batch.rollout.value,
        "Vtarg": batch.target,
        "Adv": batch.advantage,
    }
    return {name: Moments.of(array.ravel()) for name, array in arrays.items()}


def _columns(pooled: dict[str, Moments]) -> dict[str, float]:
    error, total = pooled["error"].variance, pooled["Vtarg"].variance
    columns = {
        "Misc/FrameRewMean": pooled["reward"].mean,
        "VFStats/EV": 1 - error / total if total else math.nan,
    }
    for name in ("Vpred", "Vtarg", "Adv", "AdvEwma"):
        columns |= {f"VFStats/{name}Mean": pooled[name].mean, f"VFStats/{name}Std": pooled[name].std}
    return {name: float(value) for name, value in columns.items()}
