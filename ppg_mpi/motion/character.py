"""What the task knows of any character, and how its poses and velocities are laid out."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppg_mpi.envs.mimic.files import index_of
from ppg_mpi.envs.mimic.options import Options
from ppg_mpi.errors import InputError
from ppg_mpi.motion import rotations

MOST_JOINTS = 256
# By kind of joint: its numbers in a pose, and in a velocity. "none" is the free root.
SIZES = {"none": (7, 6), "spherical": (4, 3), "revolute": (1, 1), "fixed": (0, 0)}


@dataclass(frozen=True)
class Joint:
    """A joint and the body that it moves."""

    name: str
    name_in_model: str  # in the MuJoCo model that `Character.add_to` builds
    kind: str
    limits: tuple[float, float] | None  # of a revolute joint
    torque_limit: float
    is_end_effector: bool
    weight: float  # in the reward
    mass: float
    falls: bool  # whether its touching the ground ends an episode, by default


class Character(ABC):
    """A pose is the root's position, then each joint's quaternion or angle, in the order of the file.

    A velocity is the root's linear and angular one in world axes, then each joint's in its own.
    """

    root_axes = rotations.IDENTITY  # those that its file gives the root, while the pose's root is unturned

    def __init__(self, where: str, joints: list[Joint]) -> None:
        self.where = where
        self.joints = joints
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
        self.masses = np.array([joint.mass for joint in joints])
        self.end_effectors = np.flatnonzero([joint.is_end_effector for joint in joints])
        if self.velocity_size == 6:
            raise InputError(f"{where} needs a joint that can move.")

    @abstractmethod
    def add_to(self, spec: Any, prefix: str = "", physics: Options | None = None) -> None:
        """Give a MuJoCo spec the bodies. Each gets a site at its centre, named by the prefix and its index.

        With `physics` its shapes collide with a ground whose contype is 1, and its joints get their armature.
        """

    @abstractmethod
    def clearance(self, heights: np.ndarray, upward: np.ndarray) -> np.ndarray:
        """(N, J): the height of each body's lowest point; infinite for one that collides with nothing.

        `heights` are those of the sites, and `upward` (N, J, 3) is how far each of their axes points up.
        """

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
        start = pose[:, self.quaternions]
        turn = rotations.from_vector(change[:, self.spins])
        # The root turns about the world's axes, so its factors are in the other order.
        start[:, 0] = turn[:, 0]
        turn[:, 0] = pose[:, 3:7]
        result[:, self.quaternions] = rotations.product(start, turn)
        return result

    def change(self, start: np.ndarray, end: np.ndarray) -> np.ndarray:
        """The smallest `change` with which `moved` leads from some poses to others."""
        result = np.empty((len(start), self.velocity_size))
        result[:, :3] = end[:, :3] - start[:, :3]
        result[:, self.rates] = end[:, self.angles] - start[:, self.angles]
        back = rotations.inverse(start[:, self.quaternions])
        onward = end[:, self.quaternions]
        back[:, 0], onward[:, 0] = end[:, 3:7], back[:, 0].copy()
        result[:, self.spins] = rotations.to_vector(rotations.product(back, onward))
        return result
