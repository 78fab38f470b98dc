"""An optimiser's state in memory that a host's ranks share, so that each can step a part and save it all."""

from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor

from ppg_mpi.parallel.host_memory import HostMemory
from ppg_mpi.parallel.world import World


class SharedState:
    """For an optimiser that keeps each weight's state in tensors, and changes them in place.

    Each weight that is taken in also gets a slot, where its new numbers pass from one rank to the others.
    """

    def __init__(self, optimizer: Any, world: World, private: Collection[str] = ()) -> None:
        """Each rank keeps its own tensors under the `private` keys."""
        self._optimizer = optimizer
        self._world = world
        self._private = private
        self._is_possible = world.size > len(world.hosts)
        self.slots: dict[Tensor, Tensor] = {}
        self._taken: list[Tensor] = []

    def tensors(self) -> list[Tensor]:
        """All that the optimiser now holds."""
        return [tensor for kept in self._optimizer.state.values() for tensor in kept.values()]

    def is_outdated(self) -> bool:
        """Whether any state that was taken in has since been loaded, replaced or cleared."""
        return not set(map(id, self.tensors())).issuperset(map(id, self._taken))

    def take_in(self, weights: Iterable[Tensor]) -> list[Tensor]:
        """Move their states to the memory of the host's first rank, and return those that moved. Collective.

        Every rank must have the same state for them. A weight that has none yet is left for a later call.
        """
        state = self._optimizer.state
        is_first = self._world.local_rank == 0
        new = [w for w in weights if self._is_possible and w not in self.slots and state.get(w) and w.is_cpu]
        if not new:
            return []
        keys = {weight: [key for key in state[weight] if key not in self._private] for weight in new}
        tensors = [tensor for w in new for tensor in (w.detach(), *map(state[w].get, keys[w]))]
        size = sum(map(_padded_bytes, tensors))
        memory = HostMemory(size, size * is_first)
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
        """Give this rank a state of its own again."""
        for kept in (self._optimizer.state.get(weight, {}) for weight in self.slots):
            kept.update({key: tensor.clone() for key, tensor in kept.items()})
        self.slots = {}
        self._taken = []


def _padded_bytes(tensor: Tensor) -> int:
    """Torch's own tensors start on 64 bytes, and a product's rounding can depend on that."""
    return (tensor.nbytes // 64 + 1) * 64


def _laid_out(tensors: list[Tensor], block: Tensor) -> list[Tensor]:
    """Tensors like these in the block. Each has a storage of its own, as `torch.save` needs."""
    pieces = (torch.from_numpy(piece.numpy()) for piece in block.split(list(map(_padded_bytes, tensors))))
    return [
        piece.view(like.dtype).as_strided(like.shape, torch.empty_like(like).stride())
        for piece, like in zip(pieces, tensors, strict=True)
    ]
