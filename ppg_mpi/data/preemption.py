"""Ending the slowest workers' rollouts early, as DD-PPO does (arXiv 1911.00357)."""

import math
from collections.abc import Sequence

from ppg_mpi.config import Config
from ppg_mpi.parallel.world import World

# LENGTH_COLUMN, with a worker's index, names the column of progress.csv that logs its rollout length.
LENGTH_COLUMN = "Rollout/steps_{}"


class Preemption:
    """Ends a rollout early, once the share `preempt` of the ranks has finished collecting.

    A rank has finished when the last of its workers has.
    """

    # `record` holds the rollout lengths of the run that `preempt_from` repeats, indexed as [rollout][worker].
    record: Sequence[Sequence[int]] = ()

    def __init__(self, config: Config, world: World) -> None:
        self._world = world
        self._nstep = config.nstep
        self._quorum = math.ceil((config.preempt or 1) * world.size - 1e-9)

    def allows(self, length: int) -> bool:
        """Return whether a rollout may end after `length` steps. It needs at least a quarter of `nstep`."""
        return self._nstep <= 4 * length <= 4 * self._nstep

    def ends(self, worker: int, rollout: int, length: int) -> bool:
        """Whether this worker's rollout ends here, after `length` steps."""
        if rollout < len(self.record):
            return length == self.record[rollout][worker]
        return self.allows(length) and self._world.arrivals() >= self._quorum
