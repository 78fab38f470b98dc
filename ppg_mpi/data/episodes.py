"""Statistics of a worker's episodes for the log: their lengths, and their returns in unscaled rewards."""

import math
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ppg_mpi.data.simulator_log import averaged
from ppg_mpi.envs import Step
from ppg_mpi.envs.protocol import NOTHING
from ppg_mpi.envs.scores import has_normalized_score, normalized_score
from ppg_mpi.envs.spaces import as_array
from ppg_mpi.envs.task import Task
from ppg_mpi.errors import SharedError
from ppg_mpi.parallel.moments import Moments

RECENT_EPISODES = 100  # EpRewMean averages this many episodes of each worker, as in OpenAI's trainer.
# `stop_at_return` can end a run only on the mean of at least this many episodes, over all workers.
EPISODES_TO_STOP = 32
NO_EPISODES = np.zeros((0, 2))


class Episodes:
    """Adds up rewards across rollouts, and keeps the episodes that have ended for the log.

    Args:
        num_envs: The number of environments. With `agents`, each agent of each game counts as one.
        log_info: The entries of an episode's last info that are logged.
        agents: The names of a game's agents, in the order of their rows.
        tasks: Each task's slice of the environments, if there are several tasks.
    """

    def __init__(
        self,
        num_envs: int,
        log_info: Sequence[str] = (),
        agents: Sequence[str] = (),
        tasks: Mapping[str, slice] = NOTHING,
    ) -> None:
        self._tasks = tasks
        self._by_task: dict[str, deque[list[float]]] = {name: deque(maxlen=RECENT_EPISODES) for name in tasks}
        # `_running` holds the return (row 0) and the length (row 1) of each environment's current episode.
        self._running = np.zeros((2, num_envs))
        self._recent: deque[list[float]] = deque(maxlen=RECENT_EPISODES)
        self._unreported = [NO_EPISODES]
        self._by_agent: dict[str, deque[float]] = {name: deque(maxlen=RECENT_EPISODES) for name in agents}
        # `_logs` holds what a simulator itself logged in this rollout, with the values still on its device.
        self._logs: list[Mapping[str, Any]] = []
        # `_ended_in_rollout` flags the environments that ended an episode in this rollout.
        # Only `log_info` needs it.
        self._ended_in_rollout = np.zeros(num_envs, bool)
        # `_logged` holds the moments of a simulator's own logs since the last report, by column name.
        self._logged: dict[str, Moments] = {}
        self._info: dict[str, deque[float]] = {name: deque(maxlen=RECENT_EPISODES) for name in log_info}
        # `_returns` is a ring buffer of each environment's latest returns. `_counts` is how many episodes
        # each environment has ended, and `_reported` is what that count was at the last report.
        self._returns = np.zeros((num_envs, EPISODES_TO_STOP))
        self._counts, self._reported = np.zeros((2, num_envs), np.int64)

    def note(self, step: Step) -> None:
        """Read a step's infos, before the next step overwrites them."""
        self._logs.append(step.log)
        if not self._info:
            return
        step = step.by_seat()
        ends = as_array(_game_ends(step))
        counted = ends & ~self._left_out()
        self._ended_in_rollout |= ends
        for env in np.flatnonzero(counted).tolist():
            for name, number in numbers_in(step.info_of(env), self._info).items():
                self._info[name].append(number)

    def _left_out(self) -> np.ndarray:
        """Flag the environments whose running episode is left out of the logs.

        `record` updates the marks only after the rollout, so a mark is out of date once its episode has
        ended.
        """
        return (self._running[1] < 0) & ~self._ended_in_rollout

    def record(self, steps: Step) -> None:
        """Add a rollout's rewards and episode ends, given as arrays of shape (time, environment)."""
        steps = steps.by_seat()
        length = self._running[1]
        ends = _game_ends(steps)
        any_ends = ends.any(1).tolist()
        leaves_some_out = steps.shortened is not None or length.min() < 0
        counted = ends.copy() if leaves_some_out else ends
        all_real = steps.real.all(1).tolist()
        rewards = steps.reward if steps.score is None else steps.score
        # `gains` holds what each step adds to its episode's return (the reward) and length (1).
        gains = np.ones((len(rewards), *self._running.shape))
        gains[:, 0] = rewards
        for time, gain in enumerate(gains):
            self._running += gain
            if not all_real[time]:
                self._running[:, ~steps.real[time]] = 0
            if any_ends[time]:
                ended = ends[time].nonzero()[0]
                if leaves_some_out:
                    counted[time] &= length > 0
                self._note_ends(counted[time].nonzero()[0] if leaves_some_out else ended)
                self._running[:, ended] = 0
            if steps.shortened is not None:
                self.leave_out(steps.shortened[time])
        for name, moments in averaged(self._logs[-len(ends) :], ends, counted).items():
            column = f"Env/{name}"
            self._logged[column] = self._logged.get(column, Moments()) + moments
        self._ended_in_rollout[:] = False
        self._logs = []

    def _note_ends(self, envs: np.ndarray) -> None:
        episodes = np.ascontiguousarray(self._running[:, envs].T)
        self._recent.extend(episodes[-RECENT_EPISODES:].tolist())
        self._unreported.append(episodes)
        self._returns[envs, self._counts[envs] % EPISODES_TO_STOP] = episodes[:, 0]
        self._counts[envs] += 1
        for at, returns in enumerate(self._by_agent.values()):
            returns.extend(episodes[envs % len(self._by_agent) == at, 0].tolist())
        for name, rows in self._tasks.items():
            self._by_task[name].extend(episodes[(rows.start <= envs) & (envs < rows.stop)].tolist())

    @property
    def mean_length(self) -> float:
        """The mean length of the recent episodes, or NaN if none has ended yet."""
        return Moments.of([length for _, length in self._recent]).mean

    def restart(self) -> None:
        """Discard the running episodes, because the environments have begun new ones."""
        self._running[:] = 0

    def leave_out(self, flags: np.ndarray) -> None:
        """Keep the running episodes of these environments out of the logs. A negative length marks them."""
        self._running[1, flags] = -np.inf

    def report(self, workers: int) -> dict[str, Moments]:
        """Return the moments of this worker's episodes, to be pooled with those of all `workers` workers.

        "recent" covers the last RECENT_EPISODES episodes, and "new" those since the last report. "latest"
        takes equally many of the latest episodes from each environment, and "enough" does so too, but takes
        enough of them for `stop_at_return`. Keys that contain a "/" are log columns.
        """
        new = np.concatenate(self._unreported)
        self._unreported = [NO_EPISODES]
        logged = self._logged
        self._logged = {}
        report = {
            "recent": Moments.of(np.reshape(self._recent, (-1, 2))),
            "new": Moments.of(new),
        }
        # The recent return averages equally many episodes from each environment. Taking all that have ended
        # would favour the short episodes, which end first.
        each = max(1, (self._counts - self._reported)[self._active_rows()].min())
        for name, rows in self._tasks.items():
            returns, lengths = np.reshape(self._by_task[name], (-1, 2)).T
            report[f"Task/{name}/EpRewMean"] = Moments.of(returns)
            report[f"Task/{name}/EpLenMean"] = Moments.of(lengths)
            own_count = max(1, (self._counts - self._reported)[rows].min())
            report[f"Task/{name}/EpRewRecent"] = self._last_of_each(own_count, rows)
        self._reported = self._counts.copy()
        report["latest"] = self._last_of_each(each)
        report["enough"] = self._last_of_each(
            max(each, math.ceil(EPISODES_TO_STOP / workers / len(self._counts)))
        )
        report |= {f"Agent/{name}/EpRewMean": Moments.of(list(own)) for name, own in self._by_agent.items()}
        return (
            report
            | logged
            | {f"Info/{name}": Moments.of(list(numbers)) for name, numbers in self._info.items()}
        )

    def _active_rows(self) -> np.ndarray:
        """Flag every environment, except the rows of agents that have never joined a game."""
        return (self._counts + self._running[1] > 0) | (not self._by_agent)

    def _last_of_each(self, count: int, rows: slice = slice(None)) -> Moments:
        """Return the moments of the last `count` returns of each environment in `rows`.

        The result is NaN while any environment has ended fewer episodes, because leaving it out would drop
        the long episodes.
        """
        active = np.zeros(len(self._counts), bool)
        active[rows] = self._active_rows()[rows]
        if self._counts[active].min() < count:
            return Moments(1, math.nan, math.nan)
        places = (self._counts[:, None] - 1 - np.arange(min(count, EPISODES_TO_STOP))) % EPISODES_TO_STOP
        return Moments.of(np.take_along_axis(self._returns, places, 1)[active].ravel())

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {
            "running": self._running.copy(),
            "recent": np.array(self._recent),
            "unreported": np.concatenate(self._unreported),
            "agents": [[name, np.array(returns)] for name, returns in self._by_agent.items()],
            "logged": [[name, moments.state_dict()] for name, moments in self._logged.items()],
            "info": [[name, np.array(numbers)] for name, numbers in self._info.items()],
            "returns": self._returns.copy(),
            "counts": np.stack([self._counts, self._reported]),
        }
        if self._tasks:
            state["tasks"] = [np.array(own) for own in self._by_task.values()]
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._running = state["running"].copy()
        self._returns = state["returns"].copy()
        self._counts, self._reported = state["counts"].copy()
        self._recent = deque(state["recent"].tolist(), maxlen=RECENT_EPISODES)
        self._unreported = [state["unreported"].reshape(-1, 2)]
        self._by_agent = {name: deque(own.tolist(), RECENT_EPISODES) for name, own in state["agents"]}
        for at, name in enumerate(self._tasks):
            self._by_task[name] = deque(state["tasks"][at].tolist(), RECENT_EPISODES)
        self._logged = {name: Moments.from_state_dict(saved) for name, saved in state["logged"]}
        saved = {name: numbers.tolist() for name, numbers in state["info"]}
        self._info = {name: deque(saved.get(name, []), RECENT_EPISODES) for name in self._info}


def _game_ends(step: Step) -> np.ndarray:
    """Flag where an episode has ended for the logs. A lost life ends an episode only for learning."""
    ends = step.terminated | step.truncated
    return ends if step.lost_life is None else ends & ~step.lost_life


def numbers_in(info: Mapping[str, Any], names: Iterable[str], asker: str = "log_info") -> dict[str, float]:
    """Return the info's entries of these `names` as floats, leaving out any that the info lacks.

    `asker` is the setting that asked for the entries, which an error message names.
    """
    numbers = {}
    for name in (name for name in names if info.get(name) is not None):
        try:
            numbers[name] = float(as_array(info[name]).astype(float).item())
        except (TypeError, ValueError):
            raise SharedError(
                f"{asker} needs numbers, and info[{name!r}] is {info[name]!r:.60}. Leave that key out."
            ) from None
    return numbers


def episode_columns(pooled: dict[str, Moments], log_new_eps: bool) -> dict[str, float]:
    """Return the log's episode columns from all workers' pooled reports. A mean of no episodes is NaN."""
    recent = pooled["recent"]
    new = pooled["new"]
    figures = {"Ep{}Mean": recent.mean}
    if log_new_eps:
        figures |= {"NewEp{}Mean": new.mean, "NewEp{}Std": new.std}
    columns = {
        name.format(what): float(value)
        for name, pair in figures.items()
        for what, value in zip(("Rew", "Len"), np.broadcast_to(pair, 2), strict=True)
    }
    columns["EpRewRecent"] = float(pooled["latest"].mean)
    columns |= {name: float(moments.mean) for name, moments in pooled.items() if "/" in name}
    return columns | ({"NewEpNum": int(new.count)} if log_new_eps else {})


def normalized_column(row: Mapping[str, float], tasks: Sequence[Task]) -> dict[str, float]:
    """Return the column NormalizedScore, the mean normalised return, if all tasks are known Procgen games."""
    games = {task.name: task.procgen or ("", "") for task in tasks}
    if not (games and all(has_normalized_score(*game) for game in games.values())):
        return {}
    scores = [normalized_score(*game, row[f"Task/{name}/EpRewMean"]) for name, game in games.items()]
    return {"NormalizedScore": sum(scores) / len(scores)}


def has_reached(pooled: dict[str, Moments], goal: float) -> bool:
    """Return whether the mean return has reached `goal`, with a margin of two standard errors.

    The margin is needed because a run checks in every iteration, and some iterations are lucky.
    """
    sample = pooled["enough"]
    return bool(pooled["latest"].mean >= goal and sample.mean - 2 * sample.std / sample.count**0.5 >= goal)
