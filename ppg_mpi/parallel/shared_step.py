"""Divides an optimiser step among a host's ranks: each updates some parameters, and copies the others.

One rank updates a whole parameter with the optimiser's usual code, so the result is bit-identical to an
undivided step. Every host updates all parameters, so dividing adds no network traffic.
"""

from typing import Any

import torch
from torch import Tensor

from ppg_mpi.parallel.flat_gradient import Gradients
from ppg_mpi.parallel.shared_state import SharedState
from ppg_mpi.parallel.world import World

# The SEPARABLE optimisers update each parameter independently and in place, so ranks can divide their step.
SEPARABLE = (torch.optim.Adam, torch.optim.AdamW, torch.optim.RMSprop, torch.optim.SGD)


class SharedStep:
    """Divides the step of an optimiser like those in SEPARABLE. All ranks must call each method together.

    Every rank updates a parameter until that parameter has optimiser state. The state is then equal on all
    ranks, and moves to shared memory.
    """

    def __init__(self, optimizer: Any, world: World) -> None:
        self._world = world
        self._state = SharedState(optimizer, world)
        self._cost = getattr(optimizer, "step_cost", Tensor.numel)
        self.stop()

    def own_part(self, gradients: Gradients) -> Gradients:
        """Return the gradients of the parameters that this rank must update before it calls `exchange`."""
        if self._state.is_outdated():
            self.stop()
        if gradients is not self._divided:
            # Assign the most expensive parameters first, each to the rank that has the least work so far.
            for weight in sorted(self._state.take_in(gradients), key=self._cost, reverse=True):
                owner = self._owners[weight] = self._loads.index(min(self._loads))
                self._loads[owner] += self._cost(weight)
            if not self._state.slots:
                return gradients
            self._divide(gradients)
        return self._own

    @torch.no_grad()
    def exchange(self) -> None:
        """Publish the parameters that this rank updated, and copy those that the other ranks updated.

        One fence is enough: the collective that averages the next gradient keeps any rank from overwriting
        the shared buffers while another is still reading them.
        """
        if slots := self._state.slots:
            _copy([slots[weight] for weight in self._mine], self._mine)
            self._world.fence()
            _copy(self._theirs, [slots[weight] for weight in self._theirs])

    def stop(self) -> None:
        """Move the optimiser state back into this rank's private memory, and forget the division of work."""
        self._state.release()
        # `_owners` maps each parameter to the rank on this host that updates it.
        self._owners: dict[Tensor, int] = {}
        self._loads = [0.0] * self._world.local_size
        # `_divided` is the dict of gradients whose parameters have all been assigned to ranks.
        self._divided: Gradients | None = None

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
