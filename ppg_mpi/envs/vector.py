"""A ready Gymnasium vector environment as a VecEnv, in any autoreset mode.

Its episodes have no seeds of their own. So a resume plays all its steps again from the start, while those are
few.
"""

from collections.abc import Callable, Mapping
from typing import Any
from zlib import crc32

import numpy as np

from ppg_mpi.envs.actions import ActionSpec
from ppg_mpi.envs.gym import MAX_REPLAY_STEPS, ActionHistory, describe
from ppg_mpi.envs.masks import as_masks, find_mask
from ppg_mpi.envs.observations import ObservationSpec
from ppg_mpi.envs.protocol import Step
from ppg_mpi.errors import InputError


class VectorEnvs:
    on_resume = (
        f"plays every step again, up to {MAX_REPLAY_STEPS:,} an environment; after that, starts new episodes"
    )
    _resetting: list[int]  # those whose next step only resets them
    _checksum: int  # of all observations and rewards so far

    def __init__(self, vec_env_fn: Callable[[int, int], Any], num_envs: int, seed: int, masked: bool) -> None:
        from gymnasium import vector

        self.num_envs, self._seed, self._masked = num_envs, seed, masked
        env = self._env = vec_env_fn(num_envs, seed)
        if not isinstance(env, vector.VectorEnv) or env.num_envs != num_envs:
            raise InputError(
                f"vec_env_fn must return a Gymnasium vector environment of {num_envs}, not {env!r:.80}."
            )
        self.observation_spec = ObservationSpec.from_space(env.single_observation_space)
        self.action_spec = ActionSpec.from_space(env.single_action_space)
        self.description = describe(getattr(env, "envs", [env])[0])
        self.frames_per_second = float(env.metadata.get("render_fps") or 30)
        # Not the metadata first: vector environments of one task share that dict, so it shows the last one's
        # mode.
        mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get(
            "autoreset_mode", "NextStep"
        )
        self._mode = vector.AutoresetMode(mode).name
        # Left alone, NEXT_STEP spends a step on each reset. This class can be asked to reset at once.
        if self._mode == "NEXT_STEP" and type(env) is vector.SyncVectorEnv:
            self._mode = "DISABLED"
        self._start(seed)

    def observe(self) -> np.ndarray:
        return self._observations

    def action_mask(self) -> np.ndarray:
        return self._legal

    def step(self, action: np.ndarray) -> Step:
        self._history.append(action, [0] if self._history.steps < MAX_REPLAY_STEPS else [self._history.steps])
        raw, reward, terminated, truncated, info = self._env.step(self.action_spec.decode(action))
        reward, done = np.array(reward, np.float32), np.logical_or(terminated, truncated)
        ended, cut_off = (
            np.flatnonzero(done).tolist(),
            np.flatnonzero(done & ~np.array(terminated, bool)).tolist(),
        )
        infos = {index: info_of_one(info.get("final_info", info), index) for index in ended}
        skipped, self._resetting = self._resetting, ended if self._mode == "NEXT_STEP" else []
        # A step that only resets becomes an episode of its own, which is cut off where it began. So it earns
        # nothing but that observation's own value, and no return crosses the reset.
        timed_out = {index: self._observations[index].copy() for index in skipped}
        done[skipped] = True
        self._take_in(raw, info)
        for index in cut_off:
            same_step = self._mode == "SAME_STEP"
            timed_out[index] = (
                self.observation_spec.encode(info["final_obs"][index])
                if same_step
                else self._observations[index]
            ).copy()
        if self._mode == "DISABLED" and ended:
            raw, info = self._env.reset(options={"reset_mask": done.copy()})
            self._take_in(raw, info, ended)
        self._checksum = crc32(reward.data, crc32(self._observations.data, self._checksum))
        return Step(reward, done, timed_out, infos, tuple(skipped))

    def render(self) -> np.ndarray:
        return self._env.render()[0]

    def state_dict(self) -> dict[str, Any]:
        history = self._history
        actions = history.since(0) if history.steps <= MAX_REPLAY_STEPS else None
        return {"seed": self._seed, "steps": history.steps, "actions": actions, "checksum": self._checksum}

    def load_state_dict(self, state: dict[str, Any], tick: Callable[[], None] = lambda: None) -> bool:
        if state.get("actions") is not None and "checksum" in state:
            self._start(state["seed"])
            for action in state["actions"]:
                tick()
                self.step(action)
            if self._checksum == state["checksum"]:
                return True
        self._start(int(np.random.default_rng([state.get("seed", 0), state.get("steps", 0)]).integers(2**30)))
        return False

    def close(self) -> None:
        self._env.close()

    def _start(self, seed: int) -> None:
        self._seed, self._history, self._checksum = seed, ActionHistory(), 0
        self._resetting = []
        self._take_in(*self._env.reset(seed=seed))

    def _take_in(self, raw: Any, info: Any, rows: list[int] | None = None) -> None:
        """After a reset of some `rows`, the info is empty for the others."""
        self._observations = self.observation_spec.encode(raw).copy()
        if self._masked:
            mask = find_mask(raw, info, self._env)
            if rows is None:
                self._legal = as_masks(mask, self.action_spec, self.num_envs)
            elif getattr(mask, "dtype", None) == np.dtype(object):
                self._legal[rows] = as_masks(mask[rows], self.action_spec, len(rows))
            else:
                self._legal[rows] = as_masks(mask, self.action_spec, self.num_envs)[rows]
            self._legal[self._resetting] = True  # Their next action is ignored.


def info_of_one(info: Mapping[str, Any], index: int) -> dict[str, Any]:
    """From a table of arrays, in which `_name` says which environments gave `name`."""
    return {
        name: values[index]
        for name, values in info.items()
        if isinstance(values, np.ndarray)
        and index < len(values)
        and (f"_{name}" not in info or info[f"_{name}"][index])
    }
