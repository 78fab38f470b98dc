"""Folders of released versions open whole. Every fixture was stopped within a phase.

format-1 is CartPole, with every optional part of the state in use. format-1-procgen has the replay store,
EWMA and staleness. format-2 has an extension's phase and attributes, a curriculum, and scaled actions. A
finished.safetensors is where the release that wrote the folder went on to.
"""

import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch

from ppg_mpi import load_policy, train_fn
from ppg_mpi.envs.procgen_packages import procgen_package
from scripts import release
from tests.support import ROOT, run
from tests.tasks import CARTPOLE, PROCGEN, STALE_EWMA, outcome, rows

pytestmark = pytest.mark.slow

needs_its_package = pytest.mark.skipif(
    procgen_package() != ("procgen-mirror", "0.10.7"), reason="the saved states are procgen-mirror's"
)


def copy(fixture, to):
    return shutil.copytree(ROOT / "tests" / "runs" / fixture, to)


def test_cartpole_resumes_and_plays(tmp_path):
    folder = copy("format-1", tmp_path / "old")
    assert load_policy(folder).act(np.zeros(4, np.float32)) in (0, 1)
    saved = json.loads((folder / "config.json").read_text())
    resumed = train_fn(log_dir=folder, resume=True).model.state_dict()
    fresh = train_fn(**saved | {"log_dir": tmp_path / "new"}).model.state_dict()
    # Not bit for bit: another kind of CPU may have written the fixture.
    torch.testing.assert_close(resumed, fresh, atol=1e-5, rtol=0)
    assert [len(rows(folder, log)) for log in ("progress", "aux_phase")] == [5, 4]


@needs_its_package
def test_procgen_resumes_to_the_recorded_weights(tmp_path):
    folder = copy("format-1-procgen", tmp_path / "old")
    expected = safetensors.torch.load_file(folder / "finished.safetensors")
    assert 0 <= load_policy(folder).act(np.zeros((64, 64, 3), np.uint8)) < 15
    resumed = train_fn(log_dir=folder, resume=True).model.state_dict()
    torch.testing.assert_close(resumed, expected, atol=1e-5, rtol=0)


def test_format_2_resumes_to_the_recorded_weights(tmp_path, capsys):
    folder = copy("format-2", tmp_path / "old")
    assert 10 <= load_policy(folder).act(np.zeros(2, np.float32)).min() <= 30
    resumed = train_fn(log_dir=folder, resume=True, trust=True).model.state_dict()
    torch.testing.assert_close(
        resumed, safetensors.torch.load_file(folder / "finished.safetensors"), atol=1e-4, rtol=0
    )
    assert "inexact" not in capsys.readouterr().err


# Without its C library, an unpacked release runs on torch. Each is begun, and then continued by both trees.
BEGUN = {
    "pendulum": CARTPOLE
    | STALE_EWMA
    | {"env_name": "Pendulum-v1", "normalize_obs": True, "optimizer": "rmsprop"},
    "procgen": PROCGEN | STALE_EWMA | {"aux_store": "replay"},
}
BY_THE_RELEASE = """
import json, shutil, sys
from ppg_mpi import Config, train_fn
for name, settings in json.loads(sys.argv[1]).items():
    known = {key: value for key, value in settings.items() if key in Config.__dataclass_fields__}
    train_fn(**known | {"interacts_total": 3 * 64}, log_dir=f"{name}-ours")
    train_fn(log_dir=shutil.copytree(f"{name}-ours", f"{name}-theirs"), resume=True, interacts_total=6 * 64)
"""


@pytest.mark.parametrize("commit", release.RELEASES)
def test_a_release_and_this_tree_continue_its_runs_to_the_same_bits(commit, tmp_path):
    """Side by side, since bits are promised on one kind of CPU only."""
    source = release.unpack(commit, tmp_path / "source")
    if source is None:
        pytest.skip("needs git's history")
    run(None, "-c", BY_THE_RELEASE, json.dumps(BEGUN), cwd=tmp_path, env={"PYTHONPATH": str(source)})
    for name in BEGUN:
        train_fn(log_dir=tmp_path / f"{name}-ours", resume=True, interacts_total=6 * 64)
        (our_logs, our_weights), (logs, weights) = (
            outcome(tmp_path / f"{name}-{who}") for who in ("ours", "theirs")
        )
        assert our_weights == weights
        for ours, theirs in zip(our_logs["progress"], logs["progress"], strict=True):
            figures = {name: pytest.approx(float(cell), nan_ok=True) for name, cell in theirs.items()}
            assert {name: float(ours[name]) for name in theirs} == figures
