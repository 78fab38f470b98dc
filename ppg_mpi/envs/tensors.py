"""Torch versions of `ObservationSpec.encode` and `ActionSpec.decode`, for simulators and for export."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ppg_mpi.envs.actions import ActionSpec
from ppg_mpi.envs.observations import ObservationSpec, Part


def encode_part(spec: ObservationSpec, part: Part, raw: Tensor) -> Tensor:
    """Encode a batch of one observation part, as (N, H, W, C) images or as (N, part.size) floats."""
    image = spec if spec.kind == "image" else part.image
    if image:
        axes = (raw.ndim + axis for axis in image.axes or (-3, -2, -1))
        return raw.permute(0, *axes).reshape(-1, *image.shape).to(getattr(torch, image.dtype))
    flat = raw.reshape(-1, math.prod(part.shape))
    if not (part.choices or part.sizes):
        return flat.float()
    components, options = zip(*part.options, strict=True)
    component = _constant(components, raw.device, torch.int64)
    option = _constant(options, raw.device, torch.int64)
    return (flat[:, component] == option).float()


def encode(spec: ObservationSpec, raw: Any, count: int, device: torch.device) -> Tensor:
    """Encode a batch of `count` observations as a new (count, *spec.shape) tensor."""
    pieces = []
    for part in spec.vectors_first():
        value = part.find(raw)
        where = f" at {list(part.path)}" if part.path else ""
        require_on(device, value, where)
        # Also accept the shape (N, 1), which Isaac Lab gives a batch of Discrete observations.
        if value.shape != (count, *part.shape) and not (part.choices and value.shape == (count, 1)):
            raise ValueError(
                f"The observations' shape{where} is {tuple(value.shape)}, not {(count, *part.shape)}."
            )
        piece = encode_part(spec, part, value.detach())
        pieces.append(piece.reshape(-1).view(torch.uint8).view(count, -1) if spec.kind == "named" else piece)
    return torch.cat(pieces, 1).contiguous()


def require_on(device: torch.device, value: Any, where: str = "") -> None:
    """Raise ValueError unless `value` is a tensor on `device`. `where` locates the value in the message."""
    if not isinstance(value, Tensor) or value.device != device:
        found = f"a tensor on {value.device}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
        raise ValueError(
            f"The simulator returned {found}{where}, where a tensor on the simulator's device, {device}, is "
            "expected."
        )


def is_finite(spec: ObservationSpec, rows: Tensor) -> bool:
    """Quickly check that encoded observations are finite. The result is also False if their sum overflows."""
    floats = [rows] if spec.dtype == "float32" else []
    if spec.kind == "named":
        places = (place for _, _, dtype, place in spec.layout() if dtype == "float32")
        floats = [rows[:, place].clone().reshape(-1).view(torch.float32) for place in places]
    return all(math.isfinite(one.sum()) for one in floats)


def decode(spec: ActionSpec, action: Tensor) -> Any:
    """Convert a batch of the model's actions to new tensors in the environment's form."""
    flat = action.unsqueeze(1) if spec.kind == "discrete" else action
    return _decode(spec, flat[:, : len(spec.choices)], flat[:, len(spec.choices) :])


def _decode(spec: ActionSpec, indices: Tensor, numbers: Tensor) -> Any:
    if spec.parts:
        own_indices = indices.split([len(part.choices) for part in spec.parts], 1)
        own_numbers = numbers.split([part.numbers for part in spec.parts], 1)
        values = map(_decode, spec.parts, own_indices, own_numbers)
        return dict(zip(spec.keys, values, strict=True)) if spec.kind == "dict" else tuple(values)
    if spec.kind != "box":
        value = indices.long() + _constant(spec.low, indices.device, torch.int64)
    else:
        low = _constant(spec.low, numbers.device, torch.float32)
        high = _constant(spec.high, numbers.device, torch.float32)
        value = numbers.clamp(low, high)
        value = value if spec.dtype.startswith("float") else value.round().long()
    return value.reshape(-1, *spec.shape)


def _constant(values: tuple[float, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
    """Return the values as a tensor, cached so that they are sent to the device only once.

    An export traces with fake tensors, which must not get into the cache.
    """
    if torch.compiler.is_compiling():
        return torch.tensor(values, dtype=dtype, device=device)
    return _kept_constant(values, device, dtype)


@functools.lru_cache(maxsize=256)
def _kept_constant(values: tuple[float, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
    return torch.tensor(values, dtype=dtype, device=device)


def leaves(tree: Any) -> list[Any]:
    """Return the values inside nested mappings and tuples, in order. A TensorDict counts as a mapping."""
    if isinstance(tree, Mapping | tuple):
        return [
            leaf for one in (tree.values() if isinstance(tree, Mapping) else tree) for leaf in leaves(one)
        ]
    return [tree]
