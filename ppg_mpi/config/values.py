"""Reading one value, whether it comes from Python, a flag or a config file.

This module translates the ways in which people write values, such as 100M or 1/4. msgspec then checks the
type and the range.
"""

import json
import numbers
import os
import re
import sys
from collections.abc import Callable, Iterable
from decimal import Decimal
from typing import Annotated, Any, Literal, NamedTuple, get_args

import msgspec
import numpy as np
from msgspec import Meta

from ppg_mpi.config.functions import listed
from ppg_mpi.errors import InputError, did_you_mean

SUFFIXES = {"k": 10**3, "m": 10**6, "g": 10**9, "b": 10**9}
TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
LIMIT_WORDS = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}
LARGEST_INT = 2**63 - 1

Finite = Annotated[float, Meta(ge=-sys.float_info.max, le=sys.float_info.max)]
Text = Annotated[str, Meta(pattern=r"\A[^\0]+\Z")]
# A Name is text without control characters.
Name = Annotated[str, Meta(pattern=r"\A[^\0-\x1f\x7f-\x9f\ud800-\udfff]*\Z")]
FunctionNames = Annotated[str, "one or more, with commas between"]
TaskNames = Annotated[str, "one or more tasks, with commas between"]


def read_value(name: str, value: Any, annotation: Any, choices: tuple[str, ...] = (), **limits: float) -> Any:
    """Convert a value to the annotated type, and check it.

    Args:
        name: The setting or flag, for error messages.
        value: The value, as text or as a Python object.
        annotation: A key of `KINDS`, optionally with `| None`.
        choices: The allowed words, if only some are allowed.
        **limits: msgspec's bounds `ge`, `gt`, `le` and `lt`. For a tuple, they apply to each item.

    Raises:
        InputError: The value is invalid. The message says what `name` accepts.
    """
    if type(None) in get_args(annotation):
        if value is None or (isinstance(value, str) and value.strip().lower() in ("none", "null")):
            return None
        annotation = get_args(annotation)[0]
    elif value is None and "none" in choices:
        return "none"
    kind = KINDS[annotation]
    try:
        result = msgspec.convert(kind.translate(value), kind.checked_as)
    except (ValueError, TypeError, ArithmeticError, RecursionError):
        raise InputError(f"{name} must be {kind.in_words}, not {value!r:.60}.") from None
    if choices:
        return _choose(name, result, choices)
    if limits:
        for number in result if isinstance(result, tuple) else [result]:
            _check_range(name, number, limits)
    return result


def show(value: Any) -> str:
    """Format a value as one would type it in a flag."""
    if isinstance(value, dict):
        return json.dumps(value, sort_keys=True)
    if isinstance(value, tuple):
        return ",".join(map(str, value))
    if isinstance(value, float):
        return f"{value:.10g}"
    if value is None or isinstance(value, bool):
        return str(value).lower()
    return str(value)


def _choose(name: str, word: str, choices: tuple[str, ...]) -> str:
    try:
        return msgspec.convert(word.lower(), Literal[choices])
    except ValueError:
        hint = did_you_mean(word, choices)
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {word!r:.60}.{hint}") from None


def _check_range(name: str, number: float, limits: dict[str, Any]) -> None:
    try:
        msgspec.convert(number, Annotated[type(number), Meta(**limits)])
    except msgspec.ValidationError:
        wanted = " and ".join(f"{LIMIT_WORDS[key]} {limit}" for key, limit in limits.items())
        raise InputError(f"{name} must be {wanted}, not {number}.") from None


def _as_float(value: Any) -> Any:
    if isinstance(value, str) and "/" in value:
        numerator, denominator = value.split("/")
        return float(numerator) / float(denominator)
    return value if isinstance(value, bool) else float(value)


def _as_int(value: Any) -> Any:
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        return value
    text = str(value).strip().lower()
    # Integers are parsed with Decimal: as a float, 1.1M is not a whole number, and a large seed loses digits.
    number = Decimal(text[:-1]) * SUFFIXES[text[-1]] if text[-1:] in SUFFIXES else Decimal(text)
    # The magnitude is checked before `int` is called, because converting a number such as 1e999999 is slow.
    is_whole = abs(number) <= LARGEST_INT and number == number.to_integral_value()
    return int(number) if is_whole else text


def _as_bool(value: Any) -> Any:
    return TRUTH.get(str(value).strip().lower(), value)


def _as_text(value: Any) -> Any:
    return os.fspath(value).strip()


def _as_list(value: Any) -> list[Any]:
    if isinstance(value, str):
        return re.findall(r"[^\s,()\[\]]+", value)
    return list(value) if isinstance(value, Iterable) else [value]


def _as_ints(value: Any) -> Any:
    # Sets, dicts and bytes are refused: they are iterable, but are not ordered lists of numbers.
    if isinstance(value, set | frozenset | dict | bytes):
        raise TypeError
    return [_as_int(item) for item in _as_list(value)]


def _as_names(value: Any) -> Any:
    return list(dict.fromkeys(_as_list(value)))


def _as_function_names(value: Any) -> Any:
    return ",".join(listed(value))


def _as_task_names(value: Any) -> Any:
    return ",".join(value) if isinstance(value, list | tuple) else _as_text(value)


def _as_table(value: Any) -> Any:
    """Pass a dict through JSON, so that a run uses exactly the values that its config.json will store."""
    table = json.loads(value) if isinstance(value, str) else value
    return json.loads(json.dumps(table, default=np.generic.item, allow_nan=False))


class Kind(NamedTuple):
    """How to read and check the values of one annotated type."""

    translate: Callable[[Any], Any]  # `translate` converts text, or a NumPy value, to a plain Python value.
    checked_as: Any  # `checked_as` is the type that msgspec checks a setting's value against.
    in_words: str  # `in_words` describes a setting's accepted values, for error messages.


KINDS: dict[Any, Kind] = {
    float: Kind(_as_float, Finite, "a finite number, such as 0.25, 5e-4 or 1/4"),
    int: Kind(_as_int, int, "a whole number, such as 64, 1e8, 100_000_000 or 100M"),
    bool: Kind(_as_bool, bool, "true or false"),
    str: Kind(_as_text, Text, "a name or path"),
    TaskNames: Kind(_as_task_names, Text, "a name, or a list of names"),
    FunctionNames: Kind(_as_function_names, Text, "package.module:Class, or a list of such names"),
    dict[str, Any]: Kind(_as_table, dict[str, Any], """a JSON object, such as '{"g": 9.8, "fast": true}'"""),
    tuple[str, ...]: Kind(
        _as_names, Annotated[tuple[Name, ...], Meta(min_length=1)], "names, such as is_success,score"
    ),
    tuple[int, ...]: Kind(
        _as_ints, Annotated[tuple[int, ...], Meta(min_length=1)], "whole numbers, such as 16,32,32"
    ),
}
