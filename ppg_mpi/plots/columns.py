"""One column of a log against its steps. The CSV may be ours, OpenAI's, or one that a spreadsheet saved."""

import csv
import functools
import itertools
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ppg_mpi.errors import InputError, did_you_mean

STEPS, SECONDS = "Misc/InteractCount", "Misc/TimeElapsed"
# What OpenAI's baselines call these columns. Letter case is ignored.
OTHER_NAMES = {STEPS.lower(): "misc/total_timesteps", SECONDS.lower(): "misc/time_elapsed"}
PUBLISHED_STEPS_PER_ROW = 65_536  # The PPG paper's files have one column, and no steps.
LINES_BEFORE_HEADER = 100  # A spreadsheet's title may come first.
NO_VALUE = {"", "na", "n/a", "#n/a", "null", "none"}
DECIMAL_COMMA = re.compile(r"[-+]?\d*,\d+([eE][-+]?\d+)?")
MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")


class MissingColumn(InputError):
    """The file may be sound, but it lacks the column."""


class Curve(NamedTuple):
    steps: np.ndarray
    values: np.ndarray
    seconds: np.ndarray  # NaN where the log has none


def read_column(path: Path, column: str) -> Curve:
    """The rows that have a finite value; empty if there is none yet. The file is read as a stream."""
    try:
        points = np.fromiter(_Log(path, column).points(column), (float, 3))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text. In a spreadsheet, save it as CSV UTF-8.") from None
    return Curve(*points.T)


class _Log:
    def __init__(self, path: Path, column: str) -> None:
        self._path = path
        with path.open(encoding="utf-8-sig") as file:
            lines = list(itertools.islice(file, LINES_BEFORE_HEADER)) or [""]
        if "\0" in lines[0]:
            raise UnicodeError
        wanted = {STEPS.lower(), OTHER_NAMES[STEPS.lower()], column.lower()}
        is_header = (wanted & set(map(str.lower, _split(line)[1])) for line in lines)
        self._header_line = next(itertools.compress(itertools.count(), is_header), 0)
        self._separator, self._names = _split(lines[self._header_line])

    def points(self, column: str) -> Iterator[tuple[float, float, float]]:
        if next(self._rows(), None) is None:
            return
        value_at = self._position(column)
        steps_at = self._position(STEPS) if len(self._names) > 1 else None
        seconds_at = next(iter(self._positions(SECONDS)), None)
        last = 0.0
        for count, (line, cells) in enumerate(self._rows(), start=1):
            # OpenAI's logs leave the cell empty in each auxiliary epoch; ours have NaN until an episode ends.
            if not math.isfinite(value := self._number(cells[value_at], line)):
                continue
            step = count * PUBLISHED_STEPS_PER_ROW if steps_at is None else self._steps(cells[steps_at], line)
            if step < last:
                raise self._error(
                    line,
                    f"{STEPS} falls from {last:.0f} to {step:.0f}. "
                    "Keep one run in each file, in the order of its steps.",
                )
            yield (
                (last := step),
                value,
                math.nan if seconds_at is None else self._number(cells[seconds_at], line),
            )

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        """Each row's line number, and a cell for each name."""
        width, separator = len(self._names), self._separator
        with self._path.open(encoding="utf-8-sig") as file:
            lines = itertools.islice(enumerate(file, 1), self._header_line + 1, None)
            for line, text in lines:
                # For a line with no quotes, split does the csv module's work, and much sooner.
                cells = text.split(separator) if '"' not in text else self._quoted(line, text, lines)
                # A blank line is no row, but an empty cell is one: in a file without steps, it takes its
                # turn.
                if text.isspace() or (len(cells) < width and not text.endswith("\n") and '"' not in text):
                    continue  # In the second case, the run is writing this row now.
                if len(cells) > width and "".join(cells[width:]).strip():
                    raise InputError(
                        f"{self._path}, line {line} has more cells than the header's {width}. "
                        "If its numbers have decimal commas, save it with semicolons between the cells."
                    )
                yield line, cells if len(cells) >= width else cells + [""] * width

    def _quoted(self, line: int, text: str, later: Iterator[tuple[int, str]]) -> list[str]:
        """A quoted cell may go on into `later` lines."""
        source = itertools.chain([text], (more for _, more in later))
        try:
            return next(csv.reader(source, delimiter=self._separator, skipinitialspace=True))
        except csv.Error as error:
            raise self._error(line, f"{error}. Look for a stray quote.") from None

    def _positions(self, column: str) -> list[int]:
        names = (column.lower(), OTHER_NAMES.get(column.lower()))
        return [at for at, name in enumerate(self._names) if name.lower() in names]

    def _position(self, column: str) -> int:
        positions = self._positions(column)
        if not positions:
            hint, listed = did_you_mean(column, self._names), ", ".join(self._names)
            raise MissingColumn(f"{self._path} has no column {column}.{hint} Its header has: {listed:.1000}")
        if len(positions) > 1:
            raise InputError(f"{self._path} has {len(positions)} columns named {column}. Keep one.")
        return positions[0]

    @functools.cached_property
    def _has_decimal_commas(self) -> bool:
        """Whether some cell, such as 0,25, can only be read so."""
        rows = (cells for _, cells in self._rows() if "," in "".join(cells))
        stripped = (cell.strip() for cells in rows for cell in cells)
        return any(DECIMAL_COMMA.fullmatch(cell) and not MAYBE_THOUSANDS.fullmatch(cell) for cell in stripped)

    def _number(self, cell: str, line: int) -> float:
        cell = cell.strip()
        # Guessing wrong would be out by a factor of 1,000, and the plot would not show it.
        if MAYBE_THOUSANDS.fullmatch(cell) and ("." if self._has_decimal_commas else ",") in cell:
            raise self._unclear_separator(cell, line)
        try:
            return float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
        except ValueError:
            if cell.lower() in NO_VALUE:
                return math.nan
            fix = "Remove thousands separators, units and any row that the run did not write."
            raise self._error(line, f"{cell!r:.40} is not a plain number. {fix}") from None

    def _steps(self, cell: str, line: int) -> float:
        if MAYBE_THOUSANDS.fullmatch(cell := cell.strip()):
            raise self._unclear_separator(cell, line)
        steps = self._number(cell, line)
        if not (steps >= 0 and steps.is_integer()):
            fix = "Remove any row that the run did not write, or plot a column that is logged with the steps."
            raise self._error(line, f"{STEPS} is {cell!r:.40}, which is no count of steps. {fix}")
        return steps

    def _unclear_separator(self, cell: str, line: int) -> InputError:
        fix = "Save the numbers with decimal points and no thousands separators."
        return self._error(line, f"{cell!r:.40} may hold a thousands separator or a decimal mark. {fix}")

    def _error(self, line: int, text: str) -> InputError:
        return InputError(f"{self._path}, line {line}: {text}")


def _split(header: str) -> tuple[str, list[str]]:
    """The separator of a header line, and its names."""
    header = header[:10_000]
    try:
        separator = csv.Sniffer().sniff(header, ";,\t|").delimiter
    except csv.Error:
        separator = ";"  # There is one column. This leaves its decimal commas alone.
    names = [
        name.strip() for name in next(csv.reader([header], delimiter=separator, skipinitialspace=True), [])
    ]
    while names and not names[-1]:
        names.pop()
    return separator, names
