"""A stored run's settings: how it was trained, and how other settings differ from that."""

from typing import Any

from ppg_mpi.config.settings import DEFAULTS, SETTINGS, Config
from ppg_mpi.config.values import show
from ppg_mpi.envs.task import TASK_SETTINGS, complete_options, stored_options

# For a run that was stored before a setting existed: the value that describes how it was trained.
BEFORE_IT_EXISTED = {"model_version": 1}


def as_trained(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings from a config.json, a checkpoint or a file of weights, with those that they predate."""
    options = stored_options(settings.get("env_name"), settings.get("env_kwargs"))
    return BEFORE_IT_EXISTED | settings | {"env_kwargs": options}


def older_defaults(trained: Config, given: dict[str, Any]) -> dict[str, Any]:
    """What a run of an earlier release has where the `given` settings leave today's defaults."""
    older = {name: value for name, value in BEFORE_IT_EXISTED.items() if getattr(trained, name) == value}
    if not older or given.get("env_name") != trained.env_name:
        return older
    defaults, options = complete_options(trained.env_name, None) or {}, given.get("env_kwargs") or {}
    stored = trained.env_kwargs or {}
    left_open = {name: stored[name] for name, value in defaults.items() if options.get(name, value) == value}
    return older | ({"env_kwargs": left_open} if left_open else {})


def changed_settings(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """In words, those of `now` that make another experiment. The task's are compared by its identity."""
    return [
        f"{name} (from {show(old)} to {show(value)})"
        for name, value in now.items()
        if not (SETTINGS[name].may_change or name in TASK_SETTINGS)
        and (old := before.get(name, DEFAULTS[name])) not in _spellings(value)
    ]


def _spellings(value: Any) -> list[Any]:
    """The first release recorded only the class of a partial or of a callable object."""
    has_brackets = isinstance(value, str) and "(" in value
    return [value, "functools:partial", value.replace("(...)", "")] if has_brackets else [value]
