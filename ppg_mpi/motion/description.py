"""The run summary's line about a robot: what its file lacks, and what the simulation adds."""

import numpy as np

from ppg_mpi.envs.mimic.options import Options
from ppg_mpi.motion.robot import Robot

_MOST_NAMES = 12


def describe_robot(robot: Robot, gains: np.ndarray, options: Options) -> str:
    """Return facts about the robot's simulation, separated by semicolons. `gains` is (J, 2)."""
    if options.physics != "file":
        unlimited = [
            one.name
            for one, (kp, _) in zip(robot.joints, gains, strict=True)
            if kp and np.isinf(one.torque_limit)
        ]
        start = "simplified, so a policy may fail in the file's own scene"
        return "; ".join([start, *_naming("no torque limit on", unlimited, robot.names)])
    scene = robot.scene
    actuators = robot.actuators
    names = np.array([robot.names[joint] for joint in robot.driven_joints])
    own = actuators.gains()
    is_unchanged = (gains[robot.driven_joints] == own.values).all(1)
    has_no_limit = np.isinf(actuators.torque_ranges).any(1) | (not options.torque_limits)
    passive = [scene.model.joint(joint).name for joint in np.setdiff1d(scene.joints[1:], actuators.joints)]
    idle = [scene.model.actuator(one).name or str(one) for one in actuators.idle]
    facts = [
        f"{len(names)} driven joints, at {options.control_hz} Hz",
        f"physics at {options.physics_hz} Hz, and in the file at {1 / scene.model.opt.timestep:.4g}",
        *_naming("no torque limit on", list(names[has_no_limit]), list(names)),
        *_naming("gains derived from the inertias for", list(names[own.derived & is_unchanged]), list(names)),
        *_naming("stiffness and damping taken as the gains of", list(names[own.from_springs]), list(names)),
        *_naming("passive:", passive, []),
        *_naming("actuators left at zero:", idle, []),
        *_naming("added:", scene.additions, []),
    ]
    return "; ".join(facts)


def _naming(words: str, names: list[str], everything: list[str]) -> list[str]:
    """Return one phrase that lists `names` after `words`, or no phrase if there are no names."""
    if not names:
        return []
    if names == everything and len(names) > _MOST_NAMES:
        return [f"{words} all of them"]
    return [f"{words} {', '.join(names)}"]
