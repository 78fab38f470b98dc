"""Converts immutable values, such as ranges, dates and dtypes, to and from lists of numbers and strings."""

import ast
import datetime
import decimal
import fractions
import functools
import pathlib
import sys
from collections.abc import Callable
from typing import Any

import numpy as np


def dtype_text(dtype: np.dtype) -> str:
    """Return a NumPy dtype as text that `dtype_from` reads."""
    return dtype.str if dtype.names is None else repr(np.lib.format.dtype_to_descr(dtype))


def dtype_from(text: str) -> np.dtype:
    """Parse a result of `dtype_text`.

    Object dtypes are refused, since a file's bytes would become pointers.
    """
    dtype = np.lib.format.descr_to_dtype(ast.literal_eval(text) if text.startswith("[") else text)
    if dtype.hasobject:
        raise ValueError(
            "The saved state has an array of objects as raw bytes, which is unsafe to load. The checkpoint "
            "is damaged or was tampered with, so use another."
        )
    return dtype


def torch_dtype_from(text: str) -> Any:
    """Return the torch dtype for a name such as "torch.float32"."""
    torch = sys.modules["torch"]
    dtype = vars(torch).get(text.removeprefix("torch."))
    if not isinstance(dtype, torch.dtype):
        raise ValueError(
            f"torch has no dtype {text}, which the saved state uses. Load it with the torch version that "
            "saved it."
        )
    return dtype


def _as_text(value: Any) -> list[Any]:
    return [str(value)]


def _as_bounds(value: Any) -> list[Any]:
    return [value.start, value.stop, value.step]


# For each immutable type's name: a function that splits a value into savable parts, and one that rebuilds it.
IMMUTABLES: dict[str, tuple[Callable[[Any], list[Any]], Callable[..., Any]]] = {
    "builtins.range": (_as_bounds, range),
    "builtins.slice": (_as_bounds, slice),
    "builtins.complex": (lambda value: [value.real, value.imag], complex),
    "decimal.Decimal": (_as_text, decimal.Decimal),
    "fractions.Fraction": (_as_text, fractions.Fraction),
    "pathlib.PosixPath": (_as_text, pathlib.Path),
    "datetime.date": (_as_text, datetime.date.fromisoformat),
    "datetime.datetime": (_as_text, datetime.datetime.fromisoformat),
    "datetime.timedelta": (lambda value: [value.days, value.seconds, value.microseconds], datetime.timedelta),
    "numpy.dtype": (lambda value: [dtype_text(value)], dtype_from),
    "numpy.str_": (_as_text, np.str_),
    "numpy.generic": (
        lambda value: [dtype_text(value.dtype), value.tobytes().hex()],
        lambda dtype, data: np.frombuffer(bytes.fromhex(data), dtype_from(dtype))[0],
    ),
    "torch.dtype": (_as_text, torch_dtype_from),
    "torch.device": (_as_text, lambda text: sys.modules["torch"].device(text)),
    "torch.Size": (list, lambda *sizes: sys.modules["torch"].Size(sizes)),
}


@functools.cache
def name_of_immutable(cls: type) -> str | None:
    """Return the class's key in IMMUTABLES, or None if it has none."""
    if issubclass(cls, np.dtype):
        return None if cls is type(np.dtype(object)) else "numpy.dtype"
    if issubclass(cls, np.number | np.bool_ | np.datetime64):
        return "numpy.generic"
    name = f"{module_name(cls).partition('.')[0]}.{cls.__name__}"
    return name if name in IMMUTABLES else None


def module_name(thing: Any) -> str:
    """Return the module that a class or function names as its own. SWIG's native classes name none."""
    return str(getattr(thing, "__module__", None))
