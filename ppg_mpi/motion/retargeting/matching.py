"""Decides which joint of a recording each joint of a character follows."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ppg_mpi.envs.mimic.files import Table, index_of
from ppg_mpi.errors import InputError
from ppg_mpi.motion.retargeting.anatomy import ARMS, LEGS, LIMBS, Roles, find_roles, with_trunk
from ppg_mpi.motion.retargeting.bearings import standing_direction
from ppg_mpi.motion.retargeting.skeleton import AXES, Skeleton


class Match(NamedTuple):
    """The correspondence between a character's joints and a recording's."""

    # Maps each matched joint of the character, parents first, to the recording's joint that it follows.
    sources: dict[int, int]
    # The character's joint for each body part, such as "left knee". Empty unless both skeletons are
    # humanoids.
    ours: Roles
    theirs: Roles  # The recording's joint for each body part. Empty unless both skeletons are humanoids.


def match(recording: Skeleton, character: Skeleton, table: Table | None, right: np.ndarray | None) -> Match:
    """Match the joints by shape if both skeletons are humanoids and the user gave no map.

    Otherwise use the map `table`, in which joints that have the same name in both skeletons need no entry.
    `right` is the direction to the right in the recording's rest pose, if it is known.
    """
    ours = find_roles(character, AXES["z"]) or {}
    theirs = find_roles(recording, right) or {}
    if ours and ((up := standing_direction(character, ours)) is None or up @ AXES["y"] < 0.7):
        # A character that does not stand upright is treated as four-legged, and not matched as a humanoid.
        ours = {}
    if ours and theirs and not table:
        # Go through the body parts in reverse, so that a joint that is both pelvis and chest follows the
        # recording's pelvis.
        sources = {joint: theirs[role] for role, joint in reversed(ours.items()) if role in theirs}
        return Match(dict(sorted(sources.items())), ours, theirs)

    sources = _by_name(recording, character, table)
    if 0 not in sources:
        names = list(filter(None, recording.names))
        unclear = recording if ours else character
        cause = f"The shape of {unclear.where} does not show two arms and legs, and which way they face"
        raise InputError(
            f"{'The map has no joint that moves the root' if table else cause}. Give --map a JSON file such "
            f'as {{"{names[0]}": "{character.names[0]}", ...}}. The recording has {", ".join(names)}. '
            f"The character has {', '.join(filter(None, character.names))}."
        )
    theirs |= {role: sources[joint] for role, joint in ours.items() if joint in sources}
    if not ours or not set(LIMBS) <= set(theirs):
        return Match(sources, {}, {})
    for start, end in (bone for limb in LEGS + ARMS for bone in pairwise(limb)):
        if not recording.distance(theirs[start], theirs[end]):
            raise InputError(f"{recording.where} has the {start} and the {end} in one place. Correct --map.")
    return Match(sources, ours, with_trunk(recording, theirs))


def _by_name(recording: Skeleton, character: Skeleton, table: Table | None) -> dict[int, int]:
    mapped: dict[int, str] = {}
    for theirs, ours in table.content.items() if table else ():
        joint = index_of(ours, character.names, "The map", character.where)
        if mapped.setdefault(joint, theirs) != theirs:
            raise InputError(
                f"The map gives {ours} both {mapped[joint]} and {theirs}. Keep one in the --map file, since "
                "a joint can follow only one of the recording's."
            )
    equal = {joint: name for joint, name in enumerate(character.names) if name and name in recording.names}
    return {
        joint: index_of(name, recording.names, "The map", recording.where)
        for joint, name in sorted((equal | mapped).items())
    }
