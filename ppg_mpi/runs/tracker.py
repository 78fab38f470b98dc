"""Sends a run's logs to Weights & Biases, in a way that cannot stop, stall or change the training."""

import importlib.util
import json
import os
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ppg_mpi.errors import InputError, install_hint
from ppg_mpi.runs import files

OUTPUT = "wandb.log"
MOST_WAITING_ROWS = 100_000
SECONDS_TO_FINISH = 20.0


def require_wandb() -> None:
    """Raise InputError unless wandb is installed."""
    if importlib.util.find_spec("wandb") is None:
        raise InputError(f"wandb is not installed. {install_hint('wandb')}")


class Tracker:
    """Logs to W&B through a separate process, where wandb can hang, crash or draw random numbers harmlessly.

    A thread writes to the process, so that a full pipe does not block training.

    Args:
        folder: The run folder, in which wandb's files and output are kept.
        options: The arguments of `wandb.init`.
        warn: Called once, with a message, if W&B fails.
    """

    def __init__(self, folder: Path, options: dict[str, Any], warn: Callable[[str], None]) -> None:
        self._output = folder / OUTPUT
        self._warn = warn
        self._warned = False
        with self._output.open("a") as output:
            self._process = subprocess.Popen(
                [sys.executable, Path(__file__).with_name("tracker_process.py")],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=os.environ,
                # Keep Ctrl-C from reaching the wandb process, which still has rows to send.
                start_new_session=True,
            )
        self._waiting: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
        self._waiting.put(options | {"dir": str(folder)})
        threading.Thread(target=self._feed, daemon=True).start()

    def add(self, step: int, **contents: Any) -> None:
        """Queue one row for W&B. `contents` is `scalars`, a dict by name, or `clip`, a video's path."""
        if self._process.poll() is not None:
            self._give_up(files.last_line(self._output))
        elif self._waiting.qsize() > MOST_WAITING_ROWS:
            self._give_up("it takes no more rows")
        elif not self._warned:
            self._waiting.put({"step": step, **contents})

    def close(self, failed: bool, heartbeat: Callable[[], None]) -> None:
        """Finish the W&B run, waiting up to SECONDS_TO_FINISH and calling `heartbeat` meanwhile."""
        self._waiting.put({"exit_code": int(failed)})
        self._waiting.put(None)
        deadline = time.monotonic() + SECONDS_TO_FINISH
        while self._process.poll() is None and time.monotonic() < deadline:
            heartbeat()
            time.sleep(0.02)
        if self._process.returncode is None:
            self._process.kill()
            self._process.wait()
            self._give_up(f"it had not finished {SECONDS_TO_FINISH:g} s after the training")
        elif self._process.returncode:
            self._give_up(files.last_line(self._output))

    def _feed(self) -> None:
        assert self._process.stdin is not None
        with suppress(OSError), self._process.stdin as pipe:
            for message in iter(self._waiting.get, None):
                pipe.write(f"{json.dumps(message)}\n".encode())
                pipe.flush()

    def _give_up(self, why: str) -> None:
        if not self._warned:
            self._warn(f"W&B failed ({why:.200}). The run folder has all the logs. See {self._output}")
        self._warned = True
