"""Progress for people: whole lines with no control characters, so that a Slurm log reads well."""

import math
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from ppg_mpi.errors import discard_output
from ppg_mpi.training.loop import TrainingLoop

LONGEST_SILENCE = 20.0
SHORTEST_GAP = 1.0  # Small models make many iterations a second.
BACKWARD_COST = 3  # A training pass costs about this many forward passes.


class Progress:
    """Prints a run's progress and the time left, on rank 0 only."""

    def __init__(self, trainer: TrainingLoop, quiet: bool = False) -> None:
        self._trainer, self._prints = trainer, trainer.world.rank == 0
        self._quiet = quiet  # Then only warnings are printed.
        self._iterations = math.ceil(trainer.config.interacts_total / trainer.steps_per_iteration)
        self._last_line = self._start = self._advanced = time.monotonic()
        self._last_report = -math.inf
        self._checked_info = False
        self._work_at_start = self._work_done()

    def say(self, text: str) -> None:
        if self._prints and not self._quiet:
            try:
                print(text + "\n", end="", flush=True)
            except BrokenPipeError:  # The reader, such as `head`, has gone.
                discard_output()
                self._trainer.world.request_stop()
            self._last_line = time.monotonic()

    def warn(self, text: str) -> None:
        if self._prints:
            print(f"warning: {text}", file=sys.stderr, flush=True)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Start the clock. A thread breaks long silences, since one iteration can take minutes."""
        self._start = self._advanced = time.monotonic()
        self._work_at_start = self._work_done()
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

    def advanced(self, row: dict[str, float] | None) -> None:
        """Call after each `TrainingLoop.advance`, with its result."""
        self._advanced = time.monotonic()
        if row and not self._checked_info and math.isfinite(row.get("EpRewMean", math.nan)):
            self._checked_info = True
            if empty := [name for name in row if name.startswith("Info/") and math.isnan(row[name])]:
                self.warn(
                    f"{', '.join(empty)} is empty: no episode so far had it in its last info. Check log_info."
                )
        if row is None or (self._advanced < self._last_report + SHORTEST_GAP and not self._trainer.finished):
            return
        self._last_report = self._advanced
        if "Epoch" in row:
            what = (
                f"auxiliary epoch {row['Epoch'] + 1}/{self._trainer.config.n_aux_epochs} | "
                f"KL {row['unscaled/pol_distance']:.4f} | value loss {row['unscaled/vf_true']:.4f}"
            )
        else:
            reward = "-" if math.isnan(row["EpRewMean"]) else f"{row['EpRewMean']:.2f}"
            what = (
                f"iteration {row['Iter'] + 1}/{self._iterations} | {row['Misc/InteractCount']:,} steps | "
                f"return {reward} | entropy {row['Opt/entropy']:.2f}"
            )
        self.say(f"{what} | {self._clock()}")

    def evaluated(self, scores: dict[str, float]) -> None:
        where = " on unseen levels" if scores["Eval/UnseenLevels"] else ""
        margin = "" if math.isnan(scores["Eval/EpRewMargin"]) else f" +/- {scores['Eval/EpRewMargin']:.2f}"
        mean = scores["Eval/EpRewMean"]
        self.say(f"evaluation{where} | {self._trainer.interacts:,} steps | return {mean:.2f}{margin}")

    def _activity(self) -> str:
        trainer, phase = self._trainer, self._trainer.aux_phase
        if phase is None or not trainer.aux_phase_due:
            return f"working on iteration {min(trainer.iteration + 1, self._iterations)}/{self._iterations}"
        return (
            f"working on auxiliary epoch {phase.epoch + 1}/{trainer.config.n_aux_epochs}, "
            f"minibatch {phase.minibatch + 1}/{phase.minibatches_per_epoch}"
        )

    def _clock(self) -> str:
        trainer, elapsed = self._trainer, time.monotonic() - self._start
        done = self._work_done() - self._work_at_start
        if done <= 0 or not trainer.seconds:
            return f"{_duration(elapsed)} so far"
        total = self._work(self._iterations, (self._iterations - 1) // max(trainer.config.n_pi, 1))
        left = (self._advanced - self._start) / done * (total - self._work_at_start) - elapsed
        return f"{trainer.interacts / trainer.seconds:,.0f} steps/s | {_duration(max(left, 0))} left"

    def _work_done(self) -> float:
        trainer, phase, config = self._trainer, self._trainer.aux_phase, self._trainer.config
        phases = float(trainer.iteration // max(config.n_pi, 1))
        if phase and trainer.aux_phase_due:
            phases += (phase.epoch + phase.minibatch / phase.minibatches_per_epoch) / config.n_aux_epochs - 1
        return self._work(trainer.iteration, phases)

    def _work(self, iterations: int, aux_phases: float) -> float:
        """In forward passes over a rollout, so that the time left allows for phases not yet seen."""
        config = self._trainer.config
        iteration = 1 + BACKWARD_COST * (config.n_epoch_pi + config.n_epoch_vf) / 2
        aux_phase = config.n_pi * (1 + BACKWARD_COST * config.n_aux_epochs * config.aux_fraction)
        return iterations * iteration + config.has_aux_phase * aux_phases * aux_phase


def _duration(seconds: float) -> str:
    minutes, hours = int(seconds // 60), int(seconds // 3600)
    if hours >= 48:
        return f"{hours // 24}d {hours % 24}h"
    return f"{hours}h {minutes % 60:02d}m" if hours else f"{minutes}m {int(seconds % 60):02d}s"
