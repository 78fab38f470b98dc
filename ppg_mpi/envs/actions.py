"""Translation from the flat actions of a model to an environment's own space."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np

from ppg_mpi.envs import spaces
from ppg_mpi.envs.spaces import flat, space_name
from ppg_mpi.errors import InputError

UNBOUNDED = 2.0**31 - 1  # Some environments write their type's largest number for no bound.
# Bounds of -x and x beyond this hardly clip a unit Gaussian. Isaac Lab's tasks use such to catch outliers.
WIDEST_SCALE = 3.0


@dataclass(frozen=True)
class ActionSpec:
    """What the model chooses, and how to send it to the environment."""

    kind: Literal["discrete", "multidiscrete", "multibinary", "box", "dict", "tuple"]
    sizes: tuple[int, ...]  # choices per component; for a box, its flat dimension
    shape: tuple[int, ...] = ()  # this and the rest describe the environment's own form
    dtype: str = "int64"
    low: tuple[float, ...] = (0,)  # per component: the first choice, or a box's lower bound
    high: tuple[float, ...] = ()  # a box's upper bound
    parts: tuple["ActionSpec", ...] = field(default=(), metadata={"optional": True})  # of a dict or tuple
    keys: tuple[str | int, ...] = field(default=(), metadata={"optional": True})
    # Of a box whose bounds only catch outliers, and so set no scale: the spread that suits it at first.
    spread: float = field(default=0, compare=False, metadata={"optional": True})
    # Whether the environment says at each step which choices are legal, and the run heeds that.
    masked: bool = field(default=False, compare=False, metadata={"optional": True})

    @property
    def choices(self) -> tuple[int, ...]:
        """How many choices each discrete component has."""
        return () if self.kind == "box" else self.sizes

    @property
    def numbers(self) -> int:
        """How many continuous components there are."""
        return self.sizes[0] if self.kind == "box" else sum(part.numbers for part in self.parts)

    def centers_and_scales(self, model_version: int) -> np.ndarray:
        """(2, numbers): where each continuous action should begin, and how far it should range."""
        if self.kind != "box":
            parts = [part.centers_and_scales(model_version) for part in self.parts]
            return np.hstack([np.empty((2, 0)), *parts])
        if self.spread or not self.high:
            return np.stack([np.zeros(self.numbers), np.ones(self.numbers)])
        low, high = np.array([self.low, self.high], float).clip(-UNBOUNDED, UNBOUNDED)
        bounded = (low > -UNBOUNDED) & (high < UNBOUNDED)
        if model_version > 2:
            bounded &= (low != -high) | (high <= WIDEST_SCALE)
            if self.dtype != "bool":
                lowest, highest = spaces.type_range(self.dtype)
                bounded &= (high < highest) & ((low > lowest) | (lowest == 0))
        # With one bound, it begins at 0 or else just inside that bound.
        center = np.where(bounded, (low + high) / 2, np.zeros_like(low).clip(low + 1, high - 1))
        return np.stack([center, np.where(bounded & (high > low), (high - low) / 2, 1)])

    @classmethod
    def from_space(cls, space: Any) -> "ActionSpec":
        """Describe a space of Gymnasium or of legacy gym."""
        name = space_name(space)
        if name in ("Dict", "Tuple"):
            if not (children := spaces.children(space)):
                raise InputError(f"The action space {space} is empty.")
            keys, parts = zip(*((key, cls.from_space(child)) for key, child in children), strict=True)
            sizes = tuple(size for part in parts for size in part.choices)
            return cls("dict" if name == "Dict" else "tuple", sizes, parts=parts, keys=keys)
        if name not in ("Discrete", "MultiDiscrete", "MultiBinary", "Box"):
            raise InputError(
                f"A {name} action space is not supported. Wrap the environment so that it takes "
                "Discrete, MultiDiscrete, MultiBinary or Box actions, or a Dict or Tuple of those."
            )
        shape = flat(space.shape)
        dtype = space.dtype.name
        if 0 in shape:
            raise InputError(f"The action space {space} is empty.")
        if name == "Box":
            return cls("box", (math.prod(shape),), shape, dtype, flat(space.low), flat(space.high))
        if name == "MultiBinary":
            return cls("multibinary", (2,) * math.prod(shape), shape, dtype)
        start = flat(getattr(space, "start", 0))  # legacy gym's MultiDiscrete has none
        if name == "MultiDiscrete":
            return cls("multidiscrete", flat(space.nvec), shape, dtype, start)
        return cls("discrete", flat(space.n), shape, dtype, start)

    def decode(self, action: np.ndarray) -> Any:
        """One action or a batch, as new arrays in the environment's form.

        The model's form is an index for "discrete", and otherwise a flat vector: of indices, or of
        unclipped numbers for "box". For "dict" and "tuple" it has all the indices, and then all the numbers.
        """
        action = np.asarray(action)
        if self.parts:
            return self._decode_parts(action[..., : len(self.sizes)], action[..., len(self.sizes) :])
        if self.kind == "discrete":
            choice = (action + self.low[0]).astype(self.dtype, copy=False)
            return choice[..., None] if self.shape else choice
        if self.kind == "box":
            low, high = self._bounds
            action = np.minimum(np.maximum(action, low), high)
            if not self.dtype.startswith("float"):
                action = np.rint(action)
        else:
            action = action + self.low
        return action.astype(self.dtype, copy=False).reshape((*action.shape[:-1], *self.shape))

    @cached_property
    def _bounds(self) -> tuple[np.ndarray, np.ndarray]:
        return np.array(self.low), np.array(self.high)

    def _decode_parts(self, indices: np.ndarray, numbers: np.ndarray) -> Any:
        values = []
        for part in self.parts:
            own_indices, indices = np.split(indices, [len(part.choices)], -1)
            own_numbers, numbers = np.split(numbers, [part.numbers], -1)
            own = np.concatenate([own_indices, own_numbers], -1)
            values.append(part.decode(own[..., 0] if part.kind == "discrete" else own))
        return dict(zip(self.keys, values, strict=True)) if self.kind == "dict" else tuple(values)

    def to_json(self) -> str:
        return spaces.to_json(self)

    @classmethod
    def from_json(cls, text: str) -> "ActionSpec":
        def build(table: dict[str, Any]) -> "ActionSpec":
            return cls(**{**table, "parts": tuple(map(build, table.get("parts", ())))})

        return build(spaces.from_json(text))
