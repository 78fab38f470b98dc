"""A job's exclusive claim on its run folder: a lock, and a path that keeps leading to that same folder."""

import errno
import fcntl
import os
import weakref
from pathlib import Path
from typing import IO, Any

from ppg_mpi.errors import InputError, SharedError
from ppg_mpi.runs import files

LOCK = ".lock"
# The files and folders that a run writes. A new run refuses a log_dir that holds any of them.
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
    """An open run folder. `path` follows the folder if it is moved, and stops working if it is deleted.

    This job therefore cannot write into a new run that takes the old name. On systems without /proc, `path`
    is the ordinary path, and only `check` gives that protection.
    """

    def __init__(self, folder: Path) -> None:
        self._name = folder.absolute()
        self._descriptor = os.open(folder, os.O_RDONLY)
        # Keep the lock file open, so that no new file can reuse its inode number and pass for it.
        self._lock = (folder / LOCK).open()
        by_descriptor = Path(f"/proc/self/fd/{self._descriptor}")
        self.path = by_descriptor if by_descriptor.is_dir() else self._name

    def check(self) -> None:
        """Raise SharedError unless the folder's lock file is still the one that this job's rank 0 holds."""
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
        """Release the folder. `path` must not be used afterwards."""
        self._lock.close()
        os.close(self._descriptor)


def claim(path: Path, resuming: bool) -> IO[str]:
    """Create the run folder if necessary, and lock it until the returned file is closed or the process dies.

    Raise InputError if another job holds the lock, or if the folder has results and the job is not
    `resuming`.
    """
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
    """Try to lock an open file without waiting. Return False if another process holds the lock."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        # Only EWOULDBLOCK and EACCES mean that another job holds the lock. Other errors mean a file system
        # without locks, as on some clusters, where training may go ahead.
        return error.errno not in (errno.EWOULDBLOCK, errno.EACCES)
    return True


def _close_inherited_locks() -> None:
    """Close the locks in a forked child, which would otherwise keep the folder locked after the job dies."""
    for lock in list(_held):
        lock.close()


os.register_at_fork(after_in_child=_close_inherited_locks)
