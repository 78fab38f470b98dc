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
    """What `train_fn` returns.

    Attributes:
        model: The trained model.
        log_dir: The run folder, or None if the run wrote no files.
        stats: The last row of progress.csv, by column name.
    """

    model: "PhasicValueModel"
    log_dir: Path | None
    stats: dict[str, float]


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
    """Train a policy, with a run folder, progress output and checkpoints, as `ppg-mpi train` does.

    Under MPI, every rank must make the same call. Without a preset, the settings that you leave out are
    chosen to suit the task. A failure that is not listed below ends all ranks of the job; with a single rank,
    its exception is raised instead.

    Args:
        env_name: The task, such as "CartPole-v1" or a Procgen game, or a list of tasks. If neither this nor
            the preset names one, it is "coinrun".
        comm: The mpi4py communicator whose ranks train together. The default is all ranks.
        preset: The name of a bundle of settings, such as "control".
        resume: Continue the run in `log_dir`, or start it if that folder holds no run.
        trust: Allow a resumed run to import code that you have not trained with on this machine.
        env_fn: In place of `env_name`: `env_fn()` returns one Gymnasium or gym environment.
        vec_env_fn: In place of `env_name`: `vec_env_fn(num_envs, seed)` returns a vector environment, such as
            a batched simulator. It may be given by name, as "module:function".
        eval_env_fn: `eval_env_fn()` returns one environment to evaluate on, every `eval_every` steps.
        encoder: The name of an encoder, or a function `encoder(obs_shape)` that returns a torch module.
        extension: A function or class `extension(model)` that returns an `Extension`, its name, or a list of
            these.
        optimizer: The name of an optimiser, or a function `optimizer(weights, lr)` that returns a torch
            optimiser.
        lr_schedule: The name of a schedule, or a function `lr_schedule(progress)` that returns a factor on
            the learning rate. `progress` goes from 0 to 1 over the run.
        callback: Called on rank 0 with each row of progress.csv, as a dict that also holds the iteration's
            evaluation scores, if any. It may return a dict of numbers to log as more columns, or raise `Stop`
            to finish the run early.
        **settings: Fields of `Config`, which override the preset.

    Returns:
        A `Result` with the trained `model`, the run folder `log_dir`, and the last log row `stats`.

    Raises:
        ValueError: An argument or setting is invalid. Every rank raises it.
        SystemExit: With status 75, after SIGUSR1, SIGTERM or SIGINT has stopped the run with a checkpoint.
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
    # The user's `timeout` applies only after torch has been imported, which can take
    # minutes on a network disk.
    world = World(comm, DEFAULTS["timeout"])
    if isinstance(vec_env_fn, str):
        settings = settings | {"vec_env_fn": vec_env_fn}
        vec_env_fn = None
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
            # Only rank 0 reads the run folder, since NFS can briefly show different contents to different
            # hosts.
            saved = find_run(given) if resume and world.rank == 0 else None
        if len(set(world.allgather(resume))) > 1:
            raise InputError("Only some ranks were given --resume. Give every rank the same flags.")
        saved = world.broadcast(saved)
        if saved and saved.task.is_function and envs.replace_the_name and not env_name:
            given["env_name"] = saved.config.env_name
        with world.sharing_errors():
            chosen = None
            if preset is None and not saved:
                chosen = choose_settings(given, envs, extension=extension)
            config = choose_config(layered(chosen.settings, given) if chosen else given, saved)
            if config.fresh_episodes and not resume:
                raise InputError("fresh_episodes is a way to resume a run. Add --resume, or leave it out.")
            if eval_env_fn and not config.eval_every and not saved:
                raise InputError("eval_env_fn is used only every eval_every steps. Set eval_every too.")
            if saved and world.rank == 0 and not trust:
                require_trust_to_resume(saved, given, envs)
        # No rank imports the saved run's code until rank 0 has checked that it is trusted.
        with world.sharing_errors():
            if saved:
                envs = with_recorded_functions(saved, config, envs)
                folder = Path(config.log_dir or "")
                if world.rank == 0:
                    refuse_another_task(
                        saved.task, Task.of(vars(config), envs).identity(), folder.expanduser()
                    )

        with nullcontext() if config.log_dir is None else stop_on_signals(world):
            # Job and Trainer import torch, which takes seconds, so they are imported after
            # the settings are checked.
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
    """Pause Python's garbage collector, which would repeatedly scan torch's objects during its import."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
