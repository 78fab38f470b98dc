"""The ranks of a job, and collectives between them that have a deadline and can be stopped."""

import contextlib
import functools
import itertools
import math
import os
import pickle
import socket
import struct
from collections.abc import Callable, Iterator, Sequence
from time import monotonic, sleep
from typing import Any, TypeVar

import numpy as np

from ppg_mpi.errors import InputError, SharedError
from ppg_mpi.parallel.launcher import abort, start_mpi, unlink_shared_memory
from ppg_mpi.parallel.messages import Messages

T = TypeVar("T")
Pieces = dict[int, tuple[int, int]]  # A start and a length in an array, by rank.

LOOK_SECONDS = 0.05  # How often a rank that ticks or waits looks at its messages.
BROADCAST_BYTES = 2**30  # Before MPI 4, a count is a 32-bit integer.
SUM_ITEMS = 2**18  # MPI allocates scratch space as large as what it sums; this much stays in the cache.
NOTE_BYTES = 80  # A pickle this short travels in a collective's header, and needs no second message.
HEADER = struct.Struct(f"?q{NOTE_BYTES}s")  # Whether to stop, a number and a note.


class Stopped(Exception):
    """A stop was requested. Every rank raises this between the same two collectives."""


class World:
    """The ranks of `comm` (default: all). Making one is collective, as is every method but
    `tick`, `wait`, `request_stop`, `arrive` and `arrivals`.

    A rank that neither ticks nor waits in a collective for `timeout` seconds ends the job.
    """

    def __init__(self, comm: Any = None, timeout: float | None = None) -> None:
        timeout = _checked(timeout)
        self._mpi = start_mpi()
        comm = self._mpi.COMM_WORLD if comm is None else comm
        if not isinstance(comm, self._mpi.Intracomm) or comm == self._mpi.COMM_NULL:
            raise ValueError(f"comm must be an mpi4py communicator that holds this rank; got {comm!r}.")
        self.rank: int = comm.rank
        self.size: int = comm.size
        self._comm, tags = _private_copy(comm, timeout)
        self._messages = Messages(self._comm, next(tags), timeout)
        self._stoppable = self._closed = False
        self._stops_done = self._stop_wanted = self._race = 0
        self._next_look = 0.0
        self.last_active = monotonic()
        # While two threads work, this says whether the calling one's ticks count. Only one's may.
        self.may_tick: Callable[[], bool] | None = None

        hosts = self.allgather(socket.gethostname())
        if self.size == self._mpi.COMM_WORLD.size:
            unlink_shared_memory()
        ranks_by_host: dict[str, list[int]] = {}
        for rank, host in enumerate(hosts):
            ranks_by_host.setdefault(host, []).append(rank)
        self.hosts = list(ranks_by_host.values())  # The ranks of each.
        self.local_ranks = ranks_by_host[hosts[self.rank]]
        self.local_rank = self.local_ranks.index(self.rank)
        self.local_size = len(self.local_ranks)

    @property
    def timeout(self) -> float | None:
        """To change it, set it on every rank straight after the same collective."""
        return self._messages.timeout

    @timeout.setter
    def timeout(self, seconds: float | None) -> None:
        self._messages.set_timeout(_checked(seconds))
        self.last_active = monotonic()

    def barrier(self) -> None:
        self._meet(0)

    def _meet(self, number: int, note: bytes = b"") -> tuple[Sequence[int], Sequence[Any]]:
        """Exchange headers: every rank's number and note. Each collective starts with this, and only this
        raises Stopped.
        """
        self._look_if_due()
        stop = self._stoppable and self._stop_pending()
        if self.size == 1 and not stop:
            return [number], [note]
        header = HEADER.pack(stop, number, note)
        headers = bytearray(header * self.size)
        if self.size > 1:
            self.wait(self._comm.Iallgather(header, headers).Test)
        stops, numbers, notes = zip(*HEADER.iter_unpack(headers), strict=True)
        if any(stops):
            self._stops_done += 1
            raise Stopped
        return numbers, notes

    def allgather(self, value: T) -> list[T]:
        """Every rank's value, in rank order. This rank's entry is the object that it gave."""
        if self.size == 1:
            self.barrier()
            return [value]
        data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        sizes, pickles = self._meet(len(data), data)
        if max(sizes) > NOTE_BYTES:
            gathered = memoryview(bytearray(sum(sizes)))
            self._transfer(self._comm.Iallgatherv(data, [gathered, list(sizes), self._mpi.BYTE]))
            pickles = [gathered[a:b] for a, b in itertools.pairwise([0, *itertools.accumulate(sizes)])]
        return [value if rank == self.rank else pickle.loads(one) for rank, one in enumerate(pickles)]

    def broadcast(self, value: T) -> T:
        """Rank 0's value."""
        sending = self.rank == 0 and self.size > 1
        data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL) if sending else b""
        (size, *_), _ = self._meet(len(data))
        buffer = memoryview(data if sending else bytearray(size))
        for start in range(0, size, BROADCAST_BYTES):
            self._transfer(self._comm.Ibcast(buffer[start : start + BROADCAST_BYTES]))
        return value if self.rank == 0 else pickle.loads(buffer)

    # The next five move arrays and cannot be stopped. Use them straight after one of the collectives above.
    # A `tick` in between could make this rank stop, while the others wait for its array.

    def fence(self) -> None:
        """Wait until every rank has finished its work on the shared memory."""
        self._transfer(self._comm.Ibarrier())

    def transpose(self, rows: np.ndarray, received: np.ndarray) -> None:
        """Send row r to rank r, and put what rank r sends in row r of `received`."""
        self._transfer(self._comm.Ialltoall(rows, received))

    def share_rows(self, rows: np.ndarray) -> None:
        """Give every rank row r of rank r."""
        self._transfer(self._comm.Iallgather(self._mpi.IN_PLACE, rows))

    def send_pieces(self, sent: np.ndarray, to: Pieces, received: np.ndarray, origins: Pieces) -> None:
        """Send pieces of one array to some ranks, and put what some ranks send into pieces of another."""

        def layout(array: np.ndarray, pieces: Pieces) -> list[Any]:
            starts, lengths = zip(*(pieces.get(rank, (0, 0)) for rank in range(self.size)), strict=True)
            return [array, (lengths, starts)]

        self._transfer(self._comm.Ialltoallv(layout(sent, to), layout(received, origins)))

    def sum_in_place(self, array: np.ndarray) -> None:
        """Replace a flat array by its sum over the ranks."""
        if self.size > 1:
            for start in range(0, array.size, SUM_ITEMS):
                self._transfer(self._comm.Iallreduce(self._mpi.IN_PLACE, array[start : start + SUM_ITEMS]))

    @contextlib.contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """If the block raises InputError or SharedError on any rank, every rank raises the lowest
        rank's at its end. The block must hold no collectives."""
        failure = None
        try:
            yield
        except (InputError, SharedError) as error:
            failure = error
        failed, _ = self._meet(failure is not None)
        if any(failed):
            raise next(error for error in self.allgather(failure) if error is not None)

    def tick(self) -> None:
        """Show that this rank is at work, and let a stop take effect. Cheap enough for any inner loop."""
        if monotonic() >= self._next_look and (self.may_tick is None or self.may_tick()):
            self._look_if_due()
            if self._stoppable and self._stop_pending():
                # Every collective begins with the same exchange of headers. So this barrier meets whichever
                # one the other ranks reach next, and all raise Stopped there.
                self.barrier()

    def start_race(self) -> None:
        """From here on, count the ranks that `arrive`."""
        self._race += 1
        self._messages.arrivals.clear()
        self.barrier()

    def arrive(self) -> None:
        self._messages.tell_all(-self._race)

    def arrivals(self) -> int:
        """How many other ranks have arrived, as far as this one has heard."""
        self._messages.receive()
        return self._messages.arrivals[self._race]

    def request_stop(self) -> None:
        """Ask every rank to raise Stopped, now or in the next `stoppable` block. Safe in a signal handler."""
        self._stop_wanted = self._stops_done + 1
        self._next_look = 0.0

    @contextlib.contextmanager
    def stoppable(self) -> Iterator[None]:
        """Let ticks, collectives and the end of this block raise Stopped."""
        outer = self._stoppable
        self._stoppable = True
        self._next_look = 0.0
        try:
            yield
            # Otherwise one rank could leave the block while another stops inside it and waits for it.
            self.barrier()
        finally:
            self._stoppable = outer

    def wait(self, done: Callable[[], bool], eager_seconds: float = 0.002) -> None:
        """Poll until `done()`, keeping watch. After `eager_seconds`, leave the core to whoever needs it."""
        start = monotonic()
        while not done():
            self._look_if_due()
            waited = monotonic() - start
            if waited >= eager_seconds:
                sleep(1e-4 if waited < eager_seconds + 0.1 else 1e-3)
            elif waited > 5e-5:  # Spin first: on a busy host, yielding costs a whole time slice.
                os.sched_yield()

    def close(self) -> None:
        """Collect the messages still under way, so that MPI holds nothing of this World."""
        if self._closed:
            return
        self._closed = True
        self.barrier()
        self._messages.fall_silent()
        expected = sum(sent[self.rank] for sent in self.allgather(self._messages.sent))
        self.wait(lambda: self._messages.receive() and self._messages.received == expected)

    def _transfer(self, request: Any) -> None:
        # Poll for longer before sleeping: all ranks have arrived, and MPI moves data only when polled.
        self.wait(request.Test, eager_seconds=0.1)

    def _stop_pending(self) -> bool:
        return max(self._stop_wanted, self._messages.latest_stop) > self._stops_done

    def _look_if_due(self) -> None:
        now = monotonic()
        if now >= self._next_look:
            elapsed = now - self.last_active
            self.last_active = now
            self._next_look = now + LOOK_SECONDS
            if self.size > 1:
                self._messages.receive()
                self._messages.announce_stop(self._stop_wanted)
                self._messages.keep_watch(elapsed)


def _checked(timeout: float | None) -> float | None:
    if timeout is not None and not timeout > 0:
        raise ValueError(f"timeout must be a positive number of seconds, or None; got {timeout!r}.")
    return None if timeout == math.inf else timeout


def _private_copy(comm: Any, timeout: float | None) -> tuple[Any, Iterator[int]]:
    """A duplicate of `comm`, which keeps our traffic apart from the user's, and its unused message tags.

    MPICH has only 2,048 communicators, so all Worlds on `comm` share one duplicate, which MPI frees with it.
    """
    if comm.Get_attr(_copy_key()) is None:
        copy, request = comm.Idup()
        deadline = monotonic() + (timeout or math.inf)
        while not request.Test():
            if monotonic() > deadline:
                abort(f"Rank {comm.rank} waited more than {timeout:g} s for the other ranks to start.")
            sleep(1e-4)
        comm.Set_attr(_copy_key(), (copy, (n % 2**15 for n in itertools.count())))  # MPI promises 2**15 tags.
    return comm.Get_attr(_copy_key())


@functools.cache
def _copy_key() -> int:
    return start_mpi().Comm.Create_keyval(delete_fn=lambda comm, key, value: value[0].Free())
