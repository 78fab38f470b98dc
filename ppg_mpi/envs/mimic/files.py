"""Reads and writes DeepMimic's files, which are JSON with comments allowed."""

import difflib
import json
import math
import os
import re
from collections.abc import Iterable, Sequence
from typing import Any

from ppg_mpi.errors import InputError, did_you_mean

LARGEST_BYTES = 64_000_000
# Matches a JSON string or a comment. The closing quote and `*/` are optional, so that an unclosed one is
# scanned only once.
_STRING_OR_COMMENT = re.compile(rb'("(?:[^"\\\n]|\\.)*"?)|//[^\n]*|/\*.*?(?:\*/|\Z)', re.DOTALL)


class Table:
    """A JSON object with checked accessors, whose errors say where the object came from.

    Args:
        content: The parsed object.
        where: The file and the position in it, for error messages.
        check_keys: Whether `with_keys` corrects and checks the keys.
    """

    def __init__(self, content: Any, where: str, check_keys: bool = True) -> None:
        if not isinstance(content, dict):
            raise InputError(f"{where} must be a JSON object, not {content!r:.40}. Correct it.")
        self.content = content
        self.where = where
        self.check_keys = check_keys

    def with_keys(self, read: Sequence[str], others: Sequence[str] = ()) -> "Table":
        """Return a copy whose keys are spelled as in `read` and `others`, ignoring case, spaces, `_` and `-`.

        An unknown key is dropped as a comment, unless it resembles a known key or a key in `read` is missing.
        Then it is probably a typo, and raises InputError.

        Args:
            read: The keys that the caller reads.
            others: Other keys of the format, which may be left out.
        """
        if not self.check_keys:
            return self
        known = {_plain(key): key for key in (*read, *others)}
        given: dict[str, str] = {}
        for key in self.content:
            if (proper := known.get(_plain(key))) and given.setdefault(proper, key) != key:
                raise InputError(f"{self.where} has both {given[proper]} and {key}. Keep one.")
        missing = [key for key in read if key not in given]
        for key in self.content:
            if key not in given.values() and (
                missing or difflib.get_close_matches(_plain(key), known, 1, 0.8)
            ):
                hint = did_you_mean(key, missing) or did_you_mean(key, known.values())
                raise InputError(
                    f"{self.where} has {f'no {missing[0]}, and ' if missing else ''}the unknown key "
                    f"{key!r:.40}.{hint} Correct or remove it, or check that this is the right file."
                )
        return Table({proper: self.content[key] for proper, key in given.items()}, self.where)

    def get(self, key: str, default: Any = None) -> Any:
        """Return a key's value. The key is required if `default` is None."""
        if key not in self.content and default is None:
            raise InputError(
                f"{self.where} has no {key}. Add that key, or check that this is the right file."
            )
        return self.content.get(key, default)

    def number(self, key: str, default: float | None = None, at_least: float = -math.inf) -> float:
        """Return a key's value, which must be a number of at least `at_least`."""
        value = self.get(key, default)
        if key in self.content and not (is_number(value) and value >= at_least):
            bound = f" of at least {at_least:g}" if at_least > -math.inf else ""
            raise InputError(
                f"{self.where}: {key} must be a number{bound}, not {value!r:.40}. Correct the file."
            )
        return float(value)

    def word(self, key: str, choices: tuple[str, ...], default: str | None = None) -> str:
        """Return a key's value in lower case, which must be one of `choices`."""
        word = str(self.get(key, default)).lower()
        if word not in choices:
            raise InputError(
                f"{self.where}: {key} must be one of {', '.join(choices)}, not {word!r:.40}."
                + did_you_mean(word, choices)
            )
        return word

    def items(self, key: str) -> list[Any]:
        """Return a key's value, which must be a list that is not empty."""
        if not isinstance(items := self.get(key), list) or not items:
            raise InputError(
                f"{self.where}: {key} must be a list with entries, not {items!r:.40}. Correct the file."
            )
        return items

    def table(self, key: str) -> "Table":
        """Return a key's value, which must be a JSON object."""
        return Table(self.get(key), self.where, self.check_keys)

    def tables(self, key: str) -> list["Table"]:
        """Return a key's value, which must be a list of JSON objects."""
        return [
            Table(item, f"{self.where}, {key}[{index}]", self.check_keys)
            for index, item in enumerate(self.items(key))
        ]


def index_of(name: str, names: list[str], setting: str, where: str) -> int:
    """Return the index in `names` of the one joint called `name`.

    Without an exact match, case and separators are ignored, and then a prefix such as `mixamorig:`. Error
    messages say that `setting` gave the name, and that `where` has the joints.
    """
    for spelling in (str, _plain, lambda one: _plain(one.rpartition(":")[2])):
        found = [index for index, one in enumerate(names) if one and spelling(one) == spelling(name)]
        if len(found) > 1:
            raise InputError(
                f"{setting} names {name!r:.40}, which is ambiguous: {where} has "
                f"{' and '.join(names[index] for index in found)}. Give a name that only one joint has."
            )
        if found:
            return found[0]
    hint = did_you_mean(name, names) or f" It has {', '.join(filter(None, names))}."
    raise InputError(f"{setting} names {name!r:.40}, which is no joint of {where}.{hint}")


def in_order_of_detail(patterns: Iterable[str], names: list[str]) -> list[str]:
    """Sort name patterns from the most general to the most specific. Exact names come last."""
    return sorted(patterns, key=lambda one: (one in names, len(one.replace("*", "")), one))


def _plain(key: str) -> str:
    return re.sub(r"[\s_-]", "", key).lower()


def is_number(value: Any) -> bool:
    """Whether a JSON value is a finite number of reasonable size."""
    return isinstance(value, int | float) and abs(value) < 1e100


def read_bytes(path: str) -> bytes:
    """Read a file. Raise InputError if it is missing, unreadable or too large."""
    if not os.path.isfile(path):
        raise InputError(f"There is no file {path}. Check the path.")
    if os.path.getsize(path) > LARGEST_BYTES:
        raise InputError(
            f"{path} is over {LARGEST_BYTES // 10**6} MB, too large for a clip or character file. Check "
            "the path, or cut the clip."
        )
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from None


def read_table(path: str, check_keys: bool = True) -> Table:
    """Read a file that holds a JSON object, possibly with comments."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        content: dict[str, Any] = {}
        for key, value in pairs:
            if check_keys and content.get(key, value) != value:
                raise InputError(f"{path} gives {key!r:.40} twice in one object. Keep one.")
            content[key] = value
        return content

    # Strip comments from the JSON but keep their line breaks, so that parse errors name the right line.
    data = _STRING_OR_COMMENT.sub(lambda found: found[1] or b"\n" * found[0].count(b"\n"), read_bytes(path))
    try:
        return Table(json.loads(data, object_pairs_hook=without_repeats), path, check_keys)
    except json.JSONDecodeError as error:
        if error.doc.lstrip().startswith("HIERARCHY"):
            raise InputError(
                f"{path} is a BVH file. Turn it into a motion with ppg-mpi motion convert."
            ) from None
        frame = error.doc[: error.pos].partition('"Frames"')[2].count("[") - 2
        near = f", in or after frame {frame}" if frame >= 0 else ""
        raise InputError(
            f"{path} is not valid JSON at line {error.lineno}{near}: {error.msg}. Correct it."
        ) from None
    except (UnicodeError, RecursionError) as error:
        raise InputError(
            f"{path} is not JSON ({error!s:.80}). Check the path, and save it as UTF-8."
        ) from None


def as_text(content: dict[str, Any]) -> str:
    """Format as JSON, with one line for each frame, joint or body."""
    text = json.dumps(content)
    return re.sub(r'(?<=[\]}],) (?=[\[{"])|(?<=\[)(?=[\[{])', "\n", text) + "\n"
