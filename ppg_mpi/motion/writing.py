"""Writes poses as a motion file, in the format that the file's extension selects."""

import warnings
from pathlib import Path

import mujoco
import numpy as np
from scipy.spatial.transform import Rotation

from ppg_mpi.envs.mimic.files import as_text
from ppg_mpi.motion import qpos
from ppg_mpi.motion.character import Character
from ppg_mpi.motion.motion import as_table
from ppg_mpi.motion.physics import kinematic_model, places
from ppg_mpi.motion.robot import OWN, Robot

# Converts this package's axes to those of most BVH files, whose characters face along Z. The rows are our X,
# Y and Z.
_TO_BVH = np.array([[0.0, 0, 1], [0, 1, 0], [-1, 0, 0]])
_CENTIMETRES = 100


def motion_text(
    path: Path, poses: np.ndarray, character: Character, seconds: float, loops: bool = False
) -> str:
    """Return the text of a .csv or .bvh file, or else of a DeepMimic file. Frames are `seconds` apart."""
    if path.suffix.lower() == ".csv":
        return qpos.csv_comment(poses, character, 1 / seconds) + qpos.as_csv(poses, character)
    if path.suffix.lower() == ".bvh":
        return as_bvh(poses, character, seconds)
    return as_text(as_table(poses, seconds, loops))


def as_bvh(poses: np.ndarray, character: Character, seconds: float) -> str:
    """Return BVH text with one joint per body, in centimetres with Y up. Zero rotations are the rest pose."""
    model = kinematic_model(character)
    data = mujoco.MjData(model)
    in_qpos = places(model, character)[0]
    mujoco.mj_kinematics(model, data)
    rest = _CENTIMETRES * data.xpos @ _TO_BVH
    centers = _CENTIMETRES * data.xipos @ _TO_BVH
    rest_axes = data.xmat.reshape(-1, 3, 3).copy()
    positions = np.empty((len(poses), model.nbody, 3))
    turns = np.empty((len(poses), model.nbody, 3, 3))
    for frame, pose in enumerate(poses):
        data.qpos[in_qpos] = pose
        mujoco.mj_kinematics(model, data)
        positions[frame] = _CENTIMETRES * data.xpos @ _TO_BVH
        turns[frame] = _TO_BVH.T @ data.xmat.reshape(-1, 3, 3) @ rest_axes.swapaxes(1, 2) @ _TO_BVH
    columns = []

    def block(body: int, parent: int) -> list[str]:
        name = model.body(body).name
        name = name.removeprefix(OWN) if isinstance(character, Robot) else character.names[int(name)]
        offset = (rest[body] - rest[parent]) * bool(parent)
        shifts = np.einsum("fij,fi->fj", turns[:, parent], positions[:, body] - positions[:, parent])
        channels = ["Zrotation", "Xrotation", "Yrotation"]
        # Write BVH position channels only for the root, a slide joint, or a hinge that is not at its body's
        # origin.
        if not parent or not np.allclose(shifts, offset, atol=1e-4):
            channels = ["Xposition", "Yposition", "Zposition", *channels]
            columns.append(shifts)
        own = Rotation.from_matrix(turns[:, parent].swapaxes(1, 2) @ turns[:, body])
        columns.append(np.degrees(np.unwrap(_euler_angles(own), axis=0)))
        inside = [f"OFFSET {_numbers(offset)}", f"CHANNELS {len(channels)} {' '.join(channels)}"]
        children = np.flatnonzero(model.body_parentid == body)
        for child in children:
            inside += block(child, body)
        if not len(children):
            inside += ["End Site", "{", f"\tOFFSET {_numbers(2 * (centers[body] - rest[body]))}", "}"]
        title = f"{'JOINT' if parent else 'ROOT'} {'_'.join(name.split())}"
        return [title, "{", *(f"\t{line}" for line in inside), "}"]

    # Start the BVH hierarchy after a robot's first body, the massless carrier that `Robot.add_to` adds.
    hierarchy = block(2 if isinstance(character, Robot) else 1, 0)
    motion = [
        "MOTION",
        f"Frames: {len(poses)}",
        f"Frame Time: {seconds:.9f}",
        *map(_numbers, np.hstack(columns)),
    ]
    return "\n".join(["HIERARCHY", *hierarchy, *motion, ""])


def _euler_angles(turns: Rotation) -> np.ndarray:
    """Return ZXY Euler angles. At gimbal lock they are not unique but still correct, so do not warn."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Gimbal lock")
        return turns.as_euler("ZXY")


def _numbers(values: np.ndarray) -> str:
    return " ".join(f"{value:.5f}" for value in values)
