"""The adapter for an environment that was written, or wrapped, for rsl_rl."""

import inspect
from typing import Any

import numpy as np

from ppg_mpi.envs.adapters.base import attribute, close, unwrapped
from ppg_mpi.envs.adapters.isaac_lab import FromIsaacLab
from ppg_mpi.errors import InputError, SharedError


class FromRslRl(FromIsaacLab):
    """Adapts an environment with rsl_rl's VecEnv interface.

    Such an environment usually wraps a simulator of Isaac Lab or mjlab, whose `cfg` still applies.
    """

    _has_extra_groups = False

    def __init__(self, env: Any, version: int) -> None:
        super().__init__(env, version)
        self.unwrapped = unwrapped(env)
        self.only_clips_actions = version > 1 and getattr(env, "clip_actions", None) is not None

    @staticmethod
    def suits(env: Any) -> bool:
        """Whether `env` has rsl_rl's `get_observations` and `num_actions`."""
        return hasattr(env, "get_observations") and hasattr(env, "num_actions")

    @property
    def outermost(self) -> Any:
        """The adapter itself, since rsl_rl's interface lacks `unwrapped`, `render` and `close`."""
        return self

    def observation_space(self) -> Any:
        """Return None, so that the space is inferred from the first observations.

        The wrapper's observation groups need not match the space of the simulator inside it.
        """
        return None

    def action_space(self) -> Any:
        """Return the declared action space, or an unbounded Box if it does not match `num_actions`."""
        from gymnasium import spaces

        declared = super().action_space() if self.version > 1 else None
        if declared is not None:
            # Accept both sizes for `num_actions`: Isaac Lab counts a Discrete action as one-hot, though its
            # `step` takes an index.
            sizes = [spaces.flatdim(declared), np.prod(declared.shape or ())]
            if self.env.num_actions in sizes:
                return declared
        return spaces.Box(-np.inf, np.inf, (self.env.num_actions,))

    def takes_choices_as_a_column(self) -> bool:
        """Return True: rsl_rl's actions always have the shape (N, components)."""
        return True

    def start(self, seed: int) -> tuple[Any, Any]:
        """Return the first (observations, info) without a reset, as rsl_rl does.

        The environment is ready when it is made, and its curriculum would count a further reset.
        """
        if self.version == 1:
            return self.reset(seed)
        self._seed(seed)
        return self._observe(), attribute(self.env, "extras") or {}

    def reset(self, seed: int) -> tuple[Any, Any]:
        """Restart all episodes, and return (observations, info).

        rsl_rl's interface has no `reset`, but most environments have one. Any other is only reseeded.
        """
        self._seed(seed)
        if _can_reset_all(self.env):
            self.env.reset()
        return self._observe(), attribute(self.env, "extras") or {}

    def reset_some(self, ended: Any) -> tuple[Any, Any]:
        """Reset the environments flagged in the bool (N,) tensor `ended`, through the wrapped simulator."""
        if not hasattr(inner := getattr(self.env, "env", self.unwrapped), "reset"):
            raise InputError(
                "rsl_rl needs an environment that resets itself. This simulator has no reset to call "
                "instead, so turn its automatic resets on."
            )
        _, info = self._reset_through(inner, ended)
        return self._observe(), info

    def step(self, action: Any) -> tuple[Any, ...]:
        """Step all environments, and convert rsl_rl's four results to Gymnasium's five."""
        if len(results := self.env.step(action)) != 4:
            raise SharedError(
                f"The simulator's step returned {len(results)} results. As for rsl_rl, it must return "
                "(observations, rewards, dones, extras), with any privileged observations as a group of "
                "the observations."
            )
        obs, reward, done, extras = results
        obs = self._groups(obs, extras) if self._has_extra_groups else obs
        timed_out = done.bool() & (extras["time_outs"].bool() if "time_outs" in extras else False)
        return obs, reward, done.bool() & ~timed_out, timed_out, extras

    def render(self) -> Any:
        """Return the wrapped simulator's picture."""
        return self.unwrapped.render()

    def close(self) -> None:
        """Close the environment."""
        close(self.env)

    def _seed(self, seed: int) -> None:
        if callable(getattr(self.env, "seed", None)):
            self.env.seed(seed)

    def _observe(self) -> Any:
        seen = self.env.get_observations()
        return self._groups(*seen) if isinstance(seen, tuple) else seen

    def _groups(self, obs: Any, extras: Any) -> Any:
        """Join the observation groups. Before version 3, rsl_rl returns all but the policy's in `extras`."""
        self._has_extra_groups = True
        return {**extras.get("observations", {}), "policy": obs}


def _can_reset_all(env: Any) -> bool:
    try:
        inspect.signature(env.reset).bind()
    except (AttributeError, TypeError):
        return False
    return True
