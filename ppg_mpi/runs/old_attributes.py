"""Converts users' values in format 2 checkpoints from trees to the graphs that state/walk.py describes.

Format 2 saved each changed attribute under its dotted path, as a separate tree. An initial object was stored
as `{"known": its path, "now": its contents}`. "#0" was the owner, and "#1", "#2" and so on were constants.
"""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ppg_mpi.state import arrays
from ppg_mpi.state.attributes import NOTHING_CHANGED
from ppg_mpi.state.immutables import IMMUTABLES

Table = dict[str, Any]
COLLECTIONS = ("deque", "defaultdict", "Counter", "OrderedDict")
DETAILS = {"most", "factory", "strides", "on_cpu", "now", "state"}


def copy_from(tree: Any) -> Table:
    """Convert a format 2 tree to the form that `state.values.encode` returns."""
    return _Converter(lambda name: name, is_a_copy=True).copy_of(tree)


def attributes_from(
    parts: Mapping[str, Table], constant: Callable[[str, int], str], undo: bool = True
) -> Table:
    """Convert format 2 attributes to the form that `Attributes.save` returns.

    Args:
        parts: Each owner's trees by attribute path, under the owner's key.
        constant: A function from an owner's key and a number to the current key of the constant "#number".
        undo: Whether a load should revert what the trees do not mention. Pass False if they are incomplete.
    """
    nodes: Table = {}
    numbers = itertools.count()
    for owner, trees in parts.items():

        def key_of(name: str, owner: str = owner) -> str:
            if name.startswith("#"):
                return constant(owner, int(name[1:])) if name != "#0" else owner
            return f"{owner}/{name}"

        converter = _Converter(key_of, nodes=nodes, numbers=numbers)
        for path, tree in trees.items():
            # The path "state_dict" means that the object was saved through its own `state_dict` method.
            if path == "state_dict":
                if "now" in tree:
                    nodes[owner] = {"kind": "state", "state": converter.for_a_copy().copy_of(tree["now"])}
                continue
            *parents, name = path.split(".")
            value = converter.value(tree)
            empty = {"kind": "object", "attributes": {}, "removed": []}
            nodes.setdefault("/".join([owner, *parents]), empty)["attributes"][name] = value
    # "check" is off: a load normally reads the restored objects back and compares them with the saved data,
    # but data converted from format 2 has another layout and would not match.
    return NOTHING_CHANGED | {"nodes": nodes, "undo": undo, "check": False}


class _Converter:
    def __init__(
        self,
        key_of: Callable[[str], str],
        is_a_copy: bool = False,
        nodes: Table | None = None,
        numbers: "itertools.count[int] | None" = None,
    ) -> None:
        self._key_of = key_of
        self._is_a_copy = is_a_copy
        self._nodes = {} if nodes is None else nodes
        self._numbers = numbers or itertools.count()

    def for_a_copy(self) -> "_Converter":
        return _Converter(self._key_of, is_a_copy=True)

    def copy_of(self, tree: Any) -> Table:
        return {"value": self.value(tree), "nodes": self._nodes}

    def value(self, tree: Any, key: str | None = None) -> Any:
        """Convert one tree.

        `key` is given if the tree holds the contents of the initial object with that key.
        """
        if isinstance(tree, np.ndarray):
            return self._add(key, arrays.array_node(tree))
        if not isinstance(tree, dict):
            return tree
        (kind,) = tree.keys() - DETAILS
        content = tree[kind]
        if kind == "known":
            return self._known(self._key_of(content), tree)
        if kind == "method":
            return {"method": content[1], "self": {"ref": self._key_of(content[0])}}
        if kind == "scalar":
            return {"immutable": "numpy.generic", "parts": IMMUTABLES["numpy.generic"][0](content[()])}
        if kind == "type":
            return {"class": _built_in(content)}
        if kind in ("tuple", "frozenset"):
            return {kind: list(map(self.value, content))}
        if kind == "tensor":
            return self._tensor(tree, key)
        if kind == "generator":
            return self._add(key, _generator(content, _plain(tree["state"])))
        if kind == "object":
            attributes = {name: self.value(one) for name, one in tree["state"]["dict"]}
            return self._add(key, {"kind": "object", "of": content, "attributes": attributes})
        node = {"kind": "object", "of": _built_in(kind), "attributes": {}}
        if kind in ("list", "set", "deque"):
            node["items"] = list(map(self.value, content))
        else:
            node["keys"] = [self.value(name) for name, _ in content]
            node["items"] = [self.value(item) for _, item in content]
        return self._add(
            key, node | {part: self.value(tree[part]) for part in ("most", "factory") if part in tree}
        )

    def _known(self, key: str, tree: Table) -> Any:
        if "now" not in tree:
            return {"ref": key}
        if self._is_a_copy:
            return self.value(tree["now"])
        self.value(tree["now"], key)
        # Format 2 does not say whether this is the object's contents or its state_dict. Store both forms, and
        # let the load pick one by the object's type.
        node = self._nodes.setdefault(key, {"kind": "state"})
        node["state"] = (
            node.get("state") if node["kind"] == "generator" else self.for_a_copy().copy_of(tree["now"])
        )
        return {"ref": key}

    def _tensor(self, tree: Table, key: str | None) -> Any:
        values = tree["tensor"]
        # A tensor that has existed since construction is restored in place, so store its values as an array.
        if key is not None:
            return self._add(
                key, arrays.array_node((values.double() if values.is_floating_point() else values).numpy())
            )
        tensor = values.new_empty_strided(values.shape, tree["strides"]).copy_(values)
        storage = self._add(None, arrays.storage_node(tensor.untyped_storage()) | {"on_cpu": tree["on_cpu"]})
        return self._add(None, arrays.tensor_node(tensor, storage, None))

    def _add(self, key: str | None, node: Table) -> Table:
        key = key or f"+{next(self._numbers)}"
        self._nodes[key] = node
        return {"ref": key}


def _built_in(name: str) -> list[str]:
    return ["collections" if name in COLLECTIONS else "builtins", name]


def _plain(tree: Any) -> Any:
    """Convert a generator's state to plain data, with lists in place of tuples and arrays."""
    if isinstance(tree, np.ndarray):
        return tree.tolist()
    if not isinstance(tree, dict):
        return tree
    if "dict" in tree:
        return {name: _plain(one) for name, one in tree["dict"]}
    return tree["tensor"].numpy().tobytes() if "tensor" in tree else list(map(_plain, tree["tuple"]))


def _generator(kind: str, state: Any) -> Table:
    if kind == "numpy.RandomState" and isinstance(state, list):
        name, words, place, has_gauss, gauss = state
        state = {
            "bit_generator": name,
            "state": {"key": words, "pos": place},
            "has_gauss": has_gauss,
            "gauss": gauss,
        }
    return {"kind": "generator", "of": kind, "state": state, "seeds": None, "on_cpu": True}
