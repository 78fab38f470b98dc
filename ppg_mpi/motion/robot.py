"""Turns a robot's MJCF or URDF file into a character.

The character is the robot's bare mechanism: its bodies and joints, without actuators or the rest of the
scene. Rendering and reference motions use that mechanism. `physics=simplified` also simulates it, with the
task's own floor and servos, whereas `physics=file` simulates the file's whole scene.
"""

import math
from functools import cached_property
from typing import Any

import mujoco
import numpy as np

from ppg_mpi.envs.mimic.options import Options
from ppg_mpi.motion import rotations
from ppg_mpi.motion.actuators import WEAKEST_GAIN, Actuators
from ppg_mpi.motion.character import Character, Joint
from ppg_mpi.motion.outlines import outline
from ppg_mpi.motion.scene import BALL, FREE, LEAST_ARMATURE, Scene

# The prefix added to the names from a robot's file in the MuJoCo models that this package builds.
OWN = "robot/"
_QUATERNION = mujoco.mjtOrientation.mjORIENTATION_QUAT


class Robot(Character):
    """A robot as a character, with one Joint for each joint of the file and for each body without joints.

    Args:
        path: The robot's MJCF or URDF file.

    Attributes:
        scene: The file's whole scene.
        gains: Each joint's Kp and Kd for `physics=simplified`, (J, 2). They are NaN where the file gives
            none, and 0 for a passive joint.
        body_names: The name of each joint's body.
    """

    def __init__(self, path: str) -> None:
        scene = self.scene = Scene(path)
        model = self._model = scene.model_as_read
        root = scene.root
        self._spec = scene.as_read.copy()
        self._root = model.body(root).name
        self.root_axes = rotations.product(rotations.Z_TO_Y, model.body_quat[root])
        solid = np.isin(range(model.ngeom), scene.solids)
        self._solid = {model.geom(shape).name for shape in scene.solids}

        self._bodies: list[int] = []
        joints = []
        gains = []
        outlines = []
        above_a_solid = {one for body in model.geom_bodyid[solid] for one in scene.lineage(body)[:-1]}
        for body in scene.bodies:
            own = np.flatnonzero(model.jnt_bodyid == body).tolist() or [None]
            for joint in own:
                is_last = joint == own[-1]
                drive = _drive(model, joint)
                shapes = np.flatnonzero(solid & (model.geom_bodyid == body) & is_last)
                joints.append(
                    Joint(
                        **_kind_and_names(model, body, joint),
                        torque_limit=drive[2],
                        is_end_effector=is_last and body not in model.body_parentid,
                        weight=float(joint is not None and (body == root or not _is_passive(model, joint))),
                        mass=model.body_mass[body] * is_last,
                        # Ground contact is a fall only for bodies with a colliding body further down the
                        # limb, so not for feet or hands.
                        falls=body in above_a_solid,
                    )
                )
                gains.append(drive[:2])
                outlines.append(outline(model, shapes) - [*model.body_ipos[body], 0])
                self._bodies.append(body)
        super().__init__(path, joints)
        self.gains = np.array(gains)
        self.body_names = [model.body(body).name for body in self._bodies]
        most = max(map(len, outlines))
        self._outlines = np.array([np.resize(spheres, (most, 4)) for spheres in outlines])
        self._strip(root)

    @cached_property
    def actuators(self) -> Actuators:
        """The scene's actuators that drive the robot."""
        return Actuators(self.scene)

    @cached_property
    def driven_joints(self) -> np.ndarray:
        """The indices in `joints` of the joints that the file's actuators drive."""
        by_name = {self.names[index]: index for index in self.hinges}
        return np.array([by_name[self._model.joint(joint).name] for joint in self.actuators.joints])

    @cached_property
    def posable_joints(self) -> np.ndarray:
        """The MuJoCo IDs of the joints that are not passive, whatever kind of actuator they have."""
        return np.array([one for one in self.scene.joints[1:] if not _is_passive(self._model, one)], int)

    def index(self, joint: int | str, setting: str) -> int:
        """Also accept a body's name, which stands for the body's last joint. That joint carries its geoms."""
        by_body = {name: index for index, name in enumerate(self.body_names)}
        return by_body[joint] if joint in by_body else super().index(joint, setting)  # type: ignore[index]

    def add_to(self, spec: Any, prefix: str = "", physics: Options | None = None) -> None:
        own = self._spec.copy()
        # Give the robot's MjSpec the settings of the one it is attached to, or MuJoCo warns about each that
        # differs.
        own.option = spec.option
        own.visual = spec.visual
        own.memory = spec.memory
        for size in (name for name in dir(spec) if name.startswith(("nuser", "nkey", "njmax", "nconmax"))):
            setattr(own, size, getattr(spec, size))
        for shape in own.geoms:
            if physics and shape.name in self._solid:
                # Bit 0 of contype and conaffinity is kept for the ground. With self-collision, the robot
                # file's own bits move up by one.
                bits = [
                    (bit << 1) % 2**31 * physics.self_collision for bit in (shape.contype, shape.conaffinity)
                ]
                shape.contype = bits[0]
                shape.conaffinity = bits[1] | 1
                shape.friction[0] = physics.friction
                shape.priority = 0
            else:
                shape.contype = shape.conaffinity = 0
        if physics:
            for joint in own.joints:
                usual = joint.armature or LEAST_ARMATURE
                joint.armature = usual if physics.armature is None else physics.armature
        # Attach the robot to a massless body, so that it stands upright along Y when the root quaternion is
        # the identity.
        carrier = spec.worldbody.add_body(name=f"{prefix}root")
        carrier.add_freejoint(name=f"{prefix}root")
        carrier.add_frame(quat=self.root_axes).attach_body(own.body(self._root), prefix + OWN, "")
        for index, (name, body) in enumerate(zip(self.body_names, self._bodies, strict=True)):
            center = self._model.body_ipos[body]
            spec.body(prefix + OWN + name).add_site(name=f"{prefix}{index}", pos=center, rgba=[0, 0, 0, 0])

    def clearance(self, heights: np.ndarray, upward: np.ndarray) -> np.ndarray:
        points = self._outlines[..., :3]
        radii = self._outlines[..., 3:]
        return heights + (points @ upward.transpose(1, 2, 0) - radii).min(1).T

    def _strip(self, root: int) -> None:
        """Reduce the spec to the robot's bare mechanism, placed at the origin."""
        spec = self._spec
        model = self._model
        for part in (*spec.actuators, *spec.pairs, *spec.lights, *spec.cameras):
            spec.delete(part)
        # Store each body's mass and inertia explicitly, so that dropping visual geoms does not change them.
        spec.compiler.inertiafromgeom = mujoco.mjtInertiaFromGeom.mjINERTIAFROMGEOM_FALSE
        spec.compiler.settotalmass = -1
        for body in spec.bodies[1:]:
            found = model.body(body.name)
            body.mass = found.mass[0]
            body.ipos = found.ipos
            body.iquat = found.iquat
            body.inertia = found.inertia
            body.explicitinertial = True
            body.fullinertia[0] = math.nan
            body.ialt.type = _QUATERNION
        body = spec.body(self._root)
        spec.delete(body.joints[0])
        body.pos = [0, 0, 0]
        body.quat = rotations.IDENTITY
        body.alt.type = _QUATERNION
        for site in spec.sites:
            site.rgba = [0, 0, 0, 0]
        if (model.geom_group[model.body_rootid[model.geom_bodyid] == root] > 2).all():
            # Move the geoms to group 0, since the robot has none in groups 0 to 2, which MuJoCo draws by
            # default.
            for shape in spec.geoms:
                shape.group = 0
        for joint in spec.joints:
            index = model.joint(joint.name).id
            # Remove the joints' dry friction, which would add a constraint per joint and slow each step.
            joint.frictionloss = 0
            joint.actfrclimited = mujoco.mjtLimited.mjLIMITED_FALSE
            if _springs_are_gains(model, index):
                joint.stiffness[:] = joint.damping[:] = 0
        spec.compile()  # Compile now, because MuJoCo warns if an MjSpec is attached with uncompiled changes.


def _kind_and_names(model: Any, body: int, joint: int | None) -> dict[str, Any]:
    if joint is None or model.jnt_type[joint] == FREE:
        kind = "fixed" if joint is None else "none"
        return {"name": model.body(body).name, "name_in_model": "root", "kind": kind, "limits": None}
    name = model.joint(joint).name
    is_ball = model.jnt_type[joint] == BALL
    limits = tuple(model.jnt_range[joint]) if model.jnt_limited[joint] and not is_ball else None
    # A slide joint is treated as a hinge whose "angle" is in metres.
    kind = "spherical" if is_ball else "revolute"
    return {"name": name, "name_in_model": OWN + name, "kind": kind, "limits": limits}


def _actuators(model: Any, joint: int | None = None) -> np.ndarray:
    """Return the IDs of the actuators that act directly on `joint`, or on any joint if it is None."""
    on_joints = model.actuator_trntype == mujoco.mjtTrn.mjTRN_JOINT
    return np.flatnonzero(on_joints & (joint is None or model.actuator_trnid[:, 0] == joint))


def _is_passive(model: Any, joint: int) -> bool:
    """Return whether the joint surely has no actuator. That is known only if all actuators act on joints."""
    return 0 < len(_actuators(model)) == len(model.actuator_trntype) and not len(_actuators(model, joint))


def _springs_are_gains(model: Any, joint: int) -> bool:
    """Return whether the joint's stiffness and damping are PD gains, as is common with plain motors."""
    has_servo = model.actuator_biasprm[_actuators(model, joint), 1].any()
    if model.jnt_stiffness[joint] <= 0 or has_servo or _is_passive(model, joint):
        return False
    # If any joint spring is far weaker than its motor, take all springs to be physical ones and not PD gains.
    springs = np.flatnonzero(model.jnt_stiffness > 0)
    return not any(
        model.jnt_stiffness[one] < WEAKEST_GAIN * _torque_limit(model, one) < math.inf for one in springs
    )


def _torque_limit(model: Any, joint: int) -> float:
    limits = [np.abs(model.jnt_actfrcrange[joint]).max() if model.jnt_actfrclimited[joint] else math.inf]
    for actuator in map(model.actuator, _actuators(model, joint)):
        gear = np.linalg.norm(actuator.gear)
        if actuator.forcelimited:
            limits.append(gear * np.abs(actuator.forcerange).max())
        if actuator.ctrllimited and not actuator.biasprm[1:3].any():
            limits.append(gear * abs(actuator.gainprm[0]) * np.abs(actuator.ctrlrange).max())
    return min(limits)


def _drive(model: Any, joint: int | None) -> tuple[float, float, float]:
    """Return the joint's Kp, Kd and torque limit. The gains are NaN if the file gives none."""
    if joint is None or model.jnt_type[joint] == FREE or _is_passive(model, joint):
        return 0, 0, math.inf
    kp = kd = 0.0
    for index in _actuators(model, joint):
        actuator = model.actuator(index)
        gear = np.linalg.norm(actuator.gear)
        _, spring, damper = -actuator.biasprm[:3]
        share = gear**2 / (len(_actuators(model, joint)) if model.jnt_type[joint] == BALL else 1)
        kp = kp + share * spring
        kd = kd + share * damper
    if _springs_are_gains(model, joint):
        kp = model.jnt_stiffness[joint]
        kd = model.dof_damping[model.jnt_dofadr[joint]]
    if kp > 0:
        return kp, kd, _torque_limit(model, joint)
    return math.nan, math.nan, _torque_limit(model, joint)
