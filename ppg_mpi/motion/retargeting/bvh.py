"""Reads BVH files. The parsers on PyPI each reject or misread some files that exporters write."""

import json
import re
from dataclasses import dataclass, field

import numpy as np
from scipy.spatial.transform import Rotation

from ppg_mpi.envs.mimic.files import read_bytes
from ppg_mpi.errors import InputError
from ppg_mpi.motion.character import MOST_JOINTS
from ppg_mpi.motion.retargeting.skeleton import Skeleton

_LARGEST = 1e30  # A BVH file with a number above this is rejected, so that squares and sums stay finite.
_CHANNELS = [axis + kind for kind in ("position", "rotation") for axis in "xyz"]
_MOTION = re.compile(r"^\s*MOTION\s+Frames\s*:\s*(\d+)\s+Frame\s*Time\s*:\s*(\S+)", re.I | re.M)
# Matches one statement of a BVH hierarchy. A joint's name may contain spaces, so it extends to the opening
# brace.
_STATEMENT = re.compile(
    r"\s*(?:HIERARCHY\b|(?:(?:ROOT|JOINT)\s+(?P<name>[^{}\s][^{}\n]*)|(?P<tip>End\s*Site[^{}\n]*))\s*\{"
    r"|OFFSET(?P<offset>(?:\s+[^\s{}]+){3})|(?P<close>\})"
    r"|CHANNELS\s+(?P<count>\d+)(?P<channels>(?:\s+[XYZ](?:position|rotation)\b)*))",
    re.I,
)


@dataclass
class _Node:
    name: str
    parent: int
    offset: np.ndarray = field(default_factory=lambda: np.full(3, np.nan))
    # The column in a BVH frame of each of the joint's channels, such as "xrotation", in the file's order.
    columns: dict[str, int] = field(default_factory=dict)


def read_recording(path: str) -> tuple[Skeleton, float]:
    """Return the recording, in the file's own axes and units, and the seconds between its frames."""
    data = read_bytes(path)
    try:
        text = "\n".join(data.decode(json.detect_encoding(data), "replace").splitlines())
        if not (motion := _MOTION.search(text)):
            raise ValueError(
                "it has no lines with MOTION, Frames: and Frame Time:, which must follow a BVH file's "
                "hierarchy"
            )
        nodes = _hierarchy(text[: motion.start()].rstrip())
        frame_seconds = float(motion[2])
        if int(motion[1]) < 2 or not 0 < frame_seconds <= 1:
            raise ValueError(
                "a recording needs two frames or more, and a Frame Time above 0 and up to 1 second. Correct "
                "its MOTION section"
            )
        frames = _frames(text[motion.end() :], int(motion[1]), sum(len(node.columns) for node in nodes))
        if not (recording := _posed(path, nodes, frames)).size:
            raise ValueError("the skeleton's bones have no length. Give its joints OFFSETs other than zero")
    except ValueError as error:
        raise InputError(
            f"{path} cannot be read as BVH: {error!s:.200}. Export it again if you cannot correct it."
        ) from None
    return recording, frame_seconds


def _hierarchy(text: str) -> list[_Node]:
    nodes: list[_Node] = []
    current = -1
    at = 0
    columns = 0
    while at < len(text):
        found = _STATEMENT.match(text, at)
        if found and (found["name"] or found["tip"]):
            if nodes and current < 0:
                raise ValueError(
                    "the hierarchy has a second skeleton, or a } too many. Keep one ROOT, with matching "
                    "braces"
                )
            nodes.append(_Node((found["name"] or "").strip(), current))
            current = len(nodes) - 1
        elif not found or (found.lastgroup and current < 0):
            rest = text[at:].lstrip()
            line = text.count("\n") - rest.count("\n") + 1
            raise ValueError(
                f"line {line} has {rest.splitlines()[0]!r:.60}, which does not belong there in a BVH "
                "hierarchy. Correct or remove that line"
            )
        elif found["offset"]:
            nodes[current].offset = np.array(found["offset"].split(), float)
        elif found["count"]:
            channels = found["channels"].lower().split()
            if not int(found["count"]) == len(channels) == len(set(channels)):
                raise ValueError(
                    f"{nodes[current].name} must list {found['count']} different ones of the channels "
                    + ", ".join(map(str.capitalize, _CHANNELS))
                )
            nodes[current].columns = {name: columns + i for i, name in enumerate(channels)}
            columns += len(channels)
        elif found["close"]:
            if not (abs(nodes[current].offset) < _LARGEST).all():
                raise ValueError(
                    f"{nodes[current].name or 'an End Site'} has no OFFSET of finite numbers. Give that "
                    "joint a line such as OFFSET 0 1.5 0"
                )
            current = nodes[current].parent
        at = found.end()
    if not nodes:
        raise ValueError("the hierarchy has no ROOT. Correct the file's HIERARCHY section")
    if current >= 0:
        raise ValueError("the hierarchy has a { without its }. Correct the file's HIERARCHY section")
    if len(nodes) > 3 * MOST_JOINTS:
        raise ValueError(f"the hierarchy has more than {3 * MOST_JOINTS} joints. Export a simpler skeleton")
    return nodes


def _frames(text: str, declared: int, channels: int) -> np.ndarray:
    lines = [line for line in text.split("\n") if line.strip()]
    if len(lines) != declared:
        raise ValueError(
            f"the file declares {declared:,} frames, but has {len(lines):,}. Make its Frames: line match"
        )
    frames = []
    for index, words in enumerate(map(str.split, lines)):
        if len(words) != channels:
            raise ValueError(
                f"frame {index} has {len(words)} numbers for {channels} channels. Give it one number for "
                "each channel in the hierarchy"
            )
        frames.append(np.array(words, float))
        if not (abs(frames[-1]) < _LARGEST).all():
            raise ValueError(f"frame {index} has a number that is not finite. Replace that number")
    return np.array(frames)


def _posed(path: str, nodes: list[_Node], frames: np.ndarray) -> Skeleton:
    rest = np.array([node.offset for node in nodes])
    positions = np.tile(rest, (len(frames), 1, 1))
    turns = np.tile(np.eye(3), (len(frames), len(nodes), 1, 1))
    for joint, node in enumerate(nodes):
        for channel, column in node.columns.items():
            if channel.endswith("position"):
                positions[:, joint, "xyz".index(channel[0])] = frames[:, column]
            else:
                turn = Rotation.from_euler(channel[0], frames[:, [column]], degrees=True)
                turns[:, joint] = turns[:, joint] @ turn.as_matrix()
    # BVH position channels usually replace a joint's OFFSET, but some exporters' add to it. Detect those by
    # bones that would otherwise shrink to less than half their length.
    shifted = [joint for joint, node in enumerate(nodes) if "xposition" in node.columns and joint]
    lengths = [np.linalg.norm(one[..., shifted, :], axis=-1) for one in (positions, rest)]
    if 2 * (np.median(lengths[0], 0) < lengths[1] / 2).sum() > (lengths[1] > 0).sum():
        positions[:, shifted] += rest[shifted]
    for joint, parent in enumerate([node.parent for node in nodes[1:]], 1):
        rest[joint] += rest[parent]
        bone = np.einsum("fij,fj->fi", turns[:, parent], positions[:, joint])
        positions[:, joint] = positions[:, parent] + bone
        turns[:, joint] = turns[:, parent] @ turns[:, joint]
    names = [node.name for node in nodes]
    parents = [node.parent for node in nodes]
    return Skeleton(path, names, parents, rest, positions, turns)
