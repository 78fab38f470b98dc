"""Solves a robot's inverse kinematics frame by frame, with joint speeds limited to near the recording's."""

from typing import NamedTuple

import numpy as np
from scipy.ndimage import maximum_filter1d

from ppg_mpi.motion import rotations
from ppg_mpi.motion.posing import Aim, Poser
from ppg_mpi.motion.retargeting.aims import turn_rates
from ppg_mpi.motion.robot import Robot

_FIRST_STEPS = 100
_LATER_STEPS = 10
# A joint's speed limit is _SPEED_FACTOR times the angular speed of the adjacent parts' targets, plus
# _SPARE_SPEED, and at most _TOP_SPEED. Speeds are in rad/s.
_SPEED_FACTOR = 1.5
_SPARE_SPEED = 2.0
_TOP_SPEED = 20.0


class Followed(NamedTuple):
    """A robot's solved motion, and how far it stays from its aims."""

    qpos: np.ndarray  # (frames, pose_size): the robot's solved pose in each frame.
    # (frames, aims): the distance from each target position in metres, or 0 if the target is only an
    # orientation.
    errors: np.ndarray


def follow(robot: Robot, aims: list[Aim], seconds: float, ranges: dict[int, np.ndarray]) -> Followed:
    """Return the robot's motion that best follows the aims.

    Args:
        robot: The robot.
        aims: The targets. The first one also sets the robot's starting position and orientation.
        seconds: The time between frames.
        ranges: Joint ranges, by joint ID, that replace those in the scene.
    """
    scene = robot.scene
    poser = Poser(scene, robot.posable_joints, ranges)
    first = aims[0]
    start = scene.stance.copy()
    root = scene.in_qpos[:7]
    turn = rotations.product(first.quaternions[0], rotations.inverse(poser.data.xquat[first.body]))
    start[root[3:]] = rotations.product(turn, start[root[3:]])
    poser.place(start)
    start[root[:3]] += poser.miss(first, 0)
    poser.place(start)

    reaches = _reaches(robot, aims, seconds)
    poses = []
    errors = []
    for frame, reach in enumerate(reaches):
        qpos = poser.solve(aims, frame, _LATER_STEPS, reach) if frame else poser.solve(aims, 0, _FIRST_STEPS)
        poses.append(qpos[scene.in_qpos])
        errors.append([np.linalg.norm(poser.miss(aim, frame)) * bool(aim.position_weight) for aim in aims])
    return Followed(np.array(poses), np.array(errors))


def _reaches(robot: Robot, aims: list[Aim], seconds: float) -> np.ndarray:
    """Return how far each joint may move since the previous frame, (frames, nv).

    Very different joint angles can give a limb almost the same pose. The limit keeps the solver from jumping
    between such solutions.
    """
    scene = robot.scene
    rates = np.array([maximum_filter1d(turn_rates(aim), 5) for aim in aims])
    reaches = np.full((rates.shape[1], scene.model.nv), np.inf)
    for joint in robot.posable_joints:
        body = scene.model.jnt_bodyid[joint]
        # A joint's speed limit adds the fastest target rotations on its two sides, since they may turn in
        # opposite directions.
        below = [body in scene.lineage(aim.body) for aim in aims]
        above = [aim.body in scene.lineage(body)[:-1] for aim in aims]
        fastest = sum(rates[side].max(0, initial=0) for side in (below, above))
        reaches[:, scene.model.jnt_dofadr[joint]] = _SPEED_FACTOR * fastest + _SPARE_SPEED * seconds
    return np.minimum(reaches, _TOP_SPEED * seconds)
