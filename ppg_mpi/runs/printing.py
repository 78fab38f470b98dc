"""Prints text that may come from someone else's run, with terminal control characters escaped."""

import sys
import unicodedata


def printable(text: str) -> str:
    """Return the text as one line, with each control character escaped as in a Python string literal."""
    return "".join(
        letter if letter.isprintable() or unicodedata.category(letter) == "Zs" else ascii(letter)[1:-1]
        for letter in text
    )


def printable_lines(text: str) -> str:
    """Escape control characters, but keep the line breaks."""
    return "\n".join(map(printable, text.split("\n")))


def print_result(text: str) -> None:
    """Print to standard output, with control characters escaped."""
    print(printable_lines(text), flush=True)


def print_note(text: str) -> None:
    """Print to standard error, with control characters escaped."""
    print(printable_lines(text), file=sys.stderr, flush=True)
