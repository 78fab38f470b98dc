"""File helpers. Writes are atomic, so that a crash leaves either the old file or the new one."""

import errno
import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from ppg_mpi.errors import InputError, SharedError

ENOTSUPP = 524  # A Linux-internal errno for "not supported", which some network file systems return.
# How long to wait for another host's new file. By default NFS may deny for a minute that it exists.
NFS_SECONDS = 70.0


def flush_to_disk(path: Path) -> None:
    """Flush a file's contents, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some cluster file systems cannot fsync a folder. Ignore that error, since nothing more can be done
        # there.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, ENOTSUPP) or not path.is_dir():
            raise
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, which atomically replaces `path` if the block succeeds."""
    temporary = path.with_name(f".{path.name}.partial")
    try:
        yield temporary
        flush_to_disk(temporary)
        temporary.replace(path)
        flush_to_disk(path.parent)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def reporting_write_errors(folder: Path) -> Iterator[None]:
    """Turn a failed write in the block into a SharedError that tells the user how to recover."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise SharedError(
            f"Cannot write to {os.path.realpath(folder)}: {getattr(error, 'strerror', None) or error}. Its "
            "earlier checkpoints are intact. Free some space or repair the disk, and run again with --resume."
        ) from None


def unwritable(folder: Path, error: OSError) -> InputError:
    """Return the error for a run folder that cannot be created or written to."""
    return InputError(f"Cannot write to the run folder {folder}: {error.strerror}. Choose another log_dir.")


def appears(path: Path, heartbeat: Callable[[], None]) -> bool:
    """Wait for a file that another host has created, calling `heartbeat` meanwhile.

    Return whether it appeared.
    """
    deadline = time.monotonic() + NFS_SECONDS
    while not path.exists():
        if time.monotonic() > deadline:
            return False
        for folder in (path.parent.parent, path.parent):
            with suppress(OSError):
                # Listing a folder makes NFS refresh its cached view of the folder from the server.
                os.listdir(folder)
        heartbeat()
        time.sleep(0.05)
    return True


def remove_leftovers(folder: Path) -> None:
    """Delete the temporary files that a killed job left.

    Those named .tmpXXXXXX are the safetensors library's.
    """
    for pattern in (
        ".*.partial",
        "checkpoints/.partial*",
        "snapshots/.*.partial",
        "snapshots/.tmp??????",
        ".tmp??????",
    ):
        for path in folder.glob(pattern):
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            # Keep temporary videos and ONNX files, which a running eval or export may still be writing.
            elif Path(path.stem).suffix not in (".mp4", ".gif", ".onnx"):
                path.unlink(missing_ok=True)


def last_line(path: Path) -> str:
    """Return the last line of a process's output file, which usually says why the process failed."""
    try:
        with path.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - 2000))
            return file.read().decode(errors="replace").strip().rpartition("\n")[2]
    except OSError as error:
        return str(error)


def write_json(path: Path, value: Any) -> None:
    """Write a JSON file atomically."""
    with replacing(path) as temporary:
        temporary.write_text(json.dumps(value, indent=2) + "\n")


def checksum(path: Path, heartbeat: Callable[[], None]) -> str:
    """Return a file's SHA-256, calling `heartbeat` after each block to show that the rank has not hung."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            digest.update(block)
            heartbeat()
    return digest.hexdigest()


def write_arrays(path: Path, arrays: dict[str, np.ndarray], metadata: dict[str, str]) -> None:
    """Write arrays and metadata as a safetensors file, with the permissions of an ordinary new file."""
    path.touch()
    mode = path.stat().st_mode
    safetensors.numpy.save_file(
        {name: np.asarray(a, order="C") for name, a in arrays.items()}, path, metadata
    )
    # Restore the usual permissions: safetensors makes files readable only by their owner, whatever the umask.
    path.chmod(mode)
