"""Which settings a job runs with: those it was given, or those of the run that it continues."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ppg_mpi.config import DEFAULTS, SETTINGS, Config, read_settings
from ppg_mpi.config.functions import is_same_function
from ppg_mpi.config.values import show
from ppg_mpi.envs.mimic import options as mimic
from ppg_mpi.errors import InputError
from ppg_mpi.runs.folder import SavedRun, read_run
from ppg_mpi.runs.logs import has_progress
from ppg_mpi.runs.trust import NAMING_CODE, require_trust


def find_run(given: dict[str, Any]) -> SavedRun | None:
    """The run that a job with --resume and these settings continues."""
    log_dir = read_settings(given).get("log_dir")
    if log_dir in (None, "auto"):
        raise InputError("--resume needs --log_dir, the folder of the run to continue.")
    return read_run(Path(log_dir).expanduser())


def choose_config(given: dict[str, Any], saved: SavedRun | None, trust: bool = False) -> Config:
    given = read_settings(given)
    if saved is None:
        return Config(**given)

    if not trust:
        require_trust(
            Path(given["log_dir"]).expanduser(), saved, [name for name in NAMING_CODE if name not in given]
        )
    # Leaving these open means "whatever the run has".
    given = {
        name: value for name, value in given.items() if value is not None or name not in ("seed", "workers")
    }
    if saved.config.env_name == given.get("env_name", mimic.NAME) == mimic.NAME and "env_kwargs" in given:
        given["env_kwargs"] = mimic.in_full((saved.config.env_kwargs or {}) | (given["env_kwargs"] or {}))
    # A requeued job repeats its flags as they were before batch_divisor changed them.
    repeated = {name for name, value in saved.undivided.items() if given.get(name) == value}
    refuse_changes(
        asdict(saved.config),
        {name: given[name] for name in given if name not in repeated},
        Path(given["log_dir"]).expanduser(),
    )
    if given.get("interacts_total", saved.config.interacts_total) < saved.config.interacts_total:
        raise InputError(
            f"--resume can raise interacts_total but not lower it, here from {saved.config.interacts_total} "
            f"to {given['interacts_total']}. Give at least the run's."
        )
    # What is left of a change in env_kwargs is where the mimic task's files are.
    return replace(
        saved.config,
        **{name: given[name] for name in given if SETTINGS[name].may_change or name == "env_kwargs"},
    )


def refuse_changes(before: dict[str, Any], now: dict[str, Any], folder: Path | None = None) -> None:
    if before.get("env_name") == mimic.NAME and now.get("env_kwargs"):
        before, now = (one | {"env_kwargs": mimic.without_files(one["env_kwargs"])} for one in (before, now))
    changes = [
        f"{name} (from {show(old)} to {show(value)})"
        for name, value in now.items()
        if not SETTINGS[name].may_change
        and (old := before.get(name, DEFAULTS[name])) != value
        and not is_same_function(old, value)
    ]
    if changes:
        untrained = folder and not has_progress(folder) and not (folder / "checkpoints").exists()
        raise InputError(
            f"Resuming cannot change {', '.join(changes)}: that would be another experiment. "
            "Keep the run's settings, or start a new run in another folder."
            + (
                f" {folder} has no logged iteration and no checkpoint, so you might delete it."
                if untrained
                else ""
            )
        )
