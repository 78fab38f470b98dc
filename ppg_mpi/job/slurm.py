"""Submitting a sweep as a Slurm job array, with one task for each unfinished run."""

import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

from ppg_mpi.errors import InputError
from ppg_mpi.job.sweep_plan import PlannedRun

# Not USR1, which is how a user stops a run for good.
TIME_WARNING = signal.SIGUSR2


def submit(
    folder: Path, runs: list[PlannedRun], words: list[str], most_jobs: int | None, options: list[str]
) -> str:
    """`words` are the sweep's own arguments, which each task repeats. Returns what sbatch prints."""
    tasks = ",".join(str(index) for index, run in enumerate(runs) if not run.finished)
    logs = folder.absolute() / "slurm"
    command = [
        "sbatch",
        "--job-name=ppg-mpi-sweep",
        f"--array={tasks}" + (f"%{most_jobs}" if most_jobs else ""),
        f"--cpus-per-task={max(run.config.threads or 1 for run in runs)}",
        f"--output={str(logs).replace('%', '%%')}/%A_%a.out",
        "--open-mode=append",
        "--requeue",
        f"--signal=B:{TIME_WARNING.name}@120",
        *options,  # Later ones win.
    ]
    task = shlex.join([sys.executable, "-m", "ppg_mpi", "sweep", *words])
    script = f'#!/bin/sh\nexec {task} --task "$SLURM_ARRAY_TASK_ID"\n'
    try:
        logs.mkdir(parents=True, exist_ok=True)
        done = subprocess.run(command, input=script, capture_output=True, text=True, timeout=120)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise InputError(f"Cannot submit the sweep: {error}. Run it on a host where sbatch works.") from None
    if done.returncode:
        raise InputError(f"sbatch refused the sweep: {done.stderr.strip()}. --sbatch passes options to it.")
    return done.stdout.strip()


def requeue() -> None:
    subprocess.run(["scontrol", "requeue", os.environ["SLURM_JOB_ID"]], timeout=100)
