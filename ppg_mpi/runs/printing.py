"""Printing text that may come from someone else's run, and so must not control the terminal."""

import sys
import unicodedata


def printable(text: str) -> str:
    """One line, in which each control character is spelt out as Python would write it."""
    return "".join(
        letter if letter.isprintable() or unicodedata.category(letter) == "Zs" else ascii(letter)[1:-1]
        for letter in text
    )


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def print_result(text: str) -> None:
    print(printable_lines(text), flush=True)


def print_note(text: str) -> None:
    print(printable_lines(text), file=sys.stderr, flush=True)
