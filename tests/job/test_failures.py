"""Real jobs in which something goes wrong. Each must end in time, say why, and leave no process behind."""

import contextlib
import io
import os
import sys
from unittest import mock

import psutil
import pytest

from ppg_mpi import cli
from tests.shared_job import run_cases
from tests.support import run
from tests.tasks import CARTPOLE, command, flags, outcome, rows, train_fn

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


def assert_a_sound_checkpoint(folder):
    """The fault comes in the fourth iteration."""
    assert len(rows(folder)) == 3
    result = train_fn(log_dir=folder, resume=True, timeout=600)
    assert all(weight.isfinite().all() for weight in result.model.parameters())


@pytest.mark.parametrize(
    ("fault", "more", "message"),
    [
        ("exception", [], "KeyError: 'the simulator broke'"),
        ("exit", [], "Rank 1 failed"),
        ("stuck", ["--timeout=4"], "Rank 1 has been"),
        ("SIGSTOP", ["--timeout=4"], "Rank 1 has been silent"),
        ("observation", [], "Worker 1 got a non-finite observation"),
    ],
)
def test_a_failure_on_one_rank_ends_the_job_and_says_why(fault, more, message, tmp_path):
    assert faulty_job(tmp_path, fault, *more, status=1).stderr.count(message) == 1
    assert_a_sound_checkpoint(tmp_path / "run")


def test_a_slow_rank_is_no_failure(tmp_path):
    """Rank 0 waits 6 s for rank 1."""
    assert "Finished" in faulty_job(tmp_path, "slow", "--timeout=4", status=0).stdout


def test_a_signal_to_one_rank_stops_all_with_a_checkpoint(tmp_path):
    result = faulty_job(tmp_path, "SIGINT", "--checkpoint_minutes=10", status=75)
    assert "Stopped with a checkpoint" in result.stdout and "Traceback" not in result.stderr
    assert_an_exact_resume(tmp_path / "run")


def assert_an_exact_resume(folder):
    assert len(rows(folder)) == 3
    train_fn(log_dir=folder, resume=True)
    assert outcome(folder) == outcome(train_fn(**FAULTY, log_dir=f"{folder} unbroken").log_dir)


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


# The tests above show how a job's processes end for each status. These cases also end in an orderly way, so
# they can share one job. By case: the flags, the exit status, and the message.
RAW = ["--normalize_reward=false", "--normalize_advantage=false"]
BAD_INPUT = {
    "task": (["--env_name=coinrn"], 2, "Did you mean coinrun?"),
    "workers": (["--workers=3"], 2, "2 ranks cannot share workers=3"),
    "divisor": (["--batch_divisor=2"], 2, "which is what batch_divisor leaves"),
    "folder": (["--log_dir=/dev/null/run"], 2, "Cannot write to the run folder"),
}
NON_FINITE = {
    "reward": (["--log_dir=run"], 1, "Worker 1 got a non-finite reward"),
    "huge reward": (["--log_dir=run", *RAW], 1, "The loss of worker 1 is non-finite"),
}
SIGNALS = {
    name: (["--log_dir=run", "--checkpoint_minutes=10"], 75, "Stopped with a checkpoint")
    for name in ("SIGUSR1", "SIGTERM")
}
ORDERLY_ENDS = BAD_INPUT | NON_FINITE | SIGNALS


def end_in_order(name, folder):
    """Runs on each rank. All must end with the same status, and only one may print the message."""
    from mpi4py import MPI

    words, expected_status, message = ORDERLY_ENDS[name]
    (folder / name).mkdir(exist_ok=True)
    os.chdir(folder / name)
    output = io.StringIO()
    with (
        mock.patch.dict(os.environ, FAULT=name),
        contextlib.redirect_stdout(output),
        contextlib.redirect_stderr(output),
    ):
        try:
            status = cli.main(["train", *flags(FAULTY), *words])
        except SystemExit as error:
            status = error.code
    printed = "".join(MPI.COMM_WORLD.allgather(output.getvalue()))
    assert status == expected_status, printed
    assert printed.count(message) == 1 and "Traceback" not in printed, printed
    assert printed.count("ppg-mpi: error:") == (name not in SIGNALS), printed


def test_bad_input_non_finite_numbers_and_signals_end_every_rank_with_one_message(tmp_path):
    failures = run_cases(2, "tests.job.test_failures:end_in_order", ORDERLY_ENDS, tmp_path)
    assert not failures, "\n".join(failures.values())
    assert [path for name in BAD_INPUT for path in (tmp_path / name).iterdir()] == []
    for name in NON_FINITE:
        assert_a_sound_checkpoint(tmp_path / name / "run")
    for name in SIGNALS:
        assert_an_exact_resume(tmp_path / name / "run")
