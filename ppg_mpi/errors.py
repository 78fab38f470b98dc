"""Errors whose message is meant for the user, and is shown without a traceback."""

import difflib
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """Bad input, found before any work starts. The message names the cause and the fix. Exit status 2."""


class SharedError(RuntimeError):
    """A failure that every rank raises at the same point, so that none is left waiting. Exit status 1."""


class EnvironmentFailed(SharedError):
    """An environment raised an exception (see `__cause__`), or it returned NaN or infinity."""

    def for_the_caller(self, ranks: int) -> BaseException:
        """Return the exception to raise in the user's program.

        With a single rank, no other rank can be left waiting, so the program gets the environment's own
        exception.
        """
        return self.__cause__ if ranks == 1 and self.__cause__ else self


class NotFinite(ArithmeticError):
    """An environment produced NaN or infinity.

    The message completes a sentence that names the environment.
    """

    def __init__(self, what: str) -> None:
        super().__init__(f"gave a non-finite {what}")


class Stop(Exception):
    """Raise this in `train_fn`'s callback to finish the run early.

    Every rank stops after the current iteration. The run writes a checkpoint and counts as finished, so
    `train_fn` returns normally.
    """


class RunStopped(SystemExit):
    """A signal stopped the run, after a checkpoint was written.

    If it is not caught, the exit status is 75.
    """

    def __init__(self) -> None:
        super().__init__(os.EX_TEMPFAIL)


@contextmanager
def exit_is_failure() -> Iterator[None]:
    """Turn sys.exit(0) in a user's environment or model into an error.

    Otherwise an unfinished job would exit with status 0, and look finished.
    """
    try:
        yield
    except SystemExit as error:
        if error.code not in (0, None):
            raise
        raise RuntimeError(
            "An environment, encoder or extension called sys.exit() before the work was done. Remove that "
            "call."
        ) from error


def discard_output() -> None:
    """Redirect stdout to the null device after a broken pipe, or Python would fail again when it exits."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def install_hint(extra: str) -> str:
    """Return a sentence on how to install an optional extra. The project is not on a package index."""
    return f"In the project's folder, run: pip install '.[{extra}]'"


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return " Did you mean X?" for the known word nearest to `word`, or "" if none is near."""
    by_lower_case = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[nearest[0]]}?" if nearest else ""
