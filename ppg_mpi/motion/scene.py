"""A robot's file as MuJoCo simulates it, with Z up. A floor and motors are added only if it has none."""

from functools import cached_property
from typing import Any

import mujoco
import numpy as np

from ppg_mpi.envs.mimic.files import read_bytes
from ppg_mpi.envs.mimic.sources import is_urdf, packaged_file
from ppg_mpi.errors import InputError
from ppg_mpi.motion.outlines import outline

LEAST_ARMATURE = 0.01  # kg m². A geared motor has about this much.
FREE = mujoco.mjtJoint.mjJNT_FREE
BALL = mujoco.mjtJoint.mjJNT_BALL
_EVERY_BIT = 2**31 - 1
_STANDING_KEYS = ("home", "stand")
_NEAR_THE_FLOOR = 0.15  # as a share of the height of the robot's centre of mass


class Scene:
    """`as_read` and `model_as_read` are the file's. `spec` and `model` also have the `additions`.

    Bodies and joints have the same IDs in both. Every body, joint and geom has a name.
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
        # A scene can have loose objects too.
        self.root = int(max(free, key=lambda body: np.sum(model.body_rootid[model.dof_bodyid] == body)))
        self.bodies = np.flatnonzero(model.body_rootid == self.root)
        self.joints = np.flatnonzero(np.isin(model.jnt_bodyid, self.bodies))  # The first is the free one.
        # Where the robot's numbers are. MuJoCo keeps those of one tree together.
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
        """From the root down to the body."""
        return [*self.lineage(self.model.body_parentid[body]), int(body)] if body else []

    def common_ancestor(self, one: int, other: int) -> int:
        return max(set(self.lineage(one)) & set(self.lineage(other)))

    def joints_of(self, bodies: list[int]) -> list[int]:
        """Without the free joint."""
        return [int(joint) for joint in self.joints[1:] if self.model.jnt_bodyid[joint] in bodies]

    def posed(self, qpos: np.ndarray) -> Any:
        """An MjData with the positions of everything."""
        data = mujoco.MjData(self.model)
        data.qpos = qpos
        mujoco.mj_fwdPosition(self.model, data)
        return data

    def underside(self, data: Any, body: int) -> np.ndarray:
        """(N, 3): points of the body's solid shapes, in the world. The lowest is as low as the body gets."""
        model = self.model_as_read
        spheres = outline(model, self.solids[model.geom_bodyid[self.solids] == body])
        points = data.xpos[body] + spheres[:, :3] @ data.xmat[body].reshape(3, 3).T
        points[:, 2] -= spheres[:, 3]
        return points

    def on_the_floor(self, qpos: np.ndarray) -> np.ndarray:
        """Raised or lowered until the robot just touches the floor."""
        data = self.posed(qpos)
        lowest = min(self.underside(data, body)[:, 2].min() for body in self.bodies)
        result = qpos.copy()
        result[self.in_qpos[2]] += self.floor_height - lowest
        return result

    @cached_property
    def stance(self) -> np.ndarray:
        """The qpos in which it stands: a keyframe's if there is one, or else the rest pose."""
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
        """The bodies on which it stands in this pose. A heel and a toe count as the body that holds both."""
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
        """The bodies that lead to this foot and to no other."""
        shared = {body for other in feet if other != foot for body in self.lineage(other)}
        return [body for body in self.lineage(foot)[1:] if body not in shared]

    def _add_floor(self) -> tuple[str, float]:
        model = self.model_as_read
        floor = self.spec.worldbody.add_geom(name="added floor", type=mujoco.mjtGeom.mjGEOM_PLANE)
        floor.size = [0, 0, 1]
        floor.contype = floor.conaffinity = _EVERY_BIT
        floor.condim = 3  # The file's default may be 1, which has no friction.
        for shape in map(model.geom, self.solids):
            if not shape.contype | shape.conaffinity:  # It collides only in the pairs that the file lists.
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
    """The spec, its model, and the keyframes' qpos by name."""
    read_bytes(path)  # for its messages about the path
    try:
        spec = mujoco.MjSpec.from_file(path)
        spec.compiler.fusestatic = False  # It would merge the root away, once that has lost its free joint.
        if is_urdf(path):
            _complete_urdf(spec, path)
        keyframes = {key.name or str(index): np.array(key.qpos) for index, key in enumerate(spec.keys)}
        # Sensors change no motion, and take time.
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
    """A URDF's root is fixed to the world unless it says otherwise, and its meshes are named as in ROS."""
    for joint in spec.joints:
        if joint.type != FREE:
            joint.armature = LEAST_ARMATURE
    if not any(joint.type == FREE for joint in spec.joints):
        for root in spec.worldbody.bodies[:1]:
            root.add_freejoint()
    for mesh in spec.meshes:
        mesh.file = packaged_file(mesh.file, path) or mesh.file


def _collides(model: Any) -> np.ndarray:
    """For each geom. Some files switch contacts off, and list the pairs that they want."""
    collides = (model.geom_contype | model.geom_conaffinity) != 0
    collides[model.pair_geom1] = collides[model.pair_geom2] = True
    return collides


def _floor_of(model: Any, root: int) -> tuple[str, float] | None:
    """The name and the height of the highest fixed geom below the origin, where clips start."""
    data = mujoco.MjData(model)
    mujoco.mj_kinematics(model, data)
    down = np.array([0, 0, -1.0])
    start = np.array([0, 0, data.xpos[root, 2] + 1e-3])
    heights = {}
    for shape in np.flatnonzero(_collides(model) & (model.body_weldid[model.geom_bodyid] == 0)):
        kind = model.geom_type[shape]
        place = data.geom_xpos[shape]
        if kind == mujoco.mjtGeom.mjGEOM_PLANE:  # A plane has no edge, and a wall is no floor.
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
