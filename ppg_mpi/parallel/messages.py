"""Messages that ranks send between collectives: heartbeats, stop requests and "I have finished" notices."""

from collections import Counter
from typing import Any

import numpy as np

from ppg_mpi.parallel.launcher import abort

# Each message between ranks is one integer: 0 is a heartbeat, n > 0 requests the job's n-th stop, and -n says
# that the sender has finished race n (see `World.start_race`).
HEARTBEAT = 0


class Messages:
    """Sends and receives one World's messages. No method blocks, and MPI delivers only during these calls.

    Heartbeats go round a ring in which each rank monitors the previous one. That costs one message per rank
    however large the job is, and only one rank reports a silent one.
    """

    def __init__(self, comm: Any, tag: int, timeout: float | None) -> None:
        self._comm = comm
        self._tag = tag
        self._sending: list[Any] = []
        self._silent = False
        self.sent = np.zeros(comm.size, np.int64)
        self.received = 0
        self.latest_stop = 0
        # `arrivals` counts the other ranks that have finished each race (see `World.start_race`).
        self.arrivals: Counter[int] = Counter()
        self.set_timeout(timeout)

    def set_timeout(self, timeout: float | None) -> None:
        """Set the heartbeat timeout in seconds (None disables it), and restart the heartbeat timers."""
        self.timeout = timeout
        self._since_sent = self._since_heard = 0.0

    def announce_stop(self, number: int) -> None:
        """Send stop request `number` to all other ranks, unless that request is already known."""
        if number > self.latest_stop:
            self.latest_stop = number
            self.tell_all(number)

    def tell_all(self, number: int) -> None:
        """Send a message to every other rank."""
        for rank in range(self._comm.size):
            if rank != self._comm.rank:
                self._send(number, rank)

    def keep_watch(self, elapsed: float) -> None:
        """Send a heartbeat if one is due, and end the job if the previous rank's heartbeat is overdue.

        Args:
            elapsed: Seconds since the last call.
        """
        if self.timeout is None or self._comm.size == 1:
            return
        interval = self.timeout / 10
        self._since_sent += elapsed
        if self._since_sent >= interval:
            self._since_sent = 0.0
            self._send(HEARTBEAT, (self._comm.rank + 1) % self._comm.size)
        # A long pause adds at most 0.25 s to a neighbour's silence, since the whole job
        # may have been suspended.
        self._since_heard += min(elapsed, 0.25)
        # A silent rank gets a little more than the timeout, so that its own watchdog can
        # print its stack first.
        if self._since_heard > self.timeout + 2 * interval + 1:
            abort(
                f"Rank {(self._comm.rank - 1) % self._comm.size} has been silent for more than "
                f"{self.timeout:g} s: it is frozen, stuck or cut off. If it is only slow, raise the timeout."
            )

    def receive(self) -> bool:
        """Process the messages that have arrived. Return whether all of this rank's sends have completed."""
        # MPI is probed twice, because the first probe may only fetch a message from the
        # network without reporting it.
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
        """Stop sending, so that the counts in `sent` are final.

        The other ranks must finish within the timeout.
        """
        self._silent = True

    def _send(self, number: int, rank: int) -> None:
        if not self._silent:
            self._sending.append(self._comm.isend(number, rank, self._tag))
            self.sent[rank] += 1
