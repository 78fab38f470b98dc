"""A simple reference gait for any legged robot, computed from its geometry.

The policy's actions are offsets from this gait. Each leg swings during the first half of its cycle, and
neighbouring legs are half a cycle apart. So two legs walk, four trot, and six form tripods. Z is up in this
module, as in the robot's scene.

The gait follows a pace, which is a smoothed command. A pace has four entries: the command's three, and how
high the feet lift, from 0 for standing to 1 for stepping.
"""

import math
from fnmatch import fnmatchcase

import numpy as np

from ppg_mpi.envs.mimic.files import in_order_of_detail
from ppg_mpi.errors import InputError, did_you_mean
from ppg_mpi.motion import rotations
from ppg_mpi.motion.posing import Aim, Poser, in_own_axes
from ppg_mpi.motion.robot import Robot

# The gait's frequency in Hz is this factor times sqrt(g / height), so it scales like a pendulum's.
CYCLES_PER_SWING_RATE = 0.52
# A swinging foot's lift in metres is this factor times the square root of the centre of mass's height.
LIFT_PER_ROOT_HEIGHT = 0.09
SLOWEST_COMMAND = 0.05  # Below this commanded speed, in m/s or rad/s, the reference gait stands still.
# The most that each entry of a pace may change in a second. A biped cannot brake much harder than this, and a
# sudden change of stride would throw it off its feet.
PACE_RATES = np.array([1.5, 1.0, 4.0, 4.0])
_CROUCH = 0.04  # A robot that stands with straight legs crouches by this fraction of its height.
_SMALL_COMMAND = 0.2
_STEPS = 50


class Gait:
    """A periodic stepping pattern whose stride grows with the velocity command.

    Args:
        robot: A robot that stands on two or more legs.
        angles: The `stance` option: joint angles in radians, by joint name or pattern.

    Attributes:
        stance: The scene's qpos while the robot stands.
        hz: Gait cycles per second.
        in_legs: Whether each driven joint is part of a leg, (driven joints,).
        phases: Each driven joint's phase offset in cycles, (driven joints,).
        lifts: The change of each joint's angle that lifts the feet, (driven joints,).
        strides: The change of each joint's angle over a stride per unit of command, (driven joints, 3).
    """

    def __init__(self, robot: Robot, angles: dict[str, float]) -> None:
        scene = self._scene = robot.scene
        self.stance = _with_angles(robot, angles)
        self.feet = scene.feet(self.stance)
        self._legs = [scene.leg(foot, self.feet) for foot in self.feet]
        if len(self.feet) < 2 or not all(map(scene.joints_of, self._legs)):
            raise InputError(
                f"goal=velocity needs a robot that stands on two or more legs, and {robot.where} stands on "
                f"{len(self.feet)}. Give it a keyframe named home in which it stands, or the joints' angles "
                "in stance."
            )
        self._poser = Poser(scene, robot.actuators.joints)
        # `in_legs` is (legs, joints): whether each joint of the model belongs to that leg or hangs from it.
        lineages = [scene.lineage(body) for body in scene.model.jnt_bodyid]
        in_legs = np.array([[leg[0] in lineage for lineage in lineages] for leg in self._legs])
        free = self._poser.free_dofs
        self._poser.free_dofs = free[in_legs.any(0)[scene.model.dof_jntid[free]]]
        self._limited_leg_joints = scene.model.jnt_qposadr[in_legs.any(0) & (scene.model.jnt_limited > 0)]
        self._middles = scene.model.jnt_range[in_legs.any(0) & (scene.model.jnt_limited > 0)].mean(1)
        self._stand()
        self._unlock_the_knees()

        self.hz = CYCLES_PER_SWING_RATE * math.sqrt(np.linalg.norm(scene.model.opt.gravity) / self.height)
        self.foot_lift = LIFT_PER_ROOT_HEIGHT * math.sqrt(self.height)
        arms = self._places - self.stance[scene.in_qpos[:3]]
        self.foot_phases = _alternating(arms)
        driven = scene.model.jnt_qposadr[robot.actuators.joints]
        self.angles = self.stance[driven]
        self.in_legs = in_legs[:, robot.actuators.joints].any(0)
        self.phases = self.foot_phases @ in_legs[:, robot.actuators.joints]
        self.lifts = self._with_feet_moved(np.array([0, 0, self.foot_lift]))[driven] - self.angles
        # Find the leg poses for a small forward, sideways and turning command. A planted foot moves back
        # relative to the robot by the commanded velocity times half a gait cycle.
        reach = _SMALL_COMMAND / (4 * self.hz)
        ways = [(np.array([1.0, 0, 0]), 0), (np.array([0, 1.0, 0]), 0), (np.cross([0, 0, 1], arms), 1)]
        ends = [
            [self._with_feet_moved(amount * shift, amount * yaw) for amount in (reach, -reach)]
            for shift, yaw in ways
        ]
        self.strides = np.array([(ahead - behind)[driven] / _SMALL_COMMAND for ahead, behind in ends]).T

    def pose(self, cycles: np.ndarray, paces: np.ndarray) -> np.ndarray:
        """Return the joint angles (N, driven joints) after `cycles` (N,) cycles, at `paces` (N, 4)."""
        phases = (cycles[:, None] + self.phases) % 1
        # A swinging foot starts and ends at the planted foot's velocity, so it does not scuff the ground.
        swing = -0.5 - 2 * phases + 24 * phases**2 - 32 * phases**3
        ahead = np.where(phases < 0.5, swing, 1.5 - 2 * phases)
        lifts = paces[:, 3:] * _lifted(phases) * self.lifts
        return self.angles + lifts + ahead * (paces[:, :3] @ self.strides.T)

    def foot_heights(self, cycles: np.ndarray, paces: np.ndarray) -> np.ndarray:
        """Return how high each foot should be, (N, feet), in metres. The arguments are as for `pose`."""
        return self.foot_lift * paces[:, 3:] * _lifted(cycles[:, None] + self.foot_phases)

    def _stand(self) -> None:
        """Record the soles' positions and the robot's height in `stance`."""
        scene = self._scene
        data = scene.posed(self.stance)
        places = []
        for foot in self.feet:
            parts = [body for body in scene.bodies if foot in scene.lineage(body)]
            points = np.vstack([scene.underside(data, body) for body in parts])
            places.append(points[points[:, 2] < points[:, 2].min() + 0.01].mean(0))
        self._places = np.array(places)
        self._turns = data.xquat[self.feet]
        self.soles = np.array([in_own_axes(data, *pair) for pair in zip(self.feet, places, strict=True)])
        # Measure the root body's height at its centre of mass, because its origin may be anywhere, even on
        # the floor.
        self.root_height = float(data.xipos[scene.root, 2] - scene.floor_height)
        self.height = float(data.subtree_com[scene.root, 2] - scene.floor_height)

    def _unlock_the_knees(self) -> None:
        """Crouch if the legs are straight, since small joint motions barely move a straight leg's foot up."""
        drop = np.array([0, 0, _CROUCH * self.height])
        self._with_feet_moved(-drop)
        if max(self._poser.miss(aim, 0) @ -drop for aim in self._aims(-drop)) > drop @ drop / 2:
            self.stance = self._scene.on_the_floor(self._with_feet_moved(drop))
            self._stand()

    def _aims(self, shifts: np.ndarray, yaw: float = 0.0) -> list[Aim]:
        turns = rotations.product(np.array([math.cos(yaw / 2), 0, 0, math.sin(yaw / 2)]), self._turns)
        aims = []
        for index, place in enumerate(self._places + shifts):
            has_an_ankle = len(self._scene.joints_of(self._legs[index])) > 4
            turn = turns[index : index + 1]
            aims.append(
                Aim(self.feet[index], self.soles[index], place[None], turn, 3, self.height * has_an_ankle)
            )
        return aims

    def _with_feet_moved(self, shifts: np.ndarray, yaw: float = 0.0) -> np.ndarray:
        """Return the qpos with the feet shifted, and with those that have ankles turned left by `yaw`."""
        start = self.stance.copy()
        # Start inverse kinematics with the leg joints nudged towards mid-range, so a straight knee bends the
        # right way.
        start[self._limited_leg_joints] += 0.1 * (self._middles - start[self._limited_leg_joints])
        self._poser.place(start)
        return self._poser.solve(self._aims(shifts, yaw), 0, _STEPS)


def eased(paces: np.ndarray, commands: np.ndarray, seconds: float) -> np.ndarray:
    """Return the paces (N, 4) after they have approached the commands (N, 3) for `seconds`."""
    moves = np.abs(commands).max(1, keepdims=True) >= SLOWEST_COMMAND
    wanted = np.hstack([commands * moves, moves])
    return paces + (wanted - paces).clip(-PACE_RATES * seconds, PACE_RATES * seconds)


def _lifted(phases: np.ndarray) -> np.ndarray:
    """Return a foot's height as a fraction of its lift. The square makes the foot land softly."""
    return np.maximum(np.sin(2 * np.pi * phases), 0) ** 2


def _alternating(arms: np.ndarray) -> np.ndarray:
    """Return each foot's phase, 0 or 0.5. Phases alternate along each side and between the sides."""
    phases = np.zeros(len(arms))
    for is_left in False, True:
        side = np.flatnonzero((arms[:, 1] > 0) == is_left)
        phases[side[np.argsort(-arms[side, 0])]] = (np.arange(len(side)) + is_left) % 2 / 2
    return phases


def _with_angles(robot: Robot, angles: dict[str, float]) -> np.ndarray:
    scene = robot.scene
    qpos = scene.stance.copy()
    joints = {robot.names[index]: robot.joints[index] for index in robot.hinges}
    for pattern in in_order_of_detail(angles, list(joints)):
        found = [name for name in joints if name == pattern or fnmatchcase(name, pattern)]
        if not found:
            hint = did_you_mean(pattern, joints) or f" It has {', '.join(joints)}."
            raise InputError(
                f"The option stance names {pattern!r:.40}, which fits no joint of {robot.where}.{hint}"
            )
        for name in found:
            low, high = joints[name].limits or (-math.inf, math.inf)
            if not low <= angles[pattern] <= high:
                raise InputError(
                    f"The option stance puts {name} at {angles[pattern]:g}, outside that joint's range. Give "
                    f"radians from {low:.3g} to {high:.3g}."
                )
            qpos[scene.model.joint(name).qposadr] = angles[pattern]
    return scene.on_the_floor(qpos)
