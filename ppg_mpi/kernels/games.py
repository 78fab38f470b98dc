"""Steps groups of Procgen games on native threads, through csrc/games.c."""

from collections.abc import Sequence
from ctypes import c_int, c_void_p

import numpy as np

from ppg_mpi.kernels import library

Copy = tuple[np.ndarray, np.ndarray]  # A Copy is a pair of arrays: (target, source).


def describe_group(act: int, games: int, actions: Copy, results: Sequence[Copy]) -> list[int]:
    """Return one row of the table that `step_games` takes. The caller must keep the games and arrays alive.

    Args:
        act: The address of the Procgen library's function that steps `games`.
        games: The address of the library's instance for this group.
        actions: The arrays to copy before that call.
        results: The three pairs of arrays to copy after that call.
    """
    row = [act, games]
    for target, source in (actions, *results):
        if target.nbytes != source.nbytes or not (target.flags.c_contiguous and source.flags.c_contiguous):
            raise ValueError("Procgen's buffers must be contiguous, and each source as large as its target.")
        row += [target.ctypes.data, source.ctypes.data, target.nbytes]
    return row


def step_games(table: np.ndarray, threads: int) -> None:
    """Step every group once. `table` is a contiguous `np.uintp` array of `describe_group`'s rows."""
    step = library.function("step_games", None, c_void_p, c_int, c_int)
    step(table.ctypes.data, len(table), min(threads, len(table)))
