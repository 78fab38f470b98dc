"""`overlap` is `staleness`, done at the same time."""

import os
import signal
import threading
import time

import numpy as np
import pytest
from gymnasium.envs.classic_control import CartPoleEnv

from ppg_mpi import Config, Trainer, train_fn
from ppg_mpi.errors import RunStopped, SharedError
from ppg_mpi.job.summary import summary
from ppg_mpi.machine import graphs
from ppg_mpi.machine.runtime import Runtime
from ppg_mpi.training.update import Update
from tests.machine.imitated_graphs import Imitation
from tests.tasks import CARTPOLE, CURIOUS, PROCGEN, fingerprint, outcome, without_costs

pytestmark = pytest.mark.slow
OVERLAP = CARTPOLE | {"overlap": True}


class Noisy(CartPoleEnv):
    """It draws from a global generator, and calls `at_step`."""

    def __init__(self, at_step=lambda: None):
        super().__init__()
        self.at_step = at_step

    def step(self, action):
        self.at_step()
        obs, reward, *rest = super().step(action)
        return obs, reward + np.random.rand(), *rest


def history(settings, **functions):
    with Trainer(Config(**settings), **functions) as trainer:
        rows = []
        for _ in range(6):  # That is past the planned length, so the ring grows.
            rows.append(without_costs(trainer.step()))
            trainer.model.policy_head.bias.data += 0.01
        return rows, fingerprint(trainer.model)


@pytest.fixture
def before_updates(monkeypatch):
    """A list of functions, which are called before each update that runs on a second thread."""
    functions = []
    step = Update.step

    def noted(*arguments, **keywords):
        for function in functions if threading.current_thread() is not threading.main_thread() else ():
            function()
        step(*arguments, **keywords)

    monkeypatch.setattr(Update, "step", noted)
    return functions


@pytest.mark.parametrize(
    ("settings", "functions"),
    [
        (CARTPOLE | {"normalize_obs": True, "n_pi": 5, "interacts_total": 64}, {"env_fn": Noisy}),
        (CARTPOLE | {"staleness": 2, "recurrent": "gru", "optimizer": "soap", "kernel": "torch"}, {}),
        (PROCGEN | {"threads": 2, "aux_store": "replay", "objective": "vtrace", "optimizer": "rmsprop"}, {}),
    ],
)
def test_it_gives_the_bits_and_the_logs_of_staleness(settings, functions, before_updates):
    updates = []
    before_updates.append(lambda: updates.append(1))
    stale = history({"staleness": 1} | settings, **functions)
    assert not updates
    assert history(settings | {"overlap": True}, **functions) == stale
    assert len(updates) == 5 * 2


@pytest.mark.filterwarnings("error:The CUDA graph")
def test_both_threads_replay_their_graphs(monkeypatch):
    monkeypatch.setattr(graphs, "recorder_for", lambda device: Imitation())
    monkeypatch.setattr(Runtime, "on_gpu", True)
    assert history(OVERLAP | {"kernel": "torch"}) == history(CARTPOLE | {"kernel": "torch", "staleness": 1})


def test_environments_step_on_the_main_thread_during_an_update(before_updates):
    meeting = threading.Barrier(2, timeout=30)
    met = []

    def meet():
        if len(met) < 2 and trainer.iteration:
            meeting.wait()
            met.append(threading.current_thread())
            meeting.wait()

    before_updates.append(meet)
    with Trainer(Config(**OVERLAP), env_fn=lambda: Noisy(meet)) as trainer:
        trainer.step(), trainer.step()
    assert threading.main_thread() in met and len(set(met)) == 2


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        (CURIOUS, "an extension"),
        (CARTPOLE | {"encoder": "tests.tasks:NoisyEncoder"}, "your own code"),
        (CARTPOLE | {"env_name": "Acrobot-v1", "optimizer": "rmsprop"}, "global generators"),
    ],
)
def test_users_code_on_both_sides_takes_turns(settings, reason, before_updates):
    before_updates.append(lambda: pytest.fail("It overlapped."))
    with Trainer(Config(**settings, overlap=True)) as trainer:
        assert reason in summary(trainer, {}, None)
        trainer.step(), trainer.step()
    assert "take turns" not in summary(Trainer(Config(**OVERLAP)), {}, None)


@pytest.mark.parametrize("error", [KeyboardInterrupt, SharedError, KeyError])
@pytest.mark.parametrize("while_learning", [False, True])
def test_an_error_on_either_thread_ends_both_and_the_trainer_can_go_on(error, while_learning, before_updates):
    errors = []

    def fail():
        if errors:
            raise errors.pop()

    before_updates += [lambda: time.sleep(0.03), *[fail] * while_learning]
    with Trainer(Config(**OVERLAP), env_fn=Noisy if while_learning else lambda: Noisy(fail)) as trainer:
        trainer.step()
        errors.append(error)
        with pytest.raises(error):
            trainer.step()
        weights = fingerprint(trainer.model)
        time.sleep(0.07)
        assert fingerprint(trainer.model) == weights
        assert [trainer.step()["Iter"] for _ in range(3)] == [1, 2, 3]


def test_a_signal_during_both_stops_the_run_and_it_resumes_without_overlap(before_updates, tmp_path):
    def stop():
        before_updates.clear()
        os.kill(os.getpid(), signal.SIGUSR1)
        time.sleep(0.2)

    train_fn(**CARTPOLE, staleness=1, log_dir=tmp_path / "whole")
    before_updates.append(stop)
    with pytest.raises(RunStopped):
        train_fn(**OVERLAP, log_dir=tmp_path / "stopped")
    train_fn(log_dir=tmp_path / "stopped", resume=True, overlap=False)
    assert outcome(tmp_path / "stopped") == outcome(tmp_path / "whole")
