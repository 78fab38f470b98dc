"""Sample-weighted sums and means of float32 gradients in C. `covers` must accept every float32 vector."""

from collections.abc import Callable, Sequence
from ctypes import Structure, c_double, c_float, c_int, c_int64, c_void_p

import torch
from torch import Tensor

from ppg_mpi.kernels import library


def covers(part: Tensor) -> bool:
    """Return whether the library is available and `part` is a contiguous float32 tensor on the CPU."""
    return _is_floats(part) and not library.why_unavailable()


def _is_floats(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype == torch.float32 and tensor.is_contiguous()


def add(total: Tensor, part: Tensor, count: float, first: bool) -> None:
    """Add `count * part` to the float64 vector `total`. If `first`, overwrite `total` instead."""
    call = library.function("sum_add", None, c_int64, c_void_p, c_void_p, c_double, c_int)
    call(part.numel(), total.data_ptr(), part.data_ptr(), count, first)


def divide(total: Tensor, count: float, mean: Tensor) -> None:
    """Write `total / count` to the float32 vector `mean`."""
    call = library.function("sum_divide", None, c_int64, c_void_p, c_double, c_void_p)
    call(mean.numel(), total.data_ptr(), count, mean.data_ptr())


def packer(grads: Sequence[Tensor | None], sizes: Sequence[int], flat: Tensor) -> Callable[[], float] | None:
    """Return a function that concatenates `grads` into `flat`, or None if C cannot read one of them.

    The function returns the largest absolute value that it copied, or NaN if there was one. For a gradient
    that is None, it writes `sizes[i]` entries of -0.0.
    """
    addresses = []
    for grad, size in zip(grads, sizes, strict=True):
        if grad is not None and not (
            type(grad) is Tensor and not grad.is_sparse and _is_floats(grad) and grad.numel() == size
        ):
            return None
        addresses.append(grad if grad is None else grad.data_ptr())
    call = library.function("pack", c_float, c_int, c_void_p, c_void_p, c_void_p)
    arrays = (c_int64 * len(sizes))(*sizes), (c_void_p * len(sizes))(*addresses)
    # The lambda's default argument keeps alive the tensors whose addresses the C call uses.
    return lambda kept=(grads, flat): call(len(sizes), *arrays, flat.data_ptr())  # type: ignore[misc]


class _Part(Structure):
    _fields_ = (("mean", c_void_p), ("total", c_void_p), ("count", c_double), ("in_total", c_int64))


class Span:
    """The range [start, end) of several ranks' gradient vectors.

    `ranks` has two vectors for each rank: a float32 one that can hold a mean, and a float64 one that can hold
    a sum.
    """

    def __init__(self, ranks: Sequence[tuple[Tensor, Tensor]], start: int, end: int) -> None:
        if not all(
            covers(mean) and total.dtype == torch.float64 and 0 <= start <= end <= len(mean) == len(total)
            for mean, total in ranks
        ):
            raise ValueError(
                "The span to average must lie within each rank's float32 gradient and float64 "
                "sum, on the CPU."
            )
        self._kept = ranks
        self._means = [mean[start:end] for mean, _ in ranks]
        self._parts = (_Part * len(ranks))(
            *(_Part(mean.data_ptr(), total.data_ptr()) for mean, total in ranks)
        )
        # `parts` is (number of ranks, array of their vectors' addresses), as the C functions take them.
        self.parts = len(ranks), self._parts
        self._arguments = (start, end, *self.parts)
        kinds = (c_int64, c_int64, c_int, c_void_p)
        self._mean = library.function("span_mean", None, *kinds)
        self._sum = library.function("span_sum", None, *kinds, c_void_p)

    def weigh(self, ranks: Sequence[tuple[float, bool]]) -> None:
        """Set each rank's sample count, and whether its gradient is in its float64 sum."""
        for part, own in zip(self._parts, ranks, strict=True):
            part.count, part.in_total = own

    def mean_in_place(self) -> None:
        """Overwrite this range of every rank's float32 vector with the weighted mean of all ranks."""
        self._mean(*self._arguments)

    def sum_into(self, total: Tensor) -> None:
        """Write the weighted sum over the ranks to `total`, a float64 vector of length `end - start`."""
        self._sum(*self._arguments, total.data_ptr())

    def copy_from(self, rank: int) -> None:
        """Copy this range of one rank's float32 vector to all the other ranks' vectors."""
        for mean in self._means[:rank] + self._means[rank + 1 :]:
            mean.copy_(self._means[rank])
