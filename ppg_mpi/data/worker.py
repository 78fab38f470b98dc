"""A logical worker, which plays in the same way on whichever rank holds it."""

from typing import Any

import numpy as np
import torch

from ppg_mpi.config.setup import Setup
from ppg_mpi.data.episodes import Episodes
from ppg_mpi.data.randomness import Purpose, stream
from ppg_mpi.data.store import Store
from ppg_mpi.envs import VecEnv
from ppg_mpi.machine.runtime import Runtime
from ppg_mpi.models.phasic import ABSENT
from ppg_mpi.ops.distributions import Distribution


class Worker:
    """Environments, their running episodes, and the store of what they have played."""

    def __init__(self, index: int, envs: VecEnv, setup: Setup, runtime: Runtime, state_size: int) -> None:
        config = self.config = setup.config
        self.index, self.envs, self.seed, self._tick = index, envs, setup.seed, runtime.world.tick
        self.episodes = Episodes(config.num_envs, config.log_info or (), getattr(envs, "agents", ()))
        self.store = Store(index, envs, self._tick, config)
        self.info_keys: tuple[str, ...] = ()  # what to record from each step's info
        self.rollouts_played = 0
        # Each episode's discounted rewards so far, as they count towards the next step's. See returns.py.
        self.running_return = np.zeros(config.num_envs)
        # The model's memory, if it has one.
        self.state = (
            torch.zeros(config.num_envs, 1, state_size, dtype=torch.float32) if state_size else ABSENT
        )
        self.steps_per_state = config.steps_per_state

    def action_noise(self, distribution: Distribution) -> np.ndarray:
        """All the randomness of the next rollout's actions, as (time, environment, ...)."""
        rng = stream(self.seed, Purpose.ACTIONS, self.index, self.rollouts_played)
        return distribution.noise(rng, self.config.nstep, self.config.num_envs)

    def state_dict(self) -> dict[str, Any]:
        return {
            "rollouts_played": self.rollouts_played,
            "envs": self.envs.state_dict(),
            "episodes": self.episodes.state_dict(),
            "running_return": self.running_return.copy(),
            "store": self.store.state_dict(),
            "recurrent_state": self.state,
        }

    def load_state_dict(self, state: dict[str, Any]) -> bool:
        """False if the environments could not be put back, and began new episodes instead."""
        self.rollouts_played = state["rollouts_played"]
        self.episodes.load_state_dict(state["episodes"])
        self.store.load_state_dict(state["store"], self.info_keys)
        exact = self.envs.load_state_dict(state["envs"], self._tick)
        self.running_return = state["running_return"] * exact
        if self.state is not None:
            self.state = state["recurrent_state"] if exact else torch.zeros_like(self.state)
        if not exact:
            self.episodes.restart()
        return exact
