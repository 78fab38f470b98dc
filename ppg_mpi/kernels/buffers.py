"""Reusable memory for the kernels. The page faults of a fresh buffer cost more than filling it does."""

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
    """Return `size` zero bytes, aligned to a cache line, or to a huge page if the buffer is large."""
    alignment = _HUGE_PAGE if size >= _HUGE_PAGE / 2 else _CACHE_LINE
    # `np.empty` asks for huge pages from 4 MB on. The padding for alignment is never written,
    # so it takes no memory.
    spare = np.empty(size + 2 * alignment, np.uint8)
    start = -spare.ctypes.data % alignment
    spare[start : start + size] = 0
    return spare[start : start + size]


class Buffer(NamedTuple):
    """A byte array from a BufferPool, with its address."""

    array: np.ndarray
    address: int  # The array's address is stored, because NumPy takes microseconds to look it up.


class BufferPool:
    """Lends out byte buffers. A new one holds zeros, and a reused one holds what its last user wrote."""

    def __init__(self) -> None:
        self._free: list[Buffer] = []

    def borrow(self, size: int) -> Tensor:
        """Return a uint8 tensor of at least `size` bytes, which goes back to the pool when its storage is
        freed.
        """
        buffer = self.take(size)
        loan = buffer.array[:]
        weakref.finalize(loan, self.give_back, buffer)
        return torch.from_numpy(loan)

    def take(self, size: int) -> Buffer:
        """Return a buffer of at least `size` bytes. This is faster than `borrow`, but needs a `give_back`."""
        with contextlib.suppress(IndexError):
            if len((buffer := self._free.pop()).array) >= size:
                return buffer
        array = aligned_zeros(size)
        return Buffer(array, array.ctypes.data)

    def give_back(self, buffer: Buffer) -> None:
        """Return a buffer to the pool, unless it is too large to keep."""
        if len(buffer.array) <= _LARGEST_KEPT:
            self._free.append(buffer)
