"""The interface common to all characters, and the layout of their pose and velocity vectors."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppg_mpi.envs.mimic.files import index_of
from ppg_mpi.envs.mimic.options import Options
from ppg_mpi.errors import InputError
from ppg_mpi.motion import rotations

MOST_JOINTS = 256
# For each joint type, its number of entries in a pose vector and in a velocity vector. The type "none" is the
# free root.
SIZES = {"none": (7, 6), "spherical": (4, 3), "revolute": (1, 1), "fixed": (0, 0)}


@dataclass(frozen=True)
class Joint:
    """A joint and the body that it moves."""

    name: str
    name_in_model: str  # The joint's name in the MuJoCo model that `Character.add_to` builds.
    kind: str
    limits: tuple[float, float] | None  # The range of a revolute joint, or None if it is unlimited.
    torque_limit: float
    is_end_effector: bool
    weight: float  # The joint's weight in the imitation reward.
    mass: float
    falls: bool  # Whether, by default, the episode ends as a fall when this joint's body touches the ground.


class Character(ABC):
    """A tree of joints and bodies: a DeepMimic character or a robot.

    A pose vector holds the root's position, and then each joint's quaternion or angle in the order of the
    file. A velocity vector holds the root's linear and angular velocity in world axes, and then each joint's
    velocity in that joint's own axes.

    Args:
        where: The character's file, as error messages name it.
        joints: The joints, with the root first.
    """

    # The orientation of the character file's root body when a pose's root quaternion is the identity.
    root_axes = rotations.IDENTITY

    def __init__(self, where: str, joints: list[Joint]) -> None:
        self.where = where
        self.joints = joints
        self.names = [joint.name for joint in self.joints]
        kinds = np.array([joint.kind for joint in self.joints])
        sizes = np.array([SIZES[kind] for kind in kinds])
        self.pose_size, self.velocity_size = sizes.sum(0).tolist()
        ends = sizes.cumsum(0)
        # The indices of the ball joints (the root first), and of the hinges.
        self.balls = np.flatnonzero((kinds == "none") | (kinds == "spherical"))
        self.hinges = np.flatnonzero(kinds == "revolute")
        # The indices in a pose vector of the ball joints' quaternions, and of the hinges' angles.
        self.quaternions = ends[self.balls, :1] + np.arange(-4, 0)
        self.angles = ends[self.hinges, 0] - 1
        # The indices in a velocity vector of the ball joints' and the hinges' angular velocities.
        self.spins = ends[self.balls, 1:] + np.arange(-3, 0)
        self.rates = ends[self.hinges, 1] - 1
        # For each entry of a velocity vector, the index of its joint.
        self.owners = np.repeat(np.arange(len(kinds)), sizes[:, 1])
        self.masses = np.array([joint.mass for joint in joints])
        self.end_effectors = np.flatnonzero([joint.is_end_effector for joint in joints])
        if self.velocity_size == 6:
            raise InputError(
                f"{where} needs a joint that can move. Add a hinge or ball joint below its root."
            )

    @abstractmethod
    def add_to(self, spec: Any, prefix: str = "", physics: Options | None = None) -> None:
        """Add the character's bodies to a MuJoCo spec.

        Args:
            spec: The MjSpec to add to.
            prefix: A prefix for names. Each body gets a site at its centre, named by this prefix and the
                body's index.
            physics: If given, the geoms collide with a ground whose contype is 1, and the joints get
                armature.
        """

    @abstractmethod
    def clearance(self, heights: np.ndarray, upward: np.ndarray) -> np.ndarray:
        """Return the height of each body's lowest point, (N, J).

        It is infinite for a body without collisions.

        Args:
            heights: The heights of the bodies' sites, (N, J).
            upward: The upward component of each of a site's three axes, (N, J, 3).
        """

    def index(self, joint: int | str, setting: str) -> int:
        """Return the index of a joint given by name or ID.

        `setting` names the option in the error message.
        """
        if type(joint) is int and 0 <= joint < len(self.names):
            return joint
        return index_of(str(joint), self.names, setting, self.where)

    def moved(self, pose: np.ndarray, change: np.ndarray) -> np.ndarray:
        """Return the poses (N, pose_size) after one second at the velocities `change` (N, velocity_size)."""
        result = np.empty_like(pose)
        result[:, :3] = pose[:, :3] + change[:, :3]
        result[:, self.angles] = pose[:, self.angles] + change[:, self.rates]
        start = pose[:, self.quaternions]
        turn = rotations.from_vector(change[:, self.spins])
        # The root's rotation is about world axes and the other joints' about their own, so swap the order of
        # the root's quaternion product.
        start[:, 0] = turn[:, 0]
        turn[:, 0] = pose[:, 3:7]
        result[:, self.quaternions] = rotations.product(start, turn)
        return result

    def change(self, start: np.ndarray, end: np.ndarray) -> np.ndarray:
        """Return the smallest `change` for which `moved(start, change)` gives the poses `end`."""
        result = np.empty((len(start), self.velocity_size))
        result[:, :3] = end[:, :3] - start[:, :3]
        result[:, self.rates] = end[:, self.angles] - start[:, self.angles]
        back = rotations.inverse(start[:, self.quaternions])
        onward = end[:, self.quaternions]
        back[:, 0], onward[:, 0] = end[:, 3:7], back[:, 0].copy()
        result[:, self.spins] = rotations.to_vector(rotations.product(back, onward))
        return result
