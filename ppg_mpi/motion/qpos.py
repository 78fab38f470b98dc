"""A robot's clip: a CSV with a row of MuJoCo's qpos for each frame, with Z up."""

import codecs
import math

import numpy as np

from ppg_mpi.csv_files import tidy_rows
from ppg_mpi.envs.mimic.files import read_bytes
from ppg_mpi.errors import InputError
from ppg_mpi.motion import rotations
from ppg_mpi.motion.character import Character
from ppg_mpi.motion.physics import survey

_BEYOND_RANGE = 0.25  # radians. Retargeted clips often pass a limit by a little.
_OFF_THE_FLOOR = 0.2  # as a share of the robot's size
_UPRIGHT, _TIPPED = 0.8, 0.5  # the mean cosine of the root's tilt
_MOST_TITLES = 1000  # lines above the first frame, where the delimiter need not show


def read_poses(path: str, robot: Character, quaternion: str | None) -> np.ndarray:
    qpos, lines = _numbers(path, robot)
    norms = rotations.length(qpos[:, robot.quaternions])
    if (wrong := np.abs(norms - 1).max((1, 2)) > 0.1).any():
        raise InputError(
            f"{path}, line {lines[wrong.argmax()]}: a quaternion's length is not 1. A row must be the root's "
            "position, its quaternion, and then the joints."
        )
    qpos[:, robot.quaternions] /= norms
    _check_angles(path, qpos[:, robot.angles], lines, robot)
    endless = robot.angles[[robot.joints[joint].limits is None for joint in robot.hinges]]
    qpos[:, endless] = np.unwrap(qpos[:, endless], axis=0)
    readings = {order: as_poses(qpos, order, robot) for order in ("wxyz", "xyzw")}
    poses = readings[quaternion or _upright_order(path, readings)]
    clearances, centers = survey(robot, poses[:: 1 + len(poses) // 256])
    lowest, size = clearances.min(1), np.ptp(centers, axis=1).max()
    if lowest.min() > _OFF_THE_FLOOR * size or np.median(lowest) < -_OFF_THE_FLOOR * size:
        raise InputError(
            f"In {path} the robot's lowest point is usually at a height of {np.median(lowest):.2f} m, so it "
            "is not on the floor. Give metres with Z up and the floor at 0, and check quaternion."
        )
    return poses


def as_qpos(poses: np.ndarray, robot: Character) -> np.ndarray:
    """With Z up, and the quaternion as wxyz."""
    back = rotations.inverse(rotations.Z_TO_Y)
    qpos = poses.copy()
    qpos[:, :3] = rotations.rotate(back, poses[:, :3])
    qpos[:, 3:7] = rotations.product(back, rotations.product(poses[:, 3:7], robot.root_axes))
    return qpos


def as_csv(poses: np.ndarray, robot: Character) -> str:
    return "".join(",".join(f"{value:.9f}" for value in row) + "\n" for row in as_qpos(poses, robot))


def as_poses(qpos: np.ndarray, order: str, robot: Character) -> np.ndarray:
    poses = qpos.copy()
    poses[:, robot.quaternions] = qpos[:, robot.quaternions[:, [order.index(part) for part in "wxyz"]]]
    poses[:, :3] = rotations.rotate(rotations.Z_TO_Y, qpos[:, :3])
    in_our_world = rotations.product(rotations.Z_TO_Y, poses[:, 3:7])
    poses[:, 3:7] = rotations.product(in_our_world, rotations.inverse(robot.root_axes))
    return poses


def _upright_order(path: str, readings: dict[str, np.ndarray]) -> str:
    up = {order: np.mean(1 - 2 * (poses[:, 4] ** 2 + poses[:, 6] ** 2)) for order, poses in readings.items()}
    if max(up.values()) > _UPRIGHT and min(up.values()) < _TIPPED:
        return max(up, key=lambda order: up[order])
    cause = "upright both ways" if min(up.values()) >= _TIPPED else "clearly upright neither way"
    raise InputError(
        f"The quaternions of {path} could be wxyz or xyzw: the robot is {cause}. Set quaternion to one. "
        "MuJoCo and motion convert write wxyz, and Unitree's LaFAN1 clips have xyzw."
    )


def _check_angles(path: str, angles: np.ndarray, lines: list[int], robot: Character) -> None:
    joints = [robot.joints[index] for index in robot.hinges]
    low, high = np.reshape([joint.limits or (-math.inf, math.inf) for joint in joints], (-1, 2)).T

    def outside(values: np.ndarray) -> np.ndarray:
        return np.maximum(low - values, values - high) > _BEYOND_RANGE

    if not outside(angles).any():
        return
    if np.abs(angles[:, np.isfinite(low)]).max() > 2 * np.pi and not outside(np.radians(angles)).any():
        raise InputError(f"The joints' angles in {path} are in degrees. Convert them to radians.")
    row, column = np.argwhere(outside(angles))[0]
    raise InputError(
        f"{path}, line {lines[row]}: {joints[column].name} is at {angles[row, column]:.3g}, outside its "
        f"range of {low[column]:.3g} to {high[column]:.3g}. Check that the clip is for {robot.where}, "
        "with the joints in that file's order."
    )


def _numbers(path: str, robot: Character) -> tuple[np.ndarray, list[int]]:
    """The rows, and the line that each is on. Lines without a number before them are titles or a header."""
    data = read_bytes(path)
    if data.removeprefix(codecs.BOM_UTF8).lstrip().startswith((b"HIERARCHY", b"{")):
        raise InputError(
            f"{path} is no CSV, which is what {robot.where} needs. ppg-mpi motion convert makes one from BVH."
        )
    rows: list[list[float]] = []
    names: list[str] = []
    lines = []
    # The comma is tried late, since between semicolons or tabs it is a decimal comma.
    for line, cells, _ in tidy_rows([data], path, delimiters=";\t, ", titles=_MOST_TITLES):
        while cells and not cells[-1]:
            cells.pop()
        values = [_number(cell) for cell in cells]
        # A spreadsheet's error, such as #REF!, starts as a comment does.
        is_comment = "".join(cells[:1]).startswith("#") and len(cells) != robot.pose_size
        if not rows and (np.isnan(values).all() or values == list(range(len(values)))):
            names = cells if len(cells) == robot.pose_size else names
        elif cells and not is_comment:
            if len(cells) != robot.pose_size:
                raise InputError(
                    f"{path}, line {line}: it has {len(cells)} columns, but {robot.where} needs "
                    f"{robot.pose_size}: 3 for the root's position, 4 for its quaternion, and "
                    f"{robot.pose_size - 7} for the joints. Remove any column of times or frame numbers, and "
                    "check that the clip is for this robot."
                )
            if not (usable := np.abs(values) < 1e100).all():
                column = usable.argmin()
                raise InputError(
                    f"{path}, line {line}, column {column + 1}: write a finite number, "
                    f"not {cells[column]!r:.40}."
                )
            rows.append(values)
            lines.append(line)
    if len(rows) < 2:
        raise InputError(f"{path} has {len(rows)} rows of numbers. Give it two or more frames.")
    qpos, hinges = np.array(rows), [robot.names[joint] for joint in robot.hinges]
    if names and set(hinges) <= set(names):  # The header says where each joint is.
        qpos[:, robot.angles] = qpos.take([names.index(name) for name in hinges], 1)
    return qpos, lines


def _number(cell: str) -> float:
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return math.nan
