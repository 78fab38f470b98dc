"""A character with its gains and its motion, read from the files that the options name."""

import json
from collections.abc import Callable
from functools import cached_property, lru_cache
from hashlib import sha256
from typing import Any
from zlib import crc32

import numpy as np

from ppg_mpi.envs.mimic import biped
from ppg_mpi.envs.mimic.character import Character, read_gains
from ppg_mpi.envs.mimic.files import Table, read_bytes, read_table
from ppg_mpi.envs.mimic.motion import Motion
from ppg_mpi.envs.mimic.options import Options

_NEAR_THE_GROUND = 0.02  # metres


def read_character(path: str | None) -> Character:
    return Character(_table(path, biped.character))


def read_motion(path: str | None, character: Character) -> Motion:
    return Motion(_table(path, biped.walk), character)


class Clip:
    def __init__(
        self,
        motion: str | None,
        character: str | None,
        controller: str | None,
        loop_turns: bool = True,
        check_keys: bool = True,
    ) -> None:
        tables = (
            _table(character, biped.character, check_keys),
            _table(controller, biped.controller, check_keys),
            _table(motion, biped.walk, check_keys),
        )
        self.character = Character(tables[0])
        self.gains = read_gains(tables[1], self.character)
        self.motion = Motion(tables[2], self.character, loop_turns)
        # The built-in walk is left out, since its last digits can depend on the machine's sine.
        contents = [table.content for table in tables[: 3 if motion else 2]]
        self.checksum = crc32(json.dumps(contents, sort_keys=True).encode())

    @cached_property
    def grounded(self) -> np.ndarray:
        """For each body, whether the motion itself brings it to the ground."""
        from ppg_mpi.envs.mimic.physics import survey  # Reading files needs no MuJoCo.

        return survey(self.character, self.motion.poses)[0].min(0) < _NEAR_THE_GROUND


def shared_clip(options: Options) -> Clip:
    """Parsed once for each content of its files, since an evaluation makes an environment per episode."""
    paths = (options.motion, options.character, options.controller)
    digests = tuple(path and sha256(read_bytes(path)).hexdigest() for path in paths)
    return _parsed(digests, *paths, options.loop_turns, options.check_keys)


@lru_cache(maxsize=2)
def _parsed(digests: tuple[str | None, ...], *arguments: Any) -> Clip:
    return Clip(*arguments)


def _table(path: str | None, built_in: Callable[[], dict[str, Any]], check_keys: bool = True) -> Table:
    return read_table(path, check_keys) if path else Table(built_in(), "the built-in biped")
