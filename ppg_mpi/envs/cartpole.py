"""Gymnasium's CartPole, vectorised. It gives exactly the same episodes as GymEnvs would, but faster."""

from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, cast

import numpy as np

from ppg_mpi.envs.actions import ActionSpec
from ppg_mpi.envs.gym import describe, first_seeds, picture_of
from ppg_mpi.envs.observations import ObservationSpec
from ppg_mpi.envs.protocol import EpisodeOptions, Step

# Vectorised CartPole pays off from this many environments. Fewer are faster to step one by one.
FEWEST_CARTS = 6


def suits(name: str, options: Mapping[str, Any], num_envs: int) -> bool:
    """Whether `CartPoles` applies: the task is Gymnasium's unmodified CartPole, with enough environments."""
    from gymnasium import registry

    spec = registry.get(name)
    is_cartpole = spec and spec.entry_point == "gymnasium.envs.classic_control.cartpole:CartPoleEnv"
    is_plain = (
        spec and not (spec.kwargs or spec.additional_wrappers) and options.keys() <= {"max_episode_steps"}
    )
    return bool(is_cartpole and is_plain and num_envs >= FEWEST_CARTS)


class CartPoles:
    """A VecEnv in which Gymnasium's CartPoleVectorEnv moves the carts, and a single CartPole does the resets.

    CartPoleVectorEnv's own resets would each take a step, and would draw all initial states from one
    generator.
    """

    on_resume = ""
    is_built_in = True
    _options: EpisodeOptions | None = None

    def __init__(self, env_fn: Callable[[], Any], num_envs: int, seed: int) -> None:
        from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv

        self._one = env_fn()
        self.num_envs = num_envs
        self._all_real = np.ones(num_envs, bool)
        self.observation_spec = ObservationSpec.from_space(self._one.observation_space)
        self.action_spec = ActionSpec.from_space(self._one.action_space)
        self.description = describe(self._one)
        self.frames_per_second = float(self._one.metadata["render_fps"])
        self._carts: Any = CartPoleVectorEnv(num_envs, self._one.spec.max_episode_steps or 2**31 - 1)
        self._carts.reset(seed=0)
        # Disable CartPole's `action_space.contains` check: our actions are always valid, and the check takes
        # a third of a small batch's step.
        self._carts.action_space = cast(Any, SimpleNamespace(contains=lambda action: True))
        self._next_seeds = first_seeds(seed, num_envs)
        self._reset(range(num_envs))

    def choose_episodes(self, options: EpisodeOptions) -> None:
        self._options = options
        self._reset(range(self.num_envs))

    def observe(self) -> np.ndarray:
        return self._carts.state.T.astype(np.float32, order="C")

    def step(self, action: np.ndarray) -> Step:
        final, reward, terminated, truncated, _ = self._carts.step(action)
        self._reset((terminated | truncated).nonzero()[0].tolist())
        return Step(reward, terminated, truncated & ~terminated, self._all_real, final)

    def _reset(self, indices: Any) -> None:
        carts = self._carts
        one = self._one.unwrapped
        for index in indices:
            one.reset(
                seed=self._next_seeds[index] % 2**31, options=self._options() if self._options else None
            )
            carts.state[:, index] = one.state
            carts.steps[index] = 0
            carts.prev_done[index] = False
            self._next_seeds[index] += 1

    def render(self) -> np.ndarray:
        self._one.unwrapped.state = self._carts.state[:, 0]
        return picture_of(self._one.unwrapped)

    def state_dict(self) -> dict[str, Any]:
        carts = self._carts
        return {"carts": carts.state.copy(), "times": carts.steps.copy(), "next": np.array(self._next_seeds)}

    def load_state_dict(self, state: dict[str, Any], heartbeat: Callable[[], None] = lambda: None) -> bool:
        self._carts.state[:] = state["carts"]
        self._carts.steps[:] = state["times"]
        self._next_seeds = list(map(int, state["next"]))
        return True

    def close(self) -> None:
        self._one.close()
