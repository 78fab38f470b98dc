"""Steering goals: a heading to follow, or a target to reach. Angles are about Y from X, positive leftward."""

import numpy as np

from ppg_mpi.errors import InputError
from ppg_mpi.motion import rotations
from ppg_mpi.motion.clip import Clip
from ppg_mpi.motion.motion import ON_THE_GROUND
from ppg_mpi.motion.physics import ALL, Bodies, Rows

# The mean time between random changes of the heading that the character is asked to follow.
SECONDS_BETWEEN_CHANGES = 0.35
DRIFT = 0.15  # The standard deviation of a random change of the goal heading, in radians.
# The fraction of goal-heading changes that pick a new random direction instead of drifting slightly.
SHARP_TURNS = 0.01
# The range of the distance from the character to a newly drawn target point, in metres.
TARGET_DISTANCES = (1.0, 5.0)
REACHED = 0.5  # A target point counts as reached when the character is within this many metres of it.
# The range of the speed that the character is asked for, as a multiple of its motion clip's speed.
SPEEDS = (0.8, 1.2)
# A motion clip must travel at least this many m/s to be used with a heading or target goal.
SLOWEST_CLIP = 0.1


class Steering:
    """The goals of a batch of characters, and the reward for following them.

    A target is treated as a heading too: the direction from the character to the target.

    Args:
        clip: The character and its motions.
        goal: "heading" or "target".
        count: The number of characters.
    """

    def __init__(self, clip: Clip, goal: str, count: int) -> None:
        self._control_hz = clip.control_hz
        self._has_target = goal == "target"
        self._mass_shares = clip.character.masses / clip.character.masses.sum()
        self._clip_speeds = np.array([_speed(motion.poses, motion.times) for motion in clip.motions.each])
        if self._clip_speeds.min() < SLOWEST_CLIP:
            raise InputError(
                f"goal={goal} needs clips that travel, and {clip.names[self._clip_speeds.argmin()]} stays in "
                "place. Give a walk or a run, or set goal=none."
            )
        self._headings, self._speeds = np.zeros((2, count))
        self._targets = np.zeros((count, 3))
        # Each episode's sums of the goal reward, the heading error in degrees, and the number of targets
        # reached.
        self._sums = np.zeros((count, 3))
        self._by_user = False

    def arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays that hold the state, by name, for saving and restoring in place."""
        return {
            "headings": self._headings,
            "speeds": self._speeds,
            "targets": self._targets,
            "goal_sums": self._sums,
        }

    def begin(self, rows: Rows, clips: np.ndarray, pose: np.ndarray, rng: np.random.Generator) -> None:
        """Start new episodes in `rows`, with random goals unless the user has set one."""
        self._sums[rows] = 0
        if not self._by_user:
            self._speeds[rows] = self._clip_speeds[clips] * rng.uniform(*SPEEDS, len(pose))
            self._draw(rows, pose, rng)

    def steer(self, heading: float | None, target: np.ndarray | None, speed: float | None) -> None:
        """Give every character the same goal, and stop drawing random ones. None leaves a value unchanged.

        Args:
            heading: The direction in radians, for goal=heading.
            target: The position (x, y, z) in metres, for goal=target.
            speed: The speed in m/s.
        """
        if (heading if self._has_target else target) is not None:
            goal = "target" if self._has_target else "heading"
            raise ValueError(f"This task's goal is a {goal}. Give a {goal} instead.")
        self._by_user = True
        for array, value in (self._headings, heading), (self._targets, target), (self._speeds, speed):
            if value is not None:
                array[:] = value

    def observe(self, pose: np.ndarray, rows: Rows) -> np.ndarray:
        """Return the goal observation, (N, 3): the cosine and sine of the required turn, and the speed."""
        turn = self._wanted(pose, rows) - rotations.heading(pose[:, 3:7])
        return np.column_stack([np.cos(turn), np.sin(turn), self._speeds[rows]])

    def advance(self, bodies: Bodies, fell: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return the goal reward for the last step, (N,), from 0 to 1, and then update the goals."""
        pose = bodies.pose
        wanted = self._wanted(bodies.pose)
        velocity = np.einsum("njk,j->nk", bodies.linear, self._mass_shares) * ON_THE_GROUND
        miss = velocity / self._speeds[:, None] - _direction(wanted)
        # `facing` rewards turning towards the goal even while the reward for matching its velocity is near
        # zero.
        facing = 1 - _between(wanted, rotations.heading(pose[:, 3:7])) / np.pi
        reward = ~fell * (np.exp(-2 * rotations.dot(miss, miss)) + facing) / 2
        distances = rotations.length((self._targets - pose[:, :3]) * ON_THE_GROUND)[:, 0]
        reached = (distances < REACHED) & (self._has_target and not self._by_user)
        self._sums += np.column_stack([reward, np.degrees(_between(wanted, _angle(velocity))), reached])
        if self._has_target:
            self._draw(reached, pose[reached], rng)
        elif not self._by_user:
            chance = rng.random(len(pose)) * SECONDS_BETWEEN_CHANGES * self._control_hz
            self._headings += (chance < 1) * rng.normal(0, DRIFT, len(pose))
            self._draw(chance < SHARP_TURNS, pose[chance < SHARP_TURNS], rng)
        return reward

    def summary(self, row: int, steps: int) -> dict[str, float]:
        """Return the goal statistics of the episode in `row`, which lasted `steps` steps."""
        reward, error, reached = self._sums[row].tolist()
        means = {"goal": reward / steps, "heading_error": error / steps}
        return means | ({"targets_reached": reached} if self._has_target else {})

    def marker(self, pose: np.ndarray) -> np.ndarray:
        """Return the points to draw, (N, 3): the targets, or where one second at the goal velocity leads."""
        ahead = pose[:, :3] + self._speeds[:, None] * _direction(self._headings)
        return self._targets if self._has_target else ahead

    def _draw(self, rows: Rows, pose: np.ndarray, rng: np.random.Generator) -> None:
        headings = self._headings[rows] = rng.uniform(-np.pi, np.pi, len(pose))
        self._targets[rows] = pose[:, :3] + rng.uniform(*TARGET_DISTANCES, (len(pose), 1)) * _direction(
            headings
        )

    def _wanted(self, pose: np.ndarray, rows: Rows = ALL) -> np.ndarray:
        return _angle(self._targets[rows] - pose[:, :3]) if self._has_target else self._headings[rows]


def _speed(poses: np.ndarray, times: np.ndarray) -> float:
    """Return a clip's horizontal speed, measured over stretches of about a second to ignore swaying."""
    marks = times.searchsorted(np.linspace(0, times[-1], 2 + int(times[-1])))
    return float(rotations.length(np.diff(poses[marks, :3] * ON_THE_GROUND, axis=0)).sum() / times[-1])


def _direction(angles: np.ndarray) -> np.ndarray:
    return np.column_stack([np.cos(angles), np.zeros_like(angles), -np.sin(angles)])


def _angle(vectors: np.ndarray) -> np.ndarray:
    return np.arctan2(-vectors[:, 2], vectors[:, 0])


def _between(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    return np.abs((one - other + np.pi) % (2 * np.pi) - np.pi)
