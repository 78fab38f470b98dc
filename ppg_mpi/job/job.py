"""One job of a run: advance, log and save, until the run is finished or the job is told to stop."""

import shlex
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path

from ppg_mpi.errors import RunStopped
from ppg_mpi.evaluation.episodes import held_out_row
from ppg_mpi.job.progress import Progress
from ppg_mpi.job.recorder import Recorder
from ppg_mpi.job.summary import summary
from ppg_mpi.parallel.world import Stopped
from ppg_mpi.runs.folder import SavedRun
from ppg_mpi.runs.logs import AUX_PHASE, EVAL, PROGRESS
from ppg_mpi.training.trainer import Row, Trainer


class Job:
    """Drives a Trainer, and passes what it yields to the recorder, the progress lines and the callback."""

    def __init__(self, trainer: Trainer, callback: Callable[[Row], object] | None) -> None:
        self._trainer, self._callback = trainer, callback
        self._progress = Progress(trainer)
        self._recorder = None if trainer.config.log_dir is None else Recorder(trainer, self._progress)

    def run(self, saved: SavedRun | None) -> Path | None:
        """Returns the run folder."""
        trainer, recorder, progress = self._trainer, self._recorder, self._progress
        undivided = saved.undivided if saved else trainer.setup.undivided
        with ExitStack() as stack:
            if recorder:
                stack.enter_context(closing(recorder)).open(saved, undivided)
            progress.say(summary(trainer, undivided, recorder.path if recorder else None))
            if trainer.finished:
                progress.say("The run is already finished. A higher interacts_total extends it.")
            with progress.running():
                while not trainer.finished:
                    self._advance()
                    if recorder and (trainer.finished or recorder.checkpoint_due()):
                        recorder.save(trainer.state_dict())
        progress.say(f"Finished {trainer.interacts:,} steps." + (f" See {recorder.path}" if recorder else ""))
        return recorder.path if recorder else None

    def _advance(self) -> None:
        trainer, recorder = self._trainer, self._recorder
        in_aux_phase = trainer.aux_phase_due
        # A policy iteration can take longer than the notice that Slurm gives before a kill. So a stop
        # abandons the iteration, and saves the state from before it.
        before = trainer.state_dict() if recorder and not in_aux_phase else None
        row = scores = None
        stopped = False
        try:
            with trainer.world.stoppable():
                row = trainer.advance()
                scores = None if in_aux_phase else self._held_out_scores()
        except Stopped:
            stopped = True
        if row and (in_aux_phase or not stopped):
            self._log(AUX_PHASE if in_aux_phase else PROGRESS, row, scores)
        if stopped:
            if recorder:
                recorder.save(before or trainer.state_dict())
                self._progress.say(
                    "Stopped with a checkpoint. To go on: --resume --log_dir "
                    f"{shlex.quote(str(recorder.path))}"
                )
            raise RunStopped
        self._progress.advanced(row)

    def _held_out_scores(self) -> Row | None:
        trainer, every = self._trainer, self._trainer.config.eval_every
        if not every or (trainer.interacts % every >= trainer.steps_per_iteration and not trainer.finished):
            return None
        with trainer.runtime.active():
            return held_out_row(trainer.model, trainer.config, trainer.world, trainer.setup.envs)

    def _log(self, name: str, row: Row, scores: Row | None) -> None:
        if self._recorder:
            self._recorder.log(name, row)
            if scores:
                self._recorder.log(EVAL, {key: row[key] for key in ("Iter", "Misc/InteractCount")} | scores)
                self._progress.evaluated(scores)
        # A callback may call this package and get an InputError. That must be raised on every rank.
        with self._trainer.world.sharing_errors():
            if self._callback and name == PROGRESS and self._trainer.world.rank == 0:
                self._callback(row | (scores or {}))
