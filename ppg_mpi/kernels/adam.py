"""Adam's step as one native call, with the clipping or the mean before it. It rounds unlike torch's."""

import math
from collections.abc import Mapping, Sequence
from ctypes import c_double, c_int, c_int64, c_void_p
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppg_mpi.kernels import library, sums
from ppg_mpi.kernels.encoder import is_plain

WHOLE = 0, 2**62  # as a share


class Entry(NamedTuple):
    weight: Tensor
    grad: Tensor
    mean: Tensor
    square: Tensor
    step: Tensor
    slot: Tensor | None = None  # gets the new weights, for the ranks that have other shares
    group: int = 0
    offset: int = 0  # of the gradient in the flat vector


def _can_step(tensor: Tensor) -> bool:
    return is_plain(tensor, torch.float32) and tensor.is_contiguous()


class AdamCall:
    """Steps the numbers of these entries that lie in one share of the flat vector."""

    def __init__(self, entries: Sequence[Entry], share: tuple[int, int] = WHOLE) -> None:
        numbers: list[int] = []
        self._kept: list[Tensor] = []
        for entry in entries:
            size = entry.weight.numel()
            tensors = [tensor for tensor in entry if isinstance(tensor, Tensor)]
            sizes = [size, size, size, size, 1, size][: len(tensors)]
            if not all(map(_can_step, tensors)) or list(map(Tensor.numel, tensors)) != sizes:
                raise ValueError("The native Adam needs contiguous float32 tensors of one size on the CPU.")
            if entry.slot is None and share != WHOLE:
                raise ValueError("A share of the step needs a slot for every weight.")
            numbers += [size, entry.offset, entry.group, *map(Tensor.data_ptr, tensors), 0][:9]
            self._kept += map(Tensor.detach, tensors)
        self._arguments = len(entries), (c_int64 * len(numbers))(*numbers), *share
        kinds = c_int, c_void_p, c_int64, c_int64
        self._step = library.function("adam_step", None, *kinds, c_void_p, c_double, c_int, c_void_p)
        self._collect = library.function("adam_collect", None, *kinds)

    def step(
        self, groups: Sequence[Mapping[str, Any]], max_norm: float | None, parts: sums.Span | None = None
    ) -> None:
        """With `parts`, their mean takes the place of the entries' gradients, and cannot be clipped."""
        settings = [float(one) for group in groups for one in (group["lr"], *group["betas"], group["eps"])]
        array = (c_double * len(settings))(*settings)
        self._step(*self._arguments, array, max_norm or math.inf, *(parts.parts if parts else (0, None)))

    def collect(self) -> None:
        """Take the other shares' weights from the slots, which every entry must have."""
        self._collect(*self._arguments)
