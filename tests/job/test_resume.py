"""A stopped and resumed run ends as an unbroken one does."""

import functools
import itertools
import json
import os
import shutil
import signal
import tempfile
from pathlib import Path
from unittest import mock

import gymnasium
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ppg_mpi import Trainer
from ppg_mpi.envs import make_envs
from ppg_mpi.envs.procgen_packages import procgen_package
from ppg_mpi.errors import InputError, SharedError
from ppg_mpi.parallel.world import World
from ppg_mpi.runs import files
from ppg_mpi.runs.trees import read_tree, write_tree
from tests.support import ROOT, run
from tests.tasks import CARTPOLE, CURIOUS, PROCGEN, STALE_EWMA, Constant, command, outcome, rows, train_fn

pytestmark = pytest.mark.slow

SCENARIOS = {
    "procgen": PROCGEN | {"aux_store": "memory", "log_new_eps": True},
    "procgen, stale, ewma": PROCGEN
    | STALE_EWMA
    | {"stride": 2, "blocks": (0, 1, 0)}
    | {"aux_store": "replay", "n_epoch_vf": 2, "aux_fraction": 0.5},
    "cartpole, stale, ewma": CARTPOLE | STALE_EWMA | {"normalize_obs": True, "lr_decay": True},
    "pendulum, vtrace": CARTPOLE | {"env_name": "Pendulum-v1", "objective": "vtrace", "staleness": 1},
    "extension, random encoder": CURIOUS | STALE_EWMA | {"encoder": "tests.tasks:NoisyEncoder"},
    "custom encoder": CARTPOLE | {"encoder": "tests.tasks:dropout_encoder", "aux_mbsize": 0.5},
}


def train_counting_meetings(options, stop_at=None):
    """A stop can only take effect where the ranks meet, so these are all the places to try."""
    meet, count, advance = World._meet, itertools.count(), Trainer.advance

    def noting(trainer):
        with mock.patch.object(trainer.world, "advancing", True, create=True):
            return advance(trainer)

    def counting(world, *header):
        if (world._stoppable or hasattr(world, "advancing")) and next(count) == stop_at:
            os.kill(os.getpid(), signal.SIGUSR1)
        return meet(world, *header)

    with mock.patch.object(World, "_meet", counting), mock.patch.object(Trainer, "advance", noting):
        train_fn(**options)
    return next(count)


@functools.cache
def unbroken(name):
    with tempfile.TemporaryDirectory() as folder:
        meetings = train_counting_meetings(SCENARIOS[name] | {"log_dir": folder})
        return outcome(folder), meetings


def checkpoints(folder):
    return sorted(Path(folder, "checkpoints").iterdir())


def stop(options, at):
    with pytest.raises(SystemExit) as stopped:
        train_counting_meetings(options, at)
    assert stopped.value.code == 75


@pytest.mark.parametrize("name", SCENARIOS)
def test_stops_in_both_phases_change_nothing(name, tmp_path):
    """Each job gets a little further than the last, so the stops fall all over the run."""
    options, phases = SCENARIOS[name] | {"log_dir": tmp_path, "resume": True}, set()
    for at in itertools.islice(itertools.cycle([19, 3, 23, 8, 29, 37]), 60):
        try:
            train_counting_meetings(options, at)
            break
        except SystemExit:
            aux = read_tree(checkpoints(tmp_path)[-1] / "shared.safetensors")["phases"]["auxiliary"]
            phases.add("policy" if aux["old_weights"] is None else "auxiliary")
    assert phases == {"policy", "auxiliary"}
    assert outcome(tmp_path) == unbroken(name)[0]


@settings(max_examples=20)
@given(st.data())
def test_a_stop_anywhere_changes_nothing(data):
    name = "cartpole, stale, ewma"
    expected, meetings = unbroken(name)
    with tempfile.TemporaryDirectory() as folder:
        stop(SCENARIOS[name] | {"log_dir": folder}, data.draw(st.integers(0, meetings - 1)))
        train_fn(log_dir=folder, resume=True)
        assert outcome(folder) == expected


@pytest.mark.parametrize("first_total", [3 * 64, 4 * 64], ids=["mid-cycle", "auxiliary phase due"])
def test_a_finished_run_can_be_extended(first_total, tmp_path, capsys):
    name = "procgen, stale, ewma"
    train_fn(**SCENARIOS[name] | {"interacts_total": first_total, "log_dir": tmp_path})
    train_fn(log_dir=tmp_path, resume=True, interacts_total=5 * 64, aux_store="memory")
    assert outcome(tmp_path) == unbroken(name)[0]
    assert f"interacts_total rises from {first_total} to 320" in capsys.readouterr().out
    assert train_fn(log_dir=tmp_path, resume=True).stats["Misc/InteractCount"] == 5 * 64
    assert "already finished" in capsys.readouterr().out
    assert outcome(tmp_path) == unbroken(name)[0]


def test_resume_on_other_rank_counts(tmp_path):
    options = PROCGEN | STALE_EWMA | {"stride": 2, "workers": 4, "interacts_total": 7 * 128}
    train_fn(**options, log_dir=tmp_path / "unbroken")
    broken = options | {"log_dir": tmp_path / "broken"}
    advance = Trainer.advance

    def signal_within_an_auxiliary_epoch(trainer):
        if trainer.aux_phase_due and trainer.phase.minibatch == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        return advance(trainer)

    with mock.patch.object(Trainer, "advance", signal_within_an_auxiliary_epoch), pytest.raises(SystemExit):
        train_fn(**broken | {"interacts_total": 3 * 128})
    assert (
        read_tree(checkpoints(tmp_path / "broken")[-1] / "shared.safetensors")["phases"]["auxiliary"][
            "minibatch"
        ]
        == 1
    )
    run(4, *command(broken | {"interacts_total": 3 * 128}, "--resume"))
    run(2, *command({"log_dir": tmp_path / "broken", "interacts_total": 7 * 128}, "--resume"))
    assert outcome(tmp_path / "broken") == outcome(tmp_path / "unbroken")


def test_sigkill_at_random_moments():
    """One kill comes at a random moment, and one while a checkpoint is half written."""
    result = run(None, ROOT / "scripts" / "kill_and_resume.py", "--kills=2", "--runs=procgen", timeout=280)
    assert "identical" in result.stdout


def test_checkpoints_follow_the_clock_and_two_are_kept(tmp_path):
    train_fn(**CARTPOLE, log_dir=tmp_path / "rare")
    train_fn(**CARTPOLE, log_dir=tmp_path / "often", checkpoint_minutes=1e-9)
    assert [path.name for path in checkpoints(tmp_path / "rare")] == ["000001"]
    # One after each of 5 iterations and 12 auxiliary minibatches.
    assert [path.name for path in checkpoints(tmp_path / "often")] == ["000016", "000017"]


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-5] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("worker-1.safetensors", flip_a_bit),
        ("shared.safetensors", lambda path: os.truncate(path, 100)),
        ("worker-0.safetensors", Path.unlink),
        ("manifest.json", lambda path: path.write_text("{")),
    ],
)
def test_a_damaged_checkpoint_falls_back_on_the_other(file, damage, tmp_path, capsys):
    name = "cartpole, stale, ewma"
    train_fn(**SCENARIOS[name], log_dir=tmp_path, checkpoint_minutes=0)
    damage(checkpoints(tmp_path)[-1] / file)
    train_fn(log_dir=tmp_path, resume=True)
    assert f"is damaged ({file}" in capsys.readouterr().err
    assert outcome(tmp_path) == unbroken(name)[0]
    assert [path.name for path in checkpoints(tmp_path)] == ["000016", "000017.damaged", "000018"]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def remove(folder, *names):
    for path in map(folder.joinpath, names):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("prepare", "given", "message"),
    [
        (None, {"resume": False}, "already holds a run"),
        (None, {"lr": 0.1, "gamma": 0.5}, r"cannot change lr \(from 0.0005 to 0.1\), gamma"),
        (None, {"interacts_total": 64}, "not lower it"),
        (None, {"preset": "ppo"}, "workers"),
        (None, {"env_fn": lambda: Constant(False), "env_name": "CartPole-v1"}, "cannot change env_fn"),
        (lambda run: edit_json(run / "config.json", lr=0.1), {}, "cannot change lr"),
        (lambda run: edit_json(run / "config.json", lrr=0.1), {}, "config.json: There is no setting 'lrr'"),
        (lambda run: (run / "config.json").write_text("{"), {}, "config.json is not valid JSON"),
        (lambda run: edit_json(run / "run.json", format=99), {}, "format version 99"),
        (lambda run: edit_json(checkpoints(run)[-1] / "manifest.json", format=99), {}, "format version 99"),
        (lambda run: flip_a_bit(checkpoints(run)[-1] / "shared.safetensors"), {}, "Every checkpoint"),
        (lambda run: (run / "run.json").unlink(), {}, "would overwrite"),
        (lambda run: remove(run, "checkpoints"), {}, "trained run but no checkpoint"),
        (lambda run: remove(run, "checkpoints", "progress.csv"), {}, "trained run but no checkpoint"),
        (lambda run: remove(run, "checkpoints", "model.safetensors"), {}, "trained run but no checkpoint"),
    ],
)
def test_a_refusal_leaves_the_folder_as_it_was(prepare, given, message, tmp_path):
    train_fn(**CARTPOLE, log_dir=tmp_path)
    if prepare:
        prepare(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(InputError, match=message):
        train_fn(**{"log_dir": tmp_path, "resume": True} | given)
    assert contents(tmp_path) == before


def test_a_run_that_died_before_its_first_checkpoint_starts_again(tmp_path):
    name = "custom encoder"
    with pytest.raises(ZeroDivisionError):
        train_fn(**SCENARIOS[name], log_dir=tmp_path, callback=lambda row: 1 / (row["Iter"] - 2))
    assert len(rows(tmp_path)) == 3
    train_fn(log_dir=tmp_path, resume=True)
    assert outcome(tmp_path) == unbroken(name)[0]


@pytest.mark.parametrize("waiting", [{}, {"n_pi": 0, "staleness": 1}], ids=["auxiliary store", "queue"])
def test_another_procgen_package_is_refused_before_any_training(waiting, tmp_path):
    with mock.patch("ppg_mpi.envs.make.procgen_package", lambda: (procgen_package()[0], "0.0")):
        train_fn(**PROCGEN | waiting | {"interacts_total": 64, "log_dir": tmp_path})
    before = contents(tmp_path)
    with pytest.raises(InputError, match="Use the game and the package that saved it"):
        train_fn(log_dir=tmp_path, resume=True, interacts_total=5 * 64, checkpoint_minutes=0)
    assert contents(tmp_path) == before


def test_playing_episodes_again_is_a_sign_of_life():
    envs, twin = (make_envs("", 2, seed=0, env_fn=lambda: gymnasium.make("Pendulum-v1")) for _ in range(2))
    for _ in range(30):
        envs.step(np.zeros((2, 1), np.float32))
    heartbeat = mock.Mock()
    assert twin.load_state_dict(envs.state_dict(), heartbeat)
    assert heartbeat.call_count >= 2 * 30


def test_each_save_has_a_new_temporary_name_and_clears_old_ones(tmp_path):
    train_fn(**CARTPOLE | {"interacts_total": 64}, log_dir=tmp_path / "run")
    (tmp_path / "run" / "checkpoints" / ".partial").mkdir()
    with mock.patch("ppg_mpi.runs.checkpoint.write_tree", wraps=write_tree) as write:
        train_fn(log_dir=tmp_path / "run", resume=True, interacts_total=5 * 64, checkpoint_minutes=0)
    paths = [call.args[0] for call in write.call_args_list]
    assert len(set(paths)) == len(paths) == 16 * 3
    assert [path.name for path in checkpoints(tmp_path / "run")] == ["000016", "000017"]


def test_another_vtrace_kernel_is_reported(tmp_path, capsys):
    train_fn(**CARTPOLE | {"objective": "vtrace", "interacts_total": 64}, log_dir=tmp_path)
    assert "V-trace   fused" in capsys.readouterr().out
    train_fn(log_dir=tmp_path, resume=True, kernel="torch")
    assert "vtrace_kernel is now torch. Bit-identical results need --kernel fused" in capsys.readouterr().err


def test_two_live_jobs_cannot_share_a_folder(tmp_path):
    messages = []

    def second_job(row):
        if row["Iter"] == 0:
            messages.append(run(None, *command({"log_dir": tmp_path}, "--resume"), status=2).stderr)

    train_fn(**CARTPOLE, log_dir=tmp_path, callback=second_job)
    assert "Another job is using" in messages[0]
    assert len(rows(tmp_path)) == 5


@pytest.mark.parametrize("failing_write", range(3))
def test_a_full_disk_harms_no_checkpoint(failing_write, tmp_path):
    name = "cartpole, stale, ewma"
    options = SCENARIOS[name] | {"log_dir": tmp_path, "checkpoint_minutes": 0}
    stop(options, 50)
    before, count = contents(tmp_path / "checkpoints"), itertools.count()

    def write_until_full(path, *rest):
        files.write_arrays(path, *rest)
        if next(count) == failing_write:
            os.truncate(path, 10)
            Path("/dev/full").write_text("raises ENOSPC")

    full_disk = mock.patch("ppg_mpi.runs.trees.write_arrays", write_until_full)
    with full_disk, pytest.raises(SharedError, match="No space left"):
        train_fn(**options, resume=True)
    assert contents(tmp_path / "checkpoints") == before
    train_fn(**options, resume=True)
    assert outcome(tmp_path) == unbroken(name)[0]


def test_an_environment_that_does_not_replay_is_reported(tmp_path, capsys):
    class Unseeded(Constant):
        def step(self, action):
            return np.random.default_rng().random(1, np.float32), 1.0, False, False, {}

    options = CARTPOLE | {"env_fn": lambda: Unseeded(False), "log_dir": tmp_path}
    train_fn(**options | {"interacts_total": 64})
    train_fn(**options, resume=True)
    assert "The resume is inexact" in capsys.readouterr().err
    assert len(rows(tmp_path)) == 5


def test_batch_divisor_is_applied_once(tmp_path, capsys):
    options = CARTPOLE | {"kl_ewma_decay": 8 / 9, "lr": 0.002, "batch_divisor": 4, "log_dir": tmp_path / "a"}
    train_fn(**options | {"interacts_total": 64})
    assert "by 4: workers 2 -> 1, num_envs 4 -> 2, lr 0.002 -> 0.001" in capsys.readouterr().out
    train_fn(**options, resume=True)
    saved = json.loads((tmp_path / "a" / "config.json").read_text())
    assert (saved["workers"], saved["num_envs"], saved["lr"], saved["n_pi"]) == (1, 2, 0.001, 8)
    train_fn(**saved | {"log_dir": tmp_path / "b"})
    assert outcome(tmp_path / "a") == outcome(tmp_path / "b")
