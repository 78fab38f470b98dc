"""The built-in biped and a procedurally generated walk for it, in DeepMimic's file formats."""

from typing import Any, NamedTuple

import numpy as np

from ppg_mpi.motion import rotations
from ppg_mpi.motion.motion import as_table

THIGH = 0.34
SHIN = 0.34
ANKLE_HEIGHT = 0.06
HIP_WIDTH = 0.09
CYCLE_SECONDS = 1.0
STRIDE = 0.7
FRAMES = 30
STANCE = 0.6  # The fraction of a gait cycle that each foot spends on the ground.


class _Part(NamedTuple):
    name: str
    parent: str
    kind: str
    offset: tuple[float, float, float]
    shape: str
    sizes: tuple[float, ...]
    center: tuple[float, float, float]
    mass: float
    kp: float = 0
    torque: float = 0
    limits: tuple[float, float] = (1, 0)


def _parts() -> list[_Part]:
    parts = [
        _Part("pelvis", "", "none", (0, 0, 0), "box", (0.15, 0.12, 0.24), (0, 0.04, 0), 5),
        _Part(
            "torso", "pelvis", "spherical", (0, 0.12, 0), "capsule", (0.22, 0.14), (0, 0.17, 0), 10, 700, 160
        ),
        _Part("head", "torso", "fixed", (0, 0.36, 0), "sphere", (0.19,), (0.01, 0.09, 0), 2),
    ]
    for side, z in ("right", 1), ("left", -1):
        hip, knee, shoulder, elbow = (f"{side}_{name}" for name in ("hip", "knee", "shoulder", "elbow"))
        parts += [
            _Part(
                hip,
                "pelvis",
                "spherical",
                (0, 0, z * HIP_WIDTH),
                "capsule",
                (0.11, 0.23),
                (0, -0.17, 0),
                3.5,
                450,
                160,
            ),
            _Part(
                knee,
                hip,
                "revolute",
                (0, -THIGH, 0),
                "capsule",
                (0.09, 0.25),
                (0, -0.17, 0),
                2.2,
                450,
                130,
                (-2.6, 0),
            ),
            _Part(
                f"{side}_ankle",
                knee,
                "spherical",
                (0, -SHIN, 0),
                "box",
                (0.2, 0.06, 0.1),
                (0.03, -0.03, 0),
                0.9,
                300,
                80,
            ),
            _Part(
                shoulder,
                "torso",
                "spherical",
                (0, 0.28, z * 0.16),
                "capsule",
                (0.075, 0.16),
                (0, -0.11, 0),
                1.2,
                200,
                60,
            ),
            _Part(
                elbow,
                shoulder,
                "revolute",
                (0, -0.23, 0),
                "capsule",
                (0.065, 0.14),
                (0, -0.1, 0),
                0.8,
                150,
                40,
                (0, 2.6),
            ),
            _Part(f"{side}_hand", elbow, "fixed", (0, -0.22, 0), "sphere", (0.08,), (0, 0, 0), 0.3),
        ]
    return parts


def character() -> dict[str, Any]:
    """Return the content of the biped's DeepMimic character file."""
    parts = _parts()
    ids = {"": -1} | {part.name: index for index, part in enumerate(parts)}
    joints = [
        {"ID": ids[part.name], "Name": part.name, "Type": part.kind, "Parent": ids[part.parent]}
        | dict(zip(("AttachX", "AttachY", "AttachZ"), part.offset, strict=True))
        | {"LimLow0": part.limits[0], "LimHigh0": part.limits[1], "TorqueLim": part.torque}
        | {
            "IsEndEffector": int(part.name.endswith(("ankle", "hand"))),
            "DiffWeight": part.kp / 1000 if part.parent else 1,
        }
        for part in parts
    ]
    bodies = [
        {"ID": ids[part.name], "Name": part.name, "Shape": part.shape, "Mass": part.mass}
        | dict(zip(("AttachX", "AttachY", "AttachZ"), part.center, strict=True))
        | {f"Param{index}": size for index, size in enumerate(part.sizes)}
        | {"ColGroup": 1, "EnableFallContact": int(not part.name.endswith("ankle"))}
        for part in parts
    ]
    return {"Skeleton": {"Joints": joints}, "BodyDefs": bodies}


def controller() -> dict[str, Any]:
    """Return the content of the biped's DeepMimic controller file, which holds the PD gains."""
    return {
        "PDControllers": [
            {"ID": index, "Name": part.name, "Kp": part.kp, "Kd": part.kp / 10}
            for index, part in enumerate(_parts())
        ]
    }


def walk() -> dict[str, Any]:
    """Return the walk's motion file. The pelvis and ankles follow simple paths, and the legs bend to fit."""
    phase = np.linspace(0, 1, FRAMES + 1)
    over_right_foot = 2 * np.pi * (phase - STANCE / 2)
    pelvis = np.column_stack(
        [STRIDE * phase, 0.685 + 0.02 * np.cos(2 * over_right_foot), 0.02 * np.cos(over_right_foot)]
    )
    upright = np.tile(rotations.IDENTITY, (len(phase), 1))
    columns = [pelvis, upright, _turn(0, np.full_like(phase, -0.06))]
    for z, start in (1, 0), (-1, 0.5):
        ankle = _ankle_path(phase - start) + np.array([STRIDE * start, 0, z * HIP_WIDTH])
        swing = -0.4 * np.cos(2 * np.pi * (phase - start))
        columns += _leg(ankle - pelvis - [0, 0, z * HIP_WIDTH])
        columns += [_turn(-0.12 * z, swing), 0.55 + 0.5 * swing]
    return as_table(np.column_stack(columns), CYCLE_SECONDS / FRAMES, loops=True)


def _ankle_path(phase: np.ndarray) -> np.ndarray:
    """Return an ankle's positions: it rests from phase 0 to STANCE, and then swings along a cycloid."""
    cycles, within = np.divmod(phase, 1)
    turn = 2 * np.pi * np.maximum(within - STANCE, 0) / (1 - STANCE)
    forward = STRIDE * (cycles + STANCE / 2 + (turn - np.sin(turn)) / (2 * np.pi))
    return np.column_stack([forward, ANKLE_HEIGHT + 0.04 * (1 - np.cos(turn)), 0 * phase])


def _leg(reach: np.ndarray) -> list[np.ndarray]:
    """Return the hip, knee and ankle rotations that put a level foot at `reach` from the hip.

    The formula assumes that THIGH equals SHIN.
    """
    forward, up, right = reach.T
    half_bend = np.arccos(rotations.length(reach)[:, 0] / (THIGH + SHIN))
    roll = np.arctan2(-right, -up)
    pitch = np.arctan2(forward, np.hypot(up, right))
    return [_turn(roll, pitch + half_bend), -2 * half_bend, rotations.inverse(_turn(roll, pitch - half_bend))]


def _turn(roll: Any, pitch: np.ndarray) -> np.ndarray:
    """Return the quaternions that rotate about Z by `pitch`, and then about X by `roll`."""
    x, _, z = np.eye(3)
    return rotations.product(
        rotations.from_vector(np.outer(roll, x)), rotations.from_vector(np.outer(pitch, z))
    )
