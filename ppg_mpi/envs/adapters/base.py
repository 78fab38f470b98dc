"""Gymnasium's vector interface, from which the other libraries' adapters state their differences."""

import numbers
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from ppg_mpi.envs.gym import takes_a_seed
from ppg_mpi.envs.protocol import Logged
from ppg_mpi.errors import InputError

# Gymnasium's RecordEpisodeStatistics reports an episode's return, length and seconds under these names.
GYMNASIUMS_STATISTICS = ("r", "l", "t")


class Adapter:
    """`version` is the run's `env_version`."""

    # Whether a row whose step did not count still raises a flag, for as long as its next step will not count.
    flags_idle_rows = False
    # Whether the bounds of continuous actions only clip them, and say nothing about their scale.
    only_clips_actions = False
    # False once an environment has let `reset_some` pass without looking at whom it named.
    has_read_the_mask = True

    def __init__(self, env: Any, version: int) -> None:
        self.env = env
        self.version = version
        self.num_envs = attribute(env, "num_envs") or attribute(env, "num_agents")

    @property
    def outermost(self) -> Any:
        """The layer from which a checkpoint and a run's record describe the environment."""
        return self.env

    def observation_space(self) -> Any:
        return attribute(self.env, "single_observation_space")

    def action_space(self) -> Any:
        return attribute(self.env, "single_action_space")

    def takes_choices_as_a_column(self) -> bool:
        """Whether a batch of Discrete actions has the shape (N, 1), and not (N,)."""
        return False

    def autoreset_mode(self) -> Any:
        """A value of Gymnasium's AutoresetMode, or None if the environment does not say."""
        # The attribute comes first: vector environments of one task share their metadata, which therefore
        # shows the mode of the one that was made last.
        metadata = attribute(self.env, "metadata") or {}
        return getattr(unwrapped(self.env), "autoreset_mode", None) or metadata.get("autoreset_mode")

    def start(self, seed: int) -> tuple[Any, Any]:
        """The first observations and info of an environment that has just been made."""
        return self.reset(seed)

    def reset(self, seed: int) -> tuple[Any, Any]:
        first = self.env.reset(seed=seed) if takes_a_seed(self.env) else None
        if not isinstance(first, tuple) or len(first) != 2:
            raise InputError(
                "The vector environment's reset must take seed=, and return (observations, info)."
            )
        return first

    def reset_some(self, ended: Any) -> tuple[Any, Any]:
        """Reset those with a true flag. The observations are those of all."""
        return self._reset_through(self.env, ended)

    def _reset_through(self, env: Any, ended: Any) -> tuple[Any, Any]:
        options = _Options(reset_mask=ended)
        results = env.reset(options=options)
        self.has_read_the_mask = options.was_read
        return results

    def step(self, action: Any) -> tuple[Any, ...]:
        return self.env.step(action)

    def time_limit_is_final(self) -> bool:
        """Whether the time limit is a part of the task, so that nothing can be earned after it."""
        return False

    def clock(self) -> tuple[Any, Any] | None:
        """The buffer that counts each episode's steps, and the count at which the episode times out."""
        return None

    def log(self, info: Any, ended: Any, set_by_resets: Collection[str]) -> dict[str, Logged]:
        """The figures in a step's info. `set_by_resets` has the names that the first reset's log had."""
        if not isinstance(info, Mapping) or not ("log" in info or "episode" in info or "final_info" in info):
            return {}
        found = {}
        for table in (info, info.get("final_info")):
            for name, value in numbers_under(table, "log").items():
                is_of_episodes = name in set_by_resets or name.startswith("Episode")
                found[name] = Logged(_mean(value), "reset" if is_of_episodes else "step")
                # mjlab, and Isaac Lab where this is a whole number, count the episodes that a term has ended.
                if name.startswith("Episode_Termination/") and isinstance(value, int):
                    found[name] = Logged(value / ended.sum().clip(1), "episode")
            for name, value in numbers_under(table, "episode").items():
                if name not in GYMNASIUMS_STATISTICS:
                    is_batch = getattr(value, "shape", ()) == (self.num_envs,)
                    found[name] = Logged(value * 1.0 if is_batch else _mean(value), "episode")
        return found


class _Options(dict[str, Any]):
    """The options of a reset, which note whether they were read."""

    was_read = False

    def __getitem__(self, key: str) -> Any:
        self.was_read = True
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self.was_read = True
        return super().get(key, default)

    def pop(self, key: str, *default: Any) -> Any:
        self.was_read = True
        return super().pop(key, *default)


def numbers_under(info: Any, key: str) -> dict[str, Any]:
    """The numbers, arrays and tensors in that table of an info. A name like `_x` marks who has given `x`."""
    table = info.get(key) if isinstance(info, Mapping) else None
    if not isinstance(table, Mapping):
        return {}
    return {
        str(name): value
        for name, value in table.items()
        if str(name).isprintable() and not str(name).startswith("_") and _is_numeric(value)
    }


def _is_numeric(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biuf" and value.size > 0
    return value.numel() > 0 if hasattr(value, "numel") else isinstance(value, numbers.Real)


def _mean(value: Any) -> Any:
    """In new memory. A tensor stays on its device."""
    if hasattr(value, "double"):
        return value.double().mean() if value.ndim else value.clone()
    return float(np.mean(value, dtype=float) if isinstance(value, np.ndarray) else value)


def unwrapped(env: Any) -> Any:
    return getattr(env, "unwrapped", env)


def attribute(env: Any, name: str) -> Any:
    """None if it has none. Gymnasium's wrappers pass on only the attributes that they know."""
    return getattr(env, name, getattr(unwrapped(env), name, None))


def close(env: Any) -> None:
    if hasattr(env, "close"):
        env.close()
