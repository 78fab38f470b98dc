"""An environment that was written, or wrapped, for rsl_rl."""

import inspect
from typing import Any

import numpy as np

from ppg_mpi.envs.adapters.base import attribute, close, unwrapped
from ppg_mpi.envs.adapters.isaac_lab import FromIsaacLab
from ppg_mpi.errors import InputError, SharedError


class FromRslRl(FromIsaacLab):
    """Inside, there is usually a simulator of Isaac Lab or mjlab, whose settings still hold."""

    _has_extra_groups = False

    def __init__(self, env: Any, version: int) -> None:
        super().__init__(env, version)
        self.unwrapped = unwrapped(env)
        self.only_clips_actions = version > 1 and getattr(env, "clip_actions", None) is not None

    @staticmethod
    def suits(env: Any) -> bool:
        return hasattr(env, "get_observations") and hasattr(env, "num_actions")

    @property
    def outermost(self) -> Any:
        return self

    def observation_space(self) -> Any:
        return None  # The groups need not be those of the space inside.

    def action_space(self) -> Any:
        """The declared one, unless a wrapper has changed the number of actions."""
        from gymnasium import spaces

        declared = super().action_space() if self.version > 1 else None
        if declared is not None:
            # Isaac Lab counts a Discrete as if it were one-hot, though it takes the choice itself.
            sizes = [spaces.flatdim(declared), np.prod(declared.shape or ())]
            if self.env.num_actions in sizes:
                return declared
        return spaces.Box(-np.inf, np.inf, (self.env.num_actions,))

    def takes_choices_as_a_column(self) -> bool:
        return True

    def start(self, seed: int) -> tuple[Any, Any]:
        """rsl_rl takes an environment as it was made. A further reset would count in its curriculum."""
        if self.version == 1:
            return self.reset(seed)
        self._seed(seed)
        return self._observe(), attribute(self.env, "extras") or {}

    def reset(self, seed: int) -> tuple[Any, Any]:
        """For starting again. rsl_rl's interface has no such method, but most environments do."""
        self._seed(seed)
        if _can_reset_all(self.env):
            self.env.reset()
        return self._observe(), attribute(self.env, "extras") or {}

    def reset_some(self, ended: Any) -> tuple[Any, Any]:
        if not hasattr(inner := getattr(self.env, "env", self.unwrapped), "reset"):
            raise InputError("rsl_rl needs an environment that resets itself. Turn its automatic resets on.")
        _, info = self._reset_through(inner, ended)
        return self._observe(), info

    def step(self, action: Any) -> tuple[Any, ...]:
        if len(results := self.env.step(action)) != 4:
            raise SharedError(
                f"The simulator's step returned {len(results)} results. As for rsl_rl, it must return "
                "(observations, rewards, dones, extras), with any privileged ones as a group of the first."
            )
        obs, reward, done, extras = results
        obs = self._groups(obs, extras) if self._has_extra_groups else obs
        timed_out = done.bool() & (extras["time_outs"].bool() if "time_outs" in extras else False)
        return obs, reward, done.bool() & ~timed_out, timed_out, extras

    def render(self) -> Any:
        return self.unwrapped.render()

    def close(self) -> None:
        close(self.env)

    def _seed(self, seed: int) -> None:
        if callable(getattr(self.env, "seed", None)):
            self.env.seed(seed)

    def _observe(self) -> Any:
        seen = self.env.get_observations()
        return self._groups(*seen) if isinstance(seen, tuple) else seen

    def _groups(self, obs: Any, extras: Any) -> Any:
        """Before version 3, rsl_rl gives the policy's group alone, and the others among the extras."""
        self._has_extra_groups = True
        return {**extras.get("observations", {}), "policy": obs}


def _can_reset_all(env: Any) -> bool:
    try:
        inspect.signature(env.reset).bind()
    except (AttributeError, TypeError):
        return False
    return True
