"""One character as a Gymnasium environment, for other trainers. Importing this registers Mimic-v0."""

from typing import Any

import gymnasium
import numpy as np

from ppg_mpi.envs.mimic.options import POLICY_HZ, Options
from ppg_mpi.envs.mimic.task import MimicEnvs


class MimicEnv(gymnasium.Env[np.ndarray, np.ndarray]):
    metadata = {"render_modes": ["rgb_array"], "render_fps": POLICY_HZ}  # noqa: RUF012

    def __init__(self, render_mode: str | None = None, **options: Any) -> None:
        self.render_mode = render_mode
        self._envs = MimicEnvs(Options.read(options), 1, seed=0)
        actions = self._envs.action_spec
        self.action_space = gymnasium.spaces.Box(actions.low[0], actions.high[0], actions.shape)
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, self._envs.observation_spec.shape)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._envs.restart(int(self.np_random.integers(2**31)))
        return self._envs.observe()[0], {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        step = self._envs.advance(np.asarray(action)[None])
        truncated = bool(step.timed_out)
        terminated = bool(step.done[0]) and not truncated
        return (
            self._envs.observe()[0],
            float(step.reward[0]),
            terminated,
            truncated,
            dict(step.infos.get(0, {})),
        )

    def render(self) -> Any:
        return self._envs.render() if self.render_mode else None

    def close(self) -> None:
        self._envs.close()


gymnasium.register("Mimic-v0", "ppg_mpi.envs.mimic.single:MimicEnv")
