"""search.json, which holds a search's definition and each run's result, and which its processes share."""

import fcntl
import json
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path

from ppg_mpi.config import DEFAULTS
from ppg_mpi.config.values import show
from ppg_mpi.envs.credentials import hidden
from ppg_mpi.errors import InputError, SharedError
from ppg_mpi.runs import files, migration
from ppg_mpi.runs.claim import try_lock
from ppg_mpi.sweeps.search_rules import Trial

RECORD = "search.json"
LOCK = ".search.lock"
TRIALS = "trials"
FINALS = "finals"
LONGEST_WAIT = 300.0


class SearchRecord:
    """Reads and writes a search's search.json.

    Args:
        folder: The search's folder.
        definition: Every setting and flag, as text, that must stay the same for the trials to be comparable.
    """

    def __init__(self, folder: Path, definition: dict[str, str]) -> None:
        self._path = folder / RECORD
        self._definition = definition
        # `runs` is keyed by each run's folder, relative to the search's folder.
        self.runs: dict[str, Trial] = {}
        self._read()

    @property
    def trials(self) -> dict[str, Trial]:
        """The runs that are trials, without those of the final round."""
        return {name: run for name, run in self.runs.items() if name.startswith(TRIALS)}

    @property
    def has_scores(self) -> bool:
        """Whether any run has a final score or a score at a milestone."""
        return any(score is not None for run in self.runs.values() for score in (run.score, *run.milestones))

    @contextmanager
    def editing(self) -> Iterator[None]:
        """Lock the record and reload `runs`. Changes to `runs` are saved when the block ends."""
        folder = self._path.parent
        deadline = time.monotonic() + LONGEST_WAIT
        with files.reporting_write_errors(folder):
            folder.mkdir(parents=True, exist_ok=True)
            with (folder / LOCK).open("a") as lock:
                while not try_lock(lock):
                    if time.monotonic() > deadline:
                        raise SharedError(
                            f"Another process keeps {folder / LOCK} locked. Stop that process, and try again."
                        )
                    time.sleep(0.05)
                before = self._read()
                yield
                runs = {name: asdict(run) for name, run in self.runs.items()}
                after = {"format": migration.FORMAT_VERSION, "search": self._definition, "runs": runs}
                if after != before:
                    files.write_json(self._path, after)

    def require_locks(self) -> None:
        """Check that the file system supports locks.

        Without them, two processes could train in one folder.
        """
        with self.editing(), (self._path.parent / f"{LOCK}.test").open("a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except OSError as error:
                raise InputError(
                    f"A search's Slurm tasks need file locks, which {self._path.parent} lacks "
                    f"({error.strerror}). Use another file system, or run the search inside one job."
                ) from None

    def _read(self) -> object:
        try:
            text = self._path.read_bytes()
            stored = json.loads(text)
            migration.check_format(stored["format"], self._path)
            before = migration.search(stored, self._definition)
            # API keys and passwords in the stored env_kwargs are masked here, since an earlier
            # release stored them in full.
            if before["env_kwargs"].startswith("{"):
                before["env_kwargs"] = show(hidden(json.loads(before["env_kwargs"])))
            self.runs = {name: Trial(**run) for name, run in stored["runs"].items()}
        except FileNotFoundError:
            return None
        except InputError:
            raise
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise InputError(
                f"Cannot read {self._path} ({error}). Restore it, or use another folder."
            ) from None
        # Until a trial has a score, a search accepts another --column, so that a
        # misspelt one can be corrected.
        if not self.has_scores:
            before["--column"] = self._definition["--column"]
        if changes := [
            f"{name} (from {before[name]} to {value})"
            for name, value in self._definition.items()
            if before[name] != value
        ]:
            raise another_search(self._path.parent, changes)
        # The record is parsed again to get an independent copy, since `runs` shares its lists with `stored`.
        return json.loads(text)


def versions_of_search(folder: Path) -> dict[str, str]:
    """Return the version settings that are needed to continue a search from an earlier release.

    A damaged file is ignored here, because opening the SearchRecord reports it.
    """
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        stored = migration.search(json.loads((folder / RECORD).read_bytes()), {})
        versions = {name: stored[name] for name in migration.VERSIONS if name in stored}
        return {name: value for name, value in versions.items() if value != show(DEFAULTS[name])}
    return {}


def another_search(folder: Path, changes: Iterable[str]) -> InputError:
    """Return the error for a folder whose search differs from the requested one by these `changes`."""
    return InputError(
        f"{folder} holds another search: this one differs in {', '.join(changes)}. "
        "Give the flags that began it, or use another folder."
    )
