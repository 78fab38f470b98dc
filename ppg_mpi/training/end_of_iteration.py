"""The end of an iteration: counting it, and making its row of progress.csv."""

from collections.abc import Callable, Iterator

from ppg_mpi.data.ring import Ring
from ppg_mpi.training.base_phase import BasePhase, Row


class EndOfIteration(BasePhase):
    """The phase that counts the iteration and yields its row of progress.csv.

    It runs after the phases that add columns to that row, and before the auxiliary phase, which has its own
    log.
    """

    name = "log"

    def __init__(self, end_iteration: Callable[[], Row]) -> None:
        self._end_iteration = end_iteration

    def train(self, ring: Ring, iteration: int, lr_factor: float) -> Iterator[Row | None]:
        row = self._end_iteration()
        self.due = False
        yield row
