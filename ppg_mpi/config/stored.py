"""Comparing settings with those of a saved run."""

from typing import Any

from ppg_mpi.config import DEFAULTS, SETTINGS
from ppg_mpi.config.values import show
from ppg_mpi.envs.credentials import hidden
from ppg_mpi.envs.task import TASK_SETTINGS


def changed_settings(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """Describe each setting in `now` that differs from `before` and would make the run another experiment.

    The task's settings are skipped, because callers compare tasks by their `Identity`.
    """
    return [
        f"{name} (from {show(old)} to {show(hidden(value))})"
        for name, value in now.items()
        if not (SETTINGS[name].may_change or name in TASK_SETTINGS)
        and (old := hidden(before.get(name, DEFAULTS[name]))) != hidden(value)
    ]
