"""Each hint fires on a run that has its trouble, and no other does."""

import time

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from ppg_mpi import Extension, cli
from ppg_mpi.watch import hints
from tests import support
from tests.tasks import command, rows, train_fn

pytestmark = pytest.mark.slow

SMALL = {
    "preset": "control",
    "seed": 0,
    "threads": 1,
    "device": "cpu",
    "workers": 1,
    "num_envs": 8,
    "nstep": 16,
}
SMALL |= {
    "interacts_total": 20 * 128,
    "n_epoch_pi": 2,
    "n_epoch_vf": 2,
    "hidden_sizes": (16,),
    "lr": 0.01,
    "gamma": 0.5,
}
ADAPTIVE = {"lr_schedule": "adaptive", "desired_kl": 9}


class Sign(gymnasium.Env):
    """Earns 1 for telling whether a number is positive, or up to 1 for copying it. `fault` spoils that."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (2,)), spaces.Discrete(2)
    skipped_seconds = 0.0

    def __init__(self, fault=None):
        self.fault, self.sleeps = fault, fault == "slow rank" and _rank() == 1
        if fault == "continuous":
            self.action_space = spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self.observe(), {}

    def observe(self):
        self.number, other = self.np_random.uniform(-1, 1, 2)
        scales = {"blind": (0, 0), "one entry": (0, 1), "huge": (1e4, 1e4)}.get(self.fault, (1, 1))
        return np.float32([other, other] if self.fault == "hidden" else [self.number, other]) * np.float32(
            scales
        )

    def step(self, action):
        self.age += 1
        Sign.skipped_seconds += self.fault == "slow"
        if self.sleeps:
            time.sleep(0.004)
        reward = (
            1 - abs(action[0] - self.number) if self.fault == "continuous" else action == (self.number > 0)
        )
        reward = {"no reward": 0, "same reward": -1}.get(self.fault, reward)
        return self.observe(), float(reward), self.age == 4 and self.fault != "endless", False, {}


class QuickWins(Sign):
    """As in a maze: half of the episodes are won at once, and the others are lost at a distant time limit."""

    def step(self, action):
        self.age += 1
        has_won = self.age == 1 and self.number > 0
        return self.observe(), float(has_won), bool(has_won), self.age == 1000, {}


class AlwaysLeft(Extension):
    """A bonus that drowns the task's reward."""

    def reward(self, batch):
        return batch.reward + 100 * (batch.action == 0)


def _rank():
    from mpi4py import MPI

    return MPI.COMM_WORLD.rank


@pytest.fixture(autouse=True)
def short_runs_count(monkeypatch):
    monkeypatch.setattr(hints, "FEWEST_STEPS", 1000)
    monkeypatch.setattr(hints, "LONG_EPISODE", 300)
    clock = time.perf_counter
    monkeypatch.setattr(Sign, "skipped_seconds", 0.0)
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + Sign.skipped_seconds)


def train(folder, fault=None, **settings):
    train_fn(**SMALL | settings, env_fn=lambda: Sign(fault), log_dir=folder, quiet=True)
    return hints.find_hints(hints.Evidence(folder))


@pytest.mark.parametrize(
    ("name", "words", "fault", "settings"),
    [
        ("collapsed policy", "entropy", None, {"extension": AlwaysLeft, "lr": 0.03}),
        ("collapsed policy", "log_std_init (now -5)", "continuous", {"log_std_init": -5, "lr": 1e-5}),
        ("updates too large", "lr (now 0.01)", "continuous", {"log_std_init": -9}),
        ("updates too large", "desired_kl (now 9)", "continuous", {"log_std_init": -9} | ADAPTIVE),
        ("updates too small", "lr (now 1e-06)", None, {"lr": 1e-6}),
        ("useless value", "recurrent=gru", "hidden", {"gamma": 0}),
        ("no reward", "No reward", "no reward", {}),
        ("no reward", "has earned -4", "same reward", {}),
        ("no episode ends", "320 steps", "endless", {}),
        ("clipped actions", "log_std_init (now 3)", "continuous", {"log_std_init": 3}),
        ("constant observation", "never changes", "blind", {}),
        ("constant observation", "Entry 0", "one entry", {}),
        ("huge observation", "normalize_obs", "huge", {"normalize_obs": False}),
        ("slow environment", "100% of the time", "slow", {}),
    ],
)
def test_a_broken_run_gets_its_hint(name, words, fault, settings, tmp_path, capsys):
    (hint,) = train(tmp_path, fault, **settings)
    assert hint.name == name and words in str(hint)
    assert capsys.readouterr().err == f"hint: {hint}\n"


def test_a_run_that_has_learned_gets_none_nor_does_its_continuation(tmp_path):
    assert train(tmp_path / "a", "huge", lr=0.1, interacts_total=40 * 128) == []
    assert float(rows(tmp_path / "a")[-1]["Opt/entropy"]) < hints.LOW_ENTROPY
    assert train(tmp_path / "b", "huge", lr=1e-6, init_from=tmp_path / "a") == []


@pytest.mark.parametrize("lr", [0.01, 1e-6])
def test_the_return_is_not_judged_while_only_short_episodes_have_ended(lr, tmp_path):
    train_fn(**SMALL | {"lr": lr}, env_fn=QuickWins, log_dir=tmp_path, quiet=True)
    assert {row["EpRewMean"] for row in rows(tmp_path)} == {"1.0"}
    run = hints.Evidence(tmp_path)
    assert not run.is_stuck and hints.find_hints(run) == []


def test_a_slow_rank_is_named(tmp_path, monkeypatch):
    task = {"env_name": "tests.watch.test_hints:Sign", "env_kwargs": '{"fault": "slow rank"}', "workers": 2}
    support.run(2, *command(SMALL | task | {"nstep": 4, "interacts_total": 12 * 64, "log_dir": tmp_path}))
    monkeypatch.setattr(hints, "FEWEST_SECONDS", 0)
    (hint,) = hints.find_hints(hints.Evidence(tmp_path))
    assert hint.seen.startswith("Rank 1 keeps the others waiting")


def test_diagnostics_mark_the_chart_that_a_hint_is_about(tmp_path, capsys):
    from ppg_mpi.watch.diagnostics import draw_diagnostics

    found = train(tmp_path / "$a$", lr=1e-6, eval_every=1280, eval_episodes=2)
    figure = draw_diagnostics(hints.Evidence(tmp_path / "$a$"), found)
    (marked,) = [axes for axes in figure.axes if axes.title.get_fontweight() == "bold"]
    assert marked.lines[0].get_ydata().tolist() == [
        float(row["Opt/approxkl"]) for row in rows(tmp_path / "$a$")
    ]
    assert figure.axes[0].lines[1].get_xdata().tolist() == [1280, 2560]
    assert cli.main(["plot", str(tmp_path / "$a$"), "--diagnostics", f"--out={tmp_path}/health.svg"]) == 0
    assert capsys.readouterr().out == f"hint: {found[0]}\n" and (tmp_path / "health.svg").exists()
    assert cli.main(["plot", str(tmp_path / "$a$"), "--diagnostics", "--smooth=2"]) == 2
