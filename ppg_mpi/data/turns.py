"""From the moves of turn-based games, in the order of play, to a trajectory for each seat.

A row of a rollout is collected from one table, where the seats alternate. It is then sorted, so that it holds
one seat's episode after another. From there on it is an ordinary trajectory, and no loss knows of seats.
"""

from typing import NamedTuple

import numpy as np

from ppg_mpi.envs import Step


class Trajectories(NamedTuple):
    """Arrays of shape (game, time), in the new order."""

    order: np.ndarray  # The time at which each move was made.
    reward: np.ndarray  # All that its seat was paid, from the move up to that seat's next.
    terminated: np.ndarray
    truncated: np.ndarray
    real: np.ndarray  # It is false for a move whose outcome the rollout did not see.
    cut: np.ndarray  # The seat's next move is not real, so that move's value must stand for the rest.
    resumed: np.ndarray  # The move's episode may have begun before the rollout, and is not first in its row.

    @property
    def done(self) -> np.ndarray:
        return self.terminated | self.truncated | self.cut | ~self.real


def by_seat(movers: np.ndarray, steps: Step) -> Trajectories:
    """
    Args:
        movers: (time + 1, game), the seat that made each move, and then the one that moves next.
        steps: their outcomes, as arrays that begin with the axes (time, game).
    """
    assert steps.seat_reward is not None and steps.seat_terminated is not None
    assert steps.seat_truncated is not None
    length, games, seats = steps.seat_reward.shape
    time = np.arange(length)[:, None]
    game = np.arange(games)
    seat = movers[:-1]
    # A step that is not real is a failure, which breaks off every seat's episode.
    ends = steps.seat_terminated | steps.seat_truncated | ~steps.real[..., None]

    # The last step that is credited to each move: after it, the seat moves again or its episode is over.
    closes = ends | (movers[1:, :, None] == np.arange(seats))
    closings = np.where(closes, time[..., None], length)
    last = np.minimum.accumulate(closings[::-1])[::-1][time, game, seat]
    is_closed = last < length
    last = last.clip(max=length - 1)
    real = is_closed & steps.real[last, game]
    paid = np.concatenate([np.zeros((1, games, seats)), steps.seat_reward.cumsum(0, np.float64)])
    reward = np.where(real, paid[last + 1, game, seat] - paid[time, game, seat], 0).astype(np.float32)

    # The next mover's episode goes last, since the row's last observation is its own. The first mover's
    # goes first, where it continues the last rollout's row.
    ends_so_far = ends.cumsum(0)
    earlier_ends = (ends_so_far - ends)[time, game, seat]
    episode = earlier_ends * seats + seat
    next_episode = ends_so_far[-1, game, movers[-1]] * seats + movers[-1]
    place = np.where(episode == episode[0], -1, episode)
    place = np.where(episode == next_episode, (length + 1) * seats, place)
    order = np.argsort(place, 0, kind="stable")

    def arranged(array: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(array[order, game].T)

    terminated = arranged(real & steps.seat_terminated[last, game, seat])
    truncated = arranged(real & steps.seat_truncated[last, game, seat])
    real = arranged(real)
    episode = arranged(episode)
    next_is_real = np.pad(real[:, 1:], [(0, 0), (0, 1)], constant_values=True)
    return Trajectories(
        order=np.ascontiguousarray(order.T),
        reward=arranged(reward),
        terminated=terminated,
        truncated=truncated,
        real=real,
        cut=real & ~terminated & ~truncated & ~next_is_real,
        resumed=(arranged(earlier_ends) == 0) & (episode != episode[:, :1]),
    )
