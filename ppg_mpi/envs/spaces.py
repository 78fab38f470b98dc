"""Helpers that ObservationSpec and ActionSpec share, for reading spaces and converting to and from JSON."""

import json
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np


def space_name(space: Any) -> str:
    """Return the name of the standard space class that `space` derives from, or else its own class name.

    Comparing names treats Gymnasium's and legacy gym's spaces alike, and imports neither library.
    """
    known = ("Box", "Discrete", "MultiDiscrete", "MultiBinary", "Dict", "Tuple")
    return next(
        (base.__name__ for base in type(space).__mro__ if base.__name__ in known), type(space).__name__
    )


def children(space: Any) -> list[tuple[str | int, Any]]:
    """Return the (key, subspace) pairs of a Dict or Tuple space."""
    return list(space.spaces.items() if space_name(space) == "Dict" else enumerate(space.spaces))


def as_array(values: Any) -> np.ndarray:
    """Convert to a NumPy array. `values` may also be a torch tensor on any device."""
    return np.asarray(values.detach().cpu() if hasattr(values, "detach") else values)


def type_range(dtype: str) -> tuple[float, float]:
    """Return the lowest and the highest finite number of a NumPy dtype."""
    about: Any = np.finfo(dtype) if dtype.startswith("float") else np.iinfo(dtype)
    return float(about.min), float(about.max)


def flat(values: Any) -> tuple[Any, ...]:
    """Return the elements of an array as a flat tuple of Python numbers."""
    return tuple(np.ravel(values).tolist())


def to_json(spec: Any) -> str:
    """Serialise a spec as JSON.

    A field marked `optional` is left out while it is empty, so that adding such a field does not change the
    JSON of specs that do not use it.
    """

    def as_table(node: Any) -> dict[str, Any]:
        assert is_dataclass(node)
        values = ((item, getattr(node, item.name)) for item in fields(node))
        return {item.name: value for item, value in values if value or not item.metadata.get("optional")}

    return json.dumps(spec, default=as_table)


def from_json(text: str) -> dict[str, Any]:
    """Parse a spec's JSON, with tuples in place of the lists among its fields."""

    def with_tuples(table: dict[str, Any]) -> dict[str, Any]:
        return {name: tuple(value) if isinstance(value, list) else value for name, value in table.items()}

    return json.loads(text, object_hook=with_tuples)
