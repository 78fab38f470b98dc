"""Reads a graph of Python objects into nodes of plain data.

Each mutable object gets one node, a dict, under a key. A node holds scalars, immutable values such as
`{"tuple": [...]}`, and references of the form `{"ref": key}`. Objects may therefore be shared, or form
cycles.
"""

import hashlib
import itertools
import sys
import warnings
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from enum import EnumMeta
from typing import Any

import numpy as np

from ppg_mpi.state import arrays
from ppg_mpi.state.arrays import Node
from ppg_mpi.state.code import CODE, reach_of
from ppg_mpi.state.immutables import IMMUTABLES, module_name, name_of_immutable
from ppg_mpi.state.kinds import (
    ITERATOR_MAKERS,
    SCALARS,
    is_an_output,
    kind_of,
    native_base,
    offers_state,
    package_of,
    slots_of,
)
from ppg_mpi.state.known import Known, name_of

IGNORED = {"ignored": True}  # A placeholder in saved state for an attribute that a load must leave unchanged.
# The longest key (path) under which an object is saved. Keys along a linked list would otherwise keep
# growing.
LONGEST_KEY = 300
NOT_CLASS_STATE = ("_abc_impl", "_is_protocol", "_fields", "_field_defaults")
# Markers in an object's key (its saved path) for one found in a set, in a class's attributes, or in a
# closure.
IN_A_SET = "?"
IN_A_CLASS = "class "
IN_A_CLOSURE = "closure "


class Walk:
    """One pass over a graph of objects, which makes a node for everything that `visit` reaches.

    Args:
        known: The register of initial objects.
        introduces: Whether this is the first walk, which registers the objects that it finds in `known`. In a
            later walk, an object that is not registered gets its path, marked with "+", as its key.
        skip: The keys of objects that are referred to but not read.
        keys: The keys of further objects, by their `id`.
        copying: Whether the nodes are for a copy within this process. What the copy shares with its original
            is then not read.
    """

    def __init__(
        self,
        known: Known,
        introduces: bool = False,
        skip: Collection[str] = (),
        keys: dict[int, str] | None = None,
        copying: bool = False,
    ) -> None:
        self.nodes: dict[str, Node] = {}
        self.objects: dict[str, Any] = {}
        # A description of each object that could not be saved, by the object's key.
        self.unsaved: dict[str, str] = {}
        self.skipped: list[str] = []
        self._known = known
        self._introduces = introduces
        self._skip = skip
        self._given_keys = keys or {}
        self._copying = copying
        self._keys: dict[int, str] = {}
        self._waiting: deque[str] = deque()
        # The queue of set members, which are read last. A set's order differs between jobs, so a member that
        # is also reachable by another path should be saved under that path.
        self._in_sets: deque[str] = deque()
        self._has_borrowed_memory = False

    def visit(self, objects: dict[str, Any]) -> "Walk":
        """Read these objects, given by key, and everything that they reach. Return this Walk."""
        for key, thing in objects.items():
            if key not in self.objects:
                self._enqueue(key, thing)
        while self._waiting or self._in_sets:
            key = (self._waiting or self._in_sets).popleft()
            if key in self._skip:
                self.skipped.append(key)
            elif key not in self._known.constants:
                self.nodes[key] = self._node(key, self.objects[key])
        if self._has_borrowed_memory:
            self._note_overlaps()
        return self

    def value(self, thing: Any, holder: str, label: Any) -> Any:
        """Return what represents `thing` in a node: a scalar, an inline value or a reference.

        `holder` is the key of the object that holds `thing`, and `label` is its attribute name or index
        there.
        """
        cls: Any = type(thing)
        if cls in SCALARS:
            return thing
        if self._introduces and isinstance(thing, CODE) and not isinstance(thing, EnumMeta):
            self.watch(thing)
        if (inline := self._inline(thing, kind_of(cls), holder, label)) is not None:
            if self._introduces:
                self._known.objects[f"{holder}/{label}"] = thing
            return inline
        key = self._keys.get(id(thing))
        if key is None:
            key = self._given_keys.get(id(thing)) or self._known.keys.get(id(thing))
            key = key or self._new_key(thing, holder, label)
            self._enqueue(key, thing)
        if self._introduces and key != f"{holder}/{label}":
            self._known.aliases[f"{holder}/{label}"] = key
        return {"ref": key}

    def _new_key(self, thing: Any, holder: str, label: Any) -> str:
        if len(holder) > LONGEST_KEY:
            holder = f"{holder[: LONGEST_KEY // 2]}~{hashlib.sha256(holder.encode()).hexdigest()[:16]}"
        if not self._introduces:
            return f"{holder}/+{label}"
        known = self._known
        key = f"{holder}/{label}"
        kind = kind_of(type(thing))
        is_constant = kind == "constant" or (kind == "opaque" and is_an_output(thing))
        if kind == "function":
            is_constant = not (thing.__closure__ and known.is_users(str(thing.__module__)))
        if self._copying and kind in ("function", "partial"):
            is_constant = True
        if is_constant or (known.is_constant and known.is_constant(thing)):
            known.add(key, thing, constant=True)
        # Iterators and set members are rebuilt by a load, not restored in place: an iterator cannot be
        # rewound, and a set's order differs in the next job.
        elif kind in ("opaque", "function", "partial") or (kind != "iterator" and IN_A_SET not in key):
            known.add(key, thing)
            if offers_state(thing) and not self._copying:
                known.asked.add(key)
        return key

    def _enqueue(self, key: str, thing: Any) -> None:
        self._keys[id(thing)] = key
        # Holding a reference also keeps Python from reusing a temporary object's `id` during the save.
        self.objects[key] = thing
        (self._in_sets if IN_A_SET in key else self._waiting).append(key)

    def _values(self, things: Iterable[Any], holder: str, first: int = 0, mark: str = "") -> list[Any]:
        things = list(things)
        if SCALARS.issuperset(map(type, things)):
            return things
        return [self.value(thing, holder, f"{mark}{place}") for place, thing in enumerate(things, first)]

    def _inline(self, thing: Any, kind: str, holder: str, label: Any) -> Node | None:
        """Return an immutable value's inline form, or None if `thing` needs a node of its own."""
        if kind in ("object", "array", "tensor"):
            return None
        place = f"{holder}/{label}"
        cls: Any = type(thing)
        if kind == "immutable":
            name = str(name_of_immutable(cls))
            return {"immutable": name, "parts": self._values(IMMUTABLES[name][0](thing), place)}
        if cls is tuple:
            return {"tuple": self._values(thing, place)}
        if kind == "tuple" and not getattr(thing, "__dict__", None) and (class_name := self._class_name(cls)):
            return {"tuple": self._values(thing, place), "of": class_name}
        if kind == "frozenset":
            return {"frozenset": sorted(self._values(thing, place, mark=IN_A_SET), key=repr)}
        if kind == "enum" and (class_name := self._class_name(cls)):
            if self._introduces:
                self._known.objects.update({f"{place}/{name}": one for name, one in cls.__members__.items()})
            return {"enum": self.value(thing.value, place, "value"), "of": class_name}
        if kind == "class" and (class_name := self._class_name(thing)):
            return {"class": class_name}
        if kind == "method":
            name = getattr(thing, "__name__", "__")
            if not name.startswith("__") and getattr(thing.__self__, name, None) == thing:
                return {"method": name, "self": self.value(thing.__self__, place, "self")}
        if (
            kind == "function"
            and not thing.__closure__
            and self._known.find_function(*name_of(thing)) is thing
        ):
            return {"function": list(name_of(thing))}
        return None

    def _class_name(self, cls: type) -> list[str] | None:
        """Return a class's [module, name], or None if a resume could not find the class by that name."""
        known = self._known
        name = name_of(cls)
        if self._introduces and name not in known.classes:
            known.classes[name] = cls
            if kind_of(cls) == "object":
                if package_of(module_name(cls)) not in sys.stdlib_module_names:
                    known.library_modules.add(module_name(cls))
                self.watch(cls)
        return list(name) if known.find_class(*name) is cls else None

    def watch(self, code: Any) -> None:
        """Make this walk and later ones read the class attributes that a user's class or function may change.

        These are the attributes of the class and its bases, and those of any other class of the user's that
        has an attribute which the code mentions.
        """
        known = self._known
        if self._copying or (reach := reach_of(code)) in known.reaches:
            return
        known.reaches.add(reach)
        others = [
            one
            for one in reach.classes
            if kind_of(one) == "object" and reach.names & class_attributes_of(one).keys()
        ]
        for base in (*getattr(code, "__mro__", ()), *others):
            key = IN_A_CLASS + ":".join(name_of(base))
            if key not in known.objects and known.is_users(module_name(base)):
                known.objects[key] = base
                known.roots[key] = base.__name__
                self.objects[key] = base
                self._waiting.append(key)

    def _node(self, key: str, thing: Any) -> Node:
        known = self._known
        kind = kind_of(type(thing))
        node = None
        if key in known.asked:
            node = self._state_node(key, thing)
        elif kind == "object" or key in known.owners:
            node = self._object_node(key, thing)
        elif kind == "array":
            node = self._array_node(key, thing)
        elif kind == "tensor" and arrays.is_dense(thing):
            storage = self.value(thing.untyped_storage(), key, "#memory")
            node = arrays.tensor_node(
                thing, storage, self.value(thing.grad if thing.is_leaf else None, key, "grad")
            )
        # Save a tensor subclass only if it can be restored in place, or is a device's own tensor type, which
        # moving a plain tensor to that device recreates.
        elif kind == "tensor subclass" and not self._copying and (key in known.objects or not thing.is_cpu):
            node = arrays.subclass_node(thing)
        elif kind == "storage":
            self._has_borrowed_memory |= not thing.resizable()
            node = arrays.storage_node(thing)
        elif kind == "generator":
            node = arrays.generator_node(thing)
        elif kind == "bytearray":
            node = {"kind": kind, "data": bytes(thing)}
        elif kind == "iterator":
            node = self._iterator_node(key, thing)
        elif kind == "class" and key in known.roots:
            node = {"kind": kind, "attributes": self._class_attributes(key, thing)}
        elif kind == "function" and key in known.objects:
            node = {
                "kind": kind,
                "items": self._values(map(_contents, thing.__closure__), key, mark=IN_A_CLOSURE),
            }
        elif kind == "partial" and key in known.objects:
            bound = [thing.func, *thing.args, *thing.keywords.values()]
            node = {"kind": kind, "items": self._values(bound, key, mark=IN_A_CLOSURE)}
        if node is None:
            self.unsaved.setdefault(key, f"a {type(thing).__name__}")
        return node or {"kind": "opaque", "type": type(thing).__name__}

    def _state_node(self, key: str, thing: Any) -> Node | None:
        inner = Walk(self._known.of_constants())
        copy = inner.copy_of(thing.state_dict())
        if inner.unsaved:
            self.unsaved[key] = f"its state_dict() holds {next(iter(inner.unsaved.values()))}"
            return None
        return {"kind": "state", "state": copy}

    def copy_of(self, thing: Any) -> Node:
        """Return a self-contained copy of one value: its representation, and the nodes it refers to."""
        value = self.value(thing, "value", 0)
        return {"value": value, "nodes": self.visit({}).nodes}

    def _object_node(self, key: str, thing: Any) -> Node | None:
        known = self._known
        cls: Any = type(thing)
        class_name = self._class_name(cls)
        if key not in known.objects and (class_name is None or hasattr(cls, "__del__")):
            return None
        if self._copying and hasattr(cls, "__del__"):
            return None
        node: Node = {"kind": "object", "of": class_name}
        base: Any = native_base(cls) or object
        if issubclass(base, dict):
            count = base.__len__(thing)
            node["items"] = self._values(base.values(thing), key)
            node["keys"] = self._values(base.keys(thing), key, count)
            if base is defaultdict:
                node["factory"] = self.value(thing.default_factory, key, 2 * count)
        elif base in (list, deque, set):
            node["items"] = self._values(base.__iter__(thing), key, mark=IN_A_SET if base is set else "")
            if base is deque:
                node["most"] = thing.maxlen
        attributes = attributes_of(thing)
        if key in known.owners:
            wanted = {name: one for name, one in attributes.items() if name not in known.skip}
            wanted = {name: one for name, one in wanted.items() if known.only is None or known.only(one)}
            node["attributes"] = dict.fromkeys(attributes, IGNORED) | self._attributes(key, wanted)
        else:
            node["attributes"] = self._attributes(key, attributes)
        return node

    def _attributes(self, key: str, attributes: dict[str, Any]) -> Node:
        return {
            name: one if type(one) in SCALARS else self.value(one, key, name)
            for name, one in attributes.items()
        }

    def _class_attributes(self, key: str, cls: type) -> Node:
        known = self._known
        wanted = {
            name: one
            for name, one in class_attributes_of(cls).items()
            if name not in known.skip and not _lists_instances(one, cls)
            if known.only is None or known.only(one)
        }
        return dict.fromkeys(class_attributes_of(cls), IGNORED) | self._attributes(key, wanted)

    def _array_node(self, key: str, array: np.ndarray) -> Node | None:
        if array.dtype.hasobject:
            if array.dtype != object or (array.base is not None and key not in self._known.objects):
                return None
            return {"kind": "cells", "shape": list(array.shape), "items": self._values(array.flat, key)}
        if (owner := arrays.owner_of(array)) is not array:
            return arrays.view_node(array, owner, self.value(owner, key, "#memory"))
        self._has_borrowed_memory |= array.base is not None
        return arrays.array_node(array)

    def _iterator_node(self, key: str, iterator: Any) -> Node | None:
        # From Python 3.14, itertools' iterators have no `__reduce__` and raise TypeError, so they cannot be
        # saved.
        with warnings.catch_warnings(), suppress(TypeError):
            warnings.simplefilter("ignore", DeprecationWarning)
            maker, arguments, *state = iterator.__reduce__()
            state = state or ([0] if maker is iter else [None])
            name = next(name for name, one in ITERATOR_MAKERS.items() if one is maker)
            return {"kind": "iterator", "maker": name, "items": self._values([*state, *arguments], key)}
        return None

    def _note_overlaps(self) -> None:
        """Mark objects as unsaved if their memory overlaps in a way that a load could not reproduce.

        An example is an array and the tensor that torch.from_numpy made from it.
        """
        spans = []
        for key, node in self.nodes.items():
            thing = self.objects[key]
            if node["kind"] == "array" and node["data"]:
                spans.append((arrays.address_of(thing), thing.nbytes, key))
            elif node["kind"] == "storage" and node["on_cpu"] and node["data"]:
                spans.append((thing.data_ptr(), thing.nbytes(), key))
        for (start, size, key), (next_start, _, next_key) in itertools.pairwise(sorted(spans)):
            if next_start < start + size:
                for one in (key, next_key):
                    if one not in self._known.objects or self._copying:
                        self.unsaved[one] = "memory that is shared with another library"


def attributes_of(thing: Any) -> dict[str, Any]:
    """Return an object's instance attributes, from its `__dict__` and its slots."""
    attributes = dict(vars(thing)) if type(thing).__dictoffset__ else {}
    for name, slot in slots_of(type(thing)).items():
        # Skip a slot that has never been assigned, which raises AttributeError when read.
        with suppress(AttributeError):
            attributes[name] = slot.__get__(thing)
    return attributes


def class_attributes_of(cls: type) -> dict[str, Any]:
    """Return a class's data attributes, without methods, properties and Python's own entries."""
    return {
        name: one
        for name, one in vars(cls).items()
        if not (name.startswith("__") or name in NOT_CLASS_STATE or hasattr(type(one), "__get__"))
    }


def references(data: Any) -> Iterator[str]:
    """Yield the keys that a node, or a value in a node, refers to."""
    if isinstance(data, dict):
        if data.keys() == {"ref"} and isinstance(data["ref"], str):
            yield data["ref"]
            return
        # Look for references outside "state", whose own references use separate keys. In "attributes" look
        # only at the values, so that an attribute named "ref" is not taken for a reference.
        data = [
            list(one.values()) if part == "attributes" else one
            for part, one in data.items()
            if part != "state"
        ]
    elif not isinstance(data, list):
        return
    for item in data:
        if type(item) not in SCALARS:
            yield from references(item)


def _contents(cell: Any) -> Any:
    with suppress(ValueError):  # Reading a closure variable that has no value yet raises ValueError.
        return cell.cell_contents
    return None


def _lists_instances(value: Any, cls: type) -> bool:
    """Whether a class attribute holds the class's own instances.

    Those belong to one job, and are not saved.
    """
    members: Iterable[Any] = [value]
    if isinstance(value, dict):
        members = value.values()
    elif isinstance(value, list | set):
        members = value
    return any(isinstance(member, cls) for member in itertools.islice(members, 1))
