"""Converting between users' functions and the names under which config.json records them."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ppg_mpi.envs.imports import import_function
from ppg_mpi.envs.naming import name_of

__all__ = ["Extensions", "NameOrFunction", "import_function", "listed", "names_in", "names_of"]
NameOrFunction = str | Callable[..., Any] | None
Extensions = NameOrFunction | Sequence[str | Callable[..., Any]]
# PIECE matches a whole quoted string or else one character, so that brackets and commas inside quotes
# are not read as syntax.
PIECE = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|.""", re.DOTALL)


def names_of(choices: Mapping[str, Any]) -> dict[str, Any]:
    """Replace each function in `choices` by its name, and leave out the entries that are None."""
    return {setting: _named(choice) for setting, choice in choices.items() if choice is not None}


def listed(choice: Any) -> list[Any]:
    """Return the extensions in an argument as a flat list of names and functions.

    The argument may be None, a function, a string of one or more names, or a list of functions and strings.
    """
    if choice is None:
        return []
    items = choice if isinstance(choice, list | tuple) else [choice]
    extensions: list[Any] = []
    for item in items:
        if isinstance(item, str):
            extensions += names_in(item)
        else:
            extensions.append(item)
    return extensions


def names_in(text: str) -> list[str]:
    """Split a string of names at commas and spaces, except among the arguments of a partial."""
    names = [""]
    depth = 0
    for piece in PIECE.findall(text):
        if piece == "(":
            depth += 1
        elif piece == ")":
            depth -= 1
        if depth == 0 and (piece in ",[]" or piece.isspace()):
            names.append("")
        else:
            names[-1] += piece
    return [name for name in names if name]


def _named(choice: Any) -> Any:
    if isinstance(choice, list | tuple):
        return [_named(item) for item in choice]
    return name_of(choice) if callable(choice) else choice
