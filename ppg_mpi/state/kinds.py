"""Decides how each type of object is saved.

Libraries' types are recognised by name, to avoid importing them.
"""

import enum
import functools
import io
import itertools
import logging
import random
import re
import sys
import sysconfig
import types
import typing
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from typing import Any

import numpy as np

from ppg_mpi.state.immutables import module_name, name_of_immutable

LIBRARIES = ("builtins", "torch", "numpy", "gymnasium", "gym", "ale_py", "pettingzoo", "mpe2", "ppg_mpi")
SCALARS = frozenset({type(None), bool, int, float, str, bytes})
# The built-in types from which a savable Python class may derive, with the more specific ones first.
NATIVE_BASES = (OrderedDict, defaultdict, dict, deque, list, set, types.SimpleNamespace, object)
ITERATOR_MAKERS: dict[str, Any] = {"count": itertools.count, "cycle": itertools.cycle, "iter": iter}
ITERATORS: tuple[type, ...] = (
    itertools.count,
    itertools.cycle,
    type(iter([])),
    type(iter(())),
    type(iter(range(0))),
)
# Objects of these types, and of the classes named below, are not saved: a run depends on no changing state in
# them.
CONSTANT_TYPES = (
    types.ModuleType,
    types.BuiltinFunctionType,
    np.ufunc,
    logging.Logger,
    re.Pattern,
    weakref.ref,
)
CONSTANT_NAMES = {"EnvSpec", "lock", "RLock", "memmap"}
EXACT_KINDS: dict[Any, str] = {
    np.ndarray: "array",
    bytearray: "bytearray",
    frozenset: "frozenset",
    types.FunctionType: "function",
    types.MethodType: "method",
    functools.partial: "partial",
    **dict.fromkeys((np.random.Generator, np.random.RandomState, random.Random), "generator"),
    **dict.fromkeys(ITERATORS, "iterator"),
}
TORCH_KINDS = {
    "Tensor": "tensor",
    "Parameter": "tensor",
    "UntypedStorage": "storage",
    "Generator": "generator",
}
# Bits of a class's `__flags__`. A class written in Python has HEAP_TYPE set and IMMUTABLE_TYPE clear.
HEAP_TYPE = 1 << 9
IMMUTABLE_TYPE = 1 << 8
Function = typing.TypeVar("Function", bound=Callable[..., Any])


def _cached(function: Function) -> Function:
    """Apply functools.cache but keep the signature, because mypy does not accept a class as hashable."""
    return typing.cast(Function, functools.cache(function))


@_cached
def kind_of(cls: type) -> str:
    """Return the kind of node for instances of a class. "opaque" means that they cannot be read."""
    if cls in EXACT_KINDS:
        return EXACT_KINDS[cls]
    if name_of_immutable(cls):
        return "immutable"
    if package_of(module_name(cls)) == "torch" and cls.__name__ in TORCH_KINDS:
        return TORCH_KINDS[cls.__name__]
    if inherits(cls, "Tensor"):
        return "tensor subclass"
    if issubclass(cls, type):
        return "class"
    if issubclass(cls, enum.Enum):
        return "enum"
    if issubclass(cls, tuple) and _is_python_above(cls, tuple):
        return "tuple"
    if issubclass(cls, CONSTANT_TYPES) or any(inherits(cls, name) for name in CONSTANT_NAMES):
        return "constant"
    return "object" if native_base(cls) else "opaque"


@_cached
def native_base(cls: type) -> Any:
    """Return the built-in base type that holds all of an instance's state apart from its attributes.

    Return None if the class has some other native base, whose state cannot be read.
    """
    base = next(base for base in NATIVE_BASES if issubclass(cls, base))
    return base if _is_python_above(cls, base) else None


def _is_python_above(cls: type, base: type) -> bool:
    """Whether every class that `cls` adds on top of `base` is written in Python."""
    return all(
        one.__flags__ & (HEAP_TYPE | IMMUTABLE_TYPE) == HEAP_TYPE
        and not isinstance(vars(one).get("__new__"), types.BuiltinFunctionType)
        and not _has_native_methods(one)
        for one in cls.__mro__
        if one not in base.__mro__ and one is not typing.Generic
    )


def _has_native_methods(cls: type) -> bool:
    """Whether the class itself defines a method in C. That tells SWIG's classes, whose flags are Python's."""
    native = types.WrapperDescriptorType | types.MethodDescriptorType
    return any(isinstance(member, native) and member.__objclass__ is cls for member in vars(cls).values())


@_cached
def slots_of(cls: type) -> dict[str, Any]:
    """Return the descriptors of the `__slots__` of a class and its bases, by name."""
    return {
        name: slot
        for base in cls.__mro__
        if "__slots__" in vars(base)
        for name, slot in vars(base).items()
        if isinstance(slot, types.MemberDescriptorType)
    }


@_cached
def inherits(cls: type, name: str) -> bool:
    """Whether `cls` is or derives from a class of this name in torch, NumPy, Gymnasium, gym or `_thread`."""
    libraries = ("torch", "numpy", "gym", "gymnasium", "_thread")
    return any(base.__name__ == name and package_of(module_name(base)) in libraries for base in cls.__mro__)


def package_of(module: Any) -> str:
    """Return the top-level package of a module's name."""
    return str(module).partition(".")[0]


@functools.cache
def is_not_installed(module: str) -> bool:
    """Whether a module is the user's own code, and not part of Python or of an installed package."""
    if module == "__main__":
        return True
    if package_of(module) in LIBRARIES or package_of(module) in sys.stdlib_module_names:
        return False
    file = getattr(sys.modules.get(module), "__file__", None)
    return file is not None and "-packages/" not in file and not file.startswith(sysconfig.get_path("stdlib"))


def offers_state(thing: Any) -> bool:
    """Whether an object has `state_dict` and `load_state_dict` that can be used to save it.

    The `state_dict` that a torch module inherits does not count, since it leaves out plain attributes.
    """
    method = getattr(type(thing), "state_dict", None)
    is_inherited = getattr(method, "__module__", "") == "torch.nn.modules.module"
    return method is not None and not is_inherited and hasattr(type(thing), "load_state_dict")


def is_an_output(thing: Any) -> bool:
    """Whether an object is a file that is closed or only written to, such as a log."""
    if any(thing is stream for stream in (sys.stdout, sys.stderr)):
        return True
    return isinstance(thing, io.IOBase) and (thing.closed or not thing.readable())
