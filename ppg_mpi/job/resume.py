"""Which settings a job runs with: those it was given, or those of the run that it continues."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ppg_mpi.cli.flags import show
from ppg_mpi.config import BOOKKEEPING, Config, read_settings
from ppg_mpi.errors import InputError
from ppg_mpi.runs.folder import SavedRun, read_run

# log_new_eps leaves the experiment alone too, but would change the log's header.
MAY_CHANGE = BOOKKEEPING - {"log_new_eps"} | {"interacts_total"}


def choose_config(given: dict[str, Any], resume: bool) -> tuple[Config, SavedRun | None]:
    given = read_settings(given)
    if not resume:
        return Config(**given), None
    if given.get("log_dir") in (None, "auto"):
        raise InputError("--resume needs --log_dir, the folder of the run to continue.")
    saved = read_run(Path(given["log_dir"]).expanduser())
    if saved is None:
        return Config(**given), None

    # Leaving these open means "whatever the run has".
    given = {
        name: value for name, value in given.items() if value is not None or name not in ("seed", "workers")
    }
    # A requeued job repeats its flags as they were before batch_divisor changed them.
    repeated = {name for name, value in saved.undivided.items() if given.get(name) == value}
    refuse_changes(asdict(saved.config), {name: given[name] for name in given if name not in repeated})
    if given.get("interacts_total", saved.config.interacts_total) < saved.config.interacts_total:
        raise InputError(
            f"--resume can raise interacts_total but not lower it, here from {saved.config.interacts_total} "
            f"to {given['interacts_total']}. Give at least the run's."
        )
    return replace(saved.config, **{name: given[name] for name in given if name in MAY_CHANGE}), saved


def refuse_changes(before: dict[str, Any], now: dict[str, Any]) -> None:
    changes = [
        f"{name} (from {show(before[name])} to {show(value)})"
        for name, value in now.items()
        if name not in MAY_CHANGE and before.get(name, value) != value
    ]
    if changes:
        raise InputError(
            f"Resuming cannot change {', '.join(changes)}: that would be another experiment. "
            "Keep the run's settings, or start a new run with another log_dir."
        )
