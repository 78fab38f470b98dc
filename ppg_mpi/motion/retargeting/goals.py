"""Computes targets for a character's joints, so that it moves like a recording with other bone lengths."""

import numpy as np
from scipy.spatial.transform import Rotation

from ppg_mpi.errors import InputError
from ppg_mpi.motion.retargeting.anatomy import ARMS, LEGS
from ppg_mpi.motion.retargeting.bearings import find_bearings, leg_length
from ppg_mpi.motion.retargeting.fitting import Goal
from ppg_mpi.motion.retargeting.matching import Match
from ppg_mpi.motion.retargeting.skeleton import AXES, Skeleton, unit

# In inverse kinematics, one radian of orientation error costs as much as a position error of this fraction of
# the character's size. Limbs weigh less, since joint positions mostly fix their orientation.
_TURN_WEIGHT = 0.25
_LIMB_TURN_WEIGHT = 0.05
# Ankle positions weigh more in inverse kinematics, since a sliding foot is worse than a misplaced hand.
_ANKLE_WEIGHT = 3


def size_ratio(recording: Skeleton, character: Skeleton, match: Match) -> float:
    """Return metres per unit of the recording: from the legs of humanoids, or else from all mapped bones."""
    if match.ours:
        return leg_length(character, match.ours) / leg_length(recording, match.theirs)
    sources = match.sources
    bones = [(character.parents[joint], joint) for joint in sources if character.parents[joint] in sources]
    theirs = sum(recording.distance(sources[start], sources[end]) for start, end in bones)
    if not theirs:
        raise InputError(
            "The map has no joint together with its parent, so no bone gives the scale from the recording to "
            "the character. Give --scale."
        )
    return sum(character.distance(*bone) for bone in bones) / theirs


def find_goals(
    recording: Skeleton, character: Skeleton, match: Match, scale: float, axes: np.ndarray, seconds: float
) -> dict[int, Goal]:
    """Return the target of each mapped joint of the character.

    Args:
        recording: The recorded motion.
        character: The character's skeleton at rest.
        match: Which recorded joint each of the character's joints follows.
        scale: Metres per unit of the recording.
        axes: A 3 x 3 matrix whose columns are forward, up and right in the recording's axes.
        seconds: The time between the recording's frames.
    """
    sources, ours, theirs = match
    above = {
        joint: next((one for one in reversed(character.lineage(joint)[:-1]) if one in sources), None)
        for joint in sources
    }
    below = {joint: [one for one in sources if above[one] == joint] for joint in sources}
    turns = _humanoid_turns(recording, character, match, axes[:, 1], seconds) if ours else {}
    positions = {}
    for joint, source in sources.items():
        parent = above[joint]
        if joint not in turns:
            # For a joint with no known orientation, assume its parent's rest orientation, rotated just enough
            # to align the character's bones with the recording's.
            guess = axes if parent is None else recording.turns[0, sources[parent]].T @ turns[parent][0]
            bones = [recording.between(source, sources[child]) for child in below[joint]]
            turns[joint] = recording.turns[:, source] @ _lining_up(
                [character.rest[child] - character.rest[joint] for child in below[joint]],
                [recording.seen_from(source, bone).mean(0) for bone in bones],
                guess,
            )
        if parent is None:
            positions[joint] = scale * recording.positions[:, source]
        else:
            positions[joint] = positions[parent] + turns[parent] @ character.between(parent, joint)[0]

    position_weights = dict.fromkeys(sources, 1)
    size = np.ptp(character.rest, axis=0).max() or 1
    if ours:
        # A skeleton's root joint may be anywhere in the pelvis, so position the body by the midpoint of the
        # hips.
        hips, ankles = ([leg[place] for leg in LEGS] for place in (0, 2))
        their_hips = recording.positions[:, [theirs[role] for role in hips]].mean(1)
        top = next(iter(sources)) if ours["pelvis"] not in sources else ours["pelvis"]
        to_hips = character.rest[[ours[role] for role in hips]].mean(0) - character.rest[top]
        shift = scale * their_hips - positions[top] - turns[top] @ to_hips
        positions = {joint: path + shift for joint, path in positions.items()}
        for leg, ankle in zip(LEGS, ankles, strict=True):
            if all(ours[role] in sources for role in leg):
                reach = recording.positions[:, theirs[ankle]] - their_hips
                positions[ours[ankle]] = scale * their_hips + size_ratio(recording, character, match) * reach
                position_weights[ours[ankle]] = _ANKLE_WEIGHT
    limbs = {ours.get(role) for limb in LEGS + ARMS for role in limb[:2]}
    return {
        joint: Goal(
            positions[joint] @ axes,
            axes.T @ turns[joint],
            position_weights[joint],
            size * (_LIMB_TURN_WEIGHT if joint in limbs else _TURN_WEIGHT),
        )
        for joint in sources
    }


def _humanoid_turns(
    recording: Skeleton, character: Skeleton, match: Match, up: np.ndarray, seconds: float
) -> dict[int, np.ndarray]:
    """Return, by joint, the rotations from the character's rest pose to the recording's orientations."""
    ours = find_bearings(character, match.ours, AXES["y"], seconds)
    theirs = find_bearings(recording, match.theirs, up, seconds)
    return {match.ours[role]: theirs[role] @ ours[role][0].T for role in reversed(ours) if role in theirs}


def _lining_up(ours: list[np.ndarray], theirs: list[np.ndarray], guess: np.ndarray) -> np.ndarray:
    """Return the rotation that best aligns the bones `ours` with `theirs`. `guess` resolves any ambiguity."""
    starts = unit(np.array([*ours, *np.eye(3)]))
    ends = unit(np.array([*theirs, *guess.T]))
    return Rotation.align_vectors(ends, starts, [1] * len(ours) + [1e-3] * 3)[0].as_matrix()
