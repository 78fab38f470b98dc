"""All columns of some evenly spread rows of a log, in a time that does not grow with the log's length."""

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
    """About `rows` to twice as many, with the first and the last whole one. A missing file has none."""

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
        """NaN where a row, or the whole log, lacks it."""
        if name not in self._columns:
            at = self._places.get(name.lower(), math.inf)
            where = f"{self._path}, column {name}"
            values = [read_number(row[int(at)], where) if at < len(row) else math.nan for row in self._rows]
            self._columns[name] = np.array(values)
        return self._columns[name]

    @property
    def return_column(self) -> str:
        if VERSUS_RANDOM in self.names:
            return VERSUS_RANDOM
        if NORMALIZED_SCORE in self.names:
            return NORMALIZED_SCORE
        return RECENT_RETURN if np.isfinite(self[RECENT_RETURN]).any() else MEAN_RETURN

    def last(self, name: str) -> float:
        return float(self[name][-1]) if self._rows else math.nan


def _some_lines(file: BinaryIO, rows: int) -> list[bytes]:
    """The header, and then whole rows."""
    header = file.readline()
    first = file.readline()
    if b"\r" in header.rstrip() or (b"\0" in header and b"\0\0" not in header):
        # Either its lines end in CR alone, so that this is the whole file, or it is UTF-16 and is refused.
        return [header]
    start = file.tell()
    size = os.fstat(file.fileno()).st_size
    usual = max(len(header), len(first))
    lines = [first]
    if size - start > 2 * rows * usual:
        for place in np.linspace(start, size - 3 * usual, rows).astype(int).tolist():
            if place >= file.tell():
                file.seek(place)
                file.readline()  # The rest of the row in which that place lies.
                lines.append(file.readline())
    # A row without its end is being written. NFS may show zeros for bytes that have not arrived.
    whole = takewhile(lambda line: line.endswith(b"\n"), [header, *lines, *file])
    return [line for line in whole if b"\0" not in line]
