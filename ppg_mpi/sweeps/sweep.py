"""Running a sweep's runs as child processes, as many at a time as cores and memory allow."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property

from ppg_mpi.errors import InputError
from ppg_mpi.parallel.resources import free_memory, usable_cores
from ppg_mpi.runs.claim import try_lock
from ppg_mpi.runs.files import last_line
from ppg_mpi.sweeps.sweep_plan import PlannedRun, as_flags

OUTPUT = "output.log"
# PROCESS_BYTES is the memory of Python, torch and Procgen's assets, before a run allocates anything.
PROCESS_BYTES = 700_000_000
SECONDS_BETWEEN_REPORTS = 30.0
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


@dataclass(eq=False)
class Child:
    """A run's child process, or one still to start, with its estimated memory in bytes and its flags."""

    run: PlannedRun
    memory: int
    flags: list[str]
    process: subprocess.Popen[bytes] | None = None
    gpu: str | None = None
    # `lock` keeps the run's output file locked until its result is recorded. Otherwise another sweep could
    # start the run again just after its process exits.
    lock: ExitStack = field(default_factory=ExitStack)


class Sweep:
    """Trains the unfinished runs in child processes. A signal stops each of them with a checkpoint.

    Args:
        runs: All runs of the sweep, finished or not.
        most_jobs: The most runs at a time. None is as many as the cores allow.
        say: Prints a line of progress.
    """

    poll_seconds = 0.1

    def __init__(self, runs: list[PlannedRun], most_jobs: int | None, say: Callable[[str], None]) -> None:
        self._runs = runs
        self._most_jobs = most_jobs
        self._say = say
        self._cores = usable_cores()
        self._memory = free_memory()
        self._waiting = [self._size_up(run) for run in runs if not run.finished]
        self._running: list[Child] = []
        self._done = len(runs) - len(self._waiting)
        self.failed: dict[str, str] = {}  # `failed` maps the name of each failed run to the reason.
        self.stopped_by: int | None = None

    def run(self) -> None:
        """Train until every run has finished or failed, or until a signal arrives (see `stopped_by`)."""
        previous = {
            number: signal.signal(number, self._note_signal)
            for number in STOP_SIGNALS
            if signal.getsignal(number) != signal.SIG_IGN
        }
        self._say(self._opening())
        last_report = time.monotonic()
        try:
            while self._has_work() and not self.stopped_by:
                self._start_what_fits()
                time.sleep(self.poll_seconds)
                # After a stop signal, ended runs are not counted as failed, because Slurm
                # has signalled them too.
                if not self.stopped_by:
                    self._collect()
                if time.monotonic() > last_report + SECONDS_BETWEEN_REPORTS:
                    last_report = time.monotonic()
                    self._report()
        finally:
            for process in (processes := [child.process for child in self._running if child.process]):
                process.terminate()
            for process in processes:
                process.wait()
            for child in self._running:
                child.lock.close()
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _opening(self) -> str:
        return f"{len(self._runs)} runs, of which {self._done} are finished."

    def _has_work(self) -> bool:
        return bool(self._waiting or self._running)

    def _name(self, run: PlannedRun) -> str:
        return run.folder.name

    @cached_property
    def _gpus(self) -> list[str]:
        return visible_gpus()

    def _note_signal(self, number: int, frame: object) -> None:
        if self.stopped_by:
            for child in self._running:
                if child.process:
                    child.process.kill()
        self.stopped_by = number

    def _size_up(self, run: PlannedRun) -> Child:
        """Estimate a run's memory, and return it as a Child that has not started."""
        at_once = self._most_jobs or max(1, self._cores // (run.config.threads or 1))
        try:
            try:
                plan = run.memory(self._memory // min(at_once, len(self._runs) or at_once))
            except InputError:
                # A run that needs more than an equal share of the memory may use all of it,
                # with fewer runs beside it.
                plan = run.memory(self._memory)
        except InputError as error:
            raise InputError(f"{run.folder.name}: {error}") from None
        # The sweep chooses each run's `aux_store`, since the run itself would assume that all free memory is
        # its own. The choice does not change the results.
        store = {"aux_store": "replay"} if run.config.has_aux_phase and plan.frames == "replay" else {}
        return Child(run, PROCESS_BYTES + plan.needed, as_flags(run.settings | store))

    def _fits(self, child: Child) -> bool:
        together = [*self._running, child]
        if self._most_jobs:
            has_cores = len(together) <= self._most_jobs
        else:
            has_cores = sum(one.run.config.threads or 1 for one in together) <= self._cores
        return not self._running or (has_cores and sum(one.memory for one in together) <= self._memory)

    def _start_what_fits(self) -> None:
        for child in list(self._waiting):
            if not self._fits(child):
                return
            try:
                if self._start(child):
                    self._waiting.remove(child)
            except OSError as error:
                self._waiting.remove(child)
                self.failed[child.run.folder.name] = str(error)

    def _start(self, child: Child) -> bool:
        """Start a run's process unless the run is finished. Return False if another sweep is running it."""
        child.run.folder.mkdir(parents=True, exist_ok=True)
        with (child.run.folder / OUTPUT).open("a") as output:
            if not try_lock(output):  # The run's process inherits the lock on its output file.
                return False
            if child.run.finished:
                self._done += 1
            else:
                child.gpu = self._idlest_gpu(child.run)
                child.process = subprocess.Popen(
                    [sys.executable, "-m", "ppg_mpi", "train", *child.flags, "--resume"],
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    # The run gets os.environ explicitly, which lacks the variables that MPI set from C. Those
                    # would confuse the run's own MPI.
                    env=os.environ | ({"CUDA_VISIBLE_DEVICES": child.gpu} if child.gpu else {}),
                    # Each run has its own session, so that Ctrl-C reaches only the sweep, which
                    # signals each run once.
                    start_new_session=True,
                    preexec_fn=_stop_with_parent,
                )
                child.lock.callback(os.close, os.dup(output.fileno()))
                self._running.append(child)
                self._say(f"started   {self._name(child.run)}")
        return True

    def _idlest_gpu(self, run: PlannedRun) -> str | None:
        if run.config.device == "cpu" or not self._gpus:
            return None
        # The tasks of a Slurm array cannot see which GPUs the others use, so each prefers the
        # GPU at its run's index.
        first = run.index % len(self._gpus)
        in_use = [child.gpu for child in self._running]
        return min(self._gpus[first:] + self._gpus[:first], key=in_use.count)

    def _collect(self) -> None:
        for child in list(self._running):
            if child.process is None or (status := child.process.poll()) is None:
                continue
            self._running.remove(child)
            failure = None
            if status < 0:
                failure = f"ended by {signal.Signals(-status).name}"
            elif status:
                failure = last_line(child.run.folder / OUTPUT) or f"exit status {status}"
            with child.lock:
                self._ended(child, failure)

    def _ended(self, child: Child, failure: str | None) -> None:
        name = self._name(child.run)
        if failure:
            self.failed[name] = failure
            self._say(f"FAILED    {name}")
        else:
            child.run.mark_finished()
            self._done += 1
            self._say(f"finished  {name} ({self._done}/{len(self._runs)})")

    def _report(self) -> None:
        for child in self._running:
            self._say(f"running   {self._name(child.run)}: {last_line(child.run.folder / OUTPUT)}")
        if not self._running and self._waiting:
            self._say(f"waiting for another sweep's job in {self._waiting[0].run.folder}")


def visible_gpus() -> list[str]:
    """Return the visible GPUs, each named as in CUDA_VISIBLE_DEVICES."""
    import torch  # torch is imported late, since that takes seconds.

    count = torch.cuda.device_count()
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [name.strip() for name in listed.split(",")][:count] if listed else list(map(str, range(count)))


def _stop_with_parent() -> None:
    """Have Linux send this process TERM when the sweep dies, even by KILL."""
    if sys.platform == "linux":
        set_parent_death_signal = 1  # 1 is PR_SET_PDEATHSIG in linux/prctl.h.
        ctypes.CDLL(None).prctl(set_parent_death_signal, signal.SIGTERM)
