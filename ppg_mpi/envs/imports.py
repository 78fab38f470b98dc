"""Importing the optional environment packages."""

import contextlib
import importlib
import io
import sys
from importlib.util import find_spec
from types import ModuleType


def installed(module: str) -> bool:
    return find_spec(module) is not None


def import_quietly(module: str) -> ModuleType:
    """Import a module without the notice that legacy gym prints, which every rank would repeat."""
    if module in sys.modules:
        return importlib.import_module(module)
    with contextlib.redirect_stderr(io.StringIO()):
        return importlib.import_module(module)
