"""The interface of the phases of an iteration. loop.py runs each phase that is due, in order."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from ppg_mpi.data.ring import Ring
from ppg_mpi.training.learner import Learner

# A Row is one row of a log, as values by column name.
Row = dict[str, float]
BACKWARD_COST = 3  # A forward and backward pass together cost about BACKWARD_COST forward passes.


class BasePhase(ABC):
    """Work that runs in every `every`-th iteration, on the last `keep` rollouts in the ring.

    Attributes:
        name: The phase's name, which is also its key in a checkpoint.
        reads: The fields that the phase reads from kept rollouts, or None for all fields.
        log: The name of the CSV file that the phase's rows go to.
        cost: The phase's cost in forward passes over one rollout, for estimating the remaining time.
        learners: The phase's learners, whose state the loop saves.
        due: Whether the phase still has work to do in the current iteration.
        columns: What the phase adds to the iteration's row of progress.csv.
        resumable: Whether the run can be saved and resumed after each of the phase's updates. Otherwise a
            stop abandons the iteration.
    """

    name: str
    every = 1
    keep = 1
    reads: Collection[str] | None = ()
    log = "progress"
    cost = 0.0
    learners: Sequence[Learner] = ()
    due = False
    columns: Row = {}  # noqa: RUF012 (the dict is replaced, and never changed in place)
    resumable = False

    @abstractmethod
    def train(self, ring: Ring, iteration: int, lr_factor: float) -> Iterator[Row | None]:
        """Do the rest of the phase's work, and clear `due`. All ranks must call this together.

        Args:
            ring: The rank's rollouts.
            iteration: The number of iterations that have ended.
            lr_factor: The schedule's current factor on the learning rate.

        Yields:
            A row for the phase's `log`, or None, at each point where the run may be saved.
        """

    @property
    def share_done(self) -> float:
        """The share of the phase's current work that is done, from 0 to 1."""
        return 0.0

    def describe(self, row: Row | None) -> str | None:
        """Return the text of a progress line for one of the phase's rows, or without one for its position.

        None means that the progress line describes the iteration instead.
        """
        return None

    def state_dict(self) -> dict[str, Any]:
        """Return the phase's state, which is the same on all ranks."""
        return {"due": self.due, "columns": self.columns}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.due = state["due"]
        self.columns = state["columns"]
