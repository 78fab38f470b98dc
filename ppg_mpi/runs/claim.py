"""A job's hold on its run folder: the lock, and a path that leads to that folder and no other."""

import errno
import fcntl
import os
import weakref
from pathlib import Path
from typing import IO, Any

from ppg_mpi.errors import InputError, SharedError
from ppg_mpi.runs import files

LOCK = ".lock"
RESULTS = (
    "config.json",
    "progress.csv",
    "aux_phase.csv",
    "eval.csv",
    "model.safetensors",
    "checkpoints",
    "best.safetensors",
    "latest.safetensors",
    "snapshots",
)
_held: "weakref.WeakSet[IO[str]]" = weakref.WeakSet()


class PinnedFolder:
    """`path` stays with the folder when it is moved, and leads nowhere once it is deleted.

    So a new run under the old name is safe from this job. Where there is no /proc, `check` alone guards it.
    """

    def __init__(self, folder: Path) -> None:
        self._name = folder.absolute()
        self._descriptor = os.open(folder, os.O_RDONLY)
        self._lock = (folder / LOCK).open()  # While it is open, no new file can get its inode number.
        by_descriptor = Path(f"/proc/self/fd/{self._descriptor}")
        self.path = by_descriptor if by_descriptor.is_dir() else self._name

    def check(self) -> None:
        """Raise unless the lock in the folder is still the one that this job's rank 0 holds."""
        try:
            ours = os.path.samestat(os.fstat(self._lock.fileno()), (self.path / LOCK).stat())
        except OSError:
            ours = False
        if not ours:
            raise SharedError(
                f"The run folder {self._name} was deleted or replaced while this job ran, so it stops, and "
                "writes nothing more there. Start it again with another log_dir."
            )

    def close(self) -> None:
        self._lock.close()
        os.close(self._descriptor)


def claim(path: Path, resuming: bool) -> IO[str]:
    """Create the folder and lock it. The lock lasts until the returned file closes or the process dies."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock = (path / LOCK).open("a")
    except OSError as error:
        raise files.unwritable(path, error) from None
    if not try_lock(lock):
        lock.close()
        raise InputError(f"Another job is using {path}. Stop that one, or choose another log_dir.")
    if not resuming and (taken := [name for name in RESULTS if (path / name).exists()]):
        lock.close()
        if (path / "run.json").exists() and "config.json" in taken:
            raise InputError(
                f"{path} already holds a run. Continue it with --resume, or choose another log_dir."
            )
        raise InputError(f"{path} holds a {taken[0]} that a new run would overwrite. Choose another log_dir.")
    _held.add(lock)
    return lock


def try_lock(file: IO[Any]) -> bool:
    """False if another process holds the lock."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        # Any other error means that the file system has no locks, as on some clusters. Training may go ahead.
        return error.errno not in (errno.EWOULDBLOCK, errno.EACCES)
    return True


def _let_go() -> None:
    """A forked child shares its parent's locks, and would keep them after the job has died."""
    for lock in list(_held):
        lock.close()


os.register_at_fork(after_in_child=_let_go)
