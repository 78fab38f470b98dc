"""Reading one column of a CSV log, with its steps and times. The log may be ours or OpenAI's."""

import math
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ppg_mpi.csv_files import read_rows
from ppg_mpi.errors import InputError, did_you_mean

STEPS = "Misc/InteractCount"
SECONDS = "Misc/TimeElapsed"
RECENT_RETURN = "EpRewRecent"
MEAN_RETURN = "EpRewMean"
NORMALIZED_SCORE = "NormalizedScore"  # Runs that train on several Procgen games log NormalizedScore.
# A zero-sum game's mean return is meaningless, so its log also has scores against a random player and against
# old copies of the policy.
VERSUS_RANDOM = "Versus/Random"
VERSUS_SNAPSHOTS = "Versus/Snapshots"
# OTHER_NAMES gives OpenAI Baselines' names for the step and time columns, in lower case.
OTHER_NAMES = {STEPS.lower(): "misc/total_timesteps", SECONDS.lower(): "misc/time_elapsed"}
# The PPG paper's result files have no column of step counts, so each row is taken as this many steps.
PUBLISHED_STEPS_PER_ROW = 65_536
PLAIN_NUMBERS = "Save numbers with a decimal point, and no thousands separator or unit."


class MissingColumn(InputError):
    """The log may be valid, but it lacks the requested column."""


class Curve(NamedTuple):
    """A log column's values, with the steps and seconds at which they were logged. Each has shape (rows,)."""

    steps: np.ndarray
    values: np.ndarray
    seconds: np.ndarray  # `seconds` is NaN where the log records no elapsed time.


def read_column(path: Path, column: str) -> Curve:
    """Read the rows in which `column` has a finite value. The curve is empty if there are none yet."""
    return Curve(*np.fromiter(_points(path, column), (float, 3)).T)


def return_column(logs: Iterable[Path]) -> str:
    """Choose the column by which to compare the returns of these logs.

    It is EpRewRecent if every log has that from its first row on. Otherwise it is EpRewMean, which lags
    behind but which all logs have. If all the runs are competitive games, it is the score against a random
    player.
    """
    logs = list(filter(Path.exists, logs))
    headers = list(filter(None, map(column_names, logs)))
    if headers and all(VERSUS_RANDOM in names for names in headers):
        return VERSUS_RANDOM
    column = MEAN_RETURN
    for log in logs:
        with closing(_rows(log)) as rows:
            (_, names) = next(rows, (0, []))
            (_, first) = next(rows, (0, []))
        if not first:
            continue
        if not dict(zip(names, first, strict=False)).get(RECENT_RETURN):
            return MEAN_RETURN
        if len(read_column(log, RECENT_RETURN).steps):
            column = RECENT_RETURN
        elif len(read_column(log, MEAN_RETURN).steps):
            return MEAN_RETURN
    return column


def column_names(log: Path) -> list[str]:
    """Return the names in a log's header."""
    with closing(_rows(log)) as rows:
        return next(rows, (0, []))[1]


def _points(path: Path, column: str) -> Iterator[tuple[float, float, float]]:
    rows = _rows(path)
    last = 0.0
    _, names = next(rows, (0, []))
    while names and not names[-1]:
        names.pop()
    for count, (line, cells) in enumerate(rows, start=1):
        where = f"{path}, line {line}"
        if count == 1:
            value_at = _position(path, names, column)
            steps_at = _position(path, names, STEPS) if len(names) > 1 else None
            seconds_at = next(iter(_positions(names, SECONDS)), None)
        if any(cells[len(names) :]):
            raise InputError(f"{where} has more cells than the header's {len(names)}. {PLAIN_NUMBERS}")
        cells += [""] * (len(names) - len(cells))
        # Rows without a value are skipped: OpenAI's logs have them in auxiliary epochs, and ours
        # until an episode ends.
        if not math.isfinite(value := read_number(cells[value_at], where)):
            continue
        step = count * PUBLISHED_STEPS_PER_ROW if steps_at is None else _steps(cells[steps_at], where)
        if step < last:
            raise InputError(
                f"{where}: {STEPS} falls from {last:.0f} to {step:.0f}. Keep one run in each file, in order."
            )
        last = step
        seconds = math.nan if seconds_at is None else read_number(cells[seconds_at], where)
        yield step, value, seconds


def _rows(path: Path) -> Generator[tuple[int, list[str]], None, None]:
    """Yield the line number and the cells of the header, and then of each complete row."""
    width = 0
    for row in read_rows(path):
        width = width or len(row.cells)
        # A row with too few cells and no newline is still being written, so it is skipped.
        if row.has_line_end or len(row.cells) >= width:
            yield row.line, row.cells


def _positions(names: list[str], column: str) -> list[int]:
    return [
        at
        for at, name in enumerate(names)
        if name.lower() in (column.lower(), OTHER_NAMES.get(column.lower()))
    ]


def _position(path: Path, names: list[str], column: str) -> int:
    positions = _positions(names, column)
    if not positions:
        raise MissingColumn(
            f"{path} has no column {column}.{did_you_mean(column, names)} Its first line must be the header, "
            f"and has: {', '.join(names):.1000}"
        )
    if len(positions) > 1:
        raise InputError(f"{path} has {len(positions)} columns named {column}. Keep one.")
    return positions[0]


def read_number(cell: str, where: str) -> float:
    """Parse a cell as a float; an empty cell is NaN. `where` names the place in an error message."""
    try:
        return float(cell or "nan")
    except ValueError:
        raise InputError(f"{where}: {cell!r:.40} is not a plain number. {PLAIN_NUMBERS}") from None


def _steps(cell: str, where: str) -> float:
    steps = read_number(cell, where)
    # A step count that ends in .000 is refused, since a spreadsheet may have written 65,000 as 65.000.
    if not (steps >= 0 and steps.is_integer()) or cell.endswith(".000"):
        fix = "Remove any thousands separator, and any row that the run did not write."
        raise InputError(f"{where}: {STEPS} is {cell!r:.40}, which is not a step count. {fix}")
    return steps
