"""DeepMimic's files: JSON, with comments allowed."""

import json
import math
import os
import re
from typing import Any

from ppg_mpi.errors import InputError, did_you_mean

LARGEST_BYTES = 64_000_000
# The closing marks are optional so that an unclosed string or comment is scanned once.
_STRING_OR_COMMENT = re.compile(rb'("(?:[^"\\\n]|\\.)*"?)|//[^\n]*|/\*.*?(?:\*/|\Z)', re.DOTALL)


class Table:
    """A JSON object whose errors say where it came from."""

    def __init__(self, content: Any, where: str) -> None:
        if not isinstance(content, dict):
            raise InputError(f"{where} must be a JSON object, not {content!r:.40}. Correct it.")
        self.content, self.where = content, where

    def get(self, key: str, default: Any = None) -> Any:
        if key not in self.content and default is None:
            raise InputError(f"{self.where} has no {key}. Add it, or check that this is the right file.")
        return self.content.get(key, default)

    def number(self, key: str, default: float | None = None, at_least: float = -math.inf) -> float:
        value = self.get(key, default)
        if key in self.content and not (is_number(value) and value >= at_least):
            bound = f" of at least {at_least:g}" if at_least > -math.inf else ""
            raise InputError(f"{self.where}: {key} must be a number{bound}, not {value!r:.40}.")
        return float(value)

    def word(self, key: str, choices: tuple[str, ...], default: str | None = None) -> str:
        word = str(self.get(key, default)).lower()
        if word not in choices:
            raise InputError(
                f"{self.where}: {key} must be one of {', '.join(choices)}, not {word!r:.40}."
                + did_you_mean(word, choices)
            )
        return word

    def items(self, key: str) -> list[Any]:
        if not isinstance(items := self.get(key), list) or not items:
            raise InputError(f"{self.where}: {key} must be a list with entries, not {items!r:.40}.")
        return items

    def tables(self, key: str) -> list["Table"]:
        return [Table(item, f"{self.where}, {key}[{index}]") for index, item in enumerate(self.items(key))]


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < 1e100


def require_file(path: str) -> None:
    if not os.path.isfile(path):
        raise InputError(f"There is no file {path}. Check the path.")
    if os.path.getsize(path) > LARGEST_BYTES:
        raise InputError(f"{path} is over {LARGEST_BYTES // 10**6} MB. Check the path, or cut the clip.")


def read_table(path: str) -> Table:
    require_file(path)
    try:
        with open(path, "rb") as file:
            # A comment's line ends stay, so that errors name the right line.
            data = _STRING_OR_COMMENT.sub(
                lambda found: found[1] or b"\n" * found[0].count(b"\n"), file.read()
            )
        return Table(json.loads(data), path)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from None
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
    """JSON with a line for each frame, joint or body."""
    text = json.dumps(content)
    return re.sub(r'(?<=[\]}],) (?=[\[{"])|(?<=\[)(?=[\[{])', "\n", text) + "\n"
