"""The call that steps groups of Procgen games on native threads. csrc/games.c has the loop."""

from collections.abc import Sequence
from ctypes import c_int, c_void_p

import numpy as np

from ppg_mpi.kernels import library

Copy = tuple[np.ndarray, np.ndarray]  # The target, and the source.


def describe_group(act: int, games: int, actions: Copy, results: Sequence[Copy]) -> list[int]:
    """A row of the table that `step_games` takes. The caller must keep the games and the arrays alive.

    Args:
        act: the address of the library's function that steps `games`.
        actions: what to copy before that call.
        results: the three things to copy after it.
    """
    row = [act, games]
    for target, source in (actions, *results):
        if target.nbytes != source.nbytes or not (target.flags.c_contiguous and source.flags.c_contiguous):
            raise ValueError("The games' buffers must be contiguous, and of equal sizes.")
        row += [target.ctypes.data, source.ctypes.data, target.nbytes]
    return row


def step_games(table: np.ndarray, threads: int) -> None:
    """`table` is a contiguous array of `np.uintp`, with a row from `describe_group` for each group."""
    step = library.function("step_games", None, c_void_p, c_int, c_int)
    step(table.ctypes.data, len(table), min(threads, len(table)))
