"""The CSV logs, and their copy for TensorBoard."""

import csv
import importlib.util
from pathlib import Path
from typing import Any

from ppg_mpi.errors import InputError
from ppg_mpi.runs import files

PROGRESS, AUX_PHASE, EVAL = "progress", "aux_phase", "eval"
AUX_TERMS = ("pol_distance", "vf_aux", "vf_true")
AUX_COLUMNS = ["Iter", "Misc/InteractCount", "Epoch"]
AUX_COLUMNS += [f"{kind}/{term}" for kind in ("unscaled", "scaled") for term in AUX_TERMS]
EVENT_SUFFIX = ".ppg_mpi"


def require_tensorboard() -> None:
    if importlib.util.find_spec("tensorboard") is None:
        raise InputError("tensorboard is not installed. Run: pip install tensorboard")


def has_progress(folder: Path) -> bool:
    path = folder / f"{PROGRESS}.csv"
    return path.exists() and path.read_bytes().count(b"\n") > 1


class Logs:
    """Appends to a run's logs, after cutting each back to the `rows` that its checkpoint had seen."""

    def __init__(self, folder: Path, rows: dict[str, int], tensorboard: bool) -> None:
        self._folder = folder
        self.rows = {name: self._rewind(name, rows.get(name, 0)) for name in (PROGRESS, AUX_PHASE, EVAL)}
        if not self._path(AUX_PHASE).exists():
            self._path(AUX_PHASE).write_text(",".join(AUX_COLUMNS) + "\n")
        self._events: Any = None
        if tensorboard:
            self._start_tensorboard()

    def append(self, name: str, row: dict[str, float]) -> None:
        header = self._widen(name, list(row))
        with self._path(name).open("a", newline="") as file:
            csv.DictWriter(file, header, lineterminator="\n").writerow(row)
        if self._events:
            self._add_scalars(name, row, self.rows[name])
            self._events.flush()
        self.rows[name] += 1

    def flush_to_disk(self) -> None:
        for name, count in self.rows.items():
            if count:
                files.flush_to_disk(self._path(name))

    def close(self) -> None:
        if self._events:
            self._events.close()

    def _path(self, name: str) -> Path:
        return self._folder / f"{name}.csv"

    def _widen(self, name: str, columns: list[str]) -> list[str]:
        """The log's header, after adding at its end those columns that it lacks. Earlier rows leave them
        empty.
        """
        with self._path(name).open("a+", newline="") as file:
            file.seek(0)
            reader = csv.reader(file)
            header = next(reader, [])
            if new := [column for column in columns if column not in header]:
                with files.replacing(self._path(name)) as temporary, temporary.open("w", newline="") as wider:
                    writer = csv.writer(wider, lineterminator="\n")
                    writer.writerow(header + new)
                    writer.writerows(row + [""] * len(new) for row in reader)
        return header + new

    def _rewind(self, name: str, rows: int) -> int:
        if not self._path(name).exists():
            return 0
        with self._path(name).open("rb+") as file:
            kept = [line for line in file.readlines()[: rows + 1] if line.endswith(b"\n")]
            file.truncate(sum(map(len, kept)))
        return max(len(kept) - 1, 0)

    def _start_tensorboard(self) -> None:
        """Write the events afresh from the CSVs, so that rows from after the checkpoint do not show twice."""
        from torch.utils.tensorboard import SummaryWriter

        folder = self._folder / "tensorboard"
        for old in folder.glob(f"events.*{EVENT_SUFFIX}"):
            old.unlink()
        self._events = SummaryWriter(str(folder), filename_suffix=EVENT_SUFFIX)
        for name in (name for name, count in self.rows.items() if count):
            with self._path(name).open(newline="") as file:
                for number, row in enumerate(csv.DictReader(file)):
                    self._add_scalars(name, row, number)

    def _add_scalars(self, name: str, row: dict[str, Any], number: int) -> None:
        # An auxiliary phase takes no steps, so its epochs are counted instead.
        step = number if name == AUX_PHASE else int(row["Misc/InteractCount"])
        for column, value in row.items():
            if value != "":
                self._events.add_scalar(
                    column if name == PROGRESS else f"{name}/{column}", float(value), step
                )
