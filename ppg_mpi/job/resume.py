"""Deciding the settings and the task of a resumed run, and refusing changes to the experiment."""

from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ppg_mpi.config import SETTINGS, Config, read_settings
from ppg_mpi.config.files import layered, over_extension
from ppg_mpi.config.functions import import_function
from ppg_mpi.config.stored import changed_settings
from ppg_mpi.envs.credentials import hidden
from ppg_mpi.envs.identity import Identity
from ppg_mpi.envs.naming import name_of
from ppg_mpi.envs.task import TASK_SETTINGS, EnvFunctions
from ppg_mpi.errors import InputError
from ppg_mpi.runs import migration
from ppg_mpi.runs.folder import SavedRun, read_run
from ppg_mpi.runs.logs import has_progress
from ppg_mpi.runs.trust import NAMING_CODE, option_names, require_trust


def find_run(given: dict[str, Any]) -> SavedRun | None:
    """Return the saved run in the `log_dir` of these settings, or None if that folder holds no run."""
    log_dir = read_settings(given).get("log_dir")
    if log_dir in (None, "auto"):
        raise InputError("--resume needs --log_dir, the folder of the run to continue.")
    return read_run(Path(log_dir).expanduser())


def choose_config(given: dict[str, Any], saved: SavedRun | None) -> Config:
    """Return a job's Config: the `given` settings, or the saved run's with the changes that a resume allows.

    The task's settings are not compared here. `refuse_another_task` does that, once the task's functions are
    known.
    """
    given = read_settings(given)
    if saved is None:
        return Config(**given)
    refuse(changes_to(saved, given), Path(given["log_dir"]).expanduser())
    if given.get("interacts_total", saved.config.interacts_total) < saved.config.interacts_total:
        raise InputError(
            f"--resume can raise interacts_total but not lower it, here from {saved.config.interacts_total} "
            f"to {given['interacts_total']}. Give at least the run's own value."
        )
    # The given `extension_kwargs` is accepted, since by now it can differ from the saved one only in
    # an API key or password.
    open_names = (*TASK_SETTINGS, "extension_kwargs")
    free = {name: given[name] for name in given if SETTINGS[name].may_change or name in open_names}
    return Config(**layered(asdict(saved.config), free))


def changes_to(saved: SavedRun, given: dict[str, Any]) -> list[str]:
    """Describe each `given` setting that conflicts with the saved run, allowing for its `batch_divisor`."""
    trained = asdict(saved.config)
    # A `seed` or `workers` of None accepts the saved run's value.
    same: list[tuple[str, Any]] = [("seed", None), ("workers", None)]
    # A resume also accepts a setting's value from before `batch_divisor` scaled it, such as a preset's.
    if "batch_divisor" not in given:
        same += saved.before_divisor.items()
    # A requeued job repeats its original flags, so they are compared with the values from
    # before `batch_divisor`.
    elif given["batch_divisor"] > 1:
        trained |= saved.before_divisor
    return changes_since(trained, {k: v for k, v in given.items() if (k, v) not in same})


def changes_since(trained: dict[str, Any], given: dict[str, Any]) -> list[str]:
    """Describe each `given` setting that prevents resuming a run that had the `trained` settings."""
    if "extension" in given:
        given = given | {"extension": over_extension(trained.get("extension"), given["extension"])}
    if given.get("extension_kwargs"):
        options = (trained.get("extension_kwargs") or {}) | given["extension_kwargs"]
        given = given | {"extension_kwargs": options}
    return changed_settings(migration.as_once_given(migration.with_full_names(trained, given), given), given)


def require_trust_to_resume(saved: SavedRun, given: dict[str, Any], functions: EnvFunctions) -> None:
    """Refuse to resume if the run names untrusted code, unless the user has named that code again."""
    given = read_settings(given)
    chosen = {*given, *option_names(given)}
    is_named = given.get("vec_env_fn") or ("env_name" in given and not saved.task.is_function)
    if functions.replace_the_name or is_named:
        chosen.add("maker")
    needed = {*NAMING_CODE, "maker", *option_names(vars(saved.config))} - chosen
    require_trust(Path(given["log_dir"]).expanduser(), saved, needed)


def with_recorded_functions(saved: SavedRun, config: Config, functions: EnvFunctions) -> EnvFunctions:
    """Return `functions`, adding the saved run's environment function if the user did not pass it again."""
    evaluator = hidden(saved.starts[-1]["eval_env_fn"]) if saved.starts else None
    if (
        config.eval_every
        and evaluator
        and evaluator != (functions.eval_env_fn and name_of(functions.eval_env_fn))
    ):
        raise InputError(
            f"This run is evaluated on the eval_env_fn {evaluator}. Give train_fn that again, or set "
            "eval_every=none."
        )
    is_given = functions.replace_the_name or config.vec_env_fn
    if is_given or not saved.task.is_function or config.env_name != saved.config.env_name:
        return functions
    if not saved.task.maker:
        raise InputError(
            "This run made its environments with env_fn or vec_env_fn. To resume it, give train_fn "
            "that function again."
        )
    return replace(functions, **{saved.task.given_as: import_function(saved.task.given_as, saved.task.maker)})


def refuse_another_task(before: Identity, now: Identity, folder: Path | None = None) -> None:
    """Raise an InputError if the task has changed since the run was saved."""
    refuse(now.changes_since(before).values(), folder)


def refuse(changes: Iterable[str], folder: Path | None = None) -> None:
    """Raise an InputError that lists the `changes`, if there are any, as reasons not to resume."""
    if listed := ", ".join(changes):
        untrained = folder and not has_progress(folder) and not (folder / "checkpoints").exists()
        message = (
            f"Resuming cannot change {listed}: that would be another experiment. Keep what the run has, or "
            "start a new run in another folder, where init_from can take these weights."
        )
        if untrained:
            message += f" {folder} has no logged iteration and no checkpoint, so you might delete it."
        raise InputError(message)
