"""The adapter for Isaac Lab, for mjlab, which copies its interface, and for simulators like them."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np

from ppg_mpi.envs.adapters.base import Adapter, attribute, unwrapped
from ppg_mpi.errors import InputError


class FromIsaacLab(Adapter):
    """Adapts a simulator with Isaac Lab's interface, reading its `cfg` and its `episode_length_buf`."""

    @staticmethod
    def suits(env: Any) -> bool:
        """Whether `env` has one of Isaac Lab's attributes, or a `reset` that takes `env_ids`."""
        marks = ("cfg", "episode_length_buf", "actions")
        return any(attribute(env, name) is not None for name in marks) or _resets_by_ids(unwrapped(env))

    def action_space(self) -> Any:
        """Return one environment's action space, converting mjlab's own space class to a Gymnasium Box."""
        from gymnasium import spaces

        space = super().action_space()
        if space is None or isinstance(space, spaces.Space) or hasattr(space, "sample"):
            return space
        # Convert mjlab's own action space class, which holds only a shape and bounds, to a Gymnasium Box.
        low = np.full(space.shape, space.low, np.float32)
        high = np.full(space.shape, space.high, np.float32)
        return spaces.Box(low, high)

    def takes_choices_as_a_column(self) -> bool:
        """Whether Discrete actions have the shape (N, 1), as in Isaac Lab's Direct tasks."""
        packages = {kind.__module__.partition(".")[0] for kind in type(unwrapped(self.env)).__mro__}
        return "isaaclab" in packages or _has_only_columns(attribute(self.env, "actions"))

    def autoreset_mode(self) -> Any:
        """Return "Disabled" if `cfg.auto_reset` is false, and otherwise the simulator's declared mode."""
        return "Disabled" if self._setting("auto_reset") is False else super().autoreset_mode()

    def _reset_through(self, env: Any, ended: Any) -> tuple[Any, Any]:
        if not (_resets_by_ids(env) or _resets_by_ids(unwrapped(env))):
            return super()._reset_through(env, ended)
        try:
            inspect.signature(env.reset).bind_partial(env_ids=None)
        except TypeError:
            raise InputError(
                f"The simulator's automatic resets are off, and the reset of the {type(env).__name__} around "
                "it takes no env_ids. Make that wrapper pass env_ids on, or turn automatic resets on."
            ) from None
        ids = np.flatnonzero(ended) if isinstance(ended, np.ndarray) else ended.nonzero()[:, 0]
        return env.reset(env_ids=ids)

    def time_limit_is_final(self) -> bool:
        """Whether `cfg.is_finite_horizon` is set.

        The simulator still reports such an episode's end as a time-out, and leaves the correction to its
        wrappers.
        """
        return self.version > 1 and bool(self._setting("is_finite_horizon"))

    def clock(self) -> tuple[Any, Any] | None:
        """Return the simulator's `episode_length_buf` and `max_episode_length`, or None if it lacks one."""
        steps = attribute(self.env, "episode_length_buf")
        limit = attribute(self.env, "max_episode_length")
        return None if steps is None or limit is None else (steps, limit)

    def _setting(self, name: str) -> Any:
        cfg = attribute(self.env, "cfg")
        return cfg.get(name) if isinstance(cfg, Mapping) else getattr(cfg, name, None)


def _resets_by_ids(env: Any) -> bool:
    try:
        return "env_ids" in inspect.signature(env.reset).parameters
    except (AttributeError, ValueError):  # `inspect.signature` may raise for a function written in C.
        return False


def _has_only_columns(buffer: Any) -> bool:
    if isinstance(buffer, Mapping | tuple):
        return all(map(_has_only_columns, buffer.values() if isinstance(buffer, Mapping) else buffer))
    return hasattr(buffer, "detach") and buffer.ndim > 1
