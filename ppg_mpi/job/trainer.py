"""The public Trainer: the training loop, plus loading initial weights, saving and resuming."""

import os
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ppg_mpi.config import Config
from ppg_mpi.config.files import layered
from ppg_mpi.config.functions import Extensions, NameOrFunction
from ppg_mpi.csv_files import read_rows
from ppg_mpi.data.demonstrations import for_model
from ppg_mpi.data.preemption import LENGTH_COLUMN, Preemption
from ppg_mpi.envs import VecEnv
from ppg_mpi.envs.task import EnvFunctions
from ppg_mpi.errors import InputError
from ppg_mpi.job.progress import Progress
from ppg_mpi.job.recorder import Recorder
from ppg_mpi.job.resume import changes_since, refuse
from ppg_mpi.job.warm_start import read_origin, warm_start
from ppg_mpi.parallel.launcher import require_one_job
from ppg_mpi.parallel.world import World
from ppg_mpi.runs.demonstrations import naming, read_demonstrations
from ppg_mpi.runs.folder import read_run
from ppg_mpi.runs.migration import older_amp, older_defaults
from ppg_mpi.training.loop import TrainingLoop


class Trainer(TrainingLoop):
    """Trains a policy one iteration at a time, for programs that need their own training loop.

    Call `step` until `finished` is true. Unlike `train_fn`, a Trainer prints no progress and writes files
    only when you call `save` or `resume`. Use it in a `with` block, or call `close`, to close its
    environments. Under MPI, every rank must create a Trainer and make the same calls.

    Args:
        config: The settings of the run.
        comm: The mpi4py communicator whose ranks train together. The default is all ranks.
        env_fn: In place of `config.env_name`: `env_fn()` returns one Gymnasium or gym environment.
        vec_env_fn: In place of `config.env_name`: `vec_env_fn(num_envs, seed)` returns a vector environment,
            such as a batched simulator. It may be given by name, as "module:function".
        eval_env_fn: `eval_env_fn()` returns one environment to evaluate on.
        encoder: Overrides `config.encoder`: a name, or a function `encoder(obs_shape)` that returns a torch
            module.
        extension: Overrides `config.extension`: a function or class `extension(model)` that returns an
            `Extension`, its name, or a list of these.
        optimizer: Overrides `config.optimizer`: a name, or a function `optimizer(weights, lr)` that returns a
            torch optimiser.
        lr_schedule: Overrides `config.lr_schedule`: a name, or a function `lr_schedule(progress)` that
            returns a factor on the learning rate. `progress` goes from 0 to 1 over the run.

    Attributes:
        model: The `PhasicValueModel` that is being trained.
        config: The settings of the run.
        iteration: The number of completed iterations.
        interacts: The environment steps trained on so far, over all workers.

    Raises:
        ValueError: An argument or setting is invalid.
    """

    def __init__(
        self,
        config: Config,
        comm: Any = None,
        *,
        env_fn: Callable[..., Any] | None = None,
        vec_env_fn: NameOrFunction = None,
        eval_env_fn: Callable[[], Any] | None = None,
        encoder: NameOrFunction = None,
        extension: Extensions = None,
        optimizer: NameOrFunction = None,
        lr_schedule: NameOrFunction = None,
        # `_from_checkpoint` says that a checkpoint will be loaded, so the `init_from` file need not exist.
        _from_checkpoint: bool = False,
        # `_given` names the settings that the user gave, even those that equal their defaults.
        _given: Collection[str] = (),
    ) -> None:
        self._recorder: Recorder | None = None
        self._choices = {
            "encoder": encoder,
            "extension": extension,
            "optimizer": optimizer,
            "lr_schedule": lr_schedule,
        }
        world = comm if isinstance(comm, World) else World(comm, config.timeout)
        if comm is None:
            require_one_job(world.size)
        if isinstance(vec_env_fn, str):
            config = replace(config, vec_env_fn=vec_env_fn)
            vec_env_fn = None
        given = {*_given, *config.non_default()}
        origin = None
        if not _from_checkpoint:
            config, origin = read_origin(config, world, given)
        super().__init__(config, world, EnvFunctions(env_fn, vec_env_fn, eval_env_fn), self._choices)
        try:
            if not _from_checkpoint:
                with world.sharing_errors():
                    _require_reachable_wrappers(self.workers[0].envs, config)
            if origin:
                self.origin = warm_start(self, origin, keep_log_std=config.log_std_init is None)
                for extension in self._hooks.extensions if self._hooks else ():
                    extension.policy_is_new = "policy_head" in self.origin["made_new"]
            self._read_lengths()
            if not _from_checkpoint:
                self.read_demonstrations()
        except BaseException:
            self.close()
            raise

    def save(self, folder: str | os.PathLike[str] | None = None) -> Path:
        """Write a checkpoint to a run folder that `ppg-mpi eval`, `load_policy` and `resume` can open.

        Args:
            folder: The run folder. The default is the folder of the last `save` or `resume`, or else
                `config.log_dir`.

        Returns:
            The path of the run folder.
        """
        if self._recorder is None or (
            folder is not None and Path(folder).expanduser().resolve() != self._recorder.path.resolve()
        ):
            self._open(self.config.log_dir if folder is None else os.fspath(folder), resuming=False)
        assert self._recorder is not None
        self.users_state.read_all_next()
        self._recorder.save(self.state_dict(borrowed=True))
        return self._recorder.path

    def resume(self, folder: str | os.PathLike[str]) -> None:
        """Restore the newest checkpoint in `folder`, if it holds a run. Later calls of `save` write there.

        A run from an earlier release needs that release's kind of model, so `model` may be a new object
        afterwards.

        Args:
            folder: The run folder.

        Raises:
            ValueError: The saved run has a different seed, task or training settings from this Trainer.
        """
        self._open(os.fspath(folder), resuming=True)

    def close(self) -> None:
        """Close the environments, and release the lock on the run folder."""
        super().close()
        self._release_folder()

    def __enter__(self) -> "Trainer":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _open(self, log_dir: str | None, resuming: bool) -> None:
        if log_dir is None:
            raise InputError("log_dir is None, so there is no place to save. Give save() a folder.")
        if resuming:
            self._release_folder()  # This Trainer may itself hold the lock on the folder to resume from.
        with self.world.sharing_errors():
            saved = read_run(Path(log_dir).expanduser()) if resuming else None
            if saved and saved.config.seed != self.config.seed:
                raise InputError(
                    f"The run in {log_dir} has seed={saved.config.seed}. Put that in this Trainer's Config."
                )
        if saved:
            self._adopt_saved_settings(saved.config)
        recorder = Recorder(self, Progress(self, quiet=True), log_dir)
        try:
            recorder.open(saved, saved.before_divisor if saved else self.setup.before_divisor)
        except BaseException:
            recorder.close()
            raise
        self._release_folder()
        self._recorder = recorder

    def _adopt_saved_settings(self, trained: Config) -> None:
        """Take the defaults of the release that saved the run, and refuse any other change of settings."""
        # On a resume the weights come from the checkpoint, so the user does not have to
        # give `init_from` again.
        config = replace(self.config, init_from=self.config.init_from or trained.init_from)
        given = vars(config)
        stored = Config(**layered(given, older_defaults(trained, given), older_amp(trained, given)))
        refuse(changes_since(asdict(trained), asdict(stored)))
        if stored != config:
            super().close()
            super().__init__(stored, self.world, self.setup.envs, self._choices)
            self._read_lengths()
        self.config = stored

    def _read_lengths(self) -> None:
        if self.preemption and (folder := self.config.preempt_from):
            with self.world.sharing_errors():
                self.preemption.record = _recorded_lengths(folder, self.setup.workers, self.preemption)

    def read_demonstrations(self) -> None:
        """Load the demonstrations, unless behaviour cloning has already finished.

        Every rank must call this.
        """
        if self.cloning and self.cloning.due and (source := self.config.demonstrations):
            with self.world.sharing_errors():
                episodes = read_demonstrations(source)
                with naming(source):
                    shown = for_model(episodes, self.observation_spec, self.action_spec)
            self.cloning.load(shown)

    def _release_folder(self) -> None:
        if self._recorder:
            self._recorder.close()
        self._recorder = None


def _require_reachable_wrappers(envs: VecEnv, config: Config) -> None:
    """Refuse wrappers in subprocesses whose normalisation statistics or raw rewards cannot be read."""
    for name in getattr(envs, "wrappers_elsewhere", ()):
        has_statistics = name.startswith("Normalize") and "Reward" not in name
        if has_statistics or ("Reward" in name and not config.log_wrapped_rewards):
            lost = (
                "the policy would lack its statistics"
                if has_statistics
                else "the logs would show its rewards"
            )
            raise InputError(
                f"The wrapper {name} runs in the processes of an AsyncVectorEnv, so {lost}. Wrap the vector "
                "environment instead, with gymnasium.wrappers.vector. Or use a SyncVectorEnv, and more ranks."
            )


def _recorded_lengths(folder: str, workers: int, preemption: Preemption) -> list[list[int]]:
    """Read each worker's rollout length in each iteration from the log of the run in `folder`."""
    log = Path(folder, "progress.csv").expanduser()
    # ValueError also covers the InputError that an unreadable progress.csv raises.
    with suppress(LookupError, ValueError):
        header, *rows = (row.cells for row in read_rows(log))
        places = [header.index(LENGTH_COLUMN.format(worker)) for worker in range(workers)]
        lengths = [[int(row[place]) for place in places] for row in rows]
        has_more_workers = LENGTH_COLUMN.format(workers) in header
        if lengths and not has_more_workers and all(all(map(preemption.allows, one)) for one in lengths):
            return lengths
    raise InputError(
        f"{log} is missing, or lacks rollouts' lengths that fit {workers} workers and this nstep. Give "
        "preempt_from the folder of a run with preempt, and the same settings."
    )
