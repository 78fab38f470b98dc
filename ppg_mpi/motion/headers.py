"""Interprets the column names of a clip: which column holds each joint, and the quaternion's order."""

import re

from ppg_mpi.errors import InputError, did_you_mean

# Words that exporters add to joint names in a clip's header, and that are ignored when matching the names.
_FILLERS = {"joint", "dof", "q", "qpos", "pos", "position", "angle", "rad", "radians"}


def joint_columns(header: list[str], joints: list[str], where: str) -> list[int] | None:
    """Return the index in `header` of each joint, or None if the header only numbers its columns."""
    if set(joints) <= set(header):
        return [header.index(joint) for joint in joints]
    for ours, theirs in (_words(joints), _words(header)), (_cores(joints), _cores(header)):
        if len(set(ours)) == len(ours) and set(ours) <= set(theirs):
            return [theirs.index(name) for name in ours]
    if _only_counts(header):
        return None
    known = set(_words(joints))
    unknown = [name for name, words in zip(header, _words(header), strict=True) if words not in known]
    given = set(_words(header))
    missing = [name for name, words in zip(joints, _words(joints), strict=True) if words not in given]
    problem = f"has no column for {missing[0]}" if missing else "does not tell the robot's joints apart"
    if unknown:
        problem = f"has {unknown[0]!r:.40}, which is no joint of the robot"
    hint = did_you_mean(unknown[0], missing) if unknown else ""
    raise InputError(
        f"The header of {where} {problem}.{hint} Correct it, or remove the header if the columns are in the "
        "order of the robot's file. In a CSV, the root's seven columns come first."
    )


def shared_names(cells: list[str], joints: list[str]) -> int:
    """Return a score for how many of the joints' names appear among the header's `cells`."""
    return len(set(_words(cells)) & set(_words(joints))) + len(set(_cores(cells)) & set(_cores(joints)))


def quaternion_order(names: list[str]) -> str | None:
    """Return an order such as "xyzw" from four column names like qx, root_quat_y or RotW, or None."""
    order = "".join(re.sub(r"[\W_]", "", name).lower()[-1:] for name in names)
    return order if sorted(order) == list("wxyz") else None


def _split(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def _words(names: list[str]) -> list[str]:
    """Return the names in lower case, without punctuation or filler words such as "joint"."""
    return ["".join(word for word in _split(name) if word not in _FILLERS) for name in names]


def _cores(names: list[str]) -> list[str]:
    """Like `_words`, but also drop the words that all names share, such as the robot's name."""
    left_out = _FILLERS | set.intersection(*(set(_split(name)) for name in names))
    return ["".join(word for word in _split(name) if word not in left_out) for name in names]


def _only_counts(header: list[str]) -> bool:
    """Return whether the names differ only by consecutive numbers, as in q7, q8, q9."""
    numbers = [re.findall(r"\d+", name) for name in header]
    if len({re.sub(r"\d+", "", name) for name in header}) > 1 or any(len(one) != 1 for one in numbers):
        return False
    first = int(numbers[0][0])
    return [int(one[0]) for one in numbers] == list(range(first, first + len(header)))
