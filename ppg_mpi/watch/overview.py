"""The runs under a folder, each with its state and progress, read quickly and without a lock."""

import math
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ppg_mpi.errors import InputError
from ppg_mpi.plots.columns import SECONDS, STEPS
from ppg_mpi.plots.groups import DEEPEST, read_json
from ppg_mpi.runs.files import last_line
from ppg_mpi.runs.status import ALIVE, FINISHED, Status, read_status
from ppg_mpi.watch.hints import Evidence

UNKNOWN = "unknown"
UNREADABLE = "unreadable"
PRUNED = "pruned"
MARKS_OF_A_RUN = ("run.json", "progress.csv", "output.log")  # A sweep's run may fail with only the last.


@dataclass(frozen=True)
class Glance:
    folder: Path
    status: Status
    run: Evidence | None  # None if its files cannot be read

    @property
    def share_done(self) -> float:
        if self.run is None or not len(self.run.log):
            return 0.0
        return min(1.0, self.run.log.last(STEPS) / self.run.settings["interacts_total"])

    @property
    def last_return(self) -> float:
        return self.run.log.last(self.run.log.return_column) if self.run else math.nan

    @property
    def steps_per_second(self) -> float:
        """Over the later half of the run, which is long enough to hold its auxiliary phases."""
        if self.run is None or not len(log := self.run.log):
            return math.nan
        middle = len(log) // 2 - 1
        steps, seconds = (
            log.last(name) - (log[name][middle] if middle >= 0 else 0) for name in (STEPS, SECONDS)
        )
        return steps / seconds if seconds > 0 else math.nan

    @property
    def seconds_left(self) -> float:
        if self.run is None or self.status.state != ALIVE:
            return math.nan
        return (1 - self.share_done) * self.run.settings["interacts_total"] / self.steps_per_second

    @property
    def seconds_since_a_row(self) -> float:
        with suppress(OSError):
            return max(0.0, time.time() - (self.folder / "progress.csv").stat().st_mtime)
        return math.nan


def glance_at(folder: Path, rows: int) -> Glance:
    status = read_status(folder)
    try:
        run = Evidence(folder, rows)
        glance = Glance(folder, status or Status(UNKNOWN, "no job has left its status"), run)
        _ = glance.last_return, glance.share_done  # Damage shows at first use, and must show here.
        if status is None and glance.share_done == 1:
            return Glance(folder, Status(FINISHED), run)
    except (InputError, TypeError, ZeroDivisionError) as error:
        return Glance(folder, Status(UNREADABLE, str(error)), None)
    if status is None and (folder / "output.log").exists():
        return Glance(folder, Status(UNKNOWN, last_line(folder / "output.log") or "starting"), run)
    return glance


def is_run(folder: Path) -> bool:
    return any(os.path.exists(os.path.join(folder, name)) for name in MARKS_OF_A_RUN)


def runs_under(folder: Path, depth: int = DEEPEST) -> Iterator[Path]:
    with suppress(OSError):  # It may be deleted meanwhile, or be someone else's.
        for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
            if entry.is_dir() and not entry.name.startswith("."):
                child = folder / entry.name
                yield from [child] if is_run(child) else runs_under(child, depth - 1) if depth > 1 else []


def trials_of(folder: Path) -> dict[Path, tuple[bool, str]]:
    """If the folder holds a search: whether each run was pruned, and the values that it tries."""
    with suppress(InputError, LookupError, TypeError, AttributeError):
        return {
            folder / name: (run["state"] == PRUNED, " ".join(map("=".join, run["choices"].items())))
            for name, run in read_json(folder / "search.json")["runs"].items()
        }
    return {}
