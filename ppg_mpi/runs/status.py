"""status.json, which says whether a run's job is alive, or how it ended. Reading it needs no lock."""

import json
import os
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from ppg_mpi.errors import SharedError
from ppg_mpi.runs.claim import PinnedFolder

STATUS = "status.json"
ALIVE = "alive"
FINISHED = "finished"
STOPPED = "stopped"
FAILED = "failed"
DEAD = "dead"
SECONDS_BETWEEN_BEATS = 10.0
# A job counts as dead after this many seconds without a status update. NFS may show a write a minute late.
LONGEST_SILENCE = 120.0


class Status(NamedTuple):
    """A job's state (ALIVE, FINISHED, STOPPED, FAILED or DEAD), with details for the user."""

    state: str
    detail: str = ""


class Heartbeat:
    """Rewrites status.json regularly, so that other hosts can tell a live job from a killed one."""

    def __init__(self, folder: PinnedFolder) -> None:
        self._folder = folder
        self._over = threading.Event()
        self._write(Status(ALIVE))
        self._thread = threading.Thread(target=self._beat, daemon=True)
        self._thread.start()

    def end(self, status: Status) -> None:
        """Stop the heartbeat, and write the job's final status."""
        self._over.set()
        self._thread.join()
        self._write(status)

    def _beat(self) -> None:
        while not self._over.wait(SECONDS_BETWEEN_BEATS):
            self._write(Status(ALIVE))

    def _write(self, status: Status) -> None:
        job = {"host": socket.gethostname(), "pid": os.getpid(), "pid_space": _pid_space()}
        # Ignore a failed status update: the training loop's next write reports a full disk or a lost folder.
        with suppress(OSError, SharedError):
            self._folder.check()
            partial = self._folder.path / f".{STATUS}.partial"
            partial.write_text(json.dumps(status._asdict() | job))
            partial.replace(self._folder.path / STATUS)


def read_status(folder: Path) -> Status | None:
    """Return the status of a run's last job, or None if there is none, as in a folder from `Trainer.save`."""
    try:
        with (folder / STATUS).open("rb") as file:
            job = json.load(file)
            silence = time.time() - os.fstat(file.fileno()).st_mtime
        if job["state"] != ALIVE:
            return Status(str(job["state"]), str(job["detail"]))
        who = f"process {job['pid']} on {job['host']}"
        if (job["host"], job["pid_space"]) == (socket.gethostname(), _pid_space()) and _is_gone(job["pid"]):
            return Status(DEAD, f"{who} is gone")
    except (OSError, ValueError, LookupError, TypeError):
        return None
    return Status(DEAD, f"{who} gives no sign of life") if silence > LONGEST_SILENCE else Status(ALIVE, who)


def _pid_space() -> str:
    """Identify this process's PID namespace. Containers may share a host name without sharing process ids."""
    return os.path.basename(os.path.realpath("/proc/self/ns/pid"))


def _is_gone(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.Error:
        # Another user's process may hide its status, so ask only whether its pid exists.
        return not psutil.pid_exists(pid)
