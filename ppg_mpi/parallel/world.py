"""The ranks of a job, and collective operations between them that can time out and be interrupted."""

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
Pieces = dict[int, tuple[int, int]]  # Pieces maps a rank to the start and length of its piece of an array.

# A rank checks for messages at intervals of LOOK_SECONDS, while it calls `heartbeat` or waits.
LOOK_SECONDS = 0.05
BROADCAST_BYTES = 2**30  # Broadcasts are split at BROADCAST_BYTES, because counts are 32-bit before MPI 4.
# An array is summed over ranks in pieces of SUM_ITEMS, so that MPI's scratch space stays in the cache.
SUM_ITEMS = 2**18
NOTE_BYTES = 80  # A pickle of up to NOTE_BYTES travels in a collective's header, and needs no second message.
# Every collective begins with a HEADER: a stop flag, an integer and up to NOTE_BYTES of data.
HEADER = struct.Struct(f"?q{NOTE_BYTES}s")


class Stopped(Exception):
    """A stop was requested. Every rank raises this between the same two collectives."""


class World:
    """A group of MPI ranks, with collective operations that detect a hung rank and can be interrupted.

    All ranks must construct a World together. They must also call each method together, except for
    `heartbeat`, `wait`, `request_stop`, `arrive` and `arrivals`.

    Args:
        comm: An mpi4py communicator. The default is `MPI.COMM_WORLD`.
        timeout: The job ends if a rank neither calls `heartbeat` nor waits in a collective for this many
            seconds. None means no limit.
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
        # Only one thread may send heartbeats. While two run, `may_heartbeat` says whether the
        # caller is that thread.
        self.may_heartbeat: Callable[[], bool] | None = None

        hosts = self.allgather(socket.gethostname())
        if self.size == self._mpi.COMM_WORLD.size:
            unlink_shared_memory()
        ranks_by_host: dict[str, list[int]] = {}
        for rank, host in enumerate(hosts):
            ranks_by_host.setdefault(host, []).append(rank)
        self.hosts = list(ranks_by_host.values())  # `hosts` holds a list of ranks for each host.
        self.local_ranks = ranks_by_host[hosts[self.rank]]
        self.local_rank = self.local_ranks.index(self.rank)
        self.local_size = len(self.local_ranks)

    @property
    def timeout(self) -> float | None:
        """The heartbeat timeout in seconds.

        To change it, set it on every rank right after the same collective.
        """
        return self._messages.timeout

    @timeout.setter
    def timeout(self, seconds: float | None) -> None:
        self._messages.set_timeout(_checked(seconds))
        self.last_active = monotonic()

    def barrier(self) -> None:
        """Wait until every rank has called this method."""
        self._meet(0)

    def _meet(self, number: int, note: bytes = b"") -> tuple[Sequence[int], Sequence[Any]]:
        """Exchange headers, and return every rank's `number` and every rank's `note`.

        Every collective that can be interrupted starts with this exchange, which is the only place that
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
        """Return every rank's value, in rank order. This rank's entry is the same object that it passed."""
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
        """Return rank 0's `value` on every rank."""
        sending = self.rank == 0 and self.size > 1
        data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL) if sending else b""
        (size, *_), _ = self._meet(len(data))
        buffer = memoryview(data if sending else bytearray(size))
        for start in range(0, size, BROADCAST_BYTES):
            self._transfer(self._comm.Ibcast(buffer[start : start + BROADCAST_BYTES]))
        return value if self.rank == 0 else pickle.loads(buffer)

    # `fence` and the four methods after it cannot be interrupted. Call them right after
    # `barrier`, `allgather` or `broadcast`: a `heartbeat` in between could stop this rank while the
    # others wait for its array.

    def fence(self) -> None:
        """Wait until every rank has finished its work on the shared memory."""
        self._transfer(self._comm.Ibarrier())

    def transpose(self, rows: np.ndarray, received: np.ndarray) -> None:
        """Send row r to rank r, and put what rank r sends in row r of `received`."""
        self._transfer(self._comm.Ialltoall(rows, received))

    def share_rows(self, rows: np.ndarray) -> None:
        """Fill row r of `rows`, on every rank, with the values that rank r has in that row."""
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
        """Raise an InputError or SharedError from the block on all ranks, when the block ends.

        If several ranks fail, the lowest rank's error is raised. The block must not contain collectives.
        """
        failure = None
        try:
            yield
        except (InputError, SharedError) as error:
            failure = error
        failed, _ = self._meet(failure is not None)
        if any(failed):
            raise next(error for error in self.allgather(failure) if error is not None)

    def heartbeat(self) -> None:
        """Record a heartbeat, and raise Stopped if a stop is pending and allowed.

        This is cheap enough for inner loops.
        """
        if monotonic() >= self._next_look and (self.may_heartbeat is None or self.may_heartbeat()):
            self._look_if_due()
            if self._stoppable and self._stop_pending():
                # Every collective begins with the same exchange of headers, so a barrier matches whichever
                # collective the other ranks reach next, and all raise Stopped there.
                self.barrier()

    def start_race(self) -> None:
        """Start a race: a count of the ranks that report with `arrive` that they have finished."""
        self._race += 1
        self._messages.arrivals.clear()
        self.barrier()

    def arrive(self) -> None:
        """Tell the other ranks that this rank has finished the current race, without waiting for them."""
        self._messages.tell_all(-self._race)

    def arrivals(self) -> int:
        """Return how many other ranks are known to have finished the current race."""
        self._messages.receive()
        return self._messages.arrivals[self._race]

    def request_stop(self) -> None:
        """Ask every rank to raise Stopped, now or in the next `stoppable` block. Safe in a signal handler."""
        self._stop_wanted = self._stops_done + 1
        self._next_look = 0.0

    @contextlib.contextmanager
    def stoppable(self) -> Iterator[None]:
        """Within the block, let `heartbeat`, the collectives and the block's end raise Stopped."""
        outer = self._stoppable
        self._stoppable = True
        self._next_look = 0.0
        try:
            yield
            # The closing barrier keeps a rank from leaving `stoppable` while another stops
            # inside and waits for it.
            self.barrier()
        finally:
            self._stoppable = outer

    def wait(self, done: Callable[[], bool], eager_seconds: float = 0.002) -> None:
        """Poll until `done()` is true, while exchanging heartbeats.

        After `eager_seconds`, sleep between polls.
        """
        start = monotonic()
        while not done():
            self._look_if_due()
            waited = monotonic() - start
            if waited >= eager_seconds:
                sleep(1e-4 if waited < eager_seconds + 0.1 else 1e-3)
            elif waited > 5e-5:
                # A short wait spins without yielding, because on a busy host yielding
                # costs a whole time slice.
                os.sched_yield()

    def close(self) -> None:
        """Receive the messages that are still in flight, so that MPI has none pending for this World."""
        if self._closed:
            return
        self._closed = True
        self.barrier()
        self._messages.fall_silent()
        expected = sum(sent[self.rank] for sent in self.allgather(self._messages.sent))
        self.wait(lambda: self._messages.receive() and self._messages.received == expected)

    def _transfer(self, request: Any) -> None:
        # A transfer is polled for longer before sleeping: all ranks have arrived, and MPI moves
        # data only when polled.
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
    """Return a duplicate of `comm` and an iterator of unused message tags.

    The duplicate keeps this package's messages apart from the user's. MPICH allows only 2,048 communicators,
    so all Worlds on `comm` share one duplicate, which MPI frees together with `comm`.
    """
    if comm.Get_attr(_copy_key()) is None:
        copy, request = comm.Idup()
        deadline = monotonic() + (timeout or math.inf)
        while not request.Test():
            if monotonic() > deadline:
                abort(f"Rank {comm.rank} waited more than {timeout:g} s for the other ranks to start.")
            sleep(1e-4)
        # Message tags wrap around at 2**15, since the MPI standard guarantees no more.
        comm.Set_attr(_copy_key(), (copy, (n % 2**15 for n in itertools.count())))
    return comm.Get_attr(_copy_key())


@functools.cache
def _copy_key() -> int:
    return start_mpi().Comm.Create_keyval(delete_fn=lambda comm, key, value: value[0].Free())
