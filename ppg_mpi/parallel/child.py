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

CLOSING_SECONDS = 5.0  # A child process that has not exited this long after `close` is killed.
RESULT, ERROR, QUESTION = range(3)

# The child calls `ask(name)` to run `Child.answers[name]` in the parent and get its result.
Ask = Callable[[str], Any]


class ChildTraceback(Exception):
    """Carries a child process's traceback as text, as the `__cause__` of the error that it raised."""


class Child:
    """A handle to an object that lives in a forked process.

    Call `receive` once after constructing the handle. That call raises any error that `make` raised.

    Args:
        make: Called as `make(ask)` in the new process, and returns an object with a `close` method. The
            process is forked, so `make` need not be picklable. It must not use MPI, or a GPU that the parent
            has used.
    """

    def __init__(self, make: Callable[[Ask], Any]) -> None:
        self.answers: dict[str, Callable[[], Any]] = {}
        self._calls = 0
        self._pipe, theirs = Pipe()
        parent = os.getpid()
        for stream in sys.stdout, sys.stderr:
            # Flush before forking, or the child would write the buffered output a second time.
            stream.flush()
        with warnings.catch_warnings():
            # Python's warning about forking with threads is silenced: our threads hold no
            # lock that the child needs.
            warnings.simplefilter("ignore", DeprecationWarning)
            self.pid = os.fork()
        if not self.pid:
            try:
                _serve(make, theirs, parent)
            finally:
                os._exit(0)  # Skip the exit handlers inherited from the parent, which would finalise MPI.
        theirs.close()
        self.close = weakref.finalize(self, _end, self._pipe, self.pid, parent)

    def send(self, method: str, *arguments: Any) -> None:
        """Start a call of the object's `method` in the child process, without waiting for the result."""
        self._calls += 1
        # A send to a dead child process is ignored, because the next `receive` reports its death.
        with suppress(ConnectionError):
            self._pipe.send((self._calls, method, arguments))

    def receive(self) -> Any:
        """Wait for the result of the latest call.

        Results of earlier calls that an error left unread are dropped.
        """
        while True:
            try:
                call, kind, value = self._pipe.recv()
            except (EOFError, ConnectionError):
                raise ChildProcessError(
                    f"The child process {self.pid} has crashed or been killed. "
                    "Check its output, and the free memory."
                ) from None
            if kind == QUESTION:
                self._pipe.send((call, None, self.answers[value]()))
            elif call == self._calls and kind == ERROR:
                error, text = value
                raise error from ChildTraceback(text)
            elif call == self._calls:
                return value


def _serve(make: Callable[[Ask], Any], pipe: Connection, parent: int) -> None:
    # gc.freeze keeps the child from collecting inherited objects, which could delete the parent's files.
    gc.freeze()
    # The child ignores the signals that terminals and Slurm send to a whole job. Its parent
    # decides when it exits.
    signal.set_wakeup_fd(-1)
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGUSR1:
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_end_with, args=[parent], daemon=True).start()
    # `early` holds the calls that arrived while the child was waiting for the parent's answer to `ask`.
    early = []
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

    # `served` holds the object whose methods the parent calls, and stays empty if `make` fails.
    served: list[Any] = []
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
    """Exit when the parent process dies, even if the child's main thread is stuck."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def _end(pipe: Connection, pid: int, parent: int) -> None:
    # Processes that are forked later inherit this finalizer, but only the child's own parent may end it.
    if os.getpid() != parent:
        return
    deadline = time.monotonic() + CLOSING_SECONDS
    with suppress(ConnectionError, EOFError):
        pipe.send((0, "close", ()))
        while pipe.poll(max(0, deadline - time.monotonic())):
            # Drain the pipe, since the child may be blocked sending a result. EOFError means that it exited.
            pipe.recv_bytes()
    pipe.close()
    with suppress(ChildProcessError, ProcessLookupError):
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
