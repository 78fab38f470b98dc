"""Reads and writes a robot's clips as rows of MuJoCo's qpos, with Z up. A CSV clip holds just those rows."""

import codecs
import json
import math
import re
from typing import Any, NamedTuple

import numpy as np

from ppg_mpi.csv_files import tidy_rows
from ppg_mpi.envs.mimic.files import read_bytes
from ppg_mpi.envs.mimic.options import DEFAULT_FPS
from ppg_mpi.errors import InputError
from ppg_mpi.motion import headers, rotations
from ppg_mpi.motion.character import Character
from ppg_mpi.motion.npz import read_npz
from ppg_mpi.motion.physics import survey
from ppg_mpi.motion.robot import Robot

# How many radians a clip's joint angle may lie outside the joint's range. Retargeted clips often exceed a
# limit slightly.
_BEYOND_RANGE = 0.25
_OFF_THE_FLOOR = 0.2  # How far a clip may be above or below the floor, as a fraction of the robot's size.
# A clip's quaternion order (wxyz or xyzw) is detected if the mean cosine of the root's tilt is above _UPRIGHT
# in one order and below _TIPPED in the other.
_UPRIGHT = 0.8
_TIPPED = 0.5
# Matches a CSV clip's comment lines, which may state fps=50 or quaternion=xyzw.
_STATEMENTS = re.compile(rb"(?im)^\W*#.*")
# The most title lines, which need not contain the delimiter, that may precede a CSV clip's first frame.
_MOST_TITLES = 1000


class _Rows(NamedTuple):
    qpos: np.ndarray
    places: list[str]  # Each frame's place in the clip file, such as "line 7", for error messages.
    fps: float | None  # The frame rate and the quaternion order are None unless the clip's file states them.
    quaternion: str | None


def read_poses(
    path: str, robot: Robot, quaternion: str | None = None, fps: float = DEFAULT_FPS, check_keys: bool = True
) -> tuple[np.ndarray, float]:
    """Read a robot's .csv or .npz clip, and check that it fits the robot.

    Args:
        path: The clip's file.
        robot: The robot that the clip is for.
        quaternion: The order "wxyz" or "xyzw". By default, it is the order that the file states or in which
            the robot is upright.
        fps: The frames per second, if the file does not state them.
        check_keys: If False, a CSV's comments are ignored, and so is a header without the exact joint names.

    Returns:
        The poses, (frames, pose_size) with Y up, and the frames per second.
    """
    if path.lower().endswith(".npz"):
        qpos, own_fps = read_npz(path, robot)
        rows = _Rows(qpos, [f"frame {frame}" for frame in range(len(qpos))], own_fps, "wxyz")
    else:
        rows = _read_csv(path, robot, check_keys)
    fps = _agreed(path, "fps", rows.fps, None if fps == DEFAULT_FPS else fps) or DEFAULT_FPS
    quaternion = _agreed(path, "quaternion", rows.quaternion, quaternion)
    qpos = rows.qpos
    norms = rotations.length(qpos[:, robot.quaternions])
    if (wrong := np.abs(norms - 1).max((1, 2)) > 0.1).any():
        raise InputError(
            f"{path}, {rows.places[wrong.argmax()]}: a quaternion's length is not 1. A row must be the "
            "root's position, its quaternion, and then the joints."
        )
    qpos[:, robot.quaternions] /= norms
    _check_angles(path, qpos[:, robot.angles], rows.places, robot)
    endless = robot.angles[[robot.joints[joint].limits is None for joint in robot.hinges]]
    qpos[:, endless] = np.unwrap(qpos[:, endless], axis=0)
    poses = as_poses(qpos, quaternion or _upright_order(path, qpos, robot), robot)
    clearances, centers = survey(robot, poses[:: 1 + len(poses) // 256])
    lowest = clearances.min(1)
    size = np.ptp(centers, axis=1).max()
    if lowest.min() > _OFF_THE_FLOOR * size or np.median(lowest) < -_OFF_THE_FLOOR * size:
        raise InputError(
            f"In {path} the robot's lowest point is usually at a height of {np.median(lowest):.2f} m, so it "
            "is not on the floor. Give metres with Z up and the floor at 0, and check quaternion."
        )
    return poses, fps


def csv_comment(poses: np.ndarray, robot: Character, fps: float) -> str:
    """Return a CSV's comment line with the frame rate and quaternion order, where a reader needs them."""
    facts = [] if math.isclose(fps, DEFAULT_FPS) else [f"fps={fps:.9g}"]
    try:
        is_clear = _upright_order("", as_qpos(poses, robot), robot) == "wxyz"
    except InputError:
        is_clear = False
    if not is_clear:
        facts.append("quaternion=wxyz")
    return f"# {' '.join(facts)}\n" if facts else ""


def as_qpos(poses: np.ndarray, robot: Character) -> np.ndarray:
    """Convert Y-up poses, (frames, pose_size), to rows of qpos with Z up and wxyz quaternions."""
    back = rotations.inverse(rotations.Z_TO_Y)
    qpos = poses.copy()
    qpos[:, :3] = rotations.rotate(back, poses[:, :3])
    qpos[:, 3:7] = rotations.product(back, rotations.product(poses[:, 3:7], robot.root_axes))
    return qpos


def as_csv(poses: np.ndarray, robot: Character) -> str:
    """Return the poses as the lines of a CSV file, without a header."""
    return "".join(",".join(f"{value:.9f}" for value in row) + "\n" for row in as_qpos(poses, robot))


def as_poses(qpos: np.ndarray, order: str, robot: Character) -> np.ndarray:
    """Convert Z-up rows of qpos, whose quaternions are in `order` ("wxyz" or "xyzw"), to Y-up poses."""
    poses = qpos.copy()
    poses[:, robot.quaternions] = qpos[:, robot.quaternions[:, [order.index(part) for part in "wxyz"]]]
    poses[:, :3] = rotations.rotate(rotations.Z_TO_Y, qpos[:, :3])
    in_our_world = rotations.product(rotations.Z_TO_Y, poses[:, 3:7])
    poses[:, 3:7] = rotations.product(in_our_world, rotations.inverse(robot.root_axes))
    return poses


def _agreed(path: str, name: str, stated: Any, given: Any) -> Any:
    """Return the value that the file states or that the option gives. Raise InputError if they conflict."""
    if stated and given and stated != given:
        raise InputError(
            f"{path} says that its {name} is {stated}, and the option {name} says {given}. Leave the option "
            f'out, or give it for the other clips alone, as in {{"walk*": {json.dumps(given)}}}.'
        )
    return stated or given


def _upright_order(path: str, qpos: np.ndarray, robot: Character) -> str:
    """Return the quaternion order in which the robot is upright. Raise InputError if that is unclear."""
    readings = {order: as_poses(qpos, order, robot) for order in ("wxyz", "xyzw")}
    up = {order: np.mean(1 - 2 * (poses[:, 4] ** 2 + poses[:, 6] ** 2)) for order, poses in readings.items()}
    if max(up.values()) > _UPRIGHT and min(up.values()) < _TIPPED:
        return max(up, key=lambda order: up[order])
    cause = "upright both ways" if min(up.values()) >= _TIPPED else "clearly upright neither way"
    raise InputError(
        f"The quaternions of {path} could be wxyz or xyzw: the robot is {cause}. Set quaternion to one. "
        "MuJoCo and motion convert write wxyz, and Unitree's LaFAN1 clips have xyzw."
    )


def _check_angles(path: str, angles: np.ndarray, places: list[str], robot: Character) -> None:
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
        f"{path}, {places[row]}: {joints[column].name} is at {angles[row, column]:.3g}, outside its "
        f"range of {low[column]:.3g} to {high[column]:.3g}. Check that the clip is for {robot.where}, "
        "with the joints in that file's order."
    )


def _read_csv(path: str, robot: Character, check_keys: bool) -> _Rows:
    """Read a CSV clip. Lines without numbers before the first frame are titles or a header."""
    data = read_bytes(path)
    if data.removeprefix(codecs.BOM_UTF8).lstrip().startswith((b"HIERARCHY", b"{")):
        raise InputError(
            f"{path} is not a CSV file, which {robot.where} needs. "
            "To make one from a BVH file, run ppg-mpi motion convert."
        )
    rows: list[list[float]] = []
    titles: list[list[str]] = []
    places = []
    # As the CSV's delimiter, try the semicolon and the tab before the comma, which may be a decimal comma.
    for line, cells, _ in tidy_rows([data], path, delimiters=";\t, ", titles=_MOST_TITLES):
        while cells and not cells[-1]:
            cells.pop()
        values = [_number(cell) for cell in cells]
        # A CSV row that starts with "#" is a comment only if it is not of full width: a full one may start
        # with a spreadsheet error such as #REF!.
        is_comment = "".join(cells[:1]).startswith("#") and len(cells) != robot.pose_size
        if not rows and (np.isnan(values).all() or values == list(range(len(values)))):
            titles.append(cells)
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
            places.append(f"line {line}")
    if len(rows) < 2:
        raise InputError(f"{path} has {len(rows)} rows of numbers. Give it two or more frames.")
    qpos = np.array(rows)
    hinges = [robot.names[joint] for joint in robot.hinges]
    if not check_keys:
        header = next((cells for cells in reversed(titles) if len(cells) == robot.pose_size), [])
        if header and set(hinges) <= set(header):
            qpos[:, robot.angles] = qpos.take([header.index(name) for name in hinges], 1)
        return _Rows(qpos, places, None, None)
    fps, order = _stated(path, data)
    if header := _header(path, titles, robot):
        order = _agreed(path, "quaternion", headers.quaternion_order(header[3:7]), order)
        if columns := headers.joint_columns([header[at] for at in robot.angles], hinges, path):
            qpos[:, robot.angles] = qpos[:, robot.angles[columns]]
    return _Rows(qpos, places, fps, order)


def _header(path: str, titles: list[list[str]], robot: Character) -> list[str]:
    """Return the title line that names every column. If there are several, take the one with most joints."""
    hinges = [robot.names[joint] for joint in robot.hinges]
    if not hinges:
        return []
    found = []
    for cells in filter(None, titles):
        cells = [
            cell for cell in (cells[0].lstrip("# "), *cells[1:]) if cell or len(cells) == robot.pose_size
        ]
        names_joints = bool(cells) and headers.shared_names(cells, hinges) > len(hinges) / 2
        if names_joints and len(cells) == robot.pose_size - 7:
            cells = [""] * 7 + cells
        if len(cells) == robot.pose_size:
            found.append(cells)
        elif names_joints:
            raise InputError(
                f"The header of {path} has {len(cells)} names for {robot.pose_size} columns. Give it one "
                "name for each column."
            )
    return max(reversed(found), key=lambda cells: headers.shared_names(cells[7:], hinges), default=[])


def _stated(path: str, data: bytes) -> tuple[float | None, str | None]:
    """Return the frame rate and the quaternion order that the file's comments state, or None for each."""
    comments = b" ".join(_STATEMENTS.findall(data)).decode(errors="replace").lower()
    stated = dict(re.findall(r"\b(fps|quaternion)\s*[=:]\s*(\w+(?:[.,]\d+)?)", comments))
    fps = _number(stated["fps"]) if "fps" in stated else None
    if (fps is not None and not 1 <= fps <= 10_000) or stated.get("quaternion") not in (None, "wxyz", "xyzw"):
        raise InputError(
            f"A comment in {path} misstates fps or quaternion. Write it as: # fps=50 quaternion=xyzw"
        )
    return fps, stated.get("quaternion")


def _number(cell: str) -> float:
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return math.nan
