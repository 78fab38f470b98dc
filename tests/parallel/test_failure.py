import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from tests.parallel.jobs import HERE
from tests.support import BIN, JOB_ENV, ROOT, finish, kill, run, start

pytestmark = pytest.mark.slow

MAKE_A_WORLD = """
from ppg_mpi.errors import InputError
from ppg_mpi.parallel.launcher import is_first_process
from ppg_mpi.parallel.world import World
try:
    print(World().size)
except InputError as error:
    if is_first_process():
        print(error)
"""


class Job:
    def __init__(self, folder):
        self.folder = folder

    def start(self, ranks, scenario, chosen):
        self.ranks = ranks
        self.launcher = start(ranks, HERE / "failing_job.py", scenario, chosen, self.folder)
        return self

    def pids(self):
        """The ranks' process ids, once all are at work."""
        deadline = time.monotonic() + 30
        while len(files := list(self.folder.glob("*.pid"))) < self.ranks:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        return [int(file.stem) for file in files]

    def end(self, status):
        result = finish(self.launcher, timeout=40)
        assert result.returncode == status, result
        deadline = time.monotonic() + 10
        while any(map(is_alive, self.pids())):
            assert time.monotonic() < deadline, "a rank was left behind"
            time.sleep(0.05)
        return result


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.fixture
def job(tmp_path):
    job = Job(tmp_path)
    yield job
    if job.launcher.poll() is None:
        kill(job.launcher)


@pytest.mark.parametrize(
    ("ranks", "scenario", "chosen", "message"),
    [
        (2, "exception", 0, "ZeroDivisionError"),
        (3, "exception", 2, "ZeroDivisionError"),
        (2, "exit", 1, "Exit"),
    ],
)
def test_one_ranks_failure_ends_the_job(job, ranks, scenario, chosen, message):
    stderr = job.start(ranks, scenario, chosen).end(1).stderr
    assert f"Rank {chosen} failed" in stderr
    assert message in stderr
    assert stderr.count("Traceback") == 1


def test_a_lone_rank_raises_instead(job):
    stderr = job.start(1, "exception", 0).end(1).stderr
    assert "ZeroDivisionError" in stderr
    assert "ends the job" not in stderr


@pytest.mark.parametrize(("ranks", "chosen"), [(2, 0), (3, 2)])
def test_a_frozen_rank_is_named_once(job, ranks, chosen):
    stderr = job.start(ranks, "frozen", chosen).end(1).stderr
    assert f"Rank {chosen} has been silent" in stderr
    assert stderr.count("has been") == 1


@pytest.mark.parametrize(("ranks", "chosen", "name"), [(3, 1, "Rank 1"), (2, "all", "")])
def test_a_stuck_rank_says_where(job, ranks, chosen, name):
    stderr = job.start(ranks, "stuck", chosen).end(1).stderr
    assert f"{name} has been stuck" in stderr
    assert "in stuck_in_an_environment" in stderr


def test_a_lone_stuck_rank_raises(job):
    assert job.start(1, "stuck", 0).end(0).stdout.startswith("raised Rank 0 has been stuck")


def test_a_lone_rank_stuck_in_c_ends(job):
    assert "in stuck_in_c" in job.start(1, "stuck_in_c", 0).end(1).stderr


def test_a_slow_rank_is_no_failure(job):
    result = job.start(3, "slow", 1).end(0)
    assert (result.stdout, result.stderr) == ("finished\n", "")


def test_suspending_the_whole_job_is_no_failure(job):
    pids = job.start(2, "brief", 0).pids()
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    time.sleep(3.5)
    for pid in pids:
        os.kill(pid, signal.SIGCONT)
    assert job.end(0).stdout == "finished\n"


@pytest.mark.parametrize("target", ["launcher", "rank"])
def test_a_signal_from_outside_stops_every_rank(job, target):
    pids = job.start(3, "endless", "all").pids()
    os.kill(job.launcher.pid if target == "launcher" else pids[0], signal.SIGUSR1)
    assert job.end(0).stdout == "stopped on [0, 1, 2]\n"


@pytest.mark.parametrize(("rank", "messages"), [("0", 1), ("1", 0)])
def test_a_launcher_that_the_library_does_not_hear_is_refused(rank, messages):
    vendor = run(None, "-c", "from mpi4py import MPI; print(MPI.get_vendor()[0])").stdout
    prefix = "PMI" if "Open MPI" in vendor else "OMPI_COMM_WORLD"
    result = run(None, "-c", MAKE_A_WORLD, env={f"{prefix}_SIZE": "2", f"{prefix}_RANK": rank})
    assert result.stdout.count("does not match") == len(result.stdout.splitlines()) == messages


def test_the_other_mpis_launcher_is_refused_once():
    launchers = [ROOT / venv / "bin" / "mpirun" for venv in (".venv", ".venv-openmpi")]
    if BIN / "mpirun" not in launchers or not all(launcher.exists() for launcher in launchers):
        pytest.skip("needs both MPIs: make test-openmpi")
    launchers.remove(BIN / "mpirun")
    command = [launchers[0], "-np", "2", sys.executable, "-c", MAKE_A_WORLD]
    result = subprocess.run(
        command, env={**os.environ, **JOB_ENV}, capture_output=True, text=True, timeout=60
    )
    assert result.stdout.count("does not match") == 1, result


def test_a_lone_process_in_a_slurm_allocation_is_accepted():
    slurm = {"SLURM_NTASKS": "4", "SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "0", "SLURM_JOB_ID": "1"}
    assert run(None, "-c", MAKE_A_WORLD, env=slurm).stdout == "1\n"


def test_a_library_that_does_not_load_is_explained(tmp_path):
    stdout = run(None, "-c", MAKE_A_WORLD, env={"MPI4PY_LIBMPI": str(tmp_path / "libmpi.so")}).stdout
    assert "No MPI library could be loaded" in stdout
