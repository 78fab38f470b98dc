"""Importing optional packages and users' modules."""

import contextlib
import importlib
import io
import os
import sys
from importlib.util import find_spec
from types import ModuleType

from ppg_mpi.errors import InputError


def installed(module: str) -> bool:
    return find_spec(module) is not None


def require_mujoco() -> None:
    if not (installed("mujoco") and installed("mujoco.batch")):
        raise InputError("Motion imitation needs MuJoCo 4.2 or later. Run: pip install 'ppg_mpi[mimic]'")


def import_quietly(module: str) -> ModuleType:
    """Import a module without the notice that legacy gym prints, which every rank would repeat."""
    if module in sys.modules:
        return importlib.import_module(module)
    with contextlib.redirect_stderr(io.StringIO()):
        return importlib.import_module(module)


def import_from_user(module: str) -> ModuleType:
    """Import a module that is installed or in the current folder, where a console script does not look."""
    sys.path.append(folder := os.getcwd())
    try:
        return importlib.import_module(module)
    finally:
        del sys.path[max(at for at, entry in enumerate(sys.path) if entry == folder)]
