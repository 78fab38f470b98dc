"""What a run can record about a Python function: its name, and the values that it carries."""

import dis
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np


def name_of(function: Any) -> str:
    """module:function, which can be imported again unless it has brackets of some kind.

    A partial's arguments are part of its name, so that a resume with other arguments is refused.
    """
    if isinstance(function, partial):
        keywords = [f"{key}={_describe(value)}" for key, value in sorted(function.keywords.items())]
        return f"{name_of(function.func)}({', '.join([*map(_describe, function.args), *keywords])})"
    if not hasattr(function, "__qualname__"):
        return f"{name_of(type(function))}(...)"
    if not isinstance(owner := getattr(function, "__self__", None), type | ModuleType | None):
        return f"{name_of(type(owner))}(...).{function.__name__}"  # A method, which needs its object.
    return f"{function.__module__}:{function.__qualname__}"


def carried_values(function: Any) -> dict[str, Any]:
    """What tells apart functions of one name: a partial's arguments, or the numbers and text that a lambda
    or an inner function uses.
    """
    if isinstance(function, partial):
        given = {str(at): value for at, value in enumerate(function.args)} | function.keywords
        described = {name: _plain(v) if _is_plain(v) else _describe(v) for name, v in given.items()}
        return carried_values(function.func) | described
    if not isinstance(function, FunctionType) or "<" not in function.__qualname__:
        return {}
    code, steps = function.__code__, list(_instructions(function.__code__))
    values = {
        one.argval: function.__globals__.get(one.argval) for one in steps if one.opname == "LOAD_GLOBAL"
    }
    parameters = reversed(code.co_varnames[: code.co_argcount])
    values |= dict(zip(parameters, reversed(function.__defaults__ or ()), strict=False))
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable is not set yet.
            values[name] = cell.cell_contents
    carried = {name: _plain(value) for name, value in values.items() if _is_plain(value)}
    literals = [one.argval for one in steps if one.opname in ("LOAD_CONST", "LOAD_SMALL_INT")]
    if function.__name__ == "<lambda>" and (literals := list(filter(_is_plain, literals))):
        carried["literals"] = ", ".join(map(repr, literals))
    return carried


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    for one in dis.get_instructions(code):
        yield from _instructions(one.argval) if isinstance(one.argval, CodeType) else [one]


def _is_plain(value: Any) -> bool:
    return isinstance(value, str | int | float | os.PathLike | np.integer | np.floating)


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _describe(value: Any) -> str:
    """Without any memory address, which would differ in the next job."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_describe, value))}]"
    if isinstance(value, Mapping):
        items = sorted(f"{_describe(key)}: {_describe(item)}" for key, item in value.items())
        return f"{{{', '.join(items)}}}"
    if isinstance(value := _plain(value), str | int | float | None):
        return repr(value)
    return name_of(value if callable(value) else type(value))
