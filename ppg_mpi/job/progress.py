"""Progress output: whole lines with no control characters, so that a Slurm log is readable."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from ppg_mpi.envs.credentials import without_secrets_of
from ppg_mpi.errors import InputError, discard_output
from ppg_mpi.plots.columns import NORMALIZED_SCORE, VERSUS_RANDOM, VERSUS_SNAPSHOTS
from ppg_mpi.plots.table import duration
from ppg_mpi.runs.logs import PROGRESS
from ppg_mpi.runs.printing import print_note, printable_lines
from ppg_mpi.training.base_phase import BasePhase
from ppg_mpi.training.cloning import Cloning
from ppg_mpi.training.loop import TrainingLoop
from ppg_mpi.watch.hints import Evidence, find_hints

LONGEST_SILENCE = 20.0  # After this many seconds without output, a line says what the run is working on.
# Progress lines are at least this many seconds apart, since small models run many iterations a second.
SHORTEST_GAP = 1.0


class _Mark(NamedTuple):
    """The time, work and steps so far.

    A mark is taken only between calls of `advance`. During a call, the trainer's counters run ahead of the
    work done.
    """

    time: float
    work: float
    steps: int


class Progress:
    """Prints a run's progress and the time left, on rank 0 only."""

    def __init__(self, trainer: TrainingLoop, quiet: bool = False) -> None:
        self._trainer = trainer
        self._prints = trainer.world.rank == 0
        self._quiet = quiet  # A quiet run prints only warnings and hints.
        self._last_line = time.monotonic()
        self._last_report = -math.inf
        self._checked_info = False
        self._start = self._latest = self._mark()

    def say(self, text: str) -> None:
        """Print a message, unless the run is quiet. If stdout has been closed, ask the run to stop."""
        if self._prints and not self._quiet:
            try:
                print(printable_lines(text) + "\n", end="", flush=True)
            except BrokenPipeError:
                # A broken pipe means that the reader of stdout, such as `head`, has exited.
                discard_output()
                self._trainer.world.request_stop()
            self._last_line = time.monotonic()

    def warn(self, text: str) -> None:
        """Print a warning, with any key or password from `env_kwargs` hidden."""
        if self._prints:
            print_note(f"warning: {without_secrets_of(self._trainer.config.env_kwargs, text)}")

    def give_hints(self, folder: Path) -> None:
        """Print hints about the training problems that the log in `folder` shows."""
        if self._prints:
            # Hints are skipped if the user has edited the log and made it unreadable, so that a
            # finished run does not fail.
            with suppress(InputError):
                for hint in find_hints(Evidence(folder)):
                    print_note(f"hint: {hint}")

    @contextmanager
    def running(self) -> Iterator[None]:
        """Start the clock, and a thread that prints a line now and then during a slow iteration."""
        self._start = self._latest = self._mark()
        over = threading.Event()

        def break_silences() -> None:
            while not over.wait(LONGEST_SILENCE / 10):
                if time.monotonic() - self._last_line > LONGEST_SILENCE:
                    self.say(f"{self._activity()} | {self._clock()}")

        thread = threading.Thread(target=break_silences, daemon=True)
        thread.start()
        try:
            yield
        finally:
            over.set()
            thread.join()

    def advanced(self, row: dict[str, float] | None, phase: BasePhase | None) -> None:
        """Print a progress line if one is due. Call this after each `TrainingLoop.advance`.

        Args:
            row: What `advance` returned.
            phase: The trainer's phase before that call.
        """
        self._latest = self._mark()
        now = self._latest.time
        if row and not self._checked_info and math.isfinite(row.get("EpRewMean", math.nan)):
            self._checked_info = True
            if empty := [name for name in row if name.startswith("Info/") and math.isnan(row[name])]:
                self.warn(
                    f"{', '.join(empty)} is empty: no episode so far had it in its last info. Check log_info."
                )
        is_a_last_row = self._trainer.finished or (isinstance(phase, Cloning) and not phase.due)
        if row is None or (now < self._last_report + SHORTEST_GAP and not is_a_last_row):
            return
        self._last_report = now
        what = (phase and phase.describe(row)) or (
            f"iteration {row['Iter'] + 1}/{self._iterations} | {row['Misc/InteractCount']:,} steps | "
            f"{_score(row)} | entropy {row['Opt/entropy']:.2f}"
        )
        self.say(f"{what} | {self._clock()}")

    def evaluated(self, scores: dict[str, float]) -> None:
        """Print the result of an evaluation, given its row of eval.csv."""
        where = " on unseen levels" if scores["Eval/UnseenLevels"] else ""
        margin = "" if math.isnan(scores["Eval/EpRewMargin"]) else f" +/- {scores['Eval/EpRewMargin']:.2f}"
        mean = scores["Eval/EpRewMean"]
        self.say(f"evaluation{where} | {self._trainer.interacts:,} steps | return {mean:.2f}{margin}")

    @property
    def _iterations(self) -> int:
        return self._trainer.expected_iterations

    def _activity(self) -> str:
        trainer = self._trainer
        phase = self._trainer.phase
        iteration = f"iteration {min(trainer.iteration + 1, self._iterations)}/{self._iterations}"
        return f"working on {(phase and phase.describe(None)) or iteration}"

    def _clock(self) -> str:
        """Format the speed and the time left, from wall-clock time including evaluation and saving."""
        start = self._start
        latest = self._latest
        elapsed = time.monotonic() - start.time
        spent = latest.time - start.time
        done = latest.work - start.work
        steps = latest.steps - start.steps
        if done <= 0:
            return f"{duration(elapsed)} so far"
        # The time estimate leaves out the last iteration for phases with their own log, such as the auxiliary
        # phase, because the run ends with its last row of progress.csv.
        total = sum(
            one.cost * (max(0, self._iterations - (one.log != PROGRESS)) // one.every)
            for one in self._trainer.phases
        )
        left = spent / done * (total - start.work) - elapsed
        rate = f"{steps / spent:,.0f} steps/s | " if steps else ""
        return f"{rate}{duration(max(left, 0))} left"

    def _mark(self) -> _Mark:
        return _Mark(time.monotonic(), self._work_done(), self._trainer.interacts)

    def _work_done(self) -> float:
        """Return the work done in units of the phases' costs, so that the time left includes later phases."""
        phases = self._trainer.phases
        ended = self._trainer.iteration
        begun = ended + any(phase.due and phase.log == PROGRESS for phase in phases)
        return sum(one.cost * (begun // one.every - one.due * (1 - one.share_done)) for one in phases)


def _score(row: dict[str, float]) -> str:
    if NORMALIZED_SCORE in row:
        return "normalised score " + (
            "-" if math.isnan(row[NORMALIZED_SCORE]) else f"{row[NORMALIZED_SCORE]:.3f}"
        )
    if VERSUS_RANDOM not in row:
        return f"return {_recent_return(row)}"
    leads = (
        "-" if math.isnan(row[name]) else f"{row[name]:+.2f}" for name in (VERSUS_RANDOM, VERSUS_SNAPSHOTS)
    )
    return "against random {}, snapshots {}".format(*leads)


def _recent_return(row: dict[str, float]) -> str:
    """Format the recent return.

    Until every environment has finished an episode, only short episodes have ended, so their mean is marked
    as such.
    """
    if not math.isnan(row["EpRewRecent"]):
        return f"{row['EpRewRecent']:.2f}"
    return (
        "-"
        if math.isnan(row["EpRewMean"])
        else f"- (episodes that have ended so far: {row['EpRewMean']:.2f})"
    )
