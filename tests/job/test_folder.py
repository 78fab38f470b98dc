import json
import os
import signal
import time
from pathlib import Path

import pytest
import safetensors.torch
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from ppg_mpi import load_policy
from ppg_mpi.cli.flags import read_flags
from ppg_mpi.config import DEFAULTS
from ppg_mpi.job import progress
from tests.tasks import (
    CARTPOLE,
    PROCGEN,
    Constant,
    dropout_encoder,
    fingerprint,
    outcome,
    rows,
    train_fn,
    trained,
)

pytestmark = pytest.mark.slow

VF_STATS = "EV VpredMean VpredStd VtargMean VtargStd AdvMean AdvStd AdvEwmaMean AdvEwmaStd"
OPT = "entropy negent pg pi_kl clipfrac approxkl imp_samp_clipfrac loss_pi loss_vf"
COLUMNS = {
    *("Iter", "Misc/InteractCount", "Misc/TimeElapsed", "IPS_total", "EpRewMean", "EpLenMean", "EpRewRecent"),
    *("Misc/FrameRewMean", "CpuMaxMemory", "Obs/ConstantShare"),
    *(f"VFStats/{name}" for name in VF_STATS.split()),
    *(f"Opt/{name}" for name in OPT.split()),
    *(f"Time/{name}" for name in ("environment", "inference", "policy", "auxiliary", "communication")),
}


def test_run_folder(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    seen = []
    result = train_fn(**PROCGEN | {"seed": None, "workers": None, "num_envs": 8}, callback=seen.append)
    folder = result.log_dir
    assert folder.parent == Path("runs")
    assert set(rows(folder)[0]) == COLUMNS
    assert rows(folder) == [{name: str(value) for name, value in row.items()} for row in seen]
    assert [(row["Iter"], row["Epoch"]) for row in rows(folder, "aux_phase")] == [
        (i, epoch) for i in "13" for epoch in "01"
    ]
    assert result.stats["Misc/InteractCount"] == 320
    torch.testing.assert_close(
        safetensors.torch.load_file(folder / "model.safetensors"), result.model.state_dict()
    )
    saved = json.loads((folder / "config.json").read_text())
    assert set(saved) == set(DEFAULTS) and saved["workers"] == 1 and isinstance(saved["seed"], int)
    (start,) = json.loads((folder / "run.json").read_text())["starts"]
    assert start["versions"]["torch"] == torch.__version__ and start["host"] and start["kernel"] == "fused"
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("env_name=bigfish", "= 64 steps an iteration", "iteration 5/5"))

    repeat = train_fn(**read_flags(["--config", str(folder / "config.json")]))
    assert repeat.log_dir != folder and outcome(repeat.log_dir) == outcome(folder)


def test_no_log_dir_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = train_fn(**CARTPOLE, log_dir=None)
    assert (result.log_dir, list(tmp_path.iterdir())) == (None, [])
    assert fingerprint(result.model) == fingerprint(trained(CARTPOLE).model)


def test_idle_settings_are_named(capsys):
    train_fn(**CARTPOLE, chans=(4,), c_clip_ratio=2, log_dir=None)
    assert "no effect chans, c_clip_ratio\n" in capsys.readouterr().out
    train_fn(**CARTPOLE | {"n_pi": 0}, normalize_reward=False, reward_gamma=0.5, log_dir=None)
    assert "no effect reward_gamma, aux_mbsize\n" in capsys.readouterr().out


def test_held_out_scores_leave_the_weights_alone(tmp_path, capsys):
    options = PROCGEN | {"env_name": "starpilot", "num_levels": 5}
    result = train_fn(**options, log_dir=tmp_path / "a", eval_every=128, eval_episodes=2)
    assert [row["Misc/InteractCount"] for row in rows(tmp_path / "a", "eval")] == ["128", "256", "320"]
    assert "evaluation on unseen levels | 256 steps | return " in capsys.readouterr().out
    assert fingerprint(result.model) == fingerprint(trained(options).model)
    train_fn(**options, log_dir=tmp_path / "b", eval_every=1000, eval_episodes=5)
    assert rows(tmp_path / "b", "eval")[-1] != rows(tmp_path / "a", "eval")[-1]


def test_tensorboard_has_each_row_once_across_a_resume(tmp_path):
    def crash(row):
        if row["Iter"] == 3:
            raise KeyError

    train_fn(**CARTPOLE | {"interacts_total": 128}, log_dir=tmp_path, tensorboard=True)
    with pytest.raises(KeyError):
        train_fn(log_dir=tmp_path, resume=True, interacts_total=320, callback=crash)
    train_fn(log_dir=tmp_path, resume=True)
    events = EventAccumulator(str(tmp_path / "tensorboard"), purge_orphaned_data=False).Reload()
    assert [event.step for event in events.Scalars("Opt/entropy")] == [64, 128, 192, 256, 320]
    logged = [float(row["Opt/entropy"]) for row in rows(tmp_path)]
    assert [event.value for event in events.Scalars("Opt/entropy")] == pytest.approx(logged)
    assert len(events.Scalars("aux_phase/unscaled/vf_true")) == 4


def test_a_long_iteration_is_not_silent(monkeypatch, capsys):
    printed = []

    class Waiting(Constant):
        def step(self, action):
            while not any("working on iteration 1/5" in text for text in printed):
                time.sleep(0.01)
                printed.append(capsys.readouterr().out)
            return super().step(action)

    monkeypatch.setattr(progress, "LONGEST_SILENCE", 0.05)
    train_fn(**CARTPOLE, env_fn=lambda: Waiting(False), log_dir=None, timeout=30)
    assert "steps/s | 0m 00s left" in capsys.readouterr().out


def test_an_iteration_under_way_does_not_count_as_done(monkeypatch, capsys):
    lines = []

    class Waiting(torch.optim.SGD):
        def step(self):
            if not lines:
                capsys.readouterr()
                # The first line may have been worked out before the update began.
                while len(lines) < 2:
                    time.sleep(0.01)
                    lines.extend(capsys.readouterr().out.splitlines())
            super().step()

    monkeypatch.setattr(progress, "LONGEST_SILENCE", 0.05)
    train_fn(**CARTPOLE, optimizer=lambda weights, lr: Waiting(weights, lr), log_dir=None, timeout=30)
    assert lines[-1].startswith("working on iteration 1/5") and lines[-1].endswith("so far")


def test_an_encoder_function_trains_resumes_and_plays(tmp_path):
    train_fn(**CARTPOLE | {"interacts_total": 128}, encoder=dropout_encoder, log_dir=tmp_path)
    resumed = train_fn(log_dir=tmp_path, resume=True, interacts_total=320).model
    assert fingerprint(resumed) == fingerprint(trained(CARTPOLE, encoder=dropout_encoder).model)
    obs = torch.randn(20, 4, generator=torch.Generator().manual_seed(0))
    assert (
        load_policy(tmp_path).act(obs.numpy(), deterministic=True).tolist()
        == resumed(obs).policy.argmax(1).tolist()
    )


def test_as_a_library_handlers_come_back_and_errors_are_raised(tmp_path):
    numbers = (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT)
    before = list(map(signal.getsignal, numbers))
    with pytest.raises(ZeroDivisionError):
        train_fn(**CARTPOLE, log_dir=tmp_path, callback=lambda row: 1 / 0)
    assert list(map(signal.getsignal, numbers)) == before
    with pytest.raises(SystemExit, match="75"):
        train_fn(log_dir=tmp_path, resume=True, callback=lambda row: os.kill(os.getpid(), signal.SIGINT))
    assert list(map(signal.getsignal, numbers)) == before
    assert len(rows(tmp_path)) == 1
