"""One character as a Gymnasium environment, for other trainers. Importing this registers Mimic-v0."""

from typing import Any

import gymnasium
import numpy as np

from ppg_mpi.envs.make import make_envs
from ppg_mpi.envs.mimic.options import DEEPMIMIC_HZ, NAME


class MimicEnv(gymnasium.Env[Any, np.ndarray]):
    """One character of the mimic task, as a Gymnasium environment that does not reset itself.

    Args:
        render_mode: "rgb_array" or None.
        options: The mimic task's `env_kwargs`.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": DEEPMIMIC_HZ}  # noqa: RUF012

    def __init__(self, render_mode: str | None = None, **options: Any) -> None:
        self.render_mode = render_mode
        # A batch of one simulated character: a `Characters` object from motion/episodes.py.
        self._envs: Any = make_envs(NAME, 1, seed=0, env_kwargs=options)
        self.metadata = self.metadata | {"render_fps": self._envs.frames_per_second}
        actions = self._envs.action_spec
        self.action_space = gymnasium.spaces.Box(actions.low[0], actions.high[0], actions.shape)
        spec = self._envs.observation_spec
        parts = [(part.name, gymnasium.spaces.Box(-np.inf, np.inf, part.shape)) for part in spec.parts]
        self.observation_space = (
            gymnasium.spaces.Dict(parts) if parts else gymnasium.spaces.Box(-np.inf, np.inf, spec.shape)
        )

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """Start a new episode, and return (observation, info). `options` is ignored."""
        super().reset(seed=seed)
        self._envs.restart(int(self.np_random.integers(2**31)))
        return self._observation(), {}

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Apply one action, and return (observation, reward, terminated, truncated, info)."""
        step = self._envs.advance(np.asarray(action)[None])
        return (
            self._observation(),
            float(step.reward[0]),
            bool(step.terminated[0]),
            bool(step.truncated[0]),
            dict(step.info_of(0)),
        )

    def steer(
        self,
        *,
        heading: float | None = None,
        target: tuple[float, float] | None = None,
        speed: float | None = None,
        velocity: tuple[float, float, float] | None = None,
    ) -> Any:
        """Set the character's goal, which stays until it is set again.

        Args:
            heading: The direction to move in, in radians to the left of the world's X axis.
            target: The point to move to, in metres along the world's X axis and to the left of it.
            speed: The speed at which to move, in m/s.
            velocity: A robot's command: m/s forward, m/s to its left, and rad/s of turning to its left. It
                cannot be combined with the other arguments.

        Returns:
            The current observation, with the new goal in it.
        """
        if velocity is not None:
            is_alone = heading is None and target is None and speed is None
            if not (is_alone and np.shape(velocity) == (3,) and np.isfinite(velocity).all()):
                raise ValueError(
                    "Give velocity alone, as three finite numbers: forward, left and turning. It cannot be "
                    "combined with heading, target or speed."
                )
            self._envs.command(np.array(velocity, float))
            return self._observation()
        given = [
            value for value in (heading, speed, *(() if target is None else target)) if value is not None
        ]
        if not np.isfinite(given).all() or (speed is not None and speed <= 0):
            raise ValueError(
                "A goal needs finite numbers, and a speed above 0. Correct the heading, target or speed "
                "given to steer()."
            )
        self._envs.steer(heading, None if target is None else np.array([target[0], 0, -target[1]]), speed)
        return self._observation()

    def _observation(self) -> Any:
        row = self._envs.observe()[0]
        parts = self._envs.observation_spec.parts
        if not parts:
            return row
        ends = np.cumsum([part.size for part in parts], dtype=int)
        return {part.name: row[end - part.size : end] for part, end in zip(parts, ends, strict=True)}

    def render(self) -> Any:
        """Return a uint8 (H, W, 3) picture, or None if there is no `render_mode`."""
        return self._envs.render() if self.render_mode else None

    def close(self) -> None:
        self._envs.close()


gymnasium.register("Mimic-v0", "ppg_mpi.envs.mimic.single:MimicEnv")
