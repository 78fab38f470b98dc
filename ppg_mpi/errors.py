"""Errors whose message is meant for the user, and is shown without a traceback."""

import difflib
import os
from collections.abc import Iterable


class InputError(ValueError):
    """Bad input, found before any work starts. The message names the cause and the fix. Exit status 2."""


class SharedError(RuntimeError):
    """A failure that every rank raises at the same point, so that none is left waiting. Exit status 1."""


class RunStopped(SystemExit):
    """A signal stopped the run, and a checkpoint is written. If nobody catches it, the exit status is 75."""

    def __init__(self) -> None:
        super().__init__(os.EX_TEMPFAIL)


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the nearest known word; empty if none is near."""
    by_lower_case = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[nearest[0]]}?" if nearest else ""
