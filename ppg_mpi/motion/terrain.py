"""Rough terrain that replaces a scene's floor. It is periodic, so robots can be moved back from its edge."""

from typing import Any

import mujoco
import numpy as np

from ppg_mpi.errors import InputError
from ppg_mpi.motion.scene import Scene

CELL = 0.25  # The grid spacing of the terrain's height field, in metres.
PERIOD = 8.0  # The terrain repeats after this many metres. The height field is two periods wide.
_CELLS = round(PERIOD / CELL)
# The terrain's random heights, indexed by the scene's Y and then X.
_BUMPS = np.random.default_rng(0).random((_CELLS, _CELLS))
# Rescale the terrain's heights to the range 0 to 1, to match what MuJoCo does to a height field.
_BUMPS = (_BUMPS - _BUMPS.min()) / np.ptp(_BUMPS)


def roughen(spec: Any, scene: Scene, roughness: float) -> None:
    """Turn the floor in `spec` into a height field with bumps of up to `roughness` metres.

    The floor's geom is reused, so it keeps its friction and its contact pairs.
    """
    floor = spec.geom(scene.floor)
    if floor.type != mujoco.mjtGeom.mjGEOM_PLANE or scene.model.geom(scene.floor).bodyid[0]:
        raise InputError(
            f"terrain replaces a plane in the worldbody, but the floor of {scene.where} is not such a plane. "
            "Leave out the terrain option."
        )
    indices = np.arange(-_CELLS, _CELLS + 1) % _CELLS
    field = spec.add_hfield(name="terrain", nrow=len(indices), ncol=len(indices))
    field.size = [PERIOD, PERIOD, roughness, 1]
    field.userdata = _BUMPS[np.ix_(indices, indices)].ravel()
    floor.type = mujoco.mjtGeom.mjGEOM_HFIELD
    floor.hfieldname = field.name
    floor.pos = [0, 0, scene.floor_height]


def ground_heights(points: np.ndarray, roughness: float) -> np.ndarray:
    """Return the terrain's height above the floor under Y-up points (..., 3). Each cell is two triangles."""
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
