"""Reads a robot's clip in the .npz format of BeyondMimic and mjlab: joint angles and body poses, Z up."""

import io
import zipfile

import mujoco
import numpy as np

from ppg_mpi.envs.mimic.files import read_bytes
from ppg_mpi.errors import InputError
from ppg_mpi.motion import rotations
from ppg_mpi.motion.headers import joint_columns
from ppg_mpi.motion.robot import Robot

_NEEDED = ("fps", "joint_pos", "body_pos_w", "body_quat_w")
_CHECKED_FRAMES = 32
# How many metres a body, posed by the clip's joint angles, may be from the position that the clip stores.
# Models of one robot often differ slightly.
_FARTHEST_BODY = 0.03
_METRES_PER_RADIAN = 0.1


def read_npz(path: str, robot: Robot) -> tuple[np.ndarray, float]:
    """Return the clip as rows of qpos, (frames, pose_size), and its frames per second."""
    arrays = _arrays(path)
    angles = arrays["joint_pos"]
    places = arrays["body_pos_w"]
    turns = arrays["body_quat_w"]
    frames = len(angles) if angles.ndim == 2 else 0
    if (
        frames < 2
        or places.shape[::2] != (frames, 3)
        or turns.shape != (*places.shape[:2], 4)
        or not turns.size
    ):
        raise InputError(
            f"In {path}, joint_pos is {angles.shape}, body_pos_w {places.shape} and body_quat_w "
            f"{turns.shape}. "
            "They must be (frames, joints), (frames, bodies, 3) and (frames, bodies, 4), with two frames or "
            "more."
        )
    if arrays["fps"].size != 1 or not 1 <= arrays["fps"].item() <= 10_000:
        raise InputError(f"In {path}, fps must be one number from 1 to 10,000. Correct it.")
    if angles.shape[1] != robot.pose_size - 7 or len(robot.balls) > 1:
        raise InputError(
            f"{path} has {angles.shape[1]} joints, but {robot.where} has {len(robot.hinges)} hinges and "
            f"{len(robot.balls) - 1} ball joints. Check that the clip is for this robot."
        )
    some = np.linspace(0, frames - 1, min(frames, _CHECKED_FRAMES)).astype(int)
    readings = [
        np.hstack([places[:, 0], turns[:, 0], angles[:, order]]) for order in _orders(arrays, robot, path)
    ]
    misfits = [_misfit(robot, qpos[some], places[some], turns[some]) for qpos in readings]
    distance, _, body = best = min(misfits, key=lambda misfit: misfit[1])
    if distance > _FARTHEST_BODY:
        raise InputError(
            f"The angles in {path} do not put the bodies of {robot.where} where body_pos_w has them: {body} "
            f"is {100 * distance:.0f} cm off. Check that the clip is for this robot, with the root as its "
            "first body. If its joints are in neither MuJoCo's order nor Isaac Lab's, add an array "
            "joint_names."
        )
    return readings[misfits.index(best)], float(arrays["fps"].item())


def _arrays(path: str) -> dict[str, np.ndarray]:
    data = read_bytes(path)
    try:
        with np.load(io.BytesIO(data)) as file:
            held = list(file)
            arrays = {name: file[name].astype(float) for name in _NEEDED if name in file}
            names = {"joint_names": file["joint_names"].astype(str)} if "joint_names" in file else {}
    except (ValueError, TypeError, OSError, EOFError, zipfile.BadZipFile):
        raise InputError(
            f"{path} is not an archive of plain arrays. Save it again with numpy.savez."
        ) from None
    for name in _NEEDED:
        if name not in arrays:
            raise InputError(
                f"{path} has no {name}, only {', '.join(held):.200}. Give a clip as BeyondMimic or mjlab "
                "saves it."
            )
        if not np.isfinite(arrays[name]).all():
            raise InputError(f"In {path}, {name} holds NaN or infinity. Correct it.")
    return arrays | names


def _orders(arrays: dict[str, np.ndarray], robot: Robot, path: str) -> list[np.ndarray]:
    """Return the candidate joint orders. Each gives, for every joint of the robot, its column in the file."""
    scene = robot.scene
    joints = scene.joints[1:]
    names = [scene.model.joint(joint).name for joint in joints]
    if "joint_names" in arrays:
        given = arrays["joint_names"].ravel().tolist()
        if len(given) != len(names):
            raise InputError(
                f"{path} has {len(given)} joint_names for {len(names)} joints. Give one name for each joint."
            )
        if columns := joint_columns(given, names, path):
            return [np.array(columns)]
    # Try each simulator's joint order: MuJoCo's is depth first, and Isaac Lab's is breadth first, with a
    # body's children possibly sorted by name.
    chains = [scene.joints_of(scene.lineage(scene.model.jnt_bodyid[joint])) for joint in joints]
    by_place = [(len(chain), chain) for chain in chains]
    by_name = [(len(chain), [scene.model.joint(one).name for one in chain]) for chain in chains]
    by_depth = (sorted(range(len(joints)), key=keys.__getitem__) for keys in (by_place, by_name))
    return [np.arange(len(joints)), *map(np.argsort, by_depth)]


def _misfit(
    robot: Robot, qpos: np.ndarray, places: np.ndarray, turns: np.ndarray
) -> tuple[float, float, str]:
    """Measure how far each of the robot's bodies is from the nearest body in the file.

    The file's bodies come in no known order, so they are matched by distance.

    Returns:
        The largest distance in metres, a total that also counts orientation errors, and the name of the
        farthest body.
    """
    scene = robot.scene
    bodies = scene.model.jnt_bodyid[scene.joints]
    data = mujoco.MjData(scene.model)
    distances = np.zeros((len(bodies), places.shape[1]))
    angles = np.zeros_like(distances)
    for row, their_places, their_turns in zip(qpos, places, turns, strict=True):
        data.qpos[scene.in_qpos] = row
        mujoco.mj_kinematics(scene.model, data)
        distances += np.linalg.norm(data.xpos[bodies, None] - their_places, axis=2) / len(qpos)
        angles += rotations.angle_between(data.xquat[bodies, None], their_turns) / len(qpos)
    nearest = distances.min(1)
    total = (distances + _METRES_PER_RADIAN * angles).min(1).sum()
    return float(nearest.max()), float(total), scene.model.body(bodies[nearest.argmax()]).name
