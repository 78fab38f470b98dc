"""Users' functions as settings: the name that config.json records for one, and the function for a name."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ppg_mpi.envs.imports import import_from_user
from ppg_mpi.envs.naming import name_of
from ppg_mpi.errors import InputError, did_you_mean

NameOrFunction = str | Callable[..., Any] | None


def names_of(choices: Mapping[str, NameOrFunction]) -> dict[str, Any]:
    """The settings that these arguments stand for. None leaves a setting alone."""
    return {
        setting: name_of(choice) if callable(choice) else choice
        for setting, choice in choices.items()
        if choice is not None
    }


def import_function(setting: str, name: str, built_in: Sequence[str] = ()) -> Callable[..., Any]:
    """The function that `setting` names. `built_in` has the other values that the setting takes."""
    module_name, _, path = name.partition(":")
    if not module_name or not path:
        kinds = " or ".join(filter(None, [", ".join(built_in), "package.module:function"]))
        raise InputError(f"{setting} must be {kinds}, not {name!r}.{did_you_mean(name, built_in)}")
    if re.search("[<(]", path) or name == "functools:partial":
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
