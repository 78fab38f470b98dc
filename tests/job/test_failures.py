"""Real jobs in which something goes wrong. Each must end in time, say why, and leave no process behind."""

import contextlib
import sys

import psutil
import pytest

from ppg_mpi import train_fn
from tests.support import run
from tests.tasks import CARTPOLE, command, flags, outcome, rows

pytestmark = pytest.mark.slow

FAULTY = CARTPOLE | {"env_name": "tests.tasks:Faulty-v0", "checkpoint_minutes": 0}


def faulty_job(folder, fault, *more, status):
    words = command(FAULTY | {"log_dir": folder / "run"}, *more)
    result = run(2, *words, status=None, timeout=90, env={"FAULT": fault, "PID_FOLDER": str(folder)})
    assert result.returncode == status or (status is None and result.returncode), result.stderr
    pids = [int(path.stem) for path in folder.glob("*.pid")]
    assert len(pids) == 2
    for pid in pids:
        with contextlib.suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
            psutil.Process(pid).wait(2)
        with contextlib.suppress(psutil.NoSuchProcess):
            assert psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return result


@pytest.mark.parametrize(
    ("fault", "more", "message"),
    [
        ("exception", [], "KeyError: 'the simulator broke'"),
        ("exit", [], "Rank 1 failed"),
        ("stuck", ["--timeout=4"], "Rank 1 has been"),
        ("SIGSTOP", ["--timeout=4"], "Rank 1 has been silent"),
        ("observation", [], "Worker 1 got a non-finite observation"),
        ("reward", [], "Worker 1 got a non-finite reward"),
        (
            "huge reward",
            ["--normalize_reward=false", "--normalize_advantage=false"],
            "The loss of worker 1 is non-finite",
        ),
    ],
)
def test_a_failure_on_one_rank_ends_the_job_and_says_why(fault, more, message, tmp_path):
    assert faulty_job(tmp_path, fault, *more, status=1).stderr.count(message) == 1
    # The fault comes in the fourth iteration, and the checkpoint before it is sound.
    assert len(rows(tmp_path / "run")) == 3
    result = train_fn(log_dir=tmp_path / "run", resume=True, timeout=600)
    assert all(weight.isfinite().all() for weight in result.model.parameters())


def test_a_slow_rank_is_no_failure(tmp_path):
    """Rank 0 waits 6 s for rank 1."""
    assert "Finished" in faulty_job(tmp_path, "slow", "--timeout=4", status=0).stdout


@pytest.mark.parametrize("name", ["SIGUSR1", "SIGTERM", "SIGINT"])
def test_a_signal_to_one_rank_stops_all_with_a_checkpoint(name, tmp_path):
    result = faulty_job(tmp_path, name, "--checkpoint_minutes=10", status=75)
    assert "Stopped with a checkpoint" in result.stdout and "Traceback" not in result.stderr
    assert len(rows(tmp_path / "run")) == 3
    train_fn(log_dir=tmp_path / "run", resume=True)
    train_fn(**FAULTY, log_dir=tmp_path / "unbroken")
    assert outcome(tmp_path / "run") == outcome(tmp_path / "unbroken")


DESYNC = """
import sys
from mpi4py import MPI
from ppg_mpi import Trainer, cli

advance = Trainer.advance
def advance_and_drift(trainer):
    trainer.model.value_head.bias.data += 1e-3 * MPI.COMM_WORLD.rank * (trainer.iteration == 1)
    return advance(trainer)
Trainer.advance = advance_and_drift
sys.exit(cli.main(["train", *sys.argv[1:]]))
"""


def test_our_own_error_in_a_callback_reaches_every_rank():
    settings = CARTPOLE | {"log_dir": None}
    code = (
        f"import ppg_mpi; ppg_mpi.train_fn(**{settings}, callback=lambda _: ppg_mpi.load_policy('nowhere'))"
    )
    assert run(2, "-c", code, status=1, timeout=90).stderr.count("nowhere is not a run folder") == 2


def test_a_desync_ends_the_job():
    sizes = {"n_pi": 0, "nminibatch": 32, "n_epoch_pi": 8, "n_epoch_vf": 8, "log_dir": "none"}
    stderr = run(2, "-c", DESYNC, *flags(CARTPOLE | sizes), status=1).stderr
    assert stderr.count("out of sync before update 1000") == 1 and "value_head.bias" in stderr


@pytest.mark.parametrize(
    ("second", "message"),
    [(["--lr=0.1"], "lr is 0.0005 on rank 0 and 0.1 on rank 1"), (["--lrr=0.1"], "Did you mean --lr?")],
)
def test_ranks_with_different_settings(second, message):
    first = command(CARTPOLE | {"log_dir": "none"})
    stderr = run(1, *first, ":", "-np", 1, sys.executable, *first, *second, status=2).stderr
    assert stderr.count(message) == 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--env_name=coinrn"], "Did you mean coinrun?"),
        (["--workers=3"], "2 ranks cannot share workers=3"),
        (["--batch_divisor=2"], "which is what batch_divisor leaves"),
        (["--log_dir=/dev/null/run"], "Cannot write to the run folder"),
    ],
)
def test_bad_input_under_mpirun_is_one_message(words, message, tmp_path):
    result = run(2, *command(CARTPOLE, *words), status=2, cwd=tmp_path)
    assert result.stderr.count("ppg-mpi: error:") == 1 and message in result.stderr
    assert "Traceback" not in result.stderr and list(tmp_path.iterdir()) == []
