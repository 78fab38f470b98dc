"""Copies of single values that preserve shared objects, cycles and array views."""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from ppg_mpi.state.kinds import SCALARS
from ppg_mpi.state.known import Known, Unsavable
from ppg_mpi.state.restore import Restorer, restored_copy
from ppg_mpi.state.walk import Walk


def encode(value: Any) -> Any:
    """Return a copy of `value` as plain data that a checkpoint can hold.

    Raise Unsavable if that is impossible.
    """
    walk = Walk(Known())
    saved = walk.copy_of(value)
    if walk.unsaved:
        raise Unsavable(next(iter(walk.unsaved.values())).removeprefix("a "))
    return saved


def decode(saved: Any, device: Any = "cpu") -> Any:
    """Rebuild the value that was given to `encode`. Tensors that were on a GPU go to `device`."""
    return restored_copy(saved, Known(), device)


def duplicate(value: Any, is_shared: Callable[[Any], bool], device: Any) -> tuple[Any, dict[str, Any]]:
    """Copy a value like `copy.deepcopy`, but keep arrays and their views sharing memory.

    Args:
        value: The value to copy. Its functions are shared with the copy.
        is_shared: A test that picks further objects to share instead of copying.
        device: Where to put tensors that were on a GPU.

    Returns:
        The copy, and the objects that could not be copied and are therefore shared, by their paths.
    """
    known = Known()
    known.is_constant = is_shared
    walk = Walk(known, introduces=True, copying=True)
    saved = walk.copy_of(value)
    existing = {key: known.objects[key] for key in known.constants}
    memo = {id(thing): thing for thing in existing.values()}
    uncopied = {}
    for key, node in saved["nodes"].items():
        if node["kind"] == "opaque":
            existing[key] = uncopied[key] = walk.objects[key]
            # Share an object that deepcopy cannot copy. Each native class raises its own kind of error for
            # that.
            with suppress(Exception):
                existing[key] = copy.deepcopy(walk.objects[key], memo)
                del uncopied[key]
    known.objects = {}
    restorer = Restorer(known, saved["nodes"], existing, device)
    restorer.fill(saved["nodes"].keys() - existing.keys())
    return restorer.value(saved["value"]), uncopied


def are_alike(first: Any, second: Any) -> bool:
    """Whether two results of `state_dict()` hold the same numbers and strings, in whatever containers."""
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        names = [name for name in first if type(name) in SCALARS]
        return len(first) == len(second) and all(
            name in second and are_alike(first[name], second[name]) for name in names
        )
    first, second = map(_as_plain, (first, second))
    if isinstance(first, np.ndarray) or isinstance(second, np.ndarray):
        return bool(np.array_equal(first, second) or np.array_equal(first, second, equal_nan=True))
    if type(first) in SCALARS or type(second) in SCALARS:
        return bool(first == second) or repr(first) == repr(second)  # Comparing reprs makes NaN equal NaN.
    if isinstance(first, Sequence) and isinstance(second, Sequence):
        return len(first) == len(second) and all(map(are_alike, first, second))
    return True


def _as_plain(value: Any) -> Any:
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        return (value.double() if value.is_floating_point() else value).numpy()
    is_numbers = isinstance(value, np.ndarray) and value.dtype.kind in "biufc"
    return value.tolist() if isinstance(value, np.ndarray | np.generic) and not is_numbers else value
