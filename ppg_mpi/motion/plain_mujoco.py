"""Run a robot's exported policy in its scene, with only MuJoCo, NumPy and ONNX Runtime.

    ppg-mpi export runs/walk --out walk.onnx
    python plain_mujoco.py scene.xml walk.onnx --push 0.5

This script reads everything about the policy from the ONNX file's metadata. It does not need ppg_mpi, so
you can copy it as the starting point of your own controller. `ppg-mpi deploy` uses these same classes. Units
are metres, seconds and radians, Z is up, and quaternions are (w, x, y, z).
"""

import argparse
import json
from collections.abc import Callable
from typing import Any

import mujoco
import numpy as np
import onnxruntime

FORMAT = 1
UP = np.array([0, 0, 1.0])
# The robot has fallen if its root body is below this fraction of its height in the reference pose.
LOWEST_ROOT = 0.5
WIDEST_TILT = np.radians(60)  # The robot has fallen if its root body tilts this far from the reference pose.
SECONDS_PER_COMMAND = 5.0
# The robot's largest random speed at the start of an episode, in m/s along each horizontal axis.
START_SPEED = 0.2
Metadata = dict[str, Any]


class Policy:
    """An exported policy, with its recurrent state and its last action.

    Args:
        path: An ONNX file that `ppg-mpi export` wrote from a robot's run.

    Attributes:
        metadata: The file's metadata entries, decoded from JSON.
        last_action: The most recent action, of shape (driven joints,).

    Raises:
        ValueError: The file has no controller metadata in the format that this script reads.
    """

    def __init__(self, path: str) -> None:
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(path, settings, providers=["CPUExecutionProvider"])
        entries = self._session.get_modelmeta().custom_metadata_map
        if entries.get("controller_format") != str(FORMAT):
            raise ValueError(f"{path} does not describe a robot's controller in format {FORMAT}")
        self.metadata: Metadata = {name: json.loads(text) for name, text in entries.items()}
        self.reset()

    def reset(self) -> None:
        """Set the last action and the recurrent state to zero. Call this at the start of each episode."""
        self.last_action = np.zeros(len(self.metadata["joint_names"]))
        self._recurrent_state = {
            one.name: np.zeros((1, one.shape[1]), np.float32)
            for one in self._session.get_inputs()
            if one.name == "state"
        }

    def inputs(self, values: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Assemble the network's inputs from named values, in the layout that the metadata gives.

        Args:
            values: One-dimensional arrays by name, as for `act`.

        Returns:
            For each input of the network except the recurrent state, a float32 array of shape (1, size).
        """
        values = values | {"last_action": self.last_action}
        return {
            name: np.concatenate([values[part] for part, _ in parts], dtype=np.float32)[None]
            for name, parts in self.metadata["inputs"].items()
        }

    def act(self, values: dict[str, np.ndarray]) -> np.ndarray:
        """Run the policy for one control step.

        Args:
            values: The entries of `Robot.measure()` and of the task's `observe(time)`, in one dict.

        Returns:
            The action, of shape (driven joints,). The joints' PD targets are `task.targets(time) +
            metadata["action_scale"] * action`.
        """
        actions, *state = self._session.run(None, self.inputs(values) | self._recurrent_state)
        self._recurrent_state = dict(zip(self._recurrent_state, state, strict=True))
        self.last_action = actions[0]
        return self.last_action


class Robot:
    """A simulated robot: its sensors, and a PD controller that acts through the scene's own actuators.

    Args:
        model: The scene's MjModel. The stiffness and damping of the joints in `metadata["springs_as_gains"]`
            are set to zero in it.
        metadata: The policy's metadata.
        floor_height: The Z coordinate of the floor, in metres.

    Attributes:
        data: The simulation's MjData.
        angles: The indices in qpos of the driven joints, in the order of the policy's actions.
        rates: The indices in qvel of the driven joints.
        position: The indices in qpos of the root's position.
        quaternion: The indices in qpos of the root's orientation.
        linear: The indices in qvel of the root's linear velocity.
        angular: The indices in qvel of the root's angular velocity.
        has_the_servos: Whether the scene's actuators are servos with the policy's gains.

    Raises:
        ValueError: The scene lacks a joint or an actuator that the policy needs, or a free root joint.
    """

    def __init__(self, model: Any, metadata: Metadata, floor_height: float = 0.0) -> None:
        self.model = model
        self.data = mujoco.MjData(model)
        self.floor_height = floor_height
        self._metadata = metadata
        joints = [_joint(model, name) for name in metadata["joint_names"]]
        self.angles = model.jnt_qposadr[joints]
        self.rates = model.jnt_dofadr[joints]
        self.root = model.body_rootid[model.jnt_bodyid[joints[0]]]
        free = model.body_jntadr[self.root]
        if free < 0 or model.jnt_type[free] != mujoco.mjtJoint.mjJNT_FREE:
            raise ValueError("the robot's root has no free joint, so its body needs a <freejoint/>")
        self.position = model.jnt_qposadr[free] + np.arange(3)
        self.quaternion = model.jnt_qposadr[free] + np.arange(3, 7)
        self.linear = model.jnt_dofadr[free] + np.arange(3)
        self.angular = model.jnt_dofadr[free] + np.arange(3, 6)
        # Find the qpos indices of a pose in the ONNX metadata, which holds the root and every joint, even
        # passive ones.
        sizes = {int(mujoco.mjtJoint.mjJNT_FREE): 7, int(mujoco.mjtJoint.mjJNT_BALL): 4}
        posed = [free, *(_joint(model, name) for name in metadata["pose_joint_names"])]
        self.in_pose = np.concatenate(
            [model.jnt_qposadr[one] + np.arange(sizes.get(int(model.jnt_type[one]), 1)) for one in posed]
        )
        self._is_own = model.body_rootid[model.geom_bodyid] == self.root
        # Zero the stiffness and damping of joints where training used them as PD gains, so they do not also
        # act as springs.
        for name in metadata["springs_as_gains"]:
            joint = _joint(model, name)
            model.jnt_stiffness[joint] = model.dof_damping[model.jnt_dofadr[joint]] = 0
        self._find_the_actuators()

    def _find_the_actuators(self) -> None:
        model = self.model
        data = self.data
        mujoco.mj_forward(model, data)
        moments = np.zeros((model.nout, model.nv))
        mujoco.mju_sparse2dense(
            moments, data.actuator_moment, data.moment_rownnz, data.moment_rowadr, data.moment_colind
        )
        gears = moments[model.actuator_outadr][:, self.rates]
        is_affine = model.actuator_biastype == mujoco.mjtBias.mjBIAS_AFFINE
        biases = model.actuator_biasprm[:, :3] * is_affine[:, None]
        is_motor = model.actuator_biastype == mujoco.mjtBias.mjBIAS_NONE
        has_a_gain = (model.actuator_gaintype == mujoco.mjtGain.mjGAIN_FIXED) & (
            model.actuator_gainprm[:, 0] != 0
        )
        used = np.flatnonzero(gears.any(1) & has_a_gain & (is_motor | (biases[:, 1] < 0)))
        self._controls = model.actuator_ctrladr[used]
        self._filters = model.actuator_actadr[used]
        self._gears = gears[used]
        self._gains = model.actuator_gainprm[used, 0]
        self._biases = biases[used].T
        self._kp = np.array(self._metadata["kp"])
        self._kd = np.array(self._metadata["kd"])
        if (lacking := ~self._gears.any(0) & (self._kp > 0)).any():
            raise ValueError(
                f"the joint {self._metadata['joint_names'][lacking.argmax()]} has no position servo or "
                "motor, and the policy needs one to drive it"
            )
        self.has_the_servos = np.allclose(-self._biases[1:] @ self._gears**2, [self._kp, self._kd], rtol=1e-4)
        self._forces_per_torque = np.linalg.pinv(self._gears.T)
        self._target_range = _ranges(self._metadata["target_range"])
        self._torque_range = _ranges(self._metadata["torque_range"])

    def place(self, qpos: np.ndarray, qvel: np.ndarray) -> None:
        """Reset the simulation to a state, and raise the robot if it would intersect the floor.

        Args:
            qpos: The whole scene's positions, of shape (model.nq,).
            qvel: The whole scene's velocities, of shape (model.nv,).
        """
        data = self.data
        mujoco.mj_resetData(self.model, data)
        data.qpos = qpos
        data.qvel = qvel
        mujoco.mj_forward(self.model, data)
        with_the_rest = self._is_own[data.contact.geom].sum(1) == 1
        data.qpos[self.position[2]] += 0.001 - data.contact.dist[with_the_rest].min(initial=0.001)
        self._aim(qpos[self.angles])
        has_filter = self._filters >= 0
        data.act[self._filters[has_filter]] = data.ctrl[self._controls[has_filter]]

    def measure(self) -> dict[str, np.ndarray]:
        """Return what the robot's IMU and joint encoders read.

        Returns:
            A dict with `gravity` (3,), the downward unit vector in the root's axes; `angular_velocity` (3,),
            in rad/s in the root's axes; `joint_positions` (driven joints,), in radians; and
            `joint_velocities` (driven joints,), in rad/s.
        """
        data = self.data
        return {
            "gravity": in_axes_of(data.qpos[self.quaternion], -UP),
            "angular_velocity": data.qvel[self.angular],
            "joint_positions": data.qpos[self.angles],
            "joint_velocities": data.qvel[self.rates],
        }

    def drive(self, targets: np.ndarray, until: float) -> None:
        """Step the simulation while the PD controller pulls the joints towards their targets.

        Args:
            targets: The target positions in radians, of shape (driven joints,).
            until: The simulation time at which to stop, in seconds since `place`.
        """
        for _ in range(round((until - self.data.time) / self.model.opt.timestep)):
            self._aim(targets)
            mujoco.mj_step(self.model, self.data)

    def _aim(self, targets: np.ndarray) -> None:
        data = self.data
        offset, spring, damper = self._biases
        if self.has_the_servos:
            data.ctrl[self._controls] = -(offset + spring * (self._gears @ targets)) / self._gains
            return
        # Compute the PD torques ourselves, and choose the actuator controls that produce them. For a servo
        # with other gains, that means subtracting the force of its own spring and damper.
        angles = data.qpos[self.angles]
        rates = data.qvel[self.rates]
        torques = self._kp * (targets.clip(*self._target_range) - angles) - self._kd * rates
        forces = self._forces_per_torque @ torques.clip(*self._torque_range)
        own = offset + spring * (self._gears @ angles) + damper * (self._gears @ rates)
        data.ctrl[self._controls] = (forces - own) / self._gains

    def has_fallen(self, wanted: np.ndarray, fall_bodies: list[str]) -> bool:
        """Return whether the robot is too low, tilts too far, touches the ground wrongly, or has diverged.

        Args:
            wanted: The reference qpos, (model.nq,), with which the root's height and tilt are compared.
            fall_bodies: The names of the bodies that must not touch the ground.
        """
        model = self.model
        data = self.data
        height, wanted_height = (one[self.position[2]] - self.floor_height for one in (data.qpos, wanted))
        up, wanted_up = (in_axes_of(one[self.quaternion], UP) for one in (data.qpos, wanted))
        bodies = model.geom_bodyid[data.contact.geom[data.contact.dist <= 0]]
        on_the_ground = {model.body(one).name for one in bodies[(model.body_weldid[bodies] == 0).any(1)].flat}
        is_down = height < LOWEST_ROOT * wanted_height or up @ wanted_up < np.cos(WIDEST_TILT)
        blew_up = data.warning[mujoco.mjtWarning.mjWARN_BADQACC].number > 0
        return bool(is_down or blew_up or on_the_ground & set(fall_bodies))


class Clip:
    """The task of tracking one of the motion clips that are stored in the metadata.

    The methods' `time` is in seconds since the start of the episode.

    Args:
        robot: The robot that follows the clip.
        metadata: The policy's metadata.
        index: The clip's index in `metadata["clips"]`.
    """

    def __init__(self, robot: Robot, metadata: Metadata, index: int) -> None:
        self._robot = robot
        self._metadata = metadata
        clip = self._clip = metadata["clips"][index]
        self.fall_bodies = clip["fall_bodies"]
        self._poses = np.tile(robot.model.qpos0, (len(clip["qpos"]), 1))
        self._poses[:, robot.in_pose] = clip["qpos"]
        self._poses[:, robot.position[2]] += robot.floor_height
        self._duration = (len(self._poses) - 1) / clip["fps"]
        # Each frame's velocity is the finite difference from its pose to the next frame's.
        self._velocities = np.zeros((len(self._poses) - 1, robot.model.nv))
        for velocity, pose, after in zip(self._velocities, self._poses, self._poses[1:], strict=False):
            mujoco.mj_differentiatePos(robot.model, velocity, 1 / clip["fps"], pose, after)
        self.start = 0.0

    def begin(self, rng: np.random.Generator) -> float:
        """Place the robot at a random time of the clip: anywhere in a loop, or else in the first half.

        Returns:
            The seconds until the clip ends, which is infinity for a loop.
        """
        self.start = rng.uniform(0, self._duration if self._clip["loop"] else self._duration / 2)
        self._robot.place(*self.at(0))
        return np.inf if self._clip["loop"] else self._duration - self.start

    def at(self, time: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the reference's qpos (model.nq,) and qvel (model.nv,) at `time`."""
        robot = self._robot
        time += self.start
        cycles, within = (
            divmod(time, self._duration) if self._clip["loop"] else (0, min(time, self._duration))
        )
        last = len(self._velocities) - 1
        frame = min(int(within * self._clip["fps"]), last)
        share = within * self._clip["fps"] - frame
        qpos = self._poses[frame].copy()
        mujoco.mj_integratePos(robot.model, qpos, self._velocities[frame], share / self._clip["fps"])
        qvel = (1 - share) * self._velocities[frame] + share * self._velocities[min(frame + 1, last)]
        if time >= self._duration and not self._clip["loop"]:
            qvel[:] = 0
        turn = about_z(cycles * self._clip["turn_per_loop"])
        qpos[robot.quaternion] = product(turn, qpos[robot.quaternion])
        qvel[robot.linear] = in_axes_of(turn * [1, -1, -1, -1], qvel[robot.linear])
        return qpos, qvel

    def wanted(self, time: float) -> np.ndarray:
        """Return the reference's qpos at `time`, for `Robot.has_fallen`."""
        return self.at(time)[0]

    def observe(self, time: float) -> dict[str, np.ndarray]:
        """Return the named values that describe the current and upcoming reference, for `Policy.act`."""
        robot = self._robot
        own = robot.data.qpos
        values = {"reference_joint_velocities": self.at(time)[1][robot.rates]}
        for index, seconds in enumerate(self._metadata["ahead_seconds"]):
            qpos, qvel = self.at(time + seconds)
            turn = np.empty(3)
            mujoco.mju_subQuat(turn, qpos[robot.quaternion], own[robot.quaternion])
            values |= {
                f"root_turn_{index}": turn,
                f"joint_errors_{index}": qpos[robot.angles] - own[robot.angles],
                f"reference_height_{index}": qpos[robot.position[2:]] - robot.floor_height,
                f"reference_linear_velocity_{index}": in_axes_of(qpos[robot.quaternion], qvel[robot.linear]),
                f"reference_angular_velocity_{index}": qvel[robot.angular],
            }
        return values

    def targets(self, time: float) -> np.ndarray:
        """Return the PD targets for an action of zero, (driven joints,), in radians.

        The targets are the reference pose in the middle of the control step, moved ahead to make up for each
        servo's lag.
        """
        qpos, qvel = self.at(time + 0.5 / self._metadata["control_hz"])
        return qpos[self._robot.angles] + self._metadata["lead_seconds"] * qvel[self._robot.rates]


class Commands:
    """The task of following a velocity command.

    The methods' `time` is in seconds since the start of the episode.

    Args:
        robot: The robot that follows the commands.
        metadata: The policy's metadata.

    Attributes:
        command: Set this to steer the robot: m/s forward, m/s to the left, and rad/s of turning to the left.
            While it is None, a random command is drawn every SECONDS_PER_COMMAND seconds.
    """

    def __init__(self, robot: Robot, metadata: Metadata) -> None:
        self._robot = robot
        self._metadata = metadata
        self._gait = metadata["gait"]
        self.fall_bodies = metadata["fall_bodies"]
        self.command: np.ndarray | None = None
        self._stance = robot.model.qpos0.copy()
        self._stance[robot.in_pose] = metadata["stance"]
        self._stance[robot.position[2]] += robot.floor_height
        self._seed = 0
        # The smoothed command that the gait follows, and then how high the feet lift, from 0 to 1.
        self._pace = np.zeros(4)

    def begin(self, rng: np.random.Generator) -> float:
        """Stand the robot up with a small random velocity.

        Return the task's time limit, which is infinity.
        """
        self._seed = int(rng.integers(2**31))
        self._pace = np.zeros(4)
        qvel = np.zeros(self._robot.model.nv)
        qvel[self._robot.linear[:2]] = rng.uniform(-START_SPEED, START_SPEED, 2)
        self._robot.place(self._stance, qvel)
        return np.inf

    def command_at(self, time: float) -> np.ndarray:
        """Return the command, of shape (3,), that is in force at `time`."""
        if self.command is not None:
            return np.asarray(self.command, float)
        rng = np.random.default_rng([self._seed, int(time // SECONDS_PER_COMMAND)])
        return rng.uniform(-1, 1, 3) * self._metadata["top_speeds"]

    def wanted(self, time: float) -> np.ndarray:
        """Return the standing qpos, for `Robot.has_fallen`."""
        return self._stance

    def observe(self, time: float) -> dict[str, np.ndarray]:
        """Return the `command` (3,), and the gait's `pace` (4,) and `clock` (2,), for `Policy.act`."""
        angle = 2 * np.pi * self._gait["hz"] * time
        clock = np.array([np.sin(angle), np.cos(angle)]) * self._pace[3]
        return {"command": self.command_at(time), "pace": self._pace, "clock": clock}

    def targets(self, time: float) -> np.ndarray:
        """Return the PD targets for an action of zero, (driven joints,): the reference gait, in radians.

        Call this once in each control step, after `observe`, because it moves the pace towards the command.
        """
        hz = self._metadata["control_hz"]
        now = self._pose(time)
        command = self.command_at(time)
        wanted = np.append(command, 1) * (np.abs(command).max() >= self._gait["slowest_command"])
        most = np.array(self._gait["pace_rates"]) / hz
        self._pace = self._pace + (wanted - self._pace).clip(-most, most)
        after = self._pose(time + 1 / hz)
        return (now + after) / 2 + self._metadata["lead_seconds"] * (after - now) * hz

    def _pose(self, time: float) -> np.ndarray:
        phases = (self._gait["hz"] * time + np.array(self._gait["phases"])) % 1
        lifts = self._pace[3] * np.maximum(np.sin(2 * np.pi * phases), 0) ** 2 * self._gait["lifts"]
        swing = -0.5 - 2 * phases + 24 * phases**2 - 32 * phases**3
        ahead = np.where(phases < 0.5, swing, 1.5 - 2 * phases)
        return self._stance[self._robot.angles] + lifts + ahead * (self._gait["strides"] @ self._pace[:3])


def play(
    policy: Policy,
    robot: Robot,
    task: Any,
    seconds: float,
    rng: np.random.Generator,
    push: float = 0.0,
    watch: Callable[[float], None] = lambda time: None,
) -> bool:
    """Run one episode.

    Args:
        policy: The policy, which is reset first.
        robot: The robot to control.
        task: A `Clip` or `Commands`.
        seconds: The longest that the episode may last.
        rng: The source of the random start, commands and pushes.
        push: Once a second, the root's velocity jumps by this many m/s in a random horizontal direction.
        watch: Called after each control step with the episode's time in seconds.

    Returns:
        Whether the robot fell.
    """
    hz = policy.metadata["control_hz"]
    policy.reset()
    steps = int(np.ceil(min(seconds, task.begin(rng)) * hz))
    push_at = rng.integers(hz)
    for step in range(steps):
        action = policy.act(robot.measure() | task.observe(step / hz))
        if step % hz == push_at:
            angle = rng.uniform(0, 2 * np.pi)
            robot.data.qvel[robot.linear[:2]] += push * np.array([np.cos(angle), np.sin(angle)])
        robot.drive(task.targets(step / hz) + policy.metadata["action_scale"] * action, (step + 1) / hz)
        watch((step + 1) / hz)
        if robot.has_fallen(task.wanted((step + 1) / hz), task.fall_bodies):
            return True
    return False


def tasks_of(robot: Robot, metadata: Metadata) -> list[Any]:
    """Return the tasks that the policy trained on: one `Commands`, or one `Clip` per motion clip."""
    if metadata["task"] == "velocity":
        return [Commands(robot, metadata)]
    return [Clip(robot, metadata, index) for index in range(len(metadata["clips"]))]


def in_axes_of(quaternion: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """Express a world vector (3,) in the axes of a body whose orientation is `quaternion` (4,)."""
    result = np.empty(3)
    mujoco.mju_rotVecQuat(result, vector, quaternion * [1, -1, -1, -1])
    return result


def product(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Return the quaternion product: the rotation `other`, followed by `one`."""
    result = np.empty(4)
    mujoco.mju_mulQuat(result, one, other)
    return result


def about_z(angle: float) -> np.ndarray:
    """Return the quaternion that rotates about Z by `angle` radians."""
    return np.array([np.cos(angle / 2), 0, 0, np.sin(angle / 2)])


def _joint(model: Any, name: str) -> int:
    """Return the ID of the joint with this name. A joint without a name is called "unnamed joint ID"."""
    names = [model.joint(joint).name or f"unnamed joint {joint}" for joint in range(model.njnt)]
    if name not in names:
        raise ValueError(f"the scene has no joint {name}, which the policy's robot has")
    return names.index(name)


def _ranges(pairs: list[list[float | None]]) -> np.ndarray:
    """Convert JSON pairs, with null for no bound, to an array (2, joints) of lower and upper bounds."""
    bounds = np.array(pairs, float)
    return np.where(np.isnan(bounds), [-np.inf, np.inf], bounds).T


def load_scene(path: str) -> Any:
    """Compile an MJCF file to an MjModel. Add a floor at Z = 0 and joint motors if the file has none."""
    spec = mujoco.MjSpec.from_file(path)
    if not spec.worldbody.geoms:
        spec.worldbody.add_geom(
            type=mujoco.mjtGeom.mjGEOM_PLANE, size=[0, 0, 1], contype=-1, conaffinity=-1, condim=3
        )
    if not spec.actuators:
        for joint in spec.joints:
            if joint.type != mujoco.mjtJoint.mjJNT_FREE:
                spec.add_actuator(target=joint.name, trntype=mujoco.mjtTrn.mjTRN_JOINT).set_to_motor()
    return spec.compile()


def main(argv: list[str] | None = None) -> None:
    """Run the episodes that the command line asks for, and print how often the robot fell."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("scene", help="the robot's MJCF file")
    parser.add_argument("policy", help="the ONNX file that ppg-mpi export wrote")
    parser.add_argument("--push", type=float, default=0, help="push the robot by this many m/s once a second")
    parser.add_argument("--episodes", type=int, default=20, help="how many episodes to run (default: 20)")
    flags = parser.parse_args(argv)
    policy = Policy(flags.policy)
    robot = Robot(load_scene(flags.scene), policy.metadata)
    tasks = tasks_of(robot, policy.metadata)
    falls = 0
    for episode in range(flags.episodes):
        falls += play(
            policy, robot, tasks[episode % len(tasks)], 20, np.random.default_rng(episode), flags.push
        )
    print(f"The robot fell in {falls} of {flags.episodes} episodes.")


if __name__ == "__main__":
    main()
