"""What a run's files and our commands say is about that run and its task, and cannot control a terminal."""

import json
import re
import shutil
from pathlib import Path

import pytest

from ppg_mpi import cli
from ppg_mpi.errors import InputError
from ppg_mpi.job import recorder
from tests.job.test_one_task import BRIEF, PAYING, Paying, ask, in_a_new_folder, resume  # noqa: F401
from tests.tasks import train_fn

pytestmark = pytest.mark.slow


def reading(**options):
    (path,) = options.values()
    return Paying(bonus=path)


class Writing(Paying):
    def __init__(self, log_file, when):
        super().__init__()
        self.log_file, self.when = log_file, when
        self.write("start")

    def write(self, now):
        if now == self.when:
            with open(self.log_file, "a") as file:
                file.write(now)

    def step(self, action):
        self.write("step")
        return super().step(action)

    def close(self):
        self.write("close")


@pytest.mark.parametrize(
    ("name", "path"), [("driving_log", "a.txt"), ("save_file", "a.txt"), ("record", "a.txt"), ("maze", "a")]
)
def test_an_input_files_change_is_noticed_under_any_name(name, path, ask):  # noqa: F811
    Path(path).write_text("10")
    train_fn(f"{__name__}:reading", **BRIEF, env_kwargs={name: path}, log_dir="run")
    assert resume() == 11
    Path(path).write_text("20")
    assert "not the one that this run trained on" in ask("eval", "run", status=2)
    with pytest.raises(InputError, match="not the one that this run trained on"):
        resume()


@pytest.mark.parametrize("when", ["start", "step", "close"])
@pytest.mark.parametrize("exists", [False, True])
def test_a_file_that_the_environment_writes_is_no_part_of_the_task(when, exists, ask):  # noqa: F811
    if exists:
        Path("log.txt").write_text("an earlier run's")
    options = {"log_file": "log.txt", "when": when}
    train_fn(f"{__name__}:Writing", **BRIEF, env_kwargs=options, snapshot_every=64, log_dir="run")
    assert ask("eval", "run")["notes"] == []
    assert resume() == 1
    assert ask("eval", "run/snapshots/000000000064.safetensors")["notes"] == []


def test_scores_on_another_task_never_pass_for_the_runs_own(ask):  # noqa: F811
    train_fn(PAYING, **BRIEF, snapshot_every=64, log_dir="run")
    for more in [], ["--snapshots"]:
        ask("eval", "run", *more)
    own = {path: path.read_text() for path in Path("run").glob("*.csv")}
    for pay in (5, 7):
        ask("eval", "run", f'--env_kwargs={{"pay": {pay}}}')
        report = ask("eval", "run", "--snapshots", f'--env_kwargs={{"pay": {pay}}}')
        assert f"env_kwargs.pay (from null to {pay})" in report["notes"][0]
    assert {path: path.read_text() for path in own} == own

    def plotted(path):
        return ask("plot", path, "--column=Eval/EpRewMean")["groups"][0]["games"][0]["mean"]

    assert plotted("run") == 1
    assert sorted(map(plotted, Path("run").glob("other_tasks/*/snapshots.csv"))) == [5, 7]


def test_a_table_of_seeds_names_the_task_that_was_played(ask):  # noqa: F811
    for seed in (0, 1):
        train_fn(PAYING, **BRIEF | {"seed": seed}, log_dir=f"runs/{seed}")
    (game,) = ask("eval", "runs", "--env_name=CartPole-v1")["groups"][0]["games"]
    assert game["game"] == f"CartPole-v1 after training on {PAYING}"


def test_a_copy_begins_its_own_wandb_run_and_a_move_does_not(monkeypatch):
    ids = []

    def no_tracker(folder, options, warn):
        ids.append(options["id"])

    monkeypatch.setattr(recorder, "Tracker", no_tracker)
    train_fn(PAYING, **BRIEF, wandb="project", log_dir="run")
    shutil.copytree("run", "copy")
    shutil.copytree("run", "second copy")
    Path("run").rename("moved")
    for folder in ("moved", "copy", "second copy", "copy"):
        resume(folder)
    original, moved, copy, second_copy, copy_again = ids
    assert (moved, copy_again) == (original, copy)
    assert len({original, copy, second_copy}) == 3


def test_no_command_prints_a_runs_control_characters(capsys):
    codes = "\x1b]0;title\x07\x9b2J\r\u202e"
    folder = f"runs/{codes}"
    for seed in (0, 1):
        train_fn(PAYING, **BRIEF | {"seed": seed}, label=f"{codes}x", log_dir=f"{folder}{seed}")
    Path(f"{folder}1/status.json").write_text(json.dumps({"state": codes, "detail": codes}))
    for status, words in [
        (0, ["watch", f"{folder}1"]),
        (0, ["plot", "runs", "--intervals", "--reach=1", "--out=figure.svg"]),
        (2, ["plot", "runs", "--labels", "a", "b"]),
        (0, ["eval", "runs"]),
        (0, ["eval", f"{folder}0"]),
        (0, ["watch", "runs"]),
        (0, ["train", "--resume", f"--log_dir={folder}0"]),
    ]:
        assert cli.main(words) == status
        printed = "".join(capsys.readouterr())
        assert r"\x1b]0;title" in printed
        assert not re.search("[\x1b\x07\x9b\r\u202e]", printed)
    assert "\x1b" not in Path("figure.svg").read_text()
    settings = json.loads(Path(f"{folder}0/config.json").read_text())
    Path(f"{folder}0/config.json").write_text(json.dumps(settings | {"label": "a\nforged row"}))
    assert cli.main(["plot", "runs"]) == 0
    assert r"a\nforged row" in capsys.readouterr().out
