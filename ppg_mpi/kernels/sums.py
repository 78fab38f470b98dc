"""Weighted means of float32 gradients in one pass each. Every vector must be one that `covers` accepts."""

from collections.abc import Callable, Sequence
from ctypes import Structure, c_double, c_float, c_int, c_int64, c_void_p

import torch
from torch import Tensor

from ppg_mpi.kernels import library


def covers(part: Tensor) -> bool:
    return _is_floats(part) and not library.why_unavailable()


def _is_floats(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype == torch.float32 and tensor.is_contiguous()


def add(total: Tensor, part: Tensor, count: float, first: bool) -> None:
    """Add `count` times the part to a float64 vector of its size; or if it is the `first`, store that."""
    call = library.function("sum_add", None, c_int64, c_void_p, c_void_p, c_double, c_int)
    call(part.numel(), total.data_ptr(), part.data_ptr(), count, first)


def divide(total: Tensor, count: float, mean: Tensor) -> None:
    call = library.function("sum_divide", None, c_int64, c_void_p, c_double, c_void_p)
    call(mean.numel(), total.data_ptr(), count, mean.data_ptr())


def packer(grads: Sequence[Tensor | None], sizes: Sequence[int], flat: Tensor) -> Callable[[], float] | None:
    """A function that copies these tensors into `flat`, and returns the largest size of a number, or NaN.
    A missing tensor gives -0.0. None unless all are of the kind that C reads.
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
    # The default keeps the tensors alive.
    return lambda kept=(grads, flat): call(len(sizes), *arrays, flat.data_ptr())  # type: ignore[misc]


class _Part(Structure):
    _fields_ = (("mean", c_void_p), ("total", c_void_p), ("count", c_double), ("in_total", c_int64))


class Span:
    """One span of some ranks' vectors. Each has a float32 one for a mean, and a float64 one for a sum."""

    def __init__(self, ranks: Sequence[tuple[Tensor, Tensor]], start: int, end: int) -> None:
        if not all(
            covers(mean) and total.dtype == torch.float64 and 0 <= start <= end <= len(mean) == len(total)
            for mean, total in ranks
        ):
            raise ValueError("The span must lie within float32 and float64 vectors on the CPU.")
        self._kept = ranks
        self._means = [mean[start:end] for mean, _ in ranks]
        self._parts = (_Part * len(ranks))(
            *(_Part(mean.data_ptr(), total.data_ptr()) for mean, total in ranks)
        )
        self.parts = len(ranks), self._parts  # as C takes them
        self._arguments = (start, end, *self.parts)
        kinds = (c_int64, c_int64, c_int, c_void_p)
        self._mean = library.function("span_mean", None, *kinds)
        self._sum = library.function("span_sum", None, *kinds, c_void_p)

    def weigh(self, ranks: Sequence[tuple[float, bool]]) -> None:
        """Say how many samples each rank has, and whether they are in its sum."""
        for part, own in zip(self._parts, ranks, strict=True):
            part.count, part.in_total = own

    def mean_in_place(self) -> None:
        self._mean(*self._arguments)

    def sum_into(self, total: Tensor) -> None:
        """`total` must be a float64 vector of the span's length."""
        self._sum(*self._arguments, total.data_ptr())

    def copy_from(self, rank: int) -> None:
        for mean in self._means[:rank] + self._means[rank + 1 :]:
            mean.copy_(self._means[rank])
