"""Identifies a humanoid's joints from its shape. Names are unreliable: "Shoulder" can be the collarbone."""

from itertools import combinations, permutations
from typing import NamedTuple

import numpy as np

from ppg_mpi.motion import rotations
from ppg_mpi.motion.retargeting.skeleton import Skeleton, unit

# Maps a body part's name (its role) to a joint's index: "pelvis", "chest", those in LIMBS, and optionally
# "head".
Roles = dict[str, int]
SIDES = ("right", "left")
LEGS = [(f"{side} hip", f"{side} knee", f"{side} ankle") for side in SIDES]
ARMS = [(f"{side} shoulder", f"{side} elbow", f"{side} wrist") for side in SIDES]
LIMBS = [role for limb in LEGS + ARMS for role in limb]

# A typical limb's upper bone, gap to the opposite limb, and foot or hand, as fractions of its two long bones'
# length. The gap is a logarithm, because its relative error is what matters.
_USUAL_LEG = np.array([0.5, np.log(0.22), 0.25])
_USUAL_ARM = np.array([0.53, np.log(0.68), 0.25])
_USUAL_STD = np.array([0.06, 0.35, 0.2])
# Two branches of a skeleton are rejected as a pair of limbs if their squared z-scores against a typical
# limb's proportions sum to more than this.
_ODDEST = 60


class _Pair(NamedTuple):
    oddness: float
    # The joint indices of both limbs: hip, knee and ankle, or shoulder, elbow and wrist.
    limbs: list[list[int]]


def find_roles(skeleton: Skeleton, right_at_rest: np.ndarray | None) -> Roles | None:
    """Return the joint for each role, or None if the skeleton is not recognised as a humanoid.

    Args:
        skeleton: The skeleton to analyse.
        right_at_rest: The direction to the right in the rest pose. It is used only if the knees and feet do
            not show which side is which.
    """
    pairs = _mirrored_branches(skeleton)
    if len(pairs) < 2:
        return None
    legs, arms = min(
        (
            (_limbs(skeleton, lower, _USUAL_LEG), _limbs(skeleton, upper, _USUAL_ARM))
            for lower, upper in permutations(pairs[:2])
        ),
        key=lambda both: both[0].oddness + both[1].oddness,
    )
    if max(legs.oddness, arms.oddness) > _ODDEST:
        return None
    hips, shoulders = ([limb[0] for limb in reversed(pair.limbs)] for pair in (legs, arms))
    across = unit(skeleton.between(*hips))
    first_is_right = _bend_about(skeleton, legs.limbs, across)
    if abs(first_is_right) < 0.05:
        if right_at_rest is None:
            return None
        first_is_right = (skeleton.rest[hips[1]] - skeleton.rest[hips[0]]) @ right_at_rest
    if first_is_right < 0:
        legs.limbs.reverse()
    if first_is_right * rotations.dot(across, skeleton.between(*shoulders)).mean() < 0:
        arms.limbs.reverse()
    joints = [joint for limb in legs.limbs + arms.limbs for joint in limb]
    return with_trunk(skeleton, dict(zip(LIMBS, joints, strict=True)))


def with_trunk(skeleton: Skeleton, limbs: Roles) -> Roles:
    """Return the roles in `limbs` together with the pelvis, the chest and, if there is one, the head."""
    pelvis, chest = (skeleton.common_ancestor(limbs[one[0]], limbs[other[0]]) for one, other in (LEGS, ARMS))
    to_limbs = {joint for role in LIMBS for joint in skeleton.lineage(limbs[role])}
    roles = {"pelvis": pelvis, "chest": chest}
    if necks := [child for child in skeleton.children(chest) if child not in to_limbs]:
        # The head is the neck's last joint before the chain forks into eyes, a jaw or hair. Nodes without a
        # name, such as a BVH file's end sites, are not joints.
        for joint in skeleton.chains[max(necks, key=skeleton.reach)]:
            if skeleton.names[joint]:
                roles["head"] = joint
            if len(skeleton.children(joint)) > 1:
                break
    return roles | limbs


def _mirrored_branches(skeleton: Skeleton) -> list[tuple[int, int]]:
    """Return pairs of sibling joints whose chains have similar lengths, with the longest pair first."""
    joints = range(len(skeleton.parents))
    reach = [skeleton.reach(joint) for joint in joints]

    def is_limb(start: int) -> bool:
        """Return whether a limb starts here. A spine can be as long as a leg, but it forks into long arms."""
        chain = skeleton.chains[start]
        twigs = [joint for joint in joints if skeleton.parents[joint] in chain and joint not in chain]
        long_bones = (skeleton.bones[chain[1:]] > 0.1 * reach[start]).sum()
        return long_bones >= 2 and all(reach[twig] < 0.5 * reach[start] for twig in twigs)

    limbs = sorted(filter(is_limb, joints), key=lambda joint: -reach[joint])
    siblings = [
        (one, other)
        for one, other in combinations(limbs, 2)
        if skeleton.parents[one] == skeleton.parents[other] and reach[other] > 0.8 * reach[one]
    ]
    pairs: list[tuple[int, int]] = []
    for pair in sorted(siblings, key=lambda pair: reach[pair[0]] / reach[pair[1]]):
        # Put each branch only in the pair whose lengths match best, so that a tail is not paired with a leg.
        if not any(set(pair) & set(taken) for taken in pairs):
            pairs.append(pair)
    return sorted(pairs, key=lambda pair: -reach[pair[0]])


def _limbs(skeleton: Skeleton, starts: tuple[int, int], usual: np.ndarray) -> _Pair:
    """Choose the three joints of each branch whose proportions are closest to `usual`.

    This skips collarbones, hip bones, twist joints, fingers and toes.
    """
    skeleton = skeleton.during(slice(None, None, 1 + len(skeleton.positions) // 50))
    chains = [_places(skeleton, start) for start in starts]
    along, mirrored = (np.array([skeleton.bones[skeleton.lineage(j)].sum() for j in one]) for one in chains)

    def oddness(places: tuple[int, int, int]) -> float:
        first, second, third = places
        chain = chains[0]
        upper = along[second] - along[first]
        lower = along[third] - along[second]
        gap = skeleton.distance(chain[first], chains[1][first])
        shares = np.array([upper, gap, along[-1] - along[third]]) / (upper + lower)
        shares[1] = np.log(shares[1] + 1e-9)
        # Penalise a candidate thigh, shin or arm bone that is made of several segments and does not stay
        # straight.
        spans = sum(
            rotations.length(skeleton.between(chain[a], chain[b])) for a, b in (places[:2], places[1:])
        )
        kink = 1 - np.mean(spans) / (upper + lower)
        lopsided = np.ptp(along[list(places)] - mirrored[list(places)]) / (upper + lower)
        faults = [*(shares - usual) / _USUAL_STD, kink / 0.005, lopsided / 0.025]
        # Add a penalty for each joint that the candidate limb skips between its three main joints.
        return np.square(faults).sum() + 3 * (third - first - 2)

    choices = combinations(range(min(map(len, chains))), 3)
    least, places = min(((oddness(one), one) for one in choices), default=(np.inf, ()))
    return _Pair(least, [[chain[place] for place in places] for chain in chains])


def _places(skeleton: Skeleton, start: int) -> list[int]:
    """Return a chain's first joints. Of joints that coincide, keep the last one, or the one that forks."""
    chain: list[int] = []
    for joint in skeleton.chains[start]:
        if not chain or skeleton.bones[joint] > 1e-3 * skeleton.reach(start):
            chain.append(joint)
        elif len(skeleton.children(chain[-1])) == 1 and skeleton.names[joint]:
            chain[-1] = joint
    return chain[:12]


def _bend_about(skeleton: Skeleton, legs: list[list[int]], across: np.ndarray) -> float:
    """Return a positive number if `across` points right, given that knees bend back and feet point ahead."""
    bend = 0.0
    for hip, knee, ankle in legs:
        toe = skeleton.chains[ankle][-1]
        thigh, shin, foot = (
            unit(skeleton.between(*bone)) for bone in ((hip, knee), (knee, ankle), (ankle, toe))
        )
        bend += rotations.dot(np.cross(shin, thigh) + np.cross(shin, foot), across).mean()
    return bend
