"""What a worker plays in one iteration. Arrays are (environment, time, ...) and are never modified."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ppg_mpi.envs import Replayable, VecEnv
from ppg_mpi.errors import InputError
from ppg_mpi.parallel.world import World


@dataclass(frozen=True)
class Footage:
    """A rollout's observations: kept, or as the means to render them again, or both."""

    obs: np.ndarray | None
    start_states: list[bytes] | None
    action: np.ndarray

    def compact(self) -> "Footage":
        """Without the frames, if they can be rendered again. That is about 250 times smaller."""
        return self if self.start_states is None else replace(self, obs=None)

    def rendered(self, envs: VecEnv, world: World) -> "Footage":
        if self.obs is not None:
            return self
        assert isinstance(envs, Replayable) and self.start_states is not None
        return replace(self, obs=envs.replay(self.start_states, self.action, world.tick))

    def check_playable(self, envs: VecEnv, world: World) -> None:
        """Raise InputError now if `rendered` would fail later."""
        if self.obs is not None or self.start_states is None:
            return
        if not isinstance(envs, Replayable):
            raise InputError("The checkpoint holds Procgen states. Install the Procgen package in run.json.")
        envs.replay(self.start_states[:1], self.action[:1, :1], world.tick)

    def state_dict(self) -> dict[str, Any]:
        return {"obs": self.compact().obs, "start_states": self.start_states, "action": self.action}

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> "Footage":
        return cls(state["obs"], state["start_states"], state["action"])


@dataclass(frozen=True)
class Rollout:
    footage: Footage
    last_obs: np.ndarray  # (environment, ...): what follows the last step
    log_prob: np.ndarray  # of the action, under the policy that took it
    value: np.ndarray
    reward: np.ndarray
    done: np.ndarray
    timeout_value: np.ndarray  # the final observation's value where a time limit ended an episode, else 0
    running_return: np.ndarray  # the discounted reward so far, whose spread scales the rewards

    @property
    def obs(self) -> np.ndarray:
        assert self.footage.obs is not None, "Footage.rendered comes first"
        return self.footage.obs

    @property
    def action(self) -> np.ndarray:
        return self.footage.action

    def state_dict(self) -> dict[str, Any]:
        return {
            "footage": self.footage.state_dict(),
            "last_obs": self.last_obs,
            "log_prob": self.log_prob,
            "value": self.value,
            "reward": self.reward,
            "done": self.done,
            "timeout_value": self.timeout_value,
            "running_return": self.running_return,
        }

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> "Rollout":
        keys = ("last_obs", "log_prob", "value", "reward", "done", "timeout_value", "running_return")
        return cls(Footage.from_state_dict(state["footage"]), *(state[key] for key in keys))


def as_steps(array: np.ndarray) -> np.ndarray:
    """(environment, time, ...) as (step, ...), so that each trajectory's steps stay together."""
    return array.reshape(-1, *array.shape[2:])
