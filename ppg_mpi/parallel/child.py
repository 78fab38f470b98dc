"""An object that lives in a forked process, and is called through a pipe."""

import gc
import os
import pickle
import signal
import sys
import threading
import time
import traceback
import warnings
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection, Pipe
from typing import Any

CLOSING_SECONDS = 5.0  # A process that has not ended by then is killed.
RESULT, ERROR, QUESTION = range(3)

Ask = Callable[[str], Any]  # With this, the object gets the result of one of the parent's `answers`.


class ChildTraceback(Exception):
    """The cause of an error that comes from a child. Its text is the traceback there."""


class Child:
    """`make(ask)` runs in the new process, and returns an object with a `close` method.

    The process is forked, so `make` may be any function. It must use neither MPI nor a GPU that the parent
    has used. `receive` must follow the constructor, and raises whatever `make` has raised.
    """

    def __init__(self, make: Callable[[Ask], Any]) -> None:
        self.answers: dict[str, Callable[[], Any]] = {}
        self._calls = 0
        self._pipe, theirs = Pipe()
        parent = os.getpid()
        for stream in sys.stdout, sys.stderr:
            stream.flush()  # The child would write what is buffered a second time.
        with warnings.catch_warnings():
            warnings.simplefilter(
                "ignore", DeprecationWarning
            )  # Our other threads hold no lock that it needs.
            self.pid = os.fork()
        if not self.pid:
            try:
                _serve(make, theirs, parent)
            finally:
                os._exit(0)  # Without the parent's exit handlers, which would end MPI.
        theirs.close()
        self.close = weakref.finalize(self, _end, self._pipe, self.pid, parent)

    def send(self, method: str, *arguments: Any) -> None:
        """Begin a call, and return at once."""
        self._calls += 1
        with suppress(ConnectionError):  # `receive` reports it.
            self._pipe.send((self._calls, method, arguments))

    def receive(self) -> Any:
        """The result of the last call. Those of earlier ones, which an error has left unread, are dropped."""
        while True:
            try:
                call, kind, value = self._pipe.recv()
            except (EOFError, ConnectionError):
                raise ChildProcessError(f"Its process, {self.pid}, has crashed or been killed.") from None
            if kind == QUESTION:
                self._pipe.send((call, None, self.answers[value]()))
            elif call == self._calls and kind == ERROR:
                error, text = value
                raise error from ChildTraceback(text)
            elif call == self._calls:
                return value


def _serve(make: Callable[[Ask], Any], pipe: Connection, parent: int) -> None:
    gc.freeze()  # Collecting the parent's garbage here could remove its files.
    # A terminal and Slurm signal every process of a job. The parent decides when this one ends.
    signal.set_wakeup_fd(-1)
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGUSR1:
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_end_with, args=[parent], daemon=True).start()
    early = []  # Calls that came while a question was open.
    call = 0

    def ask(question: str) -> Any:
        pipe.send((call, QUESTION, question))
        while (message := pipe.recv())[1] is not None:
            early.append(message)
            if message[1] == "close":
                raise ConnectionError
        return message[2]

    def reply(function: Callable[[], Any]) -> None:
        try:
            pipe.send((call, RESULT, function()))
        except BaseException as error:
            pipe.send((call, ERROR, (_sendable(error), traceback.format_exc())))

    served: list[Any] = []  # It stays empty if `make` fails.
    reply(lambda: served.append(make(ask)))
    while True:
        call, method, arguments = early.pop(0) if early else pipe.recv()
        if method == "close":
            break
        reply(partial(getattr(served[0], method), *arguments))
    for one in served:
        one.close()
    for stream in sys.stdout, sys.stderr:
        stream.flush()


def _sendable(error: BaseException) -> BaseException:
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(repr(error))


def _end_with(parent: int) -> None:
    """Also if the parent is killed while this process is stuck."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def _end(pipe: Connection, pid: int, parent: int) -> None:
    if os.getpid() != parent:  # A later child has inherited this object, and dropped it.
        return
    deadline = time.monotonic() + CLOSING_SECONDS
    with suppress(ConnectionError, EOFError):
        pipe.send((0, "close", ()))
        while pipe.poll(max(0, deadline - time.monotonic())):
            pipe.recv_bytes()  # It may be blocked in sending a result. Its end raises EOFError.
    pipe.close()
    with suppress(ChildProcessError, ProcessLookupError):
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
