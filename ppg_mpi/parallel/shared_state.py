"""Keeps an optimiser's state in memory that a host's ranks share.

Each rank can then update only some of the parameters, and still save the complete state.
"""

from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor

from ppg_mpi.parallel.host_memory import HostMemory
from ppg_mpi.parallel.world import World


class SharedState:
    """Moves an optimiser's state tensors into shared memory, and back.

    Args:
        optimizer: An optimiser that keeps each parameter's state in tensors and changes them in place.
        world: The ranks of the job.
        private: The keys of the state that stay in each rank's own memory.

    Attributes:
        slots: For each parameter whose state is shared, a shared buffer through which the rank that updates
            the parameter passes its new values to the others.
    """

    def __init__(self, optimizer: Any, world: World, private: Collection[str] = ()) -> None:
        self._optimizer = optimizer
        self._world = world
        self._private = private
        self._is_possible = world.size > len(world.hosts)
        self.slots: dict[Tensor, Tensor] = {}
        self._taken: list[Tensor] = []

    def tensors(self) -> list[Tensor]:
        """Return all of the optimiser's state tensors."""
        return [tensor for kept in self._optimizer.state.values() for tensor in kept.values()]

    def is_outdated(self) -> bool:
        """Return whether any shared state tensor has been replaced or removed, as by loading a checkpoint."""
        return not set(map(id, self.tensors())).issuperset(map(id, self._taken))

    def take_in(self, weights: Iterable[Tensor]) -> list[Tensor]:
        """Move the state of `weights` into shared memory.

        All ranks must call this together, with equal state.

        Returns:
            The parameters whose state was moved. One that has no state yet is left for a later call.
        """
        state = self._optimizer.state
        is_first = self._world.local_rank == 0
        new = [w for w in weights if self._is_possible and w not in self.slots and state.get(w) and w.is_cpu]
        if not new:
            return []
        keys = {weight: [key for key in state[weight] if key not in self._private] for weight in new}
        tensors = [tensor for w in new for tensor in (w.detach(), *map(state[w].get, keys[w]))]
        size = sum(map(_padded_bytes, tensors))
        memory = HostMemory(size, size if is_first else 0)
        if is_first and memory.own is not None:
            torch._foreach_copy_(_laid_out(tensors, memory.own), tensors)
        blocks = memory.connect(self._world)
        self._is_possible = bool(blocks)
        if not blocks:
            self.release()
            return []
        shared = iter(_laid_out(tensors, blocks[0]))
        for weight in new:
            self.slots[weight] = next(shared)
            state[weight].update({key: next(shared) for key in keys[weight]})
            self._taken += state[weight].values()
        return new

    def release(self) -> None:
        """Copy the optimiser state out of shared memory, back into this rank's private memory."""
        for kept in (self._optimizer.state.get(weight, {}) for weight in self.slots):
            kept.update({key: tensor.clone() for key, tensor in kept.items()})
        self.slots = {}
        self._taken = []


def _padded_bytes(tensor: Tensor) -> int:
    """Return the tensor's size padded to 64 bytes.

    Torch aligns tensors so, and alignment can change rounding.
    """
    return (tensor.nbytes // 64 + 1) * 64


def _laid_out(tensors: list[Tensor], block: Tensor) -> list[Tensor]:
    """Return tensors inside `block` that are shaped like `tensors`.

    Each has its own storage, as `torch.save` needs.
    """
    pieces = (torch.from_numpy(piece.numpy()) for piece in block.split(list(map(_padded_bytes, tensors))))
    return [
        piece.view(like.dtype).as_strided(like.shape, torch.empty_like(like).stride())
        for piece, like in zip(pieces, tensors, strict=True)
    ]
