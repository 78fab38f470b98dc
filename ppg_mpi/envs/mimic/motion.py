"""A motion clip, as poses and velocities at any time."""

from typing import Any

import numpy as np

from ppg_mpi.envs.mimic import rotations
from ppg_mpi.envs.mimic.character import Character
from ppg_mpi.envs.mimic.files import Table, is_number
from ppg_mpi.errors import InputError

ON_THE_GROUND = np.array([1.0, 0, 1])
# Less than this over a cycle is a rough seam, not a turn: DeepMimic's straight walk ends 7 degrees off.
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
    def __init__(self, table: Table, character: Character, loop_turns: bool = True) -> None:
        self._character, table = character, table.with_keys(*_KEYS)
        self.loops = table.word("Loop", ("wrap", "none"), "none") == "wrap"
        frames = _frames(table, character)
        durations, poses = frames[:-1, 0], frames[:, 1:]
        poses[:, :3] -= poses[0, :3] * ON_THE_GROUND
        norms = rotations.length(poses[:, character.quaternions])
        if durations.min() <= 0:
            raise InputError(f"{table.where}, frame {durations.argmin()}: the duration must be above 0.")
        if norms.min() < 1e-6:
            frame, ball, _ = np.argwhere(norms < 1e-6)[0]
            raise InputError(
                f"{table.where}, frame {frame}: the quaternion of {character.names[character.balls[ball]]} "
                "is zero. No rotation is written 1, 0, 0, 0."
            )
        poses[:, character.quaternions] /= norms
        velocities = character.change(poses[:-1], poses[1:]) / durations[:, None]
        self.poses, self.velocities = poses, np.concatenate([velocities, velocities[-1:]])
        self.times = np.concatenate([[0], durations.cumsum()])
        self.duration = float(self.times[-1])
        self.cycle_offset = (poses[-1, :3] - poses[0, :3]) * ON_THE_GROUND
        self.cycle_turn = cycle_turn(poses) if self.loops and loop_turns else 0.0
        for shared in self.poses, self.velocities, self.times, self.cycle_offset:
            shared.flags.writeable = False

    def cycles(self, times: np.ndarray) -> np.ndarray:
        """How often the clip has wrapped."""
        return np.floor(times / self.duration) * self.loops

    def phase(self, times: np.ndarray) -> np.ndarray:
        return np.minimum(times / self.duration - self.cycles(times), 1)

    def at(self, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A pose and a velocity for each time."""
        within = self.phase(times) * self.duration
        frame = np.minimum(self.times.searchsorted(within, "right"), len(self.times) - 1) - 1
        elapsed, before = (within - self.times[frame])[:, None], self.velocities[frame]
        # A frame's velocity leads to the next along the shortest arc, so this is slerp.
        pose = self._character.moved(self.poses[frame], before * elapsed)
        share = elapsed / (self.times[frame + 1] - self.times[frame])[:, None]
        velocity = before + share * (self.velocities[frame + 1] - before)
        if not self.loops:
            velocity[times >= self.duration] = 0
        cycles, travel = self.cycles(times), self.cycle_offset
        if self.cycle_turn:
            angles = cycles * self.cycle_turn
            pose, turns = turned(pose, angles), rotations.about_y(angles)
            for root in slice(0, 3), slice(3, 6):
                velocity[:, root] = rotations.rotate(turns, velocity[:, root])
            # The cycles so far are equal chords of one circle, and together make a longer chord.
            travel = rotations.rotate(rotations.about_y((angles - self.cycle_turn) / 2), travel)
            cycles = np.sin(angles / 2) / np.sin(self.cycle_turn / 2)
        pose[:, :3] += cycles[:, None] * travel
        return pose, velocity


def cycle_turn(poses: np.ndarray) -> float:
    """How far about Y each cycle of a loop is turned from the one before."""
    turn = float(rotations.yaw(rotations.product(poses[-1, 3:7], rotations.inverse(poses[0, 3:7]))))
    return turn if abs(turn) >= LEAST_TURN else 0.0


def turned(poses: np.ndarray, angles: np.ndarray) -> np.ndarray:
    """About the world's Y axis."""
    turns, result = rotations.about_y(angles), poses.copy()
    result[:, :3] = rotations.rotate(turns, poses[:, :3])
    result[:, 3:7] = rotations.product(turns, poses[:, 3:7])
    return result


def as_table(poses: np.ndarray, frame_seconds: float, loops: bool) -> dict[str, Any]:
    """The content of a motion file."""
    frames = np.column_stack([np.full(len(poses), frame_seconds), poses])
    frames[-1, 0] = 0
    return {"Loop": "wrap" if loops else "none", "Frames": frames.round(9).tolist()}


def _frames(table: Table, character: Character) -> np.ndarray:
    rows, width = table.items("Frames"), 1 + character.pose_size
    if len(rows) < 2:
        raise InputError(
            f"{table.where} has one frame. Give it two or more; for a still pose, the same twice."
        )
    for index, row in enumerate(rows):
        if not isinstance(row, list) or not all(map(is_number, row)):
            raise InputError(
                f"{table.where}, frame {index}: write a list of finite numbers, not {row!r:.60}."
            )
        if len(row) != width:
            all_alike = all(isinstance(other, list) and len(other) == len(row) for other in rows)
            fix = (
                "The motion is for another character: give that one." if all_alike else "Correct that frame."
            )
            raise InputError(
                f"{table.where}, frame {index}: it has {len(row)} numbers, but {character.where} needs "
                f"{width}. {fix}"
            )
    return np.array(rows, float)
