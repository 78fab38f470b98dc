"""Means and variances that can be pooled over ranks, with bit-identical results for any rank count."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppg_mpi.parallel.world import World


@dataclass(frozen=True)
class Moments:
    """The count, sum and sum of squares of some scalars, or of vectors entry by entry, in float64."""

    count: float = 0.0
    total: Any = 0.0
    squares: Any = 0.0

    @classmethod
    def of(cls, values: Any) -> "Moments":
        """Return the moments of an array over its first axis."""
        array = np.asarray(values, np.float64)
        return cls(len(array), array.sum(0), np.square(array).sum(0))

    def __add__(self, other: "Moments") -> "Moments":
        return Moments(self.count + other.count, self.total + other.total, self.squares + other.squares)

    def __mul__(self, decay: float) -> "Moments":
        return Moments(self.count * decay, self.total * decay, self.squares * decay)

    @property
    def mean(self) -> Any:
        """The mean, or NaN if the count is 0."""
        return self.total / self.count if self.count else math.nan

    @property
    def variance(self) -> Any:
        """The population variance. A value as small as the subtraction's rounding error is returned as 0."""
        if not self.count:
            return math.nan
        variance = self.squares / self.count - self.mean**2
        return np.abs(variance) * (variance > 1e-14 * self.mean**2)

    @property
    def std(self) -> Any:
        """The population standard deviation."""
        return np.sqrt(self.variance)

    def state_dict(self) -> dict[str, Any]:
        """Return the three sums as a dict, for a checkpoint."""
        return {"count": self.count, "total": self.total, "squares": self.squares}

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> "Moments":
        """Rebuild the moments from the result of `state_dict`."""
        return cls(state["count"], state["total"], state["squares"])


def gather_parts(world: World, parts: Iterable[Any]) -> list[Any]:
    """Concatenate every rank's `parts` in rank order. All ranks must call this together."""
    return [part for of_rank in world.allgather(list(parts)) for part in of_rank]


def pool(world: World, parts: Iterable[dict[str, Moments]]) -> dict[str, Moments]:
    """Sum the moments of each name over all `parts` of all ranks. All ranks must call this together.

    The parts are sent separately. Summing each rank's own first would make the rounding depend on the rank
    count.
    """
    everyone = gather_parts(world, parts)
    names = dict.fromkeys(name for part in everyone for name in part)
    return {name: sum((part[name] for part in everyone if name in part), Moments()) for name in names}
