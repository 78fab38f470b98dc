"""Approximates geoms by a few spheres, which is enough to find a body's lowest point."""

import math
from itertools import product
from typing import Any

import mujoco
import numpy as np

from ppg_mpi.motion import rotations

_SHAPE = mujoco.mjtGeom
_DIRECTIONS = np.array([way for way in product(range(-2, 3), repeat=3) if math.gcd(*way) == 1], float)


def outline(model: Any, shapes: np.ndarray) -> np.ndarray:
    """Return spheres whose lowest point is about as low as that of the geoms, in any orientation.

    Args:
        model: An MjModel.
        shapes: The IDs of some geoms of one body.

    Returns:
        An array (spheres, 4) with each sphere's centre, in the body's frame, and its radius.
    """
    rows = []
    for shape in shapes:
        kind = _SHAPE(int(model.geom_type[shape]))
        size = model.geom_size[shape]
        radius = 0
        if kind in (_SHAPE.mjGEOM_SPHERE, _SHAPE.mjGEOM_CAPSULE):
            points = np.outer([-1, 1], [0, 0, size[1] * (kind == _SHAPE.mjGEOM_CAPSULE)])
            radius = size[0]
        elif kind == _SHAPE.mjGEOM_CYLINDER:
            angles = np.linspace(0, 2 * np.pi, 24, endpoint=False)
            rim = size[0] * np.column_stack([np.cos(angles), np.sin(angles)])
            points = np.array([[*point, end] for point in rim for end in (-size[1], size[1])])
        elif kind == _SHAPE.mjGEOM_ELLIPSOID:
            points = size * _DIRECTIONS / rotations.length(_DIRECTIONS)
        elif (mesh := model.geom_dataid[shape]) >= 0:
            corners = model.mesh_vert[model.mesh_vertadr[mesh] :][: model.mesh_vertnum[mesh]]
            points = corners[np.unique((corners @ _DIRECTIONS.T).argmax(0))]
        else:
            points = size * np.array(list(product([-1, 1], repeat=3)))
        placed = model.geom_pos[shape] + rotations.rotate(model.geom_quat[shape], points)
        rows.append(np.column_stack([placed, np.full(len(placed), radius)]))
    if not rows:  # A radius of minus infinity keeps a body without geoms from ever touching the ground.
        return np.array([[0, 0, 0, -np.inf]])
    return np.concatenate(rows)
