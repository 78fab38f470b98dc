"""Translation between an environment's own observations and the flat arrays that a model works with.

A spec holds plain data only, so that a saved policy can be used with no environment at hand.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from ppg_mpi.envs import spaces
from ppg_mpi.envs.spaces import as_array, flat, space_name
from ppg_mpi.errors import InputError, did_you_mean

MIN_GREYSCALE_SIDE = 16  # a thinner table of bytes is a stack of vectors, such as Atari's RAM
CRITICS_GROUPS = ("critic", "privileged")  # A group whose name begins so is not meant for the policy.


@dataclass(frozen=True)
class Part:
    """One Box, Discrete, MultiDiscrete or MultiBinary in an observation."""

    path: tuple[str | int, ...]  # the keys that lead to it through Dicts and Tuples
    shape: tuple[int, ...]
    choices: int = 0  # of a Discrete; 0 for a Box
    start: int = 0
    sizes: tuple[int, ...] = field(default=(), metadata={"optional": True})  # of a MultiDiscrete
    starts: tuple[int, ...] = field(default=(), metadata={"optional": True})
    # Of an image inside a Dict or Tuple.
    image: "ObservationSpec | None" = field(default=None, metadata={"optional": True})

    @property
    def name(self) -> str:
        return "/".join(map(str, self.path))

    @property
    def names(self) -> list[str]:
        """Its own, and that of each Dict or Tuple around it."""
        return ["/".join(map(str, self.path[: depth + 1])) for depth in range(len(self.path))]

    @property
    def size(self) -> int:
        """Of what `flatten` makes of one observation."""
        return self.choices or sum(self.sizes) or math.prod(self.shape)

    @property
    def options(self) -> list[tuple[int, int]]:
        """For each entry of the one-hot form: the component, and the value that it stands for. Empty for
        numbers.
        """
        sizes = self.sizes or (self.choices,)
        starts = self.starts or (self.start,)
        return [(at, start + offset) for at, start in enumerate(starts) for offset in range(sizes[at])]

    def find(self, raw: Any) -> Any:
        try:
            for key in self.path:
                raw = raw[key]
        except (LookupError, TypeError):
            raise ValueError(f"The observation has no entry {list(self.path)}.") from None
        return raw

    def read(self, raw: Any) -> np.ndarray:
        value = as_array(self.find(raw))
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
        """As float32, and one-hot if it is a choice. An image keeps its dtype."""
        value = self.read(raw)
        batch = value.shape[: value.ndim - len(self.shape)]
        if self.image:
            return self.image.encode(value).reshape(*batch, self.size)
        value = value.reshape(*batch, math.prod(self.shape))
        if not (self.choices or self.sizes):
            return value.astype(np.float32, copy=False)
        sizes = self.sizes or (self.choices,)
        starts = self.starts or (self.start,)
        options = np.concatenate(
            [np.arange(start, start + size) for start, size in zip(starts, sizes, strict=True)]
        )
        one_hot = value.repeat(sizes, -1) == options
        if (one_hot.sum(-1) < len(sizes)).any():
            ranges = ", ".join(
                f"from {start} to {start + size - 1}" for start, size in zip(starts, sizes, strict=True)
            )
            raise ValueError(f"Expected whole numbers {ranges:.200} as observation, not {value}.")
        return one_hot.astype(np.float32)


@dataclass(frozen=True)
class ObservationSpec:
    """What the model sees: an (H, W, C) image or a (D,) vector, and how to make it from an observation.

    A Dict or Tuple that holds an image is "named". It travels as one row of bytes, so that nothing between
    the environment and the model needs to know its parts: all but the images as one float32 vector, then each
    image.
    """

    kind: Literal["image", "vector", "named"]
    shape: tuple[int, ...]
    dtype: str  # "uint8" for images of bytes, otherwise "float32"
    parts: tuple[Part, ...] = ()  # empty if observations already have this form
    axes: tuple[int, ...] = ()  # an image's axes, counted from the end, in the order height, width, the rest
    # The largest value of an image, if its space states one that its type does not.
    brightest: float = field(default=0, compare=False, metadata={"optional": True})
    # Whether an image's bounds are infinite or only its type's range, and so say nothing about its values.
    lacks_a_scale: bool = field(default=False, compare=False, metadata={"optional": True})
    # It is set only where it matters, which is beside a group named "actor".
    is_of_a_simulator: bool = field(default=False, compare=False, metadata={"optional": True})

    @classmethod
    def from_space(cls, space: Any) -> "ObservationSpec":
        """Describe a space of Gymnasium or of legacy gym."""
        parts = tuple(_parts(space, ()))
        if _is_image(space):
            axes = _image_axes(space.shape)
            height, width, *channels = (int(space.shape[axis]) for axis in axes)
            dtype = "uint8" if space.dtype == np.uint8 else "float32"
            shape = (height, width, math.prod(channels))
            return cls("image", shape, dtype, parts, axes, _brightest(space), _lacks_a_scale(space))
        size = sum(part.size for part in parts if not part.image)
        if images := [part.image for part in parts if part.image]:
            if len({part.name for part in parts}) < len(parts):
                raise InputError(f"Two parts of {space} get one name when keys are joined by /. Rename one.")
            return cls("named", (4 * size + sum(image.bytes for image in images),), "uint8", parts)
        if not size:
            raise InputError(f"The observation space {space} is empty.")
        return cls("vector", (size,), "float32", parts)

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    @property
    def vector_size(self) -> int:
        """The numbers that are not an image's."""
        if self.kind == "named":
            return sum(part.size for part in self.parts if not part.image)
        return self.shape[0] if self.kind == "vector" else 0

    def layout(self) -> list[tuple[str, tuple[int, ...], str, slice]]:
        """For each part of a named observation: its name, shape and dtype, and its bytes in the row."""
        places = []
        start = 0
        for part in self.vectors_first():
            form = part.image or ObservationSpec("vector", (part.size,), "float32")
            places.append((part.name, form.shape, form.dtype, slice(start, start := start + form.bytes)))
        return places

    def groups_for_the_policy(self) -> list[str] | None:
        """Those that their names reserve for it, as in Isaac Lab, mjlab and rsl_rl. None stands for all."""
        groups = list(dict.fromkeys(str(part.path[0]) for part in self.parts if part.path))
        others = [name for name in groups if not name.startswith(CRITICS_GROUPS)]
        # In a game, an "actor" may be just one of the things that a player sees.
        has_roles = self.is_of_a_simulator or others != groups
        own = [name for name in groups if name == "policy" or (name == "actor" and has_roles)]
        return own or (others if others != groups else None)

    def for_policy(
        self, critic_obs: Collection[str] | None, policy_obs: Collection[str] | None = None
    ) -> "PolicyView":
        """The parts in `policy_obs`, or else all, without those that only the value function sees."""
        known = list(dict.fromkeys(name for part in self.parts for name in part.names))
        for setting, names in {"critic_obs": critic_obs, "policy_obs": policy_obs}.items():
            if unknown := [name for name in names or () if name not in known]:
                fix = (
                    f"Its parts are {', '.join(known):.200}."
                    if known
                    else "Make it a Dict, to give it parts."
                )
                raise InputError(
                    f"{setting} names {unknown[0]!r:.60}, which the observation lacks."
                    f"{did_you_mean(unknown[0], known)} {fix}"
                )
        offered = [part for part in self.parts if not policy_obs or set(part.names) & set(policy_obs)]
        seen = tuple(part for part in offered if not set(part.names) & set(critic_obs or ()))
        if seen == self.parts:
            return PolicyView(self, None)
        if not seen:
            raise InputError(
                "critic_obs names all of the observation that the policy would see. Leave the policy some "
                "part, or name one in policy_obs."
            )
        parts = self.vectors_first()
        widths = [part.size for part in parts]
        if self.kind == "named":
            widths = [place.stop - place.start for *_, place in self.layout()]
        columns = np.flatnonzero(np.repeat([part in seen for part in parts], widths))
        return PolicyView(replace(self, shape=(len(columns),), parts=seen), columns)

    def non_finite_rows(self, batch: np.ndarray) -> list[int]:
        """Those of a batch of encoded observations that hold NaN or infinity."""
        floats = [batch] if self.dtype == "float32" else []
        if self.kind == "named":
            floats = [
                batch[:, place].copy().view(dtype)
                for _, _, dtype, place in self.layout()
                if dtype == "float32"
            ]
        rows = []
        for numbers in floats:
            finite = np.isfinite(numbers)
            if np.count_nonzero(finite) < finite.size:  # On a small batch this is quicker than `all`.
                rows += np.nonzero(~finite)[0].tolist()
        return rows

    def vectors_first(self) -> list[Part]:
        return sorted(self.parts, key=lambda part: part.image is not None)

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
        if self.kind == "named":
            pieces = [np.ascontiguousarray(part.flatten(raw)).view(np.uint8) for part in self.vectors_first()]
            return np.concatenate(pieces, axis=-1)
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
        return spaces.to_json(self)

    @classmethod
    def from_json(cls, text: str) -> "ObservationSpec":
        def build(table: dict[str, Any]) -> "ObservationSpec":
            parts = (
                Part(**{**part, "image": part.get("image") and build(part["image"])})
                for part in table["parts"]
            )
            return cls(**{**table, "parts": tuple(parts)})

        return build(spaces.from_json(text))


class PolicyView(NamedTuple):
    spec: ObservationSpec
    columns: np.ndarray | None  # where its encoded form lies in that of the whole; None if it is the whole


def _parts(space: Any, path: tuple[str | int, ...]) -> list[Part]:
    name = space_name(space)
    if name in ("Dict", "Tuple"):
        return [part for key, child in spaces.children(space) for part in _parts(child, (*path, key))]
    if name == "Discrete":
        return [Part(path, (), int(space.n), int(space.start))]
    if name == "MultiDiscrete":
        starts = np.broadcast_to(getattr(space, "start", 0), space.shape)  # legacy gym's has none
        return [Part(path, flat(space.shape), sizes=flat(space.nvec), starts=flat(starts))]
    if name not in ("Box", "MultiBinary"):
        where = f" (at {list(path)})" if path else ""
        raise InputError(
            f"A {name} observation space{where} is not supported, since it has no fixed form as numbers. "
            "Wrap the environment so that it gives Box, Discrete, MultiDiscrete or MultiBinary, or a Dict or "
            "Tuple of those."
        )
    if name == "Box" and len(space.shape) > 4:
        raise InputError(f"A Box observation of shape {space.shape} has too many axes: the most is 4.")
    if path and _is_image(space):
        return [Part(path, flat(space.shape), image=ObservationSpec.from_space(space))]
    return [Part(path, flat(space.shape))]


def _is_image(space: Any) -> bool:
    if space_name(space) != "Box" or len(space.shape) < 2:
        return False
    return len(space.shape) > 2 or (space.dtype == np.uint8 and min(space.shape) >= MIN_GREYSCALE_SIDE)


def _brightest(image: Any) -> float:
    """Bounds below 0 or beyond 16 bits are seldom those of the values, so they are not taken."""
    high = float(image.high.max())
    usual = 255 if image.dtype == np.uint8 else 1
    return high if image.low.min() >= 0 and 0 < high < 2**16 and high != usual else 0


def _lacks_a_scale(image: Any) -> bool:
    """Bytes are left out, since pictures do use all of their range."""
    if image.dtype in (np.uint8, np.bool_):
        return False
    return float(image.high.max()) >= min(spaces.type_range(image.dtype.name)[1], 2**16)


def _image_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Channels are taken to be first if that axis is shorter than both others. Stacked frames lead."""
    if len(shape) == 2:
        return (-2, -1)
    stack = (-4,) if len(shape) == 4 else ()
    return (-2, -1, *stack, -3) if shape[-3] < min(shape[-2:]) else (-3, -2, *stack, -1)
