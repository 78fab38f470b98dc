"""Sorting the moves of turn-based games into a trajectory for each seat.

Each row of a rollout is collected from one environment, in which the seats take turns. The row is then
sorted, so that it holds one seat's episode after another. After that it is an ordinary trajectory, and the
losses need not know about seats.
"""

from typing import NamedTuple

import numpy as np

from ppg_mpi.envs import Step


class Trajectories(NamedTuple):
    """The sorted moves. Every array has the shape (game, time).

    Attributes:
        order: The step of the rollout at which each move was made.
        reward: The sum of the seat's rewards from this move until its next move.
        terminated: The seat's episode ended by itself before its next move.
        truncated: A time limit ended the seat's episode before its next move.
        real: False for a move whose outcome the rollout did not see.
        cut: The seat's next move is not real, so the return is bootstrapped from that move's value.
        resumed: The move's episode may have begun before the rollout, and is not the first in its row.
    """

    order: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    real: np.ndarray
    cut: np.ndarray
    resumed: np.ndarray

    @property
    def done(self) -> np.ndarray:
        return self.terminated | self.truncated | self.cut | ~self.real


def by_seat(movers: np.ndarray, steps: Step) -> Trajectories:
    """Sort a rollout's moves by seat and episode, and credit each move with its seat's rewards.

    Args:
        movers: (time + 1, game), the seat that made each move, followed by the seat that moves next.
        steps: The moves' outcomes, as arrays that begin with the axes (time, game).
    """
    assert steps.seat_reward is not None and steps.seat_terminated is not None
    assert steps.seat_truncated is not None
    length, games, seats = steps.seat_reward.shape
    time = np.arange(length)[:, None]
    game = np.arange(games)
    seat = movers[:-1]
    # A step whose `real` flag is false means that the environment failed, which ends every player's episode.
    ends = steps.seat_terminated | steps.seat_truncated | ~steps.real[..., None]

    # A move earns the rewards of all steps until its player moves again or that player's episode ends. `last`
    # is the last such step for each move.
    closes = ends | (movers[1:, :, None] == np.arange(seats))
    closings = np.where(closes, time[..., None], length)
    last = np.minimum.accumulate(closings[::-1])[::-1][time, game, seat]
    is_closed = last < length
    last = last.clip(max=length - 1)
    real = is_closed & steps.real[last, game]
    paid = np.concatenate([np.zeros((1, games, seats)), steps.seat_reward.cumsum(0, np.float64)])
    reward = np.where(real, paid[last + 1, game, seat] - paid[time, game, seat], 0).astype(np.float32)

    # Each game's moves are sorted by player and episode. The first mover's episode comes first,
    # as it continues the previous rollout. The next mover's comes last, as the rollout's last
    # observation is that player's.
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
