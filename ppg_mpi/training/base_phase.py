"""What every part of an iteration has in common. loop.py runs each one that is due, in order."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from ppg_mpi.data.ring import Ring
from ppg_mpi.training.learner import Learner

Row = dict[str, float]
BACKWARD_COST = 3  # A training pass costs about this many forward passes.


class BasePhase(ABC):
    """Work that follows every `every`-th iteration, on the last `keep` rollouts in the ring."""

    name: str  # also its key in a checkpoint
    every = 1
    keep = 1
    reads: Collection[str] | None = ()  # the fields that it needs of the kept rollouts; None is all
    log = "progress"  # the file that its rows go to
    cost = 0.0  # in forward passes over a rollout, to estimate the time left
    learners: Sequence[Learner] = ()  # The loop saves these.
    due = False
    columns: Row = {}  # noqa: RUF012 (replaced, never changed). What it adds to the iteration's row.
    # Whether `state_dict` is sound after each of its updates. Otherwise a stop abandons the iteration.
    resumable = False

    @abstractmethod
    def train(self, ring: Ring, iteration: int, lr_factor: float) -> Iterator[Row | None]:
        """Do what is left of the phase, and clear `due`. Collective.

        It yields wherever the run may be saved: a row for its `log`, or None.
        """

    @property
    def share_done(self) -> float:
        return 0.0

    def describe(self, row: Row | None) -> str | None:
        """For a progress line: one of its rows, or else where it is. None leaves that to the iteration."""
        return None

    def state_dict(self) -> dict[str, Any]:
        """What all ranks share."""
        return {"due": self.due, "columns": self.columns}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.due = state["due"]
        self.columns = state["columns"]
