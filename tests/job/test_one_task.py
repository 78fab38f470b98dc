"""A run has one task, which resuming, eval, sweeps and plots all compare; and nothing given is ignored."""

import json
import shutil
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import safetensors.numpy
import torch
from gymnasium import spaces

from ppg_mpi import Config, Trainer, cli, load_policy
from ppg_mpi.errors import InputError
from ppg_mpi.sweeps.sweep_plan import plan_runs, read_grid
from tests.envs.toys import Anything
from tests.support import ROOT
from tests.tasks import CARTPOLE, SCHEDULE, flags, train_fn

pytestmark = pytest.mark.slow
BRIEF = SCHEDULE | {"interacts_total": 64, "eval_episodes": 2, "hidden_sizes": (4,)}
PAYING = f"{__name__}:Paying"
VECTOR = spaces.Box(-1, 1, (4,))


class Paying(gymnasium.Env):
    """One step an episode, which earns `pay` plus the number in the file `bonus`."""

    observation_space, action_space = VECTOR, spaces.Discrete(2)

    def __init__(self, pay=1, bonus=None, log=None):
        self.pay = pay + (float(Path(bonus).read_text()) if bonus else 0)
        if log:
            with open(log, "a") as file:
                file.write("made\n")

    def reset(self, *, seed=None, options=None):
        return np.zeros(4, np.float32), {}

    def step(self, action):
        return np.zeros(4, np.float32), self.pay, True, False, {}


def five_steps():
    return gymnasium.make("CartPole-v1", max_episode_steps=5)


def paying_vector(num_envs, seed, pay=1):
    return gymnasium.vector.SyncVectorEnv([partial(Paying, pay)] * num_envs)


def paying(amount, seed=0):
    return lambda: Paying(amount + 0 * seed)


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def ask(capsys):
    def answer(*words, status=0):
        capsys.readouterr()
        assert cli.main([*map(str, words), "--json"]) == status
        printed = capsys.readouterr()
        return printed.err if status else json.loads(printed.out)

    return answer


def resume(folder="run", **given):
    return train_fn(log_dir=folder, resume=True, interacts_total=128, **given).stats["EpRewMean"]


def as_format_1(folder, **start):
    """Take from a run what the earlier releases did not record."""
    record = json.loads((folder / "run.json").read_text())
    (folder / "run.json").write_text(
        json.dumps({"format": 1, "undivided": {}, "starts": [record["starts"][0] | start]})
    )


def test_a_function_is_found_again_by_a_resume_and_by_a_copy_of_its_weights(ask):
    train_fn("CartPole-v1", **BRIEF, env_fn=five_steps, eval_every=64, log_dir="run")
    assert resume() == 5
    for name in ("best.safetensors", "model.safetensors"):
        assert ask("eval", shutil.copy(f"run/{name}", "."))["train"]["mean_return"] == 5


def test_weights_of_a_lambda_are_not_scored_on_the_plain_task(ask):
    train_fn("CartPole-v1", **BRIEF, env_fn=lambda: five_steps(), eval_every=64, log_dir="run")
    for path in ("run", shutil.copy("run/best.safetensors", ".")):
        assert "--env_name module:function" in ask("eval", path, status=2)
    assert "not the task that it trained on" in ask("eval", "run", "--env_name=CartPole-v1")["notes"][0]
    with pytest.raises(InputError, match="Pass it again in Python, as env_fn="):
        resume()


@pytest.mark.parametrize(
    ("first", "second", "change"),
    [
        (five_steps, Paying, "env_fn"),
        (None, five_steps, "env_fn"),
        (lambda: Paying(2), lambda: Paying(3), "env_fn.literals"),
        (paying(2), paying(3), r"env_fn.amount \(from 2 to 3\)"),
        (partial(Paying, pay=2), partial(Paying, pay=3), "env_fn.pay"),
        (lambda: Paying(), lambda: gymnasium.wrappers.ClipReward(Paying(), None, np.pi), "what .* makes"),
    ],
)
def test_a_resume_refuses_another_function(first, second, change):
    settings = BRIEF | {"env_name": "CartPole-v1"}
    train_fn(**settings, env_fn=first, log_dir="run")
    with pytest.raises(InputError, match=f"cannot change {change}"):
        resume(env_fn=second)
    with pytest.raises(InputError, match=f"cannot change {change}"):
        Trainer(Config(**settings), env_fn=second).resume("run")
    resume(env_fn=first)


def test_a_file_is_known_by_its_contents(ask):
    Path("a.txt").write_text("10")
    options = {"pay": 2, "bonus": "a.txt", "log": "made.txt"}
    train_fn(PAYING, **BRIEF, env_kwargs=options, snapshot_every=64, log_dir="run")
    Path("a.txt").rename("b.txt")
    assert "there is no file a.txt" in ask("eval", "run", status=2)
    report = ask("eval", "run", '--env_kwargs={"bonus": "b.txt"}')
    assert (report["train"]["mean_return"], report["notes"]) == (12, [])
    assert resume(env_kwargs={"bonus": "b.txt"}) == 12
    assert ask("eval", "run/snapshots/000000000064.safetensors")["train"]["mean_return"] == 12

    Path("b.txt").write_text("20")
    changed = "b.txt is not the one that this run trained on"
    assert changed in ask("eval", "run", status=2)
    assert changed in ask("eval", shutil.copy("run/model.safetensors", "."), status=2)
    with pytest.raises(InputError, match=changed):
        resume()
    report = ask("eval", "run", '--env_kwargs={"bonus": "b.txt"}')
    assert report["train"]["mean_return"] == 22 and changed in report["notes"][0]


def test_plots_pool_runs_by_their_tasks_identity(ask):
    for seed, (name, bonus) in enumerate([("a.txt", "10"), ("moved.txt", "10"), ("a.txt", "20")]):
        Path(name).write_text(bonus)
        for label in (None, "mine"):
            settings = BRIEF | {"seed": seed, "label": label, "log_dir": f"{label}/{seed}"}
            train_fn(PAYING, **settings, env_kwargs={"bonus": name})
    for seed, amount in enumerate([10, 10, 20]):
        train_fn(**BRIEF | {"seed": seed}, env_fn=paying(amount + 1, seed), log_dir=f"function/{seed}")
    for folder in ("None", "mine", "function"):
        games = [game for group in ask("plot", folder)["groups"] for game in group["games"]]
        assert [(len(game["runs"]), game["mean"]) for game in games] == [(2, 11), (1, 21)]
    assert ask("plot", "mine")["groups"][1]["label"].startswith("mine env_kwargs.bonus=a.txt#")


def test_a_sweep_goes_on_only_as_the_same_experiment():
    Path("a.txt").write_text("10")
    common = BRIEF | {"env_name": PAYING, "env_kwargs": {"bonus": "a.txt"}}
    more = common | {"env_kwargs": {"bonus": "a.txt", "pay": 2}, "lr": 0.1}
    (run,) = plan_runs(Path("s"), {"seed": ["0"]}, more)
    train_fn(**run.settings)
    run.mark_finished()
    grid = read_grid(["seed=0,1"])
    assert [one.finished for one in plan_runs(Path("s"), grid, more)] == [True, False]
    with pytest.raises(InputError, match=r"would not make seed=0 .* lr .*env_kwargs.pay \(from 2 to null\)"):
        plan_runs(Path("s"), grid, common)
    Path("a.txt").write_text("20")
    with pytest.raises(InputError, match="not the one that this run trained on"):
        plan_runs(Path("s"), {"seed": ["0"]}, more)


def test_env_kwargs_merge_key_by_key():
    Path("a.txt").write_text("10")
    Path("task.toml").write_text('[env_kwargs]\npay = 2\nbonus = "a.txt"')
    words = ["train", *flags(BRIEF), f"--env_name={PAYING}", "--config=task.toml"]
    for folder, table, expected in ("a", '{"pay": 3}', {"pay": 3, "bonus": "a.txt"}), ("b", "none", None):
        assert cli.main([*words, f"--log_dir={folder}", f"--env_kwargs={table}"]) == 0
        assert load_policy(folder).config.env_kwargs == expected
    (run,) = plan_runs(Path("s"), read_grid(['env_kwargs={"a": 3}']), {"env_kwargs": {"a": 1, "b": 2}})
    assert run.config.env_kwargs == {"a": 3, "b": 2}


def test_a_vector_function_gets_env_kwargs(ask):
    stats = train_fn(**BRIEF, vec_env_fn=paying_vector, env_kwargs={"pay": 7}, log_dir="run").stats
    assert stats["EpRewMean"] == ask("eval", "run")["train"]["mean_return"] == 7


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"env_fn": Paying, "atari": True}, "atari applies to an env_name"),
        ({"vec_env_fn": paying_vector, "atari": True}, "atari applies to an env_name"),
        ({"env_fn": Paying, "num_levels": 5}, "num_levels applies to an env_name"),
        ({"vec_env_fn": paying_vector, "env_kwargs": {"g": 1}}, "cannot be called with env_kwargs"),
        ({"env_fn": Paying, "eval_env_fn": Paying}, "every eval_every steps"),
    ],
)
def test_what_would_be_ignored_is_refused(given, message):
    with pytest.raises(InputError, match=message):
        train_fn(**BRIEF, **given, log_dir="run")
    assert not Path("run").exists()


def test_a_resume_needs_the_same_eval_env_fn():
    train_fn(**BRIEF, env_fn=Paying, eval_env_fn=paying(3), eval_every=64, log_dir="run")
    with pytest.raises(InputError, match="is evaluated on the eval_env_fn"):
        resume(env_fn=Paying)
    assert resume(env_fn=Paying, eval_every=None) == 1


@pytest.mark.parametrize("start", [{}, {"task": f"CartPole-v1 TimeLimit(5) from {__name__}:five_steps"}])
def test_a_format_1_run_of_a_function_needs_that_function(start, ask):
    folder = shutil.copytree(ROOT / "tests/runs/format-1", Path("run"))
    as_format_1(folder, env_fn=True, **start)
    assert ask("eval", "run", f"--env_name={__name__}:five_steps")["train"]["mean_return"] == 5
    if start:
        assert ask("eval", "run", "--trust")["train"]["mean_return"] == 5
        with pytest.raises(InputError, match="cannot change env_fn"):
            train_fn(log_dir="run", resume=True, env_fn=Paying)
    else:
        assert "--env_name module:function" in ask("eval", "run", "--trust", status=2)
        with pytest.raises(InputError, match="give train_fn that function again"):
            train_fn(log_dir="run", resume=True, trust=True)


def test_weights_in_another_runs_folder_are_never_read_by_its_settings():
    for name in ("relu", "tanh"):
        train_fn(**CARTPOLE | BRIEF, activation=name, log_dir=name)
    shutil.copy("relu/model.safetensors", "tanh")
    assert load_policy("tanh").config.activation == "relu"
    old = shutil.copytree(ROOT / "tests/runs/format-1", Path("old")) / "model.safetensors"
    with safetensors.safe_open(old, "numpy") as file:
        about = file.metadata()
    safetensors.numpy.save_file({k: v + 1 for k, v in safetensors.numpy.load_file(old).items()}, old, about)
    with pytest.raises(InputError, match="does not say what it is"):
        load_policy("old")


def saved(observations=VECTOR, actions=VECTOR, **settings):
    trainer = Trainer(Config(**BRIEF | settings), env_fn=lambda: Anything(observations, actions))
    trainer.step()
    trainer.save("source")
    trainer.close()
    return trainer.model


def warm(observations=VECTOR, actions=VECTOR, **settings):
    config = Config(**BRIEF | settings, init_from="source")
    return Trainer(config, env_fn=lambda: Anything(observations, actions))


@pytest.mark.parametrize(
    ("before", "after", "version", "made_new"),
    [
        (spaces.Discrete(4), VECTOR, 2, ["log_std", "policy_head"]),
        (spaces.Discrete(4), spaces.MultiDiscrete([2, 2]), 2, ["policy_head"]),
        (VECTOR, spaces.Box(0, 9, (4,)), 2, ["log_std", "policy_head"]),
        (VECTOR, spaces.Box(0, 9, (4,)), 1, []),
    ],
)
def test_a_head_is_taken_only_for_the_same_actions(before, after, version, made_new):
    old, trainer = saved(actions=before, model_version=version), warm(actions=after)
    assert (trainer.origin["made_new"], trainer.config.model_version) == (made_new, version)
    assert torch.equal(trainer.model.policy_head.weight, old.policy_head.weight) == (not made_new)


def test_an_encoder_is_taken_only_for_the_same_observations():
    saved(spaces.Discrete(4))
    with pytest.raises(InputError, match="does not fit this run's"):
        warm()


def test_a_given_spread_replaces_the_learned_one():
    learned = saved().log_std
    assert learned.any() and torch.equal(warm().model.log_std, learned)
    assert warm(log_std_init=-2).model.log_std.tolist() == [-2] * 4
    options = BRIEF | {"lr": 0, "init_from": "source", "log_dir": None}
    assert not train_fn(
        **options, env_fn=lambda: Anything(VECTOR, VECTOR), log_std_init=0
    ).model.log_std.any()


def test_a_resume_keeps_the_model_version_without_the_source():
    train_fn(PAYING, **BRIEF, model_version=1, log_dir="source")
    train_fn(PAYING, **BRIEF, init_from="source", log_dir="run")
    shutil.rmtree("source")
    resume(init_from="source")
    trainer = Trainer(Config(env_name=PAYING, **BRIEF))
    trainer.resume("run")
    assert (trainer.config.model_version, trainer.interacts) == (1, 128)


def test_an_earlier_releases_sweep_is_extended_with_its_model_version():
    (run,) = plan_runs(Path("s"), {"seed": ["0"]}, CARTPOLE | BRIEF)
    train_fn(**run.settings, model_version=1)
    runs = plan_runs(Path("s"), {"seed": ["0", "1"]}, CARTPOLE | BRIEF)
    assert [run.config.model_version for run in runs] == [1, 1]


def test_an_earlier_releases_options_are_kept_by_a_trainer_and_a_sweep():
    pytest.importorskip("mujoco.batch")
    settings = BRIEF | {"env_name": "mimic", "env_kwargs": {"friction": 0.5}}
    (run,) = plan_runs(Path("s"), {"seed": ["1"]}, settings)
    train_fn(**run.settings | {"env_kwargs": {"friction": 0.5, "loop_turns": False}}, model_version=1)
    trainer = Trainer(Config(**settings))
    trainer.resume(run.folder)
    _, new = plan_runs(Path("s"), {"seed": ["1", "2"]}, settings)
    assert trainer.config.env_kwargs["loop_turns"] is new.config.env_kwargs["loop_turns"] is False


def test_a_runs_config_file_stands_for_neither_its_function_nor_a_new_spread(capsys):
    learned = saved(env_name="Pendulum-v1").log_std
    words = ["train", "--config=source/config.json", "--init_from=source", "--lr=0", "--log_dir=run"]
    assert cli.main(words) == 2 and "--env_name module:function" in capsys.readouterr().err
    assert cli.main([*words, f"--env_name={__name__}:continuous"]) == 0
    assert torch.equal(load_policy("run").model.log_std, learned)


def continuous():
    return Anything(VECTOR, VECTOR)
