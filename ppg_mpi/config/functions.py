"""Users' functions as settings: the name that config.json records for one, and the function for a name."""

from collections.abc import Callable, Mapping
from typing import Any

from ppg_mpi.envs.imports import import_function
from ppg_mpi.envs.naming import name_of

__all__ = ["NameOrFunction", "import_function", "names_of"]
NameOrFunction = str | Callable[..., Any] | None


def names_of(choices: Mapping[str, NameOrFunction]) -> dict[str, Any]:
    """The settings that these arguments stand for. None leaves a setting alone."""
    return {
        setting: name_of(choice) if callable(choice) else choice
        for setting, choice in choices.items()
        if choice is not None
    }
