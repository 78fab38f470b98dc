"""Importing optional packages and users' modules."""

import contextlib
import importlib
import io
import os
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from types import ModuleType

from ppg_mpi.errors import InputError, install_hint


def installed(module: str) -> bool:
    return find_spec(module) is not None


def require_mujoco() -> None:
    if not (installed("mujoco") and installed("mujoco.batch")):
        raise InputError(f"Motion imitation needs MuJoCo 4.2 or later. {install_hint('mimic')}")


def import_quietly(module: str) -> ModuleType:
    """Import a module without the notice that legacy gym prints, which every rank would repeat."""
    if module in sys.modules:
        return importlib.import_module(module)
    with contextlib.redirect_stderr(io.StringIO()):
        return importlib.import_module(module)


def import_from_user(module: str) -> ModuleType:
    with _searching_the_current_folder():
        return importlib.import_module(module)


def locate(module: str) -> str | None:
    """Where `import_from_user` would find the top of a module's package, if at all. This runs none of it."""
    top = module.partition(".")[0]
    if top in sys.modules:
        found = sys.modules[top]
        return getattr(found, "__file__", None) or next(iter(getattr(found, "__path__", ())), "")
    with _searching_the_current_folder():
        spec = find_spec(top) if top else None
        return (spec.origin or next(iter(spec.submodule_search_locations or ()), "")) if spec else None


@contextlib.contextmanager
def _searching_the_current_folder() -> Iterator[None]:
    """Last of all. A console script does not look there by itself."""
    sys.path.append(folder := os.getcwd())
    try:
        yield
    finally:
        del sys.path[max(at for at, entry in enumerate(sys.path) if entry == folder)]
