"""Summing one flat tensor over the ranks, through MPI, gloo or nccl."""

import atexit
import socket
import weakref
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ppg_mpi.errors import InputError
from ppg_mpi.parallel.world import World

BACKENDS = ("mpi", "gloo", "nccl")

# All solvers on one World share a process group, because each group opens sockets and starts threads.
_groups: "weakref.WeakKeyDictionary[World, dict[str, Any]]" = weakref.WeakKeyDictionary()
# Destroy torch's process groups before Python shuts down, or a group's thread freeing a tensor aborts it.
atexit.register(_groups.clear)


class Backend:
    """Sums tensors over the ranks. All ranks must construct it together.

    Args:
        name: "mpi", "gloo" or "nccl".
        world: The ranks that take part.
        device: The device of the tensors that will be summed.
    """

    def __init__(self, name: str, world: World, device: torch.device) -> None:
        self.name = name
        self._world = world
        self._pinned = torch.empty(0)
        if name == "nccl":
            _require_a_gpu_each(world, device)
        if name != "mpi":
            groups = _groups.setdefault(world, {})
            if name not in groups:
                groups[name] = _process_group(name, world)

    def sum_in_place(self, flat: Tensor) -> None:
        """Replace `flat` by its sum over the ranks."""
        if self._world.size == 1 and self.name == "mpi":
            return
        if self.name == "nccl" or flat.is_cpu:
            self._sum(flat)
        elif self._world.size > 1:
            if self._pinned.shape != flat.shape:
                self._pinned = torch.empty(flat.shape, dtype=flat.dtype, pin_memory=True)
            self._sum(self._pinned.copy_(flat))
            flat.copy_(self._pinned, non_blocking=True)

    def _sum(self, flat: Tensor) -> None:
        if self.name == "mpi":
            self._world.sum_in_place(flat.numpy())
        else:
            work = _groups[self._world][self.name].allreduce([flat])
            # gloo's threads need this core, so sleep between polls. nccl works on the GPU, so spin at first.
            self._world.wait(work.is_completed, eager_seconds=0.0 if self.name == "gloo" else 0.1)
            work.wait()


def _require_a_gpu_each(world: World, device: torch.device) -> None:
    gpus = world.allgather(
        str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None
    )
    if None in gpus:
        problem = f"rank {gpus.index(None)}'s model is not on a GPU"
    elif len(set(gpus)) < world.size:
        problem = f"{world.size} ranks share {len(set(gpus))} GPU(s)"
    else:
        return
    raise InputError(f"The nccl backend needs a GPU for each rank, but {problem}. Use the mpi backend.")


def _process_group(name: str, world: World) -> Any:
    """Create a process group without registering it, so that the user's default group is unaffected."""
    with world.sharing_errors():
        if not (dist.is_available() and getattr(dist, f"is_{name}_available")()):
            raise InputError(f"torch {torch.__version__} was built without {name}. Use the mpi backend.")
    # The process group's timeout is longer than the World's, whose error message names the rank at fault.
    timeout = timedelta(seconds=2 * (world.timeout or 900) + 60)
    one_host = world.local_size == world.size
    host = "127.0.0.1" if one_host else socket.gethostname()
    port = 0
    if world.rank == 0:
        # The TCPStore takes over a socket that is already open, so that no other job can take its port first.
        listener = socket.create_server((host if one_host else "", 0))
        port = listener.getsockname()[1]
        store = dist.TCPStore(
            host,
            port,
            is_master=True,
            timeout=timeout,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
    host, port = world.broadcast((host, port))
    if world.rank != 0:
        store = dist.TCPStore(host, port, timeout=timeout)
    if name == "nccl":
        return dist.ProcessGroupNCCL(store, world.rank, world.size, dist.ProcessGroupNCCL.Options())
    group = dist.ProcessGroupGloo(store, world.rank, world.size, timeout)
    world.barrier()  # The barrier keeps rank 0's TCPStore alive until every rank has finished using it.
    return group
