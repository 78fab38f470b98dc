"""A character with its gains and its motion, read from the files that the options name."""

import json
from collections.abc import Callable
from typing import Any
from zlib import crc32

from ppg_mpi.envs.mimic import biped
from ppg_mpi.envs.mimic.character import Character, read_gains
from ppg_mpi.envs.mimic.files import Table, read_table
from ppg_mpi.envs.mimic.motion import Motion


def read_character(path: str | None) -> Character:
    return Character(_table(path, biped.character))


def read_motion(path: str | None, character: Character) -> Motion:
    return Motion(_table(path, biped.walk), character)


class Clip:
    def __init__(self, motion: str | None, character: str | None, controller: str | None) -> None:
        tables = (
            _table(character, biped.character),
            _table(controller, biped.controller),
            _table(motion, biped.walk),
        )
        self.character = Character(tables[0])
        self.gains = read_gains(tables[1], self.character)
        self.motion = Motion(tables[2], self.character)
        # The built-in walk is left out, since its last digits can depend on the machine's sine.
        contents = [table.content for table in tables[: 3 if motion else 2]]
        self.checksum = crc32(json.dumps(contents, sort_keys=True).encode())


def _table(path: str | None, built_in: Callable[[], dict[str, Any]]) -> Table:
    return read_table(path) if path else Table(built_in(), "the built-in biped")
