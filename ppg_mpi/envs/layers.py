"""Helpers to list an environment's layers (its wrappers and the task inside) and to intercept their steps."""

from collections.abc import Callable
from typing import Any

from ppg_mpi.state.kinds import inherits, package_of

LIBRARIES = ("gymnasium", "gym", "ale_py", "pettingzoo", "mpe2", "ppg_mpi")


class Tap:
    """Replaces one layer's `step` method, so that a subclass can watch the calls that it passes on.

    A tap is never saved as part of the layer's state. It is a class and not a closure so that a deep copy of
    the environment, such as a planner makes, gets a tap that steps the copy.
    """

    def __init__(self, layer: Any) -> None:
        self.step: Callable[..., Any] = layer.step
        vars(layer)["step"] = self


def is_a_tap(thing: Any) -> bool:
    """Whether an attribute's value is a Tap, which must not be saved."""
    return isinstance(thing, Tap)


def inside(layer: Any) -> Any:
    """Return the environment that a wrapper wraps, or None."""
    own = getattr(layer, "__dict__", {})
    # Wrappers keep the inner environment in `env`, except PettingZoo's AEC-to-parallel one, which uses
    # `aec_env`.
    return own.get("env", own.get("aec_env"))


def is_from_a_library(layer: Any) -> bool:
    """Whether the layer's class comes from a known library, and not from the user's code."""
    return package_of(type(layer).__module__) in LIBRARIES


def layers_of(env: Any) -> list[Any]:
    """List the layers from the outermost wrapper to the task, the layer that is its own `unwrapped`."""
    layers = [env]
    while (task := getattr(layers[-1], "unwrapped", None)) is not layers[-1]:
        inner = inside(layers[-1])
        inner = inner if hasattr(inner, "step") else task
        # Stop unwrapping at a turn-based (AEC) environment, whose `step` returns no results to record.
        takes_turns = hasattr(inner, "agent_iter")
        if takes_turns or not (hasattr(inner, "step") and hasattr(inner, "__dict__")):
            break
        layers.append(inner)
    return layers


def members_of(env: Any) -> list[Any]:
    """Return the single environments in a SyncVectorEnv, which may be wrapped.

    For any other kind, return [].
    """
    task = layers_of(env)[-1]
    return list(task.envs) if inherits(type(task), "SyncVectorEnv") else []


def wrappers_elsewhere(env: Any) -> list[str]:
    """Return the names of the wrappers that run in an AsyncVectorEnv's subprocesses.

    The names are parsed from an environment's `str`, which has the form <Outer<Inner<Task>>>.
    """
    task = layers_of(env)[-1]
    if not inherits(type(task), "AsyncVectorEnv"):
        return []
    return task.call("__str__")[0].split("<")[1:-1]
