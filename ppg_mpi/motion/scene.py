"""Loads a robot's file as a MuJoCo scene with Z up, and adds a floor and motors if it has none."""

from functools import cached_property
from typing import Any

import mujoco
import numpy as np

from ppg_mpi.envs.mimic.files import read_bytes
from ppg_mpi.envs.mimic.sources import is_urdf, packaged_file
from ppg_mpi.errors import InputError
from ppg_mpi.motion.outlines import outline

# The armature (rotor inertia), in kg m², for joints that state none. It is about that of a geared motor.
LEAST_ARMATURE = 0.01
FREE = mujoco.mjtJoint.mjJNT_FREE
BALL = mujoco.mjtJoint.mjJNT_BALL
_EVERY_BIT = 2**31 - 1
_STANDING_KEYS = ("home", "stand")
# A body may be a foot if it is this close to the floor, as a fraction of the centre of mass's height.
_NEAR_THE_FLOOR = 0.15


class Scene:
    """A robot's MJCF or URDF file, loaded into MuJoCo. Every body, joint and geom is given a name.

    Attributes:
        as_read: The file's MjSpec.
        model_as_read: The MjModel compiled from `as_read`.
        spec: The MjSpec with any added floor and motors.
        model: The MjModel compiled from `spec`. Bodies and joints have the same IDs in both models.
        additions: Descriptions, for the user, of what was added to the file.
        root: The ID of the robot's root body.
    """

    def __init__(self, path: str) -> None:
        self.where = path
        self.additions: list[str] = []
        self.as_read, model, self._keyframes = _read(path)
        self.model_as_read = model
        if is_urdf(path):
            self.additions.append(f"an armature of {LEAST_ARMATURE:g} kg m², which URDF cannot state")
        free = model.jnt_bodyid[model.jnt_type == FREE]
        if not len(free):
            raise InputError(f"{path} has no free joint. Give the robot's root body a <freejoint/>.")
        # A scene may also have loose objects, so the robot is the free body with the most degrees of freedom.
        self.root = int(max(free, key=lambda body: np.sum(model.body_rootid[model.dof_bodyid] == body)))
        self.bodies = np.flatnonzero(model.body_rootid == self.root)
        # The IDs of the robot's joints, starting with the root's free joint.
        self.joints = np.flatnonzero(np.isin(model.jnt_bodyid, self.bodies))
        # The indices of the robot's entries in qvel and qpos. MuJoCo keeps each tree's entries contiguous.
        balls = np.sum(model.jnt_type[self.joints] == BALL)
        self.in_qvel = np.flatnonzero(np.isin(model.dof_bodyid, self.bodies))
        self.in_qpos = model.jnt_qposadr[self.joints[0]] + np.arange(len(self.in_qvel) + 1 + balls)
        self.solids = np.flatnonzero(_collides(model) & np.isin(model.geom_bodyid, self.bodies))
        if not len(self.solids):
            raise InputError(f"No geom of the robot in {path} collides. Give its feet a contype of 1.")

        self.spec = self.as_read.copy()
        self.floor, self.floor_height = _floor_of(model, self.root) or self._add_floor()
        if not len(model.actuator_trntype):
            self._add_motors()
        self.model = self.spec.compile()

    def lineage(self, body: int) -> list[int]:
        """Return the IDs of the bodies from the root down to `body`, inclusive."""
        return [*self.lineage(self.model.body_parentid[body]), int(body)] if body else []

    def common_ancestor(self, one: int, other: int) -> int:
        """Return the deepest body that is in the lineage of both bodies."""
        return max(set(self.lineage(one)) & set(self.lineage(other)))

    def joints_of(self, bodies: list[int]) -> list[int]:
        """Return the IDs of the joints of these bodies, except the root's free joint."""
        return [int(joint) for joint in self.joints[1:] if self.model.jnt_bodyid[joint] in bodies]

    def posed(self, qpos: np.ndarray) -> Any:
        """Return a new MjData with all positions computed for `qpos`."""
        data = mujoco.MjData(self.model)
        data.qpos = qpos
        mujoco.mj_fwdPosition(self.model, data)
        return data

    def underside(self, data: Any, body: int) -> np.ndarray:
        """Return world points, (points, 3), of the body's colliding geoms. They include its lowest point."""
        model = self.model_as_read
        spheres = outline(model, self.solids[model.geom_bodyid[self.solids] == body])
        points = data.xpos[body] + spheres[:, :3] @ data.xmat[body].reshape(3, 3).T
        points[:, 2] -= spheres[:, 3]
        return points

    def on_the_floor(self, qpos: np.ndarray) -> np.ndarray:
        """Return `qpos` raised or lowered so that the robot just touches the floor."""
        data = self.posed(qpos)
        lowest = min(self.underside(data, body)[:, 2].min() for body in self.bodies)
        result = qpos.copy()
        result[self.in_qpos[2]] += self.floor_height - lowest
        return result

    @cached_property
    def stance(self) -> np.ndarray:
        """The robot's standing qpos: from a keyframe if the file has one, or else the default pose."""
        model = self.model
        qpos = model.qpos0.copy()
        standing = [name for name in self._keyframes if name.lower().startswith(_STANDING_KEYS)]
        for name in [*standing, *self._keyframes][:1]:
            qpos[self.in_qpos[7:]] = self._keyframes[name][self.in_qpos[7:]]
        mujoco.mj_normalizeQuat(model, qpos)
        limited = self.joints[(model.jnt_limited[self.joints] > 0) & (model.jnt_type[self.joints] != BALL)]
        places = model.jnt_qposadr[limited]
        qpos[places] = qpos[places].clip(*model.jnt_range[limited].T)
        return self.on_the_floor(qpos)

    def feet(self, qpos: np.ndarray) -> list[int]:
        """Return the bodies that the robot stands on at `qpos`.

        A heel and a toe count as their common parent.
        """
        model = self.model
        data = self.posed(qpos)
        near = _NEAR_THE_FLOOR * (data.subtree_com[self.root, 2] - self.floor_height)
        low = {
            int(model.body_weldid[body])
            for body in self.bodies
            if self.underside(data, body)[:, 2].min() < self.floor_height + near
        }
        feet: list[int] = []
        for body in sorted(low - {self.root}):
            if any(body in self.lineage(other)[:-1] for other in low):
                continue
            fork = self.common_ancestor(feet[-1], body) if feet else self.root
            if fork != self.root and data.xpos[fork, 2] < self.floor_height + 2 * near:
                feet[-1] = fork
            else:
                feet.append(body)
        return feet

    def leg(self, foot: int, feet: list[int]) -> list[int]:
        """Return the bodies that lead to `foot` and to none of the other `feet`."""
        shared = {body for other in feet if other != foot for body in self.lineage(other)}
        return [body for body in self.lineage(foot)[1:] if body not in shared]

    def _add_floor(self) -> tuple[str, float]:
        model = self.model_as_read
        floor = self.spec.worldbody.add_geom(name="added floor", type=mujoco.mjtGeom.mjGEOM_PLANE)
        floor.size = [0, 0, 1]
        floor.contype = floor.conaffinity = _EVERY_BIT
        # Give the floor sliding friction (condim 3), since the file's default may be 1, which is
        # frictionless.
        floor.condim = 3
        for shape in map(model.geom, self.solids):
            # A geom with no contype or conaffinity collides only through explicit pairs, so pair it with the
            # floor.
            if not shape.contype | shape.conaffinity:
                self.spec.add_pair(geomname1=floor.name, geomname2=shape.name)
        self.additions.append("a floor")
        return floor.name, 0.0

    def _add_motors(self) -> None:
        model = self.model_as_read
        followers = model.eq_obj1id[model.eq_type == mujoco.mjtEq.mjEQ_JOINT]
        for joint in np.setdiff1d(self.joints[1:], followers):
            motor = self.spec.add_actuator(target=model.joint(joint).name, trntype=mujoco.mjtTrn.mjTRN_JOINT)
            motor.set_to_motor()
        self.additions.append("a motor on each joint")


def _read(path: str) -> tuple[Any, Any, dict[str, np.ndarray]]:
    """Return the file's MjSpec, its compiled model, and each keyframe's qpos by name."""
    read_bytes(path)  # Read the file only to get a clear error if it is missing or unreadable.
    try:
        spec = mujoco.MjSpec.from_file(path)
        # Do not let MuJoCo fuse static bodies: it would merge the root into the world once `Robot` removes
        # its free joint.
        spec.compiler.fusestatic = False
        if is_urdf(path):
            _complete_urdf(spec, path)
        keyframes = {key.name or str(index): np.array(key.qpos) for index, key in enumerate(spec.keys)}
        # Delete the sensors, which cost time and do not affect the motion, and the keyframes, which are
        # already copied.
        for unused in (*spec.sensors, *spec.keys):
            spec.delete(unused)
        spec.nkey = 0
        for kind, parts in ("body", spec.bodies), ("joint", spec.joints), ("geom", spec.geoms):
            for index, part in enumerate(parts):
                part.name = part.name or f"unnamed {kind} {index}"
        model = spec.compile()
    except ValueError as error:
        raise InputError(
            f"MuJoCo cannot load {path}: {' '.join(str(error).split())}. Correct the file."
        ) from None
    return spec, model, {name: qpos for name, qpos in keyframes.items() if len(qpos) == model.nq}


def _complete_urdf(spec: Any, path: str) -> None:
    """Give a URDF's robot joint armature and a free root, and resolve its ROS-style mesh paths."""
    for joint in spec.joints:
        if joint.type != FREE:
            joint.armature = LEAST_ARMATURE
    if not any(joint.type == FREE for joint in spec.joints):
        for root in spec.worldbody.bodies[:1]:
            root.add_freejoint()
    for mesh in spec.meshes:
        mesh.file = packaged_file(mesh.file, path) or mesh.file


def _collides(model: Any) -> np.ndarray:
    """Return whether each geom can collide, through its contact bits or through an explicit pair."""
    collides = (model.geom_contype | model.geom_conaffinity) != 0
    collides[model.pair_geom1] = collides[model.pair_geom2] = True
    return collides


def _floor_of(model: Any, root: int) -> tuple[str, float] | None:
    """Return the name and height of the highest static geom under the root's height at x = y = 0, or None."""
    data = mujoco.MjData(model)
    mujoco.mj_kinematics(model, data)
    down = np.array([0, 0, -1.0])
    start = np.array([0, 0, data.xpos[root, 2] + 1e-3])
    heights = {}
    for shape in np.flatnonzero(_collides(model) & (model.body_weldid[model.geom_bodyid] == 0)):
        kind = model.geom_type[shape]
        place = data.geom_xpos[shape]
        # A plane is infinite, so its distance needs no ray cast. It counts as a floor only if it faces up,
        # unlike a wall.
        if kind == mujoco.mjtGeom.mjGEOM_PLANE:
            distance = max(start[2] - place[2], 0) if data.geom_xmat[shape, 8] > 0.9 else -1
        elif kind == mujoco.mjtGeom.mjGEOM_HFIELD:
            distance = mujoco.mj_rayHfield(model, data, shape, start, down)
        elif model.geom_dataid[shape] >= 0:
            distance = mujoco.mj_rayMesh(model, data, shape, start, down)
        else:
            distance = mujoco.mju_rayGeom(
                place, data.geom_xmat[shape], model.geom_size[shape], start, down, kind
            )
        if distance >= 0:
            is_plane = kind == mujoco.mjtGeom.mjGEOM_PLANE
            heights[model.geom(shape).name] = float(place[2] if is_plane else start[2] - distance)
    return max(heights.items(), key=lambda item: item[1], default=None)
