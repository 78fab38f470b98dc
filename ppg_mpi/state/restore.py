"""Turns nodes, the plain data that walk.py produces, back into objects.

Nothing that a node names is imported or called, apart from a user's own `load_state_dict`. Objects are
created empty, and their attributes are then set.
"""

import types
from collections import defaultdict, deque
from collections.abc import Iterable
from typing import Any

import numpy as np

from ppg_mpi.state import arrays
from ppg_mpi.state.arrays import Node
from ppg_mpi.state.immutables import IMMUTABLES
from ppg_mpi.state.kinds import ITERATOR_MAKERS, kind_of, native_base, slots_of
from ppg_mpi.state.known import Known, Unsavable
from ppg_mpi.state.walk import IGNORED, attributes_of, class_attributes_of, references


class Restorer:
    """Creates and fills the objects that nodes describe.

    Args:
        known: The initial objects, which are filled in place.
        nodes: The nodes, by key.
        existing: Further objects, by key, that are reused instead of being created.
        device: Where to put tensors that were on a GPU.
        removes: Whether to delete the attributes that an object has and its node lacks.
    """

    def __init__(
        self,
        known: Known,
        nodes: dict[str, Node],
        existing: dict[str, Any],
        device: Any,
        removes: bool = True,
    ) -> None:
        self.objects = dict(existing)
        self._known = known
        self._nodes = nodes
        self._device = device
        self._removes = removes
        self._unfilled: set[str] = set()

    def fill(self, keys: Iterable[str]) -> None:
        """Give each of these objects the contents of its node."""
        # Restore iterators after the other objects, since one can be positioned only in a filled list. Users'
        # `load_state_dict` methods run last.
        keys = sorted(
            keys, key=lambda key: (key in self._known.asked, self._nodes[key]["kind"] == "iterator")
        )
        self._unfilled = set(keys)
        for key in keys:
            self._fill(key)

    def value(self, data: Any) -> Any:
        """Return the object for a value in a node: a scalar, an inline immutable value or a reference."""
        if not isinstance(data, dict):
            return data
        if "ref" in data:
            return self._object(data["ref"])
        if "immutable" in data:
            return IMMUTABLES[data["immutable"]][1](*map(self.value, data["parts"]))
        if "tuple" in data:
            cls: Any = self._class(data["of"], "tuple") if "of" in data else tuple
            return tuple.__new__(cls, map(self.value, data["tuple"]))
        if "frozenset" in data:
            return frozenset(map(self._hashable, data["frozenset"]))
        if "enum" in data:
            return self._class(data["of"], "enum")(self.value(data["enum"]))
        if "class" in data:
            return self._class(data["class"])
        if "method" in data:
            method = getattr(self.value(data["self"]), data["method"], None)
            if data["method"].startswith("__") or not isinstance(method, types.MethodType):
                raise Unsavable(f"method {data['method']}")
            return method
        if (function := self._known.find_function(*data["function"])) is None:
            raise Unsavable(f"function {data['function'][1]}")
        return function

    def _class(self, name: list[str], kind: str | None = None) -> Any:
        cls = self._known.find_class(*name)
        if cls is None or kind not in (None, kind_of(cls)):
            raise Unsavable(name[1])
        return cls

    def _object(self, key: str) -> Any:
        if key not in self.objects:
            if key in self._known.objects:
                return self._known.objects[key]
            if key not in self._nodes:
                key = self._known.key_at(key)
                if key not in self._known.objects:
                    raise Unsavable(f"{self._known.title(key)}, which this job lacks")
                return self._known.objects[key]
            self.objects[key] = self._make(self._nodes[key])
        return self.objects[key]

    def _make(self, node: Node) -> Any:
        kind = node["kind"]
        if kind == "object":
            cls = self._class(node["of"], kind)
            # Refuse a class with `__del__`, which would run on whatever data the checkpoint supplies.
            if hasattr(cls, "__del__"):
                raise Unsavable(cls.__name__)
            made = native_base(cls).__new__(cls)
            if "most" in node:
                deque.__init__(made, (), node["most"])
            return made
        if kind == "array":
            return arrays.make_array(node)
        if kind == "view":
            return arrays.make_view(node, self.value(node["base"]))
        if kind == "cells":
            return np.empty(node["shape"], object)
        if kind == "storage":
            return arrays.make_storage(node, self._device)
        if kind == "tensor":
            return arrays.make_tensor(node, self.value(node["storage"]))
        if kind == "tensor subclass":
            return arrays.subclass_numbers(node).to(self._device)
        if kind == "generator":
            return arrays.make_generator(node, self._device)
        if kind == "bytearray":
            return bytearray()
        if kind == "iterator":
            _state, *arguments = node["items"]
            # Pass `iter` only one argument from the checkpoint: given two, it would call the first as a
            # function.
            most = 2 if node["maker"] == "count" else 1
            return ITERATOR_MAKERS[node["maker"]](*map(self.value, arguments[:most]))
        raise Unsavable(node.get("type", kind))

    def _fill(self, key: str) -> None:
        if key not in self._unfilled:
            return
        self._unfilled.remove(key)
        node = self._nodes[key]
        kind = node["kind"]
        is_new = key not in self.objects and key not in self._known.objects
        thing = self._object(key)
        own_kind = "object" if key in self._known.owners else kind_of(type(thing))
        if key in self._known.asked:
            if "state" in node:
                thing.load_state_dict(restored_copy(node["state"], self._known.of_constants(), self._device))
        elif kind == "array" and own_kind in ("array", "tensor"):
            if not is_new:
                arrays.fill_array(thing, node)
        elif kind == "cells" and own_kind == "array":
            for place, item in zip(np.ndindex(thing.shape), node["items"], strict=False):
                thing[place] = self.value(item)
        # Skip an object whose type has changed since the save. The comparison after the load reports it.
        elif kind != own_kind:
            return
        elif kind in ("object", "class"):
            self._fill_items(thing, node)
            self._fill_attributes(thing, node["attributes"])
        elif kind == "storage" and not is_new:
            arrays.fill_storage(thing, node)
        elif kind == "tensor":
            if not is_new:
                thing.data = arrays.make_tensor(node, self.value(node["storage"])).detach()
            if thing.is_leaf:
                thing.requires_grad_(node["requires_grad"])
                thing.grad = self.value(node["grad"])
        elif kind == "tensor subclass" and not is_new:
            thing.detach().copy_(arrays.subclass_numbers(node))
        elif kind == "generator":
            arrays.fill_generator(thing, node)
        elif kind == "bytearray":
            thing[:] = node["data"]
        elif kind == "iterator" and node["items"][0] is not None:
            thing.__setstate__(self.value(node["items"][0]))
        elif kind == "function":
            for cell, item in zip(thing.__closure__, node["items"], strict=False):
                cell.cell_contents = self.value(item)

    def _fill_items(self, thing: Any, node: Node) -> None:
        if "items" not in node:
            return
        base = native_base(type(thing))
        items = list(map(self._hashable if base is set else self.value, node["items"]))
        keys = list(map(self._hashable, node.get("keys", ())))
        base.clear(thing)
        if issubclass(base, dict):
            for key, item in zip(keys, items, strict=True):
                base.__setitem__(thing, key, item)
        else:
            (base.update if base is set else base.extend)(thing, items)
        if base is defaultdict:
            thing.default_factory = self.value(node["factory"])

    def _fill_attributes(self, thing: Any, attributes: Node) -> None:
        is_class = isinstance(thing, type)
        slots = slots_of(type(thing))
        present = class_attributes_of(thing) if is_class else attributes_of(thing)
        for name in present.keys() - attributes.keys() if self._removes else ():
            if is_class:
                delattr(thing, name)
            elif name in slots:
                slots[name].__delete__(thing)
            else:
                del vars(thing)[name]
        for name, data in attributes.items():
            if data == IGNORED:
                continue
            if name in slots:
                slots[name].__set__(thing, self.value(data))
            elif not is_class:
                vars(thing)[name] = self.value(data)
            elif not name.startswith("__"):
                setattr(thing, name, self.value(data))

    def _hashable(self, data: Any) -> Any:
        """Return a set member or a dict key, filling it first if its hash may depend on its contents."""
        for key in references(data):
            if key in self._unfilled and type(self._object(key)).__hash__ not in (object.__hash__, None):
                self._fill(key)
                for inner in references(self._nodes[key]):
                    self._hashable({"ref": inner})
        return self.value(data)


def restored_copy(copy: Node, known: Known, device: Any) -> Any:
    """Rebuild the value that was given to `Walk.copy_of`."""
    restorer = Restorer(known, copy["nodes"], {}, device)
    restorer.fill(copy["nodes"])
    return restorer.value(copy["value"])
