"""Means of the terms that the objectives log."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from ppg_mpi.errors import SharedError
from ppg_mpi.parallel.moments import Moments, gather_parts, pool
from ppg_mpi.parallel.world import World

# Totals maps each logged term to its sum over some steps. Autograd gives float64 tensors on the device, and
# the C kernels give Python floats.
Totals = Mapping[str, Tensor | float]


class LoggedSums:
    """Each worker's sums of the logged terms since the last report. They stay on the device until then."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._sums: dict[int, Totals] = {}
        self._steps: dict[int, int] = {}

    def add(self, worker: int, totals: Totals, steps: int) -> None:
        """Add a worker's sums over this many steps."""
        self._sums[worker] = added(self._sums.get(worker, {}), totals)
        self._steps[worker] = self._steps.get(worker, 0) + steps

    def report(self, update: int) -> dict[str, float]:
        """Return each term's mean over all workers' steps, and clear the sums. All ranks must call this.

        A term counts as 0 in the steps that did not log it. `update` is the number that an error message
        gives if a sum is not finite.
        """
        workers = sorted(self._sums)
        sums = dict(zip(workers, _read([self._sums[worker] for worker in workers]), strict=True))
        non_finite = [worker for worker, own in sums.items() if not math.isfinite(sum(own.values()))]
        require_finite_losses(self._world, non_finite, update)
        parts = [
            {name: Moments(total=total) for name, total in own.items()} | {"": Moments(self._steps[worker])}
            for worker, own in sums.items()
        ]
        pooled = pool(self._world, parts)
        steps = pooled.pop("", Moments()).count
        self.clear()
        return {name: moments.total / steps for name, moments in pooled.items() if steps}

    def clear(self) -> None:
        self._sums = {}
        self._steps = {}

    def state_dict(self, worker: int) -> dict[str, Any]:
        return {"steps": self._steps.get(worker, 0), "sums": dict(self._sums.get(worker, {}))}

    def load_state_dict(self, worker: int, state: dict[str, Any]) -> None:
        self._steps[worker] = state["steps"]
        self._sums[worker] = {name: float(total) for name, total in state["sums"].items()}


def added(first: Totals, second: Totals) -> Totals:
    """Return the sums of two sets of totals, name by name. A name may be in only one of them."""
    return {
        **first,
        **{name: first[name] + total if name in first else total for name, total in second.items()},
    }


def require_finite_losses(world: World, non_finite_workers: Iterable[int], update: int) -> None:
    """Raise on all ranks if any rank names a worker whose loss is not finite. All ranks must call this."""
    if workers := gather_parts(world, sorted(set(non_finite_workers))):
        raise SharedError(
            f"The loss of worker {', '.join(map(str, workers))} is non-finite at update {update}. "
            "Lower lr, set max_grad_norm, or check the rewards' scale."
        )


def _read(tables: list[Totals]) -> list[dict[str, float]]:
    """Convert every total to a Python float, reading all tensors from the device in one transfer."""
    tensors = [total for table in tables for total in table.values() if isinstance(total, Tensor)]
    numbers = iter(torch.stack(tensors).tolist() if tensors else ())
    return [
        {name: next(numbers) if isinstance(total, Tensor) else total for name, total in table.items()}
        for table in tables
    ]
