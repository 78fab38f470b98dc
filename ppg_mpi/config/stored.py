"""Settings as an earlier release stored them."""

from typing import Any

from ppg_mpi.envs.task import stored_options

# For a run that was stored before a setting existed: the value that describes how it was trained.
BEFORE_IT_EXISTED = {"model_version": 1}


def as_trained(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings from a config.json, a checkpoint or a file of weights, with those that they predate."""
    options = stored_options(settings.get("env_name"), settings.get("env_kwargs"))
    return BEFORE_IT_EXISTED | settings | {"env_kwargs": options}
