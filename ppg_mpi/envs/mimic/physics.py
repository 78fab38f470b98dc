"""Many copies of a character in MuJoCo, seen in the order and the axes of the character's file."""

import math
from typing import Any, NamedTuple

import mujoco
import numpy as np
from mujoco.batch import Batch

from ppg_mpi.envs.mimic import rotations
from ppg_mpi.envs.mimic.character import SIZES, Character, Joint
from ppg_mpi.envs.mimic.options import POLICY_HZ, Options
from ppg_mpi.errors import InputError

GRAVITY = 9.8
TOP_SPEED = 100.0  # In m/s or rad/s. A faster body means that the simulation has blown up.
# MuJoCo's planes, capsules and cylinders point along Z, and DeepMimic's along Y.
Z_TO_Y = rotations.from_euler(-math.pi / 2, 0, 0)
_JOINT_TYPES = {
    "none": mujoco.mjtJoint.mjJNT_FREE,
    "spherical": mujoco.mjtJoint.mjJNT_BALL,
    "revolute": mujoco.mjtJoint.mjJNT_HINGE,
}
_UP_TO_VELOCITIES = mujoco.mjtStage.mjSTAGE_VEL


class Bodies(NamedTuple):
    """The state of N characters with J bodies each, in world axes."""

    pose: np.ndarray
    velocity: np.ndarray
    joints: np.ndarray  # (N, J, 3)
    centers: np.ndarray  # (N, J, 3)
    axes: np.ndarray  # (N, J, 3, 3): each shape's X, Y and Z axis are the columns
    linear: np.ndarray  # (N, J, 3): the centres' velocities
    angular: np.ndarray  # (N, J, 3)


def add_character(spec: Any, character: Character, prefix: str = "") -> list[Any]:
    """Give the spec bodies, sites and joints, named by the prefix and the joint's ID. Returns the shapes."""
    bodies: list[Any] = []
    shapes = []
    for index, joint in enumerate(character.joints):
        name, body = f"{prefix}{index}", joint.body
        parent = bodies[joint.parent] if index else spec.worldbody
        bodies.append(parent.add_body(name=name, pos=joint.offset, quat=joint.rotation))
        if joint.kind != "fixed":
            bodies[-1].add_joint(name=name, type=_JOINT_TYPES[joint.kind], axis=[0, 0, 1])
        if joint.kind == "revolute" and joint.limits:
            spec.joint(name).range = [joint.limits[0], max(joint.limits[1], joint.limits[0] + 1e-6)]
        is_box = body.shape == "box"
        shape = bodies[-1].add_geom(
            type=getattr(mujoco.mjtGeom, f"mjGEOM_{body.shape.upper()}"),
            size=body.half_sides if is_box else [body.radius, body.half_sides[1], 0],
            pos=body.center,
            quat=body.rotation if is_box else rotations.product(body.rotation, Z_TO_Y),
            mass=body.mass,
            contype=0,
            conaffinity=0,
        )
        shapes.append(shape)
        bodies[-1].add_site(name=name, pos=body.center, quat=body.rotation, rgba=[0, 0, 0, 0])
    return shapes


def places(model: Any, character: Character, prefix: str = "") -> tuple[np.ndarray, np.ndarray]:
    """Where each number of a pose is in qpos, and of a velocity in qvel. MuJoCo orders joints depth first."""
    in_qpos: list[int] = []
    in_qvel: list[int] = []
    for index, joint in enumerate(character.joints):
        if joint.kind != "fixed":
            found, (pose_size, velocity_size) = model.joint(f"{prefix}{index}"), SIZES[joint.kind]
            in_qpos += range(found.qposadr[0], found.qposadr[0] + pose_size)
            in_qvel += range(found.dofadr[0], found.dofadr[0] + velocity_size)
    return np.array(in_qpos), np.array(in_qvel)


def kinematic_model(character: Character) -> Any:
    spec = mujoco.MjSpec()
    spec.compiler.degree = False
    add_character(spec, character)
    spec.option.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_CONSTRAINT)
    return _compiled(spec, character)


def dynamic_model(character: Character, gains: np.ndarray, options: Options) -> Any:
    """Its controls are a pose without the root: the PD targets."""
    spec = mujoco.MjSpec()
    spec.compiler.degree = False
    spec.option.timestep, spec.option.gravity = 1 / options.physics_hz, [0, -GRAVITY, 0]
    # Like DeepMimic's stable PD, this integrator takes the springs and dampers at the end of the step.
    spec.option.integrator = mujoco.mjtIntegrator.mjINT_DISCRETE
    ground = spec.worldbody.add_geom(
        type=mujoco.mjtGeom.mjGEOM_PLANE, size=[0, 0, 1], quat=Z_TO_Y, conaffinity=0
    )
    ground.friction[0] = options.friction
    # Inertia that steadies a person's joints would stiffen a light character's.
    mass = sum(joint.body.mass for joint in character.joints)
    armature = 0.1 * min(mass / 30, 1) if options.armature is None else options.armature
    groups = sorted({joint.body.group for joint in character.joints})
    for index, (joint, shape) in enumerate(
        zip(character.joints, add_character(spec, character), strict=True)
    ):
        if joint.body.group:
            shape.contype = 2 << groups.index(joint.body.group) % 30 if options.self_collision else 0
            shape.conaffinity, shape.friction[0] = shape.contype | ground.contype, options.friction
        if joint.kind in ("spherical", "revolute"):
            spec.joint(str(index)).armature = armature
            _drive(spec, str(index), joint, *gains[index], options=options)
    return _compiled(spec, character)


def _drive(spec: Any, name: str, joint: Joint, kp: float, kd: float, *, options: Options) -> None:
    actuator = spec.add_actuator(target=name, trntype=mujoco.mjtTrn.mjTRN_JOINT)
    limit = joint.torque_limit if options.torque_limits else math.inf
    if limit == 0:
        kp = kd = 0
    if joint.kind == "spherical":
        actuator.set_to_orientation(kp, kd, ctrlspec=int(mujoco.mjtCtrlChart.mjCHART_QUAT))
    else:
        actuator.set_to_position(kp, kd)
    if 0 < limit < math.inf:
        actuator.forcerange = [0 if joint.kind == "spherical" else -limit, limit]


def _compiled(spec: Any, character: Character) -> Any:
    try:
        return spec.compile()
    except ValueError as error:
        raise InputError(
            f"MuJoCo cannot build {character.where}: {error}. Correct that joint or body."
        ) from None


class Simulations:
    """Each is computed apart, on the calling thread, so its bits do not depend on the others."""

    def __init__(self, model: Any, character: Character, count: int) -> None:
        batch = self._batch = Batch(model, count, nthread=1)
        self.state: np.ndarray = batch.state  # all that the next step depends on
        self._in_qpos, self._in_qvel = places(model, character)
        names = list(map(str, range(len(character.joints))))
        self._bodies, self._sites = (
            np.array([find(name).id for name in names]) for find in (model.body, model.site)
        )
        self._qpos, self._qvel, self._time, self._ctrl = map(batch.bind, ("qpos", "qvel", "time", "ctrl"))
        self._derived = list(map(batch.bind, ("xpos", "site_xpos", "site_xmat", "cvel", "subtree_com")))
        shapes = [joint.body for joint in character.joints]
        self._half_sides = np.array([shape.half_sides for shape in shapes])
        self._radii = np.array([shape.radius for shape in shapes])
        self._is_cylinder = np.array([shape.shape == "cylinder" for shape in shapes])
        self._is_solid = np.array([shape.group != 0 for shape in shapes])

    def place(self, pose: np.ndarray, velocity: np.ndarray, rows: np.ndarray | None = None) -> None:
        """Put all the characters, or those in `rows`, in this state."""
        chosen = np.arange(len(pose)) if rows is None else rows
        velocity = velocity.copy()
        velocity[:, 3:6] = rotations.rotate(rotations.inverse(pose[:, 3:7]), velocity[:, 3:6])
        self.state[chosen] = 0
        self._qpos[chosen[:, None], self._in_qpos] = pose
        self._qvel[chosen[:, None], self._in_qvel] = velocity
        self._batch.forward(rows, _UP_TO_VELOCITIES)

    def step(self, targets: np.ndarray) -> np.ndarray:
        """One step of the policy, towards these poses. Says which simulations blew up."""
        self._ctrl[:] = targets[:, 7:]
        self._time[:] = 1  # MuJoCo answers a blow-up by resetting everything, which the clock then shows.
        self._batch.step(None, round(1 / POLICY_HZ / self._batch.model.opt.timestep), _UP_TO_VELOCITIES)
        return (self._time < 1) | ~(np.abs(self._qvel).max(1) <= TOP_SPEED)

    def bodies(self) -> Bodies:
        joints, centers, axes, twists, centers_of_mass = self._derived
        centers, twists = centers[:, self._sites], twists[:, self._bodies]
        # MuJoCo gives each body's velocity at the whole character's centre of mass.
        angular, arm = twists[..., :3], centers - centers_of_mass[:, self._bodies[:1]]
        velocity = self._qvel[:, self._in_qvel]
        velocity[:, 3:6] = angular[:, 0]
        return Bodies(
            self._qpos[:, self._in_qpos],
            velocity,
            joints[:, self._bodies],
            centers,
            axes[:, self._sites].reshape(*centers.shape, 3),
            twists[..., 3:] + np.cross(angular, arm),
            angular,
        )

    def clearance(self) -> np.ndarray:
        """(N, J): the height of each body's lowest point; infinite for one that collides with nothing."""
        _, centers, axes, _, _ = self._derived
        upward = axes[:, self._sites, 3:6]  # how far each of the shape's axes points up
        rim = np.where(self._is_cylinder, np.hypot(upward[..., 0], upward[..., 2]), 1)
        lowest = (
            centers[:, self._sites, 1] - rotations.dot(np.abs(upward), self._half_sides) - rim * self._radii
        )
        return np.where(self._is_solid, lowest, np.inf)


def survey(character: Character, poses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each body's clearance and centre, in each of any number of poses."""
    copies, clearances, centers = Simulations(kinematic_model(character), character, 64), [], []
    for start in range(0, len(poses), 64):
        some = poses[start : start + 64]
        copies.place(some, np.zeros((len(some), character.velocity_size)), np.arange(len(some)))
        clearances.append(copies.clearance()[: len(some)])
        centers.append(copies.bodies().centers[: len(some)])
    return np.concatenate(clearances), np.concatenate(centers)
