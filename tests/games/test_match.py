"""`ppg-mpi match`, and `eval` on games."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ppg_mpi import cli
from ppg_mpi.data.matches import random_actions, swapped_lineups
from ppg_mpi.envs import ActionSpec
from ppg_mpi.evaluation.ratings import ratings, score
from tests.tasks import CARTPOLE, SCHEDULE, train_fn

LEARNS = SCHEDULE | {
    "workers": 1,
    "num_envs": 16,
    "interacts_total": 2048,
    "lr": 0.02,
    "n_pi": 0,
    "quiet": True,
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("games")
    train_fn("tests.games.toys:Riddles", **LEARNS, snapshot_every=1024, log_dir=folder / "turns")
    train_fn("tests.games.toys:Duel", **LEARNS, opponents=0.2, log_dir=folder / "at once")
    longer = LEARNS | {"interacts_total": 1, "env_kwargs": {"moves": 4}}
    train_fn("tests.games.toys:Riddles", **longer, log_dir=folder / "longer")
    train_fn(**CARTPOLE | {"interacts_total": 1}, log_dir=folder / "alone")
    return folder


def report(capsys, *words):
    capsys.readouterr()
    assert cli.main([*map(str, words), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.slow
@pytest.mark.parametrize("run", ["turns", "at once"])
def test_a_policy_that_is_always_right_wins_when_chance_is_wrong(run, runs, capsys):
    words = ["match", runs / run, "random", "--episodes=130", "--deterministic"]
    result = report(capsys, *words)
    (pair,) = result["pairs"]
    assert (pair["wins"] + pair["draws"], pair["losses"]) == (130, 0) and 50 < pair["wins"] < 80
    assert pair["mean_return"] == pair["wins"] / 130 and pair["score_interval"][0] > 0.6
    policy, chance = result["players"]
    assert (
        chance["rating"] == 0 < policy["rating_interval"][0] < policy["rating"] < policy["rating_interval"][1]
    )
    assert report(capsys, *words) == result != report(capsys, *words, "--seed=5")

    alone = report(capsys, "eval", runs / run, "--episodes=40", "--deterministic")
    assert list(alone["train"]["agents"]) == ["first", "second"] and "against random" in alone["notes"][0]
    assert 0.3 < alone["train"]["mean_return"] < 0.7


@pytest.mark.slow
def test_snapshots_enter_in_their_runs_place(runs, capsys):
    assert cli.main(["match", str(runs / "turns"), "random", "--snapshots", "--episodes=20"]) == 0
    text = capsys.readouterr().out
    assert text.count("000000001024.safetensors") == 3 and "where random has 0" in text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["turns"], "two players or more"),
        (["turns", "longer"], "plays another game"),
        (["alone", "random"], "CartPole-v1 is not a game"),
        (["random", "random"], "Give --env_name"),
        (["turns", "random", "--episodes=5"], "must be even"),
        (["longer", "random", "--snapshots"], "has no snapshots"),
        (["turns", "nobody"], "not a run folder"),
    ],
)
def test_a_match_that_cannot_be_played_is_refused(words, message, runs, monkeypatch, capsys):
    monkeypatch.chdir(runs)
    assert cli.main(["match", *words]) == 2 and message in capsys.readouterr().err


@pytest.mark.slow
def test_a_film_shows_each_position_and_the_last(tmp_path, capsys):
    pytest.importorskip("pyspiel", reason="needs the games extra")
    av = pytest.importorskip("av", reason="needs the video extra")
    train_fn("openspiel:tic_tac_toe", **LEARNS | {"interacts_total": 1}, log_dir=tmp_path)
    result = report(capsys, "eval", tmp_path, "--episodes=1", f"--video={tmp_path}/game.mp4")
    with av.open(str(tmp_path / "game.mp4")) as file:
        ink = [(frame.to_ndarray(format="gray") < 128).sum() for frame in file.decode(video=0)]
    assert len(ink) == result["train"]["mean_length"] + 1 and (np.diff(ink) > 0).all()


@pytest.mark.parametrize("sides", [2, 3])
def test_both_players_get_the_same_seats(sides):
    lineups = swapped_lineups(sides, 2 * sides)
    assert (lineups[::2] == 1 - lineups[1::2]).all() and (lineups[::2] == 1 - np.eye(sides)).all()


def test_a_random_player_is_uniform_over_what_is_legal():
    rng = np.random.default_rng(0)
    mask = np.tile([True, False, True, False, True], (2000, 1))
    actions = random_actions(ActionSpec("multidiscrete", (3, 2)), mask, 2000, rng)
    assert (actions[:, 1] == 1).all() and np.bincount(actions[:, 0]) == pytest.approx([1000, 0, 1000], abs=70)
    numbers = random_actions(ActionSpec("box", (1,), (1,), "float32", (10,), (30,)), None, 2000, rng)
    assert np.percentile(numbers, [0, 50, 100]) == pytest.approx([10, 20, 30], abs=0.7)


def test_scores_and_ratings_have_their_textbook_values():
    assert score(10, 0, 0) == pytest.approx((1, 0.7225, 1), abs=1e-4)
    # Odds of 10 to 1 are 400 points.
    chain = ratings({(0, 1): (10**6, 0, 10**5), (1, 2): (10**6, 0, 10**5)}, anchor=2)
    assert [one.value for one in chain] == pytest.approx([800, 400, 0], abs=0.1)
    # In 400 even games, the share's standard error is 0.025, which is 17.4 points.
    even = ratings({(0, 1): (200, 0, 200)}, anchor=1)[0]
    assert even == pytest.approx((0, -34, 34), abs=4)


@given(st.lists(st.tuples(*[st.integers(0, 10**6)] * 3).filter(sum), min_size=3, max_size=3))
def test_ratings_are_finite_and_predict_each_players_points(counts):
    results = dict(zip([(0, 1), (0, 2), (1, 2)], counts, strict=True))
    elo = ratings(results, anchor=0)
    assert np.isfinite(elo).all()
    surplus = np.zeros(3)
    for (first, second), (wins, draws, losses) in results.items():
        expected = (wins + draws + losses + 1) / (1 + 10 ** ((elo[second].value - elo[first].value) / 400))
        surplus[[first, second]] += np.array([1, -1]) * (wins + draws / 2 + 0.5 - expected)
    assert surplus == pytest.approx(0, abs=0.01)
