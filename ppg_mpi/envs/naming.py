"""What a run records about a Python function: its name, and the values that are bound into it."""

import dis
import inspect
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from ppg_mpi.envs.credentials import HIDDEN, hidden


def name_of(function: Any) -> str:
    """Return a function's name as module:function. A name without brackets of any kind can be imported again.

    A partial's arguments are part of its name, so that a resume with other arguments is refused.
    """
    if isinstance(function, partial):
        positional = [_describe(value) for value in _positional_arguments(function)]
        keywords = [f"{k}={_describe(hidden(value, k))}" for k, value in sorted(function.keywords.items())]
        return f"{name_of(function.func)}({', '.join([*positional, *keywords])})"
    if not hasattr(function, "__qualname__"):
        return f"{name_of(type(function))}(...)"
    if not isinstance(owner := getattr(function, "__self__", None), type | ModuleType | None):
        # Name a bound method as `Class(...).method`, since it cannot be imported without its object.
        return f"{name_of(type(owner))}(...).{function.__name__}"
    return f"{function.__module__}:{function.__qualname__}"


def carried_values(function: Any) -> dict[str, Any]:
    """Return the values that distinguish functions of the same name, with secrets hidden.

    These are a partial's arguments, or the numbers and strings that a lambda or a nested function uses.
    """
    if isinstance(function, partial):
        given = {str(at): value for at, value in enumerate(_positional_arguments(function))}
        given |= {name: hidden(value, name) for name, value in function.keywords.items()}
        described = {name: _plain(v) if _is_plain(v) else _describe(v) for name, v in given.items()}
        return carried_values(function.func) | described
    if not _is_inner(function):
        return {}
    carried = {name: _plain(value) for name, value in _variables(function).items() if _is_plain(value)}
    steps = _instructions(function.__code__)
    literals = [one.argval for one in steps if one.opname in ("LOAD_CONST", "LOAD_SMALL_INT")]
    if function.__name__ == "<lambda>" and (literals := list(filter(_is_plain, literals))):
        carried["literals"] = HIDDEN if _secret_literals(function) else ", ".join(map(repr, literals))
    return carried


def values_by_name(function: Any) -> dict[str, Any]:
    """Return the values bound into a function, by name, without hiding keys and passwords."""
    if isinstance(function, partial):
        return values_by_name(function.func) | dict(_named_positionals(function)) | function.keywords
    if not _is_inner(function):
        return {}
    variables = {name: value for name, value in _variables(function).items() if isinstance(value, str | dict)}
    return variables | {"secrets": _secret_literals(function)}


def _is_inner(function: Any) -> bool:
    return isinstance(function, FunctionType) and "<" in function.__qualname__


def _variables(function: FunctionType) -> dict[str, Any]:
    """Return the globals that the function reads, its defaults and its closure variables, by name."""
    code = function.__code__
    read = [step.argval for step in _instructions(code) if step.opname == "LOAD_GLOBAL"]
    values = {name: function.__globals__.get(name) for name in read}
    parameters = reversed(code.co_varnames[: code.co_argcount])
    values |= dict(zip(parameters, reversed(function.__defaults__ or ()), strict=False))
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # Reading a closure variable that has no value yet raises ValueError.
            values[name] = cell.cell_contents
    return values


def _positional_arguments(function: "partial[Any]") -> list[Any]:
    """Return a partial's positional arguments with secrets hidden.

    The parameters' names identify the secrets.
    """
    return [hidden(value, name) for name, value in _named_positionals(function)]


def _named_positionals(function: "partial[Any]") -> list[tuple[str, Any]]:
    names: list[str] = []
    with suppress(ValueError, TypeError):  # `inspect.signature` may raise for a function written in C.
        names = list(inspect.signature(function.func).parameters)
    names += [""] * len(function.args)
    return list(zip(names, function.args, strict=False))


def _secret_literals(function: FunctionType) -> list[str]:
    """Return the function's string literals, if one of its keywords or dict keys is the name of a secret.

    All the literals are suspect, because bytecode does not readily show which one belongs to which name.
    """
    code = function.__code__
    constants = [step.argval for step in _instructions(code) if step.opname == "LOAD_CONST"]
    texts = [constant for constant in constants if isinstance(constant, str)]
    keywords = [str(name) for names in code.co_consts if isinstance(names, tuple) for name in names]
    return [
        text
        for text in texts
        if any(hidden(text, name) == HIDDEN for name in [*keywords, *texts] if name != text)
    ]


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
    """Describe a value without any memory address, which would differ in the next job."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_describe, value))}]"
    if isinstance(value, Mapping):
        items = sorted(f"{_describe(key)}: {_describe(item)}" for key, item in value.items())
        return f"{{{', '.join(items)}}}"
    if isinstance(value := _plain(value), str | int | float | None):
        return repr(value)
    return name_of(value if callable(value) else type(value))
