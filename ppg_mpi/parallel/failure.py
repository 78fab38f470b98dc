"""Stops a job cleanly on a signal, and ends the whole job when one rank fails or hangs."""

import contextlib
import math
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator

from ppg_mpi.errors import InputError, SharedError
from ppg_mpi.parallel.launcher import abort
from ppg_mpi.parallel.world import LOOK_SECONDS, Stopped, World

# The watchdog interrupts the main thread with this signal. Processes ignore SIGURG by default, so one that
# arrives late is harmless.
INTERRUPT = signal.SIGURG
# A stuck thread that the watchdog interrupts gets this many seconds to raise, before the process is ended.
UNWIND_SECONDS = 5.0
# A signal that repeats within this many seconds counts once, since the MPI launcher may have forwarded it.
REPEAT_SECONDS = 0.5


@contextlib.contextmanager
def stop_on_signals(world: World) -> Iterator[None]:
    """Within the block, SIGUSR1, SIGTERM and SIGINT ask all ranks to stop.

    A second SIGTERM or SIGINT ends the job at once. Outside the main thread, this context manager does
    nothing.
    """
    if not _on_main_thread():
        yield
        return
    # Python's signal handlers cannot run while the main thread is stuck in C code, so a second thread reads
    # the signals from this socket.
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    thread = threading.Thread(target=_end_at_a_second_signal, args=[reader], daemon=True)
    previous = signal.set_wakeup_fd(writer.fileno())
    thread.start()
    try:
        with _handling([signal.SIGUSR1, signal.SIGTERM, signal.SIGINT], world.request_stop):
            yield
    finally:
        signal.set_wakeup_fd(previous)
        writer.shutdown(socket.SHUT_WR)
        thread.join()
        reader.close()
        writer.close()


def _end_at_a_second_signal(reader: socket.socket) -> None:
    first = math.inf
    while number := reader.recv(1):
        if number[0] in (signal.SIGTERM, signal.SIGINT):
            if time.monotonic() > first + REPEAT_SECONDS:
                abort(
                    "A second signal ends the job without waiting for a checkpoint. "
                    "The last saved checkpoint is intact."
                )
            first = min(first, time.monotonic())


@contextlib.contextmanager
def end_job_on_failure(world: World) -> Iterator[None]:
    """End the job if this rank raises in the block, or hangs there for longer than the World's timeout.

    Errors that all ranks raise together propagate as usual. In a job of one rank every error propagates,
    because no other rank is left waiting.
    """
    try:
        with _watchdog(world):
            yield
    except (InputError, SharedError, Stopped):
        raise
    except BaseException:
        if world.size == 1:
            raise
        abort(f"Rank {world.rank} failed, which ends the job.\n{traceback.format_exc()}")


@contextlib.contextmanager
def _watchdog(world: World) -> Iterator[None]:
    """Detect from a second thread that the calling thread hangs. No other rank may be left to notice it."""
    watched = threading.get_ident()
    can_raise = world.size == 1 and _on_main_thread()
    finished = threading.Event()
    report = ""

    def watch() -> None:
        nonlocal report
        if not _goes_idle(world, finished):
            return
        stack = "".join(traceback.format_stack(sys._current_frames()[watched], limit=6))
        report = (
            f"Rank {world.rank} has been stuck for more than {world.timeout:g} s. "
            f"If it is only slow, raise the timeout. It was at:\n{stack.rstrip()}"
        )
        if can_raise:
            signal.pthread_kill(watched, INTERRUPT)
            if finished.wait(UNWIND_SECONDS):
                return
        # The watchdog aborts even a job of one rank if it is stuck in C code, where it
        # cannot raise an exception.
        abort(report)

    def raise_report() -> None:
        if report:
            raise SharedError(report)

    thread = threading.Thread(target=watch, name="ppg_mpi watchdog", daemon=True)
    with _handling([INTERRUPT] if can_raise else [], raise_report):
        thread.start()
        try:
            yield
        finally:
            finished.set()
            thread.join()


def _goes_idle(world: World, finished: threading.Event) -> bool:
    """Block until the rank has been idle for its timeout (True) or `finished` is set (False)."""
    # Idle time is the sum of the watchdog's naps, because the clock also runs while Slurm suspends the job.
    idle = 0.0
    seen = world.last_active
    while idle <= (timeout := world.timeout or math.inf) + LOOK_SECONDS:
        nap = min(timeout / 20, 0.25)
        if finished.wait(nap):
            return False
        if world.last_active == seen:
            idle += nap
        else:
            idle = 0.0
            seen = world.last_active
    return True


@contextlib.contextmanager
def _handling(numbers: list[signal.Signals], handler: Callable[[], None]) -> Iterator[None]:
    previous = {}
    if _on_main_thread():  # Python lets only the main thread set signal handlers.
        previous = {number: signal.signal(number, lambda *_: handler()) for number in numbers}
    try:
        yield
    finally:
        for number, old in previous.items():
            # `old` is None if C code installed the previous signal handler, so the default one is restored.
            signal.signal(number, signal.SIG_DFL if old is None else old)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
