"""Reading an evenly spaced sample of a log's rows, in a time that does not grow with the log's length."""

import math
import os
from itertools import takewhile
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ppg_mpi.csv_files import tidy_rows
from ppg_mpi.errors import InputError
from ppg_mpi.plots.columns import (
    MEAN_RETURN,
    NORMALIZED_SCORE,
    RECENT_RETURN,
    STEPS,
    VERSUS_RANDOM,
    read_number,
)

MOST_ROWS = 1000


class Sample:
    """An evenly spaced sample of a log's rows. `sample[name]` is a column, as an array.

    A long log gives about `rows` to twice as many rows, including the first and the last complete one. A
    missing file gives an empty sample.
    """

    def __init__(self, path: Path, rows: int = MOST_ROWS) -> None:
        self._path = path
        try:
            with path.open("rb") as file:
                lines = _some_lines(file, rows)
        except FileNotFoundError:
            lines = []
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
        self.names, *cells = [row.cells for row in tidy_rows(lines, str(path))] or [[]]
        self._places = {name.lower(): at for at, name in enumerate(self.names)}
        self._rows = [row for row in cells if any(row)]
        self._columns: dict[str, np.ndarray] = {}
        self.steps = self[STEPS]
        if (
            any(any(row[len(self.names) :]) for row in self._rows)
            or not (np.diff(self.steps, prepend=0) >= 0).all()
        ):
            raise InputError(
                f"{path} is not as a run writes it: the header first, then rows in the order of {STEPS}, "
                "with decimal points. Restore it."
            )

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, name: str) -> np.ndarray:
        """Return a column, with NaN for each row that lacks it, even if the whole log does."""
        if name not in self._columns:
            at = self._places.get(name.lower(), math.inf)
            where = f"{self._path}, column {name}"
            values = [read_number(row[int(at)], where) if at < len(row) else math.nan for row in self._rows]
            self._columns[name] = np.array(values)
        return self._columns[name]

    @property
    def return_column(self) -> str:
        """The name of the column that best shows this run's performance."""
        if VERSUS_RANDOM in self.names:
            return VERSUS_RANDOM
        if NORMALIZED_SCORE in self.names:
            return NORMALIZED_SCORE
        return RECENT_RETURN if np.isfinite(self[RECENT_RETURN]).any() else MEAN_RETURN

    def last(self, name: str) -> float:
        """Return a column's value in the last row, or NaN if there are no rows."""
        return float(self[name][-1]) if self._rows else math.nan


def _some_lines(file: BinaryIO, rows: int) -> list[bytes]:
    """Return the header, followed by about `rows` evenly spaced complete lines."""
    header = file.readline()
    first = file.readline()
    if b"\r" in header.rstrip() or (b"\0" in header and b"\0\0" not in header):
        # These files cannot be sampled by line. If lines end in CR alone, `header` is already the whole file.
        # If NUL bytes alternate with other bytes, the file is in UTF-16, and `tidy_rows` will refuse it.
        return [header]
    start = file.tell()
    size = os.fstat(file.fileno()).st_size
    usual = max(len(header), len(first))
    lines = [first]
    if size - start > 2 * rows * usual:
        for place in np.linspace(start, size - 3 * usual, rows).astype(int).tolist():
            if place >= file.tell():
                file.seek(place)
                file.readline()  # Skip the rest of the row that the seek landed in.
                lines.append(file.readline())
    # Skip incomplete data: a row without a newline is still being written, and NFS may show zeros for bytes
    # that have not arrived.
    whole = takewhile(lambda line: line.endswith(b"\n"), [header, *lines, *file])
    return [line for line in whole if b"\0" not in line]
