"""One optimiser step, divided among a host's ranks: each steps some of the weights, and all copy the rest.

A weight is stepped whole, by the same code on whichever rank has it, so the division changes no bit. The
optimiser's state lies in memory that the ranks share, so any of them can save all of it. Every host steps all
weights, which adds nothing to the network's load.
"""

from typing import Any

import torch
from torch import Tensor

from ppg_mpi.parallel.host_memory import HostMemory
from ppg_mpi.parallel.world import World

Gradients = dict[Tensor, Tensor]  # by weight
# These treat each weight apart from the others, and keep its state in tensors that they change in place.
SEPARABLE = (torch.optim.Adam, torch.optim.AdamW, torch.optim.RMSprop, torch.optim.SGD)


class SharedStep:
    """For an optimiser like those in SEPARABLE. Every call is collective.

    Until a weight has a state, every rank steps it. Then all have the same one, which moves to shared memory.
    """

    def __init__(self, optimizer: Any, world: World) -> None:
        self._optimizer, self._world = optimizer, world
        self._is_possible = world.size > len(world.hosts)
        self._forget()

    def own_part(self, gradients: Gradients) -> Gradients:
        """Those that this rank must step with, before it calls `exchange`."""
        if self._optimizer.state is not self._state:  # Loading makes a new one.
            self._forget()
        if gradients is not self._divided and self._is_possible:
            new = [w for w in gradients if w not in self._owners and self._state.get(w) and w.is_cpu]
            if new:
                self._share(new)
            self._divide(gradients)
        return self._own if self._owners else gradients

    @torch.no_grad()
    def exchange(self) -> None:
        """The collective that averages the next gradient keeps the slots from being overwritten too soon."""
        if self._owners:
            _copy([self._slots[weight] for weight in self._mine], self._mine)
            self._world.fence()
            _copy(self._theirs, [self._slots[weight] for weight in self._theirs])

    def stop(self) -> None:
        """Give this rank a state of its own again."""
        if self._owners:
            for kept in map(self._state.__getitem__, self._owners):
                kept.update({key: tensor.clone() for key, tensor in kept.items()})
            self._forget()

    def _forget(self) -> None:
        self._state = self._optimizer.state
        self._owners: dict[Tensor, int] = {}  # local ranks
        self._slots: dict[Tensor, Tensor] = {}  # Where each new weight passes from its owner to the others.
        self._loads = [0.0] * self._world.local_size
        self._divided: Gradients | None = None  # Those for which `_divide` need not run again.

    def _share(self, weights: list[Tensor]) -> None:
        """Move their states to the memory of the host's first rank, and give each weight an owner."""
        is_first = self._world.local_rank == 0
        tensors = [tensor for weight in weights for tensor in (weight, *self._state[weight].values())]
        size = sum(map(_padded_bytes, tensors))
        memory = HostMemory(size, size * is_first)
        if is_first and memory.own is not None:
            _copy(_laid_out(tensors, memory.own), [tensor.detach() for tensor in tensors])
        blocks = memory.connect(self._world)
        self._is_possible = bool(blocks)
        if not blocks:
            self.stop()
            return
        shared = iter(_laid_out(tensors, blocks[0]))
        for weight in weights:
            self._slots[weight] = next(shared)
            self._state[weight].update({key: next(shared) for key in self._state[weight]})
        # The dearest weight first, each to the rank that has the least work so far.
        cost = getattr(self._optimizer, "step_cost", Tensor.numel)
        for weight in sorted(weights, key=cost, reverse=True):
            owner = self._owners[weight] = self._loads.index(min(self._loads))
            self._loads[owner] += cost(weight)

    def _divide(self, gradients: Gradients) -> None:
        me, owners = self._world.local_rank, self._owners
        self._own = {weight: grad for weight, grad in gradients.items() if owners.get(weight, me) == me}
        self._mine = [weight for weight in self._own if weight in owners]
        self._theirs = [weight for weight in gradients if weight not in self._own]
        self._divided = gradients if all(weight in owners for weight in gradients) else None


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


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)
