"""The Adam update as one C call, which can first clip the gradient or average it over ranks.

The results are not bit-identical to those of torch's Adam.
"""

import math
from collections.abc import Mapping, Sequence
from ctypes import c_double, c_int, c_int64, c_void_p
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppg_mpi.kernels import library, sums
from ppg_mpi.kernels.encoder import is_plain

WHOLE = 0, 2**62  # WHOLE is a (start, end) range that covers every entry of the flat gradient vector.


class Entry(NamedTuple):
    """One parameter with its gradient and its Adam state."""

    weight: Tensor
    grad: Tensor
    mean: Tensor
    square: Tensor
    step: Tensor
    # `slot` is the shared memory through which this parameter's new values reach the other ranks.
    slot: Tensor | None = None
    group: int = 0
    offset: int = 0  # `offset` is where this parameter's gradient starts in the flat gradient vector.


def _can_step(tensor: Tensor) -> bool:
    return is_plain(tensor, torch.float32) and tensor.is_contiguous()


class AdamCall:
    """A prepared Adam update of some parameters.

    Args:
        entries: The parameters and their state, as contiguous float32 tensors on the CPU.
        share: The range (start, end) of the flat gradient vector whose weights this rank updates.
    """

    def __init__(self, entries: Sequence[Entry], share: tuple[int, int] = WHOLE) -> None:
        numbers: list[int] = []
        self._kept: list[Tensor] = []
        for entry in entries:
            size = entry.weight.numel()
            tensors = [tensor for tensor in entry if isinstance(tensor, Tensor)]
            sizes = [size, size, size, size, 1, size][: len(tensors)]
            if not all(map(_can_step, tensors)) or list(map(Tensor.numel, tensors)) != sizes:
                raise ValueError(
                    "The native Adam needs contiguous float32 tensors of one size on the CPU. "
                    "Use torch's Adam for other tensors."
                )
            if entry.slot is None and share != WHOLE:
                raise ValueError(
                    "Dividing an Adam step among ranks needs a slot in shared memory for every weight. "
                    "Set each Entry's slot, or use share=WHOLE."
                )
            numbers += [size, entry.offset, entry.group, *map(Tensor.data_ptr, tensors), 0][:9]
            self._kept += map(Tensor.detach, tensors)
        self._arguments = len(entries), (c_int64 * len(numbers))(*numbers), *share
        kinds = c_int, c_void_p, c_int64, c_int64
        self._step = library.function("adam_step", None, *kinds, c_void_p, c_double, c_int, c_void_p)
        self._collect = library.function("adam_collect", None, *kinds)

    def step(
        self, groups: Sequence[Mapping[str, Any]], max_norm: float | None, parts: sums.Span | None = None
    ) -> None:
        """Update this rank's share of the weights.

        Args:
            groups: The optimiser's `param_groups`.
            max_norm: The norm to which the gradient is clipped, or None.
            parts: All ranks' gradients, whose mean then replaces the entries' gradients. That mean cannot be
                clipped.
        """
        settings = [float(one) for group in groups for one in (group["lr"], *group["betas"], group["eps"])]
        array = (c_double * len(settings))(*settings)
        self._step(*self._arguments, array, max_norm or math.inf, *(parts.parts if parts else (0, None)))

    def collect(self) -> None:
        """Copy the weights that other ranks updated from the slots. Every entry must have a slot."""
        self._collect(*self._arguments)
