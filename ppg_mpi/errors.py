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
    """An environment raised an exception, which is the `__cause__`, or it returned NaN or infinity."""

    def for_the_caller(self, ranks: int) -> BaseException:
        """With one rank nobody is left waiting, so a program can catch the environment's own exception."""
        return self.__cause__ if ranks == 1 and self.__cause__ else self


class NotFinite(ArithmeticError):
    """The message goes on a sentence about an environment."""

    def __init__(self, what: str) -> None:
        super().__init__(f"gave a non-finite {what}")


class Stop(Exception):
    """Raise this in a callback to finish the run early, on every rank, with a checkpoint and status 0."""


class RunStopped(SystemExit):
    """A signal stopped the run, and a checkpoint is written. If nobody catches it, the exit status is 75."""

    def __init__(self) -> None:
        super().__init__(os.EX_TEMPFAIL)


@contextmanager
def exit_is_failure() -> Iterator[None]:
    """Around users' environments and models, whose sys.exit(0) would pass an unfinished job off as
    finished.
    """
    try:
        yield
    except SystemExit as error:
        if error.code not in (0, None):
            raise
        raise RuntimeError(
            "An environment, encoder or extension called sys.exit() before the work was done."
        ) from error


def discard_output() -> None:
    """Once stdout's reader has gone. Python would otherwise fail again when it flushes at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def install_hint(extra: str) -> str:
    """The project is in no package index, so an extra comes from its folder."""
    return f"In the project's folder, run: pip install '.[{extra}]'"


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the nearest known word; empty if none is near."""
    by_lower_case = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[nearest[0]]}?" if nearest else ""
