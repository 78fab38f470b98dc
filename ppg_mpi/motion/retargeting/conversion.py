"""Converts a BVH recording to poses of a character or a robot, for `ppg-mpi motion convert`."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ppg_mpi.envs.mimic.files import Table
from ppg_mpi.envs.mimic.options import DEFAULT_FPS
from ppg_mpi.errors import InputError
from ppg_mpi.motion import qpos
from ppg_mpi.motion.character import Character
from ppg_mpi.motion.motion import ON_THE_GROUND, turned
from ppg_mpi.motion.physics import kinematic_model, places
from ppg_mpi.motion.posing import Aim
from ppg_mpi.motion.retargeting import cleaning, fitting, gimbals
from ppg_mpi.motion.retargeting.aims import aims_from_goals, biped_aims, follow_the_map, resampled
from ppg_mpi.motion.retargeting.anatomy import Roles, find_roles
from ppg_mpi.motion.retargeting.bearings import find_up, leg_length
from ppg_mpi.motion.retargeting.build import Build, find_build
from ppg_mpi.motion.retargeting.bvh import read_recording
from ppg_mpi.motion.retargeting.checks import Inspection, Original
from ppg_mpi.motion.retargeting.following import follow
from ppg_mpi.motion.retargeting.goals import find_goals, size_ratio
from ppg_mpi.motion.retargeting.matching import match
from ppg_mpi.motion.retargeting.skeleton import AXES, Skeleton, facing
from ppg_mpi.motion.robot import OWN, Robot
from ppg_mpi.motion.rotations import inverse, product, yaw

# The largest accepted mean distance of the joints from their targets, as a fraction of the character's size.
_WORST_FIT = 0.05


@dataclass(frozen=True)
class Choices:
    """The flags of `ppg-mpi motion convert`. A value of None is inferred from the recording."""

    map: Table | None = None
    scale: float | None = None
    up: str | None = None
    forward: str | None = None
    start: float = 0
    end: float | None = None
    loop: bool = False


class Conversion(NamedTuple):
    """A converted clip, with the facts about its conversion that are reported to the user."""

    poses: np.ndarray
    frame_seconds: float
    up: str
    scale: float
    # Maps the name of each of the character's mapped joints to the recording's joint that it follows.
    sources: dict[str, str]
    held: list[str]  # The character's joints that follow nothing in the recording, and stay at rest.
    calibration_frames: int
    # For each joint or body part with a target, its distance from the target in each frame, in metres.
    errors: dict[str, np.ndarray]
    findings: list[str]  # What the checks of a robot's retargeted clip found, as text for the user.


class _Source(NamedTuple):
    """A recording without its calibration frames, and the range of frames to convert."""

    recording: Skeleton
    seconds: float
    cut: slice
    start: float  # The time in the BVH file, in seconds, of the first frame that is converted.
    calibration_frames: int
    # The direction of the actor's right side in the recording's rest pose, if the user gave --forward.
    right: np.ndarray | None


class _Plan(NamedTuple):
    """The targets for a conversion: `goals` for a character's joints, or `aims` for a robot's bodies."""

    up: str
    axes: np.ndarray
    scale: float
    sources: dict[str, str]
    goals: dict[int, fitting.Goal]
    aims: dict[str, Aim]


def convert(path: str, character: Character, choices: Choices) -> Conversion:
    """Retarget the BVH file at `path` to `character`. Raise InputError if the character cannot follow it."""
    source = _read(path, choices)
    if isinstance(character, Robot):
        return _for_a_robot(source, character, choices)
    model, skeleton, table = _rig(character, choices.map)
    plan = _joint_by_joint(source, model, skeleton, table, choices)
    goals = {
        joint: goal._replace(positions=goal.positions[source.cut], turns=goal.turns[source.cut])
        for joint, goal in plan.goals.items()
    }
    held = [one for one in range(1, len(skeleton.names)) if one not in goals and model.body_dofnum[one + 1]]
    fitted, errors = fitting.fit(model, skeleton, goals, held)
    if not table and errors.mean() > _WORST_FIT * np.ptp(skeleton.rest, axis=0).max():
        raise InputError(
            f"{character.where} cannot take the poses of {path}: its joints stay "
            f"{100 * errors.mean():.0f} cm away on average. Check its joints' limits, or give --map."
        )
    return Conversion(
        _tidied(fitted[:, places(model, character)[0]], character, source.seconds, choices),
        source.seconds,
        plan.up,
        plan.scale,
        plan.sources,
        [skeleton.names[joint] for joint in held],
        source.calibration_frames,
        dict(zip(plan.sources, errors.T, strict=True)),
        [],
    )


def _for_a_robot(source: _Source, robot: Robot, choices: Choices) -> Conversion:
    recording = source.recording
    build = find_build(robot.scene)
    by_shape = find_roles(recording, source.right) or {}
    parts = (build, by_shape) if build and by_shape else None
    if build and choices.map:
        parts = follow_the_map(robot, build, recording, by_shape, choices.map)
    if parts:
        plan = _part_by_part(source, robot, *parts, choices)
    else:
        model, skeleton, table = _rig(robot, choices.map)
        plan = _joint_by_joint(source, model, skeleton, table, choices)
        plan = plan._replace(aims=aims_from_goals(robot, skeleton, plan.goals))

    # Resample the recording to DEFAULT_FPS, the frame rate that a CSV clip is assumed to have.
    last = min(source.cut.stop, len(recording.positions)) - 1
    duration = (last - source.cut.start) * source.seconds
    frames = np.linspace(source.cut.start, last, max(round(duration * DEFAULT_FPS), 1) + 1)
    seconds = 1 / DEFAULT_FPS
    aims = {part: resampled(aim, frames) for part, aim in plan.aims.items()}
    followed = follow(robot, list(aims.values()), seconds, build.knee_ranges if build else {})
    poses = _tidied(qpos.as_poses(followed.qpos, "wxyz", robot), robot, seconds, choices)

    original = None
    # Identify the recording's trunk by the skeleton's shape and not by --map, so that the checks catch a
    # wrong map.
    if build and by_shape:
        own = biped_aims(robot, build, recording, by_shape, plan.scale, plan.axes, source.seconds)
        pelvis, chest = (resampled(own[role], frames) for role in ("pelvis", "chest"))
        standing = inverse(robot.scene.posed(robot.scene.stance).xquat)
        turns = [product(aim.quaternions, standing[aim.body]) for aim in (pelvis, chest)]
        original = Original(pelvis.positions, turns[0], turns[1], (pelvis.body, chest.body))
    inspection = Inspection(robot, qpos.as_qpos(poses, robot), seconds, recording.where, source.start)
    findings = inspection.run(aims, followed.errors, original)

    scene = robot.scene
    moving = scene.joints_of([body for aim in aims.values() for body in scene.lineage(aim.body)])
    return Conversion(
        poses,
        seconds,
        plan.up,
        plan.scale,
        plan.sources,
        [scene.model.joint(joint).name for joint in robot.posable_joints if joint not in moving],
        source.calibration_frames,
        {
            part: errors
            for part, errors in zip(aims, followed.errors.T, strict=True)
            if aims[part].position_weight
        },
        findings,
    )


def _read(path: str, choices: Choices) -> _Source:
    recording, seconds = read_recording(path)
    total = len(recording.positions)
    leading, trailing = cleaning.calibration_frames(recording)
    # Round --start and --end to whole frames, because a BVH file gives its frame time to only a few digits.
    first, last = (round(min(time / seconds, total)) for time in (choices.start, choices.end or np.inf))
    cut = slice(max(first - leading, 0), max(min(last + 1, total - trailing) - leading, 0))
    if cut.stop - cut.start < 2:
        raise InputError(
            f"--start and --end leave under two frames. {path} lasts {(total - 1) * seconds:.2f} s. "
            "Choose a wider range within that time."
        )
    right = None
    if choices.forward:
        right = np.cross(AXES[choices.forward], AXES[choices.up or ("z" if "y" in choices.forward else "y")])
    # Keep the frames outside --start and --end for now, because they help to identify the skeleton's joints.
    recording = recording.during(slice(leading, total - trailing))
    return _Source(recording, seconds, cut, (leading + cut.start) * seconds, leading + trailing, right)


def _axes(recording: Skeleton, roles: Roles, choices: Choices) -> tuple[str, np.ndarray]:
    """Return the name of the recording's up axis, and a matrix whose columns are forward, up and right in its
    axes.
    """
    up = choices.up or find_up(recording, roles)
    forward = choices.forward or ("-y" if "z" in up else "z")
    if AXES[up] @ AXES[forward]:
        raise InputError(
            f"Up is {up}, and --forward {forward} lies along the same axis. Change --up or --forward."
        )
    return up, facing(AXES[up], np.cross(AXES[forward], AXES[up]))


def _joint_by_joint(
    source: _Source, model: Any, skeleton: Skeleton, table: Table | None, choices: Choices
) -> _Plan:
    recording = source.recording
    matched = match(recording, skeleton, table, source.right)
    up, axes = _axes(recording, matched.theirs, choices)
    scale = choices.scale or size_ratio(recording, skeleton, matched)
    goals = {
        # Give no weight to the orientation of a head or hand without joints, which would twist the body it is
        # fixed to.
        joint: goal._replace(turn_weight=goal.turn_weight * bool(model.body_dofnum[joint + 1]))
        for joint, goal in find_goals(recording, skeleton, matched, scale, axes, source.seconds).items()
    }
    sources = {
        skeleton.names[ours]: recording.names[theirs] or "End Site"
        for ours, theirs in matched.sources.items()
    }
    return _Plan(up, axes, scale, sources, goals, {})


def _part_by_part(source: _Source, robot: Robot, build: Build, roles: Roles, choices: Choices) -> _Plan:
    recording = source.recording
    up, axes = _axes(recording, roles, choices)
    scale = choices.scale or build.leg_length / leg_length(recording, roles)
    aims = biped_aims(robot, build, recording, roles, scale, axes, source.seconds)
    sources = {
        robot.scene.model.body(place.body).name: recording.names[roles[role]] or "End Site"
        for role, place in build.places.items()
        if role in roles and build.roles[place.body] == role
    }
    return _Plan(up, axes, scale, sources, {}, aims)


def _tidied(poses: np.ndarray, character: Character, seconds: float, choices: Choices) -> np.ndarray:
    poses[:, :3] -= poses[0, :3] * ON_THE_GROUND
    if not choices.forward:
        poses = turned(poses, -yaw(poses[:1, 3:7]))
    if choices.loop:
        poses = cleaning.with_seam_closed(poses, character, seconds)
    return cleaning.on_the_floor(poses, character, seconds, choices.loop)


def _rig(character: Character, table: Table | None) -> tuple[Any, Skeleton, Table | None]:
    """Return the character's MjModel, its skeleton, and the user's map with joint IDs replaced by names.

    The map needs names, because MuJoCo orders the joints differently from the character's file.
    """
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
