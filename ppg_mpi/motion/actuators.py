"""Reads from a scene's actuators which of the robot's joints are driven, and with what gains and limits."""

import math
from typing import Any, NamedTuple

import mujoco
import numpy as np

from ppg_mpi.errors import InputError
from ppg_mpi.motion.scene import BALL, Scene

# The natural frequency, in rad/s, that PD gains aim for when they are derived from the joints' inertias.
NATURAL_FREQUENCY = 2 * math.pi * 5
DAMPING_RATIO = 0.7
# A joint spring's stiffness is read as a PD gain only if an error of one radian gives at least this fraction
# of the joint's torque limit.
WEAKEST_GAIN = 0.1
_ON_A_JOINT = (mujoco.mjtTrn.mjTRN_JOINT, mujoco.mjtTrn.mjTRN_JOINTINPARENT)
_DYNAMICS = mujoco.mjtDyn
_PASSES_A_TARGET = (_DYNAMICS.mjDYN_NONE, _DYNAMICS.mjDYN_FILTER, _DYNAMICS.mjDYN_FILTEREXACT)


class Gains(NamedTuple):
    """The PD gains of the driven joints, and where each joint's gains came from."""

    values: np.ndarray  # (driven joints, 2): each joint's PD gains, Kp and Kd.
    # (driven joints,): True where the robot's file has no PD gains, so they were derived from inertias.
    derived: np.ndarray
    # (driven joints,): True where the PD gains were taken from the joint's stiffness and damping.
    from_springs: np.ndarray


class Actuators:
    """The position servos and motors that drive the robot's hinge and slide joints.

    An actuator may act on a joint directly or through a fixed tendon.

    Attributes:
        ids: The MuJoCo IDs of these actuators.
        joints: The MuJoCo IDs of the joints that they drive.
        gears: The (actuators, joints) matrix that maps joint positions to actuator lengths.
        idle: The IDs of the scene's other actuators, whose controls stay at zero.
    """

    def __init__(self, scene: Scene) -> None:
        self._scene = scene
        model = self._model = scene.model
        everything = range(len(model.actuator_trntype))
        gears = np.array([_gears(model, actuator) for actuator in everything]).reshape(-1, model.njnt)
        moves = gears[:, scene.joints[1:]].any(1)
        self.ids = np.flatnonzero([moves[one] and _takes_a_target(model, one) for one in everything])
        self.joints = np.flatnonzero(gears[self.ids].any(0))
        self.gears = gears[self.ids][:, self.joints]
        self.idle = np.setdiff1d(everything, self.ids)
        self.is_servo = model.actuator_biastype[self.ids] == mujoco.mjtBias.mjBIAS_AFFINE
        self.dofs = model.jnt_dofadr[self.joints]
        for actuator in self.idle:
            self._refuse_if_needed(actuator, gears[actuator])
        if not len(self.ids):
            raise InputError(
                f"No actuator of {scene.where} drives a joint of the robot. Add actuators for its joints, "
                "or remove all actuators so that a motor is added to each joint."
            )

    @property
    def force_ranges(self) -> np.ndarray:
        """Each actuator's force range, (actuators, 2). A motor's control range also limits its force."""
        model = self._model
        ranges = np.tile([-np.inf, np.inf], (len(self.ids), 1))
        for row, actuator in enumerate(self.ids):
            control = model.actuator_ctrladr[actuator]
            if not self.is_servo[row] and model.actuator_ctrllimited[control]:
                ranges[row] = np.sort(model.actuator_gainprm[actuator, 0] * model.actuator_ctrlrange[control])
            if model.actuator_forcelimited[actuator]:
                ranges[row] = ranges[row].clip(*model.actuator_forcerange[actuator])
        return ranges

    @property
    def torque_ranges(self) -> np.ndarray:
        """The range of the total torque that each joint's actuators can apply, (joints, 2)."""
        model = self._model
        forces = self.force_ranges
        ranges = np.zeros((len(self.joints), 2))
        for row, column in np.argwhere(self.gears):
            ranges[column] += np.sort(self.gears[row, column] * forces[row])
        for column, joint in enumerate(self.joints):
            if model.jnt_actfrclimited[joint]:
                ranges[column] = ranges[column].clip(*model.jnt_actfrcrange[joint])
        return ranges

    @property
    def target_ranges(self) -> np.ndarray:
        """The range of target positions that each joint's servo accepts, (joints, 2)."""
        model = self._model
        ranges = np.tile([-np.inf, np.inf], (len(self.joints), 1))
        for row, column in np.argwhere(self.gears):
            actuator = self.ids[row]
            control = model.actuator_ctrladr[actuator]
            is_alone = np.count_nonzero(self.gears[row]) == np.count_nonzero(self.gears[:, column]) == 1
            if self.is_servo[row] and is_alone and model.actuator_ctrllimited[control]:
                offset, spring = model.actuator_biasprm[actuator, :2]
                forces = model.actuator_gainprm[actuator, 0] * model.actuator_ctrlrange[control] + offset
                ranges[column] = np.sort(forces / -spring / self.gears[row, column])
        return ranges

    def passive_damping(self, model: Any) -> np.ndarray:
        """Return each driven joint's passive damping, which acts whatever the gains and limits are."""
        return model.dof_damping[self.dofs] + model.actuator_damping[self.ids] @ self.gears**2

    def gains(self) -> Gains:
        """Return the PD gains of the driven joints.

        A servo has its own gains. A motor gets its joint's stiffness and damping if those look like PD gains,
        and otherwise gains that are derived from the robot's inertias.
        """
        model = self._model
        values = (self.gears**2).T @ (-model.actuator_biasprm[self.ids, 1:3] * self.is_servo[:, None])
        has_none = values[:, 0] <= 0
        limits = np.abs(self.torque_ranges).max(1)
        springs = model.jnt_stiffness[self.joints]
        # Robot files with plain motors often store PD gains as joint stiffness and damping. Use those, unless
        # any spring is far weaker than its motor, which marks the springs as physical ones.
        is_weak = (springs > 0) & np.isfinite(limits) & (springs < WEAKEST_GAIN * limits)
        from_springs = has_none & (springs > 0) & ~is_weak.any()
        values[from_springs] = np.column_stack([springs, model.dof_damping[self.dofs]])[from_springs]
        derived = has_none & ~from_springs
        if derived.any():
            values[derived] = self._derived_gains(limits)[derived]
        return Gains(values, derived, from_springs)

    def make_servos(self, model: Any, gains: np.ndarray) -> None:
        """Turn the actuators into position servos with the given gains, keeping all their limits.

        Args:
            model: A copy of the scene's MjModel, which is changed in place.
            gains: Kp and Kd, of shape (driven joints, 2).
        """
        own = self.gains()
        for joint in self.joints[own.from_springs]:
            model.jnt_stiffness[joint] = model.dof_damping[model.jnt_dofadr[joint]] = 0
        forces = self.force_ranges
        directions = self.gears / np.linalg.norm(self.gears, axis=1, keepdims=True)
        for row, actuator in enumerate(self.ids):
            moved = self.gears[row] != 0
            if self.is_servo[row] and np.array_equal(gains[moved], own.values[moved]):
                continue
            # Actuators that drive the same joints in the same direction each get an equal share of the PD
            # gains.
            sharing = np.sum(np.abs(directions @ directions[row]) > 0.999)
            kp, kd = gains[moved].mean(0) / (sharing * np.sum(self.gears[row] ** 2))
            # Scale a servo's control gain along with its new Kp, so that its controls keep their meaning and
            # range.
            if self.is_servo[row]:
                factor = kp / -model.actuator_biasprm[actuator, 1]
                model.actuator_gainprm[actuator, 0] *= factor
                model.actuator_biasprm[actuator, :3] = factor * model.actuator_biasprm[actuator, 0], -kp, -kd
                continue
            model.actuator_biastype[actuator] = mujoco.mjtBias.mjBIAS_AFFINE
            model.actuator_gainprm[actuator, 0] = kp
            model.actuator_biasprm[actuator, :3] = 0, -kp, -kd
            model.actuator_ctrllimited[model.actuator_ctrladr[actuator]] = False
            if np.isfinite(forces[row]).any():
                model.actuator_forcelimited[actuator] = True
                model.actuator_forcerange[actuator] = forces[row]

    def _derived_gains(self, limits: np.ndarray) -> np.ndarray:
        """Derive Kp and Kd, (driven joints, 2), from the robot's inertias and the torque `limits`.

        Kp is high enough to swing the joint's load at NATURAL_FREQUENCY and, in a leg, to keep the robot from
        toppling. It is capped so that an error of one radian asks for no more than the torque limit.
        """
        scene = self._scene
        model = self._model
        data = scene.posed(scene.stance)
        units = np.eye(model.nv)[self.dofs]
        accelerations = np.empty_like(units)
        mujoco.mj_solveM(model, data, accelerations, units)
        # `held` is each joint's inertia with all other joints locked, and `loose` with all of them free.
        held = np.empty(len(units))
        for row, unit in enumerate(units):
            momentum = np.empty(model.nv)
            mujoco.mj_mulM(model, data, momentum, unit)
            held[row] = momentum @ unit
        loose = 1 / np.sum(accelerations * units, 1)

        in_legs = scene.joints_of([body for foot in scene.feet(scene.stance) for body in scene.lineage(foot)])
        weight = model.body_subtreemass[scene.root] * np.linalg.norm(model.opt.gravity)
        toppling = weight * (data.subtree_com[scene.root, 2] - scene.floor_height)
        kp = np.maximum(held * NATURAL_FREQUENCY**2, toppling * np.isin(self.joints, in_legs))
        # Cap Kp and Kd, because an explicit PD controller with higher gains is unstable at the model's time
        # step.
        step = model.opt.timestep
        kp = np.minimum(np.minimum(kp, limits), 0.25 * loose / step**2)
        kd = 2 * DAMPING_RATIO * np.sqrt(kp * loose) - self.passive_damping(model)
        return np.column_stack([kp, kd.clip(0, 0.5 * loose / step)])

    def _refuse_if_needed(self, actuator: int, gears: np.ndarray) -> None:
        """Raise InputError if the robot needs this actuator, which the policy cannot control.

        An idle actuator is harmless if it only adheres, does not act on the robot, or acts on a joint that is
        already driven.
        """
        model = self._model
        scene = self._scene
        kind = int(model.actuator_trntype[actuator])
        target = model.actuator_trnid[actuator, 0]
        if gears.any():
            is_needed = bool(set(np.flatnonzero(gears)) & set(scene.joints) - set(self.joints))
        elif kind == mujoco.mjtTrn.mjTRN_SITE:
            is_needed = model.site_bodyid[target] in scene.bodies
        elif kind in _ON_A_JOINT:
            is_needed = target in scene.joints
        else:
            is_needed = kind != mujoco.mjtTrn.mjTRN_BODY
        if is_needed:
            raise InputError(
                f"In {scene.where}, the actuator {model.actuator(actuator).name or actuator} is not a "
                "position servo or motor on a hinge, a slide or a fixed tendon, so the policy cannot give it "
                "a target. Change the actuator, or set physics=simplified to put a servo on each joint."
            )


def _gears(model: Any, actuator: int) -> np.ndarray:
    """Return the change in the actuator's length per unit of each joint, or zeros if that depends on the
    pose.
    """
    gears = np.zeros(model.njnt)
    kind = int(model.actuator_trntype[actuator])
    target = model.actuator_trnid[actuator, 0]
    if kind in _ON_A_JOINT and int(model.jnt_type[target]) not in (BALL, mujoco.mjtJoint.mjJNT_FREE):
        gears[target] = 1
    elif kind == mujoco.mjtTrn.mjTRN_TENDON:
        parts = model.tendon_adr[target] + np.arange(model.tendon_num[target])
        if (model.wrap_type[parts] == mujoco.mjtWrap.mjWRAP_JOINT).all():
            gears[model.wrap_objid[parts]] = model.wrap_prm[parts]
    return gears * model.actuator_gear[model.actuator_outadr[actuator], 0]


def _takes_a_target(model: Any, actuator: int) -> bool:
    """Return whether the actuator is a position servo, or a motor that a PD controller can drive."""
    if model.actuator_gaintype[actuator] != mujoco.mjtGain.mjGAIN_FIXED:
        return False
    if not model.actuator_gainprm[actuator, 0] or model.actuator_plugin[actuator] >= 0:
        return False
    bias = model.actuator_biastype[actuator]
    dynamics = int(model.actuator_dyntype[actuator])
    if bias == mujoco.mjtBias.mjBIAS_NONE:
        return bool(dynamics == _DYNAMICS.mjDYN_NONE)
    is_servo = bias == mujoco.mjtBias.mjBIAS_AFFINE and model.actuator_biasprm[actuator, 1] < 0
    return bool(is_servo and dynamics in _PASSES_A_TARGET)
