"""Returns and lengths of a worker's episodes, in raw rewards."""

from collections import deque
from typing import Any

import numpy as np

from ppg_mpi.parallel.moments import Moments

RECENT_EPISODES = 100


class Episodes:
    """Adds up rewards across rollouts, and remembers the episodes that have ended for the log."""

    def __init__(self, num_envs: int, reward_gamma: float) -> None:
        self._reward_gamma = reward_gamma
        # One column per environment: its episode's return, length and discounted return so far.
        self._running = np.zeros((3, num_envs))
        self._recent: deque[list[float]] = deque(maxlen=RECENT_EPISODES)
        self._unreported: list[list[float]] = []

    def record(self, reward: np.ndarray, done: np.ndarray) -> None:
        """Take in a rollout's (environment, time) arrays."""
        total, length, _ = self._running
        for t, any_ended in enumerate(done.any(0)):
            total += reward[:, t]
            length += 1
            if any_ended:
                ended = self._running[:2, done[:, t]].T.tolist()
                self._recent.extend(ended)
                self._unreported.extend(ended)
                self._running[:2, done[:, t]] = 0

    def discount(self, reward: np.ndarray, done: np.ndarray) -> np.ndarray:
        """At each step, the discounted sum of its episode's rewards so far, raw or not."""
        discounted, running_return = self._running[2], np.empty(reward.shape)
        for t, any_ended in enumerate(done.any(0)):
            discounted *= self._reward_gamma
            discounted += reward[:, t]
            running_return[:, t] = discounted
            if any_ended:
                discounted[done[:, t]] = 0
        return running_return

    def restart(self) -> None:
        """Forget the episodes under way."""
        self._running[:] = 0

    def report(self) -> dict[str, Moments]:
        """Moments of (return, length): of the recent episodes, and of those ended since the last report."""
        new, self._unreported = self._unreported, []
        episodes = {"recent": list(self._recent), "new": new}
        return {name: Moments.of(np.reshape(rows, (-1, 2))) for name, rows in episodes.items()}

    def state_dict(self) -> dict[str, Any]:
        return {
            "running": self._running.copy(),
            "recent": np.array(self._recent),
            "unreported": np.array(self._unreported),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._running = state["running"].copy()
        self._recent = deque(state["recent"].tolist(), maxlen=RECENT_EPISODES)
        self._unreported = state["unreported"].tolist()


def episode_columns(pooled: dict[str, Moments], log_new_eps: bool) -> dict[str, float]:
    """Log columns from all workers' reports. A mean of no episodes is NaN."""
    recent, new = pooled["recent"], pooled["new"]
    figures = {"Ep{}Mean": recent.mean}
    if log_new_eps:
        figures |= {"NewEp{}Mean": new.mean, "NewEp{}Std": new.std}
    columns = {
        name.format(what): float(value)
        for name, pair in figures.items()
        for what, value in zip(("Rew", "Len"), np.broadcast_to(pair, 2), strict=True)
    }
    return columns | ({"NewEpNum": int(new.count)} if log_new_eps else {})
