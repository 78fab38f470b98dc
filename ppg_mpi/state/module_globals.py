"""Noticing that users' code keeps state in a module's global variables, which no checkpoint holds.

They are not restored, since they belong to the whole program: its log, its connections, its other runs.
"""

import marshal
import types
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

from ppg_mpi.state.kinds import kind_of
from ppg_mpi.state.known import Known
from ppg_mpi.state.walk import Walk


class ModuleGlobals:
    """Watches those that the methods of `classes` mention, also through the functions that they call."""

    def __init__(self, classes: Iterable[type]) -> None:
        self._places: dict[str, tuple[dict[str, Any], str]] = {}
        known = Known()
        waiting = [member for cls in set(classes) for base in cls.__mro__ for member in vars(base).values()]
        seen = set()
        while waiting:
            function = waiting.pop()
            if not isinstance(function, types.FunctionType) or function in seen:
                continue
            seen.add(function)
            table = function.__globals__
            if not known.is_users(module := table.get("__name__", "builtins")):
                continue
            for name in table.keys() & _names_in(function.__code__):
                waiting.append(table[name])
                if kind_of(type(table[name])) not in ("constant", "class", "function"):
                    self._places[f"{module}.{name}"] = table, name
        self._first = self._checksums()

    @property
    def changed(self) -> list[str]:
        return sorted(name for name, checksum in self._checksums().items() if checksum != self._first[name])

    def _checksums(self) -> dict[str, int]:
        return {
            title: zlib.crc32(marshal.dumps(Walk(Known()).copy_of(table.get(name)), 2))
            for title, (table, name) in self._places.items()
        }


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _names_in(inner)
