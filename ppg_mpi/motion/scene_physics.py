"""Simulates a batch of copies of a robot's own scene (`physics=file`), and reports their state with Y up."""

from typing import Any

import mujoco
import numpy as np

from ppg_mpi.envs.mimic.options import Options
from ppg_mpi.motion import rotations, terrain
from ppg_mpi.motion.physics import ALL, UP_TO_VELOCITIES, Bodies, Rows, Simulations
from ppg_mpi.motion.robot import Robot
from ppg_mpi.motion.scene import Scene

TO_Y_UP = np.array([[1.0, 0, 0], [0, 0, 1], [0, -1, 0]])


def scene_model(robot: Robot, gains: np.ndarray, options: Options, for_show: bool = False) -> Any:
    """Compile the robot's scene with the changes that the options ask for.

    Args:
        robot: The robot.
        gains: Each joint's Kp and Kd, (J, 2). The actuators become position servos with these gains.
        options: The task's options.
        for_show: Keep the visual geoms, for rendering.
    """
    scene = robot.scene
    spec = scene.spec.copy()
    # Drop visual-only geoms unless rendering, or their meshes would be copied for every batch of simulations.
    spec.compiler.discardvisual = not for_show
    if options.terrain:
        terrain.roughen(spec, scene, options.terrain)
    if not options.self_collision:
        _collide_only_with_the_rest(spec, scene)
    if options.armature is not None:
        for joint in scene.joints[1:]:
            spec.joint(scene.model.joint(joint).name).armature = options.armature
        for actuator in spec.actuators:
            actuator.armature = 0
    model = spec.compile()
    robot.actuators.make_servos(model, gains[robot.driven_joints])
    if not np.isclose(model.opt.timestep * options.physics_hz, 1):
        model.opt.timestep = 1 / options.physics_hz
        # MuJoCo's discrete integrator stays stable with springs and contacts that were tuned for a shorter
        # time step.
        model.opt.integrator = mujoco.mjtIntegrator.mjINT_DISCRETE
    # Turn off MuJoCo's sleeping of idle bodies, which batched simulation does not support.
    model.opt.enableflags &= ~int(mujoco.mjtEnableBit.mjENBL_SLEEP)
    if options.friction is not None:
        model.geom_friction[:, 0] = model.pair_friction[:, :2] = options.friction
    if not options.torque_limits:
        model.actuator_forcelimited[:] = model.jnt_actfrclimited[:] = False
    return model


def _collide_only_with_the_rest(spec: Any, scene: Scene) -> None:
    """Disable the robot's self-collisions, and keep its collisions with the rest of the scene."""
    own = {
        scene.model.geom(shape).name
        for shape in np.flatnonzero(np.isin(scene.model.geom_bodyid, scene.bodies))
    }
    for pair in spec.pairs:
        if {pair.geomname1, pair.geomname2} <= own:
            spec.delete(pair)
    # A collision bit that prevents self-collision: the robot's geoms have it as conaffinity, and only other
    # geoms in contype.
    bit = 1 << 30
    for shape in spec.geoms:
        if shape.contype | shape.conaffinity:
            if shape.name in own:
                shape.contype = 0
                shape.conaffinity = bit
            else:
                shape.contype |= bit


class SceneSimulations(Simulations):
    """A batch of `count` copies of a robot's scene. `roughness` is the terrain's height in metres."""

    def __init__(self, model: Any, robot: Robot, count: int, roughness: float = 0.0) -> None:
        super().__init__(model, robot, count)
        self.qpos = self._qpos  # The whole scene's qpos, (N, nq), with Z up.
        self._roughness = roughness
        self._robot = robot
        # The scene's initial MuJoCo state. Restoring it also resets loose objects and which constraints are
        # active.
        self._fresh = self.state[0].copy()
        self._floor = np.array([0, robot.scene.floor_height, 0])
        # Converting MuJoCo's root quaternion to our Y-up one multiplies it by a fixed quaternion on each
        # side. Precompute that as one 4 x 4 matrix.
        in_our_world = rotations.product(rotations.Z_TO_Y, np.eye(4))
        self._to_our_quaternion = rotations.product(in_our_world, rotations.inverse(robot.root_axes))

        actuators = robot.actuators
        gain = model.actuator_gainprm[actuators.ids, 0]
        offset, spring = model.actuator_biasprm[actuators.ids, :2].T
        # Avoid dividing by a servo gain of zero, which occurs where the `gains` option sets Kp to 0.
        gain = np.where(gain == 0, np.inf, gain)
        # The affine map from joint targets to actuator controls, chosen so that a servo gives no force at its
        # target.
        self._controls_per_target = actuators.gears.T * -spring / gain
        self._control_offsets = -offset / gain
        self._controls = model.actuator_ctrladr[actuators.ids]
        self._driven_angles = model.jnt_qposadr[actuators.joints] - self._in_qpos[0]
        filtered = actuators.ids[model.actuator_actadr[actuators.ids] >= 0]
        self._filters = model.actuator_actadr[filtered]
        self._filtered_controls = model.actuator_ctrladr[filtered]

    def _bind(self, model: Any, robot: Any) -> None:
        self._in_qpos = robot.scene.in_qpos
        self._in_qvel = robot.scene.in_qvel
        self._bodies = np.array([model.body(name).id for name in robot.body_names])
        self._derived = list(map(self._batch.bind, ("xpos", "xipos", "xmat", "cvel", "subtree_com")))

    def place(self, pose: np.ndarray, velocity: np.ndarray, rows: Rows = ALL) -> None:
        chosen = np.arange(len(self.state))[rows]
        qpos = pose.copy()
        qpos[:, :3] = (pose[:, :3] + self._floor) @ TO_Y_UP
        qpos[:, 3:7] = pose[:, 3:7] @ self._to_our_quaternion.T
        qvel = velocity.copy()
        qvel[:, :3] = velocity[:, :3] @ TO_Y_UP
        qvel[:, 3:6] = rotations.rotate(rotations.inverse(qpos[:, 3:7]), velocity[:, 3:6] @ TO_Y_UP)
        self.state[chosen] = self._fresh
        self._qpos[chosen[:, None], self._in_qpos] = qpos
        self._qvel[chosen[:, None], self._in_qvel] = qvel
        # Set each servo's target to the new pose, including the internal state of servos that filter their
        # input.
        self._ctrl[chosen[:, None], self._controls] = self._controls_for(pose)
        self._batch.bind("act")[chosen[:, None], self._filters] = self._ctrl[chosen][
            :, self._filtered_controls
        ]
        self._batch.forward(chosen, UP_TO_VELOCITIES)

    def lift(self, heights: np.ndarray, rows: Rows) -> None:
        self._qpos[rows, self._in_qpos[2]] += heights
        self._batch.forward(np.arange(len(self.state))[rows], UP_TO_VELOCITIES)

    def keep_within(self, period: float) -> None:
        """Move each robot back near the origin by multiples of `period`, over which the terrain repeats."""
        level = self._in_qpos[:2]
        shifts = period * np.round(self._qpos[:, level] / period)
        if len(rows := np.flatnonzero(shifts.any(1))):
            self._qpos[:, level] -= shifts
            self._batch.forward(rows, UP_TO_VELOCITIES)

    def push(self, velocities: np.ndarray) -> None:
        self._qvel[:, self._in_qvel[:3]] += velocities @ TO_Y_UP

    def bodies(self, rows: Rows = ALL) -> Bodies:
        joints, centers, axes, twists, centers_of_mass = (array[rows] for array in self._derived)
        centers = centers[:, self._bodies]
        twists = twists[:, self._bodies]
        angular = twists[..., :3]
        linear = twists[..., 3:] + rotations.cross(angular, centers - centers_of_mass[:, self._bodies[:1]])
        pose = self._qpos[rows][:, self._in_qpos]
        pose[:, :3] = _y_up(pose[:, :3]) - self._floor
        pose[:, 3:7] = pose[:, 3:7] @ self._to_our_quaternion
        velocity = self._qvel[rows][:, self._in_qvel]
        velocity[:, :3] = _y_up(velocity[:, :3])
        velocity[:, 3:6] = _y_up(angular[:, 0])
        axes = axes[:, self._bodies].reshape(*centers.shape, 3)
        return Bodies(
            pose,
            velocity,
            _y_up(joints[:, self._bodies]) - self._floor,
            _y_up(centers) - self._floor,
            _y_up(axes.swapaxes(2, 3)).swapaxes(2, 3),
            _y_up(linear),
            _y_up(angular),
        )

    def clearance(self, rows: Rows = ALL) -> np.ndarray:
        _, centers, axes, _, _ = self._derived
        heights = centers[rows][:, self._bodies, 2] - self._floor[1]
        if self._roughness:
            heights -= terrain.ground_heights(_y_up(centers[rows][:, self._bodies]), self._roughness)
        return self._robot.clearance(heights, axes[rows][:, self._bodies, 6:9])

    def _aim(self, targets: np.ndarray) -> None:
        self._ctrl[:, self._controls] = self._controls_for(targets)

    def _controls_for(self, targets: np.ndarray) -> np.ndarray:
        return targets[:, self._driven_angles] @ self._controls_per_target + self._control_offsets


def _y_up(vectors: np.ndarray) -> np.ndarray:
    result = np.empty(vectors.shape)
    result[..., 0] = vectors[..., 0]
    result[..., 1] = vectors[..., 2]
    np.negative(vectors[..., 1], out=result[..., 2])
    return result
