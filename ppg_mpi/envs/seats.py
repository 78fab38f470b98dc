"""The seats (player positions) in a batch of games, whether the players take turns or move simultaneously."""

import re
from typing import Any

import numpy as np

from ppg_mpi.envs.protocol import Step, VecEnv


def takes_turns(envs: VecEnv) -> bool:
    """Whether the environments are turn-based games."""
    return hasattr(envs, "seats")


def seat_names(envs: VecEnv) -> list[str]:
    """Return the names of a game's seats or agents. The list is empty for a single-agent task."""
    return list(getattr(envs, "seats", None) or getattr(envs, "agents", ()))


class Seating:
    """Maps a batch's rows to games, seats and sides. A side is the seats that one policy controls in a match.

    Agents with names like red_0, red_1 and blue_0 form the sides red and blue. If all names have the same
    stem, as player_0 and player_1 do, each seat is its own side.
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
        """Return the seat for which each row chooses its next action, as (num_envs,)."""
        return envs.seats_to_move() if self.takes_turns else self._seat_of_agents_row

    def games_over(self, step: Step) -> np.ndarray:
        """Return whether this step ended each game, as bool (games,)."""
        return step.done.reshape(self.games, -1).all(1)

    def by_side(self, of_seats: np.ndarray) -> np.ndarray:
        """Average a (seats,) array over each side's seats, and return (sides,)."""
        return np.bincount(self.side_of_seat, of_seats) / np.bincount(self.side_of_seat)
