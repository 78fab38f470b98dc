"""What ranks tell each other between collectives: "I am alive", "I have arrived" and "let us stop"."""

from collections import Counter
from typing import Any

import numpy as np

from ppg_mpi.parallel.launcher import abort

# A message above this is the number of the stop that its sender asks for. One below is minus the number of
# the race that its sender has finished.
HEARTBEAT = 0


class Messages:
    """One World's messages. No method blocks, and messages move only while one is running.

    Heartbeats go round a ring, each rank watching the one before it. That costs one message a rank
    however large the job, and a silent rank is reported once.
    """

    def __init__(self, comm: Any, tag: int, timeout: float | None) -> None:
        self._comm = comm
        self._tag = tag
        self._sending: list[Any] = []
        self._silent = False
        self.sent = np.zeros(comm.size, np.int64)
        self.received = 0
        self.latest_stop = 0
        self.arrivals: Counter[int] = Counter()  # by race
        self.set_timeout(timeout)

    def set_timeout(self, timeout: float | None) -> None:
        self.timeout = timeout
        self._since_sent = self._since_heard = 0.0

    def announce_stop(self, number: int) -> None:
        if number > self.latest_stop:
            self.latest_stop = number
            self.tell_all(number)

    def tell_all(self, number: int) -> None:
        for rank in range(self._comm.size):
            if rank != self._comm.rank:
                self._send(number, rank)

    def keep_watch(self, elapsed: float) -> None:
        """Send a heartbeat if one is due, and end the job if the watched rank's are overdue."""
        if self.timeout is None or self._comm.size == 1:
            return
        interval = self.timeout / 10
        self._since_sent += elapsed
        if self._since_sent >= interval:
            self._since_sent = 0.0
            self._send(HEARTBEAT, (self._comm.rank + 1) % self._comm.size)
        # A long gap counts as a short one: this rank was not running either, as in a suspended job.
        self._since_heard += min(elapsed, 0.25)
        # The margin lets a stuck rank's own watchdog report first, since it can print the stack.
        if self._since_heard > self.timeout + 2 * interval + 1:
            abort(
                f"Rank {(self._comm.rank - 1) % self._comm.size} has been silent for more than "
                f"{self.timeout:g} s: it is frozen, stuck or cut off. If it is only slow, raise the timeout."
            )

    def receive(self) -> bool:
        """Take in what has arrived. True if all that this rank sent has left it."""
        # Probe twice: the first may only fetch a message from the network, for the second to find.
        while message := self._comm.improbe(tag=self._tag) or self._comm.improbe(tag=self._tag):
            number = message.recv()
            self.received += 1
            self.latest_stop = max(self.latest_stop, number)
            if number == HEARTBEAT:
                self._since_heard = 0.0
            elif number < HEARTBEAT:
                self.arrivals[-number] += 1
        self._sending = [request for request in self._sending if not request.Test()]
        return not self._sending

    def fall_silent(self) -> None:
        """Send nothing more, so that `sent` is final. The others must finish within the timeout."""
        self._silent = True

    def _send(self, number: int, rank: int) -> None:
        if not self._silent:
            self._sending.append(self._comm.isend(number, rank, self._tag))
            self.sent[rank] += 1
