"""Reading one setting's value, whether it comes from Python, a flag or a config file."""

import json
import math
import numbers
import operator
import os
import re
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, get_args

import numpy as np

from ppg_mpi.errors import InputError, did_you_mean

SUFFIXES = {"k": 10**3, "m": 10**6, "g": 10**9, "b": 10**9}
TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
LARGEST = 2**63


@dataclass(frozen=True)
class Rule:
    """What a setting means, and which values it takes."""

    help: str
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    below: float | None = None
    choices: tuple[str, ...] = ()

    def read(self, name: str, value: Any, annotation: Any) -> Any:
        """The value as the annotated type, or an InputError that says what the setting takes."""
        if value is None and "none" in self.choices:
            return "none"
        if type(None) in get_args(annotation):
            if value is None or (isinstance(value, str) and value.strip().lower() in ("none", "null")):
                return None
            annotation = get_args(annotation)[0]
        reader, wanted = READERS[annotation]
        try:
            result = reader(value)
        except (ValueError, TypeError, KeyError, ArithmeticError, RecursionError):
            raise InputError(f"{name} must be {wanted}, not {value!r:.60}.") from None
        if self.choices:
            return self._choose(name, result)
        for item in result if isinstance(result, tuple) else [result]:
            self._check_range(name, item)
        return result

    def _choose(self, name: str, word: str) -> str:
        if word.lower() not in self.choices:
            hint = did_you_mean(word, self.choices)
            raise InputError(f"{name} must be one of {', '.join(self.choices)}, not {word!r:.60}.{hint}")
        return word.lower()

    def _check_range(self, name: str, number: float) -> None:
        bounds = [
            ("at least", operator.ge, self.at_least),
            ("above", operator.gt, self.above),
            ("at most", operator.le, self.at_most),
            ("below", operator.lt, self.below),
        ]
        if not all(bound is None or holds(number, bound) for _, holds, bound in bounds):
            wanted = " and ".join(f"{words} {bound}" for words, _, bound in bounds if bound is not None)
            raise InputError(f"{name} must be {wanted}, not {number}.")


def show(value: Any) -> str:
    """A value as one would type it in a flag."""
    if isinstance(value, dict):
        return json.dumps(value, sort_keys=True)
    if isinstance(value, tuple):
        return ",".join(map(str, value))
    if isinstance(value, float):
        return f"{value:.10g}"
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def read_float(value: Any) -> float:
    if isinstance(value, bool):
        raise TypeError
    if isinstance(value, str) and "/" in value:
        numerator, denominator = value.split("/")
        value = float(numerator) / float(denominator)
    if not math.isfinite(number := float(value)):
        raise ValueError
    return number


def read_int(value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        raise TypeError
    text = str(value).strip().lower()
    # Decimal, because 1.1M is not whole in binary floating point, and large seeds would lose digits.
    number = Decimal(text[:-1]) * SUFFIXES[text[-1]] if text[-1:] in SUFFIXES else Decimal(text)
    if not abs(number) < LARGEST or number != number.to_integral_value():
        raise ValueError
    return int(number)


def read_bool(value: Any) -> bool:
    return TRUTH[str(value).strip().lower()]


def read_text(value: Any) -> str:
    text = os.fspath(value).strip()
    if not text or "\0" in text:
        raise ValueError
    return str(text)


def read_ints(value: Any) -> tuple[int, ...]:
    if isinstance(value, str):
        value = re.findall(r"[^\s,()\[\]]+", value)
    items = value if isinstance(value, list | tuple | np.ndarray) else [value]
    if not len(items):
        raise ValueError
    return tuple(map(read_int, items))


def read_names(value: Any) -> tuple[str, ...]:
    names = re.findall(r"[^\s,()\[\]]+", value) if isinstance(value, str) else list(value)
    if not names or not all(isinstance(name, str) and name.isprintable() for name in names):
        raise ValueError
    return tuple(dict.fromkeys(names))


def read_table(value: Any) -> dict[str, Any]:
    """Through JSON, so that a run gets exactly what its config.json will give back."""
    table = json.loads(value if isinstance(value, str) else json.dumps(value, default=np.generic.item))
    if not isinstance(table, dict):
        raise TypeError
    json.dumps(table, allow_nan=False)
    return table


READERS: dict[Any, Any] = {
    float: (read_float, "a finite number, such as 0.25, 5e-4 or 1/4"),
    int: (read_int, "a whole number, such as 64, 1e8, 100_000_000 or 100M"),
    bool: (read_bool, "true or false"),
    str: (read_text, "a name or path"),
    dict[str, Any]: (read_table, """a JSON object, such as '{"g": 9.8, "fast": true}'"""),
    tuple[str, ...]: (read_names, "names, such as is_success,score"),
    tuple[int, ...]: (read_ints, "whole numbers, such as 16,32,32"),
}
