"""`train_fn`: a whole run, with its folder, its progress lines and its handling of signals and failures."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ppg_mpi.config import DEFAULTS
from ppg_mpi.config.files import layered
from ppg_mpi.config.functions import Extensions, NameOrFunction, names_of
from ppg_mpi.config.presets import preset_settings
from ppg_mpi.config.values import read_value
from ppg_mpi.envs.task import UNNAMED, EnvFunctions, Task
from ppg_mpi.errors import InputError, RunStopped
from ppg_mpi.job.choosing import choose_settings
from ppg_mpi.job.resume import (
    choose_config,
    find_run,
    refuse_another_task,
    require_trust_to_resume,
    with_recorded_functions,
)
from ppg_mpi.parallel.failure import end_job_on_failure, stop_on_signals
from ppg_mpi.parallel.launcher import require_one_job
from ppg_mpi.parallel.world import World
from ppg_mpi.runs.folder import checkpoints_of

if TYPE_CHECKING:
    from ppg_mpi.models.phasic import PhasicValueModel


@dataclass(frozen=True)
class Result:
    model: "PhasicValueModel"
    log_dir: Path | None
    stats: dict[str, float]  # the last row of progress.csv


def train_fn(
    env_name: str | Sequence[str] | None = None,
    comm: Any = None,
    *,
    preset: str | None = None,
    resume: bool = False,
    trust: bool = False,
    env_fn: Callable[..., Any] | None = None,
    vec_env_fn: NameOrFunction = None,
    eval_env_fn: Callable[[], Any] | None = None,
    encoder: NameOrFunction = None,
    extension: Extensions = None,
    optimizer: NameOrFunction = None,
    lr_schedule: NameOrFunction = None,
    callback: Callable[[dict[str, float]], object] | None = None,
    **settings: Any,
) -> Result:
    """Train on the ranks of `comm` (default: all). Every rank must make the same call.

    `settings` are fields of Config, and win over the `preset`; `env_name` is coinrun if neither gives it.
    Without a preset, the task chooses the settings that are not given.
    The functions that make environments, models and optimisers are as for Trainer. On rank 0, `callback`
    gets each row of progress.csv, and may return a dict of more columns or raise Stop. With `resume`, the run
    in `log_dir` goes on, or begins if there is none. `trust` lets that run call code that you have not
    trained with on this machine.

    Bad input raises a ValueError on every rank. USR1, TERM and INT write a checkpoint and raise
    SystemExit(75). Any other failure ends the whole job; with one rank it is raised instead.
    """
    choices: dict[str, Any] = {
        "encoder": encoder,
        "extension": extension,
        "optimizer": optimizer,
        "lr_schedule": lr_schedule,
    }
    if isinstance(comm, str):
        raise InputError(
            f"comm must be an MPI communicator. For Procgen, give distribution_mode={comm!r:.60}."
        )
    # The run's own timeout applies only once torch is imported, which on a network disk can take minutes.
    world = World(comm, DEFAULTS["timeout"])
    if isinstance(vec_env_fn, str):
        vec_env_fn, settings = None, settings | {"vec_env_fn": vec_env_fn}
    envs = EnvFunctions(env_fn, vec_env_fn, eval_env_fn)
    stop = None
    with end_job_on_failure(world):
        with world.sharing_errors():
            envs.check()
            if comm is None:
                require_one_job(world.size)
            if callback is not None and not callable(callback):
                raise InputError(f"callback must be a function, not {callback!r:.60}.")
            named = {"env_name": env_name or UNNAMED} if env_name or envs.replace_the_name else {}
            given = layered(preset_settings(preset), settings | named, names_of(choices))
            resume = read_value("resume", resume, bool)
            trust = read_value("trust", trust, bool)
            # Rank 0 alone looks, since NFS may show the hosts different things for a while.
            saved = find_run(given) if resume and world.rank == 0 else None
        if len(set(world.allgather(resume))) > 1:
            raise InputError("Only some ranks were given --resume. Give all the same flags.")
        saved = world.broadcast(saved)
        if saved and saved.task.is_function and envs.replace_the_name and not env_name:
            given["env_name"] = saved.config.env_name
        with world.sharing_errors():
            chosen = choose_settings(given, envs) if preset is None and not saved else None
            config = choose_config(layered(chosen.settings, given) if chosen else given, saved)
            if config.fresh_episodes and not resume:
                raise InputError("fresh_episodes is a way to resume a run. Add --resume, or leave it out.")
            if eval_env_fn and not config.eval_every and not saved:
                raise InputError("eval_env_fn is played every eval_every steps. Set that too.")
            if saved and world.rank == 0 and not trust:
                require_trust_to_resume(saved, given, envs)
        with world.sharing_errors():  # No rank imports anything until rank 0 has allowed it.
            if saved:
                envs = with_recorded_functions(saved, config, envs)
                folder = Path(config.log_dir or "")
                if world.rank == 0:
                    refuse_another_task(
                        saved.task, Task.of(vars(config), envs).identity(), folder.expanduser()
                    )

        with nullcontext() if config.log_dir is None else stop_on_signals(world):
            # Not before the settings are checked: torch takes seconds to import.
            with _collector_paused():
                from ppg_mpi.job.job import Job
                from ppg_mpi.job.trainer import Trainer

            world.barrier()
            world.timeout = config.timeout
            has_checkpoint = world.broadcast(
                saved is not None and bool(checkpoints_of(Path(config.log_dir or "").expanduser()))
            )
            trainer = Trainer(
                config, world, **vars(envs), **choices, _from_checkpoint=has_checkpoint, _given=settings
            )
            try:
                log_dir = Job(trainer, callback, chosen).run(saved)
            except RunStopped as stopped:
                stop = stopped
        world.close()
    if stop:
        raise stop
    return Result(trainer.model, log_dir, trainer.stats())


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Python's garbage collector would walk torch's objects again and again while they are imported."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
