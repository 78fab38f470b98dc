"""An environment that raises an exception or returns NaN costs a run neither its progress nor its logs."""

import json
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch

from ppg_mpi import Config, Trainer, cli, load_policy, train_fn
from ppg_mpi.data.randomness import Purpose, small_seed
from ppg_mpi.envs.gym import first_seeds
from ppg_mpi.errors import EnvironmentFailed
from ppg_mpi.training.returns import Returns
from scripts.examples.hover import Hover
from tests.tasks import PROCGEN, SCHEDULE, fingerprint, rows

pytestmark = pytest.mark.slow

SHORT = SCHEDULE | {"n_pi": 0, "hidden_sizes": (4,), "quiet": True}
LENGTH = 5


class Fragile(gymnasium.Env):
    """Every episode pays 5. From its `age`-th step on, a share of its steps or resets break it for good."""

    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, fault="exception", share=0.03, age=0):
        self.fault = fault
        self.share = share
        self.age = age
        self.steps = 0  # like a curriculum's
        self.is_broken = False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        if self.fault == "reset" and self.steps and self.np_random.random() < LENGTH * self.share:
            raise KeyError("no scene")
        return self.np_random.random(1, np.float32), {}

    def step(self, action):
        self.time += 1
        self.steps += 1
        self.is_broken |= self.steps >= self.age and self.np_random.random() < self.share
        fault = self.fault if self.is_broken else None
        if fault == "exception":
            raise KeyError("no contact")
        obs = self.np_random.random(1, np.float32) * (np.nan if fault == "observation" else 1)
        return obs, np.inf if fault == "reward" else 1.0, False, self.time == LENGTH, {}


class Cursed(Fragile):
    """One episode fails, which is known by its seed: the fifth of the second worker's first environment."""

    def reset(self, *, seed=None, options=None):
        self.share = int(seed == first_seeds(small_seed(SHORT["seed"], Purpose.ENVIRONMENTS, 1), 4)[0] + 4)
        return super().reset(seed=seed)


def batch_of(num_envs, seed, **options):
    return gymnasium.vector.SyncVectorEnv([partial(Fragile, **options)] * num_envs)


class Unstable(Hover):
    """A simulator whose tenth step after a full reset gives NaN."""

    def reset(self, *, seed):
        self.since_the_reset = 0
        return super().reset(seed=seed)

    def step(self, action):
        self.since_the_reset += 1
        obs, reward, *rest = super().step(action)
        return obs, reward * (torch.nan if self.since_the_reset == 10 else 1), *rest


@pytest.mark.parametrize("fault", ["exception", "observation"])
def test_a_failure_is_saved_first_and_fresh_episodes_get_past_it(fault, tmp_path, capsys):
    settings = SHORT | {"env_fn": partial(Cursed, fault), "log_dir": tmp_path}
    said = []
    for resume in (False, True):
        with pytest.raises(KeyError if fault == "exception" else EnvironmentFailed) as caught:
            train_fn(**settings, resume=resume)
        said.append(str(caught.value) + capsys.readouterr().err)
    assert said[0] == said[1] and "--fresh_episodes" in said[0] and "--env_restarts" in said[0]
    saved = load_policy(tmp_path).steps
    assert saved == 64 * len(rows(tmp_path)) == 128

    assert train_fn(**settings, resume=True, fresh_episodes=True).stats["EpRewMean"] == LENGTH
    assert len(rows(tmp_path)) == 5
    assert json.loads((tmp_path / "config.json").read_text())["fresh_episodes"] is False


class OwnGenerator(Fragile):
    def __init__(self):
        super().__init__(share=0)
        self.noise = np.random.default_rng(0)

    def step(self, action):
        self.noise.random()
        return super().step(action)


@pytest.mark.parametrize(
    "task", [{"env_fn": OwnGenerator}, {"vec_env_fn": partial(batch_of, share=0)}, PROCGEN], ids=range(3)
)
def test_fresh_episodes_keep_the_training_and_a_curriculum_but_no_seed(task, tmp_path):
    functions = {name: value for name, value in task.items() if callable(value)}
    settings = SHORT | {name: value for name, value in task.items() if name not in functions}
    with Trainer(Config(**settings), **functions) as first:
        new = first.workers[0].envs.observe().copy()
        first.step()
        first.save(tmp_path)
    with Trainer(Config(**settings, fresh_episodes=True), **functions) as second:
        second.resume(tmp_path)
        envs = second.workers[0].envs
        assert (second.iteration, fingerprint(second.model)) == (1, fingerprint(first.model))
        assert not np.array_equal(envs.observe(), new)
        if "env_fn" in task:
            assert (envs.envs[0].steps, envs.envs[0].time) == (8, 0)
            assert envs.envs[0].noise.random() != first.workers[0].envs.envs[0].noise.random()
        second.step()


def test_fresh_episodes_are_refused_without_a_resume():
    with pytest.raises(ValueError, match="Add --resume"):
        train_fn("CartPole-v1", fresh_episodes=True, log_dir=None)


@pytest.mark.parametrize("fault", ["exception", "observation", "reward", "reset"])
@pytest.mark.parametrize("kind", ["env_fn", "vec_env_fn"])
def test_failures_are_counted_and_kept_out_of_the_returns_across_a_resume(kind, fault, tmp_path):
    task = {kind: partial(Fragile if kind == "env_fn" else batch_of, fault=fault)}
    ends = []
    for is_resumed in (False, True):
        with Trainer(Config(**SHORT, env_restarts=99), **task) as trainer:
            if is_resumed:
                trainer.resume(tmp_path)
            else:
                earlier = [trainer.step() for _ in range(2)][-1]["Misc/EnvRestarts"]
                trainer.save(tmp_path)
            row = [trainer.step() for _ in range(2)][-1]
            ends.append((fingerprint(trainer.model), row["Misc/EnvRestarts"]))
            assert (row["EpRewMean"], row["EpLenMean"]) == (LENGTH, LENGTH)
    assert ends[0] == ends[1] and 0 < earlier < ends[0][1] < 20


def test_only_the_failed_environment_is_made_anew_and_it_keeps_its_curriculum():
    with Trainer(Config(**SHORT, env_restarts=1), env_fn=partial(Fragile, share=0)) as trainer:
        trainer.step()
        envs = trainer.workers[1].envs.envs
        before = list(envs)
        envs[2].step = lambda action: 1 / 0
        assert trainer.step()["Misc/EnvRestarts"] == 1
        assert [new is old for new, old in zip(envs, before, strict=True)] == [True, True, False, True]
        assert [env.steps for env in envs] == [16, 16, 15, 16]


def test_attributes_that_bring_the_failure_back_are_dropped():
    settings = SHORT | {"workers": 1, "num_envs": 2, "env_restarts": 4}
    with Trainer(Config(**settings), env_fn=partial(Fragile, share=1, age=27)) as trainer:
        assert [trainer.step()["Misc/EnvRestarts"] for _ in range(6)] == [0, 0, 0, 4, 4, 4]


def test_the_step_before_a_failure_is_bootstrapped(monkeypatch):
    seen = []
    compute = Returns.compute
    monkeypatch.setattr(Returns, "compute", lambda *args: seen.append(compute(*args)) or seen[-1])
    settings = SHORT | {"workers": 1, "env_restarts": 99, "normalize_reward": False, "gamma": 0.5}
    with Trainer(Config(**settings), env_fn=partial(Fragile, share=1, age=3)) as trainer:
        trainer.step()
    (batch,), _ = seen[0]
    assert batch.real[0, :3].tolist() == [True, True, False]
    torch.testing.assert_close(batch.target[:, 1], 1 + 0.5 * batch.value[:, 2])


def test_a_simulator_with_nan_is_reset_and_not_made_again():
    with Trainer(Config(**SHORT, env_restarts=2), vec_env_fn=Unstable) as trainer:
        envs = trainer.workers[0].envs
        assert [trainer.step()["Misc/EnvRestarts"] for _ in range(2)] == [0, 2]
        assert trainer.workers[0].envs is envs


def test_the_limit_is_for_the_whole_run(tmp_path, capsys):
    """Each of the two workers has four failures, in the third iteration."""
    settings = SHORT | {"env_fn": partial(Fragile, share=1, age=24), "log_dir": tmp_path}
    with pytest.raises(EnvironmentFailed, match=r"(?s)no contact.*saved at 128 steps.*higher --env_restarts"):
        train_fn(**settings | {"interacts_total": 192}, env_restarts=7)
    result = train_fn(**settings | {"interacts_total": 192}, env_restarts=8, resume=True)
    assert result.stats["Misc/EnvRestarts"] == 8 == capsys.readouterr().err.count("created again, and")


@pytest.mark.parametrize("task", [{"env_fn": Fragile}, {"vec_env_fn": batch_of}], ids=list)
def test_an_evaluation_plays_a_failed_episode_again(task, tmp_path, capsys):
    train_fn(**SHORT | task | {"interacts_total": 64}, env_restarts=99, log_dir=tmp_path)
    capsys.readouterr()
    assert cli.main(["eval", str(tmp_path), "--episodes=24", "--json"]) == 0
    printed = capsys.readouterr()
    assert json.loads(printed.out)["train"]["mean_return"] == LENGTH and "run again" in printed.err


def test_a_failure_in_an_evaluation_is_saved_first(tmp_path, capsys):
    settings = SHORT | {"env_fn": partial(Fragile, share=0), "eval_env_fn": partial(Fragile, share=1)}
    with pytest.raises(KeyError):
        train_fn(**settings, eval_every=192, log_dir=tmp_path)
    assert load_policy(tmp_path).steps == 128 and "--eval_every none" in capsys.readouterr().err
