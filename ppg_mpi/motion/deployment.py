"""Runs an exported policy in a robot's original scene and measures its performance, for `ppg-mpi deploy`."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ppg_mpi.errors import InputError
from ppg_mpi.motion import plain_mujoco, rotations
from ppg_mpi.motion.scene import Scene


class Deployment:
    """An exported policy and a robot's scene, ready to run episodes.

    Args:
        policy: An ONNX file that `ppg-mpi export` wrote.
        scene: The robot's MJCF or URDF file.
    """

    def __init__(self, policy: Path, scene: Path) -> None:
        if policy.is_dir():
            raise InputError(f"{policy} is a folder. First export its policy: ppg-mpi export RUN --out FILE.")
        if not policy.is_file():
            raise InputError(f"There is no file {policy}. Give one that ppg-mpi export has written.")
        try:
            self.policy = plain_mujoco.Policy(str(policy))
        except ValueError as error:
            raise InputError(
                f"{error}. Export a robot's run again: ppg-mpi export says why if it cannot describe the "
                "robot's controller."
            ) from None
        except Exception as error:  # Catch everything, since ONNX Runtime's errors have no common base class.
            raise InputError(
                f"ONNX Runtime cannot load {policy}: {error!s:.200}. Give a file that ppg-mpi export has "
                "written."
            ) from None
        self.scene = Scene(str(scene))
        self.metadata = self.policy.metadata
        try:
            self.robot = plain_mujoco.Robot(self.scene.model, self.metadata, self.scene.floor_height)
            self._tasks = plain_mujoco.tasks_of(self.robot, self.metadata)
        except ValueError as error:
            raise InputError(
                f"{policy} cannot play in {scene}: {error}. Give a scene of the robot that it trained on."
            ) from None

    def steer(self, command: np.ndarray) -> None:
        """Fix the command: m/s forward, m/s to the left, and rad/s of turning to the left."""
        if self.metadata["task"] != "velocity":
            raise InputError("This policy follows a clip, and takes no command. Leave out --command.")
        self._tasks[0].command = command

    def notes(self) -> list[str]:
        """Return notes on where this simulation departs from the scene's file or from training."""
        notes = [f"Added to the scene: {', '.join(self.scene.additions)}."] if self.scene.additions else []
        command = getattr(self._tasks[0], "command", None)
        if command is not None and (np.abs(command) > self.metadata["top_speeds"]).any():
            forward, sideways, turning = self.metadata["top_speeds"]
            notes.append(
                f"The command is beyond those that the policy trained on, which reached {forward:g} m/s "
                f"forward, {sideways:g} m/s sideways and {turning:g} rad/s."
            )
        if self.metadata["springs_as_gains"]:
            notes.append("The joints' stiffness and damping act as the PD gains, as they did in training.")
        if not self.robot.has_the_servos and self.scene.model.actuator_biasprm[:, 1].any():
            notes.append(
                "Some of the scene's servos have different gains from those that the policy trained with, "
                "so they are driven with the torque of the policy's PD controller."
            )
        return notes

    def play(
        self, episodes: int, seconds: float, seed: int, push: float, film: Callable[[Any], None] | None = None
    ) -> dict[str, Any]:
        """Run episodes, and return a report with the fall rate, the mean length and the mean errors.

        Args:
            episodes: The number of episodes. The clips take turns, and each gets at least one episode.
            seconds: The longest that an episode may last.
            seed: The seed for the starts, commands and pushes.
            push: The change of velocity that a push causes, in m/s. There is one push a second.
            film: Called with the MjData after each step of the first episode.
        """
        falls: list[bool] = []
        lengths = []
        errors = []
        lifts = []
        for episode in range(max(episodes, len(self._tasks))):
            task = self._tasks[episode % len(self._tasks)]
            steps: list[dict[str, Any]] = []

            def watch(time: float, task: Any = task, steps: list[Any] = steps) -> None:
                steps.append(self._errors(task, time))
                if film and not falls:
                    film(self.robot.data)

            rng = np.random.default_rng([seed, episode])
            falls.append(plain_mujoco.play(self.policy, self.robot, task, seconds, rng, push, watch))
            lengths.append(len(steps) / self.metadata["control_hz"])
            errors += steps
            lifts += self._foot_lifts(steps)
        report: dict[str, Any] = {"episodes": len(falls), "fell": np.mean(falls), "seconds": np.mean(lengths)}
        report |= {name: np.mean([step[name] for step in errors]) for name in errors[0] if name != "soles"}
        if lifts:
            report["foot_lift"] = np.median(lifts)
        if len(self._tasks) > 1:
            for index, clip in enumerate(self.metadata["clips"]):
                report[f"fell/{clip['name']}"] = np.mean(falls[index :: len(self._tasks)])
        return report

    def _errors(self, task: Any, time: float) -> dict[str, Any]:
        """Return the errors after a step. For a velocity task, the entry `soles` holds the feet's heights."""
        robot = self.robot
        data = robot.data
        if self.metadata["task"] == "track":
            return {"joint_error": np.abs(data.qpos - task.wanted(time))[robot.angles].mean()}
        command = task.command_at(time - 0.5 / self.metadata["control_hz"])
        quaternion = data.qpos[robot.quaternion]
        turn = rotations.product(quaternion, rotations.inverse(task.wanted(time)[robot.quaternion]))
        forward = rotations.rotate(turn, np.array([1.0, 0, 0]))
        heading = plain_mujoco.about_z(np.arctan2(forward[1], forward[0]))
        velocity = plain_mujoco.in_axes_of(heading, data.qvel[robot.linear])
        feet = [(data.body(name), sole) for name, sole in self.metadata["soles"].items()]
        return {
            "speed_error": np.linalg.norm(velocity[:2] - command[:2]),
            "turn_error": abs(rotations.rotate(quaternion, data.qvel[robot.angular])[2] - command[2]),
            "soles": [foot.xpos[2] + foot.xmat[6:] @ sole for foot, sole in feet],
        }

    def _foot_lifts(self, steps: list[dict[str, Any]]) -> list[float]:
        """Return, for each whole gait cycle, the vertical travel in metres of the foot that lifts least."""
        if "soles" not in steps[0]:
            return []
        length = math.ceil(self.metadata["control_hz"] / self.metadata["gait"]["hz"])
        heights = np.array([step["soles"] for step in steps])
        return [
            np.ptp(heights[end - length : end], axis=0).min() for end in range(length, len(steps) + 1, length)
        ]
