"""Memory that the ranks of one host share.

It is an anonymous file that the others open through /proc. Unlike /dev/shm, that has no size limit of its
own, and nothing of it outlives a killed job. Where it cannot be opened, the ranks send messages instead.
"""

import contextlib
import mmap
import os
import weakref

import torch
from torch import Tensor

from ppg_mpi.parallel.world import World

Address = tuple[str, int, int]  # A path, and the device and inode that it must lead to.


class HostMemory:
    """This rank's `own` bytes, which are None if the system has none to share. Making it is not collective.

    The first `reserved` bytes can be used at once. The rest take no memory until `reserve` is called.
    """

    def __init__(self, size: int, reserved: int) -> None:
        self.own: Tensor | None = None
        self._address: Address | None = None
        if size and hasattr(os, "memfd_create"):
            with contextlib.suppress(OSError):
                self._descriptor = os.memfd_create("ppg_mpi")
                weakref.finalize(self, os.close, self._descriptor)
                os.ftruncate(self._descriptor, size)
                self.reserve(reserved)
                status = os.fstat(self._descriptor)
                address = f"/proc/{os.getpid()}/fd/{self._descriptor}", status.st_dev, status.st_ino
                self.own = _mapped(address)
                self._address = address

    def reserve(self, size: int) -> None:
        """Makes a lack of memory an OSError here, and not a SIGBUS later."""
        if size:
            os.posix_fallocate(self._descriptor, 0, size)

    def connect(self, world: World) -> list[Tensor]:
        """The bytes of each rank on this host; or none, unless every host can share them. Collective."""
        addresses = world.allgather(self._address)
        blocks = []
        if all(addresses):
            with contextlib.suppress(OSError):
                blocks = [
                    _mapped(one) for rank, one in enumerate(addresses) if one and rank in world.local_ranks
                ]
        return blocks if all(world.allgather(bool(blocks))) else []


def _mapped(address: Address) -> Tensor:
    path, *identity = address
    status = os.stat(path)
    # If the ranks are in different containers, the path's process id may be another program's.
    if [status.st_dev, status.st_ino] != identity:
        raise FileNotFoundError(path)
    with open(path, "r+b", buffering=0) as file:
        return torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8)
