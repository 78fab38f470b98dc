"""Loads a character, its PD gains and its motion clips from the files that the task's options name."""

import json
from collections.abc import Callable
from dataclasses import asdict
from fnmatch import fnmatchcase
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any
from zlib import crc32

import numpy as np

from ppg_mpi.envs.mimic.files import Table, in_order_of_detail, read_table
from ppg_mpi.envs.mimic.options import DEFAULT_FPS, Options
from ppg_mpi.envs.mimic.sources import checksum_with_includes, is_robot_file, listed_clips
from ppg_mpi.errors import InputError, did_you_mean
from ppg_mpi.motion import biped, qpos
from ppg_mpi.motion.character import Character
from ppg_mpi.motion.deepmimic import DeepMimicCharacter, read_gains
from ppg_mpi.motion.description import describe_robot
from ppg_mpi.motion.gait import Gait
from ppg_mpi.motion.motion import Motion, Motions, deepmimic_motion
from ppg_mpi.motion.physics import Simulations, dynamic_model, places, survey
from ppg_mpi.motion.robot import Robot
from ppg_mpi.motion.scene_physics import SceneSimulations, scene_model

QUADRUPED = Path(__file__).with_name("quadruped.xml")
# With spare_grounded, a body that the clip brings within this many metres of the ground may touch it without
# ending the episode.
_NEAR_THE_GROUND = 0.02


def read_character(path: str | None, check_keys: bool = True) -> Character:
    """Read a robot's file or a DeepMimic character file. Without a path, return the built-in biped."""
    if path and is_robot_file(path):
        return Robot(path)
    return DeepMimicCharacter(_table(path, biped.character, check_keys))


def read_motion(path: str | None, character: Character, options: Options = Options()) -> Motion:  # noqa: B008
    """Read a motion file for `character`. Without a path, return the built-in biped's walk."""
    if not isinstance(character, Robot):
        if path and path.lower().endswith((".csv", ".npz")):
            raise InputError(f"{path} is a robot's clip. Give that robot's MJCF file as character.")
        return deepmimic_motion(_table(path, biped.walk, options.check_keys), character, options.loop_turns)
    if not path:
        raise InputError(f"{character.where} needs a motion of its own. Give a CSV clip for this robot.")
    quaternion = _for_file(path, options.quaternion, None)
    fps = _for_file(path, options.fps, DEFAULT_FPS)
    poses, fps = qpos.read_poses(path, character, quaternion, fps, options.check_keys)
    return Motion(poses, np.full(len(poses) - 1, 1 / fps), character, options.loop, options.loop_turns)


class Clip:
    """Everything that a task loads from files: the character, its gains, and all its motion clips.

    Attributes:
        gains: Kp and Kd of each joint, (J, 2).
        driven: The indices of the velocity vector's entries that have an action and a sensor.
        robot: The character if it is a robot simulated in its own scene (physics=file), or else None.
        gait: The reference gait for goal=velocity, or else None.
        shares: For each clip, the probability that an episode uses it.
    """

    def __init__(self, options: Options) -> None:
        self._options = options
        built_in = str(QUADRUPED) if options.goal == "velocity" else None
        character = self.character = read_character(options.character or built_in, options.check_keys)
        self.control_hz = options.control_hz
        self.robot = character if isinstance(character, Robot) and options.physics == "file" else None
        self.driven = np.arange(6, character.velocity_size)
        if self.robot:
            self.driven = np.flatnonzero(np.isin(character.owners, self.robot.driven_joints))
        self.gains = _gains(character, self.driven, options)
        listed = [clip for path in options.motion_files for clip in listed_clips(path)]
        paths = self._paths = [clip.path for clip in listed]
        for name, table in ("fps", options.fps), ("quaternion", options.quaternion):
            for pattern in table if isinstance(table, dict) else ():
                if not any(_fits(path, pattern) for path in paths):
                    hint = did_you_mean(pattern, [Path(path).name for path in paths])
                    raise InputError(
                        f"{name} names {pattern!r:.40}, which fits no clip's file.{hint} "
                        "Use the name of a motion file, or a pattern that matches one."
                    )
        self.gait = None
        if self.robot and options.goal == "velocity":
            self.gait = Gait(self.robot, options.stance or {})
            self.motions = Motions([_standing(self.robot, self.gait)])
        else:
            self.motions = Motions([read_motion(path, character, options) for path in paths or [None]])  # type: ignore[list-item]
        weights = np.array([clip.weight for clip in listed] or [1.0])
        self.shares = weights / weights.sum()
        stems = [Path(path).stem for path in paths]
        self.names = [f"{stem} {at + 1}" if stems.count(stem) > 1 else stem for at, stem in enumerate(stems)]

    @cached_property
    def checksum(self) -> int:
        """A checksum of the files' contents, which does not depend on where the files are."""
        options = self._options
        if isinstance(self.character, Robot) or len(self._paths) > 1:
            return crc32(json.dumps(_checksums(options)).encode())
        # The checksum leaves out the built-in walk, whose last digits depend on the machine's `sin`.
        tables = [
            _table(options.character, biped.character, options.check_keys),
            _table(options.controller, biped.controller, options.check_keys),
            *(read_table(path, options.check_keys) for path in self._paths),
        ]
        return crc32(json.dumps([table.content for table in tables], sort_keys=True).encode())

    @cached_property
    def model(self) -> Any:
        """The compiled MjModel that the task simulates."""
        if self.robot:
            return scene_model(self.robot, self.gains, self._options)
        return dynamic_model(self.character, self.gains, self._options)

    def simulations(self, count: int) -> Simulations:
        """Return a batch of `count` simulations of the character."""
        if self.robot:
            return SceneSimulations(self.model, self.robot, count, self._options.terrain)
        return Simulations(self.model, self.character, count)

    @cached_property
    def passive_damping(self) -> np.ndarray:
        """For each entry of a velocity vector, the damping that acts in addition to the PD controller's."""
        if not self.robot:
            return self.model.dof_damping[places(self.model, self.character)[1]]
        damping = np.zeros(self.character.velocity_size)
        damping[self.driven] = self.robot.actuators.passive_damping(self.model)
        return damping

    def describe(self) -> str:
        """Describe how the robot is simulated, for the run's summary. Return "" for other characters."""
        if not isinstance(self.character, Robot):
            return ""
        return describe_robot(self.character, self.gains, self._options)

    @cached_property
    def fall_bodies(self) -> np.ndarray:
        """A boolean array of shape (clips, J): whether ground contact of that body counts as a fall."""
        options = self._options
        character = self.character
        falls = np.tile([joint.falls for joint in character.joints], (len(self.shares), 1))
        if options.fall_bodies is not None:
            named = [character.index(body, "fall_bodies") for body in options.fall_bodies]
            falls[:] = np.isin(range(len(character.joints)), named)
        elif options.spare_grounded:
            falls &= [survey(character, one.poses)[0].min(0) >= _NEAR_THE_GROUND for one in self.motions.each]
        return falls


def _standing(robot: Robot, gait: Gait) -> Motion:
    """Return a clip of the robot standing for one gait cycle, so that a random start is a random phase."""
    rows = np.tile(gait.stance[robot.scene.in_qpos], (2, 1))
    rows[:, 2] -= robot.scene.floor_height
    return Motion(qpos.as_poses(rows, "wxyz", robot), np.array([1 / gait.hz]), robot, loops=True)


def shared_clip(options: Options) -> Clip:
    """Return a Clip that is cached by the files' contents, since evaluation builds many environments."""
    return _parsed(json.dumps(asdict(options), default=str), *_checksums(options))


@lru_cache(maxsize=2)
def _parsed(options: str, *checksums: str) -> Clip:
    return Clip(Options(**json.loads(options)))


def _checksums(options: Options) -> list[str]:
    paths = filter(None, [options.character, options.controller, *options.motion_files])
    return [checksum_with_includes(path) for path in paths]


def _fits(path: str, pattern: str) -> bool:
    """Return whether `pattern` matches the file's name, its name without extension, or its path's end."""
    file = Path(path)
    return pattern in (file.name, file.stem) or (
        bool(pattern) and (file.match(pattern) or fnmatchcase(file.stem, pattern))
    )


def _for_file(path: str, option: Any, default: Any) -> Any:
    if not isinstance(option, dict):
        return option
    patterns = in_order_of_detail(option, [Path(path).name, Path(path).stem])
    return next((option[pattern] for pattern in reversed(patterns) if _fits(path, pattern)), default)


def _gains(character: Character, driven: np.ndarray, options: Options) -> np.ndarray:
    """Return each joint's Kp and Kd, (J, 2): the file's values, overridden by the `gains` option."""
    if isinstance(character, Robot) and options.physics == "file":
        gains = np.zeros((len(character.joints), 2))
        gains[character.driven_joints] = character.actuators.gains().values
    elif isinstance(character, Robot):
        gains = character.gains.copy()
    else:
        gains = read_gains(_table(options.controller, biped.controller, options.check_keys), character)
    movable = {index: character.names[index] for index in character.owners[driven]}
    given = options.gains or {}
    for pattern in in_order_of_detail(given, character.names):
        found = [index for index, name in movable.items() if name == pattern or fnmatchcase(name, pattern)]
        if not found:
            if any(fnmatchcase(character.names[index], pattern) for index in character.owners[6:]):
                raise InputError(
                    f"The option gains names {pattern!r:.40}, which fits only passive joints of "
                    f"{character.where}. Leave it out, or give the joint an actuator in the file."
                )
            names = list(movable.values())
            hint = did_you_mean(pattern, names) or f" It has {', '.join(names)}."
            raise InputError(
                f"The option gains names {pattern!r:.40}, which fits no joint of {character.where}.{hint}"
            )
        gains[found] = given[pattern]
    if missing := [name for index, name in movable.items() if np.isnan(gains[index, 0])]:
        listed = ", ".join(missing[:3])
        if len(missing) > 3:
            listed += f" and {len(missing) - 3} more"
        raise InputError(
            f"{character.where} gives no PD gains for {listed}. Give their Kp and Kd in gains, such as "
            '{"*": [40, 2], "*knee*": [100, 5]}.'
        )
    return gains


def _table(path: str | None, built_in: Callable[[], dict[str, Any]], check_keys: bool = True) -> Table:
    return read_table(path, check_keys) if path else Table(built_in(), "the built-in biped")
