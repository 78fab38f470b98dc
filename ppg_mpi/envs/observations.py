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

# A 2-D uint8 observation is a greyscale image only if both sides are at least this long. Otherwise it is a
# stack of vectors, such as Atari's RAM.
MIN_GREYSCALE_SIDE = 16
FEW_CHANNELS = 4  # An image with at most this many channels is reordered one channel at a time.
# Observation groups whose names begin with these words are for the critic, and hidden from the policy.
CRITICS_GROUPS = ("critic", "privileged")


@dataclass(frozen=True)
class Part:
    """One Box, Discrete, MultiDiscrete or MultiBinary in an observation."""

    # The Dict keys and Tuple indices that lead from the whole observation to this part of it.
    path: tuple[str | int, ...]
    shape: tuple[int, ...]
    # The number of values if this part of the observation is a Discrete space, and otherwise 0.
    choices: int = 0
    start: int = 0  # The lowest value, if this part of the observation is a Discrete space.
    # Each component's number of values and lowest value, if this part of the observation is a MultiDiscrete.
    sizes: tuple[int, ...] = field(default=(), metadata={"optional": True})
    starts: tuple[int, ...] = field(default=(), metadata={"optional": True})
    # The image's own ObservationSpec, if this part is an image inside a Dict or Tuple observation.
    image: "ObservationSpec | None" = field(default=None, metadata={"optional": True})

    @property
    def name(self) -> str:
        """The part's keys, joined by "/"."""
        return "/".join(map(str, self.path))

    @property
    def names(self) -> list[str]:
        """The part's own name, and the name of each Dict or Tuple that contains it."""
        return ["/".join(map(str, self.path[: depth + 1])) for depth in range(len(self.path))]

    @property
    def size(self) -> int:
        """The length of the vector that `flatten` makes from one observation."""
        return self.choices or sum(self.sizes) or math.prod(self.shape)

    @property
    def options(self) -> list[tuple[int, int]]:
        """The (component, value) that each entry of the one-hot encoding stands for.

        Empty if the part is not discrete.
        """
        sizes = self.sizes or (self.choices,)
        starts = self.starts or (self.start,)
        return [(at, start + offset) for at, start in enumerate(starts) for offset in range(sizes[at])]

    def find(self, raw: Any) -> Any:
        """Return this part of an observation or a batch, unconverted."""
        try:
            for key in self.path:
                raw = raw[key]
        except (LookupError, TypeError):
            raise ValueError(
                f"The observation has no entry {list(self.path)}. Give an observation with the structure of "
                "the observation space."
            ) from None
        return raw

    def read(self, raw: Any) -> np.ndarray:
        """Return this part of an observation or a batch as an array, after checking its shape and dtype."""
        value = as_array(self.find(raw))
        batch_axes = value.ndim - len(self.shape)
        if batch_axes not in (0, 1) or value.shape[batch_axes:] != self.shape:
            where = f" at {list(self.path)}" if self.path else ""
            raise ValueError(
                f"Expected an observation of shape {self.shape}{where}, or a batch, not {value.shape}. Make "
                "the observation match the observation space."
            )
        if value.dtype.kind not in "biuf":
            raise ValueError(
                f"Expected an observation made of numbers, not of {value.dtype}. Convert it to a numeric "
                "array."
            )
        return value

    def flatten(self, raw: Any) -> np.ndarray:
        """Return this part as a float32 vector, or a batch of them.

        Discrete values are one-hot encoded, and an image keeps its encoded dtype.
        """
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
            raise ValueError(
                f"Expected whole numbers {ranges:.200} as observation, not {value}. Keep the observation "
                "within its space."
            )
        return one_hot.astype(np.float32)


@dataclass(frozen=True)
class ObservationSpec:
    """What the model sees, an (H, W, C) image or a (D,) vector, and how to make that from an observation.

    A Dict or Tuple that holds an image has the kind "named". It is encoded as one row of bytes, so that the
    code between the environment and the model need not know its parts. The row holds all other parts as one
    float32 vector, followed by each image.

    Attributes:
        kind: "image", "vector" or "named".
        shape: The shape of one encoded observation.
        dtype: "uint8" for images of bytes and for named observations, and otherwise "float32".
        parts: The parts of the environment's space. Empty if observations already have the encoded form.
        axes: The axes of the environment's image, counted from the end, in the order height, width, the rest.
        brightest: An image's largest value, if its space declares one other than 255 for bytes or 1 for other
            dtypes. Otherwise 0.
        lacks_a_scale: Whether an image's upper bound is too large to say anything about its values, such as
            infinity or the largest number of its dtype.
        is_of_a_simulator: Whether the observation comes from a batched simulator. This is set only if there
            is a group named "actor", which a simulator means for the policy.
    """

    kind: Literal["image", "vector", "named"]
    shape: tuple[int, ...]
    dtype: str
    parts: tuple[Part, ...] = ()
    axes: tuple[int, ...] = ()
    brightest: float = field(default=0, compare=False, metadata={"optional": True})
    lacks_a_scale: bool = field(default=False, compare=False, metadata={"optional": True})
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
                raise InputError(
                    f"Two parts of the observation space {space} get the same name when their keys are "
                    "joined by /. Rename one."
                )
            return cls("named", (4 * size + sum(image.bytes for image in images),), "uint8", parts)
        if not size:
            raise InputError(f"The observation space {space} is empty. Give it at least one component.")
        return cls("vector", (size,), "float32", parts)

    @property
    def bytes(self) -> int:
        """The size of one encoded observation in bytes."""
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    @property
    def vector_size(self) -> int:
        """The number of entries in an encoded observation that do not belong to an image."""
        if self.kind == "named":
            return sum(part.size for part in self.parts if not part.image)
        return self.shape[0] if self.kind == "vector" else 0

    def layout(self) -> list[tuple[str, tuple[int, ...], str, slice]]:
        """Return the name, shape, dtype and byte range of each part in the row of a named observation."""
        places = []
        start = 0
        for part in self.vectors_first():
            form = part.image or ObservationSpec("vector", (part.size,), "float32")
            end = start + form.bytes
            places.append((part.name, form.shape, form.dtype, slice(start, end)))
            start = end
        return places

    def groups_for_the_policy(self) -> list[str] | None:
        """Return the top-level groups that the policy should see, or None for all.

        The choice follows the groups' names, by the conventions of Isaac Lab, mjlab and rsl_rl.
        """
        groups = list(dict.fromkeys(str(part.path[0]) for part in self.parts if part.path))
        others = [name for name in groups if not name.startswith(CRITICS_GROUPS)]
        # An observation key "actor" means the policy's input only in a simulator or beside a critic's group.
        # Elsewhere it may name something in the game.
        has_roles = self.is_of_a_simulator or others != groups
        own = [name for name in groups if name == "policy" or (name == "actor" and has_roles)]
        return own or (others if others != groups else None)

    def for_policy(
        self, critic_obs: Collection[str] | None, policy_obs: Collection[str] | None = None
    ) -> "PolicyView":
        """Return the part of the observation that the policy sees.

        Args:
            critic_obs: The names of the parts that only the value function sees.
            policy_obs: The names of the parts to offer to the policy, or None for all.
        """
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
        """Return the indices of the rows, in a batch of encoded observations, that hold NaN or infinity."""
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
            # On a small batch, `np.count_nonzero` is quicker than `finite.all()`.
            if np.count_nonzero(finite) < finite.size:
                rows += np.nonzero(~finite)[0].tolist()
        return rows

    def vectors_first(self) -> list[Part]:
        """Return the parts in the order of their encoding, in which images come last."""
        return sorted(self.parts, key=lambda part: part.image is not None)

    def encode(self, raw: Any) -> np.ndarray:
        """Convert one observation or a batch from the environment's form to the model's.

        Args:
            raw: One observation, a list of observations, or a batch as Gymnasium's vector environments return
                it.

        Returns:
            An array of `shape`, or (N, *shape) for a batch. It may share memory with `raw`.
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
        if not image.flags.c_contiguous and image.shape[-1] <= FEW_CHANNELS:
            # numpy's own copy would loop over each pixel's channels, which takes several times as long.
            interleaved = np.empty(image.shape, self.dtype)
            for channel in range(image.shape[-1]):
                interleaved[..., channel] = image[..., channel]
            image = interleaved
        return np.ascontiguousarray(image, self.dtype).reshape(*batch, *self.shape)

    def to_json(self) -> str:
        """Serialise the spec, for storing with a policy."""
        return spaces.to_json(self)

    @classmethod
    def from_json(cls, text: str) -> "ObservationSpec":
        """Rebuild a spec from the result of `to_json`."""

        def build(table: dict[str, Any]) -> "ObservationSpec":
            parts = (
                Part(**{**part, "image": part.get("image") and build(part["image"])})
                for part in table["parts"]
            )
            return cls(**{**table, "parts": tuple(parts)})

        return build(spaces.from_json(text))


class PolicyView(NamedTuple):
    """The part of an observation that the policy sees."""

    spec: ObservationSpec
    # The indices of the policy's input within the encoded observation, or None if the policy sees all of it.
    columns: np.ndarray | None


def _parts(space: Any, path: tuple[str | int, ...]) -> list[Part]:
    name = space_name(space)
    if name in ("Dict", "Tuple"):
        return [part for key, child in spaces.children(space) for part in _parts(child, (*path, key))]
    if name == "Discrete":
        return [Part(path, (), int(space.n), int(space.start))]
    if name == "MultiDiscrete":
        # Legacy gym's MultiDiscrete has no `start`, and always begins at 0.
        starts = np.broadcast_to(getattr(space, "start", 0), space.shape)
        return [Part(path, flat(space.shape), sizes=flat(space.nvec), starts=flat(starts))]
    if name not in ("Box", "MultiBinary"):
        where = f" (at {list(path)})" if path else ""
        raise InputError(
            f"A {name} observation space{where} is not supported, since it has no fixed form as numbers. "
            "Wrap the environment so that it gives Box, Discrete, MultiDiscrete or MultiBinary, or a Dict or "
            "Tuple of those."
        )
    if name == "Box" and len(space.shape) > 4:
        raise InputError(
            f"A Box observation of shape {space.shape} has too many axes: the most is 4. "
            "Reshape it in a wrapper."
        )
    if path and _is_image(space):
        return [Part(path, flat(space.shape), image=ObservationSpec.from_space(space))]
    return [Part(path, flat(space.shape))]


def _is_image(space: Any) -> bool:
    if space_name(space) != "Box" or len(space.shape) < 2:
        return False
    return len(space.shape) > 2 or (space.dtype == np.uint8 and min(space.shape) >= MIN_GREYSCALE_SIDE)


def _brightest(image: Any) -> float:
    """Return an image space's upper bound, or 0 if it is the usual one or is not credible.

    Bounds below 0 or beyond 16 bits seldom describe the actual values.
    """
    high = float(image.high.max())
    usual = 255 if image.dtype == np.uint8 else 1
    return high if image.low.min() >= 0 and 0 < high < 2**16 and high != usual else 0


def _lacks_a_scale(image: Any) -> bool:
    """Whether an image's upper bound is too large to be its scale.

    Images of bytes do use their whole range.
    """
    if image.dtype in (np.uint8, np.bool_):
        return False
    return float(image.high.max()) >= min(spaces.type_range(image.dtype.name)[1], 2**16)


def _image_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return an image's axes in the order height, width, stacked frames, channels.

    The channels are taken to come first if that axis is shorter than both others. In an array of four axes,
    the first holds stacked frames.
    """
    if len(shape) == 2:
        return (-2, -1)
    stack = (-4,) if len(shape) == 4 else ()
    return (-2, -1, *stack, -3) if shape[-3] < min(shape[-2:]) else (-3, -2, *stack, -1)
