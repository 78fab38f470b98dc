"""Merges the hinges of a robot's hip or shoulder into one ball joint, to match a recording's skeleton."""

from dataclasses import replace
from typing import Any

import mujoco
import numpy as np

from ppg_mpi.motion.retargeting.skeleton import Skeleton, unit

# Successive hinges count as one ball joint if they are this close, as a fraction of the robot's size.
_CLOSE = 0.07
# A hinge counts as twisting its bone, not swinging it, if the cosine between its axis and the bone is above
# this.
_ALONG = 0.9


def as_ball_joints(skeleton: Skeleton, model: Any) -> Skeleton:
    """Return the skeleton with each group of hinges moved to the last one that swings the limb."""
    data = mujoco.MjData(model)
    mujoco.mj_kinematics(model, data)
    counts = model.body_jntnum[1:]
    last_joints = (model.body_jntadr + model.body_jntnum - 1)[1:]
    anchors = np.where(counts[:, None] > 0, data.xanchor[last_joints], skeleton.rest)
    rest = anchors.copy()
    size = np.ptp(anchors, axis=0).max()
    rows = {}
    for joint, parent in enumerate(skeleton.parents):
        rows[joint] = [joint]
        if parent < 2 or model.body_dofnum[joint + 1] != 1 or len(skeleton.children(parent)) > 1:
            continue
        bone = unit(anchors[joint] - anchors[parent])
        onward = unit(anchors[skeleton.chains[joint][:2][-1]] - anchors[parent])
        twists = min(np.abs(np.array([bone, onward]) @ data.xaxis[last_joints[joint]])) > _ALONG
        if len(rows[parent]) < 3 and (
            twists or np.linalg.norm(anchors[joint] - rest[parent]) < _CLOSE * size
        ):
            rows[joint] = [*rows[parent], joint]
            rest[rows[joint]] = rest[parent] if twists else anchors[joint]
    # Joint 0, the massless body that carries the robot, takes over the real root's name and children.
    names = [skeleton.names[1], "", *skeleton.names[2:]]
    parents = [0 if parent == 1 else parent for parent in skeleton.parents]
    return replace(skeleton, names=names, parents=parents, rest=rest, positions=rest[None])
