"""The adapter for Gymnasium's vector interface. Other libraries' adapters override what differs from it."""

import numbers
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from ppg_mpi.envs.gym import takes_a_seed
from ppg_mpi.envs.protocol import Logged
from ppg_mpi.errors import InputError

# Gymnasium's RecordEpisodeStatistics reports an episode's return, length and seconds under these names.
GYMNASIUM_STATISTICS = ("r", "l", "t")


class Adapter:
    """Presents a batch of N environments with Gymnasium's vector interface to `VectorEnvs`.

    Args:
        env: What the user's `vec_env_fn` returned.
        version: The run's `env_version`.

    Attributes:
        num_envs: N, the number of rows in a batch.
        flags_idle_rows: Whether a row that is not in an episode reports an episode's end at every step, until
            it is in an episode again.
        only_clips_actions: Whether the bounds of continuous actions only clip them, and say nothing about
            their scale.
        has_read_the_mask: False if the environment ignored `options["reset_mask"]` in the last `reset_some`.
    """

    flags_idle_rows = False
    only_clips_actions = False
    has_read_the_mask = True

    def __init__(self, env: Any, version: int) -> None:
        self.env = env
        self.version = version
        self.num_envs = attribute(env, "num_envs") or attribute(env, "num_agents")

    @property
    def outermost(self) -> Any:
        """The object whose attributes a checkpoint saves, and which the run's record describes."""
        return self.env

    def observation_space(self) -> Any:
        """Return one environment's observation space, or None if it declares none."""
        return attribute(self.env, "single_observation_space")

    def action_space(self) -> Any:
        """Return one environment's action space, or None if it declares none."""
        return attribute(self.env, "single_action_space")

    def takes_choices_as_a_column(self) -> bool:
        """Whether a batch of Discrete actions has the shape (N, 1), and not (N,)."""
        return False

    def autoreset_mode(self) -> Any:
        """Return a value of Gymnasium's AutoresetMode, or None if the environment declares no mode."""
        # Prefer the `autoreset_mode` attribute to `metadata`: vector environments of one task share their
        # metadata, so it shows the mode of whichever was made last.
        metadata = attribute(self.env, "metadata") or {}
        return getattr(unwrapped(self.env), "autoreset_mode", None) or metadata.get("autoreset_mode")

    def start(self, seed: int) -> tuple[Any, Any]:
        """Return the first (observations, info) of an environment that has just been made."""
        return self.reset(seed)

    def reset(self, seed: int) -> tuple[Any, Any]:
        """Reset all environments with this seed, and return (observations, info)."""
        first = self.env.reset(seed=seed) if takes_a_seed(self.env) else None
        if not isinstance(first, tuple) or len(first) != 2:
            raise InputError(
                "The vector environment's reset must take seed=, and return (observations, info). Change it "
                "to do both, as in Gymnasium."
            )
        return first

    def reset_some(self, ended: Any) -> tuple[Any, Any]:
        """Reset only some of the environments.

        Args:
            ended: bool (N,), true for each environment to reset.

        Returns:
            The observations of all N environments, and the reset's info.
        """
        return self._reset_through(self.env, ended)

    def _reset_through(self, env: Any, ended: Any) -> tuple[Any, Any]:
        options = _Options(reset_mask=ended)
        results = env.reset(options=options)
        self.has_read_the_mask = options.was_read
        return results

    def step(self, action: Any) -> tuple[Any, ...]:
        """Step all environments.

        Args:
            action: A batch of N actions in the environment's own form.

        Returns:
            (observations, rewards, terminated, truncated, info), as in Gymnasium.
        """
        return self.env.step(action)

    def time_limit_is_final(self) -> bool:
        """Whether the time limit is part of the task, so that reaching it counts as termination."""
        return False

    def clock(self) -> tuple[Any, Any] | None:
        """Return the simulator's (N,) buffer of episode step counts and its time limit, or None.

        The trainer writes to the buffer to stagger the episodes' time-outs.
        """
        return None

    def log(self, info: Any, ended: Any, set_by_resets: Collection[str]) -> dict[str, Logged]:
        """Extract the metrics that the simulator reports in a step's info.

        Args:
            info: The info of a step or a reset.
            ended: bool (N,), true for each episode that has just ended.
            set_by_resets: The names in `info["log"]` that resets write, whose values are means over episodes.

        Returns:
            The metrics, by name.
        """
        if not isinstance(info, Mapping) or not ("log" in info or "episode" in info or "final_info" in info):
            return {}
        found = {}
        for table in (info, info.get("final_info")):
            for name, value in numbers_under(table, "log").items():
                is_of_episodes = name in set_by_resets or name.startswith("Episode")
                found[name] = Logged(_mean(value), "reset" if is_of_episodes else "step")
                # An int under "Episode_Termination/" counts the episodes that one termination condition ended
                # (in mjlab, and sometimes Isaac Lab). Log it as a fraction of all episodes that ended.
                if name.startswith("Episode_Termination/") and isinstance(value, int):
                    found[name] = Logged(value / ended.sum().clip(1), "episode")
            for name, value in numbers_under(table, "episode").items():
                if name not in GYMNASIUM_STATISTICS:
                    is_batch = getattr(value, "shape", ()) == (self.num_envs,)
                    found[name] = Logged(value * 1.0 if is_batch else _mean(value), "episode")
        return found


class _Options(dict[str, Any]):
    """The options of a reset, in a dict that records whether the environment has read it."""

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
    """Return the numbers, arrays and tensors in `info[key]`, by name.

    Names like `_x` are left out: Gymnasium uses them to flag which environments reported `x`.
    """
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
    """Return the mean, sharing no memory with `value`. A tensor stays on its device."""
    if hasattr(value, "double"):
        return value.double().mean() if value.ndim else value.clone()
    return float(np.mean(value, dtype=float) if isinstance(value, np.ndarray) else value)


def unwrapped(env: Any) -> Any:
    """Return the environment without its wrappers."""
    return getattr(env, "unwrapped", env)


def attribute(env: Any, name: str) -> Any:
    """Return an attribute of the environment or of its unwrapped task, or None if neither has it.

    Gymnasium's wrappers forward only the attributes that they know.
    """
    return getattr(env, name, getattr(unwrapped(env), name, None))


def close(env: Any) -> None:
    """Close the environment, if it has a `close` method."""
    if hasattr(env, "close"):
        env.close()
