"""Importing optional packages and users' modules."""

import contextlib
import importlib
import io
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from ppg_mpi.errors import InputError, did_you_mean, install_hint


def installed(module: str) -> bool:
    """Whether a module can be found, without importing it."""
    return find_spec(module) is not None


def require_mujoco() -> None:
    """Raise InputError unless a MuJoCo with batched stepping is installed."""
    if not (installed("mujoco") and installed("mujoco.batch")):
        raise InputError(f"Motion imitation needs MuJoCo 4.2 or later. {install_hint('mimic')}")


def import_quietly(module: str) -> ModuleType:
    """Import a module without the notice that legacy gym prints, which every rank would repeat."""
    if module in sys.modules:
        return importlib.import_module(module)
    with contextlib.redirect_stderr(io.StringIO()):
        return importlib.import_module(module)


def import_from_user(module: str) -> ModuleType:
    """Import a user's module, which may also be in the current folder."""
    with _searching_the_current_folder():
        return importlib.import_module(module)


def import_function(setting: str, name: str, built_in: Sequence[str] = ()) -> Callable[..., Any]:
    """Import the function that a setting names.

    Args:
        setting: The setting's name, for error messages.
        name: The setting's value, as package.module:function.
        built_in: The other values that the setting accepts, for error messages.
    """
    module_name, _, path = name.partition(":")
    if not module_name or not path:
        kinds = " or ".join(filter(None, [", ".join(built_in), "package.module:function"]))
        raise InputError(f"{setting} must be {kinds}, not {name!r}.{did_you_mean(name, built_in)}")
    if re.search("[<(]", path):
        raise InputError(
            f"The {setting} {name} is a Python object that cannot be imported by name. "
            f"Pass it again in Python, as {setting}=; for the command line, define it at the top of a module."
        )
    try:
        found: Any = import_from_user(module_name)
    except (ImportError, AttributeError, TypeError) as error:
        fix = "Leave out the .py" if module_name.endswith(".py") else "Put its module on PYTHONPATH"
        raise _not_importable(setting, name, f"{error}. {fix}") from None
    for part in path.split("."):
        if not callable(getattr(found, part, None)):
            advice = f"{module_name} has no function {path}.{did_you_mean(part, dir(found))} Name one in it"
            if module_name == "__main__":
                advice = "it was defined in the script that started the run. Run that script again"
            raise _not_importable(setting, name, advice)
        found = getattr(found, part)
    return found


def _not_importable(setting: str, name: str, advice: str) -> InputError:
    return InputError(
        f"Cannot import the {setting} {name}: {advice}, or in Python pass the function itself as {setting}=."
    )


def locate(module: str) -> str | None:
    """Return the path at which `import_from_user` would find a module's top-level package, or None.

    None of the package's code is run.
    """
    top = module.partition(".")[0]
    if top in sys.modules:
        found = sys.modules[top]
        return getattr(found, "__file__", None) or next(iter(getattr(found, "__path__", ())), "")
    with _searching_the_current_folder():
        spec = find_spec(top) if top else None
        return (spec.origin or next(iter(spec.submodule_search_locations or ()), "")) if spec else None


@contextlib.contextmanager
def _searching_the_current_folder() -> Iterator[None]:
    """Put the current folder last on `sys.path` for the block.

    A console script does not search it otherwise.
    """
    sys.path.append(folder := os.getcwd())
    try:
        yield
    finally:
        del sys.path[max(at for at, entry in enumerate(sys.path) if entry == folder)]
