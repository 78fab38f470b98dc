"""Detects when users' code keeps state in a module's global variables, which no checkpoint holds.

Globals are not restored, because they belong to the whole program, with its logs, connections and other runs.
"""

import marshal
import zlib
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from ppg_mpi.state.code import Reach
from ppg_mpi.state.known import Known, name_of
from ppg_mpi.state.walk import Walk


class ModuleGlobals:
    """Watches the globals that the user's code can reach, and the defaults and attributes of its functions.

    Args:
        reaches: What the user's classes and functions use.
        saved: Objects that checkpoints already save, whose changes are therefore ignored.
    """

    def __init__(self, reaches: Iterable[Reach], saved: Iterable[Any]) -> None:
        self._readers: dict[str, Callable[[], Any]] = {}
        for reach in set(reaches):
            self._readers |= {
                title: partial(table.get, name) for title, (table, name) in reach.variables.items()
            }
            self._readers |= {".".join(name_of(one)): partial(_kept_by, one) for one in reach.functions}
        self._saved = Known()
        for number, thing in enumerate(saved):
            self._saved.add(str(number), thing, constant=True)
        self._first = self._checksums()

    @property
    def changed(self) -> list[str]:
        """The names of the watched globals and functions that have changed since construction."""
        return sorted(name for name, checksum in self._checksums().items() if checksum != self._first[name])

    def _checksums(self) -> dict[str, int]:
        return {
            title: zlib.crc32(marshal.dumps(Walk(self._saved).copy_of(read()), 2))
            for title, read in self._readers.items()
        }


def _kept_by(function: Any) -> tuple[Any, ...]:
    return function.__defaults__, function.__kwdefaults__, vars(function)
