"""How other settings differ from those of a stored run."""

from typing import Any

from ppg_mpi.config import DEFAULTS, SETTINGS
from ppg_mpi.config.values import show
from ppg_mpi.envs.credentials import hidden
from ppg_mpi.envs.task import TASK_SETTINGS


def changed_settings(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """In words, those of `now` that make another experiment. The task's are compared by its identity."""
    return [
        f"{name} (from {show(old)} to {show(hidden(value))})"
        for name, value in now.items()
        if not (SETTINGS[name].may_change or name in TASK_SETTINGS)
        and (old := hidden(before.get(name, DEFAULTS[name]))) != hidden(value)
    ]
