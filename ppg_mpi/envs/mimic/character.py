"""A character and its PD gains, and how its poses and velocities are laid out."""

import math
from dataclasses import dataclass

import numpy as np

from ppg_mpi.envs.mimic import rotations
from ppg_mpi.envs.mimic.files import Table, index_of
from ppg_mpi.envs.mimic.options import POLICY_HZ
from ppg_mpi.errors import InputError

MOST_JOINTS = 256
# By kind of joint: its numbers in a pose, and in a velocity. "none" is the free root.
SIZES = {"none": (7, 6), "spherical": (4, 3), "revolute": (1, 1), "fixed": (0, 0)}
# DeepMimic's keys: those that a misspelled key could be meant as, then the rest.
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
class Body:
    shape: str
    mass: float
    center: np.ndarray  # in its joint's frame
    rotation: np.ndarray
    half_sides: np.ndarray  # of a box; for the rest, only Y is used: half the straight length
    radius: float
    group: int  # 0 collides with nothing
    falls: bool  # whether its touching the ground ends an episode, by default


@dataclass(frozen=True)
class Joint:
    name: str
    kind: str
    parent: int
    offset: np.ndarray  # in the parent's frame
    rotation: np.ndarray
    limits: tuple[float, float] | None  # of a revolute joint
    torque_limit: float
    is_end_effector: bool
    weight: float
    body: Body


class Character:
    """A pose is the root's position, then each joint's quaternion or angle, in the order of the file.

    A velocity is the root's linear and angular one in world axes, then each joint's in its own.
    """

    def __init__(self, table: Table) -> None:
        self.where = table.where
        table = table.with_keys(["Skeleton", "BodyDefs"], ["DrawShapeDefs"])
        joints, bodies = (
            table.table("Skeleton").with_keys(["Joints"]).tables("Joints"),
            table.tables("BodyDefs"),
        )
        if len(joints) != len(bodies) or not 2 <= len(joints) <= MOST_JOINTS:
            raise InputError(
                f"{table.where} has {len(joints)} joints and {len(bodies)} bodies. "
                f"Give it 2 to {MOST_JOINTS} joints, with one body each."
            )
        self.joints = [_joint(index, *pair) for index, pair in enumerate(zip(joints, bodies, strict=True))]
        self.names = [joint.name for joint in self.joints]
        kinds = np.array([joint.kind for joint in self.joints])
        sizes = np.array([SIZES[kind] for kind in kinds])
        self.pose_size, self.velocity_size = sizes.sum(0).tolist()
        ends = sizes.cumsum(0)
        # The joints that turn freely, the root first, and those that turn about their Z axis.
        self.balls = np.flatnonzero((kinds == "none") | (kinds == "spherical"))
        self.hinges = np.flatnonzero(kinds == "revolute")
        # Where their numbers are in a pose,
        self.quaternions = ends[self.balls, :1] + np.arange(-4, 0)
        self.angles = ends[self.hinges, 0] - 1
        # and in a velocity.
        self.spins = ends[self.balls, 1:] + np.arange(-3, 0)
        self.rates = ends[self.hinges, 1] - 1
        self.owners = np.repeat(np.arange(len(kinds)), sizes[:, 1])  # the joint of each entry of a velocity
        if self.velocity_size == 6 or not any(joint.weight for joint in self.joints):
            raise InputError(f"{table.where} needs a joint that can move, and a DiffWeight above 0.")

    def index(self, joint: int | str, setting: str) -> int:
        """Of a joint that is given by its name or its ID."""
        if type(joint) is int and 0 <= joint < len(self.names):
            return joint
        return index_of(str(joint), self.names, setting, self.where)

    def moved(self, pose: np.ndarray, change: np.ndarray) -> np.ndarray:
        """Poses after one second at the velocities `change`."""
        result = np.empty_like(pose)
        result[:, :3] = pose[:, :3] + change[:, :3]
        result[:, self.angles] = pose[:, self.angles] + change[:, self.rates]
        start, turn = pose[:, self.quaternions], rotations.from_vector(change[:, self.spins])
        # The root turns about the world's axes, so its factors are in the other order.
        start[:, 0], turn[:, 0] = turn[:, 0], pose[:, 3:7]
        result[:, self.quaternions] = rotations.product(start, turn)
        return result

    def change(self, start: np.ndarray, end: np.ndarray) -> np.ndarray:
        """The smallest `change` with which `moved` leads from some poses to others."""
        result = np.empty((len(start), self.velocity_size))
        result[:, :3] = end[:, :3] - start[:, :3]
        result[:, self.rates] = end[:, self.angles] - start[:, self.angles]
        back, onward = rotations.inverse(start[:, self.quaternions]), end[:, self.quaternions]
        back[:, 0], onward[:, 0] = end[:, 3:7], back[:, 0].copy()
        result[:, self.spins] = rotations.to_vector(rotations.product(back, onward))
        return result


def read_gains(controller: Table, character: Character) -> np.ndarray:
    """Kp and Kd of each joint."""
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
    _require_supported(controller, "QueryRate", POLICY_HZ)
    return np.array([[entry.number(key, 0, at_least=0) for key in ("Kp", "Kd")] for entry in entries])


def _joint(index: int, table: Table, body: Table) -> Joint:
    table, body = table.with_keys(*_JOINT_KEYS), body.with_keys(*_BODY_KEYS)
    _require_id(table, index)
    _require_id(body, index)
    parent, (offset, rotation) = table.number("Parent"), _attachment(table)
    if parent not in (range(index) if index else [-1]):
        raise InputError(f"{table.where}: Parent must be an earlier joint's ID, or -1 for the first joint.")
    if not index and (rotation != rotations.IDENTITY).any():
        raise InputError(f"{table.where}: the root cannot have an AttachTheta. Turn the motion instead.")
    low, high = table.number("LimLow0", 1), table.number("LimHigh0", 0)
    return Joint(
        name=str(table.get("Name", f"joint{index}")),
        kind=table.word("Type", ("spherical", "revolute", "fixed") if index else ("none",)),
        parent=int(parent),
        offset=offset if index else np.zeros(3),
        rotation=rotation,
        limits=(low, high) if low <= high else None,
        torque_limit=table.number("TorqueLim", math.inf, at_least=0),
        is_end_effector=bool(table.number("IsEndEffector", 0)),
        weight=table.number("DiffWeight", 1, at_least=0),
        body=_body(body),
    )


def _body(table: Table) -> Body:
    shape = table.word("Shape", ("sphere", "capsule", "cylinder", "box"))
    width, height, depth = table.number("Param0", at_least=1e-6), 0.0, 0.0
    if shape != "sphere":
        height = table.number("Param1", at_least=0 if shape == "capsule" else 1e-6)
    if shape == "box":
        depth = table.number("Param2", at_least=1e-6)
    return Body(
        shape if height else "sphere",
        table.number("Mass", at_least=1e-6),
        *_attachment(table),
        half_sides=np.array([width * (shape == "box"), height, depth]) / 2,
        radius=0 if shape == "box" else width / 2,
        group=int(table.number("ColGroup", 1)),
        falls=bool(table.number("EnableFallContact", 0)),
    )


def _attachment(table: Table) -> tuple[np.ndarray, np.ndarray]:
    return (
        np.array([table.number(f"Attach{axis}", 0) for axis in "XYZ"]),
        rotations.from_euler(*(table.number(f"AttachTheta{axis}", 0) for axis in "XYZ")),
    )


def _require_supported(table: Table, key: str, value: float) -> None:
    if table.check_keys and table.number(key, value) != value:
        raise InputError(f"{table.where}: only a {key} of {value} is supported. Set it to that.")


def _require_id(table: Table, index: int) -> None:
    if table.number("ID", index) != index:
        raise InputError(f"{table.where}: ID must be {index}, its place in the list. Put the list in order.")
