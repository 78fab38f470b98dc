"""Folders of released versions open whole. Both fixtures were stopped within an auxiliary epoch.

format-1 is CartPole, with every optional part of the state in use. format-1-procgen has the replay store,
EWMA and staleness; its finished.safetensors is where the release that wrote it went on to.
"""

import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch

from ppg_mpi import load_policy, train_fn
from ppg_mpi.envs.procgen_packages import procgen_package
from ppg_mpi.runs.trees import read_tree
from scripts import release
from tests.support import ROOT, run
from tests.tasks import command, outcome, rows

pytestmark = pytest.mark.slow

needs_its_package = pytest.mark.skipif(
    procgen_package() != ("procgen-mirror", "0.10.7"), reason="the saved states are procgen-mirror's"
)
FIXTURES = ["format-1", pytest.param("format-1-procgen", marks=needs_its_package)]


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


def keys(tree, path=""):
    if isinstance(tree, dict):
        return {found for key, child in tree.items() for found in keys(child, f"{path}/{key}")}
    return {found for child in tree for found in keys(child, path)} if isinstance(tree, list) else {path}


@pytest.mark.parametrize("fixture", FIXTURES)
def test_the_release_and_this_tree_resume_to_the_same_bits_and_keys(fixture, tmp_path):
    """Side by side, since bits are promised on one kind of CPU only."""
    source = release.unpack(release.FORMAT_1_RELEASE, tmp_path / "source")
    if source is None:
        pytest.skip("needs git's history")
    theirs, ours = copy(fixture, tmp_path / "theirs"), copy(fixture, tmp_path / "ours")
    run(None, *command({"log_dir": theirs}, "--resume"), cwd=source, env={"PYTHONPATH": str(source)})
    train_fn(log_dir=ours, resume=True)
    assert outcome(ours) == outcome(theirs)
    for name in ("shared", "worker-1"):
        old, new = (read_tree(max(run.glob(f"checkpoints/*/{name}.safetensors"))) for run in (theirs, ours))
        assert keys(old) <= keys(new)
