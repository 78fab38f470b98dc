"""What a scene's actuators make of the robot's joints: which are driven, with what gains and limits."""

import math
from typing import Any, NamedTuple

import mujoco
import numpy as np

from ppg_mpi.errors import InputError
from ppg_mpi.motion.scene import BALL, Scene

NATURAL_FREQUENCY = 2 * math.pi * 5  # rad/s, of a joint with derived gains
DAMPING_RATIO = 0.7
WEAKEST_GAIN = 0.1  # of a PD controller, as the share of its torque limit at an error of one radian
_ON_A_JOINT = (mujoco.mjtTrn.mjTRN_JOINT, mujoco.mjtTrn.mjTRN_JOINTINPARENT)
_DYNAMICS = mujoco.mjtDyn
_PASSES_A_TARGET = (_DYNAMICS.mjDYN_NONE, _DYNAMICS.mjDYN_FILTER, _DYNAMICS.mjDYN_FILTEREXACT)


class Gains(NamedTuple):
    values: np.ndarray  # (driven joints, 2): Kp and Kd
    derived: np.ndarray  # for each joint, whether the file has none
    from_springs: np.ndarray  # and whether they are the joint's stiffness and damping


class Actuators:
    """The position servos and motors that act on the robot's hinges and slides, or on fixed tendons of them.

    `ids` are theirs, and `joints` those of the joints that they drive. `gears`, (actuators, joints), turns
    the joints' positions into the actuators' lengths. `idle` are the others, whose controls stay at zero.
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
                f"No actuator of {scene.where} drives a joint of the robot. Add some, or remove all."
            )

    @property
    def force_ranges(self) -> np.ndarray:
        """(actuators, 2). A motor's range of controls is one of forces too."""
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
        """(joints, 2): what all of a joint's actuators can give it together."""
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
        """(joints, 2): the targets that a joint's own servo takes."""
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
        """Of each joint: its own and its actuators', which act whatever the gains and limits are."""
        return model.dof_damping[self.dofs] + model.actuator_damping[self.ids] @ self.gears**2

    def gains(self) -> Gains:
        """The servos' gains. For motors, the joints' springs if those are meant as gains, or derived ones."""
        model = self._model
        values = (self.gears**2).T @ (-model.actuator_biasprm[self.ids, 1:3] * self.is_servo[:, None])
        has_none = values[:, 0] <= 0
        limits = np.abs(self.torque_ranges).max(1)
        springs = model.jnt_stiffness[self.joints]
        # Files with bare motors often keep the PD gains in stiffness and damping. But if any spring is far
        # weaker than its motor, they are the body's own, and could not hold it up.
        is_weak = (springs > 0) & np.isfinite(limits) & (springs < WEAKEST_GAIN * limits)
        from_springs = has_none & (springs > 0) & ~is_weak.any()
        values[from_springs] = np.column_stack([springs, model.dof_damping[self.dofs]])[from_springs]
        derived = has_none & ~from_springs
        if derived.any():
            values[derived] = self._derived_gains(limits)[derived]
        return Gains(values, derived, from_springs)

    def make_servos(self, model: Any, gains: np.ndarray) -> None:
        """In a copy of the scene's model, give the actuators these gains. All of their limits stay."""
        own = self.gains()
        for joint in self.joints[own.from_springs]:
            model.jnt_stiffness[joint] = model.dof_damping[model.jnt_dofadr[joint]] = 0
        forces = self.force_ranges
        directions = self.gears / np.linalg.norm(self.gears, axis=1, keepdims=True)
        for row, actuator in enumerate(self.ids):
            moved = self.gears[row] != 0
            if self.is_servo[row] and np.array_equal(gains[moved], own.values[moved]):
                continue
            # Actuators that pull in one direction share the work.
            sharing = np.sum(np.abs(directions @ directions[row]) > 0.999)
            kp, kd = gains[moved].mean(0) / (sharing * np.sum(self.gears[row] ** 2))
            if self.is_servo[row]:  # Its controls keep their meaning, and so their range.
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
        """Stiff enough to swing what hangs on the joint at NATURAL_FREQUENCY, and in a leg to keep the whole
        robot from toppling. But an error of one radian asks for no more than the torque limit.
        """
        scene = self._scene
        model = self._model
        data = scene.posed(scene.stance)
        units = np.eye(model.nv)[self.dofs]
        accelerations = np.empty_like(units)
        mujoco.mj_solveM(model, data, accelerations, units)
        # The inertia that a joint feels if all others are held, and if all are loose.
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
        # A controller that sets a motor's torque at each of the file's steps is unstable with higher gains.
        step = model.opt.timestep
        kp = np.minimum(np.minimum(kp, limits), 0.25 * loose / step**2)
        kd = 2 * DAMPING_RATIO * np.sqrt(kp * loose) - self.passive_damping(model)
        return np.column_stack([kp, kd.clip(0, 0.5 * loose / step)])

    def _refuse_if_needed(self, actuator: int, gears: np.ndarray) -> None:
        """An idle actuator does no harm if it only adheres, is not the robot's, or is a servo's damper."""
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
                f"In {scene.where}, the actuator {model.actuator(actuator).name or actuator} is no position "
                "servo or motor on a hinge, a slide or a fixed tendon, so the policy cannot give it a "
                "target. Change it. Or set physics=simplified, which puts a servo of its own on each joint."
            )


def _gears(model: Any, actuator: int) -> np.ndarray:
    """How much the actuator's length changes with each joint. All are zero where that depends on the pose."""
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
    """A position servo does. So does a motor, through a PD controller."""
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
