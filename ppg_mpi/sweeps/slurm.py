"""Submitting a sweep or a search as Slurm job arrays."""

import os
import re
import shlex
import signal
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import groupby
from pathlib import Path

from ppg_mpi.errors import InputError

# Not USR1, which is how a user stops a run for good.
TIME_WARNING = signal.SIGUSR2
DEFAULT_MAX_ARRAY_SIZE = 1001


def submit(
    folder: Path, words: list[str], tasks: Iterable[int], cpus: int, most_jobs: int | None, options: list[str]
) -> Iterator[str]:
    """`words` are the command and its flags, which each task repeats. Yields what sbatch prints.

    An array's indices must stay below the site's limit, so each array counts from an offset of its own.
    """
    logs = folder.absolute() / "slurm"
    size = _max_array_size()
    task = shlex.join([sys.executable, "-m", "ppg_mpi", *words])
    after: list[str] = []
    for block, indices in groupby(tasks, lambda at: at // size):
        command = [
            "sbatch",
            f"--job-name=ppg-mpi-{words[0]}",
            f"--array={_ranges([index % size for index in indices])}"
            + (f"%{most_jobs}" if most_jobs else ""),
            f"--cpus-per-task={cpus}",
            f"--output={str(logs).replace('%', '%%')}/%A_%a.out",
            "--open-mode=append",
            "--requeue",
            f"--signal=B:{TIME_WARNING.name}@120",
            *options,  # Later ones win.
            *after,
        ]
        script = f'#!/bin/sh\nexec {task} --task "$(({block * size} + SLURM_ARRAY_TASK_ID))"\n'
        try:
            logs.mkdir(parents=True, exist_ok=True)
            done = subprocess.run(command, input=script, capture_output=True, text=True, timeout=120)
        except (OSError, subprocess.TimeoutExpired) as error:
            raise InputError(
                f"Cannot submit the jobs: {error}. Run it on a host where sbatch works."
            ) from None
        if done.returncode:
            raise InputError(
                f"sbatch refused the jobs: {done.stderr.strip()}. --sbatch passes options to it."
            )
        # Slurm applies the limit on running tasks to each array, so the arrays take turns.
        if most_jobs and (job := re.search(r"(?:^|batch job )(\d+)", done.stdout, re.MULTILINE)):
            after = [f"--dependency=afterany:{job[1]}"]
        yield done.stdout.strip()


def _max_array_size() -> int:
    limits = []
    with suppress(OSError, subprocess.TimeoutExpired):
        shown = subprocess.run(["scontrol", "show", "config"], capture_output=True, text=True, timeout=60)
        limits = re.findall(r"\b(?:MaxArraySize|max_array_tasks)\s*=\s*(\d+)", shown.stdout)
    if size := min(map(int, limits), default=DEFAULT_MAX_ARRAY_SIZE):
        return size
    raise InputError("This Slurm has job arrays turned off. Run the command inside one job, without --slurm.")


def _ranges(indices: list[int]) -> str:
    """0-2,5 for 0, 1, 2 and 5."""
    stretches = (
        [index for _, index in own] for _, own in groupby(enumerate(indices), lambda at: at[1] - at[0])
    )
    return ",".join(f"{own[0]}-{own[-1]}" if len(own) > 1 else str(own[0]) for own in stretches)


def requeue() -> None:
    """This task alone. One task's SLURM_JOB_ID is that of the whole array."""
    array = os.environ.get("SLURM_ARRAY_JOB_ID")
    task = os.environ.get("SLURM_ARRAY_TASK_ID")
    if job := f"{array}_{task}" if array and task else os.environ.get("SLURM_JOB_ID"):
        subprocess.run(["scontrol", "requeue", job], timeout=100)
