"""Playing an exported policy in a robot's unchanged scene, and measuring how it does."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ppg_mpi.errors import InputError
from ppg_mpi.motion import plain_mujoco
from ppg_mpi.motion.scene import Scene


class Deployment:
    def __init__(self, policy: Path, scene: Path) -> None:
        if not policy.is_file():
            raise InputError(f"There is no file {policy}. Give one that ppg-mpi export has written.")
        try:
            self.policy = plain_mujoco.Policy(str(policy))
        except ValueError as error:
            raise InputError(f"{error}. Export a robot's run again, which says why if it cannot.") from None
        except Exception as error:  # ONNX Runtime's errors have no class in common.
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

    def notes(self) -> list[str]:
        """On whatever is not simply the file's."""
        notes = [f"Added to the scene: {', '.join(self.scene.additions)}."] if self.scene.additions else []
        if self.metadata["springs_as_gains"]:
            notes.append("The joints' stiffness and damping act as the PD gains, as they did in training.")
        if not self.robot.has_the_servos and self.scene.model.actuator_biasprm[:, 1].any():
            notes.append(
                "Where the scene's servos have other gains than the policy's, they get its PD torque."
            )
        return notes

    def play(
        self, episodes: int, seconds: float, seed: int, push: float, film: Callable[[Any], None] | None = None
    ) -> dict[str, Any]:
        """The clips take turns. `film` gets the first episode's MjData after each step."""
        falls = []
        lengths = []
        errors = []
        for episode in range(max(episodes, len(self._tasks))):
            task = self._tasks[episode % len(self._tasks)]
            steps: list[dict[str, float]] = []

            def watch(time: float, task: Any = task, steps: list[Any] = steps) -> None:
                steps.append(self._errors(task, time))
                if film and not falls:
                    film(self.robot.data)

            rng = np.random.default_rng([seed, episode])
            falls.append(plain_mujoco.play(self.policy, self.robot, task, seconds, rng, push, watch))
            lengths.append(len(steps) / self.metadata["control_hz"])
            errors += steps
        report: dict[str, Any] = {"episodes": len(falls), "fell": np.mean(falls), "seconds": np.mean(lengths)}
        report |= {name: np.mean([step[name] for step in errors]) for name in errors[0]}
        if len(self._tasks) > 1:
            for index, clip in enumerate(self.metadata["clips"]):
                report[f"fell/{clip['name']}"] = np.mean(falls[index :: len(self._tasks)])
        return report

    def _errors(self, task: Any, time: float) -> dict[str, float]:
        robot = self.robot
        return {"joint_error": np.abs(robot.data.qpos - task.wanted(time))[robot.angles].mean()}
