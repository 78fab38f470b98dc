"""From a BVH recording to poses of a character, which may have other joints and another rest pose."""

import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ppg_mpi.envs.mimic import rotations
from ppg_mpi.envs.mimic.character import Character
from ppg_mpi.envs.mimic.files import Table, require_file
from ppg_mpi.errors import InputError, did_you_mean

AXES = {
    f"{sign}{name}": np.eye(3)[i] * (-1 if sign else 1) for sign in ("", "-") for i, name in enumerate("xyz")
}


class Recording(NamedTuple):
    """By joint name, in our axes and the file's units."""

    where: str
    frame_seconds: float
    rest: dict[str, np.ndarray]  # (3,): positions with no joint turned
    positions: dict[str, np.ndarray]  # (frames, 3)
    turns: dict[str, np.ndarray]  # (frames, 4): from the rest pose, about the world's axes


def read_recording(path: str, up: str, forward: str) -> Recording:
    """`up` and `forward` are the file's axes along which its rest pose stands and looks."""
    if AXES[up] @ AXES[forward]:
        raise InputError(f"--up {up} and --forward {forward} lie along one axis. Change one.")
    parsed = _parse(path)
    turns, positions, parents, offsets, *_ = parsed.get_data()
    finite = np.isfinite(np.concatenate([turns, positions], 2)).all((1, 2))
    if not finite.all():
        raise InputError(f"{path}, frame {finite.argmin()}: a number is not finite. Export it again.")
    to_ours = np.stack([AXES[forward], AXES[up], np.cross(AXES[forward], AXES[up])], 1)
    turns[..., 1:], positions, rest = turns[..., 1:] @ to_ours, positions @ to_ours, offsets @ to_ours
    for joint, parent in enumerate(parents[1:], 1):
        rest[joint] += rest[parent]
        positions[:, joint] = positions[:, parent] + rotations.rotate(turns[:, parent], positions[:, joint])
        turns[:, joint] = rotations.product(turns[:, parent], turns[:, joint])
    names, columns = parsed.data["names"].tolist(), (rest, positions.swapaxes(0, 1), turns.swapaxes(0, 1))
    return Recording(
        path, parsed.data["frame_time"], *(dict(zip(names, one, strict=True)) for one in columns)
    )


def _parse(path: str) -> Any:
    try:
        from pymotion.io.bvh import BVH
    except ImportError as error:
        raise InputError(f"Reading BVH needs PyMotion ({error}). Run: pip install 'ppg_mpi[mimic]'") from None
    require_file(path)
    parsed = BVH()
    try:
        lines = [line for line in Path(path).read_text("utf-8-sig").splitlines() if line.strip()]
        _require_all_frames([line.split() for line in lines])
        # The parser reads only files, and takes a blank line for a frame.
        with tempfile.NamedTemporaryFile("w") as file:
            print(*lines, sep="\n", file=file, flush=True)
            parsed.load(file.name)
    except Exception as error:  # The parser has no error of its own.
        raise InputError(f"{path} cannot be read as BVH: {error!s:.200}. Export it again.") from None
    return parsed


def _require_all_frames(lines: list[list[str]]) -> None:
    """The parser would fill in missing frames with zeros, and drop numbers that are too many."""
    start = next((index for index, words in enumerate(lines) if words[0] == "Frames:"), None)
    if start is None:
        raise ValueError("it has no line with Frames:")
    declared, frames = int(lines[start][1]), lines[start + 2 :]
    if declared != len(frames):
        raise ValueError(f"it declares {declared:,} frames, but has {len(frames):,}")
    if declared < 2 or not 0 < float(lines[start + 1][-1]) < np.inf:
        raise ValueError("it needs two frames or more, and a Frame Time above 0")
    channels = sum(int(words[1]) for words in lines[:start] if words[0] == "CHANNELS")
    for index, frame in enumerate(frames):
        if len(frame) != channels:
            raise ValueError(f"frame {index} has {len(frame)} numbers for {channels} channels")


def read_map(table: Table | None, recording: Recording, character: Character) -> dict[int, str]:
    """The recording's joint for each of the character's that has one. Equal names need no entry."""
    sources = {index: name for index, name in enumerate(character.names) if name in recording.rest}
    for theirs, ours in table.content.items() if table else ():
        if theirs not in recording.rest:
            hint = did_you_mean(theirs, recording.rest) or f" It has {', '.join(recording.rest)}."
            raise InputError(f"The map names {theirs!r:.40}, which is no joint of {recording.where}.{hint}")
        sources[character.index(ours, "The map")] = theirs
    if 0 not in sources:
        raise InputError(
            f"No joint of {recording.where} moves the character's root. Give --map a JSON file such as "
            f'{{"{next(iter(recording.rest))}": "{character.names[0]}", ...}}. The recording has '
            f"{', '.join(recording.rest)}. The character has {', '.join(character.names)}."
        )
    return sources


def bone_ratio(recording: Recording, character: Character, sources: dict[int, str]) -> float:
    """Metres per unit of the recording, such that the mapped bones are as long in all as the character's."""
    bones = [
        (joint, sources[i], sources[joint.parent])
        for i, joint in enumerate(character.joints)
        if i in sources and joint.parent in sources
    ]
    theirs = sum(np.linalg.norm(recording.rest[end] - recording.rest[start]) for _, end, start in bones)
    if not theirs:
        raise InputError(
            "The map has no joint together with its parent, so the scale is unknown. Give --scale."
        )
    return float(sum(np.linalg.norm(joint.offset) for joint, _, _ in bones) / theirs)


def retarget(recording: Recording, character: Character, sources: dict[int, str], scale: float) -> np.ndarray:
    """Poses in which each mapped joint faces as its source does. The others stay straight."""
    root = recording.positions[sources[0]] * scale
    columns, reached = [root], {-1: np.tile(rotations.IDENTITY, (len(root), 1))}
    for index, (joint, at_rest) in enumerate(
        zip(character.joints, _rest_pose(recording, character, sources), strict=True)
    ):
        straight = rotations.product(reached[joint.parent], joint.rotation)
        own = reached[-1]
        if index in sources and joint.kind != "fixed":
            wanted = rotations.product(recording.turns[sources[index]], at_rest)
            own = rotations.product(rotations.inverse(straight), wanted)
        if joint.kind == "revolute":  # It keeps the part of the turn that is about its axis.
            angle = np.unwrap(2 * np.arctan2(own[:, 3], own[:, 0]))
            angle -= 2 * np.pi * np.round((angle.mean() - np.mean(joint.limits or 0)) / (2 * np.pi))
            own = rotations.from_vector(np.outer(angle, [0, 0, 1]))
            columns.append(angle)
        elif joint.kind != "fixed":
            columns.append(own)
        reached[index] = rotations.product(straight, own)
    return np.column_stack(columns)


def _rest_pose(recording: Recording, character: Character, sources: dict[int, str]) -> list[np.ndarray]:
    """Each joint's rotation in the world, when the character stands as the recording rests: in a T, say."""
    world = {-1: rotations.IDENTITY}
    for index, joint in enumerate(character.joints):
        world[index] = rotations.product(world[joint.parent], joint.rotation)
        children = [child for child, other in enumerate(character.joints) if other.parent == index]
        if len(children) == 1 and index in sources and children[0] in sources:
            ours = rotations.rotate(world[index], character.joints[children[0]].offset)
            theirs = recording.rest[sources[children[0]]] - recording.rest[sources[index]]
            if ours.any() and theirs.any():
                world[index] = rotations.product(rotations.turning(ours, theirs), world[index])
    return list(world.values())[1:]
