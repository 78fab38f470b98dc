"""The one description of a task."""

from typing import Any

from ppg_mpi.envs.mimic import options as mimic


def complete_options(env_name: str, options: dict[str, Any] | None) -> dict[str, Any] | None:
    """`env_kwargs` as a run records them."""
    return mimic.in_full(options) if env_name == mimic.NAME else options


def stored_options(env_name: object, options: Any) -> Any:
    """A stored run's `env_kwargs`, with the options that they predate as they were then."""
    return (
        mimic.BEFORE_IT_EXISTED | options if env_name == mimic.NAME and isinstance(options, dict) else options
    )
