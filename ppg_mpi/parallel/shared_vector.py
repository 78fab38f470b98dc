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
    """This rank's `vector`, in memory that the host's other ranks can map. Making one is not collective."""

    def __init__(self, like: Tensor, world: World) -> None:
        self.vector, self._world = like, world
        self.is_new = world.size > 1  # True until the ranks have called `connect`.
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
                # Reserved now, so that a lack of memory is an OSError here and not a SIGBUS later.
                os.posix_fallocate(descriptor, 0, like.nbytes)
                status = os.fstat(descriptor)
                address = f"/proc/{os.getpid()}/fd/{descriptor}", status.st_dev, status.st_ino
                self.vector, self._address = _mapped(address), address

    @property
    def is_connected(self) -> bool:
        """Whether all ranks could map all vectors. Every rank gets the same answer."""
        return self._mean is not None

    def connect(self) -> None:
        """Map the other ranks' vectors, if every rank can. Collective."""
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
        """Replace every rank's vector by their mean, weighted by `counts`. Collective.

        Call it straight after another collective, which proves that every rank has filled its vector.
        """
        assert self._mean is not None
        self._mean(counts)
        self._world.fence()


def _mapped(address: Address) -> Tensor:
    path, *identity = address
    status = os.stat(path)
    # If the ranks are in different containers, the path's process id may be another program's.
    if [status.st_dev, status.st_ino] != identity:
        raise FileNotFoundError(path)
    with open(path, "r+b", buffering=0) as file:
        return torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.float32)
