"""Identifies a two-legged robot's body parts from its joints' axes and positions. Z is up and Y is left."""

from typing import Any, NamedTuple

import numpy as np

from ppg_mpi.errors import InputError
from ppg_mpi.motion.retargeting.skeleton import unit
from ppg_mpi.motion.scene import Scene

# A hinge's axis counts as parallel to a direction if the cosine of the angle between them is above this.
_ALONG = 0.7
_SHORTEST_ARM = 0.25  # The shortest chain of bodies that counts as an arm, as a fraction of the leg's length.


class Place(NamedTuple):
    """A point that moves with a body."""

    body: int
    point: np.ndarray  # The body part's world position while the robot stands.


class Build(NamedTuple):
    """A robot's body parts. It has a pelvis, hips and ankles, and may have the other roles of anatomy.py."""

    # The MuJoCo body and the standing position of each body part, by names such as "left knee".
    places: dict[str, Place]
    # The body part's name for each MuJoCo body. Several bodies can share one, as the links of a hip do.
    roles: dict[int, str]
    leg_length: float
    # For each knee joint, the part of its range in which it bends the way a human knee does.
    knee_ranges: dict[int, np.ndarray]


def find_build(scene: Scene) -> Build | None:
    """Identify the robot's body parts. Return None unless the robot stands on two legs."""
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
        # The head is the jointed body above the shoulders, outside the arms, that is deepest in the kinematic
        # tree.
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
    """Find a leg's hip, knee and ankle among the hinges that swing the leg forward."""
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
    # Move the hip's position sideways onto the line of the leg, since the first hip hinge may be much nearer
    # the midline.
    hip[1] = data.xanchor[pitching[-1], 1]
    leg = {"hip": Place(bodies[pitching[0]], hip)}
    # A leg with more bends than a human's, such as a bird's, has no joint that matches the knee.
    if len(pitching) == 2:
        leg["knee"] = Place(bodies[pitching[1]], data.xanchor[pitching[1]])
    return leg | {"ankle": Place(chain[-1], ankle)}


def _forward_bends(scene: Scene, data: Any, knee: int, leg: dict[str, Place]) -> np.ndarray | None:
    """Return the knee's range without hyperextension, or None if the knee mostly bends backwards."""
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
    """Return each arm's chain of bodies, right first. It ends at the body with most joints above it."""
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
    """Find an arm's shoulder, elbow and wrist.

    The elbow is the bending hinge that is closest to the arm's middle. The forearm points from the elbow
    through its own centre of mass. An arm without an elbow is a single bone, whose end is returned as
    "elbow".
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
