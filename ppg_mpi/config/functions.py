"""Users' functions as settings: the name that config.json records for one, and the function for a name."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ppg_mpi.envs.imports import import_function
from ppg_mpi.envs.naming import name_of

__all__ = ["Extensions", "NameOrFunction", "import_function", "listed", "names_in", "names_of"]
NameOrFunction = str | Callable[..., Any] | None
Extensions = NameOrFunction | Sequence[str | Callable[..., Any]]
# Quoted text is one piece, since it may hold a bracket or a comma.
PIECE = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|.""", re.DOTALL)


def names_of(choices: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that these arguments stand for. None leaves a setting alone."""
    return {setting: _named(choice) for setting, choice in choices.items() if choice is not None}


def listed(choice: Any) -> list[Any]:
    """The extensions that an argument gives, each as a name or a function."""
    items = choice if isinstance(choice, list | tuple) else [] if choice is None else [choice]
    return [one for item in items for one in (names_in(item) if isinstance(item, str) else [item])]


def names_in(text: str) -> list[str]:
    """Commas and spaces separate names, except among the arguments of a partial."""
    names = [""]
    depth = 0
    for piece in PIECE.findall(text):
        depth += (piece == "(") - (piece == ")")
        if depth == 0 and (piece in ",[]" or piece.isspace()):
            names.append("")
        else:
            names[-1] += piece
    return [name for name in names if name]


def _named(choice: Any) -> Any:
    if isinstance(choice, list | tuple):
        return [_named(item) for item in choice]
    return name_of(choice) if callable(choice) else choice
