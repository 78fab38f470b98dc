"""The public Trainer: the training loop, with the files that it can start from and be saved to."""

import os
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ppg_mpi.config import Config
from ppg_mpi.config.functions import NameOrFunction
from ppg_mpi.config.setup import EnvFunctions
from ppg_mpi.errors import InputError
from ppg_mpi.job.progress import Progress
from ppg_mpi.job.recorder import Recorder
from ppg_mpi.job.resume import refuse_changes
from ppg_mpi.job.warm_start import warm_start
from ppg_mpi.runs.folder import read_run
from ppg_mpi.training.loop import TrainingLoop


class Trainer(TrainingLoop):
    """Trains `model` on the ranks of `comm` (default: all). It prints nothing, and writes only in `save`.

    Every rank must make one, and make the same calls. In place of `config.env_name`, `env_fn()` returns one
    Gymnasium or gym environment, or `vec_env_fn(num_envs, seed)` a vector environment; `eval_env_fn()`
    returns one to evaluate on. The other four replace the settings of their names, each as a name or a
    function: `encoder(obs_shape)` returns a torch module, `extension(model)` an Extension,
    `optimizer(weights, lr)` a torch optimiser, and `lr_schedule(progress)` a factor.
    """

    def __init__(
        self,
        config: Config,
        comm: Any = None,
        *,
        env_fn: Callable[[], Any] | None = None,
        vec_env_fn: Callable[[int, int], Any] | None = None,
        eval_env_fn: Callable[[], Any] | None = None,
        encoder: NameOrFunction = None,
        extension: NameOrFunction = None,
        optimizer: NameOrFunction = None,
        lr_schedule: NameOrFunction = None,
        _from_checkpoint: bool = False,  # Then `init_from` is not needed, and may be gone.
    ) -> None:
        self._recorder: Recorder | None = None
        choices = {
            "encoder": encoder,
            "extension": extension,
            "optimizer": optimizer,
            "lr_schedule": lr_schedule,
        }
        super().__init__(config, comm, EnvFunctions(env_fn, vec_env_fn, eval_env_fn), choices)
        if self.config.init_from and not _from_checkpoint:
            try:
                self.origin = warm_start(self)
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
        self._recorder.save(self.state_dict())
        return self._recorder.path

    def resume(self, folder: str | os.PathLike[str]) -> None:
        """Go back to the newest checkpoint in `folder`, if it holds a run. `save()` then writes there."""
        self._open(os.fspath(folder), resuming=True)

    def close(self) -> None:
        super().close()
        self._let_go()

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
                refuse_changes(asdict(saved.config), asdict(self.config))
        recorder = Recorder(self, Progress(self, quiet=True), log_dir)
        try:
            recorder.open(saved, self.setup.undivided)
        except BaseException:
            recorder.close()
            raise
        self._let_go()
        self._recorder = recorder

    def _let_go(self) -> None:
        if self._recorder:
            self._recorder.close()
        self._recorder = None
