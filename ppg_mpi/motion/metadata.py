"""Builds the ONNX metadata that a controller needs to run a robot's exported policy."""

import json
from typing import Any

import numpy as np

from ppg_mpi.envs.mimic.options import Options
from ppg_mpi.errors import InputError
from ppg_mpi.motion import qpos, senses
from ppg_mpi.motion.clip import Clip, shared_clip
from ppg_mpi.motion.gait import PACE_RATES, SLOWEST_COMMAND
from ppg_mpi.motion.locomotion import AroundTheGait
from ppg_mpi.motion.robot import Robot
from ppg_mpi.motion.targets import Offsets

FORMAT = 1
Layout = list[tuple[str, int]]  # The names and sizes of the values that make up one input of the network.


def controller_metadata(options: Options, input_names: list[str]) -> dict[str, str]:
    """Return the metadata's entries, each encoded as JSON.

    Args:
        options: The options of the task that the policy trained on.
        input_names: The names of the exported network's inputs.

    Raises:
        InputError: A controller could not run this policy. The message is a clause that says why.
    """
    clip = shared_clip(options)
    robot = clip.character
    if not isinstance(robot, Robot):
        raise InputError(
            "the run's character is not a robot. To deploy a policy, train with an MJCF or URDF file as "
            "character"
        )
    if (
        options.observation != "sensors"
        or options.actions != "offset"
        or options.goal in ("heading", "target")
    ):
        raise InputError(
            "a deployable policy needs observation=sensors, actions=offset, and no heading or target as its "
            "goal. Train again with those options"
        )
    if not np.isin(clip.driven, robot.rates).all():
        raise InputError(
            "the policy drives a ball joint, and only hinges and slides can be deployed. Replace it with "
            "hinges in the robot's file, and train again"
        )
    count = len(clip.driven)
    sensors = [("gravity", 3), ("angular_velocity", 3)]
    sensors += [(name, count) for name in ("joint_positions", "joint_velocities", "last_action")]
    layouts, task = _commands(clip, robot, options) if clip.gait else _tracking(clip, robot)
    layouts["obs/sensors"] = sensors
    if unknown := [name for name in input_names if name not in (*layouts, "state")]:
        raise InputError(
            f"the policy sees {unknown[0]}, which a robot cannot measure. Train again without that part in "
            "the policy's observation"
        )
    entries = {"controller_format": FORMAT, "control_hz": clip.control_hz} | _joints(clip, robot, options)
    entries |= {"inputs": {name: layouts[name] for name in input_names if name in layouts}} | task
    return {
        name: json.dumps(value, default=_as_lists, separators=(",", ":")) for name, value in entries.items()
    }


def _joints(clip: Clip, robot: Robot, options: Options) -> dict[str, Any]:
    driven = robot.owners[clip.driven]
    joints = [robot.joints[index] for index in driven]
    unlimited = np.tile([-np.inf, np.inf], (len(joints), 1))
    if clip.robot:
        torques = robot.actuators.torque_ranges
        targets = robot.actuators.target_ranges
    else:
        torques = np.outer([joint.torque_limit for joint in joints], [-1, 1])
        targets = unlimited
    model = robot.scene.model
    in_our_model = [clip.model.joint(joint.name if clip.robot else joint.name_in_model) for joint in joints]
    return {
        "joint_names": [joint.name for joint in joints],
        "pose_joint_names": [model.joint(joint).name for joint in robot.scene.joints[1:]],
        "kp": clip.gains[driven, 0],
        "kd": clip.gains[driven, 1],
        "springs_as_gains": [
            joint.name
            for joint, ours in zip(joints, in_our_model, strict=True)
            if model.joint(joint.name).stiffness[0] and not ours.stiffness[0]
        ],
        "joint_range": np.array([joint.limits or (-np.inf, np.inf) for joint in joints]),
        "target_range": targets,
        "torque_range": torques if options.torque_limits else unlimited,
    }


def _tracking(clip: Clip, robot: Robot) -> tuple[dict[str, Layout], dict[str, Any]]:
    count = len(clip.driven)
    layout = [("reference_joint_velocities", count)]
    sizes = {"root_turn": 3, "joint_errors": count, "reference_height": 1}
    sizes |= {"reference_linear_velocity": 3, "reference_angular_velocity": 3}
    for index in range(len(senses.AHEAD_SECONDS)):
        layout += [(f"{name}_{index}", size) for name, size in sizes.items()]
    offsets = Offsets(clip)
    clips = [
        {
            "name": name,
            "fps": 1 / motion.times[1],
            "loop": motion.loops,
            "turn_per_loop": motion.cycle_turn,
            "fall_bodies": _body_names(robot, falls),
            "qpos": qpos.as_qpos(motion.poses, robot).round(7),
        }
        for name, motion, falls in zip(clip.names, clip.motions.each, clip.fall_bodies, strict=True)
    ]
    return {"obs/reference": layout}, {
        "task": "track",
        "target": "reference(t + 0.5 / control_hz) + lead_seconds * its velocity + action_scale * action",
        "action_scale": offsets.scales,
        "lead_seconds": offsets.lead_seconds[clip.driven],
        "ahead_seconds": senses.AHEAD_SECONDS,
        "clips": clips,
    }


def _commands(clip: Clip, robot: Robot, options: Options) -> tuple[dict[str, Layout], dict[str, Any]]:
    gait = clip.gait
    assert gait
    targets = AroundTheGait(clip, gait, np.zeros((1, 3)), options.guide)
    return {"obs/goal": [("command", 3)], "obs/pace": [("pace", 4)], "obs/clock": [("clock", 2)]}, {
        "task": "velocity",
        "target": "the gait's mean over the step + lead_seconds * its velocity + action_scale * action",
        "action_scale": targets.scales,
        "lead_seconds": targets.lead_seconds,
        "top_speeds": options.top_speeds,
        "fall_bodies": _body_names(robot, clip.fall_bodies[0]),
        "stance": qpos.as_qpos(clip.motions.each[0].poses, robot)[0],
        "gait": {
            "pose": "stance + pace[3] * max(sin(2 pi p), 0)^2 * lifts + (-0.5 - 2 p + 24 p^2 - 32 p^3 if "
            "p < 0.5 else 1.5 - 2 p) * strides @ pace[:3], where p = (hz * t + phases) % 1",
            "pace": "starts at 0, and approaches (*command, 1) by at most pace_rates a second; it "
            "approaches 0 if the whole command is below slowest_command",
            "pace_rates": PACE_RATES,
            "hz": gait.hz,
            "slowest_command": SLOWEST_COMMAND,
            "phases": gait.phases,
            "lifts": gait.lifts * options.guide,
            "strides": gait.strides * options.guide,
        },
        "soles": {
            robot.scene.model.body(foot).name: sole for foot, sole in zip(gait.feet, gait.soles, strict=True)
        },
    }


def _body_names(robot: Robot, chosen: np.ndarray) -> list[str]:
    return sorted({robot.body_names[index] for index in np.flatnonzero(chosen)})


def _as_lists(array: np.ndarray) -> Any:
    """Convert an array to lists for JSON. JSON has no infinity, so an infinite bound becomes null."""
    return np.where(np.isinf(array), np.array(None), array).tolist()
