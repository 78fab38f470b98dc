"""Who sits where in a batch of games, whether their players take turns or move at once."""

import re
from typing import Any

import numpy as np

from ppg_mpi.envs.protocol import Step, VecEnv


def takes_turns(envs: VecEnv) -> bool:
    return hasattr(envs, "seats")


def seat_names(envs: VecEnv) -> list[str]:
    """Empty for a task that is no game of several seats or agents."""
    return list(getattr(envs, "seats", None) or getattr(envs, "agents", ()))


class Seating:
    """A side is the seats that one player holds in a match.

    Agents named like red_0, red_1 and blue_0 form the sides red and blue. If all names have one stem, as
    player_0 and player_1 do, each seat is a side.
    """

    def __init__(self, envs: VecEnv) -> None:
        names = seat_names(envs)
        stems = [re.sub(r"_\d+$", "", name) for name in names]
        labels = stems if len(set(stems)) > 1 else names
        self.sides = list(dict.fromkeys(labels))
        self.side_of_seat = np.array([self.sides.index(label) for label in labels])
        self.seats = len(names)
        self.takes_turns = takes_turns(envs)
        self.games = envs.num_envs if self.takes_turns else envs.num_envs // self.seats
        self.game_of_row = np.arange(self.games).repeat(envs.num_envs // self.games)
        self._seat_of_agents_row = np.tile(np.arange(self.seats), self.games)

    def seat_of_row(self, envs: Any) -> np.ndarray:
        """The seat for which each row chooses its next action."""
        return envs.seats_to_move() if self.takes_turns else self._seat_of_agents_row

    def games_over(self, step: Step) -> np.ndarray:
        return step.done.reshape(self.games, -1).all(1)

    def by_side(self, of_seats: np.ndarray) -> np.ndarray:
        """The mean over each side's seats."""
        return np.bincount(self.side_of_seat, of_seats) / np.bincount(self.side_of_seat)
