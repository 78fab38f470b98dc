"""Reads DeepMimic's character and controller files."""

import math
from dataclasses import dataclass
from typing import Any

import mujoco
import numpy as np

from ppg_mpi.envs.mimic.files import Table
from ppg_mpi.envs.mimic.options import DEEPMIMIC_HZ, Options
from ppg_mpi.errors import InputError
from ppg_mpi.motion import rotations
from ppg_mpi.motion.character import MOST_JOINTS, Character, Joint

_JOINT_TYPES = {
    "none": mujoco.mjtJoint.mjJNT_FREE,
    "spherical": mujoco.mjtJoint.mjJNT_BALL,
    "revolute": mujoco.mjtJoint.mjJNT_HINGE,
}
# Each `*_KEYS` constant describes one kind of JSON object in DeepMimic's files: the keys that we read, then
# the format's other keys. `Table.with_keys` uses both to detect misspellings.
_ATTACHMENT = [f"Attach{kind}{axis}" for kind in ("", "Theta") for axis in "XYZ"]
_JOINT_KEYS = (
    [
        "Name",
        "Type",
        "Parent",
        *_ATTACHMENT,
        "LimLow0",
        "LimHigh0",
        "TorqueLim",
        "IsEndEffector",
        "DiffWeight",
    ],
    ["ID", "LimLow1", "LimHigh1", "LimLow2", "LimHigh2", "ForceLim", "Offset"],
)
_BODY_KEYS = (
    ["Shape", "Mass", *_ATTACHMENT, "Param0", "Param1", "Param2", "ColGroup", "EnableFallContact"],
    ["ID", "Name", "ColorR", "ColorG", "ColorB", "ColorA"],
)
_CONTROLLER_KEYS = (
    ["PDControllers"],
    ["QueryRate", "UpdateRate", "EnablePhaseInput", "RecordWorldRootPos", "RecordWorldRootRot"],
)
_GAIN_KEYS = (["Kp", "Kd"], ["ID", "Name", "UseWorldCoord", *(f"TargetTheta{index}" for index in range(7))])


@dataclass(frozen=True)
class Link:
    """Where a joint is, and the shape of its body."""

    parent: int
    offset: np.ndarray  # The position of the link's joint in its parent's coordinate frame.
    rotation: np.ndarray
    shape: str
    center: np.ndarray  # The centre of the link's collision shape, in its joint's coordinate frame.
    shape_rotation: np.ndarray
    # A box's half sizes along X, Y and Z. Other shapes use only Y, as half the length of their straight part.
    half_sides: np.ndarray
    radius: float
    group: int  # The link's collision group. Group 0 collides with nothing.


class DeepMimicCharacter(Character):
    """A character that is read from the JSON table of a DeepMimic character file."""

    def __init__(self, table: Table) -> None:
        table = table.with_keys(["Skeleton", "BodyDefs"], ["DrawShapeDefs"])
        joints = table.table("Skeleton").with_keys(["Joints"]).tables("Joints")
        bodies = table.tables("BodyDefs")
        if len(joints) != len(bodies) or not 2 <= len(joints) <= MOST_JOINTS:
            raise InputError(
                f"{table.where} has {len(joints)} joints and {len(bodies)} bodies. "
                f"Give it 2 to {MOST_JOINTS} joints, with one body each."
            )
        read = [_joint(index, *pair) for index, pair in enumerate(zip(joints, bodies, strict=True))]
        super().__init__(table.where, [joint for joint, _ in read])
        if not any(joint.weight for joint in self.joints):
            raise InputError(
                f"{table.where} needs a DiffWeight above 0 on at least one joint. That is the joint's weight "
                "in the imitation reward."
            )
        links = self.links = [link for _, link in read]
        self._half_sides = np.array([link.half_sides for link in links])
        self._radii = np.array([link.radius for link in links])
        self._is_cylinder = np.array([link.shape == "cylinder" for link in links])
        self._is_solid = np.array([link.group != 0 for link in links])

    def add_to(self, spec: Any, prefix: str = "", physics: Options | None = None) -> None:
        bodies: list[Any] = []
        groups = sorted({link.group for link in self.links})
        # Scale the joints' armature (rotor inertia) down for a character under 30 kg, which a human's value
        # would stiffen.
        armature = 0.1 * min(sum(joint.mass for joint in self.joints) / 30, 1)
        for index, (joint, link) in enumerate(zip(self.joints, self.links, strict=True)):
            name = f"{prefix}{index}"
            parent = bodies[link.parent] if index else spec.worldbody
            bodies.append(parent.add_body(name=name, pos=link.offset, quat=link.rotation))
            if joint.kind != "fixed":
                bodies[-1].add_joint(name=name, type=_JOINT_TYPES[joint.kind], axis=[0, 0, 1])
            if joint.kind == "revolute" and joint.limits:
                spec.joint(name).range = [joint.limits[0], max(joint.limits[1], joint.limits[0] + 1e-6)]
            is_box = link.shape == "box"
            shape = bodies[-1].add_geom(
                type=getattr(mujoco.mjtGeom, f"mjGEOM_{link.shape.upper()}"),
                size=link.half_sides if is_box else [link.radius, link.half_sides[1], 0],
                pos=link.center,
                # Rotate capsules and cylinders, because MuJoCo's point along Z and DeepMimic's along Y.
                quat=link.shape_rotation
                if is_box
                else rotations.product(link.shape_rotation, rotations.Z_TO_Y),
                mass=joint.mass,
                contype=0,
                conaffinity=0,
            )
            bodies[-1].add_site(name=name, pos=link.center, quat=link.shape_rotation, rgba=[0, 0, 0, 0])
            if physics and link.group:
                shape.contype = 2 << groups.index(link.group) % 30 if physics.self_collision else 0
                shape.conaffinity = shape.contype | 1
                shape.friction[0] = physics.friction
            if physics and joint.kind in ("spherical", "revolute"):
                spec.joint(name).armature = armature if physics.armature is None else physics.armature

    def clearance(self, heights: np.ndarray, upward: np.ndarray) -> np.ndarray:
        rim = np.where(self._is_cylinder, np.hypot(upward[..., 0], upward[..., 2]), 1)
        lowest = heights - rotations.dot(np.abs(upward), self._half_sides) - rim * self._radii
        return np.where(self._is_solid, lowest, np.inf)


def read_gains(controller: Table, character: Character) -> np.ndarray:
    """Return each joint's Kp and Kd, (J, 2), from a DeepMimic controller file."""
    controller = controller.with_keys(*_CONTROLLER_KEYS)
    entries = [entry.with_keys(*_GAIN_KEYS) for entry in controller.tables("PDControllers")]
    if len(entries) != len(character.joints):
        raise InputError(
            f"{controller.where} has {len(entries)} PD controllers, but {character.where} has "
            f"{len(character.joints)} joints. Give the controller file of that character."
        )
    for index, entry in enumerate(entries):
        _require_id(entry, index)
        _require_supported(entry, "UseWorldCoord", 0)
    _require_supported(controller, "QueryRate", DEEPMIMIC_HZ)
    return np.array([[entry.number(key, 0, at_least=0) for key in ("Kp", "Kd")] for entry in entries])


def _joint(index: int, table: Table, body: Table) -> tuple[Joint, Link]:
    table = table.with_keys(*_JOINT_KEYS)
    body = body.with_keys(*_BODY_KEYS)
    _require_id(table, index)
    _require_id(body, index)
    parent = table.number("Parent")
    offset, rotation = _attachment(table)
    if parent not in (range(index) if index else [-1]):
        raise InputError(
            f"{table.where}: Parent must be an earlier joint's ID, or -1 for the first joint. Correct the "
            "character file."
        )
    if not index and (rotation != rotations.IDENTITY).any():
        raise InputError(
            f"{table.where}: the root cannot have an AttachTheta. Remove that rotation, and rotate the "
            "motion instead."
        )
    low = table.number("LimLow0", 1)
    high = table.number("LimHigh0", 0)
    joint = Joint(
        name=str(table.get("Name", f"joint{index}")),
        name_in_model=str(index),
        kind=table.word("Type", ("spherical", "revolute", "fixed") if index else ("none",)),
        limits=(low, high) if low <= high else None,
        torque_limit=table.number("TorqueLim", math.inf, at_least=0),
        is_end_effector=bool(table.number("IsEndEffector", 0)),
        weight=table.number("DiffWeight", 1, at_least=0),
        mass=body.number("Mass", at_least=1e-6),
        falls=bool(body.number("EnableFallContact", 0)),
    )
    return joint, _link(int(parent), offset if index else np.zeros(3), rotation, body)


def _link(parent: int, offset: np.ndarray, rotation: np.ndarray, table: Table) -> Link:
    shape = table.word("Shape", ("sphere", "capsule", "cylinder", "box"))
    width = table.number("Param0", at_least=1e-6)
    height = 0.0
    depth = 0.0
    if shape != "sphere":
        height = table.number("Param1", at_least=0 if shape == "capsule" else 1e-6)
    if shape == "box":
        depth = table.number("Param2", at_least=1e-6)
    return Link(
        parent,
        offset,
        rotation,
        shape if height else "sphere",
        *_attachment(table),
        half_sides=np.array([width if shape == "box" else 0.0, height, depth]) / 2,
        radius=0 if shape == "box" else width / 2,
        group=int(table.number("ColGroup", 1)),
    )


def _attachment(table: Table) -> tuple[np.ndarray, np.ndarray]:
    return (
        np.array([table.number(f"Attach{axis}", 0) for axis in "XYZ"]),
        rotations.from_euler(*(table.number(f"AttachTheta{axis}", 0) for axis in "XYZ")),
    )


def _require_supported(table: Table, key: str, value: float) -> None:
    if table.check_keys and table.number(key, value) != value:
        raise InputError(f"{table.where}: only a {key} of {value} is supported. Set {key} to {value}.")


def _require_id(table: Table, index: int) -> None:
    if table.number("ID", index) != index:
        raise InputError(
            f"{table.where}: ID must be {index}, the entry's place in its list. Put the list in order."
        )
