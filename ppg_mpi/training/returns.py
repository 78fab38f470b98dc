"""Scaling rewards and advantages, by running statistics that are pooled over all workers."""

import math
from typing import Any

from torch import Tensor

from ppg_mpi.config.setup import Setup
from ppg_mpi.data.batch import Batch
from ppg_mpi.data.randomness import Purpose, seed_torch
from ppg_mpi.parallel.moments import Moments, pool
from ppg_mpi.parallel.world import World
from ppg_mpi.training.objectives import PolicyObjective

REWARD_LIMIT = 10.0
EPSILON = 1e-8


class Returns:
    """Turns rollouts into what the policy phase learns from, and holds the statistics for that."""

    def __init__(self, setup: Setup, objective: PolicyObjective, world: World) -> None:
        self._config, self._seed, self._objective, self._world = setup.config, setup.seed, objective, world
        # Mean 0 and variance 1, with next to no weight.
        self._running_return = Moments(1e-4, 0.0, 1e-4)
        self._advantage = Moments()

    def compute(self, rollouts: list[Batch], iteration: int) -> tuple[list[Batch], dict[str, float]]:
        """The rollouts with scaled rewards, targets and advantages; and their log columns. Collective."""
        config = self._config
        parts = [{"return": Moments.of(rollout.running_return.flatten())} for rollout in rollouts]
        self._running_return += pool(self._world, parts)["return"]
        batches, parts = [], []
        for rollout in rollouts:
            seed_torch(self._seed, Purpose.TARGETS, rollout.worker, iteration)
            scaled = self._scale(rollout.reward)
            reward = scaled + config.gamma * rollout.timeout_value
            batches.append(
                self._objective.prepare(
                    rollout.replace(reward=reward, timeout_value=None, running_return=None)
                )
            )
            parts.append(_moments(batches[-1], scaled))

        pooled = pool(self._world, parts)
        self._advantage = self._advantage * config.adv_ewma_decay + pooled["Adv"]
        if config.normalize_advantage:
            mean, std = float(self._advantage.mean), float(self._advantage.std)
            batches = [
                batch.replace(advantage=(batch.advantage - mean) / (std + EPSILON)) for batch in batches
            ]
        return batches, _columns(pooled | {"AdvEwma": self._advantage})

    def _scale(self, reward: Tensor) -> Tensor:
        if not self._config.normalize_reward:
            return reward
        return (reward / math.sqrt(self._running_return.variance + EPSILON)).clamp(
            -REWARD_LIMIT, REWARD_LIMIT
        )

    def state_dict(self) -> dict[str, Any]:
        return {
            "running_return": self._running_return.state_dict(),
            "advantage": self._advantage.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._running_return = Moments.from_state_dict(state["running_return"])
        self._advantage = Moments.from_state_dict(state["advantage"])


def _moments(batch: Batch, scaled_reward: Tensor) -> dict[str, Moments]:
    tensors = {
        "reward": scaled_reward,
        "error": batch.target - batch.value,
        "Vpred": batch.value,
        "Vtarg": batch.target,
        "Adv": batch.advantage,
    }
    return {name: Moments.of(tensor.flatten()) for name, tensor in tensors.items()}


def _columns(pooled: dict[str, Moments]) -> dict[str, float]:
    error, total = pooled["error"].variance, pooled["Vtarg"].variance
    columns = {
        "Misc/FrameRewMean": pooled["reward"].mean,
        "VFStats/EV": 1 - error / total if total else math.nan,
    }
    for name in ("Vpred", "Vtarg", "Adv", "AdvEwma"):
        columns |= {f"VFStats/{name}Mean": pooled[name].mean, f"VFStats/{name}Std": pooled[name].std}
    return {name: float(value) for name, value in columns.items()}
