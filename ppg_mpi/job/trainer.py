"""The public Trainer: the training loop, with the files that it can start from and be saved to."""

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
    """Trains `model` on the ranks of `comm` (default: all). It prints nothing, and writes only in `save`.

    Every rank must make one, and make the same calls. In place of `config.env_name`, `env_fn()` returns one
    Gymnasium or gym environment, or `vec_env_fn(num_envs, seed)` a vector environment; `eval_env_fn()`
    returns one to evaluate on. The other four replace the settings of their names, each as a name or a
    function: `encoder(obs_shape)` returns a torch module, `extension(model)` an Extension,
    `optimizer(weights, lr)` a torch optimiser, and `lr_schedule(progress)` a factor.
    `extension` may also be a list of those.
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
        _from_checkpoint: bool = False,  # Then `init_from` is not needed, and may be gone.
        _given: Collection[str] = (),  # Settings that the user gave, which may equal their defaults.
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
            vec_env_fn, config = None, replace(config, vec_env_fn=vec_env_fn)
        given = {*_given, *config.non_default()}
        config, origin = (config, None) if _from_checkpoint else read_origin(config, world, given)
        super().__init__(config, world, EnvFunctions(env_fn, vec_env_fn, eval_env_fn), self._choices)
        try:
            if not _from_checkpoint:
                with world.sharing_errors():
                    _require_reachable_wrappers(self.workers[0].envs, config)
            if origin:
                self.origin = warm_start(self, origin, keep_spread=config.log_std_init is None)
                for extension in self._hooks.extensions if self._hooks else ():
                    extension.policy_is_new = "policy_head" in self.origin["made_new"]
            self._read_lengths()
            if not _from_checkpoint:
                self.read_demonstrations()
        except InputError:
            self.close()
            raise

    def save(self, folder: str | os.PathLike[str] | None = None) -> Path:
        """Write a checkpoint, in a run folder that `eval`, `load_policy` and a resume can open.

        The folder is `folder`; by default that of the last call, or else `config.log_dir`.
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
        """Go back to the newest checkpoint in `folder`, if it holds a run. `save()` then writes there.

        A run of an earlier release needs its own kind of model, so `model` may be a new object afterwards.
        """
        self._open(os.fspath(folder), resuming=True)

    def close(self) -> None:
        super().close()
        self._let_go()

    def __enter__(self) -> "Trainer":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _open(self, log_dir: str | None, resuming: bool) -> None:
        if log_dir is None:
            raise InputError("log_dir is None, so there is no place to save. Give save() a folder.")
        if resuming:
            self._let_go()  # It may be the folder that this holds.
        with self.world.sharing_errors():
            saved = read_run(Path(log_dir).expanduser()) if resuming else None
            if saved and saved.config.seed != self.config.seed:
                raise InputError(
                    f"The run in {log_dir} has seed={saved.config.seed}. Put that in this Trainer's Config."
                )
        if saved:
            self._take_on(saved.config)
        recorder = Recorder(self, Progress(self, quiet=True), log_dir)
        try:
            recorder.open(saved, saved.before_divisor if saved else self.setup.before_divisor)
        except BaseException:
            recorder.close()
            raise
        self._let_go()
        self._recorder = recorder

    def _take_on(self, trained: Config) -> None:
        """Take from the run what a script cannot know, and refuse any other difference."""
        # The weights come from the checkpoint, so their first source need not be named again.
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
        """If they are still to be cloned. Afterwards the file may be gone. Collective."""
        if self.cloning and self.cloning.due and (source := self.config.demonstrations):
            with self.world.sharing_errors():
                episodes = read_demonstrations(source)
                with naming(source):
                    shown = for_model(episodes, self.observation_spec, self.action_spec)
            self.cloning.load(shown)

    def _let_go(self) -> None:
        if self._recorder:
            self._recorder.close()
        self._recorder = None


def _require_reachable_wrappers(envs: VecEnv, config: Config) -> None:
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
    log = Path(folder, "progress.csv").expanduser()
    with suppress(LookupError, ValueError):  # The InputError for an unreadable file is a ValueError.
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
