"""Saves what has changed in a user's objects, restores it, and checks the result."""

import marshal
import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from ppg_mpi.state.arrays import Node, seed_generator
from ppg_mpi.state.code import STATELESS, Reach
from ppg_mpi.state.immutables import module_name
from ppg_mpi.state.kinds import LIBRARIES, inherits, offers_state, package_of
from ppg_mpi.state.known import Known, Unsavable
from ppg_mpi.state.restore import Restorer, restored_copy
from ppg_mpi.state.values import are_alike
from ppg_mpi.state.walk import IGNORED, IN_A_CLASS, IN_A_CLOSURE, Walk, references

LARGE_BYTES = 2**16
# The time to save one object, and one item of a container, each as the size of an array that takes as long.
BYTES_PER_NODE = 1000
BYTES_PER_ITEM = 256
# The result of a `save` that found no changes. "undo" makes a load revert changes that the save does not
# mention, and "check" makes it read the restored objects back and compare them.
NOTHING_CHANGED: Node = {"nodes": {}, "skipped": [], "undo": True, "check": True}


class Attributes:
    """Saves and loads what has changed since construction in `owners` and the objects they reach.

    Values that never change are not saved, because a port or a process id is valid only in its own job. An
    initial object, meaning one that existed at construction, is restored in place, because other code may
    hold it too. An object with `state_dict` and `load_state_dict` is saved through those methods.

    Args:
        owners: The objects to track, each under a key that is the same in every job.
        classes: The owners' classes by key, if the owners stand in for objects of other classes.
        constants: Objects, by key, that may be referred to but are never read or restored.
        is_constant: A test that picks further constants.
        skip: The names of owners' attributes to leave alone.
        only: If given, owners' attributes whose values fail this test are left alone.
        ask_owners: Whether an owner's own `state_dict` is used. If false, its attributes are read directly.
        frugal: Whether to keep only a checksum of a large array's initial values. This saves memory, but a
            load can then not undo a change to that array.
    """

    def __init__(
        self,
        owners: Mapping[str, Any],
        *,
        classes: Mapping[str, type] | None = None,
        constants: Mapping[str, Any] | None = None,
        is_constant: Callable[[Any], bool] | None = None,
        skip: Collection[str] = (),
        only: Callable[[Any], bool] | None = None,
        ask_owners: bool = True,
        frugal: bool = False,
    ) -> None:
        known = self._known = Known()
        known.skip = skip
        known.only = only
        known.is_constant = is_constant
        classes = classes or {key: type(owner) for key, owner in owners.items()}
        modules = {module_name(base) for cls in classes.values() for base in cls.__mro__}
        known.modules = {
            module for module in modules if package_of(module) not in (*LIBRARIES, "typing", "abc")
        }
        for key, owner in owners.items():
            known.add(key, owner)
            if key in known.objects:
                known.owners.add(key)
                known.roots[key] = classes[key].__name__
                if ask_owners and offers_state(owner):
                    known.asked.add(key)
        for key, constant in (constants or {}).items():
            known.add(key, constant, constant=True)
        walk = Walk(known, introduces=True)
        for key, cls in classes.items():
            if key not in known.asked:
                walk.watch(cls)
        walk.visit(self._roots())
        # Each object's contents at construction, as bytes or only as a checksum. Saves are compared with
        # these.
        self._first: dict[str, bytes | int] = {}
        # The objects that a quick save skips until they are seen to change: large values, such as a data set,
        # and the bounds of spaces.
        self._dormant: set[str] = set()
        self._large: set[str] = set()
        for key, node in walk.nodes.items():
            is_large = _cost(node) >= LARGE_BYTES
            data = _as_bytes(node)
            self._first[key] = (
                zlib.crc32(data) if frugal and is_large and "data" in node and key in known.objects else data
            )
            holder = walk.objects.get(key.rpartition("/")[0])
            is_a_bound = node["kind"] in ("array", "view") and inherits(type(holder), "Space")
            if (is_large or is_a_bound) and key not in known.roots:
                self._dormant.add(key)
                self._large.update([] if is_a_bound else [key])
        self.first_numbers = {  # A checksum of the initial contents of each array, tensor and generator.
            key: zlib.crc32(_as_bytes(node.get("data", node.get("state"))))
            for key, node in walk.nodes.items()
            if node["kind"] in ("array", "storage", "generator") and not frugal
        }
        own = [
            key for key, node in walk.nodes.items() if node["kind"] != "generator" and IN_A_CLASS not in key
        ]
        self.first_checksum = zlib.crc32(_as_bytes([self._first[key] for key in own]))
        self._unsaved = walk.unsaved
        # Whether the last `save` read every object, apart from the bounds of spaces.
        self._has_read_all = True
        self._is_self_contained = all(reach.packages <= STATELESS for reach in known.reaches) and all(
            package_of(module) in STATELESS or known.is_users(module) for module in known.library_modules
        )
        self._changed: set[str] = set()
        # The estimated cost of the last full `save`, as the size of an array that takes as long to read.
        self.bytes = sum(map(_cost, walk.nodes.values()))

    @property
    def unsaved(self) -> list[str]:
        """The name and type of each value that the last `save` could not save."""
        return list(
            dict.fromkeys(f"{self._known.title(key)} ({what})" for key, what in self._unsaved.items())
        )

    @property
    def is_whole(self) -> bool:
        """Whether the last `save` holds the owners' entire state.

        It may not if the owners call a library that keeps state of its own, such as a physics engine.
        """
        return self._is_self_contained and self._has_read_all and not self._unsaved

    @property
    def objects(self) -> list[Any]:
        """The initial objects whose changes are saved."""
        return [thing for key, thing in self._known.objects.items() if key not in self._known.constants]

    @property
    def reaches(self) -> set[Reach]:
        """The globals, classes and packages that the code of the initial objects uses."""
        return self._known.reaches

    def made_differently(self, first_numbers: dict[str, int], saved: Node) -> list[str]:
        """Name the arrays, tensors and generators that an earlier job created with different contents.

        Only those that never changed count, since `saved` restores the others.

        Args:
            first_numbers: The earlier job's `first_numbers`.
            saved: The earlier job's result of `save`.
        """
        keys = (first_numbers.keys() & self.first_numbers.keys()) - saved["nodes"].keys()
        return sorted(
            {self._known.title(key) for key in keys if first_numbers[key] != self.first_numbers[key]}
        )

    @property
    def iterators(self) -> list[str]:
        """The initial iterators that cannot be saved. A resume is certain to lose their positions."""
        objects = self._known.objects
        keys = [key for key in self._unsaved if isinstance(objects.get(key), Iterator)]
        return list(dict.fromkeys(f"{self._known.title(key)} ({self._unsaved[key]})" for key in keys))

    @property
    def changed_in_classes(self) -> list[str]:
        """The names of the class attributes that any `save` has found changed."""
        return sorted({self._known.title(key) for key in self._changed if key.startswith(IN_A_CLASS)})

    @property
    def changed_in_closures(self) -> list[str]:
        """The names of the functions whose closure variables any `save` has found changed."""
        return sorted({self._known.title(key) for key in self._changed if f"/{IN_A_CLOSURE}" in key})

    def save(self, quick: bool = False) -> Node:
        """Return what has changed since construction, as plain data.

        A `quick` save does not read large values that no earlier save has found changed.
        """
        walk = Walk(self._known, skip=self._dormant if quick else ()).visit(self._roots())
        nodes = {}
        for key, node in walk.nodes.items():
            if key not in self._first:
                nodes[key] = node
            elif not self._is_as_at_first(key, node):
                nodes[key] = self._changes(key, node)
                self._note_change(key, nodes[key])
        skipped = tuple(f"{key}/" for key in walk.skipped)
        self._unsaved = {
            key: what for key, what in self._unsaved.items() if key.startswith(skipped)
        } | walk.unsaved
        self._has_read_all = self._large.isdisjoint(walk.skipped)
        if not skipped:
            self.bytes = sum(map(_cost, walk.nodes.values()))
        return NOTHING_CHANGED | {"nodes": nodes, "skipped": walk.skipped}

    def load(self, saved: Node = NOTHING_CHANGED, device: Any = "cpu") -> list[str]:
        """Restore a result of `save`, or by default the state at construction.

        Args:
            saved: A result of `save`, from this job or an earlier one.
            device: Where to put tensors that were on a GPU.

        Returns:
            A phrase for each value that could not be restored, apart from those that were already `unsaved`.
        """
        known = self._known
        wanted = self._wanted(saved)
        now = Walk(known, skip=saved["skipped"]).visit(self._roots())
        now.visit({key: known.objects[key] for key in wanted if key in known.objects})
        holders = defaultdict(list)
        for key, node in wanted.items():
            for inner in references(node):
                holders[inner].append(key)

        def with_new_holders(keys: Iterable[str]) -> set[str]:
            """Return these keys, and those of all non-initial objects that hold them, even indirectly."""
            found = set(keys)
            waiting = list(found)
            while waiting:
                more = {key for key in holders[waiting.pop()] if key not in known.objects} - found
                found |= more
                waiting += more
            return found

        # Rebuild only objects that differ from the saved state. One that a replay has already reproduced is
        # kept, since native code may hold a pointer to it.
        differing = {key for key, node in wanted.items() if _as_bytes(node) != _as_bytes(now.nodes.get(key))}
        to_make = with_new_holders(differing - known.objects.keys())
        existing = {key: now.objects[key] for key in wanted.keys() - to_make - known.objects.keys()}
        to_fill = differing | {holder for key in to_make for holder in holders[key]}
        lacking = {key for key in holders if key not in wanted and known.key_at(key) not in known.objects}
        missing = with_new_holders(lacking | {key for key in to_make if wanted[key]["kind"] == "opaque"})
        for key in {holder for inner in missing for holder in holders[inner]} - missing:
            wanted[key] = _without(wanted[key], missing)
        wanted = {
            key: node for key, node in wanted.items() if key not in missing and node["kind"] != "opaque"
        }
        faults = {key: "which this job lacks" for key in lacking}
        restorer = Restorer(known, wanted, existing, device, removes=saved["undo"])
        try:
            restorer.fill(key for key in wanted if key in to_fill and wanted[key]["kind"] != "checksum")
        except Unsavable as what:
            return [f"a {what}"]
        if saved["check"]:
            faults |= dict.fromkeys(
                self._differences(wanted, restorer.objects, saved), "which came back different"
            )
        return list(dict.fromkeys(f"{known.title(key)} ({fault})" for key, fault in faults.items()))

    def fitting(self, saved: Node) -> Node:
        """Return `saved`, from other owners, without the attributes whose array shapes do not fit here.

        Such arrays typically have a row for each environment, in a batch of another size.
        """
        ours = _shapes(Walk(self._known).visit(self._roots()).nodes)
        theirs = _shapes(saved["nodes"])
        misfits = {place for place in theirs.keys() & ours.keys() if not theirs[place] <= ours[place]}
        nodes = {key: node for key, node in saved["nodes"].items() if _attribute_of(key) not in misfits}
        for owner, name in misfits:
            if owner in nodes:
                nodes[owner] = nodes[owner] | {"attributes": nodes[owner]["attributes"] | {name: IGNORED}}
        return saved | {"nodes": nodes}

    def reseed(self, seed: int) -> None:
        """Give each random generator that the owners hold a different new seed, derived from `seed`."""
        walk = Walk(self._known, skip=self._dormant).visit(self._roots())
        keys = [key for key, node in walk.nodes.items() if node["kind"] == "generator"]
        for key, own_seed in zip(keys, np.random.SeedSequence(seed).generate_state(len(keys)), strict=True):
            seed_generator(walk.objects[key], int(own_seed))

    def succeed(self, other: "Attributes") -> None:
        """Take over from `other`, whose owners these owners replace.

        The classes are shared, so changes to class attributes still count from the construction of `other`.
        """
        self._first |= {key: first for key, first in other._first.items() if key.startswith(IN_A_CLASS)}

    def _roots(self) -> dict[str, Any]:
        return {key: self._known.objects[key] for key in self._known.roots}

    def _is_as_at_first(self, key: str, node: Node) -> bool:
        data = _as_bytes(node)
        first = self._first[key]
        return first == (zlib.crc32(data) if isinstance(first, int) else data)

    def _first_node(self, key: str) -> Node:
        first = self._first[key]
        # `marshal.loads` is safe here: it reads only bytes that this process wrote, never those of a file.
        return {"kind": "checksum"} if isinstance(first, int) else marshal.loads(first)

    def _changes(self, key: str, node: Node) -> Node:
        """Return the node with only the attributes that differ from their initial values."""
        if "attributes" not in node:
            return node
        attributes = node["attributes"]
        first = self._first_node(key).get("attributes", {})
        changed = {
            name: one for name, one in attributes.items() if name not in first or _differ(one, first[name])
        }
        return node | {"attributes": changed, "removed": sorted(first.keys() - attributes.keys())}

    def _note_change(self, key: str, changes: Node) -> None:
        if key in self._known.roots:
            self._changed.update(
                f"{key}/{name}" for name, one in changes.get("attributes", {}).items() if one != IGNORED
            )
        elif key not in self._changed:
            self._changed.add(f"{key}/{IN_A_CLOSURE}" if changes["kind"] == "function" else key)
            while key:
                self._dormant.discard(key)
                key = key.rpartition("/")[0]

    def _wanted(self, saved: Node) -> dict[str, Node]:
        """Return the complete node of every object that the owners could reach when `saved` was made."""
        known = self._known
        given: dict[str, Node] = {}
        for path, node in saved["nodes"].items():
            key = known.key_at(path)
            if key in given and "attributes" in node:
                node = node | {"attributes": given[key].get("attributes", {}) | node["attributes"]}
            # A saved entry with "removed" holds only the changes to an object that existed at construction,
            # so drop it if this job lacks that object.
            if key not in known.constants and (key in known.objects or "removed" not in node):
                given[key] = node
        skipped = set(saved["skipped"])
        wanted: dict[str, Node] = {}
        waiting = [*reversed(given), *(known.roots if saved["undo"] else ())]
        while waiting:
            key = waiting.pop()
            if (
                key in wanted
                or key in skipped
                or not (key in given or (saved["undo"] and key in self._first))
            ):
                continue
            node = dict(given[key]) if key in given else self._first_node(key)
            removed = node.pop("removed", None)
            if removed is not None and saved["undo"] and key in self._first:
                first = self._first_node(key).get("attributes", {})
                kept = {name: one for name, one in first.items() if name not in removed}
                node["attributes"] = kept | node["attributes"]
            wanted[key] = node
            waiting += references(node)
        return wanted

    def _differences(self, wanted: dict[str, Node], made: dict[str, Any], saved: Node) -> Iterator[str]:
        """Read the restored objects again, and yield the key of each value that differs from the save."""
        known = self._known
        objects = {key: made[key] if key in made else known.objects[key] for key in wanted}
        keys = {id(thing): key for key, thing in made.items()}
        again = Walk(known, skip=saved["skipped"], keys=keys).visit(objects).nodes
        for key, node in wanted.items():
            found = again[key]
            if node["kind"] == "checksum":
                is_equal = self._is_as_at_first(key, found)
            elif node["kind"] == found["kind"] == "state":
                is_equal = not _differ(node, found) or are_alike(
                    *(restored_copy(one["state"], known.of_constants(), "cpu") for one in (node, found))
                )
            else:
                is_equal = not any(
                    _differ(*(_comparable(one, part, objects[key]) for one in (node, found)))
                    for part in node.keys() - {"attributes", "seeds", "on_cpu"}
                )
            if not is_equal:
                yield key
            for name, value in node.get("attributes", {}).items():
                if value != IGNORED and _differ(value, found.get("attributes", {}).get(name, IGNORED)):
                    yield f"{key}/{name}"


def without_classes(saved: Node) -> Node:
    """Adapt a result of `save` for loading into other objects than those that were saved.

    The load then leaves class attributes alone, changes only what `saved` holds, and does not check the
    result.
    """
    nodes = {key: node for key, node in saved["nodes"].items() if not key.startswith(IN_A_CLASS)}
    return saved | {"nodes": nodes, "undo": False, "check": False}


def _attribute_of(key: str) -> tuple[str, str]:
    """Return the key of the owner, and the name of its attribute, through which an object was found."""
    owner, name, *_ = *key.split("/"), ""
    return owner, name.lstrip("+")


def _shapes(nodes: dict[str, Node]) -> dict[tuple[str, str], set[tuple[int, ...]]]:
    shapes = defaultdict(set)
    for key, node in nodes.items():
        if node["kind"] in ("array", "view", "tensor") and math.prod(node["shape"]) > 1:
            shapes[_attribute_of(key)].add(tuple(node["shape"]))
    return shapes


def _as_bytes(data: Any) -> bytes:
    """Serialise plain data for an exact comparison.

    With `==`, 1 would equal True, and NaN would differ from NaN.
    """
    # Use marshal format 2: later formats depend on object identity, so equal values could give different
    # bytes.
    return marshal.dumps(data, 2)


def _differ(first: Any, second: Any) -> bool:
    return _as_bytes(first) != _as_bytes(second)


def _comparable(node: Node, part: str, thing: Any) -> Any:
    return (
        sorted(node.get(part, ()), key=repr) if part == "items" and isinstance(thing, set) else node.get(part)
    )


def _cost(node: Node) -> int:
    """Estimate the time to read a node, as the bytes of an array that take equally long."""
    return BYTES_PER_NODE + len(node.get("data", b"")) + BYTES_PER_ITEM * len(node.get("items", ()))


def _without(node: Node, missing: set[str]) -> Node:
    """Edit an initial object's node so that a load leaves alone whatever refers to the `missing` objects."""
    if "attributes" not in node:
        return {"kind": "opaque"}
    attributes = {
        name: one if missing.isdisjoint(references(one)) else IGNORED
        for name, one in node["attributes"].items()
    }
    contents = {part: node[part] for part in ("items", "keys", "factory") if part in node}
    left_out = () if missing.isdisjoint(references(list(contents.values()))) else contents
    return {part: one for part, one in node.items() if part not in left_out} | {"attributes": attributes}
