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
# output.log marks a run folder too, since a sweep's run that failed early may have no other file.
MARKS_OF_A_RUN = ("run.json", "progress.csv", "output.log")


@dataclass(frozen=True)
class Glance:
    """A run's status and progress at one moment."""

    folder: Path
    status: Status
    run: Evidence | None  # `run` is None if the run's files cannot be read.

    @property
    def share_done(self) -> float:
        """The fraction of `interacts_total` that the run has trained for."""
        if self.run is None or not len(self.run.log):
            return 0.0
        return min(1.0, self.run.log.last(STEPS) / self.run.settings["interacts_total"])

    @property
    def last_return(self) -> float:
        """The return in the log's last row, or NaN."""
        return self.run.log.last(self.run.log.return_column) if self.run else math.nan

    @property
    def steps_per_second(self) -> float:
        """The speed over the second half of the log, which is long enough to include auxiliary phases."""
        if self.run is None or not len(log := self.run.log):
            return math.nan
        middle = len(log) // 2 - 1
        steps, seconds = (
            log.last(name) - (log[name][middle] if middle >= 0 else 0) for name in (STEPS, SECONDS)
        )
        return steps / seconds if seconds > 0 else math.nan

    @property
    def seconds_left(self) -> float:
        """The estimated time until the run finishes, or NaN if it is not running."""
        if self.run is None or self.status.state != ALIVE:
            return math.nan
        return (1 - self.share_done) * self.run.settings["interacts_total"] / self.steps_per_second

    @property
    def seconds_since_a_row(self) -> float:
        """The time since progress.csv was last written, or NaN."""
        with suppress(OSError):
            return max(0.0, time.time() - (self.folder / "progress.csv").stat().st_mtime)
        return math.nan


def glance_at(folder: Path, rows: int) -> Glance:
    """Read a run's status, and a sample of about `rows` rows of its log."""
    status = read_status(folder)
    try:
        run = Evidence(folder, rows)
        glance = Glance(folder, status or Status(UNKNOWN, "no job has left its status"), run)
        # The log's columns are parsed at first use, so they are read now, where a damaged
        # log's error is caught.
        _ = glance.last_return, glance.share_done
        if status is None and glance.share_done == 1:
            return Glance(folder, Status(FINISHED), run)
    except (InputError, TypeError, ZeroDivisionError) as error:
        return Glance(folder, Status(UNREADABLE, str(error)), None)
    if status is None and (folder / "output.log").exists():
        return Glance(folder, Status(UNKNOWN, last_line(folder / "output.log") or "starting"), run)
    return glance


def is_run(folder: Path) -> bool:
    """Return whether the folder holds a run, even one that failed before it logged anything."""
    return any(os.path.exists(os.path.join(folder, name)) for name in MARKS_OF_A_RUN)


def runs_under(folder: Path, depth: int = DEEPEST) -> Iterator[Path]:
    """Yield the run folders up to `depth` levels below `folder`, in order of name."""
    # A folder is skipped if it has been deleted meanwhile, or belongs to another user.
    with suppress(OSError):
        for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
            if entry.is_dir() and not entry.name.startswith("."):
                child = folder / entry.name
                if is_run(child):
                    yield child
                elif depth > 1:
                    yield from runs_under(child, depth - 1)


def trials_of(folder: Path) -> dict[Path, tuple[bool, str]]:
    """For each run of a search, return whether it was pruned and which values it tries.

    The result is empty if the folder holds no search.
    """
    with suppress(InputError, LookupError, TypeError, AttributeError):
        return {
            folder / name: (run["state"] == PRUNED, " ".join(map("=".join, run["choices"].items())))
            for name, run in read_json(folder / "search.json")["runs"].items()
        }
    return {}
