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


def import_function(setting: str, name: str, built_in: Sequence[str] = ()) -> Callable[..., Any]:
    """The function that `setting` names. `built_in` has the other values that the setting takes."""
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
