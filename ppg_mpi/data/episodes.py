"""Returns and lengths of a worker's episodes, in raw rewards."""

import math
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ppg_mpi.envs import Step
from ppg_mpi.envs.spaces import as_array
from ppg_mpi.errors import SharedError
from ppg_mpi.parallel.moments import Moments

RECENT_EPISODES = 100  # of each worker, in OpenAI's EpRewMean
EPISODES_TO_STOP = 32  # of all workers, before their return may end a run


class Episodes:
    """Adds up rewards across rollouts, and remembers the episodes that have ended for the log."""

    def __init__(self, num_envs: int, log_info: Sequence[str] = ()) -> None:
        self._running = np.zeros((2, num_envs))  # each environment's return and length so far
        self._recent: deque[list[float]] = deque(maxlen=RECENT_EPISODES)
        self._unreported: list[list[float]] = []
        self._info: dict[str, deque[float]] = {name: deque(maxlen=RECENT_EPISODES) for name in log_info}
        # Each environment's last returns, in a ring; how many it has had; and how many at the last report.
        self._returns = np.zeros((num_envs, EPISODES_TO_STOP))
        self._counts, self._reported = np.zeros((2, num_envs), np.int64)

    def record(self, steps: Sequence[Step]) -> None:
        """Take in a rollout."""
        total, length = self._running
        for step in steps:
            total += step.reward if step.score is None else step.score
            length += 1
            if not step.done.any():
                continue
            for env in np.flatnonzero(step.done).tolist():
                if env in step.lost_life:
                    continue
                if env not in step.skipped:
                    self._note_end(env, step.infos.get(env, {}))
                total[env] = length[env] = 0

    def _note_end(self, env: int, info: Mapping[str, Any]) -> None:
        self._recent.append(episode := self._running[:, env].tolist())
        self._unreported.append(episode)
        self._returns[env, self._counts[env] % EPISODES_TO_STOP] = episode[0]
        self._counts[env] += 1
        for name, number in numbers_in(info, self._info).items():
            self._info[name].append(number)

    def restart(self) -> None:
        """Forget the episodes under way."""
        self._running[:] = 0

    def report(self, workers: int) -> dict[str, Moments]:
        """Moments of this worker's episodes, to be pooled with those of the others."""
        new, self._unreported = self._unreported, []
        report = {
            "recent": Moments.of(np.reshape(self._recent, (-1, 2))),
            "new": Moments.of(np.reshape(new, (-1, 2))),
        }
        # The latest episodes to end are mostly short ones. So take equally many from each environment.
        each = max(1, (self._counts - self._reported).min())
        self._reported = self._counts.copy()
        report["latest"] = self._last_of_each(each)
        report["enough"] = self._last_of_each(
            max(each, math.ceil(EPISODES_TO_STOP / workers / len(self._counts)))
        )
        return report | {f"Info/{name}": Moments.of(list(numbers)) for name, numbers in self._info.items()}

    def _last_of_each(self, count: int) -> Moments:
        """NaN while some environment has had fewer: those are the ones with the long episodes."""
        if self._counts.min() < count:
            return Moments(1, math.nan, math.nan)
        places = (self._counts[:, None] - 1 - np.arange(min(count, EPISODES_TO_STOP))) % EPISODES_TO_STOP
        return Moments.of(np.take_along_axis(self._returns, places, 1).ravel())

    def state_dict(self) -> dict[str, Any]:
        return {
            "running": self._running.copy(),
            "recent": np.array(self._recent),
            "unreported": np.array(self._unreported),
            "info": [[name, np.array(numbers)] for name, numbers in self._info.items()],
            "returns": self._returns.copy(),
            "counts": np.stack([self._counts, self._reported]),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._running, self._returns = state["running"].copy(), state["returns"].copy()
        self._counts, self._reported = state["counts"].copy()
        self._recent = deque(state["recent"].tolist(), maxlen=RECENT_EPISODES)
        self._unreported = state["unreported"].tolist()
        saved = {name: numbers.tolist() for name, numbers in state["info"]}
        self._info = {name: deque(saved.get(name, []), RECENT_EPISODES) for name in self._info}


def numbers_in(info: Mapping[str, Any], names: Iterable[str], asker: str = "log_info") -> dict[str, float]:
    """Those of these entries that the info has."""
    numbers = {}
    for name in (name for name in names if info.get(name) is not None):
        try:
            numbers[name] = float(as_array(info[name]).astype(float).item())
        except (TypeError, ValueError):
            raise SharedError(
                f"{asker} needs numbers, and info[{name!r}] is {info[name]!r:.60}. Leave it out."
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
    columns["EpRewRecent"] = float(pooled["latest"].mean)
    columns |= {name: float(moments.mean) for name, moments in pooled.items() if name.startswith("Info/")}
    return columns | ({"NewEpNum": int(new.count)} if log_new_eps else {})


def has_reached(pooled: dict[str, Moments], goal: float) -> bool:
    """By two standard errors, since a run asks at every iteration, and some are lucky."""
    sample = pooled["enough"]
    return bool(pooled["latest"].mean >= goal and sample.mean - 2 * sample.std / sample.count**0.5 >= goal)
