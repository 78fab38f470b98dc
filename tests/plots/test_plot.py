"""The plot command, on small made-up runs."""

import json
import math
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ppg_mpi.cli.plot import main
from ppg_mpi.config import DEFAULTS
from ppg_mpi.errors import InputError
from ppg_mpi.plots.figure import Look, draw_games
from ppg_mpi.plots.groups import find_logs, group_runs, read_run
from ppg_mpi.plots.scores import band, smoothed
from tests.support import run


def write_run(folder, returns, every=100, **settings):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(DEFAULTS | {"log_dir": str(folder)} | settings))
    rows = "".join(f"{row},{(row + 1) * every},{value},7\n" for row, value in enumerate(returns))
    (folder / "progress.csv").write_text(f"Iter,Misc/InteractCount,EpRewMean,EpLenMean\n{rows}")
    return folder


@pytest.fixture
def published(tmp_path):
    """Normalised, ppg scores 0.2, 0.4, 0.9 on coinrun and 0.1, 0.5, 0.6 on bigfish; ppo scores 0."""
    finals = {
        "ppg": {"coinrun": [6, 7, 9.5], "bigfish": [4, 20, 24]},
        "ppo": {"coinrun": [5] * 3, "bigfish": [0] * 3},
    }
    for name, games in finals.items():
        for game, seeds in games.items():
            for seed, final in enumerate(seeds):
                folder = tmp_path / "published" / f"{name}-run{seed}"
                folder.mkdir(parents=True, exist_ok=True)
                (folder / f"progress-{game}.csv").write_text("EpRewMean\n" + "1.0\n" * 8 + f"{final}\n" * 32)
    (tmp_path / "published" / "LICENSE").write_text("")
    return tmp_path / "published"


@pytest.fixture
def plot(capsys):
    def groups_by_label(*args):
        assert main([*map(str, args), "--json"]) == 0
        output, groups_by_label.notes = capsys.readouterr()
        return {group["label"]: group for group in json.loads(output)["groups"]}

    return groups_by_label


def groups_under(folder):
    return group_runs([read_run(log, "EpRewMean", None, "hard") for log in find_logs([folder])])


def test_seeds_are_pooled_and_labels_name_what_differs(tmp_path, plot):
    write_run(tmp_path / "a", [99] * 8 + [1, 3] * 16, seed=0, nstep=32)
    write_run(tmp_path / "b", [4] * 40, seed=1, nstep=32, threads=8)
    write_run(tmp_path / "c", [5] * 40, seed=0, nstep=32, env_name="maze")
    write_run(tmp_path / "d", [6] * 40, seed=0, nstep=32, chans=[4, 4], lr=0.001)
    groups = plot(tmp_path, tmp_path / "a", "--last", 32)
    assert list(groups) == ["chans=16,32,32 lr=0.0005", "chans=4,4 lr=0.001"]
    coinrun, maze = groups["chans=16,32,32 lr=0.0005"]["games"]
    assert (coinrun["game"], coinrun["mean"], coinrun["std"]) == ("coinrun", 3, pytest.approx(math.sqrt(2)))
    assert [(one["steps"], one["score"]) for one in coinrun["runs"]] == [(4000, 2), (4000, 4)]
    assert (maze["mean"], maze["std"]) == (5, None)
    assert plot.notes == ""
    assert list(plot(tmp_path, "--labels", "wide", "narrow")) == ["wide", "narrow"]


def test_normalized_scores_of_the_published_layout(published, plot, capsys):
    groups = plot(published, "--normalized")
    ppg = groups["ppg"]["normalized"]
    assert ppg["mean"] == pytest.approx(0.45)
    assert ppg["iqm"] == pytest.approx((0.2 + 0.4 + 0.5 + 0.6) / 4)
    # Of the 729 equally likely resamples, these are at 2.5% and 97.5%, give or take one step of 1/60.
    assert ppg["mean_interval"] == pytest.approx([0.25, 0.65], abs=0.017)
    assert 0.1 < ppg["iqm_interval"][0] < ppg["iqm"] < ppg["iqm_interval"][1] < 0.9
    assert groups["ppo"]["normalized"]["mean_interval"] == [0, 0]
    assert groups["ppg"]["games"][0]["runs"][0]["steps"] == 40 * 65_536
    assert plot(*sorted(published.glob("pp*"), reverse=True), "--normalized")["ppg"]["normalized"] == ppg

    main([str(published), "--normalized"])
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "bigfish (hard) 3 2,621,440 16.000 10.583 ppg" in lines
    assert lines[-2].startswith("2 0.450 ") and lines[-2].endswith(" ppg")


def test_each_game_weighs_the_same_and_one_seed_gives_no_interval(tmp_path, plot):
    for seed in range(3):
        write_run(tmp_path / f"coinrun{seed}", [10], seed=seed, distribution_mode="easy")
    write_run(tmp_path / "bigfish", [1], env_name="bigfish", distribution_mode="easy")
    assert plot(tmp_path, "--normalized")["ppg_mpi"]["normalized"] == pytest.approx(
        {"mean": 0.5, "iqm": 0.5, "mean_interval": None, "iqm_interval": None}
    )


def test_our_run_beside_the_start_of_the_published_ones(published, tmp_path, plot):
    ours = write_run(tmp_path / "ours", [6, 8, 10], every=4 * 65_536)
    with pytest.raises(InputError, match=r"ppg_mpi lacks bigfish\. Add --games coinrun$"):
        plot(ours, published, "--normalized")
    groups = plot(ours, published, "--normalized", "--games", "coinrun", "--until", "0.59M", "--last", 2)
    assert {label: group["games"][0]["mean"] for label, group in groups.items()} == {
        "ppg_mpi": 7,
        "ppg": 4.25,
        "ppo": 3,
    }


def test_openai_logs_take_their_game_from_the_path_or_a_flag(tmp_path, plot):
    for name in ("maze/ppg/seed0", "maze/ppg/seed1", "ppg_heist_run2", "other"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "progress.csv").write_text(
            "EpRewMean,Misc/InteractCount,scaled/vf\n7,64,\n,,0.5\n"
        )
    games = {
        label: [(g["game"], len(g["runs"])) for g in group["games"]]
        for label, group in plot(tmp_path).items()
    }
    assert games == {"ppg": [("heist", 1), ("maze", 2)], "other": [("unknown game", 1)]}
    assert "taken as hard" in plot.notes
    with pytest.raises(InputError, match="--env_name"):
        plot(tmp_path / "other", "--normalized")
    groups = plot(tmp_path / "other", "--normalized", "--env_name", "Maze", "--distribution_mode", "easy")
    assert groups["other"]["normalized"]["mean"] == pytest.approx(0.4)


def test_runs_in_progress(tmp_path, plot):
    with (write_run(tmp_path / "going", ["nan", 1, 3], seed=0) / "progress.csv").open("a") as log:
        log.write("3,400,12")
    write_run(tmp_path / "starting", [], seed=1)
    write_run(tmp_path / "again", [2], seed=2)
    write_run(tmp_path / "copy", [1], seed=0)
    (game,) = plot(tmp_path, "--last", 32)["ppg_mpi"]["games"]
    assert [(one["steps"], one["score"]) for one in game["runs"]] == [(100, 2), (300, 2)]
    assert f"Left out {tmp_path / 'starting'}" in plot.notes
    assert f"Left out {tmp_path / 'copy'}, which repeats" in plot.notes and "see --last" in plot.notes
    with pytest.raises(InputError, match="No run has a value of EpRewMean yet"):
        plot(tmp_path / "starting")


def test_runs_of_an_earlier_model_version_are_another_group(tmp_path, plot):
    write_run(tmp_path / "new", [1])
    settings = write_run(tmp_path / "old", [2]) / "config.json"
    settings.write_text(json.dumps({k: v for k, v in DEFAULTS.items() if k != "model_version"}))
    assert list(plot(tmp_path)) == ["model_version=3", "model_version=1"]


def test_columns_of_either_log(tmp_path, plot):
    folder = write_run(tmp_path / "a", [1, 2])
    with pytest.raises(InputError, match="--eval_every"):
        plot(folder, "--column", "Eval/EpRewMean")
    (folder / "eval.csv").write_text("Misc/InteractCount,Eval/EpRewMean,extra\n100,6,0\n200,8,1\n")
    for column, mean in {
        "Eval/EpRewMean": 7,
        "extra": 0.5,
        "EpLenMean": 7,
        "Misc/InteractCount": 150,
    }.items():
        assert plot(folder, "--column", column, "--last", 2)["ppg_mpi"]["games"][0]["mean"] == mean
    with pytest.raises(InputError, match="Did you mean EpLenMean"):
        plot(folder, "--column", "EpLen")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("easy hard --normalized", r"cannot mix easy \(easy/progress.csv\) with hard"),
        ("easy published --normalized", "cannot mix easy"),
        ("cartpole --normalized", "needs Procgen games"),
        ("hard --normalized --column EpLenMean", "needs returns"),
        ("nowhere", "There is no nowhere"),
        ("empty", "holds no progress.csv"),
        ("broken", "Cannot read broken/config.json"),
        ("hard --out hard/progress.csv", "must end in"),
        ("hard --out nowhere/a.png", "Cannot write"),
        ("hard --last 0", "--last must be at least 1"),
        ("hard --until 5", "within --until 5 steps"),
        ("hard --games coinrum", "Did you mean coinrun"),
        ("hard --labels a b", "--labels has 2"),
    ],
)
def test_bad_input(published, tmp_path, monkeypatch, capsys, args, message):
    monkeypatch.chdir(tmp_path)
    write_run(tmp_path / "hard", [1])
    write_run(tmp_path / "easy", [1], distribution_mode="easy")
    write_run(tmp_path / "cartpole", [1], env_name="CartPole-v1")
    (write_run(tmp_path / "broken", [1]) / "config.json").write_text("{")
    (tmp_path / "empty").mkdir()
    with pytest.raises(InputError, match=message):
        main(args.split())
    assert capsys.readouterr().out == ""


def test_only_the_figure_needs_matplotlib(published, plot, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert list(plot(published)) == ["ppg", "ppo"]
    with pytest.raises(InputError, match="pip install matplotlib"):
        plot(published, "--out", published / "a.png")


@pytest.mark.parametrize(("name", "start"), [("a.PNG", b"\x89PNG"), ("a.pdf", b"%PDF"), ("a.svg", b"<?xml")])
def test_formats(published, plot, name, start):
    extra = ["--normalized"] if name == "a.pdf" else []
    plot(published, "--out", published / name, "--labels", r"$\odd$", "_b", *extra)
    assert (published / name).read_bytes().startswith(start)


def test_the_figure_shows_the_mean_the_spread_and_a_seed_that_is_ahead(tmp_path):
    write_run(tmp_path / "a", [1, 2], seed=0)
    write_run(tmp_path / "b", [3, 6, 7], seed=1)
    write_run(tmp_path / "c", [4, 5], env_name="CartPole-v1", lr=0.1)
    figure = draw_games(groups_under(tmp_path), Look("EpRewMean", "range", 1))
    assert [axes.get_title() for axes in figure.axes] == ["CartPole-v1", "coinrun (hard)"]
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["lr=0.0005", "lr=0.1"]
    mean, ahead = figure.axes[1].lines
    assert mean.get_xydata().tolist() == [[100, 2], [200, 4]]
    assert ahead.get_xydata().tolist() == [[200, 6], [300, 7]]
    corners = figure.axes[1].collections[0].get_paths()[0].vertices
    assert set(map(tuple, corners)) == {(100, 1), (100, 3), (200, 2), (200, 6)}
    assert (
        figure.axes[0].lines[0].get_color()
        == figure.legends[0].get_lines()[1].get_color()
        != mean.get_color()
    )


def test_the_normalized_band(published):
    curve = band(list(groups_under(published)[0].runs.values()), "std", 1, normalize=True)
    assert curve.mean[-1] == pytest.approx(0.45)
    assert curve.high[-1] - curve.mean[-1] == pytest.approx(math.sqrt(0.13 + 0.07) / 2)


scores = st.lists(st.floats(-100, 100), min_size=1, max_size=30).map(np.array)


@given(scores, st.integers(1, 40))
def test_smoothing_looks_back_only(values, rows):
    expected = [values[: end + 1][-rows:].mean() for end in range(len(values))]
    assert smoothed(values, rows) == pytest.approx(expected, abs=1e-9)


def test_plotting_loads_neither_torch_nor_mpi():
    code = "import sys, ppg_mpi.cli.plot; print({'torch', 'mpi4py', 'matplotlib'} & set(sys.modules))"
    assert run(None, "-c", code).stdout == "set()\n"


def test_the_logs_of_openais_baselines(tmp_path, plot):
    for seed in (0, 1):
        (folder := tmp_path / f"ppo-easy-200-run{seed}").mkdir()
        for levels, score in ("train", 9), ("test", 6):
            (folder / f"progress-maze-{levels}.csv").write_text(
                f"eprewmean,misc/total_timesteps\n5,100\n{score + seed},200\n"
            )
    games = {label: group["games"] for label, group in plot(tmp_path).items()}
    assert {label: (game["mode"], game["mean"]) for label, (game,) in games.items()} == {
        "train": ("easy", 9.5),
        "test": ("easy", 6.5),
    }
    assert plot.notes == ""


def test_a_final_score_is_over_a_share_of_the_steps(tmp_path, plot, capsys):
    write_run(tmp_path / "short", [10] * 19 + [500, 490], seed=0)
    assert plot(tmp_path)["ppg_mpi"]["games"][0]["mean"] == 495
    main([str(tmp_path)])
    assert "the last 5% of its steps" in capsys.readouterr().out


def test_steps_and_seconds_to_a_score(tmp_path, capsys):
    for name, scores, pace in [
        ("ours-run0", [5, 7, 9], 1),
        ("ours-run1", [5, 9, 9], 3),
        ("slow", [5, 5, 8], None),
        ("bad", [5, 5, 5], 1),
    ]:
        (tmp_path / name).mkdir()
        lines = [
            f"{100 * row},{score}" + (f",{pace * row}" if pace else "") for row, score in enumerate(scores, 1)
        ]
        header = "Misc/InteractCount,EpRewMean" + (",Misc/TimeElapsed" if pace else "")
        (tmp_path / name / "progress-maze.csv").write_text("\n".join([header, *lines, ""]))

    def reach(*words):
        main([str(tmp_path), "--json", *words])
        return {
            row["label"]: (row["steps"], row["seconds"])
            for row in json.loads(capsys.readouterr().out)["reach"]
        }

    assert reach("--reach=8") == {"ours": (200, 4), "slow": (300, None), "bad": (None, None)}
    assert reach("--reach=0.6", "--normalized", "--steps_per_second=2") == {
        "ours": (200, 4),
        "slow": (300, 150),
        "bad": (None, None),
    }
    with pytest.raises(InputError, match="--steps_per_second"):
        reach("--x=seconds")
    main([str(tmp_path), "--reach=8"])
    assert ["maze", "(hard)", "200", "4", "ours"] in [
        line.split() for line in capsys.readouterr().out.splitlines()
    ]
    ours = groups_under(tmp_path / "ours-run1")
    assert draw_games(ours, Look("EpRewMean", "std", 1, "seconds")).axes[0].lines[0].get_xdata().tolist() == [
        3,
        6,
        9,
    ]
