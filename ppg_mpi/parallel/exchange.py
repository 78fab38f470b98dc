"""A quicker Allreduce for the usual step, in which no rank has accumulated more than one gradient.

The gradients travel as float32, at half the bytes. Each rank gets one shard of everyone's, takes its mean
in float64 while it is in the cache, and hands the rounded result back to all.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ppg_mpi.parallel.world import World

MAX_RANKS = 16  # Each rank writes to every other. For more, MPI's own Allreduce needs far fewer messages.
SHARD = 2**17


class Exchange:
    """Averages `flat`, a vector on the CPU whose length is a multiple of the rank count."""

    def __init__(self, flat: Tensor, world: World) -> None:
        self._world = world
        longest = min(SHARD, len(flat) // world.size)
        received = flat.new_empty(world.size, longest).view(-1)
        wide = torch.empty(2, longest, dtype=torch.float64)
        self._rounds = []  # Views are made once: for a small model, making them takes as long as the sums.
        for block in flat.split(longest * world.size):
            shards = block.view(world.size, -1)
            length = len(block) // world.size
            theirs = received[: len(block)].view_as(shards)
            tensors = (theirs.unbind(), shards[world.rank], wide[0, :length], wide[1, :length])
            self._rounds.append((shards.numpy(), theirs.numpy(), tensors))

    def mean_in_place(self, counts: Sequence[float]) -> None:
        """Replace the vector by its mean over the ranks, weighted by `counts`. Collective."""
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
    """Write (a + b) / 2 to `out`; False if the sum overflows.

    Halving is exact, so this rounds once and gives the bits of the float64 mean, in 0.6 of its time.
    """
    with np.errstate(over="raise", under="ignore"):
        try:
            np.add(a, b, out=out)
        except FloatingPointError:
            return False
        out *= 0.5
    return True
