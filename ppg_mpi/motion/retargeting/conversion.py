"""From a BVH file to poses of a character, step by step."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ppg_mpi.envs.mimic.files import Table
from ppg_mpi.envs.mimic.options import Options
from ppg_mpi.errors import InputError
from ppg_mpi.motion.character import Character
from ppg_mpi.motion.motion import ON_THE_GROUND, Motion, turned
from ppg_mpi.motion.physics import kinematic_model, places
from ppg_mpi.motion.retargeting import cleaning, fitting, gimbals
from ppg_mpi.motion.retargeting.bearings import find_up
from ppg_mpi.motion.retargeting.bvh import read_recording
from ppg_mpi.motion.retargeting.goals import find_goals, size_ratio
from ppg_mpi.motion.retargeting.matching import match
from ppg_mpi.motion.retargeting.skeleton import AXES, Skeleton, facing
from ppg_mpi.motion.robot import OWN, Robot
from ppg_mpi.motion.rotations import yaw

_WORST_FIT = 0.05  # the joints' mean error, as a share of the character's size


@dataclass(frozen=True)
class Choices:
    """What is None is found from the recording."""

    map: Table | None = None
    scale: float | None = None
    up: str | None = None
    forward: str | None = None
    start: float = 0
    end: float | None = None
    loop: bool = False


class Conversion(NamedTuple):
    poses: np.ndarray
    frame_seconds: float
    up: str
    scale: float
    sources: dict[str, str]  # the recording's joint for each of the character's that has one
    held: list[str]
    calibration_frames: int
    errors: np.ndarray  # (frames, sources), in metres


def convert(path: str, character: Character, choices: Choices) -> Conversion:
    recording, seconds = read_recording(path)
    total, (leading, trailing) = len(recording.positions), cleaning.calibration_frames(recording)
    # In whole frames, since a file gives its frame time to only a few digits.
    first, last = (round(min(time / seconds, total)) for time in (choices.start, choices.end or np.inf))
    cut = slice(max(first - leading, 0), max(min(last + 1, total - trailing) - leading, 0))
    if cut.stop - cut.start < 2:
        raise InputError(
            f"--start and --end leave under two frames. {path} lasts {(total - 1) * seconds:.2f} s."
        )
    # The frames outside the cut still help to show how the skeleton is built.
    recording = recording.during(slice(leading, total - trailing))

    model, skeleton, table = _rig(character, choices.map)
    right = None
    if choices.forward:
        right = np.cross(AXES[choices.forward], AXES[choices.up or ("z" if "y" in choices.forward else "y")])
    matched = match(recording, skeleton, table, right)
    up = choices.up or find_up(recording, matched.theirs)
    forward = choices.forward or ("-y" if "z" in up else "z")
    if AXES[up] @ AXES[forward]:
        raise InputError(f"Up is {up}, and --forward {forward} lies along the same axis. Change one.")
    axes = facing(AXES[up], np.cross(AXES[forward], AXES[up]))
    scale = choices.scale or size_ratio(recording, skeleton, matched)
    goals = {
        joint: goal._replace(
            positions=goal.positions[cut],
            turns=goal.turns[cut],
            # A head or a hand that cannot turn must not drag the body that it is fixed to.
            turn_weight=goal.turn_weight * bool(model.body_dofnum[joint + 1]),
        )
        for joint, goal in find_goals(recording, skeleton, matched, scale, axes, seconds).items()
    }
    # A robot's hip is several hinges in a row, of which only the last has a goal.
    is_robot = isinstance(character, Robot)
    moving = {joint for goal in goals for joint in skeleton.lineage(goal)} if is_robot else goals
    held = [
        joint
        for joint in range(1, len(skeleton.names))
        if joint not in moving and model.body_dofnum[joint + 1]
    ]
    qpos, errors = fitting.fit(model, skeleton, goals, held)
    if not table and errors.mean() > _WORST_FIT * np.ptp(skeleton.rest, axis=0).max():
        raise InputError(
            f"{character.where} cannot take the poses of {path}: its joints stay "
            f"{100 * errors.mean():.0f} cm away on average. Check its joints' limits, or give --map."
        )

    poses = qpos[:, places(model, character)[0]]
    poses[:, :3] -= poses[0, :3] * ON_THE_GROUND
    if not choices.forward:
        poses = turned(poses, -yaw(poses[:1, 3:7]))
    if is_robot:  # A CSV does not say its rate, so it gets the default one.
        times = np.linspace(
            0, duration := (len(poses) - 1) * seconds, max(round(duration * Options.fps), 1) + 1
        )
        fitted = Motion(poses, np.full(len(poses) - 1, seconds), character, loops=False)
        poses, seconds = fitted.at(times)[0], 1 / Options.fps
    if choices.loop:
        poses = cleaning.with_seam_closed(poses, character, seconds)
    return Conversion(
        cleaning.on_the_floor(poses, character, seconds, choices.loop),
        seconds,
        up,
        scale,
        {
            skeleton.names[ours]: recording.names[theirs] or "End Site"
            for ours, theirs in matched.sources.items()
        },
        [skeleton.names[joint] for joint in held],
        leading + trailing,
        errors,
    )


def _rig(character: Character, table: Table | None) -> tuple[Any, Skeleton, Table | None]:
    """The character in MuJoCo, which orders its joints in another way, so that the map must name them."""
    model = kinematic_model(character)
    is_robot = isinstance(character, Robot)
    own = character.body_names if isinstance(character, Robot) else character.names
    if table:
        named = {key: own[character.index(ours, "The map")] for key, ours in table.content.items()}
        table = Table(named, table.where)
    bodies = [model.body(body).name for body in range(1, model.nbody)]
    names = [name.removeprefix(OWN) if is_robot else own[int(name)] for name in bodies]
    skeleton = fitting.skeleton_of(model, names, character.where)
    return model, gimbals.as_ball_joints(skeleton, model) if is_robot else skeleton, table
