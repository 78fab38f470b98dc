"""Inverse kinematics for a robot, respecting joint limits, closed loops and self-collisions. Z is up."""

import copy
from typing import Any, NamedTuple

import mujoco
import numpy as np

from ppg_mpi.motion import rotations
from ppg_mpi.motion.scene import BALL, Scene

GAP = 0.005  # The distance in metres that the inverse-kinematics solver keeps between the robot's geoms.
# The inverse-kinematics solver avoids collisions only between geoms closer than this, in metres.
_NOTICED = 0.04
# Inverse-kinematics weights for keeping geoms apart and closed linkages joined. For comparison, a position
# target weighs about 1 per metre.
_APART_WEIGHT = 10.0
_LOOP_WEIGHT = 30.0
# Inverse-kinematics weights, per radian, for staying near the standing pose and the previous pose. They
# decide the joint angles that the targets leave undetermined.
_STANCE_WEIGHT = 0.015
_LAST_POSE_WEIGHT = 0.02
_DAMPING = 1e-3
_LONGEST_STEP = 0.3
_SMALL_STEP = 1e-3


class Aim(NamedTuple):
    """An inverse-kinematics target: the position of a point on a body, and its orientation, in each frame."""

    body: int
    point: np.ndarray  # The point on the body that should reach `positions`, in the body's own axes.
    positions: np.ndarray  # (frames, 3): the target position of `point`.
    quaternions: np.ndarray  # (frames, 4): the body's target orientation.
    position_weight: float
    turn_weight: float  # The least-squares weight of the body's orientation error, per radian.
    # An optional (body, point in that body's axes). If given, the target positions are relative to that point
    # and not to the world's origin.
    origin: tuple[int, np.ndarray] | None = None


class Poser:
    """An inverse-kinematics solver. Each `solve` starts from the pose that is in `data`.

    Args:
        scene: The robot's scene.
        driven: The IDs of the joints that have actuators.
        ranges: Joint ranges, by joint ID, that replace those in the scene.
    """

    def __init__(self, scene: Scene, driven: np.ndarray, ranges: dict[int, np.ndarray] | None = None) -> None:
        self._scene = scene
        model = self.model = copy.copy(scene.model)
        model.geom_margin[:] = model.pair_margin[:] = _NOTICED
        model.geom_gap[:] = model.pair_gap[:] = 0
        model.opt.jacobian = mujoco.mjtJacobian.mjJAC_DENSE
        for joint, limits in (ranges or {}).items():
            model.jnt_limited[joint] = True
            model.jnt_range[joint] = limits
        self._is_own = np.isin(model.geom_bodyid, scene.bodies)
        self.data = mujoco.MjData(model)
        self._usual_distances: dict[tuple[int, int], float] = {}
        self.place(scene.stance)
        # Geoms that overlap in the standing pose do so by design, so let the solver allow that much overlap.
        for contact in self._own_contacts():
            pair = contact.geom1, contact.geom2
            self._usual_distances[pair] = min(contact.dist, self._usual_distances.get(pair, GAP))

        joints = scene.joints[1:]
        hinges = joints[model.jnt_type[joints] != BALL]
        self._hinge_dofs = model.jnt_dofadr[hinges]
        self._hinge_places = model.jnt_qposadr[hinges]
        self._ranges = np.where(model.jnt_limited[hinges, None], model.jnt_range[hinges], [-np.inf, np.inf])
        self._joint_dofs = scene.in_qvel[6:]
        # Inverse kinematics leaves alone the passive joints with springs, and anything that is not part of
        # the robot.
        couplings = model.eq_type == mujoco.mjtEq.mjEQ_JOINT
        movable = [*driven, *model.eq_obj1id[couplings], *model.eq_obj2id[couplings]]
        springs = np.setdiff1d(joints[model.jnt_stiffness[joints] > 0], movable)
        self.free_dofs = scene.in_qvel[~np.isin(model.dof_jntid[scene.in_qvel], springs)]

    def place(self, qpos: np.ndarray) -> None:
        """Set the pose, and update the kinematics, contacts and constraints."""
        self.data.qpos = qpos
        for stage in mujoco.mj_kinematics, mujoco.mj_comPos, mujoco.mj_tendon, mujoco.mj_collision:
            stage(self.model, self.data)
        if self.model.neq:
            mujoco.mj_makeConstraint(self.model, self.data)

    def solve(self, aims: list[Aim], frame: int, steps: int, reach: np.ndarray | None = None) -> np.ndarray:
        """Return the qpos that comes closest to the aims.

        Args:
            aims: The targets.
            frame: The frame of the aims to solve for.
            steps: The most iterations to take.
            reach: If given, the furthest that each hinge may move from the current pose, (nv,), in radians.
        """
        model = self.model
        start = self.data.qpos.copy()
        low, high = self._ranges.T
        if reach is not None:
            low = np.maximum(low, start[self._hinge_places] - reach[self._hinge_dofs])
            high = np.minimum(high, start[self._hinge_places] + reach[self._hinge_dofs])
        free = self.free_dofs
        for _ in range(steps):
            qpos = self.data.qpos.copy()
            terms = [term for aim in aims for term in self._towards(aim, frame)]
            terms += [self._closed(), self._near(self._scene.stance, _STANCE_WEIGHT)]
            if reach is not None:
                terms.append(self._near(start, _LAST_POSE_WEIGHT))
            jacobian = np.vstack([rows for rows, _ in terms])[:, free]
            wanted = np.concatenate([change for _, change in terms])
            bounds = np.tile([[-_LONGEST_STEP], [_LONGEST_STEP]], model.nv)
            bounds[:, self._hinge_dofs] = np.clip(
                [low - 1e-9, high] - qpos[self._hinge_places], -_LONGEST_STEP, _LONGEST_STEP
            )
            apart, least = self._apart()
            step = np.zeros(model.nv)
            step[free] = _least_squares(jacobian, wanted, bounds[:, free], apart[:, free], least)
            mujoco.mj_integratePos(model, qpos, step, 1)
            self.place(qpos)
            if np.abs(step).max() < _SMALL_STEP:
                break
        return self.data.qpos.copy()

    def miss(self, aim: Aim, frame: int) -> np.ndarray:
        """Return the vector from the aim's point to its target position in `frame`."""
        origin = self._in_the_world(*aim.origin) if aim.origin else 0
        return origin + aim.positions[frame] - self._in_the_world(aim.body, aim.point)

    def deepest_overlap(self) -> tuple[float, str]:
        """Return the worst self-penetration in metres, beyond that of the stance, and the bodies' names."""
        found = [(0.0, "")]
        for contact in self._own_contacts():
            usual = min(self._usual_distances.get((contact.geom1, contact.geom2), 0), 0)
            names = [self.model.body(body).name for body in self.model.geom_bodyid[contact.geom]]
            found.append((usual - contact.dist, " and ".join(names)))
        return max(found)

    def widest_opening(self) -> tuple[float, str]:
        """Return the largest violation of an equality constraint, and that constraint's name or number."""
        rows = self._equality_rows()
        if not len(rows):
            return 0.0, ""
        ids = self.data.efc_id[rows]
        widths = np.sqrt(np.bincount(ids, self.data.efc_pos[rows] ** 2))
        return float(widths.max()), self.model.equality(widths.argmax()).name or str(widths.argmax())

    def _towards(self, aim: Aim, frame: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return an aim's least-squares terms, each a weighted Jacobian and the desired change."""
        shifts, turns = self._jacobians(aim.body, self._in_the_world(aim.body, aim.point))
        if aim.origin:
            shifts -= self._jacobians(aim.origin[0], self._in_the_world(*aim.origin))[0]
        terms = [(aim.position_weight * shifts, aim.position_weight * self.miss(aim, frame))]
        if aim.turn_weight:
            turn = rotations.product(aim.quaternions[frame], rotations.inverse(self.data.xquat[aim.body]))
            terms.append((aim.turn_weight * turns, aim.turn_weight * rotations.to_vector(turn)))
        return terms

    def _apart(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the Jacobian of the distances between nearby geoms, and how much each must at least grow."""
        contacts = self._own_contacts()
        jacobian = np.empty((len(contacts), self.model.nv))
        least = np.empty(len(contacts))
        for row, contact in enumerate(contacts):
            one, other = (
                self._jacobians(body, contact.pos)[0] for body in self.model.geom_bodyid[contact.geom]
            )
            jacobian[row] = contact.frame[:3] @ (other - one)
            least[row] = self._usual_distances.get((contact.geom1, contact.geom2), GAP) - contact.dist
        return _APART_WEIGHT * jacobian, _APART_WEIGHT * least

    def _closed(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the least-squares term that keeps the equality constraints satisfied."""
        rows = self._equality_rows()
        jacobian = self.data.efc_J.reshape(-1, self.model.nv)[rows]
        return _LOOP_WEIGHT * jacobian, -_LOOP_WEIGHT * self.data.efc_pos[rows]

    def _near(self, qpos: np.ndarray, weight: float) -> tuple[np.ndarray, np.ndarray]:
        change = np.empty(self.model.nv)
        mujoco.mj_differentiatePos(self.model, change, 1, self.data.qpos, qpos)
        return weight * np.eye(self.model.nv)[self._joint_dofs], weight * change[self._joint_dofs]

    def _equality_rows(self) -> np.ndarray:
        return np.flatnonzero(self.data.efc_type == mujoco.mjtConstraint.mjCNSTR_EQUALITY)

    def _own_contacts(self) -> list[Any]:
        contacts = self.data.contact
        return [contacts[index] for index in np.flatnonzero(self._is_own[contacts.geom].all(1))]

    def _in_the_world(self, body: int, point: np.ndarray) -> np.ndarray:
        return self.data.xpos[body] + self.data.xmat[body].reshape(3, 3) @ point

    def _jacobians(self, body: int, point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        shifts, turns = np.empty((2, 3, self.model.nv))
        mujoco.mj_jac(self.model, self.data, shifts, turns, point, body)
        return shifts, turns


def in_own_axes(data: Any, body: int, point: np.ndarray) -> np.ndarray:
    """Express a point of the world in the frame of `body`, at the pose that is in `data`."""
    return (point - data.xpos[body]) @ data.xmat[body].reshape(3, 3)


def _least_squares(
    matrix: np.ndarray, wanted: np.ndarray, bounds: np.ndarray, one_sided: np.ndarray, least: np.ndarray
) -> np.ndarray:
    """Return the x within `bounds` that best meets `matrix @ x = wanted` and `one_sided @ x >= least`.

    Each inequality gets a non-negative slack variable, which makes the problem a box-constrained QP.
    """
    extra = len(least)
    size = matrix.shape[1] + extra
    whole = np.block([[matrix, np.zeros((len(matrix), extra))], [one_sided, -np.eye(extra)]])
    hessian = whole.T @ whole + np.diag(np.repeat([_DAMPING, 1e-9], [size - extra, extra]))
    low, high = np.hstack([bounds, np.tile([[0], [1e6]], extra)])
    result = np.append(np.zeros(size - extra), np.maximum(-least, 0))
    mujoco.mju_boxQP(
        result, np.zeros((size, size + 7)), None, hessian, -np.append(wanted, least) @ whole, low, high
    )
    return result[: size - extra]
