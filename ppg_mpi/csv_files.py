"""Reading CSV files: a run's logs, OpenAI's logs and robots' clips. The csv module does all the parsing."""

import codecs
import csv
from collections.abc import Generator, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from ppg_mpi.errors import InputError

# csv.Sniffer gets only this many characters, because its time can grow with the square of their number.
SNIFFED_CHARACTERS = 1000


class Row(NamedTuple):
    """One row of a CSV file."""

    line: int  # `line` is the row's line number in the file, counted from 1.
    cells: list[str]
    # `has_line_end` is false for a last row without a newline, which may still be being written.
    has_line_end: bool


def split_cells(lines: Iterable[bytes], errors: str = "strict", **dialect: Any) -> Iterator[list[str]]:
    """Parse UTF-8 lines as CSV. With the defaults, this returns exactly the cells that csv.writer wrote."""
    return csv.reader(codecs.iterdecode(lines, "utf-8-sig", errors), **dialect)


def read_rows(path: Path) -> Generator[Row, None, None]:
    """Yield the rows of the CSV file at `path`, cleaned up as by `tidy_rows`."""
    try:
        with path.open("rb") as file:
            yield from tidy_rows(file, str(path))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def tidy_rows(
    chunks: Iterable[bytes], where: str, delimiters: str = ",;\t", titles: int = 0
) -> Iterator[Row]:
    """Yield the rows of a CSV file that a person or a spreadsheet may have saved.

    Blank lines are skipped, and spaces around cells are removed.

    Args:
        chunks: The file's contents, in pieces that each hold whole lines.
        where: The file's name, for error messages.
        delimiters: The characters that may separate cells, in order of preference.
        titles: The number of title lines that may come before the table.
    """
    # Lines are split again with bytes.splitlines, because iterating over a binary file does
    # not split at a lone CR.
    every_line = (line for chunk in chunks for line in chunk.splitlines(keepends=True))
    numbered = ((number, line) for number, line in enumerate(every_line, 1) if line.strip())
    top = list(islice(numbered, titles + 1))
    longest = max((line for _, line in top), key=len, default=b"")
    if b"\0" in longest:
        raise InputError(f"{where} is not UTF-8 text. In a spreadsheet, save it as CSV UTF-8.")
    delimiter = _sniff(longest, delimiters)
    for number, line in chain(top, numbered):
        try:
            # Bytes that are not UTF-8 are replaced, which is harmless in a title or a note. A number that
            # contains one is rejected later, when it is parsed.
            cells = next(split_cells([line], "replace", delimiter=delimiter, skipinitialspace=True), [])
            if cells and cells[-1].endswith(("\n", "\r")):
                raise csv.Error("a quote is left open")
        except csv.Error as error:
            raise InputError(f"{where} is not valid CSV: {error}. Look for a stray quote.") from None
        if cells:
            yield Row(number, [cell.strip() for cell in cells], line.endswith((b"\n", b"\r")))


def _sniff(line: bytes, delimiters: str) -> str:
    sniffer = csv.Sniffer()
    sniffer.preferred = list(delimiters)
    try:
        return sniffer.sniff(line.strip()[:SNIFFED_CHARACTERS].decode(errors="replace"), delimiters).delimiter
    except csv.Error:
        # csv.Sniffer fails on a file of one column, which has no delimiter, so a comma is assumed.
        return ","
