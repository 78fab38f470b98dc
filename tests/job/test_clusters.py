"""What launchers and cluster file systems do."""

import errno
import os
import shlex
import shutil
import signal
import stat
import subprocess
import sys
import time
from unittest import mock

import pytest

from tests import support
from tests.tasks import CARTPOLE, command, outcome, train_fn

pytestmark = pytest.mark.slow
PART = CARTPOLE | {"interacts_total": 192}


@pytest.mark.parametrize(
    "env", [{"SLURM_STEP_NUM_TASKS": "2"}, {"PMIX_RANK": "0", "PMIX_NAMESPACE": "slurm.pmix.1.0"}]
)
def test_sruns_wrong_ways_are_refused(env, tmp_path):
    assert "--mpi=pmi2" in support.run(None, *command(CARTPOLE), status=2, env=env, cwd=tmp_path).stderr


def test_a_killed_job_leaves_no_shared_memory_for_its_requeued_self():
    code = (
        "from ppg_mpi.parallel.world import World; World().barrier(); print(open('/proc/self/maps').read())"
    )
    mapped = [line for line in support.run(2, "-c", code).stdout.splitlines() if "/dev/shm/mpich_shm" in line]
    if not mapped:
        pytest.skip("this MPI has no such files")
    assert all(line.endswith("(deleted)") for line in mapped)


@pytest.mark.parametrize(("ranks", "megabytes", "fits"), [(2, 1, False), (3, 14, True)])
def test_a_small_dev_shm_is_enough_or_is_named(ranks, megabytes, fits):
    def with_its_own_dev_shm(words):
        env = os.environ | support.JOB_ENV
        script = f"mount -t tmpfs -o size={megabytes}m tmpfs /dev/shm && {words}"
        unshare = ["unshare", "--map-root-user", "--mount", "sh", "-c", script]
        return subprocess.run(unshare, capture_output=True, text=True, env=env, timeout=60)

    if not shutil.which("unshare") or with_its_own_dev_shm("true").returncode:
        pytest.skip("needs a mount namespace")
    code = "from ppg_mpi.parallel.world import World; w = World(); print(open('/proc/self/maps').read())"
    job = with_its_own_dev_shm(shlex.join(["mpirun", "-np", str(ranks), sys.executable, "-c", code]))
    assert (job.returncode == 0) == fits
    assert ("/dev/shm has 1.0 MB free" in job.stderr) != fits
    # With a dozen ranks, what UCX would take of it crashes MPICH.
    assert "/dev/shm/ucx" not in job.stdout


def test_a_file_system_with_no_locks_and_no_folder_flush(tmp_path, unbroken):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    with mock.patch("fcntl.flock", side_effect=OSError(524, "Unknown error")), mock.patch("os.fsync", fsync):
        train_fn(**CARTPOLE, log_dir=tmp_path)
    assert outcome(tmp_path) == unbroken


LATE_FILES = """
import errno, io, os, sys, time
from mpi4py import MPI
from ppg_mpi import cli

first_asked = {}
def late(function):
    def call(path, *rest, **options):
        name = os.path.basename(str(path))
        if name in ("run.json", "worker-1.safetensors") and ".partial" not in str(path):
            if time.monotonic() < first_asked.setdefault(name, time.monotonic()) + 0.5:
                raise FileNotFoundError(errno.ENOENT, "No such file or directory", str(path))
        return function(path, *rest, **options)
    return call

if MPI.COMM_WORLD.rank == 1:
    os.stat, io.open = late(os.stat), late(io.open)
sys.exit(cli.main())
"""


def test_a_rank_that_sees_new_files_late_waits_for_them(tmp_path, unbroken):
    train_fn(**PART, log_dir=tmp_path)
    result = support.run(2, "-c", LATE_FILES, *command(CARTPOLE | {"log_dir": tmp_path}, "--resume")[2:])
    assert outcome(tmp_path) == unbroken and "damaged" not in result.stderr


def test_a_forked_child_does_not_keep_the_lock(tmp_path):
    children = []

    def fork(row):
        if not children:
            children.append(os.fork())
            if not children[0]:
                time.sleep(60)
                os._exit(0)

    try:
        train_fn(**PART, log_dir=tmp_path, callback=fork)
        assert train_fn(**CARTPOLE, log_dir=tmp_path, resume=True).stats["Iter"] == 4
    finally:
        os.kill(children[0], signal.SIGKILL)
        os.waitpid(children[0], 0)
