"""A faster Allreduce for the common case in which no rank has accumulated more than one gradient.

The gradients are sent as float32, half the bytes of float64. Each rank receives one shard of every rank's
gradient, averages the shards in float64 while they are in the cache, and sends the rounded mean to all ranks.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ppg_mpi.parallel.world import World

# In an Exchange every rank sends to every other. Above this many ranks, MPI's Allreduce is used instead,
# because it needs far fewer messages.
MAX_RANKS = 16
SHARD = 2**17


class Exchange:
    """Averages `flat`, a vector on the CPU whose length is a multiple of the rank count."""

    def __init__(self, flat: Tensor, world: World) -> None:
        self._world = world
        longest = min(SHARD, len(flat) // world.size)
        received = flat.new_empty(world.size, longest).view(-1)
        wide = torch.empty(2, longest, dtype=torch.float64)
        # The shards' views are built once, because for a small model that takes as long as
        # summing the gradients.
        self._rounds = []
        for block in flat.split(longest * world.size):
            shards = block.view(world.size, -1)
            length = len(block) // world.size
            theirs = received[: len(block)].view_as(shards)
            tensors = (theirs.unbind(), shards[world.rank], wide[0, :length], wide[1, :length])
            self._rounds.append((shards.numpy(), theirs.numpy(), tensors))

    def mean_in_place(self, counts: Sequence[float]) -> None:
        """Replace the vector by its mean over the ranks, weighted by each rank's entry in `counts`.

        All ranks must call this together.
        """
        first, *others = [rank for rank, count in enumerate(counts) if count]
        two_halves = len(counts) == 2 and counts[0] == counts[1]
        for shards, received, (parts, own_shard, total, part) in self._rounds:
            self._world.transpose(shards, received)
            if not (two_halves and _midpoint(received[0], received[1], shards[self._world.rank])):
                total.copy_(parts[first]).mul_(counts[first])
                for rank in others:
                    total.add_(part.copy_(parts[rank]), alpha=counts[rank])
                own_shard.copy_(total.div_(sum(counts)))
            self._world.share_rows(shards)


def _midpoint(a: np.ndarray, b: np.ndarray, out: np.ndarray) -> bool:
    """Write (a + b) / 2 to `out`. Return False if the sum overflows.

    Halving is exact, so the result is rounded once. It is bit-identical to the mean computed in float64, and
    takes 60% of the time.
    """
    with np.errstate(over="raise", under="ignore"):
        try:
            np.add(a, b, out=out)
        except FloatingPointError:
            return False
        out *= 0.5
    return True
