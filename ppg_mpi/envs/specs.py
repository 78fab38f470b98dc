"""Translation between an environment's own spaces and the flat arrays that a model works with.

A spec holds plain data only, so that a saved policy can be used with no environment at hand.
"""

import json
import math
from dataclasses import asdict, dataclass
from typing import Any, Literal

import numpy as np

from ppg_mpi.errors import InputError

MIN_GREYSCALE_SIDE = 16  # a thinner table of bytes is a stack of vectors, such as Atari's RAM


@dataclass(frozen=True)
class Part:
    """One Box or Discrete in an observation."""

    path: tuple[str | int, ...]  # the keys that lead to it through Dicts and Tuples
    shape: tuple[int, ...]
    choices: int = 0  # of a Discrete; 0 for a Box
    start: int = 0

    def read(self, raw: Any) -> np.ndarray:
        try:
            for key in self.path:
                raw = raw[key]
        except (LookupError, TypeError):
            raise ValueError(f"The observation has no entry {list(self.path)}.") from None
        value = np.asarray(raw)
        batch_axes = value.ndim - len(self.shape)
        if batch_axes not in (0, 1) or value.shape[batch_axes:] != self.shape:
            where = f" at {list(self.path)}" if self.path else ""
            raise ValueError(
                f"Expected an observation of shape {self.shape}{where}, or a batch, not {value.shape}."
            )
        if value.dtype.kind not in "biuf":
            raise ValueError(f"Expected an observation made of numbers, not of {value.dtype}.")
        return value

    def flatten(self, raw: Any) -> np.ndarray:
        value = self.read(raw)
        if not self.choices:
            batch = value.shape[: value.ndim - len(self.shape)]
            return value.reshape(*batch, math.prod(self.shape)).astype(np.float32, copy=False)
        one_hot = value[..., None] == np.arange(self.start, self.start + self.choices)
        if not one_hot.any(axis=-1).all():
            last = self.start + self.choices - 1
            raise ValueError(
                f"Expected a whole number from {self.start} to {last} as observation, not {value}."
            )
        return one_hot.astype(np.float32)


@dataclass(frozen=True)
class ObservationSpec:
    """What the model sees: an (H, W, C) image or a (D,) vector, and how to make it from an observation."""

    kind: Literal["image", "vector"]
    shape: tuple[int, ...]
    dtype: str  # "uint8" for images of bytes, otherwise "float32"
    parts: tuple[Part, ...] = ()  # empty if observations already have this form
    axes: tuple[int, ...] = ()  # an image's axes, counted from the end, in the order height, width, the rest

    @classmethod
    def from_space(cls, space: Any) -> "ObservationSpec":
        """Describe a space of Gymnasium or of legacy gym."""
        parts = tuple(_parts(space, ()))
        if _is_image(space):
            axes = _image_axes(space.shape)
            height, width, *channels = (int(space.shape[axis]) for axis in axes)
            dtype = "uint8" if space.dtype == np.uint8 else "float32"
            return cls("image", (height, width, math.prod(channels)), dtype, parts, axes)
        size = sum(part.choices or math.prod(part.shape) for part in parts)
        if not size:
            raise InputError(f"The observation space {space} is empty.")
        return cls("vector", (size,), "float32", parts)

    def encode(self, raw: Any) -> np.ndarray:
        """One observation as an array of `shape`, or a batch as (N, *shape). It may share memory with `raw`.

        A batch is a list of observations, or has the form that Gymnasium's vector environments return.
        """
        parts = self.parts or (Part((), self.shape),)
        if parts[0].path and isinstance(raw, list) and raw and isinstance(raw[0], dict | tuple):
            return np.stack([self.encode(one) for one in raw])
        if self.kind == "vector":
            pieces = [part.flatten(raw) for part in parts]
            return pieces[0] if len(pieces) == 1 else np.concatenate(pieces, axis=-1)
        image = parts[0].read(raw)
        if (
            self.dtype == "uint8"
            and image.dtype != np.uint8
            and not np.array_equal(image, image.clip(0, 255) // 1)
        ):
            raise ValueError("Expected an image of whole numbers from 0 to 255. Do not rescale it.")
        batch = image.shape[: image.ndim - len(parts[0].shape)]
        image = np.moveaxis(image, self.axes, range(-len(self.axes), 0))
        return np.ascontiguousarray(image, self.dtype).reshape(*batch, *self.shape)

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "ObservationSpec":
        fields = json.loads(text, object_hook=_with_tuples)
        return cls(**{**fields, "parts": tuple(Part(**part) for part in fields["parts"])})


@dataclass(frozen=True)
class ActionSpec:
    """What the model chooses, and how to send it to the environment."""

    kind: Literal["discrete", "multidiscrete", "multibinary", "box"]
    sizes: tuple[int, ...]  # choices per component; for a box, its flat dimension
    shape: tuple[int, ...] = ()  # this and the rest describe the environment's own form
    dtype: str = "int64"
    low: tuple[float, ...] = (0,)  # per component: the first choice, or a box's lower bound
    high: tuple[float, ...] = ()  # a box's upper bound

    @classmethod
    def from_space(cls, space: Any) -> "ActionSpec":
        """Describe a space of Gymnasium or of legacy gym."""
        name = _space_name(space)
        if name not in ("Discrete", "MultiDiscrete", "MultiBinary", "Box"):
            raise InputError(
                f"A {name} action space is not supported. Wrap the environment so that it takes "
                "Discrete, MultiDiscrete, MultiBinary or Box actions."
            )
        shape, dtype = _flat(space.shape), space.dtype.name
        if 0 in shape:
            raise InputError(f"The action space {space} is empty.")
        if name == "Box":
            return cls("box", (math.prod(shape),), shape, dtype, _flat(space.low), _flat(space.high))
        if name == "MultiBinary":
            return cls("multibinary", (2,) * math.prod(shape), shape, dtype)
        start = _flat(getattr(space, "start", 0))  # legacy gym's MultiDiscrete has none
        if name == "MultiDiscrete":
            return cls("multidiscrete", _flat(space.nvec), shape, dtype, start)
        return cls("discrete", _flat(space.n), shape, dtype, start)

    def decode(self, action: np.ndarray) -> np.ndarray:
        """One action or a batch, as a new array in the environment's form.

        The model's form is an index for "discrete", and otherwise a flat vector: of indices, or of
        unclipped numbers for "box".
        """
        action = np.asarray(action)
        if self.kind == "discrete":
            return (action + self.low[0]).astype(self.dtype, copy=False)
        if self.kind == "box":
            action = np.minimum(np.maximum(action, self.low), self.high)
            if not self.dtype.startswith("float"):
                action = np.rint(action)
        else:
            action = action + self.low
        return action.astype(self.dtype, copy=False).reshape((*action.shape[:-1], *self.shape))

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "ActionSpec":
        return cls(**json.loads(text, object_hook=_with_tuples))


def _space_name(space: Any) -> str:
    """Go by class name, so that Gymnasium's and legacy gym's spaces are alike and neither is imported."""
    known = ("Box", "Discrete", "MultiDiscrete", "MultiBinary", "Dict", "Tuple")
    return next(
        (base.__name__ for base in type(space).__mro__ if base.__name__ in known), type(space).__name__
    )


def _parts(space: Any, path: tuple[str | int, ...]) -> list[Part]:
    name = _space_name(space)
    if name in ("Dict", "Tuple"):
        children = space.spaces.items() if name == "Dict" else enumerate(space.spaces)
        return [part for key, child in children for part in _parts(child, (*path, key))]
    if name == "Discrete":
        return [Part(path, (), int(space.n), int(space.start))]
    if name != "Box":
        raise InputError(
            f"A {name} observation space is not supported. Wrap the environment so that it gives a Box, "
            "a Discrete, or a Dict or Tuple of those; gymnasium.wrappers.FlattenObservation often does."
        )
    if path and _is_image(space):
        raise InputError(
            f"The observation has an image at {list(path)}, but a Dict or Tuple may only hold vectors. "
            "Wrap the environment so that it gives the image alone, or flatten it."
        )
    if len(space.shape) > 4:
        raise InputError(f"A Box observation of shape {space.shape} has too many axes: the most is 4.")
    return [Part(path, _flat(space.shape))]


def _is_image(space: Any) -> bool:
    if _space_name(space) != "Box" or len(space.shape) < 2:
        return False
    return len(space.shape) > 2 or (space.dtype == np.uint8 and min(space.shape) >= MIN_GREYSCALE_SIDE)


def _image_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Channels are taken to be first if that axis is shorter than both others. Stacked frames lead."""
    if len(shape) == 2:
        return (-2, -1)
    stack = (-4,) if len(shape) == 4 else ()
    return (-2, -1, *stack, -3) if shape[-3] < min(shape[-2:]) else (-3, -2, *stack, -1)


def _flat(values: Any) -> tuple[Any, ...]:
    return tuple(np.ravel(values).tolist())


def _with_tuples(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}
