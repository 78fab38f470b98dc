"""A logical worker, which plays its environments in the same way on whichever rank holds it."""

import math
from collections import deque
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from ppg_mpi.config.setup import Setup
from ppg_mpi.data import storage
from ppg_mpi.data.batch import Batch
from ppg_mpi.data.episodes import Episodes
from ppg_mpi.data.randomness import Purpose, seed_torch, stream
from ppg_mpi.envs import Masked, Step, VecEnv
from ppg_mpi.envs.masks import require_a_legal_action
from ppg_mpi.errors import SharedError
from ppg_mpi.machine.runtime import Runtime
from ppg_mpi.models.phasic import ABSENT
from ppg_mpi.ops.distributions import Distribution


class Worker:
    """Environments, their episodes, and the rollouts that wait `staleness` iterations to be trained on."""

    def __init__(self, index: int, envs: VecEnv, setup: Setup, runtime: Runtime, state_size: int) -> None:
        self.index, self.envs, self.config = index, envs, setup.config
        self._seed, self._runtime = setup.seed, runtime
        self.episodes = Episodes(self.config.num_envs, self.config.reward_gamma, self.config.log_info or ())
        self.rollouts_played = 0
        self.queue: deque[Batch] = deque()
        # A recurrent model's state, which is stored wherever a sequence of either phase can begin.
        self.state = (
            torch.zeros(self.config.num_envs, 1, state_size, dtype=torch.float32) if state_size else ABSENT
        )
        aux_length = self.config.nstep // self.config.aux_spans if self.config.has_aux_phase else 0
        self.steps_per_state = math.gcd(self.config.shuffled_length, aux_length)

    def seed_torch(self) -> None:
        """For an encoder that draws random numbers during the next rollout."""
        seed_torch(self._seed, Purpose.PLAYING, self.index, self.rollouts_played)

    def observe(self) -> np.ndarray:
        return self.finite_obs(self.envs.observe())

    def finish_rollout(self, steps: list[Step], **fields: Any) -> Batch:
        """The rollout, from the environments' steps and the fields that came from the model."""
        reward = self._finite("reward", np.stack([step.reward for step in steps], 1))
        last_obs = self.observe().copy()
        self._finite("value estimate", fields["value"].numpy())
        self.episodes.record(steps)
        self.rollouts_played += 1
        self.state = fields["last_state"]
        return Batch(
            worker=self.index,
            reward=torch.from_numpy(reward),
            done=torch.from_numpy(np.stack([step.done for step in steps], 1)),
            last_obs=torch.from_numpy(last_obs[:, None]),
            **fields,
        )

    def enqueue(self, rollout: Batch) -> None:
        """Take back a finished rollout, once it has the rewards to learn from."""
        if limit := self.config.clip_reward:
            rollout = rollout.replace(reward=rollout.reward.clamp(-limit, limit))
        running_return = self.episodes.discount(rollout.reward.numpy(), rollout.done.numpy())
        self.queue.append(rollout.replace(running_return=torch.from_numpy(running_return)))

    def dequeue(self) -> Batch:
        return storage.with_frames(self.queue.popleft(), self.envs, self._runtime.world.tick)

    def action_noise(self, distribution: Distribution) -> np.ndarray:
        """All the randomness of the next rollout's actions, as (time, environment, ...)."""
        rng = stream(self._seed, Purpose.ACTIONS, self.index, self.rollouts_played)
        return distribution.noise(rng, self.config.nstep, self.config.num_envs)

    def mask(self) -> Tensor:
        if not self.config.action_mask:
            return ABSENT
        mask = cast(Masked, self.envs).action_mask()
        require_a_legal_action(
            mask, self.envs.action_spec, f"of worker {self.index} ({self.config.env_name})"
        )
        return torch.from_numpy(mask[:, None].copy())

    def finite_obs(self, obs: np.ndarray) -> np.ndarray:
        # Checked at once: the action for a NaN observation is NaN too, and that can crash a simulator.
        if rows := self.envs.observation_spec.non_finite_rows(obs):
            raise self._non_finite("observation", rows[0])
        return obs

    def _finite(self, what: str, array: np.ndarray) -> np.ndarray:
        if not np.isfinite(array).all():
            raise self._non_finite(what, np.argwhere(~np.isfinite(array))[0, 0])
        return array

    def _non_finite(self, what: str, row: int) -> SharedError:
        return SharedError(
            f"Worker {self.index} got a non-finite {what} (row {row} of its batch) in rollout "
            f"{self.rollouts_played}. Check the environment for NaN and overflow."
        )

    def state_dict(self) -> dict[str, Any]:
        return {
            "rollouts_played": self.rollouts_played,
            "envs": self.envs.state_dict(),
            "episodes": self.episodes.state_dict(),
            "queue": list(map(storage.save_rollout, self.queue)),
            "recurrent_state": self.state,
        }

    def load_state_dict(self, state: dict[str, Any]) -> bool:
        """False if the environments could not be put back, and began new episodes instead."""
        tick = self._runtime.world.tick
        self.rollouts_played = state["rollouts_played"]
        self.episodes.load_state_dict(state["episodes"])
        self.queue = deque(storage.load_rollout(one, self.index, self.envs, tick) for one in state["queue"])
        exact = self.envs.load_state_dict(state["envs"], tick)
        if self.state is not None:
            self.state = state["recurrent_state"] if exact else torch.zeros_like(self.state)
        if not exact:
            self.episodes.restart()
        return exact
