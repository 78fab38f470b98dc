"""A private Slurm on the loopback address. `make test-slurm` runs this, as root, with Debian's Slurm
installed.
"""

import os
import re
import socket
import subprocess
import time

import psutil
import pytest

from tests.support import JOB_ENV, ROOT
from tests.tasks import CARTPOLE, flags, outcome, rows, train_fn

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(600),
    pytest.mark.skipif(not os.environ.get("PPG_MPI_SLURM"), reason="needs Slurm: make test-slurm"),
]
CONF = """
ClusterName=private
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
AuthType=auth/none
CredType=cred/none
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
KillOnBadExit=1
MaxArraySize=2
MpiDefault=none
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd.log
NodeName={host} NodeAddr=127.0.0.1 CPUs=16 RealMemory=64000
PartitionName=all Nodes=ALL Default=YES State=UP
"""
# This environment sleeps in its steps for as long as the file $DAWDLE exists.
RUN = CARTPOLE | {"env_name": "tests.envs.toys:Dawdling", "interacts_total": 64 * 60}


def until(happened, seconds=120):
    deadline = time.monotonic() + seconds
    while not happened():
        assert time.monotonic() < deadline
        time.sleep(0.5)


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    """A function that runs a command in that Slurm's environment."""
    folder = tmp_path_factory.mktemp("slurm")
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as two:
        ports = [listener.getsockname()[1] for listener in (one, two)]
    (folder / "slurm.conf").write_text(
        CONF.format(host=socket.gethostname().split(".")[0], ports=ports, folder=folder)
    )
    env = os.environ | JOB_ENV | {"SLURM_CONF": str(folder / "slurm.conf")}

    def call(*words, cwd=folder, **more):
        return subprocess.run(
            list(map(str, words)), env=env | more, cwd=cwd, capture_output=True, text=True, timeout=120
        )

    daemons = [
        subprocess.Popen([name, "-D"], env=env, stderr=subprocess.DEVNULL) for name in ("slurmctld", "slurmd")
    ]
    try:
        until(lambda: "idle" in call("sinfo").stdout, 60)
        # It asks for no password, so nobody else may reach it.
        listening = [
            one
            for daemon in daemons
            for one in psutil.Process(daemon.pid).net_connections()
            if one.status == "LISTEN"
        ]
        assert {one.laddr.ip for one in listening} == {"127.0.0.1"}
        yield call
    finally:
        call("scancel", "--partition=all")
        for daemon in daemons:
            daemon.terminate()
            daemon.wait(30)


def submit_the_documented_script(slurm, folder, *options):
    script = re.search(
        r"```bash\n(#!/bin/bash.*?)```", (ROOT / "docs" / "clusters.md").read_text(), re.DOTALL
    )[1]
    (folder / "job.sh").write_text(
        script.replace("--preset ppg --env_name starpilot --threads 8", " ".join(flags(RUN)))
    )
    (folder / "dawdle").touch()
    done = slurm(
        "sbatch", "--parsable", "--ntasks=2", *options, "job.sh", cwd=folder, DAWDLE=str(folder / "dawdle")
    )
    job = done.stdout.strip()
    until(lambda: (folder / "runs" / job / "progress.csv").exists())
    return job, folder / "runs" / job


def state(slurm, job):
    return dict(re.findall(r"(\w+)=(\S+)", slurm("scontrol", "show", "job", job).stdout))


def test_a_warned_job_requeues_and_ends_with_the_bits_of_an_unbroken_run(slurm, tmp_path):
    job, run = submit_the_documented_script(slurm, tmp_path, "--time=4")
    until(lambda: state(slurm, job)["Restarts"] == "1" and state(slurm, job)["JobState"] == "PENDING", 240)
    assert 0 < len(rows(run)) < 60
    (tmp_path / "dawdle").unlink()
    # Slurm waits two minutes now. Started sooner, the job would meet what is left of its earlier step.
    until(lambda: state(slurm, job)["JobState"] not in ("PENDING", "RUNNING", "COMPLETING"), 240)
    printed = (tmp_path / f"slurm-{job}.out").read_text()
    assert state(slurm, job)["JobState"] == "COMPLETED", printed
    assert all(text in printed for text in ("on 2 rank(s)", "Stopped with a checkpoint", "Resuming after"))
    train_fn(**RUN, log_dir=tmp_path / "unbroken")
    assert outcome(run) == outcome(tmp_path / "unbroken")


def test_a_job_that_is_stopped_on_purpose_stays_stopped(slurm, tmp_path):
    job, run = submit_the_documented_script(slurm, tmp_path)
    slurm("scancel", "--signal=USR1", job)
    until(lambda: state(slurm, job)["JobState"] not in ("RUNNING", "COMPLETING"))
    assert (state(slurm, job)["JobState"], state(slurm, job)["Restarts"]) == ("FAILED", "0")
    assert (run / "checkpoints" / "000001").exists()


def test_plain_srun_is_refused(slurm, tmp_path):
    done = slurm("srun", "-n2", "--kill-on-bad-exit=0", "ppg-mpi", "train", *flags(CARTPOLE), cwd=tmp_path)
    assert done.returncode == 2 and "--mpi=pmi2" in done.stderr and list(tmp_path.iterdir()) == []


def test_pmix_is_refused(slurm, tmp_path):
    if slurm("srun", "--mpi=pmix", "true").returncode:
        pytest.skip("this Slurm has no PMIx: install libpmix-dev")
    done = slurm("srun", "-n2", "--mpi=pmix", "--kill-on-bad-exit=0", "ppg-mpi", "train", cwd=tmp_path)
    assert done.returncode == 2 and done.stderr.count("started with PMIx") == 1


def test_a_sweep(slurm, tmp_path):
    settings = {name: value for name, value in CARTPOLE.items() if name != "seed"}
    words = [
        "ppg-mpi",
        "sweep",
        "a b",
        *flags(settings),
        "--over",
        "seed=0,1,2",
        "--jobs=2",
        "--slurm",
        "--sbatch=--time=9",
    ]
    assert "Submitted batch job" in slurm(*words, cwd=tmp_path).stderr
    until(lambda: not slurm("squeue", "--noheader").stdout)
    assert slurm(*words, cwd=tmp_path).stdout.splitlines()[-1].split()[:2] == ["CartPole-v1", "3"]
    train_fn(**CARTPOLE, log_dir=tmp_path / "alone")
    assert outcome(tmp_path / "a b" / "seed=1") == outcome(tmp_path / "alone")


def test_a_warned_task_of_a_sweep_is_requeued_alone(slurm, tmp_path):
    (tmp_path / "dawdle").touch()
    words = ["ppg-mpi", "sweep", "s", *flags(RUN), "--over=seed=0,1", "--slurm"]
    array = re.search(r"job (\d+)", slurm(*words, cwd=tmp_path, DAWDLE=str(tmp_path / "dawdle")).stderr)[1]
    until(lambda: len(list(tmp_path.glob("s/*/progress.csv"))) == 2)
    assert state(slurm, f"{array}_1")["JobId"] == array  # The last task has the array's own number.
    slurm("scancel", "--batch", "--signal=USR2", f"{array}_1")
    until(lambda: state(slurm, f"{array}_1")["Restarts"] == "1")
    assert [state(slurm, f"{array}_0")[key] for key in ("JobState", "Restarts")] == ["RUNNING", "0"]
    slurm("scancel", array)
    (tmp_path / "dawdle").unlink()
    until(lambda: not slurm("squeue", "--noheader").stdout)
