"""Gymnasium environments in processes of their own."""

import multiprocessing
import os
import signal
import threading
import time
from contextlib import suppress
from functools import partial

import gymnasium
import numpy as np
import psutil
import pytest
from gymnasium.envs.classic_control import CartPoleEnv

from ppg_mpi import Config, Trainer
from ppg_mpi.data.env_processes import ProcessEnvs
from ppg_mpi.envs import make_envs
from ppg_mpi.envs.gym import first_seeds
from ppg_mpi.errors import InputError
from ppg_mpi.parallel import child
from tests.envs.toys import Picky, vector_cartpole
from tests.tasks import CARTPOLE, fingerprint

pytestmark = pytest.mark.slow
PROCESSES = CARTPOLE | {"env_processes": True, "num_envs": 2}


class Calling(CartPoleEnv):
    def __init__(self, at_step):
        super().__init__()
        self.at_step = at_step
        self.steps = 0

    def step(self, action):
        self.steps += 1
        self.at_step(self.steps)
        *results, _ = super().step(action)
        return *results, {"steps": self.steps, "lock": threading.Lock()}


def one(env_fn, seed):
    return make_envs("custom", 1, seed, env_fn=env_fn)


def in_processes(env_fn, count=2):
    return ProcessEnvs(partial(one, env_fn), count, 7, lambda: None)


@pytest.fixture(autouse=True)
def no_process_is_left():
    before = psutil.Process().children()
    yield
    assert set(psutil.Process().children()) <= set(before)


def test_they_step_at_the_same_time_and_play_as_they_would_here():
    def wrapped(at_step):
        env = gymnasium.wrappers.TimeLimit(Calling(at_step), 9)
        return gymnasium.wrappers.TransformReward(env, lambda reward: 3 * reward)

    meeting = multiprocessing.Barrier(3, timeout=30)
    envs = in_processes(partial(wrapped, lambda steps: meeting.wait()), 3)
    here = [one(partial(wrapped, lambda steps: None), seed) for seed in first_seeds(7, 3)]
    ends = np.zeros(2)
    for action in np.random.default_rng(0).integers(2, size=(40, 3)) | [1, 0, 0]:
        step = envs.step(action)
        for index, own in enumerate(here):
            expected = own.step(action[index : index + 1])
            np.testing.assert_equal([part[index] for part in step[:4]], [part[0] for part in expected[:4]])
            np.testing.assert_equal(envs.observe()[index], own.observe()[0])
            assert (step.score[index], step.info_of(index)["steps"]) == (1, expected.info_of(0)["steps"])
            if step.done[index]:
                np.testing.assert_equal(step.final_obs[index], expected.final_obs[0])
        ends += step.terminated.any(), step.truncated.any()
    envs.close()
    assert ends.all()


@pytest.mark.parametrize(
    ("settings", "functions"),
    [
        ({}, {"env_fn": Picky}),
        ({}, {"env_fn": lambda: gymnasium.wrappers.NormalizeObservation(gymnasium.make("CartPole-v1"))}),
        ({"env_name": "tests.lessons:Lock", "extension": "tests.lessons:HeadStart"}, {}),
        ({"overlap": True}, {}),
    ],
)
def test_masks_wrappers_and_chosen_episodes_resume_exactly(settings, functions, tmp_path):
    config = Config(**PROCESSES | settings)
    with Trainer(config, **functions) as whole, Trainer(config, **functions) as resumed:
        whole.step()
        whole.save(tmp_path / "run")
        whole._release_folder()
        resumed.resume(tmp_path / "run")
        for trainer in whole, resumed:
            trainer.step(), trainer.step()
        assert fingerprint(resumed.model) == fingerprint(whole.model)


def test_an_exception_keeps_its_type_and_its_traceback_and_later_calls_get_their_own_results():
    def fail(steps):
        if steps == 2:
            raise KeyError("the simulator broke")

    envs = in_processes(lambda: Calling(fail))
    envs.step(np.zeros(2, int))
    with pytest.raises(KeyError, match="broke") as caught:
        envs.step(np.zeros(2, int))
    assert "in fail" in str(caught.value.__cause__)
    assert envs.step(np.zeros(2, int)).info_of(1)["steps"] == 3
    envs.close()


def test_a_run_with_restarts_survives_the_crash_of_a_process(tmp_path):
    def crash_once(steps):
        with suppress(FileExistsError):
            if steps == 11:
                (tmp_path / "crashed").touch(exist_ok=False)
                os.kill(os.getpid(), signal.SIGKILL)

    with Trainer(Config(**PROCESSES, env_restarts=1), env_fn=lambda: Calling(crash_once)) as trainer:
        assert [trainer.step()["Misc/EnvRestarts"] for _ in range(3)] == [0, 1, 1]


def test_a_process_outlasts_the_jobs_signals_and_is_killed_if_it_is_stuck(monkeypatch):
    monkeypatch.setattr(child, "CLOSING_SECONDS", 0.1)
    envs = in_processes(lambda: Calling(lambda steps: time.sleep(1000 * (steps > 1))), 1)
    (process,) = envs._children
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGUSR1:
        os.kill(process.pid, number)
    envs.step(np.zeros(1, int))
    process.send("call", "step", np.zeros(1, int))
    envs.close()
    assert not psutil.pid_exists(process.pid)


@pytest.mark.parametrize(
    ("settings", "functions"),
    [({"env_name": "tests.lessons:Relay"}, {}), ({}, {"vec_env_fn": vector_cartpole})],
)
def test_other_tasks_are_refused(settings, functions):
    with pytest.raises(InputError, match="Set env_processes=false"):
        Trainer(Config(**PROCESSES | settings), **functions)
