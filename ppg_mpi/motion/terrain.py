"""Rough ground in place of a scene's floor. It repeats, so a robot can be moved back from its edge."""

from typing import Any

import mujoco
import numpy as np

from ppg_mpi.errors import InputError
from ppg_mpi.motion.scene import Scene

CELL = 0.25  # metres between two heights
PERIOD = 8.0  # The field is twice as wide as this.
_CELLS = round(PERIOD / CELL)
_BUMPS = np.random.default_rng(0).random((_CELLS, _CELLS))  # by Y and X
_BUMPS = (_BUMPS - _BUMPS.min()) / np.ptp(_BUMPS)  # MuJoCo would stretch them to this range.


def roughen(spec: Any, scene: Scene, roughness: float) -> None:
    """The floor keeps its name, and so its friction and its contact pairs."""
    floor = spec.geom(scene.floor)
    if floor.type != mujoco.mjtGeom.mjGEOM_PLANE or scene.model.geom(scene.floor).bodyid[0]:
        raise InputError(
            f"terrain replaces a plane in the worldbody, and the floor of {scene.where} is none. Leave it "
            "out."
        )
    indices = np.arange(-_CELLS, _CELLS + 1) % _CELLS
    field = spec.add_hfield(name="terrain", nrow=len(indices), ncol=len(indices))
    field.size = [PERIOD, PERIOD, roughness, 1]
    field.userdata = _BUMPS[np.ix_(indices, indices)].ravel()
    floor.type = mujoco.mjtGeom.mjGEOM_HFIELD
    floor.hfieldname = field.name
    floor.pos = [0, 0, scene.floor_height]


def ground_heights(points: np.ndarray, roughness: float) -> np.ndarray:
    """Above the floor, under (..., 3) points with Y up. Each cell is two flat triangles."""
    if not roughness:
        return np.zeros(points.shape[:-1])
    columns, right = np.divmod(points[..., 0] / CELL, 1)
    rows, up = np.divmod(-points[..., 2] / CELL, 1)

    def corner(further_up: Any, further_right: Any) -> np.ndarray:
        return _BUMPS[
            (rows.astype(int) + further_up) % _CELLS, (columns.astype(int) + further_right) % _CELLS
        ]

    most = np.maximum(right, up)
    least = np.minimum(right, up)
    return roughness * (
        (1 - most) * corner(0, 0) + (most - least) * corner(up > right, up <= right) + least * corner(1, 1)
    )
