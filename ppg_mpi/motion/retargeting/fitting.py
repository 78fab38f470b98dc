"""Inverse kinematics for any MuJoCo model of one character with a free root."""

from typing import Any, NamedTuple

import mink
import mujoco
import numpy as np
from scipy.spatial.transform import Rotation

from ppg_mpi.motion.retargeting.skeleton import Skeleton

_MOST_STEPS = 50
_SMALL_STEP = 1e-3


class Goal(NamedTuple):
    """One body's target in each frame. The weights are per metre and per radian."""

    positions: np.ndarray
    turns: np.ndarray  # (frames, 3, 3): the body's target rotation from its rest pose, in world axes.
    position_weight: float
    turn_weight: float


def skeleton_of(model: Any, names: list[str], where: str) -> Skeleton:
    """Return the model's rest pose as a Skeleton. Its joint j is body j + 1, since body 0 is the world."""
    rest = mink.Configuration(model).data.xpos[1:].copy()
    unturned = np.tile(np.eye(3), (1, len(rest), 1, 1))
    return Skeleton(where, names, (model.body_parentid[1:] - 1).tolist(), rest, rest[None], unturned)


def fit(
    model: Any, skeleton: Skeleton, goals: dict[int, Goal], held: list[int]
) -> tuple[np.ndarray, np.ndarray]:
    """Solve the inverse kinematics of every frame, within the joints' limits.

    Args:
        model: The character's MjModel.
        skeleton: The model's skeleton.
        goals: The targets, by the skeleton's joint index.
        held: The skeleton's joints that stay at rest.

    Returns:
        The qpos of each frame, (frames, nq), and each goal's position error in metres, (frames, goals).
    """
    state = mink.Configuration(model)
    bodies = np.array(list(goals)) + 1
    tasks = []
    targets = []
    for body, goal in zip(bodies, goals.values(), strict=True):
        tasks.append(mink.FrameTask(model.body(body).name, "body", goal.position_weight, goal.turn_weight))
        turns = Rotation.from_matrix(goal.turns @ state.data.xmat[body].reshape(3, 3))
        # Convert the joint's target position to one for its body's origin, which may lie elsewhere.
        origins = goal.positions + goal.turns @ (state.data.xpos[body] - skeleton.rest[body - 1])
        targets.append(np.column_stack([turns.as_quat(scalar_first=True), origins]))
    still = np.flatnonzero(np.isin(model.dof_bodyid - 1, held)).tolist()
    constraints = [mink.DofFreezingTask(model, still)] if still else None
    limits = [mink.ConfigurationLimit(model)]
    by_frame = np.stack(targets, 1)

    start = model.qpos0.copy()
    limited = (model.jnt_limited > 0) & (model.jnt_type != mujoco.mjtJoint.mjJNT_BALL)
    start[:7] = np.roll(by_frame[0, bodies.argmin()], 3)
    start[model.jnt_qposadr[limited]] = start[model.jnt_qposadr[limited]].clip(*model.jnt_range[limited].T)
    state.update(start)
    poses = []
    errors = []
    # Inverse kinematics starts each frame from the previous frame's solution, which keeps the motion
    # continuous.
    for frame in by_frame:
        for task, target in zip(tasks, frame, strict=True):
            task.set_target(mink.SE3(target))
        for _ in range(_MOST_STEPS):
            step = mink.solve_ik(state, tasks, 1, "daqp", 1e-4, limits=limits, constraints=constraints)
            # Shorten a long inverse-kinematics step, because the solver's linearisation holds only nearby.
            state.integrate_inplace(step, 1 / max(1, 3 * np.abs(step).max()))
            if np.abs(step).max() < _SMALL_STEP:
                break
        poses.append(state.q)
        errors.append(np.linalg.norm(state.data.xpos[bodies] - frame[:, 4:], axis=1))
    return np.array(poses), np.array(errors)
