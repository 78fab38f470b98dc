"""One column of a log against its steps. The CSV may be ours, OpenAI's, or one that a spreadsheet saved."""

import csv
import io
import math
import re
from pathlib import Path

import numpy as np

from ppg_mpi.errors import InputError, did_you_mean

STEPS = "Misc/InteractCount"
PUBLISHED_STEPS_PER_ROW = 65_536  # The PPG paper's files have one column, and no steps.
SEPARATORS = ";,\t|"  # A header with none gets the first, which leaves decimal commas alone.
NO_VALUE = {"", "na", "n/a", "#n/a", "null", "none"}
DECIMAL_COMMA = re.compile(r"[-+]?\d*,\d+([eE][-+]?\d+)?")
MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")

Row = tuple[int, list[str]]  # A line number and its cells.


class MissingColumn(InputError):
    """The file may be sound, but it lacks the column."""


def read_column(path: Path, column: str) -> tuple[np.ndarray, np.ndarray]:
    """The steps and the values of the rows that have a finite value; empty if there is none yet."""
    names, rows = _read_table(path, column)
    if not rows:
        return np.empty(0), np.empty(0)
    value_at = _position(path, names, column)
    steps_at = _position(path, names, STEPS) if len(names) > 1 else None
    decimal_comma = any(
        DECIMAL_COMMA.fullmatch(cell) and not MAYBE_THOUSANDS.fullmatch(cell)
        for _, row in rows
        for cell in row
    )
    steps: list[float] = []
    values: list[float] = []
    for count, (line, cells) in enumerate(rows, start=1):
        where = f"{path}, line {line}"
        value = _number(cells[value_at], decimal_comma, where)
        # OpenAI's logs leave the cell empty in each auxiliary epoch; ours have NaN until an episode ends.
        if not math.isfinite(value):
            continue
        if steps_at is None:
            step = float(count * PUBLISHED_STEPS_PER_ROW)
        else:
            step = _step_count(cells[steps_at], decimal_comma, where)
        if steps and step < steps[-1]:
            raise InputError(
                f"{where}: {STEPS} falls from {steps[-1]:.0f} to {step:.0f}. "
                "Keep one run in each file, in the order of its steps."
            )
        steps.append(step)
        values.append(value)
    return np.array(steps), np.array(values)


def _read_table(path: Path, column: str) -> tuple[list[str], list[Row]]:
    """The column names, and the rows below them with one cell for each name."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text. In a spreadsheet, save it as CSV UTF-8.")
    if "\n" not in text.lstrip():
        return [], []  # Not even the header is complete yet.

    # A spreadsheet's title may come before the header, and the header shows the separator.
    lines = text.split("\n")
    wanted = {STEPS.lower(), column.lower()}
    cells_of = ({cell.strip('" ') for cell in re.split(f"[{SEPARATORS}]", line.lower())} for line in lines)
    first = next((at for at, cells in enumerate(cells_of) if wanted & cells), 0)
    separator = max(SEPARATORS, key=lines[first].count)
    reader = csv.reader(io.StringIO("\n".join(lines[first:])), delimiter=separator, skipinitialspace=True)
    try:
        (_, names), *rows = [(first + reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except csv.Error as error:
        raise InputError(
            f"{path}, line {first + reader.line_num}: {error}. Look for a stray quote."
        ) from None

    while names and not names[-1]:
        names.pop()
    if rows and lines[-1] and len(rows[-1][1]) < len(names):
        rows.pop()  # The run is writing this row now.
    for line, cells in rows:
        if any(cells[len(names) :]):
            raise InputError(
                f"{path}, line {line} has more cells than the header's {len(names)}. "
                "If its numbers have decimal commas, save it with semicolons between the cells."
            )
    # A blank line is no row, but an empty cell is one: in a file without steps, it takes its turn.
    rows = [(line, cells) for line, cells in rows if lines[line - 1].strip()]
    return names, [(line, cells + [""] * (len(names) - len(cells))) for line, cells in rows]


def _position(path: Path, names: list[str], column: str) -> int:
    positions = [at for at, name in enumerate(names) if name.lower() == column.lower()]
    if not positions:
        listed = ", ".join(names)
        raise MissingColumn(
            f"{path} has no column {column}.{did_you_mean(column, names)} Its header has: {listed:.1000}"
        )
    if len(positions) > 1:
        raise InputError(f"{path} has {len(positions)} columns named {column}. Keep one.")
    return positions[0]


def _number(cell: str, decimal_comma: bool, where: str) -> float:
    if cell.lower() in NO_VALUE:
        return math.nan
    # Guessing wrong would be out by a factor of 1,000, and the plot would not show it.
    if ("." if decimal_comma else ",") in cell and MAYBE_THOUSANDS.fullmatch(cell):
        raise _unclear_separator(cell, where)
    try:
        return float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        raise InputError(
            f"{where}: {cell!r:.40} is not a plain number. "
            "Remove thousands separators, units and any row that the run did not write."
        ) from None


def _step_count(cell: str, decimal_comma: bool, where: str) -> float:
    if MAYBE_THOUSANDS.fullmatch(cell):
        raise _unclear_separator(cell, where)
    steps = _number(cell, decimal_comma, where)
    if not (steps >= 0 and steps.is_integer()):
        raise InputError(
            f"{where}: {STEPS} is {cell!r:.40}, which is no count of steps. "
            "Remove any row that the run did not write, or plot a column that is logged with the steps."
        )
    return steps


def _unclear_separator(cell: str, where: str) -> InputError:
    return InputError(
        f"{where}: {cell!r:.40} may hold a thousands separator or a decimal mark. "
        "Save the numbers with decimal points and no thousands separators."
    )
