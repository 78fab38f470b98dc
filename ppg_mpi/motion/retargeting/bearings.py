"""Finds a recording's up axis, and the orientation ("bearing") of each body part of a humanoid.

A joint's rotation alone does not give the orientation, because the rest pose may be a T-pose, an A-pose, or
have every bone along one axis.
"""

import numpy as np

from ppg_mpi.errors import InputError
from ppg_mpi.motion import rotations
from ppg_mpi.motion.retargeting.anatomy import ARMS, LEGS, SIDES, Roles
from ppg_mpi.motion.retargeting.skeleton import AXES, Skeleton, facing, nearest_axis, unit


def find_up(recording: Skeleton, roles: Roles | None) -> str:
    """Return the name of the recording's up axis, such as "y".

    This is the axis along which both the rest pose and the motion stand. If they disagree, it is the axis
    along which the body's lowest point behaves most like a floor.
    """
    choices = ["y", "z"]
    if roles:
        height = _span(recording.positions, roles, "ankle", "shoulder")
        at_rest = standing_direction(recording, roles)
        choices = ["y" if at_rest is None else nearest_axis(at_rest), nearest_axis(unit(height).mean(0))]
        if choices[0] == choices[1]:
            return choices[0]
    # Judge the up axis by the body's joints alone, because a prop or an extra root can stay at zero height
    # throughout.
    body = recording.positions[:, list(roles.values()) if roles else slice(None)]
    lowest = np.array([(body @ AXES[axis]).min(1) for axis in choices]) / recording.size
    unevenness = np.ptp(np.percentile(lowest, [10, 60], 1), 0)
    distance_from_zero = abs(np.median(lowest, 1))
    for fault, noticeable in (unevenness, 0.05), (distance_from_zero, 0.15):
        if fault.max() > max(noticeable, 3 * fault.min()):
            return choices[fault.argmin()]
    raise InputError(
        f"In {recording.where}, either {choices[0]} or {choices[1]} could be up. "
        f"Give --up={choices[0]} or --up={choices[1]}."
    )


def standing_direction(skeleton: Skeleton, roles: Roles) -> np.ndarray | None:
    """Return the rest pose's up direction, or None unless its legs are in line with its trunk."""
    legs, trunk = (
        unit(_span(skeleton.rest, roles, *ends)) for ends in (("ankle", "hip"), ("hip", "shoulder"))
    )
    return trunk if legs @ trunk > 0.8 else None


def leg_length(skeleton: Skeleton, roles: Roles) -> float:
    """Return the length of thigh plus shin, averaged over both legs, in the skeleton's units."""
    return sum(skeleton.distance(roles[leg[i]], roles[leg[i + 1]]) for leg in LEGS for i in (0, 1)) / 2


def find_bearings(
    skeleton: Skeleton, roles: Roles, up: np.ndarray, frame_seconds: float
) -> dict[str, np.ndarray]:
    """Return each body part's orientation by role, as matrices of shape (frames, 3, 3).

    The columns are the part's forward, up and right axes. They match the whole body's axes when it stands
    with its arms down.
    """
    pelvis = roles["pelvis"]
    chest = roles["chest"]
    hips = skeleton.between(roles["left hip"], roles["right hip"])
    fork = skeleton.common_ancestor(pelvis, chest)
    spine = [joint for joint in skeleton.lineage(chest) if joint > fork] or [chest]
    # A character has few joints in its back, so its chest takes the mean direction of the recording's whole
    # spine.
    lengths = [*skeleton.bones[spine[1:]], skeleton.distance(chest, roles["right shoulder"])]
    slope = np.einsum("j,jfi->fi", lengths, [_trunk_part(skeleton, roles, joint)[..., 1] for joint in spine])
    bearings = {
        "pelvis": facing(_trunk_part(skeleton, roles, pelvis)[..., 1], hips),
        "chest": facing(slope, _trunk_part(skeleton, roles, chest)[..., 2]),
    }
    if "head" in roles:
        bearings["head"] = _trunk_part(skeleton, roles, roles["head"])
    for limbs, forward, bends in (LEGS, bearings["pelvis"][..., 0], -1), (ARMS, bearings["chest"][..., 0], 1):
        for limb in limbs:
            top, middle, end = (roles[role] for role in limb)
            upper = unit(skeleton.between(top, middle))
            lower = unit(skeleton.between(middle, end))
            # Estimate the knee's or elbow's axis mostly from deep bends, because slight ones can go the wrong
            # way. A limb that never bends is assumed to face forward.
            sines = bends * np.cross(upper, lower)
            hinges = sines * rotations.length(sines) ** 3 + 1e-4 * np.cross(upper, forward)
            bearings[limb[0]] = facing(
                -upper, skeleton.turns[:, top] @ skeleton.seen_from(top, hinges).sum(0)
            )
            bearings[limb[1]] = facing(-lower, bearings[limb[0]][..., 2])
    for _, knee, ankle in LEGS:
        bearings[ankle] = _foot(skeleton, roles, roles[ankle], bearings[knee], up, frame_seconds)
    return bearings


def _trunk_part(skeleton: Skeleton, roles: Roles, joint: int) -> np.ndarray:
    left = roles["left shoulder"]
    right = roles["right shoulder"]
    up = standing_direction(skeleton, roles)
    across = skeleton.rest[right] - skeleton.rest[left]
    if up is None:
        up, across = (
            unit(skeleton.seen_from(joint, vectors).mean(0))
            for vectors in (
                _span(skeleton.positions, roles, "hip", "shoulder"),
                skeleton.between(left, right),
            )
        )
    # Snap the rest pose's up direction to a nearby coordinate axis: a rig usually stands exactly along one,
    # which the line from hips to shoulders only approximates.
    axis = AXES[nearest_axis(up)]
    return skeleton.turns[:, joint] @ facing(axis if axis @ up > 0.85 else up, across)


def _foot(
    skeleton: Skeleton, roles: Roles, ankle: int, shin: np.ndarray, up: np.ndarray, frame_seconds: float
) -> np.ndarray:
    """Return a foot's orientation, (frames, 3, 3).

    The sole is assumed to be level while the foot is low, still and under the knee. If that never happens,
    the sole is assumed to be perpendicular to the shin.
    """
    floor = np.percentile(skeleton.positions[:, [roles[leg[2]] for leg in LEGS]] @ up, 2)
    height = (skeleton.positions[:, ankle] @ up - floor) / leg_length(skeleton, roles)
    ups = skeleton.seen_from(ankle, np.broadcast_to(up, shin.shape[:2]))
    # How fast the foot tilts in each frame, in rad/s.
    tilting = rotations.length(np.diff(ups, axis=0, append=ups[-2:][:1]))[:, 0] / frame_seconds
    planted = np.exp(-((height / 0.04) ** 2)) / (1 + (tilting / 0.3) ** 2) * (shin[..., 1] @ up > 0.75)
    own_up = unit(planted @ ups + 1e-4 * skeleton.seen_from(ankle, shin[..., 1]).sum(0))
    toe = unit(skeleton.seen_from(ankle, skeleton.between(ankle, skeleton.chains[ankle][-1])).mean(0))
    right = np.cross(toe, own_up)
    # If the foot has no toe, or its tip is straight below the ankle, take its sideways axis from the shin.
    if np.linalg.norm(right) < 0.3:
        right = skeleton.seen_from(ankle, shin[..., 2]).mean(0)
    return skeleton.turns[:, ankle] @ facing(own_up, right)


def _span(positions: np.ndarray, roles: Roles, start: str, end: str) -> np.ndarray:
    """Return the vector from the midpoint of the two `start` joints, such as "hip", to that of the `end`
    joints.
    """
    ends, starts = (positions[..., [roles[f"{side} {part}"] for side in SIDES], :] for part in (end, start))
    return (ends - starts).mean(-2)
