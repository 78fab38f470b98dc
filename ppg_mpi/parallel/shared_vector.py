"""The quickest Allreduce, for ranks on one host: each averages its share of everyone's vector where it lies.

The memory is an anonymous file that the others open through /proc. Unlike /dev/shm, that has no size limit of
its own, and nothing of it outlives a killed job. Where it cannot be opened, the ranks send messages instead.
"""

import contextlib
import mmap
import os
import weakref

import torch
from torch import Tensor

from ppg_mpi.kernels import sums
from ppg_mpi.parallel.world import World

Address = tuple[str, int, int]  # A path, and the device and inode that it must lead to.


class SharedVector:
    """`vector` is this rank's own. Making one is not collective."""

    def __init__(self, like: Tensor, world: World) -> None:
        self.vector, self._world = like, world
        self.is_new = world.size > 1  # Then the ranks have yet to `connect`.
        self._address: Address | None = None
        self._mean: sums.SpanMean | None = None
        if (
            1 < world.size == world.local_size
            and hasattr(os, "memfd_create")
            and sums.covers(like)
            and len(like)
        ):
            with contextlib.suppress(OSError):
                descriptor = os.memfd_create("gradient")
                weakref.finalize(self, os.close, descriptor)
                os.posix_fallocate(
                    descriptor, 0, like.nbytes
                )  # Too little memory shows now, and not as SIGBUS.
                status = os.fstat(descriptor)
                address = f"/proc/{os.getpid()}/fd/{descriptor}", status.st_dev, status.st_ino
                self.vector, self._address = _mapped(address), address

    @property
    def is_connected(self) -> bool:
        """The same on every rank."""
        return self._mean is not None

    def connect(self) -> None:
        """Collective."""
        world, vectors = self._world, None
        addresses = world.allgather(self._address)
        if all(addresses):
            with contextlib.suppress(OSError):
                vectors = [
                    self.vector if one == self._address else _mapped(one) for one in filter(None, addresses)
                ]
        self._mean = None
        if all(world.allgather(vectors is not None)) and vectors:
            share = len(self.vector) // world.size
            self._mean = sums.SpanMean(vectors, world.rank * share, (world.rank + 1) * share)
        self.is_new = False

    def mean_in_place(self, counts: list[float]) -> None:
        """Collective, and only straight after another collective, which shows that all vectors are ready."""
        assert self._mean is not None
        self._mean(counts)
        self._world.fence()


def _mapped(address: Address) -> Tensor:
    path, *identity = address
    status = os.stat(path)
    # In another container, that process number is somebody else's.
    if [status.st_dev, status.st_ino] != identity:
        raise FileNotFoundError(path)
    with open(path, "r+b", buffering=0) as file:
        return torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.float32)
