"""The attributes of a user's object that change while it is used."""

import enum
import functools
import io
import logging
import os
import pickle
import types
import zlib
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from ppg_mpi.state.values import CONTAINERS, SCALARS, Unsavable, decode, encode

DEEPEST = 3  # Levels of objects within objects.
LARGE_BYTES = 2**16
# These hold nothing that a run could lose. A checkpoint has the weights already.
CONSTANT_TYPES = (
    *(type, types.ModuleType, types.FunctionType, types.MethodType, types.BuiltinFunctionType),
    *(functools.partial, enum.Enum, range, slice, os.PathLike, io.IOBase, logging.Logger),
)
CONSTANT_NAMES = {"Module", "Parameter", "device", "dtype", "Space", "EnvSpec", "lock", "RLock"}


def offers_state(thing: Any) -> bool:
    return hasattr(type(thing), "state_dict") and hasattr(type(thing), "load_state_dict")


class Attributes:
    """Saves and loads what has changed in `owner` since this was made, also in the objects that it holds.

    Attributes that never change are left alone: a port or a process id is right for its own job only. An
    object that has `state_dict` and `load_state_dict` is asked instead of being looked into.
    """

    def __init__(
        self, owner: Any, skip: Collection[str] = (), constants: Iterable[Any] = (), frugal: bool = False
    ) -> None:
        """A `frugal` one keeps no copy of large first values, and so cannot undo changes in those."""
        self._owner, self._skip, self.constants = owner, skip, list(constants)
        self._given = set(map(id, self.constants))
        self.unsaved: dict[str, str] = {}  # the type of each attribute that the last `save` had to leave out
        self.sizes: dict[str, int] = {}  # in bytes, as of the last `save`
        self._passed_over: dict[str, Any] = {}
        self._first_objects = {path: vars(holder)[name] for path, holder, name in self._places(owner)}
        for value in self._first_objects.values():
            self._note_constants(value)
        self._first_checksums, self._first = {}, {}
        for path, tree, checksum in self._read(large=True):
            self._first_checksums[path] = checksum
            if not frugal or self.sizes[path] < LARGE_BYTES:
                self._first[path] = tree

    @property
    def iterators(self) -> list[str]:
        """Those that it has had from the start. How far they have come is certain to be lost."""
        return [path for path, value in self._first_objects.items() if isinstance(value, Iterator)]

    def save(self, large: bool = True) -> dict[str, Any]:
        """Without `large`, this leaves out what was large the last time, such as a data set."""
        first = self._first_checksums
        return {path: tree for path, tree, checksum in self._read(large) if first.get(path, ()) != checksum}

    def load(self, saved: dict[str, Any], device: Any = "cpu", undo: bool = True) -> None:
        """With `undo`, attributes that `saved` lacks go back to their first values."""
        changed = self.save().keys() & self._first.keys() if undo else ()
        for path, (tree, in_place) in ({path: self._first[path] for path in changed} | saved).items():
            *parents, name = path.split(".")
            holder = functools.reduce(lambda one, key: getattr(one, key, None), parents, self._owner)
            if not hasattr(holder, "__dict__"):
                self.unsaved[path] = "part of an object that is made later"
                continue
            old = vars(holder).get(name)
            value = decode(tree, old, self.constants, device)
            if offers_state(old):
                old.load_state_dict(value)
            elif in_place and getattr(old, "shape", None) == value.shape and old is not value:
                old[...] = value  # It may be a view, or have views.
            else:
                vars(holder)[name] = value

    def not_copied(self) -> list[Any]:
        """The objects that a copy of the owner should share with it."""
        unsaved = [value for path, value in self._first_objects.items() if path in self.unsaved]
        return [*self.constants, *self._passed_over.values(), *unsaved]

    def _read(self, large: bool) -> Iterator[tuple[str, Any, Any]]:
        """For each attribute: its path; a copy, with whether it is an array that changes in place; and a
        checksum that shows whether it has changed.
        """
        self.unsaved = {}
        for path, holder, name in self._places(self._owner):
            value = vars(holder)[name]
            if type(value) in SCALARS:
                self.sizes[path] = 0
                yield path, [value, False], (type(value), value)
            elif large or self.sizes.get(path, 0) < LARGE_BYTES:
                try:
                    tree = encode(value.state_dict() if offers_state(value) else value, self.constants)
                except (Unsavable, RecursionError) as error:
                    self.unsaved[path] = f"a {error}" if isinstance(error, Unsavable) else "a cycle"
                    continue
                data = _as_bytes(tree)
                self.sizes[path] = len(data)
                in_place = hasattr(value, "__setitem__") and hasattr(value, "shape")
                yield path, [tree, in_place and value is self._first_objects.get(path)], zlib.crc32(data)

    def _places(
        self, holder: Any, prefix: str = "", above: tuple[int, ...] = ()
    ) -> Iterator[tuple[str, Any, str]]:
        above = (*above, id(holder))
        for name, value in list(vars(holder).items()):
            if type(value) in SCALARS or isinstance(value, enum.Enum):
                looks_inside = False
            elif id(value) in above or id(value) in self._given or _is_constant(value):
                self._passed_over[prefix + name] = value
                continue
            else:
                is_plain = type(value).__new__ is object.__new__ and hasattr(value, "__dict__")
                looks_inside = is_plain and len(above) <= DEEPEST and not offers_state(value)
            if name in self._skip or name.startswith("__"):
                continue
            if looks_inside:
                yield from self._places(value, f"{prefix}{name}.", above)
            else:
                yield prefix + name, holder, name

    def _note_constants(self, value: Any, depth: int = 0) -> None:
        """Those within containers. A new job finds them in this order, so a checkpoint can number them."""
        if type(value).__name__ in CONTAINERS and depth <= DEEPEST:
            for item in [*value, *value.values()] if isinstance(value, dict) else value:
                self._note_constants(item, depth + 1)
        elif type(value) not in SCALARS and _is_constant(value):
            self.constants += type(value) if isinstance(value, enum.Enum) else [value]


def _is_constant(value: Any) -> bool:
    return _is_constant_type(type(value))  # type: ignore[arg-type]


@functools.cache
def _is_constant_type(kind: type) -> bool:
    """By name, so that neither torch nor Gymnasium is imported."""
    libraries = ("torch", "numpy", "gym", "_thread")
    return issubclass(kind, CONSTANT_TYPES) or any(
        base.__name__ in CONSTANT_NAMES and base.__module__.startswith(libraries) for base in kind.__mro__
    )


class _ByContent(pickle.Pickler):
    def persistent_id(self, thing: Any) -> Any:
        """torch would write a tensor's address along with its numbers."""
        if hasattr(thing, "untyped_storage"):
            return str(thing.shape), thing.cpu().double().numpy().tobytes()
        return None


def _as_bytes(tree: Any) -> bytes:
    """Only to compare: nothing ever unpickles these."""
    pickler = _ByContent(buffer := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
    pickler.fast = True  # Otherwise two equal strings would differ from one string used twice.
    pickler.dump(tree)
    return buffer.getvalue()
