"""Memory for the kernels, reused because the page faults of a fresh buffer cost more than filling it."""

import contextlib
import weakref
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_CACHE_LINE = 64
_HUGE_PAGE = 2**21
_LARGEST_KEPT = 512 * 2**20


def aligned_zeros(size: int) -> np.ndarray:
    """`size` bytes that start on a cache line; or, if they are many, that lie in whole huge pages."""
    alignment = _HUGE_PAGE if size >= _HUGE_PAGE / 2 else _CACHE_LINE
    # From 4 MB on, np.empty asks the system for huge pages. What is never written takes no memory.
    spare = np.empty(size + 2 * alignment, np.uint8)
    start = -spare.ctypes.data % alignment
    spare[start : start + size] = 0
    return spare[start : start + size]


class Buffer(NamedTuple):
    array: np.ndarray
    address: int  # NumPy takes microseconds to give it.


class BufferPool:
    """Lends buffers that hold zeros, apart from what earlier borrowers from this pool wrote."""

    def __init__(self) -> None:
        self._free: list[Buffer] = []

    def borrow(self, size: int) -> Tensor:
        """At least `size` bytes, which return to the pool when the tensor's storage is freed."""
        buffer = self.take(size)
        loan = buffer.array[:]
        weakref.finalize(loan, self.give_back, buffer)
        return torch.from_numpy(loan)

    def take(self, size: int) -> Buffer:
        """The same more quickly, for a caller that gives it back itself."""
        with contextlib.suppress(IndexError):
            if len((buffer := self._free.pop()).array) >= size:
                return buffer
        array = aligned_zeros(size)
        return Buffer(array, array.ctypes.data)

    def give_back(self, buffer: Buffer) -> None:
        if len(buffer.array) <= _LARGEST_KEPT:
            self._free.append(buffer)
