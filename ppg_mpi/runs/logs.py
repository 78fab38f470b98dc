"""The CSV logs, and their copies for TensorBoard and W&B."""

import csv
import itertools
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from ppg_mpi.csv_files import split_cells
from ppg_mpi.errors import InputError
from ppg_mpi.runs import files
from ppg_mpi.runs.events import EventFile
from ppg_mpi.runs.tracker import Tracker

PROGRESS = "progress"
AUX_PHASE = "aux_phase"
EVAL = "eval"
CLONING = "cloning"
LOGS = (PROGRESS, AUX_PHASE, EVAL, CLONING)
VIDEOS = "videos"
AUX_TERMS = ("pol_distance", "vf_aux", "vf_true")
AUX_COLUMNS = ["Iter", "Misc/InteractCount", "Epoch"]
AUX_COLUMNS += [f"{kind}/{term}" for kind in ("unscaled", "scaled") for term in AUX_TERMS]


def has_progress(folder: Path) -> bool:
    """Whether the run's progress.csv has at least one row below its header."""
    path = folder / f"{PROGRESS}.csv"
    return path.exists() and path.read_bytes().count(b"\n") > 1


def require_as_written(folder: Path, rows: dict[str, int]) -> None:
    """Raise InputError if another program, such as a spreadsheet, has rewritten one of the run's logs.

    A resume cuts each log back to a number of lines, which would lose rows of such a file. `rows` gives each
    log's number of rows at the checkpoint.
    """
    for name in LOGS:
        if (path := folder / f"{name}.csv").exists() and (
            line := _first_foreign_line(path, rows.get(name, 0))
        ):
            raise InputError(
                f"{path}, line {line} is not as the run wrote it: a spreadsheet may have saved the file. "
                "Save it with commas, the header first and the rows in order; or rename it, and the run "
                "will start a new log."
            )


def _first_foreign_line(path: Path, saved_rows: int) -> int | None:
    """Return the number of the first line that the run cannot have written, or None if there is none."""
    with path.open("rb") as file:
        if not (first := file.readline()):
            return None
        header = _cells(first)
        last = 0
        if not {"Iter", "Misc/InteractCount"} <= set(header):
            return 1 if first.endswith(b"\n") or saved_rows else None
        for number, line in enumerate(file, 1):
            if number > saved_rows and not line.endswith(b"\n"):
                # A half-written last row is harmless: the job was killed while writing it, and it will be
                # logged again.
                return None
            cells = _cells(line)
            iteration = cells[header.index("Iter")].strip() if len(cells) == len(header) else ""
            if not iteration.isdecimal() or int(iteration) < last:
                return number + 1
            last = int(iteration)
    return None


def _cells(line: bytes) -> list[str]:
    try:
        return next(split_cells([line]), [])
    except (UnicodeError, csv.Error):
        return []


class Logs:
    """Appends rows to a run's CSV logs, and copies them to TensorBoard and W&B.

    Args:
        folder: The run folder.
        rows: Each log's number of rows at the checkpoint that the job starts from. Later rows are deleted.
        tensorboard: Whether to write TensorBoard events.
    """

    def __init__(self, folder: Path, rows: dict[str, int], tensorboard: bool) -> None:
        self._folder = folder
        self.tracker: Tracker | None = None
        self._last_row_at: dict[str, int] = {}  # The byte offset of the last row in each CSV log.
        self.rows = {name: self._rewind(name, rows.get(name, 0)) for name in LOGS}
        # Few runs have a behaviour-cloning log, so its row count is kept only once it has a row.
        if not self.rows[CLONING]:
            del self.rows[CLONING]
        self._widen(AUX_PHASE, AUX_COLUMNS)
        self._events: EventFile | None = None
        if tensorboard:
            self._start_tensorboard()

    def append(self, name: str, row: dict[str, float]) -> None:
        """Add a row to the log called `name`. The row may have columns that earlier rows lack."""
        self._write(name, row)
        self.rows.setdefault(name, 0)
        if self._events or self.tracker:
            self._add_scalars(name, row, self.rows[name])
        self.rows[name] += 1

    def amend(self, name: str, row: dict[str, float], more: dict[str, float]) -> None:
        """Add the columns in `more` to `row`, which must be the last row that was appended to this log."""
        os.truncate(self._path(name), self._last_row_at[name])
        self._write(name, row | more)
        self._add_scalars(name, {"Misc/InteractCount": row["Misc/InteractCount"]} | more, 0, skip=1)

    def clip_path(self, steps: int) -> Path:
        """Return the path of the video recorded after this many environment steps."""
        return self._folder / VIDEOS / f"{steps:012d}.mp4"

    def add_clip(self, steps: int) -> None:
        """Send the video at `clip_path(steps)`, if it exists, to W&B, and its GIF to TensorBoard."""
        clip = self.clip_path(steps)
        if self._events and clip.with_suffix(".gif").exists():
            self._events.add_gif(clip.with_suffix(".gif").read_bytes(), steps)
        if self.tracker and clip.exists():
            self.tracker.add(steps, clip=str(clip.resolve()))

    def flush_to_disk(self) -> None:
        """Flush the logs, so that they hold every row that the next checkpoint counts."""
        for name, count in self.rows.items():
            if count:
                files.flush_to_disk(self._path(name))

    def _path(self, name: str) -> Path:
        return self._folder / f"{name}.csv"

    def _write(self, name: str, row: dict[str, float]) -> None:
        header = self._widen(name, list(row))
        with self._path(name).open("a", newline="", encoding="utf-8") as file:
            self._last_row_at[name] = file.tell()
            csv.DictWriter(file, header, lineterminator="\n").writerow(row)

    def _widen(self, name: str, columns: list[str]) -> list[str]:
        """Append any missing `columns` to the log's header, and return the header.

        Earlier rows get empty cells.
        """
        with self._path(name).open("ab+") as file:
            file.seek(0)
            reader = split_cells(file)
            header = next(reader, [])
            if new := [column for column in columns if column not in header]:
                with (
                    files.replacing(self._path(name)) as temporary,
                    temporary.open("w", newline="", encoding="utf-8") as wider,
                ):
                    writer = csv.writer(wider, lineterminator="\n")
                    writer.writerow(header + new)
                    writer.writerows(row + [""] * len(new) for row in reader)
        return header + new

    def _rewind(self, name: str, rows: int) -> int:
        """Cut a log back to at most `rows` rows, and return the number that remain."""
        if not self._path(name).exists():
            return 0
        with self._path(name).open("rb+") as file:
            kept = list(itertools.islice(file, rows + 1))
            whole = kept[-1].endswith(b"\n") if kept else True
            if not whole and not rows:
                kept = []  # The job was killed while writing the CSV header, so start the log again.
            file.truncate(size := sum(map(len, kept)))
            if kept and not whole:
                file.seek(size)
                file.write(b"\n")
        return max(len(kept) - 1, 0)

    def _start_tensorboard(self) -> None:
        """Rewrite the TensorBoard events from the CSVs, so that rows after the checkpoint show only once."""
        self._events = EventFile(self._folder / "tensorboard")
        has_clips = (self._folder / VIDEOS).exists()
        for name in (name for name, count in self.rows.items() if count):
            with self._path(name).open("rb") as file:
                reader = split_cells(file)
                header = next(reader)
                for number, cells in enumerate(reader):
                    row = dict(zip(header, cells, strict=False))
                    self._add_scalars(name, row, number)
                    if name == PROGRESS and has_clips:
                        self.add_clip(int(float(row["Misc/InteractCount"])))

    def _add_scalars(self, name: str, row: dict[str, Any], number: int, skip: int = 0) -> None:
        steps = int(float(row["Misc/InteractCount"]))
        prefix = "" if name == PROGRESS else f"{name}/"
        scalars = {}
        for column, value in list(row.items())[skip:]:
            # Skip a CSV cell that is not a number: an empty one, or a note that a user has added.
            with suppress(ValueError):
                scalars[prefix + column] = float(value)
        # Cloning and auxiliary phases take no environment steps, so TensorBoard plots them against the row
        # number.
        if self._events:
            self._events.add(scalars, number if name in (AUX_PHASE, CLONING) else steps)
        if self.tracker:
            self.tracker.add(steps, scalars=scalars)
