"""A run folder from someone else runs no code unasked."""

import json
import shutil
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from ppg_mpi import cli, load_policy, train_fn
from ppg_mpi.errors import InputError
from tests.tasks import CARTPOLE

pytestmark = pytest.mark.slow
PART = CARTPOLE | {"interacts_total": 192}


def received(tmp_path, **changes):
    """A run from another host, with these settings. The current folder has a module that leaves a mark."""
    folder = train_fn(**PART, log_dir=tmp_path / "theirs").log_dir.rename(tmp_path / "received")
    for name, change in {"config.json": changes, "run.json": {"starts": [{"host": "elsewhere"}]}}.items():
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | change))
    (tmp_path / "marking.py").write_text(
        "open('mark', 'w').close()\nfrom tests.tasks import dropout_encoder as make"
    )
    sys.modules.pop("marking", None)
    return folder


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"encoder": "marking:make"}, ["eval", "received"]),
        ({"env_name": "marking:CartPole-v1"}, ["eval", "received"]),
        ({"encoder": "marking:make"}, ["train", "--resume", "--log_dir=received"]),
        ({"extension": "marking:make"}, ["train", "--resume", "--log_dir=received"]),
        ({"env_name": "os:mkdir", "env_kwargs": {"path": "mark"}}, ["eval", "received"]),
    ],
)
def test_a_received_run_imports_nothing_without_trust(changes, words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # As under python -m.
    received(tmp_path, **changes)
    assert cli.main(words) == 2
    message = capsys.readouterr().err
    assert "--trust" in message and next(iter(changes.values())) in message and not Path("mark").exists()
    cli.main([*words, "--trust"])
    assert Path("mark").exists()


def test_own_runs_and_installed_modules_need_no_trust(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = received(tmp_path, env_name="gymnasium.envs.toy_text:CartPole-v1")
    assert cli.main(["eval", str(folder), "--episodes=1"]) == 0
    train_fn(**PART, encoder="marking:make", log_dir="own")
    for opened in ("own", shutil.copytree("own", "moved")):
        sys.modules.pop("marking")
        assert load_policy(opened).act(np.zeros(4)) in (0, 1)
    sys.modules.pop("marking")
    with mock.patch("socket.gethostname", return_value="login"):
        with pytest.raises(InputError, match="trust=True"):
            load_policy("moved")
        assert load_policy("own").act(np.zeros(4)) in (0, 1)
