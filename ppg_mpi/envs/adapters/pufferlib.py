"""The adapter for PufferLib's native environments, and for its Serial and Multiprocessing vectors."""

import ctypes
import numbers
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from ppg_mpi.envs.adapters.base import Adapter
from ppg_mpi.envs.protocol import Logged
from ppg_mpi.envs.spaces import children, space_name
from ppg_mpi.errors import InputError


class FromPufferLib(Adapter):
    """Adapts a PufferLib environment or vector, with one row for each agent.

    A native environment resets itself within the step that ends an episode. An emulated environment, which
    wraps one of Gymnasium or PettingZoo, is reset by its vector in place of the next step.
    """

    # PufferLib's emulation layer reports an absent agent as terminated at every step, not just once.
    flags_idle_rows = True

    def __init__(self, env: Any, version: int) -> None:
        super().__init__(env, version)
        if hasattr(env, "is_obs_emulated"):
            raise InputError(
                f"PufferLib's {type(env).__name__} never resets itself. Pass its function to "
                "pufferlib.vector.make, with the backend Serial or Multiprocessing."
            )
        if getattr(env, "agents_per_batch", env.num_agents) != env.num_agents:
            raise InputError(
                "This PufferLib vector steps a different subset of its environments each time, so a row of "
                "its batch does not follow one environment. Leave out batch_size."
            )
        self._is_emulated = version > 1 and bool(getattr(env, "emulated", False))
        self._packed_space = None
        driver = getattr(env, "driver_env", None)
        if self._is_emulated and getattr(driver, "is_obs_emulated", False):
            self._packed_space = getattr(driver, "env_single_observation_space", None)
            if self._packed_space is None:
                self._packed_space = env.driver_env.env.observation_space
        self._reports: list[Any] = []
        self._seed = 0
        self._steps = 0
        self._srand = ctypes.CDLL(None).srand

    @staticmethod
    def suits(env: Any) -> bool:
        """Whether `env` is PufferLib's.

        `num_agents` is not enough, since some Isaac Lab tasks have it too.
        """
        return hasattr(env, "num_agents") and (hasattr(env, "emulated") or not hasattr(env, "cfg"))

    def observation_space(self) -> Any:
        """Return one agent's observation space, as it was before PufferLib's emulation flattened it."""
        return super().observation_space() if self._packed_space is None else self._packed_space

    def autoreset_mode(self) -> Any:
        """Return "NextStep" for emulated environments.

        Native ones use "SameStep" unless they declare a mode.
        """
        return "NextStep" if self._is_emulated else super().autoreset_mode() or "SameStep"

    def reset(self, seed: int) -> tuple[Any, Any]:
        """Reset all environments, and return the unpacked observations and the infos."""
        self._seed = seed
        self._steps = 0
        obs, infos = super().reset(seed)
        return self._unpacked(obs), self._by_row(infos, np.zeros(self.num_envs, bool))

    def step(self, action: Any) -> tuple[Any, ...]:
        """Step all agents, and return Gymnasium's five results with the observations unpacked."""
        # PufferLib's native environments draw from C's global random generator. Reseed it at each step, or
        # the workers in one process would change each other's random numbers.
        self._steps += 1
        if self.version > 1:
            self._srand(hash((self._seed, self._steps)) % 2**31)
        if len(results := self.env.step(action)) != 5:
            return results
        obs, reward, terminated, truncated, infos = results
        self._reports = []
        if isinstance(infos, list):
            self._reports = infos
            infos = self._by_row(infos, np.logical_or(terminated, truncated))
        return self._unpacked(obs), reward, terminated, truncated, infos

    def log(self, info: Any, ended: Any, set_by_resets: Collection[str]) -> dict[str, Logged]:
        """Average the numbers in the last step's infos. See `Adapter.log` for the arguments.

        A native environment's info holds means over `n` episodes, which may have ended at earlier steps.
        """
        sums: dict[str, list[float]] = {}
        for report in filter(None, self._reports):
            weight = 1.0 if self._is_emulated else float(report.get("n", 1))
            for name, value in _numbers(report):
                if self._is_emulated or name != "n":
                    total, count = sums.get(name, (0.0, 0.0))
                    sums[name] = [total + weight * value, count + weight]
        reports = {
            name: Logged(total / count, "report", count) for name, (total, count) in sums.items() if count
        }
        return super().log(info, ended, set_by_resets) | reports

    def _by_row(self, infos: Any, ended: np.ndarray) -> Any:
        """Match a list of infos to the rows of the batch, or return {} if that is impossible.

        PufferLib leaves empty infos out of the list. They can therefore be matched only if every row gave
        one, or exactly the rows whose episodes have just ended.
        """
        if not isinstance(infos, list) or len(infos) == self.num_envs:
            return infos
        if not (self._is_emulated and infos and len(infos) == np.count_nonzero(ended)):
            return {}
        remaining = iter(infos)
        return [next(remaining) if flag else {} for flag in ended]

    def _unpacked(self, obs: np.ndarray) -> Any:
        """Undo PufferLib's emulation, which packs a Dict or Tuple observation into one row."""
        if self._packed_space is None:
            return obs
        records = obs.view(self.env.emulated["emulated_observation_dtype"])[:, 0]
        return _parts_of(records, self._packed_space)


def _parts_of(records: np.ndarray, space: Any) -> Any:
    if space_name(space) == "Dict":
        return {key: _parts_of(records[key], child) for key, child in children(space)}
    if space_name(space) == "Tuple":
        return tuple(_parts_of(records[f"f{key}"], child) for key, child in children(space))
    return records


def _numbers(report: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for key, value in report.items():
        name = f"{prefix}{key}"
        if isinstance(value, Mapping):
            yield from _numbers(value, f"{name}/")
        elif isinstance(value, numbers.Real | np.bool_) and name.isprintable():
            yield name, float(value)
