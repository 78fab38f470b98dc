"""Computes the inverse-kinematics targets (aims) that make a robot move like a recording. Z is up."""

from itertools import pairwise

import numpy as np
from scipy.spatial.transform import Rotation, Slerp

from ppg_mpi.envs.mimic.files import Table, index_of
from ppg_mpi.motion import rotations
from ppg_mpi.motion.posing import Aim, in_own_axes
from ppg_mpi.motion.retargeting.anatomy import ARMS, LEGS, LIMBS, Roles, with_trunk
from ppg_mpi.motion.retargeting.bearings import find_bearings, leg_length
from ppg_mpi.motion.retargeting.build import Build
from ppg_mpi.motion.retargeting.fitting import Goal
from ppg_mpi.motion.retargeting.skeleton import Skeleton, unit
from ppg_mpi.motion.robot import Robot
from ppg_mpi.motion.scene_physics import TO_Y_UP

# Each body part's inverse-kinematics weights for position and for orientation (in leg lengths per radian). A
# sliding foot or a leaning trunk does more harm than a misplaced hand.
_WEIGHTS = {
    "pelvis": (1, 0.4),
    "chest": (0, 0.8),
    "head": (0, 0.1),
    "knee": (0.5, 0),
    "ankle": (3, 0.3),
    "elbow": (1, 0),
    "wrist": (1, 0),
}
# The farthest that an ankle's target may be from the hip, as a fraction of the leg's length. Near full
# length, a small change of distance makes the knee snap.
_STRAIGHTEST = 0.99


def follow_the_map(
    robot: Robot, build: Build, recording: Skeleton, by_shape: Roles, table: Table
) -> tuple[Build, Roles] | None:
    """Apply the user's joint map to a two-legged robot.

    Returns:
        The robot's build without the head and arms that the map omits, and the recording's roles according to
        the map. None if the map cannot be expressed in humanoid roles.
    """
    mapped: Roles = {}
    for theirs, ours in table.content.items():
        body = robot.scene.model.body(robot.body_names[robot.index(ours, "The map")]).id
        role = build.roles.get(body)
        if role is None or role in mapped:
            return None
        mapped[role] = index_of(theirs, recording.names, "The map", recording.where)
    roles = by_shape | mapped
    legs = {role for leg in LEGS for role in leg} & set(build.places)
    if not (legs <= set(mapped) and set(LIMBS) <= set(roles)):
        return None
    if not all(recording.distance(roles[a], roles[b]) for limb in LEGS + ARMS for a, b in pairwise(limb)):
        return None
    left_out = {"head"} - set(mapped) | {role for arm in ARMS if arm[0] not in mapped for role in arm}
    places = {role: place for role, place in build.places.items() if role not in left_out}
    return build._replace(places=places), with_trunk(recording, roles) | mapped


def biped_aims(
    robot: Robot,
    build: Build,
    recording: Skeleton,
    roles: Roles,
    scale: float,
    axes: np.ndarray,
    seconds: float,
) -> dict[str, Aim]:
    """Return the aims of a two-legged robot by role, with the pelvis first.

    Args:
        robot: The robot.
        build: The robot's body parts.
        recording: The recorded motion.
        roles: The recording's joint for each role.
        scale: Metres per unit of the recording.
        axes: A 3 x 3 matrix whose columns are forward, up and right in the recording's axes.
        seconds: The time between the recording's frames.
    """
    standing = robot.scene.posed(robot.scene.stance)
    places = build.places
    to_scene = axes @ TO_Y_UP
    positions = recording.positions @ to_scene
    bearings = find_bearings(recording, roles, axes[:, 1], seconds)
    turns = {role: to_scene.T @ bearing @ TO_Y_UP for role, bearing in bearings.items()}

    def aim(role: str, point: np.ndarray, path: np.ndarray, start: str | None = None) -> Aim:
        body = places[role].body
        position_weight, turn_weight = _WEIGHTS[role.split()[-1]]
        # A wrist takes the forearm's orientation, because none is estimated for the wrist itself.
        turn = turns.get(role) if "wrist" not in role else turns[role.replace("wrist", "elbow")]
        assert turn is not None
        turned = Rotation.from_matrix(turn @ standing.xmat[body].reshape(3, 3)).as_quat(scalar_first=True)
        origin = (places[start].body, in_own_axes(standing, *places[start])) if start else None
        own_point = in_own_axes(standing, body, point)
        return Aim(body, own_point, path, turned, position_weight, turn_weight * build.leg_length, origin)

    def bone(start: str, end: str) -> np.ndarray:
        """Return vectors with the length of the robot's bone and the direction of the recording's."""
        length = np.linalg.norm(places[end].point - places[start].point)
        return length * unit(positions[:, roles[end]] - positions[:, roles[start]])

    # A skeleton's root joint may be anywhere in the pelvis, so position the body by the midpoint of the hips.
    between_hips = np.mean([places[hip].point for hip, _, _ in LEGS], 0)
    path = scale * positions[:, [roles[hip] for hip, _, _ in LEGS]].mean(1)
    aims = {"pelvis": aim("pelvis", between_hips, path)}
    for role in "chest", "head":
        if role in places and role in turns:
            aims[role] = aim(role, places[role].point, path)
    for hip, knee, ankle in LEGS:
        at_the_hip = path + turns["pelvis"] @ (places[hip].point - between_hips)
        reach = (positions[:, roles[ankle]] - positions[:, roles[hip]]) / leg_length(recording, roles)
        reach *= build.leg_length * np.minimum(_STRAIGHTEST / rotations.length(reach), 1)
        aims[ankle] = aim(ankle, places[ankle].point, at_the_hip + reach)
        # An ankle at floor height means that the leg ends in a point, with no foot to orient.
        if places[ankle].point[2] == robot.scene.floor_height:
            aims[ankle] = aims[ankle]._replace(turn_weight=0)
        if knee in places:
            aims[knee] = aim(knee, places[knee].point, at_the_hip + bone(hip, knee))
    # Aim each arm joint relative to the one before it, so that an arm which cannot reach does not pull the
    # trunk along.
    for start, end in (pair for arm in ARMS for pair in pairwise(arm)):
        if end in places:
            aims[end] = aim(end, places[end].point, bone(start, end), start)
    return aims


def aims_from_goals(robot: Robot, skeleton: Skeleton, goals: dict[int, Goal]) -> dict[str, Aim]:
    """Convert goals for the robot's Y-up `skeleton`, whose root is at the origin, to aims by body name."""
    scene = robot.scene
    at_rest = scene.posed(scene.model.qpos0)
    aims = {}
    for joint, goal in goals.items():
        body = scene.model.body(skeleton.names[joint]).id
        point = in_own_axes(at_rest, body, at_rest.xpos[scene.root] + skeleton.rest[joint] @ TO_Y_UP)
        turned = Rotation.from_matrix(TO_Y_UP.T @ goal.turns @ TO_Y_UP @ at_rest.xmat[body].reshape(3, 3))
        quaternions = turned.as_quat(scalar_first=True)
        path = goal.positions @ TO_Y_UP
        aims[skeleton.names[joint]] = Aim(
            body, point, path, quaternions, goal.position_weight, goal.turn_weight
        )
    return aims


def resampled(aim: Aim, frames: np.ndarray) -> Aim:
    """Return the aim interpolated at `frames`, which may be fractional frame numbers."""
    whole = np.arange(len(aim.positions))
    positions = np.column_stack([np.interp(frames, whole, axis) for axis in aim.positions.T])
    turns = Slerp(whole, Rotation.from_quat(aim.quaternions, scalar_first=True))(frames)
    return aim._replace(positions=positions, quaternions=turns.as_quat(scalar_first=True))


def turn_rates(aim: Aim) -> np.ndarray:
    """Return the angle in radians by which the aim's orientation changes from each frame's predecessor."""
    return np.append(0, rotations.angle_between(aim.quaternions[:-1], aim.quaternions[1:]))
