"""Recording the episodes that a policy plays, for `eval --record`."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppg_mpi.data.demonstrations import Demonstration
from ppg_mpi.envs import Step, VecEnv
from ppg_mpi.envs.seats import takes_turns
from ppg_mpi.envs.spaces import as_array
from ppg_mpi.runs.demonstrations import flattened


@dataclass
class _Move:
    obs: np.ndarray
    mask: np.ndarray | None
    action: np.ndarray
    reward: float = 0.0


class Tape:
    """Records steps as demonstrations, in a separate track for each environment, agent or player.

    The tracks are numbered as in `Step.by_seat`.
    """

    def __init__(self, envs: VecEnv) -> None:
        self._action_spec = envs.action_spec
        self._running: dict[int, list[_Move]] = defaultdict(list)
        self._ended: dict[int, list[Demonstration]] = defaultdict(list)
        self._latest: dict[int, _Move] = {}

    def before_step(self, envs: Any, obs: np.ndarray, action: np.ndarray) -> None:
        """Note the observations, action masks and actions, just before the environments step."""
        tracks = np.arange(len(obs))
        if takes_turns(envs):
            tracks = tracks * len(envs.seats) + envs.seats_to_move()
        masks = np.array(envs.action_mask()) if envs.action_spec.masked else [None] * len(obs)
        self._latest = dict(zip(tracks.tolist(), map(_Move, obs.copy(), masks, action), strict=True))

    def after_step(self, step: Step, final_obs: np.ndarray | None) -> None:
        """Add the noted moves and their rewards to the tracks, and close the episodes that have ended."""
        of_tracks = step.by_seat()
        real, terminated, done = map(as_array, (of_tracks.real, of_tracks.terminated, of_tracks.done))
        rewards = as_array(of_tracks.reward if of_tracks.score is None else of_tracks.score)
        for track in np.flatnonzero(real).tolist():
            moves = self._running[track]
            if track in self._latest:
                moves.append(self._latest[track])
            if moves:  # A player's reward is credited to that player's most recent move.
                moves[-1].reward += float(rewards[track])
            if done[track]:
                self._end(track, bool(terminated[track]), None if final_obs is None else final_obs[track])

    def take(self, tracks: Iterable[int]) -> tuple[Demonstration, ...]:
        """Remove and return the episodes of these tracks. Each track's last episode may be incomplete."""
        episodes = []
        for track in tracks:
            self._end(track, False, None)
            episodes += self._ended.pop(track, [])
        return tuple(episodes)

    def clear(self) -> None:
        """Discard everything that has been recorded."""
        self._running.clear()
        self._ended.clear()

    def _end(self, track: int, terminated: bool, final_obs: np.ndarray | None) -> None:
        if not (moves := self._running.pop(track, None)):
            return
        observations = [*(move.obs for move in moves), moves[-1].obs if final_obs is None else final_obs]
        actions = self._action_spec.decode(np.array([move.action for move in moves]))
        masks = np.array([move.mask for move in moves]) if self._action_spec.masked else None
        rewards = np.array([move.reward for move in moves], np.float32)
        self._ended[track].append(
            Demonstration(np.stack(observations), flattened(actions), rewards, terminated, masks)
        )
