"""A quadruped with turned joints and every shape, and its kinematics worked out plainly with SciPy."""

import json

import numpy as np
from scipy.spatial.transform import Rotation

from ppg_mpi.envs.mimic.options import Options
from ppg_mpi.motion.clip import Clip

# Breadth first, so that MuJoCo's order is not the file's.
PARENTS = [-1, 0, 0, 0, 0, 0, 1, 2, 3, 4, 5]
TYPES = ["none", *["spherical"] * 5, *["revolute"] * 4, "fixed"]
SHAPES = ["box", *["capsule"] * 4, "cylinder", *["capsule"] * 4, "sphere"]
OFFSETS = [
    [9, 9, 9],
    *([x, 0, z] for x in (0.3, -0.3) for z in (0.1, -0.1)),
    [0.4, 0, 0],
    *[[0, -0.2, 0]] * 5,
]


def quadruped(seed=0, loop="wrap"):
    rng = np.random.default_rng(seed)

    def attached(offset, turned=True):
        angles = rng.uniform(-0.4, 0.4, 3) * turned
        return {
            f"Attach{a}": v
            for a, v in zip([*"XYZ", "ThetaX", "ThetaY", "ThetaZ"], [*offset, *angles], strict=True)
        }

    joints = [
        {"ID": i, "Name": f"j{i}", "Type": kind, "Parent": PARENTS[i], **attached(OFFSETS[i], i > 0)}
        | {
            "IsEndEffector": int(i > 5),
            "DiffWeight": rng.uniform(),
            "TorqueLim": 50,
            "LimLow0": -2,
            "LimHigh0": 1,
        }
        for i, kind in enumerate(TYPES)
    ]
    bodies = [
        {"ID": i, "Shape": shape, "Mass": 1 + i / 5, "Param0": 0.08, "Param1": 0.1, "Param2": 0.2}
        | {"EnableFallContact": int(i == 0), **attached([0.01, -0.1, 0])}
        for i, shape in enumerate(SHAPES)
    ]
    frames = []
    for frame, duration in enumerate([0.2, 0.35, 0.1, 0.25, 7]):
        # Quaternions of any length and sign, as in DeepMimic's own files.
        turns = Rotation.from_rotvec(rng.uniform(-0.3, 0.3, (6, 3))).as_quat(scalar_first=True)
        turns *= rng.choice([-1, 1], (6, 1)) * rng.uniform(0.6, 1.1, (6, 1))
        frames.append(
            [duration, 2 + frame / 9, 0.6 + frame / 99, 1 - frame / 20, *turns.flat, *rng.uniform(-1, 0, 4)]
        )
    return {
        "character": {"Skeleton": {"Joints": joints}, "BodyDefs": bodies},
        "controller": {"PDControllers": [{"ID": i, "Kp": 200, "Kd": 20} for i in range(len(TYPES))]},
        "motion": {"Loop": loop, "Frames": frames},
    }


def clip_of(**options):
    return Clip(Options.read(options))


def write(folder, tables):
    for name, table in tables.items():
        (folder / f"{name}.txt").write_text(json.dumps(table, indent=1))
    return {name: str(folder / f"{name}.txt") for name in tables}


def local_turns(pose):
    turns = list(Rotation.from_quat(pose[3:27].reshape(6, 4), scalar_first=True))
    return [*turns, *Rotation.from_rotvec(np.outer(pose[27:], [0, 0, 1])), Rotation.identity()]


def kinematics(character, pose):
    """Each joint's position, and each body's centre and rotation."""

    def attachment(table):
        angles = [table[f"AttachTheta{axis}"] for axis in "XYZ"]
        return [table[f"Attach{axis}"] for axis in "XYZ"], Rotation.from_euler("xyz", angles)

    places, turns, centers, shapes = [], [], [], []
    for joint, body, own in zip(
        character["Skeleton"]["Joints"], character["BodyDefs"], local_turns(pose), strict=True
    ):
        (offset, turned), parent = attachment(joint), joint["Parent"]
        places.append(pose[:3] if parent < 0 else places[parent] + turns[parent].apply(offset))
        turns.append(own if parent < 0 else turns[parent] * turned * own)
        center, turned = attachment(body)
        centers.append(places[-1] + turns[-1].apply(center))
        shapes.append(turns[-1] * turned)
    return np.array(places), np.array(centers), Rotation.concatenate(shapes)
