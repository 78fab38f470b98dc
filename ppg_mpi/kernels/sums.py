"""Weighted means of float32 gradients in one pass each. Every vector must be one that `covers` accepts."""

from collections.abc import Sequence
from ctypes import c_double, c_int, c_int64, c_void_p

import torch
from torch import Tensor

from ppg_mpi.kernels import library


def covers(part: Tensor) -> bool:
    return (
        part.is_cpu and part.dtype == torch.float32 and part.is_contiguous() and not library.why_unavailable()
    )


def add(total: Tensor, part: Tensor, count: float, first: bool) -> None:
    """Add `count` times the part to a float64 vector of its size; or if it is the `first`, store that."""
    call = library.function("sum_add", None, c_int64, c_void_p, c_void_p, c_double, c_int)
    call(part.numel(), total.data_ptr(), part.data_ptr(), count, first)


def divide(total: Tensor, count: float, mean: Tensor) -> None:
    call = library.function("sum_divide", None, c_int64, c_void_p, c_double, c_void_p)
    call(mean.numel(), total.data_ptr(), count, mean.data_ptr())


class SpanMean:
    """Replaces one span of each of some vectors by their weighted mean."""

    def __init__(self, parts: Sequence[Tensor], start: int, end: int) -> None:
        if not all(covers(part) and 0 <= start <= end <= part.numel() for part in parts):
            raise ValueError("The span must lie within float32 vectors on the CPU.")
        self._parts, self._counts = parts, (c_double * len(parts))()
        self._arguments = start, end, len(parts), (c_void_p * len(parts))(*map(Tensor.data_ptr, parts))
        self._call = library.function("mean_in_place", None, c_int64, c_int64, c_int, c_void_p, c_void_p)

    def __call__(self, counts: Sequence[float]) -> None:
        self._counts[:] = [*counts]
        self._call(*self._arguments, self._counts)
