"""The base class of the motion tasks: a batch of characters as vectorised environments."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from ppg_mpi.envs.actions import ActionSpec
from ppg_mpi.envs.mimic.options import Options
from ppg_mpi.envs.observations import ObservationSpec, Part
from ppg_mpi.envs.protocol import Step
from ppg_mpi.errors import InputError
from ppg_mpi.motion import senses
from ppg_mpi.motion.clip import Clip
from ppg_mpi.motion.physics import ALL, Bodies, Rows
from ppg_mpi.motion.picture import COLORS, Camera
from ppg_mpi.motion.starts import Starts
from ppg_mpi.motion.steering import Steering
from ppg_mpi.motion.targets import Targets
from ppg_mpi.motion.variation import Variation

START_CLEARANCE = 0.001
# The IDs of the task's independent random streams, one for each use of random numbers.
PUSHES = 2
NOISE = 3
GOALS = 4
EXAMPLES = 5


class Characters(ABC):
    """A batch of simulated characters, with episode starts, steps, endings and saved state.

    A subclass defines the reward and the observations.

    Args:
        clip: The character and its motions.
        options: The task's options.
        targets: Converts actions into PD target poses.
        num_envs: The number of characters.
        seed: The seed of all random streams.
    """

    on_resume = ""
    steps_on_any_thread = True
    is_built_in = True

    def __init__(self, clip: Clip, options: Options, targets: Targets, num_envs: int, seed: int) -> None:
        self.clip = clip
        self._options = options
        self._targets = targets
        self.num_envs = num_envs
        self.frames_per_second = float(clip.control_hz)
        self._fall_bodies = clip.fall_bodies
        self._actual = clip.simulations(num_envs)
        self._starts = Starts(clip, options)
        self._steering = (
            Steering(clip, options.goal, num_envs) if options.goal in ("heading", "target") else None
        )
        self._camera: Camera | None = None

        size = len(clip.driven)
        bound = self._targets.bound
        self.action_spec = ActionSpec(
            "box",
            (size,),
            (size,),
            "float32",
            (-bound,) * size,
            (bound,) * size,
            spread=self._targets.initial_std,
        )
        self._clips, self._steps, self._step_limits = np.zeros((3, num_envs), np.int64)
        # For each character, the time in its motion clip at which its episode began.
        self._start_times = np.zeros(num_envs)
        self._last_actions = np.zeros((num_envs, size))
        self.restart(seed)
        self.observation_spec = ObservationSpec(
            "vector", self._observations.shape[1:], "float32", self._parts if len(self._parts) > 1 else ()
        )

    @abstractmethod
    def _judge(self, bodies: Bodies, fell: np.ndarray) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Return the reward and the observation's parts after a step. May also set entries of `fell`."""

    @abstractmethod
    def _look(self, bodies: Bodies, rows: Rows) -> dict[str, np.ndarray]:
        """Return the observation's parts for the characters in `rows`, without taking a step."""

    @abstractmethod
    def _clear(self, rows: Rows) -> None:
        """Reset the per-episode statistics of the characters in `rows`."""

    @abstractmethod
    def _summary(self, row: int) -> dict[str, float]:
        """Return the info dict of the episode that has just ended in environment `row`."""

    def _first_state(
        self, rows: Rows, clips: np.ndarray, times: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """The poses and velocities in which these characters begin their episodes."""
        return self.clip.motions.at(clips, times)

    def _shown(self, bodies: Bodies) -> list[np.ndarray]:
        """Return the poses that `render` draws."""
        return [bodies.pose[0]]

    def _seconds_left(self, clips: np.ndarray, times: np.ndarray) -> np.ndarray:
        return np.full(len(clips), np.inf)

    @property
    def about_the_robot(self) -> str:
        """The run summary's line about how the robot is simulated."""
        return self.clip.describe()

    def restart(self, seed: int) -> None:
        """Begin new episodes, which depend only on the seed."""
        self._reseed(seed, draws=0, total_steps=0)
        self._starts.failures[:] = 0
        self._begin(ALL)

    def play_only(self, clip: int) -> None:
        """Begin new episodes, and all later ones, in this clip."""
        self._starts.only_clip = clip
        self.restart(self._seed)

    def poses(self) -> np.ndarray:
        """Return the characters' current poses, (N, pose_size)."""
        return self._actual.bodies().pose

    def observe(self) -> np.ndarray:
        """Return the current observations, (N, observation size)."""
        return self._observations

    def step(self, action: np.ndarray) -> Step:
        """Apply the actions (N, driven joints) for one control step, and restart the episodes that end."""
        step = self.advance(action)
        if step.done.any():
            self._begin(np.flatnonzero(step.done))
        return step

    def advance(self, action: np.ndarray) -> Step:
        """Like `step`, but an episode that ends stays at its last state."""
        action = self.action_spec.decode(action)
        self._action_rates = np.mean((action - self._last_actions) ** 2, 1)
        self._last_actions[:] = action
        targets = self._targets(action, self._clips, self._times)
        delays = None
        if self._variation:
            delays = self._variation.delays
            self._variation.push(self._stream(PUSHES))
            targets = self._variation.reached(targets)
        blew_up = self._actual.step(targets, 1 / self.clip.control_hz, delays)
        self._steps += 1
        self._total_steps += 1

        bodies = self._actual.bodies()
        fell = blew_up | ((self._actual.clearance() <= 0) & self._fall_bodies[self._clips]).any(1)
        reward, parts = self._judge(bodies, fell)
        self._observations = _joined(parts)
        done = fell | (self._steps >= self._step_limits)
        if ended := np.flatnonzero(done).tolist():
            self._starts.record(self._clips[ended], self._times[ended], fell[ended])
        could_go_on = ~fell & (self._seconds_left(self._clips, self._times) > 1e-9)
        infos = {row: self._summary(row) | {"fell": float(fell[row])} for row in ended}
        return Step(
            reward=reward.astype(np.float32),
            terminated=done & ~could_go_on,
            truncated=done & could_go_on,
            real=np.ones_like(done),
            final_obs=self._observations.copy() if ended else None,
            info_of=lambda row: infos.get(row, {}),
        )

    def steer(self, heading: float | None, target: np.ndarray | None, speed: float | None) -> None:
        """Give every character a fixed goal. `Steering.steer` describes the arguments."""
        if not self._steering:
            raise ValueError("This task has no goal to steer. Train with goal set to heading or target.")
        self._steering.steer(heading, target, speed)
        self._look_again(ALL)

    def command(self, velocity: np.ndarray) -> None:
        """Give every robot this velocity command, which stays in force until the next call."""
        raise ValueError("This task takes no velocity. Train with the preset locomotion.")

    def render(self) -> np.ndarray:
        """Return an RGB image of the first character and its goal."""
        bodies = self._actual.bodies()
        poses = self._shown(bodies)
        self._camera = self._camera or Camera(self.clip.character, COLORS[: len(poses)])
        goal = self._steering.marker(bodies.pose)[0] if self._steering else None
        return self._camera.take(poses, goal)

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of all state that is needed to continue the episodes exactly."""
        arrays = {name: array.copy() for name, array in self._arrays().items()}
        counts = {"seed": self._seed, "draws": self._draws, "ticks": self._total_steps}
        return arrays | counts | {"checksum": self.clip.checksum}

    def load_state_dict(self, state: dict[str, Any], heartbeat: Callable[[], None] = lambda: None) -> bool:
        """Restore a saved state. Return False if this version of MuJoCo lays out its state differently."""
        if state["checksum"] != self.clip.checksum:
            raise InputError(
                "The motion, character or controller file is not the one that this run trained on. "
                "Restore that file, or start a new run from this one's weights with init_from."
            )
        # A physics state of another shape was saved by another MuJoCo version, and cannot be restored.
        if state["physics"].shape != self._actual.state.shape:
            return False
        self._reseed(state["seed"], state["draws"], state["ticks"])
        self._observations = self._observations.copy()
        for name, array in self._arrays().items():
            array[:] = state[name]
        return True

    def close(self) -> None:
        """Free the renderer."""
        if self._camera:
            self._camera.close()
            self._camera = None

    @property
    def _times(self) -> np.ndarray:
        return self._start_times + self._steps / self.clip.control_hz

    def _arrays(self) -> dict[str, np.ndarray]:
        return (
            {
                "physics": self._actual.state,
                "observations": self._observations,
                "clips": self._clips,
                "steps": self._steps,
                "step_limits": self._step_limits,
                "start_times": self._start_times,
                "failures": self._starts.failures,
            }
            | ({"last_actions": self._last_actions} if self._options.rewards else {})
            | (self._steering.arrays() if self._steering else {})
        )

    def _reseed(self, seed: int, draws: int, total_steps: int) -> None:
        """Set the random state. `draws` counts the calls of `_begin`, and `total_steps` the steps."""
        self._seed = seed
        self._draws = draws
        self._total_steps = total_steps
        amount = float(self._options.randomize)
        self._variation = Variation(self.clip, self._actual, amount, seed) if amount else None

    def _stream(self, purpose: int) -> np.random.Generator:
        return np.random.default_rng([self._seed, self._total_steps, purpose])

    def _begin(self, rows: Rows) -> None:
        """Start new episodes in `rows` from states of the clips (reference state initialisation)."""
        self._draws += 1
        rng = np.random.default_rng([self._seed, self._draws])
        clips, times = self._starts.draw(rng, len(self._clips[rows]))
        pose, velocity = self._first_state(rows, clips, times, rng)
        self._actual.place(pose, velocity, rows)
        self._actual.lift(np.maximum(START_CLEARANCE - self._actual.clearance(rows).min(1), 0), rows)
        steps_left = np.ceil(self._seconds_left(clips, times) * self.clip.control_hz)
        self._step_limits[rows] = np.minimum(
            round(self._options.episode_seconds * self.clip.control_hz), steps_left
        )
        self._clips[rows] = clips
        self._start_times[rows] = times
        self._steps[rows] = self._last_actions[rows] = 0
        self._clear(rows)
        if self._steering:
            self._steering.begin(rows, clips, pose, rng)
        self._look_again(rows)

    def _look_again(self, rows: Rows) -> None:
        parts = self._look(self._actual.bodies(rows), rows)
        self._parts = tuple(Part((name,), part.shape[1:]) for name, part in parts.items())
        if rows is ALL:
            self._observations = _joined(parts)
        else:
            # Copy `_observations` before changing rows, because the last step's final observations may be
            # views of it.
            self._observations = self._observations.copy()
            self._observations[rows] = _joined(parts)

    def _sense(self, bodies: Bodies, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """Return the pose as the robot's sensors measure it, and the `sensors` part of the observation."""
        pose = bodies.pose
        velocity = bodies.velocity
        if self._variation:
            pose, velocity = self._variation.measured(bodies, rows, self._stream(NOISE))
        return pose, senses.sensors(
            self.clip.character, pose, velocity, self._last_actions[rows], self.clip.driven
        )


def _joined(parts: dict[str, np.ndarray]) -> np.ndarray:
    return np.concatenate(list(parts.values()), 1, dtype=np.float32)
