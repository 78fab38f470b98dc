"""Procgen's games in small groups, which native threads step in parallel.

The groups run on the encoder's threads. Procgen's own threads would compete with those, which spin for a
while between two calls.
"""

from collections.abc import Sequence

import numpy as np

from ppg_mpi.envs.procgen_packages import Games
from ppg_mpi.kernels import games as kernel


class GameGroups:
    """Several `Games` with the interface of one.

    No game affects another, so neither the grouping nor the number of threads changes any result.

    Args:
        groups: The groups of games. One thread steps a whole group.
        threads: The number of threads.
        frames: A buffer for the frames of all games, or None to allocate one.
    """

    def __init__(self, groups: Sequence[Games], threads: int, frames: np.ndarray | None = None) -> None:
        self.threads = threads
        self._groups = groups
        self._places = [(group, index) for group in groups for index in range(len(group.actions))]
        self.frames = np.concatenate([group.frames for group in groups], out=frames)
        self.actions = np.concatenate([group.actions for group in groups])
        self.rewards = np.concatenate([group.rewards for group in groups])
        self.ended = np.concatenate([group.ended for group in groups])
        table = []
        start = 0
        for group in groups:
            rows = slice(start, start + len(group.actions))
            start = rows.stop
            results = [
                (ours[rows], theirs) for ours, theirs in zip(_results(self), _results(group), strict=True)
            ]
            table.append(
                kernel.describe_group(*group.addresses(), (group.actions, self.actions[rows]), results)
            )
        self._table: np.ndarray | None = np.array(table, np.uintp)

    @property
    def table(self) -> np.ndarray:
        """The addresses through which the native loop steps the games, with one row for each group."""
        # Refuse to step closed games, because Procgen's C library would follow a dangling pointer.
        if self._table is None:
            raise ValueError("These environments are closed. Make new ones to play again.")
        return self._table

    def advance(self, groups: int | None = None) -> None:
        """Apply `actions` in all groups, or only in the first `groups` of them."""
        kernel.step_games(self.table[:groups], self.threads)

    def info(self, index: int) -> dict[str, int]:
        group, own_index = self._places[index]
        return group.info(own_index)

    def picture(self) -> np.ndarray:
        return self._groups[0].picture()

    def get_state(self, index: int) -> bytes:
        group, own_index = self._places[index]
        return group.get_state(own_index)

    def set_state(self, index: int, state: bytes) -> None:
        group, own_index = self._places[index]
        group.set_state(own_index, state)
        for ours, theirs in zip(_results(self), _results(group), strict=True):
            ours[index] = theirs[own_index]

    def close(self) -> None:
        self._table = None
        for group in self._groups:
            group.close()


def advance_together(parts: Sequence[GameGroups]) -> None:
    """Step several GameGroups in one loop, so that the threads stay busy even if each has few games."""
    kernel.step_games(np.concatenate([part.table for part in parts]), parts[0].threads)


def _results(games: Games | GameGroups) -> tuple[np.ndarray, ...]:
    return games.frames, games.rewards, games.ended
