"""Loads the native library, and picks the widest instruction set that this CPU runs."""

import ctypes
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ppg_mpi.errors import InputError

_NARROWEST_FIRST = ("portable", "avx2", "avx512")
_REBUILD = "install a C compiler (gcc or clang), then install ppg_mpi again"


@functools.cache
def _load() -> ctypes.CDLL | str:
    """Return the loaded library, or the reason why it cannot be loaded."""
    # torch is imported before the C library is loaded, so that both use torch's OpenMP runtime.
    import torch  # noqa: F401

    path = Path(__file__).with_name("_native.abi3.so")
    if not path.exists():
        return f"the native library is not built; {_REBUILD}"
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        return f"the native library does not load ({error}); {_REBUILD}"


def why_unavailable() -> str | None:
    """Return why the kernels cannot run here and how to fix that, or None if they can run."""
    library = _load()
    return library if isinstance(library, str) else None


@functools.cache
def instruction_sets() -> tuple[str, ...]:
    """Return the instruction sets that this CPU runs, narrowest first. Without the library there are none."""
    library = _load()
    return () if isinstance(library, str) else _NARROWEST_FIRST[: library.count_instruction_sets()]


def instruction_set() -> str:
    """Return the instruction set in use: the widest available, unless PPG_MPI_ISA names another."""
    usable = instruction_sets()
    if not usable:
        raise RuntimeError(why_unavailable())
    name = os.environ.get("PPG_MPI_ISA") or usable[-1]
    if name not in usable:
        raise InputError(
            f"PPG_MPI_ISA is {name!r}, but this CPU runs {', '.join(usable)}. "
            "Set the variable to one of those, or unset it."
        )
    return name


def function(name: str, result: Any, *arguments: Any, isa: str | None = None) -> Callable[..., Any]:
    """Return the C function that `KERNEL(name)` defines.

    Args:
        name: The function's name without its instruction-set suffix.
        result: The ctypes type of the result, or None for void.
        *arguments: The ctypes types of the arguments.
        isa: The instruction set. The default is the one in use.
    """
    return _bind(f"{name}_{isa or instruction_set()}", result, arguments)


@functools.cache
def _bind(symbol: str, result: Any, arguments: tuple[Any, ...]) -> Callable[..., Any]:
    try:
        bound = getattr(_load(), symbol)
    except AttributeError:
        raise RuntimeError(
            f"The native library lacks {symbol}, so it is out of date. Install ppg_mpi again, "
            "or in a checkout run: python setup.py build_ext --inplace"
        ) from None
    bound.restype = result
    bound.argtypes = arguments
    return bound
