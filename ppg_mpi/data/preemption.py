"""Ending the slowest workers' rollouts early, as DD-PPO does (arXiv 1911.00357)."""

import math
from collections.abc import Sequence

from ppg_mpi.config import Config
from ppg_mpi.parallel.world import World

LENGTH_COLUMN = "Rollout/steps_{}"  # of progress.csv, for each worker


class Preemption:
    """A rank's workers play one after another, so they count as finished when its last one has."""

    record: Sequence[Sequence[int]] = ()  # lengths to repeat, by rollout and worker

    def __init__(self, config: Config, world: World) -> None:
        self._world = world
        self._nstep = config.nstep
        self._quorum = math.ceil((config.preempt or 1) * world.size - 1e-9)

    def allows(self, length: int) -> bool:
        return self._nstep <= 4 * length <= 4 * self._nstep

    def ends(self, worker: int, rollout: int, length: int) -> bool:
        """Whether this worker's rollout ends here, after `length` steps."""
        if rollout < len(self.record):
            return length == self.record[rollout][worker]
        return self.allows(length) and self._world.arrivals() >= self._quorum
