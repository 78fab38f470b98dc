"""envpool's tasks as a VecEnv."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ppg_mpi.envs.actions import ActionSpec
from ppg_mpi.envs.imports import import_quietly
from ppg_mpi.envs.observations import ObservationSpec
from ppg_mpi.envs.protocol import Step
from ppg_mpi.envs.vector import info_of_one
from ppg_mpi.errors import InputError, did_you_mean, install_hint

INSTALL = f"{install_hint('envpool')} (Python 3.11 or later)"


class EnvpoolEnvs:
    """A batch of one envpool task.

    envpool cannot save its state or seed single episodes, so a resumed run restarts its episodes.
    """

    on_resume = "starts new episodes, since envpool cannot save its state; so it is not exact"
    is_built_in = True

    def __init__(
        self,
        task: str,
        num_envs: int,
        seed: int,
        render: bool,
        options: dict[str, Any],
        procgen: bool = False,
    ) -> None:
        self.num_envs = num_envs
        self._task = task
        self._seed = seed
        self._steps = 0
        self._options: dict[str, Any] = options | ({"render_mode": "rgb_array"} if render else {})
        # Make envpool's Procgen games match the Procgen packages: images have channels last, and a time limit
        # counts as a termination.
        self._reports_time_limits = not procgen
        if procgen:
            self._options |= {"channel_first": False}
        self.frames_per_second = 15.0 if procgen else 30.0
        self._start()

    def observe(self) -> np.ndarray:
        return self._observations

    def step(self, action: np.ndarray) -> Step:
        raw, reward, terminated, truncated, info = self._pool.step(self.action_spec.decode(action))
        self._steps += 1
        self._observations = observations = self.observation_spec.encode(raw)
        done = terminated | truncated
        final_obs = observations.copy() if done.any() else None
        # With Atari's episodic_life and reward_clip, `done` and the reward are meant for learning only.
        # envpool's info has the game's real end and score.
        is_atari = "lives" in info and "terminated" in info
        lost_life = done & ~truncated & (info["terminated"] == 0) if is_atari else np.zeros_like(done)
        # Reset finished games now, or envpool would spend the next step on the reset, which is not a real
        # transition.
        if (over := done & ~lost_life).any():
            raw, began = self._pool.reset(np.flatnonzero(over).astype(np.int32))
            observations[began["env_id"]] = self.observation_spec.encode(raw)
        # After a lost Atari life, take envpool's automatic reset step, because reset() would begin a new
        # game.
        if lost_life.any():
            ids = np.flatnonzero(lost_life).astype(np.int32)
            raw, *_, began = self._pool.step(np.zeros_like(ids), ids)
            observations[began["env_id"]] = self.observation_spec.encode(raw)
        if not self._reports_time_limits:
            terminated = done
        return Step(
            reward=reward.astype(np.float32),
            terminated=terminated.copy(),
            truncated=done & ~terminated,
            real=np.ones_like(done),
            final_obs=final_obs,
            info_of=partial(info_of_one, info),
            score=info["reward"] if is_atari else None,
            lost_life=lost_life if is_atari else None,
        )

    def render(self) -> np.ndarray:
        return self._pool.render()[0]

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self._steps}

    def load_state_dict(self, state: dict[str, Any], heartbeat: Callable[[], None] = lambda: None) -> bool:
        self._steps = state.get("steps", 0)
        self._pool.close()
        self._start()
        return state == {"steps": 0}

    def close(self) -> None:
        self._pool.close()

    def _start(self) -> None:
        try:
            envpool = import_quietly("envpool")
        except ImportError as error:
            raise InputError(f"envpool cannot be imported ({error}). {INSTALL}") from error
        tasks = envpool.list_all_envs()
        if self._task not in tasks:
            raise InputError(f"envpool has no task {self._task!r}.{did_you_mean(self._task, tasks)}")
        # envpool's seed mixes in the step count, so a resumed run does not repeat its first episodes. envpool
        # adds each environment's index to the seed, and the sum must fit an int32.
        seed = int(np.random.default_rng([self._seed, self._steps]).integers(2**31 - self.num_envs))
        try:
            self._pool = envpool.make_gymnasium(
                self._task, num_envs=self.num_envs, num_threads=1, seed=seed, **self._options
            )
        # A task may need a system library that is missing. envpool's ImportError names it, so pass that on.
        except ImportError as error:
            raise InputError(
                f"envpool cannot load {self._task}: {error}. Install the library that this error names."
            ) from error
        except (TypeError, ValueError, AssertionError) as error:
            raise InputError(
                f"envpool's {self._task} does not take these env_kwargs: {error}. Correct or remove them."
            ) from error
        if self._pool.config["max_num_players"] > 1:
            raise InputError(
                f"envpool's {self._task} has several players, which is not supported. Choose another task."
            )
        self.observation_spec = ObservationSpec.from_space(self._pool.observation_space)
        self.action_spec = ActionSpec.from_space(self._pool.action_space)
        self._observations = self.observation_spec.encode(self._pool.reset()[0])
