"""A run folder from someone else runs no code unasked."""

import json
import shutil
import sys
from pathlib import Path

import gymnasium
import pytest

from ppg_mpi import cli, load_policy
from ppg_mpi.errors import InputError
from tests.support import ROOT
from tests.tasks import CARTPOLE, train_fn

pytestmark = pytest.mark.slow
PART = CARTPOLE | {"interacts_total": 64, "eval_episodes": 1}
MARKING = """open('mark', 'w').close()
from tests.tasks import Curious as extension, dropout_encoder as encoder
import gymnasium
def make(path=None): return gymnasium.make('CartPole-v1')
"""
EVAL, RESUME = ["eval", "run"], ["train", "--resume", "--log_dir=run"]
REPEAT = ["train", "--config=run/config.json"]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """The current folder has a module that leaves a mark when it is imported."""
    (folder := tmp_path / "project").mkdir()
    (folder / "marking.py").write_text(MARKING)
    monkeypatch.chdir(folder)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    yield folder
    sys.modules.pop("marking", None)


def as_in_a_new_process():
    sys.modules.pop("marking", None)
    sys.path_importer_cache.clear()
    Path("mark").unlink(missing_ok=True)


def importing(module):
    """An environment whose option runs code, as that of Gymnasium's GymV26Environment-v0 does."""
    exec(Path(f"{module}.py").read_text(), {})
    return gymnasium.make("CartPole-v1").unwrapped


gymnasium.register("Importing-v0", importing)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"encoder": "marking:encoder"}, EVAL),
        ({"env_name": "marking:CartPole-v1"}, EVAL),
        ({"env_name": "Importing-v0", "env_kwargs": {"module": "marking"}}, EVAL),
        (
            {"env_name": "Importing-v0", "env_kwargs": {"module": "marking"}},
            [*RESUME, "--env_name=Importing-v0"],
        ),
        ({"extension": "marking:extension"}, RESUME),
        ({"extension": "marking:extension"}, REPEAT),
        ({"extension": "marking:extension"}, [*RESUME, "--config=run/config.json"]),
        ({"env_name": "marking:CartPole-v1"}, REPEAT),
        ({"env_name": "Importing-v0", "env_kwargs": {"module": "marking"}}, REPEAT),
        ({"env_fn": "make"}, EVAL),
        ({"env_fn": "make"}, RESUME),
    ],
)
def test_only_the_user_who_trained_a_run_needs_no_trust(settings, words, tmp_path, monkeypatch, capsys):
    """The received run has this host's name and its own path, as a sender could write them."""
    if "env_fn" in settings:
        monkeypatch.syspath_prepend(Path.cwd())
        settings = {"env_fn": __import__("marking").make}
    train_fn(**PART | settings, log_dir="run")
    as_in_a_new_process()
    assert cli.main(words) == 0 and Path("mark").exists()
    as_in_a_new_process()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "someone else's"))
    assert cli.main(words) == 2
    assert "add --trust" in capsys.readouterr().err and not Path("mark").exists()
    assert cli.main([*words, "--trust"]) == 0 and Path("mark").exists()


def test_a_config_file_needs_no_trust_for_what_the_flags_name(tmp_path, monkeypatch, capsys):
    train_fn(**PART, extension="marking:extension", log_dir="run")
    as_in_a_new_process()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "someone else's"))
    Path("link.json").symlink_to("run/config.json")
    assert cli.main(["sweep", "sweep", "--over=seed=0,1", "--config=link.json"]) == 2
    assert "add --trust" in capsys.readouterr().err
    assert cli.main([*REPEAT, "--extension=none"]) == 0 and not Path("mark").exists()
    assert cli.main([*REPEAT, "--extension=marking:extension"]) == 0 and Path("mark").exists()


def test_a_name_that_stood_beside_a_function_is_not_imported_unasked(capsys):
    train_fn(
        **PART | {"env_name": "marking:make"}, env_fn=lambda: gymnasium.make("CartPole-v1"), log_dir="run"
    )
    assert cli.main([*REPEAT, "--resume", "--log_dir=new"]) == 2
    assert "add --trust" in capsys.readouterr().err and not Path("mark").exists()


def test_an_installed_function_is_not_called_unasked(capsys):
    folder = shutil.copytree(ROOT / "tests/runs/format-1", Path("run"))
    settings = json.loads((folder / "config.json").read_text()) | {"env_name": "os:getcwd"}
    (folder / "config.json").write_text(json.dumps(settings))
    assert cli.main(EVAL) == 2 and "an earlier release" in capsys.readouterr().err


def test_trust_follows_a_moved_project_and_not_a_namesake(project, tmp_path, monkeypatch):
    train_fn(**PART, encoder="marking:encoder", log_dir="run")
    monkeypatch.chdir(moved := project.rename(tmp_path / "moved"))
    as_in_a_new_process()
    load_policy(shutil.copy("run/model.safetensors", tmp_path))
    monkeypatch.chdir(shutil.copytree(moved, tmp_path / "sent back"))
    as_in_a_new_process()
    with pytest.raises(InputError, match="trust=True"):
        load_policy("run")
    assert not Path("mark").exists()


def test_a_home_that_cannot_be_written_stops_neither_training_nor_a_requeue(project, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(project / "marking.py"))
    settings = PART | {"env_name": "marking:make", "env_kwargs": {"path": "text"}, "log_dir": "run"}
    for total in (64, 128):
        assert (
            train_fn(**settings | {"interacts_total": total}, resume=True).stats["Misc/InteractCount"]
            == total
        )
