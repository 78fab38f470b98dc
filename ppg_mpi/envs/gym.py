"""Environments of Gymnasium or legacy gym 0.26 as a VecEnv.

They have no saved state. So every episode starts from a seed of its own and its actions are kept:
playing them again restores it, and a running checksum shows whether that worked.
"""

import copy
import inspect
from collections.abc import Callable, Mapping
from typing import Any
from zlib import crc32

import numpy as np

from ppg_mpi.envs.actions import ActionSpec
from ppg_mpi.envs.masks import MASK_KEY, Masks
from ppg_mpi.envs.observations import ObservationSpec
from ppg_mpi.envs.protocol import Step
from ppg_mpi.errors import InputError

MAX_REPLAY_STEPS = 120_000  # bounds the memory that an endless episode takes; Atari's limit is 108,000


class GymEnvs:
    """`num_envs` results of `env_fn()`, stepped one after another."""

    on_resume = (
        "plays the running episodes again from their seeds; if they come out differently, starts new ones"
    )

    def __init__(self, env_fn: Callable[[], Any], num_envs: int, seed: int, masked: bool = False) -> None:
        self.num_envs = num_envs
        self._envs: list[Any] = []
        try:
            self._start(env_fn, seed, masked)
        except BaseException:
            self.close()  # Their threads would keep the process alive.
            raise

    def _start(self, env_fn: Callable[[], Any], seed: int, masked: bool) -> None:
        num_envs = self.num_envs
        self._envs.append(_checked(env_fn()))
        self.observation_spec = ObservationSpec.from_space(self._envs[0].observation_space)
        self.action_spec = ActionSpec.from_space(self._envs[0].action_space)
        self._envs.extend(_checked(env_fn()) for _ in range(num_envs - 1))
        self._check_alike()
        self.description = describe(self._envs[0])
        self.frames_per_second = float(getattr(self._envs[0], "metadata", {}).get("render_fps") or 30)
        self._observations = np.empty((num_envs, *self.observation_spec.shape), self.observation_spec.dtype)
        self._masks = Masks(self.action_spec, num_envs) if masked else None
        self._history = ActionHistory()
        # About each environment's current episode:
        self._seeds: list[int] = np.random.default_rng(seed).integers(2**31, size=num_envs).tolist()
        self._starts = [0] * num_envs  # the history's step count when it began
        self._returns = [0.0] * num_envs
        self._checksums = [0] * num_envs  # of its observations so far
        self._restart_all()

    def observe(self) -> np.ndarray:
        return self._observations

    def step(self, action: np.ndarray) -> Step:
        self._history.append(action, self._starts)
        raw, rewards, terminated, truncated, infos = zip(
            *map(self._step_one, range(self.num_envs), self._decode(action)), strict=True
        )
        self._observations = self.observation_spec.encode(list(raw))
        self._checksums = list(map(crc32, self._observations, self._checksums))
        reward = np.array(rewards, np.float32).reshape(self.num_envs)
        self._returns = [total + one for total, one in zip(self._returns, reward.tolist(), strict=True)]
        done = np.zeros(self.num_envs, bool)
        timed_out, final_infos = {}, {}
        if any(terminated) or any(truncated):
            for index in range(self.num_envs):
                if terminated[index] or truncated[index]:
                    done[index], final_infos[index] = True, infos[index]
                    if not terminated[index]:
                        timed_out[index] = self._observations[index].copy()
                    self._start_next_episode(index)
        return Step(reward, done, timed_out, final_infos)

    def action_mask(self) -> np.ndarray:
        assert self._masks is not None
        return self._masks.legal

    def render(self) -> np.ndarray:
        try:
            picture = self._envs[0].render()
        except Exception as error:  # each drawing library has its own errors for a missing package or display
            raise InputError(
                f"The environment cannot draw: {str(error).rstrip('.')}. "
                "(For MuJoCo without a display, set MUJOCO_GL=egl or MUJOCO_GL=osmesa.)"
            ) from error
        if not isinstance(picture, np.ndarray):
            raise InputError('The environment draws no pictures. Make it with render_mode="rgb_array".')
        return picture

    def state_dict(self) -> dict[str, Any]:
        return {
            "seeds": list(self._seeds),
            "lengths": [self._history.steps - start for start in self._starts],
            "actions": self._history.since(min(self._starts)),
            "returns": np.array(self._returns),
            "checksums": list(self._checksums),
        }

    def load_state_dict(self, state: dict[str, Any], tick: Callable[[], None] = lambda: None) -> bool:
        exact = len(state.get("seeds", ())) == self.num_envs
        if exact:
            self._seeds = list(state["seeds"])
            self._history = ActionHistory(state["actions"])
            exact = (
                all(self._replay(index, length, tick) for index, length in enumerate(state["lengths"]))
                and self._checksums == list(state["checksums"])
                and np.array_equal(self._returns, state["returns"])
            )
        if not exact:
            self._restart_all()
        return exact

    def close(self) -> None:
        for env in self._envs:
            env.close()

    def _decode(self, actions: np.ndarray) -> Any:
        if self.action_spec.parts:
            return list(map(self.action_spec.decode, actions))
        decoded = self.action_spec.decode(actions)
        return decoded.tolist() if self.action_spec.kind == "discrete" else decoded

    def _step_one(self, index: int, action: Any) -> tuple[Any, Any, bool, bool, Any]:
        """Copies of what the step returns, since environments may share a buffer, or reuse it at a reset."""
        raw, reward, terminated, truncated, info = self._envs[index].step(action)
        ended = terminated or truncated
        if self._masks and not ended:
            self._masks.read(index, raw, info, self._envs[index])
        raw = raw.copy() if isinstance(raw, np.ndarray) else copy.deepcopy(raw)
        reward = reward if isinstance(reward, float) else np.asarray(reward).item()
        return raw, reward, bool(terminated), bool(truncated), dict(info) if ended else info

    def _reset(self, index: int) -> None:
        raw, info = self._envs[index].reset(seed=self._seeds[index])
        self.offers_mask = any(isinstance(table, Mapping) and MASK_KEY in table for table in (raw, info))
        if self._masks:
            self._masks.read(index, raw, info, self._envs[index])
        self._observations[index] = self.observation_spec.encode(raw)
        self._starts[index] = self._history.steps
        self._returns[index] = 0.0
        self._checksums[index] = crc32(self._observations[index])

    def _start_next_episode(self, index: int) -> None:
        self._seeds[index] = (self._seeds[index] + 1) % 2**31
        self._reset(index)

    def _restart_all(self) -> None:
        for index in range(self.num_envs):
            self._start_next_episode(index)

    def _replay(self, index: int, length: int, tick: Callable[[], None]) -> bool:
        """Play an episode's first steps again. False if they were not all kept, or it ends too soon."""
        tick()
        self._reset(index)
        if length == 0:
            return True
        self._starts[index] -= length
        actions = self._history.since(self._starts[index])
        if len(actions) < length:
            return False
        for action in self._decode(actions[:, index]):
            tick()
            raw, reward, terminated, truncated, _ = self._step_one(index, action)
            if terminated or truncated:
                return False
            self._observations[index] = self.observation_spec.encode(raw)
            self._checksums[index] = crc32(self._observations[index], self._checksums[index])
            self._returns[index] += np.asarray(reward, np.float32).item()
        return True

    def _check_alike(self) -> None:
        if len({id(getattr(env, "unwrapped", env)) for env in self._envs}) < self.num_envs:
            raise InputError(
                "env_fn returned the same environment twice. It must make a new one at each call."
            )
        for env in self._envs[1:]:
            specs = ObservationSpec.from_space(env.observation_space), ActionSpec.from_space(env.action_space)
            if specs != (self.observation_spec, self.action_spec):
                raise InputError(
                    "env_fn returned environments with different spaces. They must all be alike."
                )


class ActionHistory:
    """The recent actions of all environments. No row is ever rewritten, so a slice is a free snapshot."""

    def __init__(self, rows: np.ndarray | None = None) -> None:
        self._rows = np.empty(0) if rows is None else rows
        self._first = 0  # the step that row 0 holds
        self.steps = len(self._rows)

    def append(self, action: np.ndarray, episode_starts: list[int]) -> None:
        if self.steps - self._first == len(self._rows):
            kept = self.since(min(episode_starts))
            self._rows = np.empty((2 * len(kept) + 256, *action.shape), action.dtype)
            if len(kept):
                self._rows[: len(kept)] = kept
            self._first = self.steps - len(kept)
        self._rows[self.steps - self._first] = action
        self.steps += 1

    def since(self, step: int) -> np.ndarray:
        """The rows from that step on, as far as they are kept."""
        step = max(step, self._first, self.steps - MAX_REPLAY_STEPS)
        return self._rows[step - self._first : self.steps - self._first]


def describe(env: Any) -> str:
    """What tells one task from another: its id or class, its arguments, its time limit and its wrappers."""
    spec = getattr(getattr(env, "unwrapped", env), "spec", None)
    words = [getattr(spec, "id", None) or type(getattr(env, "unwrapped", env)).__name__]
    words += [
        f"{key}={value}"
        for key, value in getattr(spec, "kwargs", {}).items()
        if isinstance(value, str | int | float)
    ]
    while hasattr(env, "unwrapped") and env is not env.unwrapped and hasattr(env, "env"):
        name, limit = type(env).__name__, vars(env).get("_max_episode_steps")
        words += (
            [] if name in ("OrderEnforcing", "PassiveEnvChecker") else [f"{name}({limit})" if limit else name]
        )
        env = env.env
    return " ".join(words)


def _checked(env: Any) -> Any:
    if hasattr(env, "single_action_space"):
        raise InputError(
            "env_fn returned a vector environment. It must return a single one; or pass it as vec_env_fn."
        )
    if not all(
        hasattr(env, name) for name in ("observation_space", "action_space", "reset", "step", "close")
    ):
        raise InputError(f"env_fn must return a Gymnasium or gym environment, not {type(env).__name__}.")
    try:
        inspect.signature(getattr(env, "unwrapped", env).reset).bind_partial(seed=0)
    except TypeError:
        raise InputError(
            "The environment's reset() takes no seed, as before gym 0.26. Update it, or wrap it in "
            "gym.wrappers.EnvCompatibility."
        ) from None
    return env
