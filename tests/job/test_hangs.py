"""Stuck environments do not keep a job alive."""

import json
import signal
import time

import pytest

from ppg_mpi import cli
from tests import support
from tests.tasks import CARTPOLE, command, train_fn

pytestmark = pytest.mark.slow
PART = CARTPOLE | {"interacts_total": 192}


AWKWARD = """
import ctypes, threading, time
import gymnasium
from gymnasium.envs.classic_control import CartPoleEnv

class Threaded(CartPoleEnv):
    def __init__(self):
        super().__init__()
        threading.Thread(target=time.sleep, args=[1000]).start()

class Hanging(CartPoleEnv):
    steps = 0

    def step(self, action):
        self.steps += 1
        if self.steps == 20:
            open("hanging", "w").close()
            lock = ctypes.create_string_buffer(64)
            for _ in range(2):  # The second never returns, whatever signal comes.
                ctypes.CDLL(None).pthread_mutex_lock(lock)
        return super().step(action)

gymnasium.register("Threaded-v0", Threaded)
gymnasium.register("Hanging-v0", Hanging)
"""


def test_an_environments_thread_does_not_outlast_a_refusal(tmp_path):
    (tmp_path / "awkward.py").write_text(AWKWARD)
    words = command(CARTPOLE | {"env_name": "awkward:Threaded-v0", "encoder": "impala"})
    assert "needs images" in support.run(None, *words, status=2, cwd=tmp_path, timeout=60).stderr


def test_a_second_signal_ends_a_hung_job_and_eval_has_the_runs_timeout(tmp_path):
    (tmp_path / "awkward.py").write_text(AWKWARD)
    settings = CARTPOLE | {"env_name": "awkward:Hanging-v0", "log_dir": "run", "checkpoint_minutes": 0}
    job = support.start(None, *command(settings), cwd=tmp_path)
    while not (tmp_path / "hanging").exists() and job.poll() is None:
        time.sleep(0.05)
    for number in (signal.SIGINT, signal.SIGTERM):
        time.sleep(0.8)
        job.send_signal(number)
    result = support.finish(job, 20)
    assert result.returncode == 1 and "A second signal" in result.stderr
    config = tmp_path / "run" / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"timeout": 1}))
    assert (
        "stuck"
        in support.run(None, "-m", "ppg_mpi", "eval", "run", status=1, cwd=tmp_path, timeout=60).stderr
    )


def test_eval_says_early_that_episodes_do_not_end(tmp_path, capsys):
    train_fn(**PART | {"env_name": "Pendulum-v1"}, log_dir=tmp_path)
    assert cli.main(["eval", str(tmp_path), "--max_steps=5", "--episodes=17"]) == 0
    assert "None of the first 16 episodes ended within 5 steps" in capsys.readouterr().err
