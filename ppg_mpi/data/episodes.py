"""Returns and lengths of a worker's episodes, in raw rewards."""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ppg_mpi.envs import Step
from ppg_mpi.errors import SharedError
from ppg_mpi.parallel.moments import Moments

RECENT_EPISODES = 100


class Episodes:
    """Adds up rewards across rollouts, and remembers the episodes that have ended for the log."""

    def __init__(self, num_envs: int, reward_gamma: float, log_info: Sequence[str] = ()) -> None:
        self._reward_gamma = reward_gamma
        # One column per environment: its episode's return, length and discounted return so far.
        self._running = np.zeros((3, num_envs))
        self._recent: deque[list[float]] = deque(maxlen=RECENT_EPISODES)
        self._unreported: list[list[float]] = []
        self._info: dict[str, deque[float]] = {name: deque(maxlen=RECENT_EPISODES) for name in log_info}

    def record(self, steps: Sequence[Step]) -> None:
        """Take in a rollout."""
        total, length, _ = self._running
        for step in steps:
            total += step.reward
            length += 1
            if not step.done.any():
                continue
            for env in np.flatnonzero(step.done).tolist():
                if env not in step.skipped:
                    self._recent.append(self._running[:2, env].tolist())
                    self._unreported.append(self._recent[-1])
                    for name, number in numbers_in(step.infos.get(env, {}), self._info).items():
                        self._info[name].append(number)
            self._running[:2, step.done] = 0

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
        info = {f"Info/{name}": Moments.of(list(numbers)) for name, numbers in self._info.items()}
        return {name: Moments.of(np.reshape(rows, (-1, 2))) for name, rows in episodes.items()} | info

    def state_dict(self) -> dict[str, Any]:
        return {
            "running": self._running.copy(),
            "recent": np.array(self._recent),
            "unreported": np.array(self._unreported),
            "info": [[name, np.array(numbers)] for name, numbers in self._info.items()],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._running = state["running"].copy()
        self._recent = deque(state["recent"].tolist(), maxlen=RECENT_EPISODES)
        self._unreported = state["unreported"].tolist()
        saved = {name: numbers.tolist() for name, numbers in state.get("info", [])}
        self._info = {name: deque(saved.get(name, []), RECENT_EPISODES) for name in self._info}


def numbers_in(info: Mapping[str, Any], names: Iterable[str]) -> dict[str, float]:
    """Those of these entries that the info has."""
    numbers = {}
    for name in (name for name in names if info.get(name) is not None):
        try:
            numbers[name] = float(np.asarray(info[name], float).item())
        except (TypeError, ValueError):
            raise SharedError(
                f"log_info needs numbers, and info[{name!r}] is {info[name]!r:.60}. Leave it out."
            ) from None
    return numbers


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
    columns |= {name: float(moments.mean) for name, moments in pooled.items() if name.startswith("Info/")}
    return columns | ({"NewEpNum": int(new.count)} if log_new_eps else {})
