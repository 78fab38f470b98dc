"""Translation from the flat actions of a model to an environment's own space."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np

from ppg_mpi.envs import spaces
from ppg_mpi.envs.spaces import flat, space_name
from ppg_mpi.errors import InputError

# An action bound of this size counts as no bound: some environments give their dtype's largest number.
UNBOUNDED = 2.0**31 - 1
# Action bounds of -x and x often only catch outliers, while the useful actions are near 1. They set the
# actions' scale only up to these values of x. Such loose bounds are the custom in batched simulators.
WIDEST_SCALE = 50.0
WIDEST_SCALE_IN_A_SIMULATOR = 3.0


@dataclass(frozen=True)
class ActionSpec:
    """The actions that the model chooses among, and how to convert them to the environment's form.

    Attributes:
        kind: The kind of the environment's action space.
        sizes: The number of choices of each discrete component. For a box, its flat dimension.
        shape: The shape of one action in the environment's form.
        dtype: The dtype of an action in the environment's form.
        low: For each component, the first choice, or a box's lower bound.
        high: For each component of a box, its upper bound.
        parts: The specs of the members of a Dict or Tuple.
        keys: The key or index of each of the `parts`.
        spread: For a box whose bounds only catch outliers, and so give no scale: the policy's initial
            standard deviation. Otherwise 0.
        of_simulator: Whether the actions are those of a batched torch simulator.
        masked: Whether the environment says at each step which choices are legal, and the run uses that mask.
    """

    kind: Literal["discrete", "multidiscrete", "multibinary", "box", "dict", "tuple"]
    sizes: tuple[int, ...]
    shape: tuple[int, ...] = ()
    dtype: str = "int64"
    low: tuple[float, ...] = (0,)
    high: tuple[float, ...] = ()
    parts: tuple["ActionSpec", ...] = field(default=(), metadata={"optional": True})
    keys: tuple[str | int, ...] = field(default=(), metadata={"optional": True})
    spread: float = field(default=0, compare=False, metadata={"optional": True})
    of_simulator: bool = field(default=False, compare=False, metadata={"optional": True})
    masked: bool = field(default=False, compare=False, metadata={"optional": True})

    @property
    def choices(self) -> tuple[int, ...]:
        """How many choices each discrete component has."""
        return () if self.kind == "box" else self.sizes

    @property
    def numbers(self) -> int:
        """How many continuous components there are."""
        return self.sizes[0] if self.kind == "box" else sum(part.numbers for part in self.parts)

    def unscaled_bounds(self, model_version: int) -> list[float]:
        """Return each x for which actions are bounded by -x and x, but are not scaled to that range."""
        if self.kind != "box":
            return sorted({bound for part in self.parts for bound in part.unscaled_bounds(model_version)})
        if self.spread or model_version < 3:
            return []
        _, scales = self.centers_and_scales(model_version)
        components = zip(self.low, self.high, scales, strict=False)
        return sorted({high for low, high, scale in components if low == -high and scale < high < UNBOUNDED})

    def centers_and_scales(self, model_version: int) -> np.ndarray:
        """Return the centre and the scale of each continuous action component, as (2, numbers)."""
        centers, scales = self._each_alone(model_version)
        # Beside an action that is centred on 0, such as steering, one from 0 to 1 is a pedal, and starts
        # released. With its gas and its brake both half pressed, a car only crawls, and hardly learns.
        if model_version > 2 and (centers == 0).any():
            is_pedal = (centers == 0.5) & (scales == 0.5)
            centers[is_pedal] = 0
            scales[is_pedal] = 1
        return np.stack([centers, scales])

    def _each_alone(self, model_version: int) -> np.ndarray:
        """Return the centres and scales that follow from each component's own bounds."""
        if self.kind != "box":
            parts = [part._each_alone(model_version) for part in self.parts]
            return np.hstack([np.empty((2, 0)), *parts])
        if self.spread or not self.high:
            return np.stack([np.zeros(self.numbers), np.ones(self.numbers)])
        low, high = np.array([self.low, self.high], float).clip(-UNBOUNDED, UNBOUNDED)
        bounded = (low > -UNBOUNDED) & (high < UNBOUNDED)
        if model_version > 2:
            widest = WIDEST_SCALE_IN_A_SIMULATOR if self.of_simulator else WIDEST_SCALE
            bounded &= (low != -high) | (high <= widest)
            if self.dtype != "bool":
                lowest, highest = spaces.type_range(self.dtype)
                bounded &= (high < highest) & ((low > lowest) | (lowest == 0))
        # A continuous action with only one bound is centred on 0, or 1 inside that bound if 0 is not so far
        # in.
        center = np.where(bounded, (low + high) / 2, np.zeros_like(low).clip(low + 1, high - 1))
        return np.stack([center, np.where(bounded & (high > low), (high - low) / 2, 1)])

    @classmethod
    def from_space(cls, space: Any) -> "ActionSpec":
        """Describe a space of Gymnasium or of legacy gym."""
        name = space_name(space)
        if name in ("Dict", "Tuple"):
            if not (children := spaces.children(space)):
                raise InputError(f"The action space {space} is empty. Give it at least one component.")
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
            raise InputError(f"The action space {space} is empty. Give it at least one component.")
        if name == "Box":
            return cls("box", (math.prod(shape),), shape, dtype, flat(space.low), flat(space.high))
        if name == "MultiBinary":
            return cls("multibinary", (2,) * math.prod(shape), shape, dtype)
        start = flat(getattr(space, "start", 0))  # Legacy gym's MultiDiscrete has no `start`.
        if name == "MultiDiscrete":
            return cls("multidiscrete", flat(space.nvec), shape, dtype, start)
        return cls("discrete", flat(space.n), shape, dtype, start)

    def decode(self, action: np.ndarray) -> Any:
        """Convert one action or a batch from the model's form to new arrays in the environment's form.

        Args:
            action: For "discrete", an index. Otherwise a flat vector: of indices, or of unclipped numbers for
                "box". For "dict" and "tuple", all the indices followed by all the numbers. A batch has one
                more leading axis.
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
        """Serialise the spec, for storing with a policy."""
        return spaces.to_json(self)

    @classmethod
    def from_json(cls, text: str) -> "ActionSpec":
        """Rebuild a spec from the result of `to_json`."""

        def build(table: dict[str, Any]) -> "ActionSpec":
            return cls(**{**table, "parts": tuple(map(build, table.get("parts", ())))})

        return build(spaces.from_json(text))
