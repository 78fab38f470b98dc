"""Starting real jobs, and finding the expected values."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import psutil

ROOT = Path(__file__).parent.parent
GOLDEN = Path(os.environ.get("PPG_MPI_GOLDEN") or ROOT / "tests" / "golden")
BIN = Path(sys.executable).parent
JOB_ENV = {
    "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
    "PYTHONPATH": os.pathsep.join(
        filter(None, [str(ROOT), str(ROOT / "tests" / "startup"), os.environ.get("PYTHONPATH")])
    ),
    # Open MPI's forms of --oversubscribe and --allow-run-as-root, which MPICH would reject as flags.
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
}


def start(ranks, *args, env=None, cwd=None):
    """Start `python ARGS` under mpirun, or alone if ranks is None."""
    launcher = [] if ranks is None else ["mpirun", "-np", str(ranks)]
    return subprocess.Popen(
        [*launcher, sys.executable, *map(str, args)],
        # os.environ lacks the variables that MPI_Init set in this process, which would confuse the job.
        env={**os.environ, **JOB_ENV, **(env or {})},
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def kill(job):
    """SIGKILL a job and all that it started."""
    with contextlib.suppress(psutil.NoSuchProcess):
        launcher = psutil.Process(job.pid)
        for process in [*launcher.children(recursive=True), launcher]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def finish(job, timeout=120):
    try:
        stdout, stderr = job.communicate(timeout=timeout)
    except BaseException:
        kill(job)
        raise
    return subprocess.CompletedProcess(job.args, job.returncode, stdout, stderr)


def run(ranks, *args, status=0, timeout=120, **options):
    """Run a job to its end and check its exit status (None: any)."""
    result = finish(start(ranks, *args, **options), timeout)
    assert status in (None, result.returncode), f"exit {result.returncode}\n{result.stdout}\n{result.stderr}"
    return result
