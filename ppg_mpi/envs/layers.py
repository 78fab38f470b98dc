"""The wrappers around a user's environment, and a way to see what passes between them."""

from collections.abc import Callable
from typing import Any

from ppg_mpi.state.kinds import inherits, package_of

LIBRARIES = ("gymnasium", "gym", "ale_py", "pettingzoo", "mpe2", "ppg_mpi")


class Tap:
    """Stands in for one layer's `step`, and calls it. It is no part of the layer's state.

    Unlike a closure, it follows a copy of the environment, such as a planner makes.
    """

    def __init__(self, layer: Any) -> None:
        self.step: Callable[..., Any] = layer.step
        vars(layer)["step"] = self


def is_a_tap(thing: Any) -> bool:
    return isinstance(thing, Tap)


def inside(layer: Any) -> Any:
    own = getattr(layer, "__dict__", {})
    return own.get("env", own.get("aec_env"))  # The latter is in PettingZoo's conversion to a ParallelEnv.


def is_a_librarys(layer: Any) -> bool:
    return package_of(type(layer).__module__) in LIBRARIES


def layers_of(env: Any) -> list[Any]:
    """From the outermost wrapper to the task itself, which is the layer that is its own `unwrapped`."""
    layers = [env]
    while (task := getattr(layers[-1], "unwrapped", None)) is not layers[-1]:
        inner = inside(layers[-1])
        inner = inner if hasattr(inner, "step") else task
        takes_turns = hasattr(inner, "agent_iter")  # Then its step returns nothing.
        if takes_turns or not (hasattr(inner, "step") and hasattr(inner, "__dict__")):
            break
        layers.append(inner)
    return layers


def members_of(env: Any) -> list[Any]:
    """The single environments of a SyncVectorEnv, which may be wrapped. Empty for any other kind."""
    task = layers_of(env)[-1]
    return list(task.envs) if inherits(type(task), "SyncVectorEnv") else []


def wrappers_elsewhere(env: Any) -> list[str]:
    """The names of those in an AsyncVectorEnv's processes. A wrapper prints as <Outer<Inner<Task>>>."""
    task = layers_of(env)[-1]
    if not inherits(type(task), "AsyncVectorEnv"):
        return []
    return task.call("__str__")[0].split("<")[1:-1]
