"""One optimiser step, divided among a host's ranks: each steps some of the weights, and all copy the rest.

A weight is stepped whole, by the same code on whichever rank has it, so the division changes no bit. Every
host steps all weights, which adds nothing to the network's load.
"""

from typing import Any

import torch
from torch import Tensor

from ppg_mpi.parallel.flat_gradient import Gradients
from ppg_mpi.parallel.shared_state import SharedState
from ppg_mpi.parallel.world import World

# These treat each weight apart from the others, and keep its state in tensors that they change in place.
SEPARABLE = (torch.optim.Adam, torch.optim.AdamW, torch.optim.RMSprop, torch.optim.SGD)


class SharedStep:
    """For an optimiser like those in SEPARABLE. Every call is collective.

    Until a weight has a state, every rank steps it. Then all have the same one, which moves to shared memory.
    """

    def __init__(self, optimizer: Any, world: World) -> None:
        self._world = world
        self._state = SharedState(optimizer, world)
        self._cost = getattr(optimizer, "step_cost", Tensor.numel)
        self.stop()

    def own_part(self, gradients: Gradients) -> Gradients:
        """Those that this rank must step with, before it calls `exchange`."""
        if self._state.is_outdated():
            self.stop()
        if gradients is not self._divided:
            # The dearest weight first, each to the rank that has the least work so far.
            for weight in sorted(self._state.take_in(gradients), key=self._cost, reverse=True):
                owner = self._owners[weight] = self._loads.index(min(self._loads))
                self._loads[owner] += self._cost(weight)
            if not self._state.slots:
                return gradients
            self._divide(gradients)
        return self._own

    @torch.no_grad()
    def exchange(self) -> None:
        """The collective that averages the next gradient keeps the slots from being overwritten too soon."""
        if slots := self._state.slots:
            _copy([slots[weight] for weight in self._mine], self._mine)
            self._world.fence()
            _copy(self._theirs, [slots[weight] for weight in self._theirs])

    def stop(self) -> None:
        """Give this rank a state of its own again."""
        self._state.release()
        self._owners: dict[Tensor, int] = {}  # local ranks
        self._loads = [0.0] * self._world.local_size
        self._divided: Gradients | None = None  # Those for which `_divide` need not run again.

    def _divide(self, gradients: Gradients) -> None:
        me = self._world.local_rank
        owners = self._owners
        self._own = {weight: grad for weight, grad in gradients.items() if owners.get(weight, me) == me}
        self._mine = [weight for weight in self._own if weight in owners]
        self._theirs = [weight for weight in gradients if weight not in self._own]
        self._divided = gradients if all(weight in owners for weight in gradients) else None


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)
