"""Writing a run's folder, so that its logs, weights and checkpoints stay consistent with each other."""

import hashlib
import json
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ppg_mpi.config import read_settings
from ppg_mpi.config.files import TABLES
from ppg_mpi.config.values import show
from ppg_mpi.envs import credentials
from ppg_mpi.envs.identity import WRITTEN
from ppg_mpi.envs.naming import name_of, values_by_name
from ppg_mpi.envs.task import stored_identity
from ppg_mpi.errors import InputError, RunStopped, SharedError
from ppg_mpi.job.clips import Camera
from ppg_mpi.job.progress import Progress
from ppg_mpi.job.resume import changes_since, refuse, refuse_another_task
from ppg_mpi.job.summary import machine
from ppg_mpi.job.weight_files import WeightFiles
from ppg_mpi.parallel.moments import gather_parts
from ppg_mpi.parallel.world import Stopped
from ppg_mpi.runs import files, folder, trust
from ppg_mpi.runs.checkpoint import Checkpoints
from ppg_mpi.runs.claim import LOCK, PinnedFolder, claim
from ppg_mpi.runs.events import require_tensorboard
from ppg_mpi.runs.logs import Logs, has_progress, require_as_written
from ppg_mpi.runs.status import FAILED, FINISHED, STOPPED, Heartbeat, Status
from ppg_mpi.runs.tracker import Tracker, require_wandb
from ppg_mpi.runs.weights import MODEL_FILE, are_close, read_weights
from ppg_mpi.training.loop import TrainingLoop


class Recorder:
    """Writes a run's logs, weight files and checkpoints, and restores the run when it is resumed.

    Every rank must call each method, except `close`. Rank 0 locks the folder and writes everything except the
    workers' state.

    Args:
        trainer: The training loop to record.
        progress: Prints messages and warnings.
        log_dir: The run folder, or "auto" for a new folder under runs/.
        why_chosen: For a run without a preset, the reason for its default settings.
    """

    def __init__(
        self, trainer: TrainingLoop, progress: Progress, log_dir: str, why_chosen: str | None = None
    ) -> None:
        self._why_chosen = why_chosen
        self._trainer = trainer
        self._progress = progress
        self._world = trainer.world
        self._open_files = ExitStack()
        self._log_dir = log_dir
        self._logs: Logs | None = None
        self._weight_files: WeightFiles | None = None
        self._camera: Camera | None = None
        self._run: folder.SavedRun | None = None  # `_run` holds the contents of run.json, on rank 0 only.
        # Find the API keys and passwords among the options, so that they can be removed from checkpoints. An
        # environment may keep one in an attribute that gets saved.
        functions = trainer.setup.envs
        carried = values_by_name(functions.env_fn or functions.vec_env_fn)
        self._secrets = credentials.secrets_in(carried, "env_fn")
        for name in TABLES:
            options = credentials.revealed(getattr(trainer.config, name), name)
            self._secrets |= credentials.secrets_in(options, name)
        self._last_save = time.monotonic()
        self._warned: set[tuple[str, str]] = set()
        self.path = Path()

    def open(self, saved: folder.SavedRun | None, before_divisor: dict[str, Any]) -> None:
        """Lock the run folder and open its logs. If `saved` is given, restore its newest checkpoint."""
        trainer = self._trainer
        world = self._world
        config = self._trainer.config
        setup = trainer.setup
        self._task = world.broadcast(setup.task.describe(trainer.workers[0].envs, setup.identity))
        if saved:
            refuse_another_task(saved.task, self._task)
        self._claim(resuming=saved is not None)
        rows = self._restore(saved) if saved else {}
        with self._writing():
            if world.rank == 0:
                require_as_written(self.path, rows)
                files.remove_leftovers(self._pinned.path)
                start = folder.provenance() | machine(trainer) | _about_the_run(trainer)
                start |= folder.place_of(self.path, saved) | {"chosen": self._why_chosen}
                starts = [*(saved.starts if saved else []), start]
                # config.json records fresh_episodes as false, so that the flag applies to this resume
                # and not to later ones.
                recorded = replace(config, log_dir=str(self.path.resolve()), fresh_episodes=False)
                self._task = self._task.with_outputs(saved.task if saved else None)
                self._write_run(folder.SavedRun(recorded, before_divisor, starts, self._task))
                self._logs = Logs(self._pinned.path, rows, config.tensorboard)
                self._weight_files = WeightFiles(
                    trainer, self._pinned.path, self._task, self._without_secrets
                )
                self._weight_files.checkpointed()
        self._last_save = time.monotonic()

    @contextmanager
    def for_a_job(self, saved: folder.SavedRun | None, before_divisor: dict[str, Any]) -> Iterator[None]:
        """Open the folder as `open` does, and also set up videos, W&B and the run's status file.

        On exit, the status records whether the job finished, was stopped or failed.
        """
        config = self._trainer.config
        is_first = self._world.rank == 0
        with self._world.sharing_errors():
            if is_first and config.wandb:
                require_wandb()
            self._camera = Camera(self._trainer) if is_first and config.video_every else None
        with closing(self):
            self.open(saved, before_divisor)
            with self._writing():
                if self._logs and config.wandb:
                    self._logs.tracker = Tracker(self.path.resolve(), self._for_wandb(), self._progress.warn)
            heartbeat = Heartbeat(self._pinned) if is_first else None
            status = Status(FINISHED)
            try:
                yield
            except BaseException as error:
                why = str(error).strip().partition("\n")[0] or type(error).__name__
                why = self._without_secrets(why)
                status = Status(STOPPED) if isinstance(error, RunStopped) else Status(FAILED, why)
                raise
            finally:
                # An error while recording the job's end is ignored, so that it does not hide the
                # error that ended the job.
                with suppress(OSError, SharedError):
                    self._pinned.check()
                    self._note_outputs()
                if heartbeat:
                    heartbeat.end(status)
                if self._logs and self._logs.tracker:
                    self._logs.tracker.close(status.state == FAILED, self._world.heartbeat)

    def _write_run(self, run: folder.SavedRun) -> None:
        trust.remember(run)
        folder.write_run(self._pinned.path, run)
        self._run = run

    def _note_outputs(self) -> None:
        """Record which files the environments wrote, so that changes to them do not count as a new task."""
        if self._run and self._weight_files and (task := self._task.with_outputs()) != self._task:
            self._task = task
            self._weight_files.task = task
            self._write_run(replace(self._run, task=task))

    def _without_secrets(self, text: str) -> str:
        for marker, secret in self._secrets.items():
            text = text.replace(secret, marker)
        return text

    def _with_secrets(self, text: str) -> str:
        for marker, secret in self._secrets.items():
            text = text.replace(marker, secret)
        return text

    def _for_wandb(self) -> dict[str, Any]:
        assert self._run is not None
        config = self._trainer.config
        entity, _, project = (config.wandb or "").rpartition("/")
        # The W&B id is derived from the run's first start, so that resumed jobs continue one W&B run. A copy
        # of the folder begins a new W&B run.
        copies = [start for start in self._run.starts if start.get("copied")]
        first_start = json.dumps(copies[-1] if copies else self._run.starts[0], sort_keys=True)
        return {
            "entity": entity or None,
            "project": project,
            "id": hashlib.sha256(first_start.encode()).hexdigest()[:16],
            "name": self.path.resolve().name,
            "group": config.label,
            "config": credentials.hidden(asdict(config)),
            "allow_val_change": True,
        }

    def film(self) -> None:
        """Record a video. A stop can interrupt this, so `keep_clip` logs the video only afterwards."""
        trainer = self._trainer
        with self._writing():
            if self._camera and self._logs:
                path = self._logs.clip_path(trainer.interacts)
                path.parent.mkdir(exist_ok=True)
                try:
                    self._camera.film(path, with_gif=trainer.config.tensorboard)
                except (Stopped, SharedError):
                    raise
                except Exception as error:  # A failed video must not end the training.
                    self._progress.warn(
                        f"Could not record the video at {trainer.interacts:,} steps: {error!r:.200}"
                    )

    def keep_clip(self) -> None:
        """Add the video that `film` recorded to the logs. Call this once the iteration has been logged."""
        with self._writing():
            if self._logs:
                self._logs.add_clip(self._trainer.interacts)

    def log(self, name: str, row: dict[str, float]) -> None:
        """Append a row to the log called `name`."""
        with self._writing():
            self._note_outputs()
            if self._logs:
                self._logs.append(name, row)

    def add_columns(self, name: str, row: dict[str, float], more: dict[str, float]) -> None:
        """Add the columns in `more` to `row`, which must be the last row of the log called `name`."""
        with self._writing():
            if self._logs and more:
                self._logs.amend(name, row, more)

    def keep_weights(self, held_out_return: float | None) -> None:
        """Save the weight files that are due after an iteration. The argument is its evaluation score."""
        with self._writing():
            if self._weight_files:
                self._weight_files.iterated(held_out_return)

    def checkpoint_due(self) -> bool:
        """Return whether `checkpoint_minutes` have passed since the last save, by rank 0's clock."""
        minutes = (time.monotonic() - self._last_save) / 60
        return self._world.broadcast(minutes >= self._trainer.config.checkpoint_minutes)

    def save(self, state: dict[str, Any]) -> None:
        """Write a checkpoint and the model's weights.

        Args:
            state: A `TrainingLoop.state_dict()` that corresponds to exactly the rows logged so far.
        """
        with self._writing():
            self._note_outputs()
            if self._logs:
                self._logs.flush_to_disk()
        if self._secrets:
            state = credentials.with_texts_replaced(state, self._without_secrets)
        extras = {
            "log_rows": self._logs and self._logs.rows,
            "settings": credentials.hidden(asdict(self._trainer.config)),
            "task": asdict(self._task),
            "machine": machine(self._trainer),
        }
        Checkpoints(self._pinned.path, self._world).save(state | {"shared": state["shared"] | extras})
        with self._writing():
            if self._weight_files:
                self._weight_files.checkpointed(state["shared"])
        self._warn_of_unsaved_state()
        self._last_save = time.monotonic()

    def _warn_of_unsaved_state(self) -> None:
        """Warn about state in the user's objects that a resume may not restore, once for each item."""
        ranks = self._world.allgather(self._trainer.users_state.warnings(self._trainer.setup.workers))
        for text in ranks[0]:
            found = dict.fromkeys(name for rank in ranks for name in rank[text])
            if names := [name for name in found if (text, name) not in self._warned]:
                self._progress.warn(text.format(", ".join(names)))
                self._warned.update((text, name) for name in names)

    def close(self) -> None:
        """Release the lock on the run folder."""
        self._open_files.close()

    def _claim(self, resuming: bool) -> None:
        world = self._world
        config = self._trainer.config
        with world.sharing_errors():
            if world.rank == 0:
                if config.tensorboard:
                    require_tensorboard()
                auto = self._log_dir == "auto"
                task = config.vec_env_fn or config.env_name
                self.path = folder.new_folder(task) if auto else Path(self._log_dir).expanduser()
                self._open_files.enter_context(claim(self.path, resuming))
        self.path = world.broadcast(self.path)
        with world.sharing_errors():
            if not files.appears(self.path / LOCK, world.heartbeat):
                raise InputError(
                    f"Rank {world.rank} cannot see {self.path}. Choose a log_dir that all hosts share."
                )
            self._pinned = self._open_files.enter_context(closing(PinnedFolder(self.path)))

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with self._world.sharing_errors(), files.reporting_write_errors(self._pinned.path):
            self._pinned.check()
            yield
        if self._pinned.path.is_symlink() and self.path.resolve() != self._pinned.path.resolve():
            self.path = self._pinned.path.resolve()
            self._progress.warn(f"The run folder is now at {self.path}, and the run continues there.")

    def _restore(self, saved: folder.SavedRun) -> dict[str, int]:
        """Load the newest checkpoint, and return how many rows each log had when it was written."""
        trainer = self._trainer
        progress = self._progress
        config = self._trainer.config
        state = Checkpoints(self.path, self._world).load(
            [worker.index for worker in trainer.workers], progress.warn
        )
        if state is None:
            self._refuse_to_overwrite_training()
            progress.say("The run has no checkpoint yet, so it starts again from its first step.")
            return {}
        if self._secrets:
            state = credentials.with_texts_replaced(state, self._with_secrets)
        shared = state["shared"]
        # The settings must match the checkpoint's as well as config.json's, since a user may
        # have edited that file.
        trained = read_settings(shared["settings"])
        refuse(changes_since(trained, asdict(config)))
        with self._world.sharing_errors():
            # Task files that an environment writes are left out of the comparison with the checkpoint, even
            # if run.json marked them as outputs only after it was saved.
            outputs = {place: mark for place, mark in saved.task.files.items() if mark == WRITTEN}
            task = replace(self._task, files=self._task.files | outputs)
            refuse_another_task(stored_identity(trained, shared["task"]), task)
            _check_fit(shared["weights"], trainer)
            restarted = trainer.load_state_dict(state)
        trainer.read_demonstrations()
        inexact = gather_parts(self._world, restarted)
        progress.say(f"Resuming after iteration {trainer.iteration}, at {trainer.interacts:,} steps.")
        if config.fresh_episodes:
            progress.say("All episodes start afresh, on new seeds.")
        elif inexact:
            progress.warn(
                f"The resume is inexact: the environments of worker {', '.join(map(str, inexact))} did not "
                "come back to their saved state, so those episodes start again."
            )
        if names := trainer.users_state.made_differently:
            progress.warn(
                f"The resume is inexact: this job initialised {', '.join(names)} with different values than "
                "the original run. A checkpoint holds only what changes during training, so initialise "
                "these with a fixed seed."
            )
        for name, before in trainer.runtime.continue_as(shared["machine"]).items():
            now = show(machine(trainer)[name])
            flag = "kernel" if name.endswith("kernel") else name
            progress.warn(f"{name} is now {now}. Bit-identical results need --{flag} {show(before)}.")
        if config.interacts_total != (total := saved.config.interacts_total):
            progress.say(f"interacts_total rises from {total:,} to {config.interacts_total:,}.")
            if cap := trainer.lr_schedule.cap:
                progress.say(
                    f"The learning rate had fallen to {cap * config.lr:.3g}. It climbs back to the longer "
                    "run's schedule by a tenth in each iteration."
                )
        return shared["log_rows"]

    def _refuse_to_overwrite_training(self) -> None:
        """Refuse to restart a run without a checkpoint, unless its folder holds only untrained weights."""
        with self._world.sharing_errors():
            if self._world.rank != 0:
                return
            if (self.path / MODEL_FILE).exists():
                trained = not are_close(
                    read_weights(self.path / MODEL_FILE)[1], self._trainer.model.state_dict()
                )
            else:
                trained = has_progress(self.path)
            if trained:
                raise InputError(
                    f"{self.path} holds a trained run but no checkpoint, so resuming would overwrite it. "
                    "Restore its checkpoints folder, or start again with another log_dir."
                )


def _check_fit(weights: dict[str, Any], trainer: TrainingLoop) -> None:
    saved, ours = ({k: v.shape for k, v in state.items()} for state in (weights, trainer.model.state_dict()))
    if differing := sorted(name for name, _ in saved.items() ^ ours.items()):
        raise InputError(
            f"The checkpoint does not fit the model, first at {differing[0]}. "
            "Resume with the encoder and the environment that the run began with."
        )


def _about_the_run(trainer: TrainingLoop) -> dict[str, Any]:
    """Return facts for run.json that the settings do not record: `eval_env_fn` and the initial weights."""
    evaluator = trainer.config.eval_every and trainer.setup.envs.eval_env_fn
    return {"eval_env_fn": name_of(evaluator) if evaluator else None, "init_from": trainer.origin}
