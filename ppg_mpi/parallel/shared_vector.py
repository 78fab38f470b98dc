"""An Allreduce through shared memory: each rank of a host sums one span of all local ranks' vectors.

If the job has several hosts, they then exchange their sums, so the network carries one gradient per host.
"""

import functools
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from ppg_mpi.kernels import sums
from ppg_mpi.parallel.host_memory import HostMemory
from ppg_mpi.parallel.world import World


class SharedVector:
    """This rank's gradient buffers, in memory that the host's other ranks can map.

    A rank can construct one on its own. If memory cannot be shared, `vector` is the tensor `like` itself.

    Attributes:
        vector: The float32 gradient.
        total: The float64 sum, which is used when the rank accumulates several micro-batches.
    """

    def __init__(self, like: Tensor, world: World) -> None:
        self._world = world
        self._length = len(like)
        # The float64 sum follows the gradient vector in memory, starting at the next 64-byte cache line.
        self._total_start = -(-like.nbytes // 64) * 64
        size = self._total_start + 8 * len(like) if world.size > 1 and sums.covers(like) else 0
        self._memory = HostMemory(size, like.nbytes)
        self.vector = like if self._memory.own is None else self._vectors(self._memory.own)[0]
        self.is_new = world.size > 1  # `is_new` is true until the ranks have called `connect`.
        # `is_connected` is true, on all ranks alike, if every rank could memory-map the vectors on its host.
        self.is_connected = False

    @functools.cached_property
    def total(self) -> Tensor:
        """The float64 sum, whose memory is allocated at first use."""
        if self._memory.own is None:
            return torch.zeros_like(self.vector, dtype=torch.float64)
        self._memory.reserve(len(self._memory.own))
        return self._vectors(self._memory.own)[1]

    def connect(self) -> None:
        """Map the other local ranks' buffers, and choose this rank's span.

        All ranks must call this together.
        """
        world = self._world
        blocks = self._memory.connect(self._world)
        self.is_new = False
        self.is_connected = bool(blocks)
        # Every host cuts the gradient vector into as many spans as the smallest host has ranks.
        # Further ranks get none.
        spans = min(map(len, world.hosts))
        self._start, self._end = (min(world.local_rank + i, spans) * self._length // spans for i in (0, 1))
        self._peers = [ranks[world.local_rank] for ranks in world.hosts] if world.local_rank < spans else []
        if blocks:
            self._local = sums.Span(list(map(self._vectors, blocks)), self._start, self._end)

    def weighed(self, counts: Sequence[float], in_total: Sequence[bool]) -> sums.Span:
        """Return the gradients of this host's ranks, weighted by their sample counts.

        Call this right after a collective, which guarantees that every rank has filled its buffers.

        Args:
            counts: Each rank's sample count.
            in_total: For each rank, True if its gradient is a sum in `total`, and False if it is a mean in
                `vector`.
        """
        self._local.weigh([(counts[rank], in_total[rank]) for rank in self._world.local_ranks])
        return self._local

    def mean_in_place(self, counts: Sequence[float], in_total: Sequence[bool]) -> None:
        """Replace every rank's vector by the mean gradient.

        All ranks call this together, with arguments as for `weighed`.
        """
        world = self._world
        self.weighed(counts, in_total)
        if len(world.hosts) == 1:
            self._local.mean_in_place()
        else:
            self._mean_over_hosts(sum(counts))
        world.fence()

    def _mean_over_hosts(self, count: float) -> None:
        """Average this rank's span over the hosts.

        Each of the span's ranks, one per host, averages one shard.
        """
        world = self._world
        span = self.vector[self._start : self._end]
        shards = self._shards
        host_sum, received = self._buffers
        start, length = shards.get(world.rank, (0, 0))
        self._local.sum_into(host_sum)
        rows = {rank: (row * length, length) for row, rank in enumerate(shards)}
        world.send_pieces(host_sum.numpy(), shards, received.numpy(), rows)
        for row in received[1:]:
            received[0].add_(row)
        mean = span[start : start + length]
        if shards:
            sums.divide(received[0], count, mean)
        # The mean is copied before sending, because MPI does not allow the send and
        # receive buffers to overlap.
        others = {rank: shard for rank, shard in shards.items() if rank != world.rank}
        world.send_pieces(mean.numpy().copy(), dict.fromkeys(others, (0, length)), span.numpy(), others)
        self._local.copy_from(world.local_rank)

    @functools.cached_property
    def _shards(self) -> dict[int, tuple[int, int]]:
        """The start and length of each peer's shard of the span."""
        length = self._end - self._start
        peers = self._peers
        bounds = pairwise(length * index // max(1, len(peers)) for index in range(len(peers) + 1))
        return {rank: (start, end - start) for rank, (start, end) in zip(peers, bounds, strict=True)}

    @functools.cached_property
    def _buffers(self) -> tuple[Tensor, Tensor]:
        _, length = self._shards.get(self._world.rank, (0, 0))
        shapes = (self._end - self._start,), (len(self._peers), length)
        return torch.empty(shapes[0], dtype=torch.float64), torch.empty(shapes[1], dtype=torch.float64)

    def _vectors(self, block: Tensor) -> tuple[Tensor, Tensor]:
        return block[: 4 * self._length].view(torch.float32), block[self._total_start :].view(torch.float64)
