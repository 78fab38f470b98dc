"""Which part of a two-legged robot is which, from its joints' axes and places. Z is up, and Y to its left."""

from typing import Any, NamedTuple

import numpy as np

from ppg_mpi.errors import InputError
from ppg_mpi.motion.retargeting.skeleton import unit
from ppg_mpi.motion.scene import Scene

_ALONG = 0.7  # the cosine above which a hinge's axis counts as lying along a direction
_SHORTEST_ARM = 0.25  # as a share of a leg's length


class Place(NamedTuple):
    """A point that moves with a body."""

    body: int
    point: np.ndarray  # in the world, while the robot stands


class Build(NamedTuple):
    """It has a pelvis, hips and ankles. The other roles of anatomy.py are there if the robot has them."""

    places: dict[str, Place]  # by role
    roles: dict[int, str]  # by body. All the bodies of a hip's hinges have its role, for instance.
    leg_length: float
    knee_ranges: dict[int, np.ndarray]  # by joint: the part of its range in which it bends as a person's does


def find_build(scene: Scene) -> Build | None:
    """None unless it stands on two legs."""
    data = scene.posed(scene.stance)
    feet = sorted(scene.feet(scene.stance), key=lambda foot: data.xpos[foot, 1])
    if len(feet) != 2:
        return None
    along, across, _ = data.xpos[feet[1]] - data.xpos[feet[0]]
    if abs(along) > 2 * across:
        raise InputError(
            f"In {scene.where} one foot is ahead of the other, and not beside it. Turn the robot's root body "
            "so that it faces along X."
        )
    pelvis = scene.common_ancestor(*feet)
    places = {"pelvis": Place(pelvis, data.xpos[pelvis])}
    roles = {pelvis: "pelvis"}
    lengths = []
    knee_ranges = {}
    for side, foot in zip(("right", "left"), feet, strict=True):
        chain = scene.leg(foot, feet)
        if not (leg := _leg(scene, data, chain)):
            return None
        lengths.append(np.linalg.norm(np.diff([place.point for place in leg.values()], axis=0), axis=1).sum())
        if "knee" in leg:
            knee = scene.joints_of([leg["knee"].body])[-1]
            if (limits := _forward_bends(scene, data, knee, leg)) is None:
                del leg["knee"]
            else:
                knee_ranges[knee] = limits
        _add_limb(places, roles, side, leg, chain)
    leg_length = float(np.mean(lengths))

    in_legs = {scene.leg(foot, feet)[0] for foot in feet}
    others = [body for body in scene.bodies if not in_legs & set(scene.lineage(body))]
    chains = _arm_chains(scene, data, others, leg_length)
    arms = [_arm(scene, data, chain) for chain in chains]
    chest = scene.root
    if chains and all(arms):
        chest = scene.model.body_parentid[chains[0][0]]
        for side, arm, chain in zip(("right", "left"), arms, chains, strict=True):
            _add_limb(places, roles, side, arm, chain)
        others = [body for body in others if not {chain[0] for chain in chains} & set(scene.lineage(body))]
        # The neck is whatever else moves above the chest.
        necks = [one for one in others if chest in scene.lineage(one)[:-1] and scene.joints_of([one])]
        if necks := [one for one in necks if data.xipos[one, 2] > data.xpos[chains[0][0], 2]]:
            head = max(necks, key=lambda body: len(scene.lineage(body)))
            places["head"] = Place(head, data.xpos[head])
            roles[head] = "head"
    else:
        chest = max(others, key=lambda body: scene.model.body_mass[body])
    chest = int(scene.model.body_weldid[chest])
    places["chest"] = Place(chest, data.xpos[chest])
    roles.setdefault(chest, "chest")
    return Build(places, roles, leg_length, knee_ranges)


def _add_limb(
    places: dict[str, Place], roles: dict[int, str], side: str, limb: dict[str, Place], chain: list[int]
) -> None:
    places.update({f"{side} {part}": place for part, place in limb.items()})
    top, *lower = limb
    part = top
    for body in chain:
        if part == "elbow":
            part = "wrist"
        elif lower and body == limb[lower[0]].body:
            part = lower.pop(0)
        roles[body] = f"{side} {part}"


def _leg(scene: Scene, data: Any, chain: list[int]) -> dict[str, Place]:
    """The hip, the knee and the ankle are hinges that swing the leg forward."""
    bodies = scene.model.jnt_bodyid
    pitching = [joint for joint in scene.joints_of(chain) if abs(data.xaxis[joint, 1]) > _ALONG]
    if not pitching:
        return {}
    sole = data.xipos[chain[-1]].copy()
    sole[2] = scene.floor_height
    hip = data.xanchor[pitching[0]].copy()
    height = hip[2] - scene.floor_height
    is_ankle = data.xanchor[pitching[-1], 2] - scene.floor_height < 0.25 * height
    ankle = data.xanchor[pitching.pop()] if is_ankle and len(pitching) > 1 else sole
    # A hip's first hinge may be well inside the line along which the leg hangs.
    hip[1] = data.xanchor[pitching[-1], 1]
    leg = {"hip": Place(bodies[pitching[0]], hip)}
    # With more bends than a person's, as in a bird's leg, no joint goes where a knee does.
    if len(pitching) == 2:
        leg["knee"] = Place(bodies[pitching[1]], data.xanchor[pitching[1]])
    return leg | {"ankle": Place(chain[-1], ankle)}


def _forward_bends(scene: Scene, data: Any, knee: int, leg: dict[str, Place]) -> np.ndarray | None:
    """The knee's range without the angles past straight. None if it mostly bends the other way."""
    model = scene.model
    thigh, shin = np.diff([place.point for place in leg.values()], axis=0)
    bend = np.arctan2(np.cross(thigh, shin)[1], thigh[::2] @ shin[::2])
    sign = np.sign(data.xaxis[knee, 1])
    straight = data.qpos[model.jnt_qposadr[knee]] - sign * bend
    limits = model.jnt_range[knee] if model.jnt_limited[knee] else straight + np.array([-np.pi, np.pi])
    bends = sign * (limits - straight)
    if bends.sum() < -1e-6:
        return None
    return straight + sign * np.maximum(bends, 0)


def _arm_chains(scene: Scene, data: Any, bodies: list[int], leg_length: float) -> list[list[int]]:
    """On the right and on the left, the way to the body with the most joints above it."""
    middle = data.xpos[scene.root, 1]
    tips = []
    for side in -1, 1:
        aside = [body for body in bodies if side * (data.xipos[body, 1] - middle) > 0.1 * leg_length]
        if not aside:
            return []
        tips.append(max(aside, key=lambda body: len(scene.joints_of(scene.lineage(body)))))
    trunk = scene.lineage(scene.common_ancestor(*tips))
    chains = [scene.lineage(tip)[len(trunk) :] for tip in tips]
    for chain in chains:
        if not scene.joints_of(chain):
            return []
        path = np.vstack([data.xpos[chain], 2 * data.xipos[chain[-1]] - data.xpos[chain[-1]]])
        if np.linalg.norm(np.diff(path, axis=0), axis=1).sum() < _SHORTEST_ARM * leg_length:
            return []
    return chains


def _arm(scene: Scene, data: Any, chain: list[int]) -> dict[str, Place]:
    """The elbow is the hinge that bends the arm nearest to its middle. The forearm points at its own mass.

    An arm without an elbow is one bone, which ends at `elbow`.
    """
    bodies = scene.model.jnt_bodyid
    joints = scene.joints_of(chain)

    def far_end(joint: int) -> np.ndarray:
        return 2 * data.subtree_com[bodies[joint]] - data.xanchor[joint]

    def evenness(joint: int) -> float:
        upper = data.xanchor[joint] - data.xanchor[joints[0]]
        lower = far_end(joint) - data.xanchor[joint]
        twists = abs(unit(lower) @ data.xaxis[joint]) > _ALONG
        lengths = np.linalg.norm([upper, lower], axis=1)
        return 0 if twists or lengths[0] < 0.5 * lengths[1] else lengths.min()

    elbow = max(joints, key=evenness)
    if not evenness(elbow):
        shoulder = joints[:2][-1]
        body = bodies[shoulder]
        return {"shoulder": Place(body, data.xanchor[shoulder]), "elbow": Place(body, far_end(shoulder))}
    shoulder = joints[: joints.index(elbow)][:2][-1]
    return {
        "shoulder": Place(bodies[shoulder], data.xanchor[shoulder]),
        "elbow": Place(bodies[elbow], data.xanchor[elbow]),
        "wrist": Place(bodies[elbow], far_end(elbow)),
    }
