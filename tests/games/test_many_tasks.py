"""One policy on a list of tasks."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ppg_mpi import Config, Trainer, cli
from ppg_mpi.envs import GAMES, normalized_score
from ppg_mpi.envs.task import EnvFunctions, Task
from ppg_mpi.envs.task_lists import canonical_name, names_in
from ppg_mpi.errors import InputError
from ppg_mpi.job.choosing import choose_settings
from tests.tasks import CARTPOLE, PROCGEN, Witness, fingerprint, rows, train_fn, trained

QUIZ, JACKPOT = "tests.lessons:Quiz", "tests.lessons:Jackpot"


@given(
    st.lists(
        st.sampled_from([*GAMES, "CartPole-v1", "openspiel:go(komi=5,board_size=9)"]), min_size=1, unique=True
    )
)
def test_a_list_is_read_in_any_form(names):
    typed = " , ".join(name.title() if name in GAMES else name for name in names)
    assert names_in(typed) == names and canonical_name(typed) == Config(env_name=names).env_name


def test_procgen_is_all_of_its_games_and_tasks_get_equal_shares():
    assert names_in(Config(env_name="Procgen").env_name) == list(GAMES)
    assert choose_settings({"env_name": "procgen"}, EnvFunctions()).settings == {}
    three = {"env_name": "CartPole-v0,CartPole-v1,tests.tasks:Faulty-v0"}
    assert choose_settings(three, EnvFunctions()).settings["num_envs"] == 6


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env_name": "CartPole-v1,Acrobot-v1"}, r"CartPole-v1 has .*\[4\].*, and Acrobot-v1 has .*\[6\]"),
        ({"env_name": "coinrun,procgen"}, "coinrun twice"),
        ({"env_name": "coinrun,,maze"}, "an empty name"),
        ({"env_name": "coinrun,starpilt"}, "Did you mean starpilot"),
        ({"env_name": "procgen"}, "multiple of 16"),
        ({"env_name": "maze,coinrun", "distribution_mode": "memory"}, "coinrun has no memory mode"),
        ({"env_name": "CartPole-v1,tests.games.toys:Duel"}, "Duel has agents"),
    ],
)
def test_a_list_that_cannot_work_is_refused_by_name(settings, message):
    with pytest.raises(InputError, match=message):
        Trainer(Config(**CARTPOLE | settings))


@pytest.mark.slow
def test_each_task_has_its_own_reward_scale_and_columns():
    trainer = trained(
        CARTPOLE | {"env_name": [QUIZ, JACKPOT], "num_envs": 5, "workers": 1}, extension=Witness
    )
    row = trainer.stats()
    rewards = np.hstack([rollout.reward for rollout in trainer.extension.rollouts])
    assert trainer.extension.rollouts[0].task[:, 0].tolist() == [0, 0, 0, 1, 1]
    assert row[f"Task/{QUIZ}/RewardScale"] == pytest.approx(rewards[:3].std(), rel=1e-3)
    assert row[f"Task/{JACKPOT}/RewardScale"] == pytest.approx(rewards[3:].std(), rel=1e-3)
    assert row[f"Task/{JACKPOT}/EpRewMean"] == rewards[3:, -50:].mean() and row[f"Task/{QUIZ}/EpLenMean"] == 1
    assert row[f"Task/{QUIZ}/EpRewRecent"] == pytest.approx(rewards[:3, -8:].mean())
    scaled = rewards[:, -8:] / np.repeat([rewards[:3].std(), rewards[3:].std()], [3, 2])[:, None]
    assert row["Misc/FrameRewMean"] == pytest.approx(scaled.mean(), rel=1e-3)


@pytest.mark.slow
def test_replayed_frames_and_threads_give_the_same_weights():
    games = PROCGEN | {"env_name": "bigfish,ninja", "workers": 1, "num_envs": 3, "interacts_total": 72}
    variants = [{"aux_store": "memory"}, {"aux_store": "replay", "threads": 2}]
    assert len({fingerprint(trained(games | variant).model) for variant in variants}) == 1


def test_every_game_keeps_to_the_runs_levels():
    envs = Task("maze,heist", num_levels=3, start_level=50).make(4, 0)
    step = envs.step(np.zeros(4, int))
    assert {step.info_of(row)["level"] for row in range(4)} <= {50, 51, 52}
    envs.close()


@pytest.mark.slow
def test_eval_and_plot_report_each_game(tmp_path, capsys):
    def report(*words):
        capsys.readouterr()
        assert cli.main([*map(str, words), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    games = ["starpilot", "bossfight"]
    sizes = {"workers": 1, "num_envs": 2, "nstep": 256, "n_pi": 0, "interacts_total": 512, "num_levels": 5}
    train_fn(**PROCGEN | sizes | {"env_name": games}, log_dir=tmp_path / "both")
    train_fn(**PROCGEN | sizes | {"env_name": games[0]}, log_dir=tmp_path / "one")
    (row,) = rows(tmp_path / "both")
    score = np.mean([normalized_score(game, "hard", float(row[f"Task/{game}/EpRewMean"])) for game in games])
    assert float(row["NormalizedScore"]) == pytest.approx(score)
    plotted = report("plot", tmp_path / "both", "--normalized", "--column=EpRewMean")
    assert plotted["groups"][0]["normalized"]["mean"] == pytest.approx(score)
    assert (
        len(
            {
                one["label"]
                for one in report("plot", tmp_path, "--games=starpilot", "--column=EpRewMean")["groups"]
            }
        )
        == 2
    )

    short = ["--episodes=2", "--max_steps=40"]
    both = report("eval", tmp_path / "both", *short)
    alone = report("eval", tmp_path / "both", "--env_name=bossfight", *short)
    assert list(both["unseen"]["tasks"]) == games and both["unseen"]["episodes"] == 4
    assert both["unseen"]["tasks"]["bossfight"] == alone["unseen"]
    assert both["train"]["normalized_score"] == np.mean(
        [one["normalized_score"] for one in both["train"]["tasks"].values()]
    )
    assert cli.main(["eval", str(tmp_path / "both"), "--env_name=starpilot,maze", *short]) == 0
    text = capsys.readouterr().out
    assert "\nmaze (held out) " in text and "starpilot (held out)" not in text


@pytest.mark.slow
def test_each_module_in_a_received_list_needs_trust(tmp_path, monkeypatch, capsys):
    train_fn(**CARTPOLE | {"env_name": [QUIZ, JACKPOT], "interacts_total": 1}, log_dir=tmp_path / "run")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "someone else's"))
    assert cli.main(["eval", str(tmp_path / "run"), "--episodes=1"]) == 2
    assert f"names '{QUIZ}' as its environment" in capsys.readouterr().err
