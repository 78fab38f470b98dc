"""Everyday accidents lose no data, and none passes in silence."""

import os
import shutil
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
import safetensors.torch
import torch

from ppg_mpi import MPISolver
from ppg_mpi.errors import InputError, SharedError
from ppg_mpi.parallel.solver import NonFiniteGradientError
from ppg_mpi.runs.weights import read_weights
from tests import support
from tests.tasks import CARTPOLE, Constant, command, fingerprint, outcome, rows, train_fn, trained

pytestmark = pytest.mark.slow
PART = CARTPOLE | {"interacts_total": 192}


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("accident", ["moved", "deleted", "emptied"])
def test_a_job_writes_only_into_the_folder_that_it_locked(accident, tmp_path, unbroken):
    folder, successor = tmp_path / "run", {}

    def replace_the_run(row):
        if row["Iter"] == 1:
            if accident == "moved":
                folder.rename(tmp_path / "moved")
            for path in {"moved": [], "deleted": [folder], "emptied": list(folder.glob("*"))}[accident]:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
            train_fn(**PART | {"seed": 9}, log_dir=folder)
            successor.update(contents(folder))

    options = CARTPOLE | {"log_dir": folder, "callback": replace_the_run, "checkpoint_minutes": 0}
    if accident == "moved":
        assert outcome(train_fn(**options).log_dir) == outcome(tmp_path / "moved") == unbroken
    else:
        with pytest.raises(SharedError, match="deleted or replaced"):
            train_fn(**options)
    assert contents(folder) == successor


RESAVED = {
    "semicolons": lambda text: text.replace(",", ";"),
    "title": lambda text: f"My run\n{text}",
    "blank lines": lambda text: text.replace("\n", "\n\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "sorted": lambda text: "".join(text.splitlines(True)[:1] + text.splitlines(True)[:0:-1]),
}


@pytest.mark.parametrize("log", ["progress", "aux_phase"])
@pytest.mark.parametrize("form", RESAVED)
def test_a_log_in_another_form_is_refused_and_left_alone(form, log, tmp_path):
    train_fn(**CARTPOLE, log_dir=tmp_path)
    path = tmp_path / f"{log}.csv"
    path.write_bytes(RESAVED[form](path.read_text()).encode())
    before = contents(tmp_path)
    with pytest.raises(InputError, match=f"{log}.csv, line . is not as the run wrote it"):
        train_fn(log_dir=tmp_path, resume=True, interacts_total=384)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("change", [str.rstrip, lambda text: text.replace("\n", "\r\n").rstrip()])
def test_a_log_without_its_last_newline_keeps_every_row(change, tmp_path, unbroken):
    train_fn(**PART, log_dir=tmp_path)
    (tmp_path / "progress.csv").write_bytes(change((tmp_path / "progress.csv").read_text()).encode())
    train_fn(**CARTPOLE, log_dir=tmp_path, resume=True)
    assert outcome(tmp_path) == unbroken


def test_environments_may_share_an_observation_buffer():
    buffer = np.zeros(4, np.float32)

    def into_the_buffer(obs):
        buffer[:] = obs
        return buffer

    def shared():
        return gymnasium.wrappers.TransformObservation(gymnasium.make("CartPole-v1"), into_the_buffer, None)

    assert fingerprint(trained(CARTPOLE, env_fn=shared).model) == fingerprint(trained(CARTPOLE).model)


@pytest.mark.parametrize("method", ["step", "reset"])
def test_an_environments_exit_is_no_success(method):
    quitter = type("Quitter", (Constant,), {method: lambda *_, **__: sys.exit(0)})
    with pytest.raises(RuntimeError, match=r"called sys\.exit"):
        train_fn(**CARTPOLE, env_fn=lambda: quitter(False), log_dir=None)


def test_float16_gradients_never_make_a_weight_infinite():
    model, large = torch.nn.Linear(4, 1, bias=False).half(), torch.full((1, 4), 6e4).half()
    torch.nn.init.zeros_(model.weight)
    with pytest.raises(NonFiniteGradientError, match=r"too large for torch\.float16"):
        MPISolver(model, torch.optim.SGD(model.parameters(), 1)).update([large], grad_scale=2)
    MPISolver(model, torch.optim.SGD(model.parameters(), 1), max_grad_norm=2).update([large])
    assert model.weight.tolist() == [pytest.approx([-1] * 4, rel=0.01)]


def test_a_refused_step_decays_no_weight():
    model = torch.nn.Linear(4, 1, bias=False).half()
    torch.nn.init.ones_(model.weight)
    solver = MPISolver(model, torch.optim.SGD(model.parameters(), 1), weight_decay=0.5)
    with pytest.raises(NonFiniteGradientError, match="No weight was changed"):
        solver.update([torch.full((1, 4), 6e4).half()], grad_scale=2)
    assert model.weight.tolist() == [[1] * 4]


@pytest.mark.parametrize("header", ["not json", "{}", "[]"])
def test_a_weights_file_with_a_damaged_header_is_named(header, tmp_path):
    path = tmp_path / "policy.safetensors"
    safetensors.torch.save_file({"weight": torch.zeros(1)}, path, {"ppg_mpi": header})
    with pytest.raises(InputError, match=r"Cannot read .*policy\.safetensors"):
        read_weights(path)


def test_a_killed_jobs_temporary_files_are_removed(tmp_path):
    train_fn(**PART, log_dir=tmp_path)
    for name in (".progress.csv.partial", ".tmpAb3dE9", ".notes"):
        (tmp_path / name).touch()
    (tmp_path / "checkpoints" / ".partial-0000").mkdir()
    train_fn(log_dir=tmp_path, resume=True)
    assert sorted(path.name for path in tmp_path.rglob(".*")) == [".lock", ".notes"]


def test_a_full_disk_under_tensorboard_is_one_message(tmp_path):
    def fill(row):
        for path in tmp_path.glob("tensorboard/*"):
            path.unlink()
            path.symlink_to("/dev/full")

    with pytest.raises(SharedError, match="No space left"):
        train_fn(**CARTPOLE, log_dir=tmp_path, tensorboard=True, callback=fill)


def test_a_reader_that_goes_away_stops_the_run_with_a_checkpoint(tmp_path):
    job = support.start(None, *command(CARTPOLE | {"log_dir": tmp_path, "interacts_total": 10**9}))
    job.stdout.readline()
    job.stdout.close()
    assert (job.stderr.read(), job.wait(60)) == ("", 75) and (tmp_path / "checkpoints" / "000001").exists()
    read_end, write_end = os.pipe()
    os.close(read_end)
    words = [sys.executable, "-m", "ppg_mpi", "doctor", "--help"]
    assert subprocess.run(words, stdout=write_end, stderr=subprocess.PIPE, env=os.environ).stderr == b""
    os.close(write_end)


def test_new_episodes_can_be_logged_from_a_resume_on(tmp_path):
    train_fn(**PART, log_dir=tmp_path)
    train_fn(**CARTPOLE, log_dir=tmp_path, resume=True, log_new_eps=True)
    assert [row["NewEpNum"] != "" for row in rows(tmp_path)] == [False] * 3 + [True] * 2
