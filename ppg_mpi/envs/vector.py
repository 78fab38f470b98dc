"""A ready Gymnasium vector environment as a VecEnv, in any autoreset mode.

Its episodes have no seeds of their own. So a resume plays all its steps again from the start, while those are
few.
"""

from collections.abc import Callable, Mapping
from typing import Any
from zlib import crc32

import numpy as np

from ppg_mpi.envs.actions import ActionSpec
from ppg_mpi.envs.carryover import Carryover
from ppg_mpi.envs.gym import describe
from ppg_mpi.envs.history import MAX_REPLAY_STEPS, ActionHistory
from ppg_mpi.envs.masks import MASK_KEY, as_masks, find_mask
from ppg_mpi.envs.observations import ObservationSpec
from ppg_mpi.envs.protocol import Step
from ppg_mpi.envs.spaces import as_array
from ppg_mpi.errors import InputError, SharedError


class VectorEnvs:
    on_resume = (
        f"plays every step again, up to {MAX_REPLAY_STEPS:,} an environment; after that, starts new episodes"
    )
    _resetting: list[int]  # those whose next step only resets them
    _checksum: int  # of all observations and rewards so far
    _from_the_start = True  # whether the history leads from a newly made environment to this one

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
        # The attribute comes first: vector environments of one task share their metadata, which therefore
        # shows the mode of the one that was made last.
        self._declared = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        self._mode = vector.AutoresetMode(self._declared or "NextStep").name
        # Left alone, NEXT_STEP spends a step on each reset. This class can be asked to reset at once.
        if self._mode == "NEXT_STEP" and type(env) is vector.SyncVectorEnv:
            self._mode = "DISABLED"
        self._start(seed)
        self._carryover = [Carryover(one) for one in (env, *getattr(env.unwrapped, "envs", ()))]

    @property
    def unsaved(self) -> list[str]:
        elsewhere = ["the environments in other processes"] * hasattr(self._env.unwrapped, "processes")
        return sorted({name for carryover in self._carryover for name in carryover.unsaved}) + elsewhere

    def observe(self) -> np.ndarray:
        return self._observations

    def action_mask(self) -> np.ndarray:
        return self._legal

    def step(self, action: np.ndarray) -> Step:
        history = self._history
        history.append(action, lambda: 0 if history.steps < MAX_REPLAY_STEPS else history.steps)
        raw, reward, terminated, truncated, info = self._env.step(self.action_spec.decode(action))
        reward = self._for_each("rewards", reward).astype(np.float32)
        terminated = self._for_each("terminated flags", terminated).astype(bool)
        done = terminated | self._for_each("truncated flags", truncated).astype(bool)
        ended = np.flatnonzero(done).tolist()
        infos = {index: dict(info_of_one(info, index)) for index in ended}
        # Many declare no mode. Only the same-step one gives final observations, or plays right after an end.
        played_on = not self._declared and (reward[self._resetting].any() or done[self._resetting].any())
        if self._mode == "NEXT_STEP" and (
            played_on or any(_final_obs(one) is not None for one in infos.values())
        ):
            self._mode, self._resetting = "SAME_STEP", []
        before, skipped = self._observations, self._resetting
        self._resetting = ended if self._mode == "NEXT_STEP" else []
        self._take_in(raw, info)
        timed_out: dict[int, np.ndarray] = {}
        terminal: dict[int, np.ndarray] = {}
        for index in ended:
            final = self._observations[index]
            if self._mode == "SAME_STEP":
                # Without a final observation, the one before it is the nearest. rsl_rl does the same.
                given = _final_obs(infos[index])
                final = before[index] if given is None else self.observation_spec.encode(given)
            (terminal if terminated[index] else timed_out)[index] = final.copy()
            infos[index] = dict(infos[index].get("final_info") or infos[index])
        # A step that only resets is done too, which keeps it out of the next episode's returns and memory.
        done[skipped], reward[skipped] = True, 0
        if self._mode == "DISABLED" and ended:
            raw, reset_info = self._env.reset(options={"reset_mask": done.copy()})
            self._take_in(raw, reset_info, ended)
        self._checksum = crc32(reward.data, crc32(self._observations.data, self._checksum))
        return Step(
            reward,
            done,
            timed_out,
            infos,
            tuple(skipped),
            terminal,
            lambda i: infos.get(i) or info_of_one(info, i),
        )

    def render(self) -> np.ndarray:
        return self._env.render()[0]

    def state_dict(self) -> dict[str, Any]:
        history = self._history
        actions = history.since(0) if history.steps <= MAX_REPLAY_STEPS else None
        return {
            "seed": self._seed,
            "steps": history.steps,
            "actions": actions if self._from_the_start else None,
            "checksum": self._checksum,
            "attributes": [carryover.save(large=actions is None) for carryover in self._carryover],
            "unsaved": self.unsaved,
        }

    def load_state_dict(self, state: dict[str, Any], tick: Callable[[], None] = lambda: None) -> bool:
        if state.get("actions") is not None and "checksum" in state:
            # A new one is at that very start, and a curriculum would count a second reset.
            if self._history.steps or state["seed"] != self._seed:
                self._start(state["seed"])
                for carryover in self._carryover:
                    carryover.load(None)
            for action in state["actions"]:
                tick()
                self.step(action)
            if self._checksum == state["checksum"]:
                return True
        for carryover, saved in zip(self._carryover, state.get("attributes", ()), strict=False):
            carryover.load(saved)
        self._from_the_start = not any(self._carryover)
        self._start(int(np.random.default_rng([state.get("seed", 0), state.get("steps", 0)]).integers(2**30)))
        return False

    def close(self) -> None:
        self._env.close()

    def _start(self, seed: int) -> None:
        self._seed, self._history, self._checksum = seed, ActionHistory(), 0
        self._resetting = []
        self._take_in(*self._env.reset(seed=seed))

    def _for_each(self, what: str, values: Any) -> np.ndarray:
        array = as_array(values)
        if array.size != self.num_envs:
            raise SharedError(
                f"The vector environment returned {what} of shape {array.shape}. "
                f"It must return one for each of its {self.num_envs} environments."
            )
        return array.reshape(self.num_envs)

    def _take_in(self, raw: Any, info: Any, rows: list[int] | None = None) -> None:
        """After a reset of some `rows`, the info is empty for the others."""
        self._observations = self.observation_spec.encode(raw).copy()
        if self._masked:
            if isinstance(info, list | tuple) and MASK_KEY in info[0]:
                info = {MASK_KEY: [one[MASK_KEY] for one in info]}
            mask = find_mask(raw, info, self._env)
            if rows is None:
                self._legal = as_masks(mask, self.action_spec, self.num_envs)
            elif getattr(mask, "dtype", None) == np.dtype(object):
                self._legal[rows] = as_masks(mask[rows], self.action_spec, len(rows))
            else:
                self._legal[rows] = as_masks(mask, self.action_spec, self.num_envs)[rows]
            self._legal[self._resetting] = True  # Their next action is ignored.


def info_of_one(info: Any, index: int) -> Mapping[str, Any]:
    """From a list of infos, or a table of batches in which `_name` says which environments gave `name`."""
    if isinstance(info, list | tuple):
        return info[index] or {}
    return {
        name: info_of_one(values, index) if isinstance(values, Mapping) else values[index]
        for name, values in info.items()
        if isinstance(values, Mapping) or (_is_batch(values) and index < len(values))
        if f"_{name}" not in info or info[f"_{name}"][index]
    }


def _is_batch(values: Any) -> bool:
    return isinstance(values, list | tuple) or getattr(values, "ndim", 0) > 0


def _final_obs(info: Mapping[str, Any]) -> Any:
    """By its names in Gymnasium 1, in Gymnasium 0.29 and ManiSkill, and in Stable-Baselines3."""
    names = ("final_obs", "final_observation", "terminal_observation")
    return next((info[name] for name in names if name in info), None)
