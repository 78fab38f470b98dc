"""Memory that the ranks of one host share.

The memory is an anonymous file that the other ranks open through /proc. Unlike /dev/shm, such a file has no
size limit of its own, and a killed job leaves nothing behind. If it cannot be opened, the ranks fall back to
MPI messages.
"""

import contextlib
import mmap
import os
import weakref

import torch
from torch import Tensor

from ppg_mpi.parallel.world import World

# An Address is a shared-memory file's path, with the device and inode numbers that identify it.
Address = tuple[str, int, int]


class HostMemory:
    """A block of memory that the other ranks on this host can map. A rank can construct one on its own.

    Args:
        size: The size of the block, in bytes.
        reserved: How many bytes to allocate now. The rest take no memory until `reserve` is called.

    Attributes:
        own: The block as a uint8 tensor, or None if the system cannot share memory.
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
        """Allocate the first `size` bytes, so that lack of memory raises OSError now, not SIGBUS later."""
        if size:
            os.posix_fallocate(self._descriptor, 0, size)

    def connect(self, world: World) -> list[Tensor]:
        """Map the blocks of all ranks on this host. All ranks must call this together.

        Returns:
            One uint8 tensor per local rank, or an empty list if any rank of the job cannot share memory.
        """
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
    # The file's identity is checked because its path holds a process id, which in another container
    # may be another program's.
    if [status.st_dev, status.st_ino] != identity:
        raise FileNotFoundError(path)
    with open(path, "r+b", buffering=0) as file:
        return torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8)
