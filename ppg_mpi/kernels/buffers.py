"""Memory for the kernels, reused because the page faults of a fresh buffer cost more than filling it."""

import contextlib
import weakref

import numpy as np
import torch
from torch import Tensor

_ALIGNMENT = 64
_LARGEST_KEPT = 512 * 2**20


def aligned_zeros(size: int) -> np.ndarray:
    """`size` bytes that start on a cache line."""
    # Unlike np.zeros, np.full asks for huge pages in every numpy version.
    spare = np.full(size + _ALIGNMENT, 0, np.uint8)
    start = -spare.ctypes.data % _ALIGNMENT
    return spare[start : start + size]


class BufferPool:
    """Lends buffers that hold zeros, apart from what earlier borrowers from this pool wrote."""

    def __init__(self) -> None:
        self._free: list[np.ndarray] = []

    def borrow(self, size: int) -> Tensor:
        """At least `size` bytes, which return to the pool when the tensor's storage is freed."""
        buffer = None
        with contextlib.suppress(IndexError):
            buffer = self._free.pop()
        if buffer is None or len(buffer) < size:
            buffer = aligned_zeros(size)
        loan = buffer[:]
        if len(buffer) <= _LARGEST_KEPT:
            weakref.finalize(loan, self._free.append, buffer)
        return torch.from_numpy(loan)
