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

# Slurm sends TIME_WARNING before the time limit. It is not USR1, with which a user stops a
# run without a requeue.
TIME_WARNING = signal.SIGUSR2
DEFAULT_MAX_ARRAY_SIZE = 1001


def submit(
    folder: Path, words: list[str], tasks: Iterable[int], cpus: int, most_jobs: int | None, options: list[str]
) -> Iterator[str]:
    """Submit job arrays with sbatch, and yield what sbatch prints for each.

    An array's indices must stay below the cluster's limit, so a large sweep is split into arrays with
    offsets.

    Args:
        folder: The sweep's folder. Slurm's logs go into its subfolder slurm/.
        words: The ppg-mpi command and its flags, which each task runs with `--task N` added.
        tasks: The task numbers to submit, in increasing order.
        cpus: The CPUs for each task.
        most_jobs: The most tasks that may run at once, or None for no limit.
        options: More options for sbatch.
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
            *options,  # The user's sbatch options come after ours, so that they override them.
            *after,
        ]
        script = f'#!/bin/sh\nexec {task} --task "$(({block * size} + SLURM_ARRAY_TASK_ID))"\n'
        try:
            logs.mkdir(parents=True, exist_ok=True)
            done = subprocess.run(command, input=script, capture_output=True, text=True, timeout=120)
        except (OSError, subprocess.TimeoutExpired) as error:
            raise InputError(
                f"Cannot submit the jobs: {error}. Run this command on a host where sbatch works."
            ) from None
        if done.returncode:
            raise InputError(
                f"sbatch refused the jobs: {done.stderr.strip()}. "
                "Give the options that it needs with --sbatch."
            )
        # Slurm applies --jobs to each job array separately, so each array waits for the one before.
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
    """Format indices for sbatch's --array: [0, 1, 2, 5] becomes "0-2,5"."""
    stretches = (
        [index for _, index in own] for _, own in groupby(enumerate(indices), lambda at: at[1] - at[0])
    )
    return ",".join(f"{own[0]}-{own[-1]}" if len(own) > 1 else str(own[0]) for own in stretches)


def requeue() -> None:
    """Requeue the current Slurm task only.

    It is named as ARRAY_TASK, because the SLURM_JOB_ID of one of the tasks refers to the whole array.
    """
    array = os.environ.get("SLURM_ARRAY_JOB_ID")
    task = os.environ.get("SLURM_ARRAY_TASK_ID")
    job = f"{array}_{task}" if array and task else os.environ.get("SLURM_JOB_ID")
    if job:
        subprocess.run(["scontrol", "requeue", job], timeout=100)
