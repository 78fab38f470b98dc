"""What the specs of observations and actions share: reading a space, and JSON."""

import json
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np


def space_name(space: Any) -> str:
    """Go by class name, so that Gymnasium's and legacy gym's spaces are alike and neither is imported."""
    known = ("Box", "Discrete", "MultiDiscrete", "MultiBinary", "Dict", "Tuple")
    return next(
        (base.__name__ for base in type(space).__mro__ if base.__name__ in known), type(space).__name__
    )


def children(space: Any) -> list[tuple[str | int, Any]]:
    """The keys and spaces in a Dict or Tuple."""
    return list(space.spaces.items() if space_name(space) == "Dict" else enumerate(space.spaces))


def as_array(values: Any) -> np.ndarray:
    """Also of a torch tensor, on any device."""
    return np.asarray(values.detach().cpu() if hasattr(values, "detach") else values)


def type_range(dtype: str) -> tuple[float, float]:
    """The lowest and highest finite number of a NumPy type."""
    about: Any = np.finfo(dtype) if dtype.startswith("float") else np.iinfo(dtype)
    return float(about.min), float(about.max)


def flat(values: Any) -> tuple[Any, ...]:
    return tuple(np.ravel(values).tolist())


def to_json(spec: Any) -> str:
    """Fields marked `optional` are left out while they are empty, so that other specs keep their bytes."""

    def as_table(node: Any) -> dict[str, Any]:
        assert is_dataclass(node)
        values = ((item, getattr(node, item.name)) for item in fields(node))
        return {item.name: value for item, value in values if value or not item.metadata.get("optional")}

    return json.dumps(spec, default=as_table)


def from_json(text: str) -> dict[str, Any]:
    def with_tuples(table: dict[str, Any]) -> dict[str, Any]:
        return {name: tuple(value) if isinstance(value, list) else value for name, value in table.items()}

    return json.loads(text, object_hook=with_tuples)
