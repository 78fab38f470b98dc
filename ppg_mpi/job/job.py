"""One job of a run: advance, log and save, until the run is finished or the job is told to stop."""

import math
import numbers
import shlex
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any, NoReturn

from ppg_mpi.envs.mixed import MixedProcgen
from ppg_mpi.envs.procgen import ProcgenEnvs
from ppg_mpi.errors import EnvironmentFailed, RunStopped, SharedError, Stop
from ppg_mpi.evaluation.score import held_out_row
from ppg_mpi.job.choosing import Chosen
from ppg_mpi.job.progress import Progress
from ppg_mpi.job.recorder import Recorder
from ppg_mpi.job.summary import summary
from ppg_mpi.parallel.world import Stopped
from ppg_mpi.runs.folder import SavedRun
from ppg_mpi.runs.logs import EVAL, PROGRESS
from ppg_mpi.runs.sources import steps_in
from ppg_mpi.training.base_phase import Row
from ppg_mpi.training.loop import TrainingLoop

# On a GPU, a stop signal may wait for the end of an iteration if the last took less than QUICK_SECONDS.
QUICK_SECONDS = 1.0


class Job:
    """Runs a TrainingLoop, and passes its log rows to the recorder, the progress output and the callback."""

    def __init__(
        self, trainer: TrainingLoop, callback: Callable[[Row], object] | None, chosen: Chosen | None = None
    ) -> None:
        self._chosen = chosen
        self._trainer = trainer
        self._callback = callback
        # `_last_row_at` is the run's elapsed time at this job's last row, and `_last_seconds` the time
        # between its last two rows. Both come from rank 0's clock, so all ranks agree on them.
        self._last_row_at = -math.inf
        self._last_seconds = math.inf
        self._progress = Progress(trainer, trainer.config.quiet)
        self._recorder = (
            None
            if trainer.config.log_dir is None
            else Recorder(trainer, self._progress, trainer.config.log_dir, chosen.reason if chosen else None)
        )

    def run(self, saved: SavedRun | None) -> Path | None:
        """Train until the run finishes or is stopped, and then close the trainer.

        Args:
            saved: The run to resume, or None for a new run.

        Returns:
            The run folder, or None if `log_dir` is None.
        """
        with ExitStack() as open_trainer:
            open_trainer.callback(self._trainer.close)
            return self._run(saved, open_trainer)

    def _run(self, saved: SavedRun | None, open_trainer: ExitStack) -> Path | None:
        trainer = self._trainer
        recorder = self._recorder
        progress = self._progress
        before_divisor = saved.before_divisor if saved else trainer.setup.before_divisor
        # The environments are closed before the Recorder, so that it notes any files that
        # they write on closing.
        with recorder.for_a_job(saved, before_divisor) if recorder else nullcontext(), open_trainer:
            progress.say(summary(trainer, before_divisor, recorder.path if recorder else None, self._chosen))
            if trainer.finished:
                progress.say(
                    "The run is already finished. A higher interacts_total or stop_at_return extends it."
                )
            with progress.running():
                while not trainer.finished:
                    self._advance()
                    if recorder and (trainer.finished or recorder.checkpoint_due()):
                        trainer.users_state.read_all_next()
                        recorder.save(trainer.state_dict(borrowed=True))
        if recorder:
            progress.give_hints(recorder.path)
        progress.say(f"Finished {trainer.interacts:,} steps." + (f" See {recorder.path}" if recorder else ""))
        return recorder.path if recorder else None

    def _advance(self) -> None:
        trainer = self._trainer
        recorder = self._recorder
        phase = self._trainer.phase
        resumable = phase is not None and phase.resumable
        if not resumable and self._may_finish_the_iteration():
            self._advance_to_the_row()
            return
        # Collecting and the policy phase can take longer than the notice that Slurm gives before it kills a
        # job. A stop signal therefore abandons them, and the state from before the iteration is saved.
        before = trainer.state_dict(borrowed=True) if recorder and not resumable else None
        # A stop signal waits for the end of a resumable phase's update if there is an extension, which may
        # change its own state midway.
        uninterrupted = resumable and trainer.extension is not None
        row = trainer.advance() if uninterrupted else None
        scores = None
        stopped = False
        try:
            with trainer.world.stoppable():
                row = row if uninterrupted else trainer.advance()
                if row and not resumable:
                    start = time.perf_counter()
                    scores = self._held_out_scores()
                    row = trainer.count_seconds(time.perf_counter() - start) if scores else row
                    self._film()
        except Stopped:
            stopped = True
        except EnvironmentFailed as failure:
            self._stop_after(failure, before, in_evaluation=row is not None)
        for line in trainer.failure_news:
            self._progress.warn(f"{line} The environment was created again, and the run continues.")
        trainer.failure_news.clear()
        if row and phase and resumable and recorder:
            recorder.log(phase.log, row)
        elif row and not resumable and not stopped:
            self._after_iteration(row, scores)
        if stopped:
            self._stop(before)
        self._progress.advanced(row, phase)

    def _may_finish_the_iteration(self) -> bool:
        """Whether the next iteration is sure to end soon, so that no state need be kept for abandoning it.

        Copying that state takes several milliseconds, which is much of a quick iteration on a GPU. Only
        Procgen qualifies, since other environments and users' code can fail or hang.
        """
        trainer = self._trainer
        config = trainer.config
        return (
            trainer.runtime.on_gpu
            and self._last_seconds < QUICK_SECONDS
            and isinstance(trainer.workers[0].envs, ProcgenEnvs | MixedProcgen)
            and not (trainer.extension or trainer.runtime.has_users_model)
            and not (config.eval_every or config.video_every)
        )

    def _advance_to_the_row(self) -> None:
        """Stop if a signal has come, and otherwise run an iteration without looking for one."""
        trainer = self._trainer
        phase = trainer.phase
        try:
            with trainer.world.stoppable():
                pass
            row = trainer.advance()
        except Stopped:
            self._stop(None)
        except EnvironmentFailed as failure:
            self._stop_after(failure, None, in_evaluation=False)
        if row:
            self._after_iteration(row, None)
        self._progress.advanced(row, phase)

    def _stop(self, state: dict[str, Any] | None) -> NoReturn:
        """Save this state, or the present one if it is None, and end the job."""
        if recorder := self._recorder:
            recorder.save(state or self._trainer.state_dict(borrowed=True))
            folder = shlex.quote(str(recorder.path))
            self._progress.say(f"Stopped with a checkpoint. To continue: --resume --log_dir {folder}")
        raise RunStopped from None

    def _stop_after(
        self, failure: EnvironmentFailed, before: dict[str, Any] | None, in_evaluation: bool
    ) -> NoReturn:
        """Save the state from before the iteration, and say how to get past the failure."""
        allowed = self._trainer.config.env_restarts
        restarts = f"a higher --env_restarts than {allowed}" if allowed else "--env_restarts N"
        advice = f"With {restarts}, a run creates a failed environment again and continues."
        if self._recorder and before:
            self._recorder.save(before)
            folder = shlex.quote(str(self._recorder.path))
            other = "--eval_every none" if in_evaluation else "--fresh_episodes, which starts new episodes"
            advice = (
                f"The run is saved at {steps_in(before['shared']):,} steps, and an exact resume may hit "
                f"this failure again. To continue, give --resume --log_dir {folder} and either {other}; or "
                f"{restarts}, the number of times that a failed environment is created again."
            )
        error = failure.for_the_caller(self._trainer.world.size)
        if error is failure:
            raise EnvironmentFailed(f"{str(failure).rstrip()}\n{advice}") from None
        self._progress.warn(f"An environment has failed, as shown below. {advice}")
        raise error from error.__cause__

    def _held_out_scores(self) -> Row | None:
        trainer = self._trainer
        if not trainer.is_due(trainer.config.eval_every):
            return None
        wrappers = trainer.world.broadcast(trainer.wrapper_state)
        with trainer.runtime.active():
            return held_out_row(trainer.model, trainer.config, trainer.world, trainer.setup.envs, wrappers)

    def _film(self) -> None:
        if self._recorder and self._trainer.is_due(self._trainer.config.video_every):
            self._recorder.film()

    def _keep_clip(self) -> None:
        if self._recorder and self._trainer.is_due(self._trainer.config.video_every):
            self._recorder.keep_clip()

    def _after_iteration(self, row: Row, scores: Row | None) -> None:
        trainer = self._trainer
        recorder = self._recorder
        self._last_seconds = row["Misc/TimeElapsed"] - self._last_row_at
        self._last_row_at = row["Misc/TimeElapsed"]
        if recorder:
            recorder.log(PROGRESS, row)
        self._keep(row, scores)
        self._keep_clip()
        more = {}
        stop = False
        # The callback runs on rank 0 only. If it raises an InputError, every rank must raise that error too.
        with trainer.world.sharing_errors():
            if self._callback and trainer.world.rank == 0:
                try:
                    more = _new_columns(self._callback(row | (scores or {})), row | (scores or {}))
                except Stop:
                    stop = True
        stop, any_more = trainer.world.broadcast((stop, bool(more)))
        if recorder and any_more:
            recorder.add_columns(PROGRESS, row, more)
        if stop and not trainer.finished:
            has_clip = trainer.is_due(trainer.config.video_every)
            trainer.finish_early()
            # A run that stops early still gets the evaluation, snapshot and video that are
            # due at its last iteration.
            self._keep(row, None if scores else self._held_out_scores())
            if not has_clip:
                self._film()
                self._keep_clip()

    def _keep(self, row: Row, scores: Row | None) -> None:
        """Log the evaluation's scores, if there are any, and save the weight files that are due."""
        if not self._recorder:
            return
        if scores:
            self._recorder.log(EVAL, {key: row[key] for key in ("Iter", "Misc/InteractCount")} | scores)
            self._progress.evaluated(scores)
        self._recorder.keep_weights(self._selection_score(scores) if scores else None)

    def _selection_score(self, scores: Row) -> float:
        """Return the score by which the best weights are chosen.

        With several games it is the normalised score, so that the game with the largest returns does not
        dominate.
        """
        is_normalized = self._trainer.setup.task.parts and math.isfinite(scores["Eval/NormalizedScore"])
        return scores["Eval/NormalizedScore" if is_normalized else "Eval/EpRewMean"]


def _new_columns(result: object, row: Row) -> Row:
    """Return the numbers in a callback's result whose names are not yet in `row`. Ignore everything else."""
    columns = {}
    for name, value in result.items() if isinstance(result, Mapping) else ():
        number = value.item() if getattr(value, "shape", None) == () else value
        if isinstance(number, numbers.Real) and name not in row:
            # A column's name may not begin with =, +, - or @, because a spreadsheet
            # would read it as a formula.
            if not str(name).isprintable() or str(name)[:1] in "=+-@":
                raise SharedError(
                    f"A callback's column cannot be named {name!r}. Begin it with a letter, on one line."
                )
            columns[str(name)] = float(number)
    return columns
