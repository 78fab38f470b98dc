"""Motion clips, which give a character's pose and velocity at any time."""

from typing import Any

import numpy as np

from ppg_mpi.envs.mimic.files import Table, is_number
from ppg_mpi.errors import InputError
from ppg_mpi.motion import rotations
from ppg_mpi.motion.character import Character

ON_THE_GROUND = np.array([1.0, 0, 1])
# A looping clip that turns by less than this angle per cycle is treated as straight. DeepMimic's straight
# walk, for example, ends 7 degrees off.
LEAST_TURN = np.radians(10)
_KEYS = (
    ["Frames", "Loop"],
    [
        "RightJoints",
        "LeftJoints",
        "VelFilterCutoff",
        *(f"CycleSyncRoot{one}" for one in ("Pos", "Rot", "Height")),
    ],
)


class Motion:
    """One motion clip. The poses are shifted in place so that the clip starts above the origin.

    Args:
        poses: The frames, (frames, pose_size).
        durations: The seconds from each frame to the next, (frames - 1,).
        character: The character that the poses are for.
        loops: Whether the clip repeats.
        loop_turns: Whether each repetition continues in the direction in which the previous one ended.
    """

    def __init__(
        self,
        poses: np.ndarray,
        durations: np.ndarray,
        character: Character,
        loops: bool,
        loop_turns: bool = True,
    ) -> None:
        self.character = character
        self.loops = loops
        poses[:, :3] -= poses[0, :3] * ON_THE_GROUND
        velocities = character.change(poses[:-1], poses[1:]) / durations[:, None]
        self.poses = poses
        self.velocities = np.concatenate([velocities, velocities[-1:]])
        self.times = np.concatenate([[0], durations.cumsum()])
        self.duration = float(self.times[-1])
        self.cycle_offset = (poses[-1, :3] - poses[0, :3]) * ON_THE_GROUND
        self.cycle_turn = cycle_turn(poses) if self.loops and loop_turns else 0.0
        for shared in self.poses, self.velocities, self.times, self.cycle_offset:
            shared.flags.writeable = False

    def at(self, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the poses (N, pose_size) and velocities (N, velocity_size) at `times` (N,), in seconds."""
        return Motions([self]).at(np.zeros(len(times), int), times)


class Motions:
    """Several clips that are sampled together. Methods take clip indices (N,) and times in seconds (N,)."""

    def __init__(self, motions: list[Motion]) -> None:
        self.each = motions
        self._character = motions[0].character
        self.loops, self.durations, self.cycle_turns, self._cycle_offsets = (
            np.array([getattr(motion, name) for motion in motions])
            for name in ("loops", "duration", "cycle_turn", "cycle_offset")
        )
        self._poses, self._velocities, self._times = (
            np.concatenate([getattr(motion, name) for motion in motions])
            for name in ("poses", "velocities", "times")
        )
        # Lay all clips along one timeline, a second apart, so that one search finds the frames for a whole
        # batch.
        self._begins = np.concatenate([[0], (self.durations + 1).cumsum()[:-1]])
        frames = [len(motion.times) for motion in motions]
        self._timeline = self._times + self._begins.repeat(frames)
        self._last = np.cumsum(frames) - 1

    def cycles(self, clips: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Return how many times each looping clip has restarted. The count is 0 for other clips."""
        return np.floor(times / self.durations[clips]) * self.loops[clips]

    def phase(self, clips: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Return the position within each clip, from 0 to 1."""
        return np.minimum(times / self.durations[clips] - self.cycles(clips, times), 1)

    def at(self, clips: np.ndarray, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the interpolated poses (N, pose_size) and velocities (N, velocity_size)."""
        durations = self.durations[clips]
        within = self.phase(clips, times) * durations
        frame = (
            np.minimum(self._timeline.searchsorted(self._begins[clips] + within, "right"), self._last[clips])
            - 1
        )
        elapsed = (within - self._times[frame])[:, None]
        before = self._velocities[frame]
        # Interpolate the pose by integrating the frame's velocity. It leads to the next frame along the
        # shortest arc, so this is a slerp.
        pose = self._character.moved(self._poses[frame], before * elapsed)
        share = elapsed / (self._times[frame + 1] - self._times[frame])[:, None]
        velocity = before + share * (self._velocities[frame + 1] - before)
        velocity[~self.loops[clips] & (times >= durations)] = 0
        cycles = self.cycles(clips, times)
        travel = self._cycle_offsets[clips]
        if len(rows := np.flatnonzero(self.cycle_turns[clips])):
            turn = self.cycle_turns[clips[rows]]
            angles = cycles[rows] * turn
            pose[rows] = turned(pose[rows], angles)
            velocity[rows] = turned_velocities(velocity[rows], angles)
            # The cycles of a turning clip move the root along equal chords of one circle. Compute the root's
            # total travel as the one chord that spans all completed cycles.
            travel[rows] = rotations.rotate(rotations.about_y((angles - turn) / 2), travel[rows])
            cycles[rows] = np.sin(angles / 2) / np.sin(turn / 2)
        pose[:, :3] += cycles[:, None] * travel
        return pose, velocity


def deepmimic_motion(table: Table, character: Character, loop_turns: bool = True) -> Motion:
    """Build a Motion from the JSON table of a DeepMimic motion file."""
    table = table.with_keys(*_KEYS)
    loops = table.word("Loop", ("wrap", "none"), "none") == "wrap"
    frames = _frames(table, character)
    durations = frames[:-1, 0]
    poses = frames[:, 1:]
    norms = rotations.length(poses[:, character.quaternions])
    if durations.min() <= 0:
        raise InputError(
            f"{table.where}, frame {durations.argmin()}: the duration must be above 0. Correct the frame's "
            "first number."
        )
    if norms.min() < 1e-6:
        frame, ball, _ = np.argwhere(norms < 1e-6)[0]
        raise InputError(
            f"{table.where}, frame {frame}: the quaternion of {character.names[character.balls[ball]]} "
            "is zero. For no rotation, write 1, 0, 0, 0."
        )
    poses[:, character.quaternions] /= norms
    return Motion(poses, durations, character, loops, loop_turns)


def cycle_turn(poses: np.ndarray) -> float:
    """Return the rotation about Y from the first pose to the last, or 0 if it is below LEAST_TURN."""
    turn = float(rotations.yaw(rotations.product(poses[-1, 3:7], rotations.inverse(poses[0, 3:7]))))
    return turn if abs(turn) >= LEAST_TURN else 0.0


def turned(poses: np.ndarray, angles: np.ndarray) -> np.ndarray:
    """Return the poses (N, pose_size) rotated about the world's Y axis by `angles` (N,)."""
    turns = rotations.about_y(angles)
    result = poses.copy()
    result[:, :3] = rotations.rotate(turns, poses[:, :3])
    result[:, 3:7] = rotations.product(turns, poses[:, 3:7])
    return result


def turned_velocities(velocities: np.ndarray, angles: np.ndarray) -> np.ndarray:
    """Return the velocities (N, velocity_size) rotated about the world's Y axis by `angles` (N,)."""
    turns = rotations.about_y(angles)
    result = velocities.copy()
    for root in slice(0, 3), slice(3, 6):
        result[:, root] = rotations.rotate(turns, velocities[:, root])
    return result


def as_table(poses: np.ndarray, frame_seconds: float, loops: bool) -> dict[str, Any]:
    """Return the JSON content of a DeepMimic motion file with these poses."""
    frames = np.column_stack([np.full(len(poses), frame_seconds), poses])
    frames[-1, 0] = 0
    return {"Loop": "wrap" if loops else "none", "Frames": frames.round(9).tolist()}


def _frames(table: Table, character: Character) -> np.ndarray:
    rows = table.items("Frames")
    width = 1 + character.pose_size
    if len(rows) < 2:
        raise InputError(
            f"{table.where} has one frame. Give it two or more. For a still pose, repeat the frame."
        )
    for index, row in enumerate(rows):
        if not isinstance(row, list) or not all(map(is_number, row)):
            raise InputError(
                f"{table.where}, frame {index}: write a list of finite numbers, not {row!r:.60}."
            )
        if len(row) != width:
            all_alike = all(isinstance(other, list) and len(other) == len(row) for other in rows)
            fix = (
                "The motion is for another character: give that character's file."
                if all_alike
                else "Correct that frame."
            )
            raise InputError(
                f"{table.where}, frame {index}: the frame has {len(row)} numbers, but {character.where} "
                f"needs {width}. {fix}"
            )
    return np.array(rows, float)
