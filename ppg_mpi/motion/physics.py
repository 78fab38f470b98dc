"""Simulates a batch of characters in MuJoCo, with state in the joint order of the character's file."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import mujoco
import numpy as np
from mujoco.batch import Batch

from ppg_mpi.envs.mimic.options import Options
from ppg_mpi.errors import InputError
from ppg_mpi.motion import rotations
from ppg_mpi.motion.character import SIZES, Character, Joint

GRAVITY = 9.8
TOP_SPEED = 100.0  # A simulation with any velocity above this, in m/s or rad/s, counts as diverged.
UP_TO_VELOCITIES = mujoco.mjtStage.mjSTAGE_VEL
Rows = np.ndarray | slice  # An index array or slice that selects some characters of a batch.
ALL = slice(None)


class Bodies(NamedTuple):
    """The state of N characters with J bodies each, in world axes."""

    pose: np.ndarray
    velocity: np.ndarray
    joints: np.ndarray  # (N, J, 3): the position of each body's joint.
    centers: np.ndarray  # (N, J, 3): the position of each body's centre.
    # (N, J, 3, 3): each body's rotation matrix, whose columns are its shape's X, Y and Z axes.
    axes: np.ndarray
    linear: np.ndarray  # (N, J, 3): the linear velocity of each body's centre.
    angular: np.ndarray  # (N, J, 3): each body's angular velocity.


def places(model: Any, character: Character, prefix: str = "") -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of a pose's entries in qpos, and of a velocity's entries in qvel.

    The orders can differ, because MuJoCo sorts joints depth first.
    """
    in_qpos: list[int] = []
    in_qvel: list[int] = []
    for joint in character.joints:
        if joint.kind != "fixed":
            found = model.joint(prefix + joint.name_in_model)
            pose_size, velocity_size = SIZES[joint.kind]
            in_qpos += range(found.qposadr[0], found.qposadr[0] + pose_size)
            in_qvel += range(found.dofadr[0], found.dofadr[0] + velocity_size)
    return np.array(in_qpos), np.array(in_qvel)


def new_spec() -> Any:
    """Return an empty MjSpec whose angles are in radians."""
    spec = mujoco.MjSpec()
    spec.compiler.degree = False
    return spec


@lru_cache(maxsize=2)
def kinematic_model(character: Character) -> Any:
    """Return an MjModel of the character without ground or constraints, for forward kinematics."""
    spec = new_spec()
    character.add_to(spec)
    spec.option.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_CONSTRAINT)
    return _compiled(spec, character)


def dynamic_model(character: Character, gains: np.ndarray, options: Options) -> Any:
    """Return an MjModel of the character on a plane, with PD `gains` of shape (J, 2).

    The model's controls are the PD targets, laid out as a pose without the root.
    """
    spec = new_spec()
    spec.option.timestep = 1 / options.physics_hz
    spec.option.gravity = [0, -GRAVITY, 0]
    # Like DeepMimic's stable PD, MuJoCo's discrete integrator evaluates springs and dampers at the step's
    # end.
    spec.option.integrator = mujoco.mjtIntegrator.mjINT_DISCRETE
    ground = spec.worldbody.add_geom(
        type=mujoco.mjtGeom.mjGEOM_PLANE, size=[0, 0, 1], quat=rotations.Z_TO_Y, conaffinity=0
    )
    ground.friction[0] = options.friction
    character.add_to(spec, physics=options)
    for joint, (kp, kd) in zip(character.joints, gains, strict=True):
        if joint.kind in ("spherical", "revolute"):
            _drive(spec, joint, kp, kd, options)
    return _compiled(spec, character)


def _drive(spec: Any, joint: Joint, kp: float, kd: float, options: Options) -> None:
    actuator = spec.add_actuator(target=joint.name_in_model, trntype=mujoco.mjtTrn.mjTRN_JOINT)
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
    # Drop visual-only geoms, or a robot's meshes would be copied for every batch of simulations.
    spec.compiler.discardvisual = True
    try:
        return spec.compile()
    except ValueError as error:
        raise InputError(
            f"MuJoCo cannot build {character.where}: {error}. Correct that joint or body."
        ) from None


class Simulations:
    """A batch of `count` simulations of one character, stepped on the calling thread.

    Each simulation is computed separately, so its results are bit-identical whatever else is in the batch.
    """

    def __init__(self, model: Any, character: Character, count: int) -> None:
        batch = self._batch = Batch(model, count, nthread=1)
        # MuJoCo's state of each simulation: everything that its next step depends on.
        self.state: np.ndarray = batch.state
        self._character = character
        self._qpos, self._qvel, self._time, self._ctrl = map(batch.bind, ("qpos", "qvel", "time", "ctrl"))
        self._bind(model, character)

    def _bind(self, model: Any, character: Character) -> None:
        """Look up where the character's joints, sites and bodies are in the model's arrays."""
        self._in_qpos, self._in_qvel = places(model, character)
        self._sites = np.array([model.site(str(index)).id for index in range(len(character.joints))])
        self._bodies = model.site_bodyid[self._sites]
        self._derived = list(map(self._batch.bind, ("xpos", "site_xpos", "site_xmat", "cvel", "subtree_com")))

    def place(self, pose: np.ndarray, velocity: np.ndarray, rows: Rows = ALL) -> None:
        """Put all the characters, or those in `rows`, in this state."""
        chosen = np.arange(len(self.state))[rows]
        velocity = velocity.copy()
        velocity[:, 3:6] = rotations.rotate(rotations.inverse(pose[:, 3:7]), velocity[:, 3:6])
        self.state[chosen] = 0
        self._qpos[chosen[:, None], self._in_qpos] = pose
        self._qvel[chosen[:, None], self._in_qvel] = velocity
        self._batch.forward(chosen, UP_TO_VELOCITIES)

    def lift(self, heights: np.ndarray, rows: Rows) -> None:
        """Raise the characters in `rows` by `heights`, in metres."""
        self._qpos[rows, self._in_qpos[1]] += heights
        self._batch.forward(np.arange(len(self.state))[rows], UP_TO_VELOCITIES)

    def step(self, targets: np.ndarray, seconds: float, delays: np.ndarray | None = None) -> np.ndarray:
        """Simulate one control step.

        Args:
            targets: The PD target poses, (N, pose_size).
            seconds: The length of the control step.
            delays: For each simulation, the seconds for which it keeps its previous targets, (N,).

        Returns:
            A boolean array (N,) that is True where the simulation diverged.
        """
        timestep = self._batch.model.opt.timestep
        steps = round(seconds / timestep)
        groups: dict[int, np.ndarray | None] = {0: None}
        if delays is not None:
            late = np.minimum(np.round(delays / timestep), steps - 1)
            groups = {int(count): np.flatnonzero(late == count) for count in np.unique(late)}
        # MuJoCo resets a diverged simulation, including its clock. Set the clock to 1, so that a time below 1
        # after the step reveals a divergence.
        self._time[:] = 1
        for count, rows in groups.items():
            if count:
                self._batch.step(rows, count)
        self._aim(targets)
        for count, rows in groups.items():
            self._batch.step(rows, steps - count, UP_TO_VELOCITIES)
        return (self._time < 1) | ~(np.abs(self._qvel).max(1) <= TOP_SPEED)

    def _aim(self, targets: np.ndarray) -> None:
        self._ctrl[:] = targets[:, 7:]

    def push(self, velocities: np.ndarray) -> None:
        """Add `velocities`, (N, 3) in m/s, to the roots' linear velocities."""
        self._qvel[:, :3] += velocities

    def vary(self, friction: np.ndarray, masses: np.ndarray) -> None:
        """Multiply each simulation's friction, (N,), and its bodies' masses, (N, J), by these factors."""
        batch = self._batch
        model = self._batch.model
        factors = np.ones((len(masses), model.nbody))
        factors[:, self._bodies] = masses
        batch.expand("geom_friction")[..., 0] = np.outer(friction, model.geom_friction[:, 0])
        if model.npair:
            batch.expand("pair_friction")[..., :2] = friction[:, None, None] * model.pair_friction[:, :2]
        batch.expand("body_mass")[:] = factors * model.body_mass
        batch.expand("body_inertia")[:] = factors[..., None] * model.body_inertia
        batch.set_const()

    def bodies(self, rows: Rows = ALL) -> Bodies:
        """Return the current state of the characters in `rows`."""
        joints, centers, axes, twists, centers_of_mass = (array[rows] for array in self._derived)
        centers = centers[:, self._sites]
        twists = twists[:, self._bodies]
        # MuJoCo gives each body's velocity at the whole character's centre of mass, so shift it to the body's
        # own centre.
        angular = twists[..., :3]
        arm = centers - centers_of_mass[:, self._bodies[:1]]
        velocity = self._qvel[rows][:, self._in_qvel]
        velocity[:, 3:6] = angular[:, 0]
        return Bodies(
            self._qpos[rows][:, self._in_qpos],
            velocity,
            joints[:, self._bodies],
            centers,
            axes[:, self._sites].reshape(*centers.shape, 3),
            twists[..., 3:] + rotations.cross(angular, arm),
            angular,
        )

    def clearance(self, rows: Rows = ALL) -> np.ndarray:
        """Return the height of each body's lowest point, (N, J). It is infinite without collisions."""
        _, centers, axes, _, _ = self._derived
        return self._character.clearance(centers[rows][:, self._sites, 1], axes[rows][:, self._sites, 3:6])


def survey(character: Character, poses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each body's lowest height, (poses, J), and its centre, (poses, J, 3), in each of the poses."""
    copies = Simulations(kinematic_model(character), character, 64)
    clearances = []
    centers = []
    for start in range(0, len(poses), 64):
        some = poses[start : start + 64]
        copies.place(some, np.zeros((len(some), character.velocity_size)), np.arange(len(some)))
        clearances.append(copies.clearance()[: len(some)])
        centers.append(copies.bodies().centers[: len(some)])
    return np.concatenate(clearances), np.concatenate(centers)
