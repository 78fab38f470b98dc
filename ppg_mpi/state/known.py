"""What a user's object held from its start. A new job has those too, so a checkpoint can name them."""

import enum
import functools
import io
import logging
import os
import types
from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any

SCALARS = (type(None), bool, int, float, str, bytes)
CONTAINERS = (list, tuple, set, frozenset, deque, dict, defaultdict, Counter, OrderedDict)
DEEPEST = 12  # Levels of containers and objects within each other.
# What is inside these is either fixed, or weights, which a checkpoint has anyway.
CONSTANT_TYPES = (
    *(type, types.ModuleType, types.FunctionType, types.MethodType, types.BuiltinFunctionType),
    *(functools.partial, enum.Enum, range, slice, os.PathLike, io.IOBase, logging.Logger),
)
CONSTANT_NAMES = {"Module", "Parameter", "device", "dtype", "Space", "EnvSpec", "lock", "RLock"}


class Known:
    """Each object is named by the path on which it was first found."""

    def __init__(self) -> None:
        self.objects: dict[str, Any] = {}
        self.names: dict[int, str] = {}  # by id
        self.constants: set[int] = set()
        self.modules: set[str] = set()  # whose classes a checkpoint may make objects of

    def add(self, name: str, value: Any, constant: bool = False, depth: int = 0) -> None:
        if type(value) in SCALARS or id(value) in self.names or depth > DEEPEST:
            return
        self.objects[name], self.names[id(value)] = value, name
        inside: Any = ()
        if constant or _is_constant(type(value)):  # type: ignore[arg-type]
            self.constants.add(id(value))
            inside = type(value).__members__.items() if isinstance(value, enum.Enum) else ()
        elif type(value) in CONTAINERS:
            is_table = isinstance(value, dict)
            inside = enumerate(
                [*value.values(), *value, getattr(value, "default_factory", None)] if is_table else value
            )
        elif is_plain(value):
            self.modules.add(type(value).__module__)
            inside = vars(value).items()
        for key, item in inside:
            if type(item) not in SCALARS:
                self.add(f"{name}/{key}", item, depth=depth + 1)


def offers_state(thing: Any) -> bool:
    return hasattr(type(thing), "state_dict") and hasattr(type(thing), "load_state_dict")


def is_plain(thing: Any) -> bool:
    """Whether its attributes are all that there is to it."""
    kind: Any = type(thing)
    is_python = kind.__new__ is object.__new__ or kind is types.SimpleNamespace
    return is_python and hasattr(thing, "__dict__") and not (offers_state(thing) or _is_constant(kind))


@functools.cache
def _is_constant(kind: type) -> bool:
    """By name, so that neither torch nor Gymnasium is imported."""
    libraries = ("torch", "numpy", "gym", "_thread")
    return issubclass(kind, CONSTANT_TYPES) or any(
        base.__name__ in CONSTANT_NAMES and base.__module__.startswith(libraries) for base in kind.__mro__
    )
