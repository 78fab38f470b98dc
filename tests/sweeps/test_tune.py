import fcntl
import json
import math
import os
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from ppg_mpi import Config, cli
from ppg_mpi.cli import tune
from ppg_mpi.cli.flags import read_flags
from ppg_mpi.plots.statistics import student_interval
from ppg_mpi.runs.claim import try_lock
from ppg_mpi.sweeps.search_record import versions_of_search
from ppg_mpi.sweeps.search_rules import FINISHED, Trial, propose
from ppg_mpi.sweeps.search_space import Range
from tests.inline import InlineProcess, start_runs_with
from tests.sweeps.test_sweep import BRIEF, slurm_calls  # noqa: F401
from tests.tasks import flags, outcome, rows, train_fn

SPACE = ["--over=lr=log:1e-5:1e-1", "--over=entcoef=0:0.1"]


def run_tune(folder, *words):
    return cli.main(["tune", str(folder), *flags(BRIEF), "--jobs=1", *words])


def record(folder):
    return json.loads((folder / "search.json").read_text())["runs"]


def best_settings(folder):
    return read_flags(["--config", str(folder / "best.toml")])


@pytest.fixture
def scripted(monkeypatch):
    """Stands in for training: each poll logs a quarter of the run, with the return that `score` gives."""

    class Scripted:
        columns = "EpRewRecent"
        started = []  # noqa: RUF012

        @staticmethod
        def score(settings):
            return -abs(math.log10(float(settings["lr"])) + 2)

        def __init__(self, words, stdout, **_):
            self.settings = {"lr": "1e-4"} | dict(word[2:].split("=", 1) for word in words[4:-1])
            self.log, self.status, self.output = (
                Path(self.settings["log_dir"], "progress.csv"),
                None,
                stdout.name,
            )
            if not self.log.exists():
                self.log.write_text(f"Misc/InteractCount,{self.columns}\n")
            self.started.append(self.log.parent)

        def poll(self):
            quarters = self.log.read_text().count("\n")
            if self.status is None and quarters > 4:
                with open(self.output) as output:
                    assert not try_lock(output), "another task could start this run again"
                self.status = 0
            elif self.status is None:
                try:
                    self.log.write_text(
                        f"{self.log.read_text()}{80 * quarters},{self.score(self.settings)}\n"
                    )
                except RuntimeError as error:
                    Path(self.output).write_text(str(error))
                    self.status = 1
            return self.status

        def terminate(self):
            self.status = 75

        wait = poll

    start_runs_with(Scripted, monkeypatch)
    return Scripted


def test_the_search_homes_in_prunes_and_knows_what_mattered(scripted, tmp_path, capsys):
    found = {}
    for name, more in ("random", ["--random"]), ("tuned", []):
        assert (
            run_tune(tmp_path / name, *SPACE, "--trials=24", "--finalists=1", "--final_seeds=2", *more) == 0
        )
        found[name] = [run for key, run in record(tmp_path / name).items() if key.startswith("trials")]
    late = {
        name: np.median([scripted.score(run["choices"]) for run in runs[12:]]) for name, runs in found.items()
    }
    assert late["tuned"] > late["random"] * 0.75
    assert {run["state"] for run in found["random"]} == {"finished"}
    pruned = [run for run in found["tuned"] if run["state"] == "pruned"]
    assert len(pruned) >= 5 and all(run["steps"] < 320 for run in pruned)
    best = max(found["tuned"], key=lambda run: scripted.score(run["choices"]))
    assert best_settings(tmp_path / "tuned")["lr"] == float(best["choices"]["lr"]) == pytest.approx(0.01, 0.3)
    assert capsys.readouterr().out.count("What mattered: lr ") == 2


def test_a_lucky_seed_does_not_win(scripted, tmp_path, capsys):
    true_score = scripted.score
    scripted.score = staticmethod(
        lambda s: true_score(s) + 100 * (s["seed"] == "0") + int(s["seed"]) % 2 / 10
    )
    assert run_tune(tmp_path, *SPACE, "--trials=4", "--finalists=4", "--final_seeds=4") == 0
    runs = record(tmp_path)
    lucky, *others = [runs[f"trials/00{n}"] for n in range(4)]
    best = max(others, key=lambda run: run["score"])
    assert lucky["score"] > best["score"] and true_score(lucky["choices"]) < true_score(best["choices"])
    assert best_settings(tmp_path)["lr"] == float(best["choices"]["lr"])
    assert not {run["seed"] for name, run in runs.items() if name.startswith("finals")} & {0, 1, 2, 3}
    scores = true_score(best["choices"]) + np.array([0, 0.1, 0, 0.1])
    low, high = scipy.stats.t.interval(0.95, 3, scores.mean(), scipy.stats.sem(scores))
    assert f"{scores.mean():.3f}  {low:.3f} to {high:.3f}" in capsys.readouterr().out.splitlines()[4]


def test_the_given_settings_win_if_nothing_beats_them(scripted, tmp_path, capsys):
    assert run_tune(tmp_path, *SPACE, "--lr=0.01", "--trials=2", "--final_seeds=2") == 0
    assert "No trial beat" in capsys.readouterr().out and best_settings(tmp_path)["lr"] == 0.01


def test_a_run_whose_longest_episode_never_ended_is_scored_by_the_others(scripted, tmp_path, capsys):
    scripted.columns, scripted.score = "EpRewRecent,EpRewMean", staticmethod(lambda settings: "nan,7")
    assert run_tune(tmp_path, *SPACE, "--trials=1", "--final_seeds=2") == 0
    assert {run["score"] for run in record(tmp_path).values()} == {7}
    assert "Final EpRewMean," in capsys.readouterr().out
    assert (tmp_path / "best.toml").read_text().startswith("# EpRewMean 7.000")


def test_the_final_compares_all_runs_by_one_column(scripted, tmp_path, capsys):
    scripted.columns = "EpRewRecent,EpRewMean"
    scripted.score = staticmethod(lambda settings: "9,5" if settings["lr"] == "1e-4" else "nan,7")
    assert run_tune(tmp_path, *SPACE, "--trials=1", "--final_seeds=2") == 0
    printed = capsys.readouterr().out
    assert "Final EpRewMean," in printed and "5.000" in printed and "No trial beat" not in printed


@pytest.mark.parametrize("at_random", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_nothing_is_tried_twice_before_all_is_tried_once(seed, at_random):
    def tried(space, count, *names):
        trials = []
        for number in range(count):
            trials.append(Trial(propose(space, trials, seed, at_random), number, FINISHED, score=number % 5))
        return {tuple(trial.choices[name] for name in names) for trial in trials}

    choices = {"activation": ["tanh", "relu", "elu", "silu"]}
    assert len(tried(choices | {"lr": Range(0.1, 0.2, False)}, 4, "activation")) == 4
    assert len(tried(choices | {"n_pi": Range(1, 3, False)}, 12, "activation", "n_pi")) == 12


def test_choices_that_too_few_trials_left_out_are_named(scripted, tmp_path, capsys):
    assert run_tune(tmp_path, "--over=lr=0.1,0.2", "--trials=1", "--final_seeds=2") == 0
    (untried,) = {"0.1", "0.2"} - {record(tmp_path)["trials/000"]["choices"]["lr"]}
    assert f"No trial had lr={untried}." in capsys.readouterr().err


def test_a_setting_may_be_searched_if_some_choice_gives_it_an_effect(scripted, tmp_path):
    words = ["--over=recurrent=none,gru", "--over=recurrent_size=4:8", "--trials=1", "--final_seeds=2"]
    assert run_tune(tmp_path, *words) == 0


def test_an_interrupted_search_ends_as_an_unbroken_one_and_can_be_extended(scripted, tmp_path):
    words, score, polls = [*SPACE, "--trials=10", "--finalists=1", "--final_seeds=2"], scripted.score, []
    assert run_tune(tmp_path / "unbroken", *words) == 0

    def interrupting(settings):
        polls.append(settings)
        if len(polls) % 17 == 0:
            os.kill(os.getpid(), signal.SIGINT)
        return score(settings)

    scripted.score = staticmethod(interrupting)
    assert [run_tune(tmp_path / "s", *words) for _ in range(2)] == [75, 75]
    scripted.score = staticmethod(score)
    assert run_tune(tmp_path / "s", *words) == 0
    ours, unbroken = (
        [run | {"steps": 0} for run in record(tmp_path / n).values()] for n in ("s", "unbroken")
    )
    assert ours == unbroken  # A pruned trial may have made more steps.
    scripted.started.clear()
    assert run_tune(tmp_path / "s", *words) == 0 and scripted.started == []
    assert run_tune(tmp_path / "s", *words, "--trials=11") == 0 and scripted.started[0].name == "010"


def test_divergence_is_a_result_and_other_failures_are_tried_again(scripted, tmp_path, capsys):
    score, words = scripted.score, [*SPACE, "--trials=3", "--final_seeds=2"]

    def failing(settings):
        if why := {"0": "Non-finite gradient", "1": "The disk is full"}.get(settings["seed"]):
            raise RuntimeError(why)
        return score(settings)

    scripted.score = staticmethod(failing)
    assert run_tune(tmp_path, *words) == 1 and (tmp_path / "best.toml").exists()
    assert "trials/001 failed: The disk is full" in capsys.readouterr().err
    scripted.score = staticmethod(score)
    assert run_tune(tmp_path, *words) == 0
    assert [record(tmp_path)[f"trials/00{n}"]["state"] for n in range(3)] == [
        "diverged",
        "finished",
        "finished",
    ]


def test_a_search_whose_trials_all_fail_gives_up_early(scripted, tmp_path, capsys):
    scripted.score = staticmethod(lambda settings: "nan")
    assert run_tune(tmp_path, *SPACE, "--column=eprewrecent") == 1
    assert len(scripted.started) == 4 and "Train for longer" in capsys.readouterr().err
    assert not (tmp_path / "best.toml").exists()


def test_a_misspelt_column_is_refused_at_the_first_row_and_can_be_put_right(scripted, tmp_path, capsys):
    words = [*SPACE, "--trials=2", "--final_seeds=2"]
    assert run_tune(tmp_path, *words, "--column=EpRewRecnt") == 2
    assert "Did you mean EpRewRecent?" in capsys.readouterr().err
    assert [len(rows(folder)) for folder in scripted.started] == [1]
    assert run_tune(tmp_path, *words) == 0


def test_a_simulators_column_may_come_late(scripted, tmp_path, capsys):
    poll = scripted.poll

    def with_a_late_column(self):
        if len(rows(self.log.parent)) == 3:
            self.log.write_text(self.log.read_text().replace("EpRewRecent", "Env/Info/won"))
        return poll(self)

    scripted.poll = with_a_late_column
    simulator = ["--vec_env_fn=scripts.examples.hover:Hover", "--trials=2", "--final_seeds=2", "--jobs=1"]
    words = ["tune", str(tmp_path), *flags(BRIEF | {"env_name": "custom"}), *SPACE, *simulator]
    assert cli.main([*words, "--column=Env/Info/wn"]) == 2
    assert "Did you mean Env/Info/won?" in capsys.readouterr().err and len(scripted.started) == 1
    assert cli.main([*words, "--column=Env/Info/won"]) == 0


def test_slurm_tasks_share_the_search(scripted, slurm_calls, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setattr(tune, "SLURM_POLL_SECONDS", 0)
    folder, score = tmp_path / "it's $(a)", scripted.score
    assert run_tune(folder, *SPACE, "--trials=3", "--final_seeds=2", "--slurm", "--jobs=3") == 0
    ((options, script),) = slurm_calls("sbatch")
    assert "--array=0-2" in options and scripted.started == []
    echo = ["sh", "-c", script.replace("exec ", "printf '%s\\n' ", 1)]
    task = subprocess.check_output(echo, env={"SLURM_ARRAY_TASK_ID": "1"}, text=True).splitlines()[3:]

    # Another task has trial 0, and dies when this one is at trial 2.
    (folder / "trials/000").mkdir(parents=True)
    with (folder / "trials/000/output.log").open("a") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        scripted.score = staticmethod(lambda s: (s["seed"] == "2" and held.close()) or score(s))
        assert cli.main(task) == 0
    assert [path.name for path in scripted.started[:3]] == ["001", "002", "000"]
    assert (folder / "best.toml").exists()


@pytest.mark.slow
def test_trials_are_ordinary_runs_and_best_toml_repeats_the_winner(tmp_path, monkeypatch):
    start_runs_with(InlineProcess, monkeypatch)
    odd = [
        "--preset=control",
        '--env_kwargs={"max_episode_steps": 4, "render_mode": null}',
        '--label=é "a" \\',
    ]
    words = ["--over=hidden_sizes=[4,4],[8]", "--over=max_grad_norm=none,0.1", "--over=n_pi=1:3"]
    assert (
        run_tune(
            tmp_path, *odd, *words, "--trials=2", "--finalists=1", "--final_seeds=2", "--column=Opt/entropy"
        )
        == 0
    )
    settings, runs = best_settings(tmp_path), record(tmp_path)
    again = train_fn(**settings, seed=50000, log_dir=tmp_path / "again").log_dir
    (winner,) = [path for path in tmp_path.glob("finals/*=50000") if outcome(path) == outcome(again)]
    assert runs[f"finals/{winner.name}"]["score"] == float(rows(winner)[-1]["Opt/entropy"])
    assert Config.from_preset(settings.pop("preset"), **settings).label == 'é "a" \\'


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--over lr", "what to try"),
        ("--over lrr=0:1", "Did you mean lr?"),
        ("--over lr=1e-2:1e-4", "the lower first"),
        ("--over lr=log:0:1", "above 0"),
        ("--over lr=lin:0:1", "is not a range"),
        ("--over lr=0:1,2", "is not a range"),
        ("--over lr=a:b", "finite number"),
        ("--over gamma=0.9:2", "at most 1"),
        ("--over nstep=1.5:8", "whole number"),
        ("--over max_grad_norm=none:1", "two numbers"),
        ("--over lr=0.1", "nothing to choose"),
        ("--over lr=0:1 --over lr=0:2", "twice"),
        ("--over seed=0,1", "new seed"),
        ("--over env_name=a,b", "ppg-mpi sweep"),
        ("--over threads=1,2", "does not change"),
        ("--over lr=0:1 --over desired_kl=0.01:0.1", "desired_kl has no effect"),
        ("--over aux_lr=0:1 --n_pi 0", "needs an auxiliary phase"),
        ("--over aux_lr=0:1 --n_pi 5", "needs an auxiliary phase"),
        ("--over n_aux_epochs=1:4 --n_pi 0", "needs an auxiliary phase"),
        ("--over log_std_init=-1:0", "needs continuous actions"),
        ("--over outsize=8,16", "needs an IMPALA encoder"),
        ("--over nminibatch=2:8", "is above num_envs"),
        ("--over nstep=8,1e18", "needs about"),
        ("--over lr=0:1 --env_name CartPol-v1", "Did you mean CartPole-v1?"),
        ("--over lr=0:1 --trials 0", "at least 1"),
        ("--over lr=0:1 --final_seeds 1", "at least 2"),
        ("--over lr=0:1 --column Eval/EpRewMean", "--eval_every"),
        ("--over lr=0:1 --column Info/won", "--log_info won"),
    ],
)
def test_bad_input_is_refused_before_any_trial(words, message, tmp_path, capsys):
    assert run_tune(tmp_path / "s", *words.split()) == 2
    assert message in capsys.readouterr().err and list(tmp_path.iterdir()) == []


def test_a_changed_search_is_refused(scripted, tmp_path, capsys):
    words = ["--trials=1", "--final_seeds=2"]
    assert run_tune(tmp_path, *SPACE, *words) == 0
    before, scripted.started[:] = record(tmp_path), []
    for change in (
        "--over=gamma=0:1",
        "--gamma=0.5",
        "--interacts_total=640",
        "--seed=1",
        "--column=x",
        "--random",
    ):
        assert run_tune(tmp_path, *SPACE, *words, change) == 2
        assert f"{change[2:].partition('=')[0]} (from" in capsys.readouterr().err
    respelt = ["--over=entcoef=0:1/10", "--over=lr = LOG:0.00001:0.1", "--quiet"]
    assert run_tune(tmp_path, *respelt, *words) == 0
    assert (record(tmp_path), scripted.started) == (before, [])


@given(st.floats(1e-9, 1e3), st.floats(1.001, 1e4), st.floats(0, 1), st.booleans())
def test_a_rounded_value_stays_in_its_range_and_near(low, ratio, share, log):
    high = low * ratio
    value = min(high, low + share * (high - low))
    rounded = float(Range(low, high, log).text_of(value))
    assert low <= rounded <= high and abs(rounded - value) <= 0.006 * min(high - low, value if log else high)


@given(st.lists(st.integers(-99, 99), min_size=2, max_size=100, unique=True))
def test_the_interval_is_students(scores):
    low, high = scipy.stats.t.interval(0.95, len(scores) - 1, np.mean(scores), scipy.stats.sem(scores))
    assert student_interval(scores) == pytest.approx((low, high), abs=1e-4 * (high - low))


@pytest.mark.parametrize(("extension", "more"), [("none", {}), ("ideas:Mine", {"train_mode": "false"})])
def test_an_earlier_releases_search_keeps_its_meaning(extension, more, tmp_path):
    settings = {"model_version": "2", "lr": "0.001", "encoder": "auto", "extension": extension}
    (tmp_path / "search.json").write_text(json.dumps({"format": 2, "search": settings, "runs": {}}))
    assert versions_of_search(tmp_path) == {"model_version": "2", "env_version": "1"} | more
