"""Means of the terms that the objectives log."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ppg_mpi.errors import SharedError
from ppg_mpi.parallel.moments import Moments, gather_parts, pool
from ppg_mpi.parallel.world import World


class Metrics:
    """Sums for each worker since the last report. They stay on the device until then."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._sums: dict[int, dict[str, Tensor]] = {}
        self._steps: dict[int, int] = {}

    def add(self, worker: int, means: dict[str, Tensor], steps: int) -> None:
        sums = self._sums.setdefault(worker, {})
        totals = torch.stack(list(means.values())).detach().double() * steps if means else ()
        for name, total in zip(means, totals, strict=True):
            sums[name] = sums[name] + total if name in sums else total
        self._steps[worker] = self._steps.get(worker, 0) + steps

    def report(self, update: int) -> dict[str, float]:
        """The means over all workers' steps. Where a term was left out, it counts as 0. Collective."""
        sums = {worker: {k: v.item() for k, v in own.items()} for worker, own in sorted(self._sums.items())}
        require_finite_losses(
            self._world, (w for w in sums if not math.isfinite(sum(sums[w].values()))), update
        )
        parts = [
            {name: Moments(total=total) for name, total in own.items()} | {"": Moments(self._steps[worker])}
            for worker, own in sums.items()
        ]
        pooled = pool(self._world, parts)
        steps = pooled.pop("", Moments()).count
        self.clear()
        return {name: moments.total / steps for name, moments in pooled.items() if steps}

    def clear(self) -> None:
        self._sums, self._steps = {}, {}

    def state_dict(self, worker: int) -> dict[str, Any]:
        return {"steps": self._steps.get(worker, 0), "sums": dict(self._sums.get(worker, {}))}

    def load_state_dict(self, worker: int, state: dict[str, Any]) -> None:
        self._steps[worker], self._sums[worker] = state["steps"], dict(state["sums"])


def require_finite_losses(world: World, non_finite_workers: Iterable[int], update: int) -> None:
    """Raise on every rank if any rank has such a worker. Collective."""
    if workers := gather_parts(world, sorted(set(non_finite_workers))):
        raise SharedError(
            f"The loss of worker {', '.join(map(str, workers))} is non-finite at update {update}. "
            "Lower lr, set max_grad_norm, or check the rewards' scale."
        )
