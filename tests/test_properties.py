"""Every feature gives the same weights on any rank count, resumes exactly, and can be played and exported.

That it also learns is tested in test_learning.py.
"""

import json

import numpy as np
import pytest

from ppg_mpi import cli, load_policy
from tests.features import FEATURES
from tests.shared_job import run_cases
from tests.tasks import first_observation, outcome

# One test process runs them all, since they share the runs.
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("properties"), pytest.mark.timeout(900)]

# An export takes seconds and depends only on the model and its spaces. Together, these features have every
# part that any feature has.
EXPORTED = ("benchmark", "custom encoder", "gru", "masks", "robot", "agents", "atari", "amp")
EXPORTED += (
    "lstm, memory mode",
    "soap",
    "pendulum",
    "torch simulator",
    "chosen for vectors",
    "finite horizon",
    "turns",
)
# An encoder that draws random numbers is refused, as tests/evaluation/test_export.py checks.
NOT_EXPORTABLE = ("random encoder",)


class Runs:
    """Each feature is trained whole on 1 rank. It is also begun on 4, stopped, and finished on 2."""

    def __init__(self, names, folder):
        self.folder = folder
        self.failures = {}
        for ranks, function in [(1, "train_whole"), (4, "train_and_stop"), (2, "resume")]:
            sound = [name for name in names if name not in self.failures]
            self.failures |= run_cases(ranks, f"tests.features:{function}", sound, folder)

    def whole(self, name):
        return self._folder("whole", name)

    def resumed(self, name):
        return self._folder("resumed", name)

    def _folder(self, kind, name):
        if name in self.failures:
            pytest.skip(f"{name} crashed, which fails its own test")
        return self.folder / kind / name


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory):
    """Only of the features whose tests were selected, as with -k."""
    tests = [test for test in request.session.items if test.module is request.module]
    selected = {test.callspec.params["name"] if hasattr(test, "callspec") else None for test in tests}
    names = [name for name in FEATURES if name in selected or None in selected]
    return Runs(names, tmp_path_factory.mktemp("features"))


@pytest.mark.parametrize("name", FEATURES)
def test_neither_the_rank_count_nor_a_resume_changes_the_result(name, runs):
    if name in runs.failures:
        pytest.fail(runs.failures[name], pytrace=False)
    assert outcome(runs.resumed(name)) == outcome(runs.whole(name))


def test_features_differ_but_backends_and_communicators_do_not(runs):
    cartpole = outcome(runs.whole("cartpole"))
    assert outcome(runs.whole("cartpole over gloo")) == cartpole == outcome(runs.folder / "alone" / "3")
    others = [name for name in FEATURES if name != "cartpole over gloo" and name not in runs.failures]
    assert len({outcome(runs.whole(name))[1] for name in others}) == len(others)


@pytest.mark.parametrize("name", FEATURES)
def test_the_run_can_be_played(name, runs, tmp_path, capsys):
    folder = runs.resumed(name)
    command = ["eval", str(folder), "--episodes=2", "--max_steps=20", "--json", f"--csv={tmp_path}/a.csv"]
    reports = []
    for _ in range(2):
        assert cli.main(command) == 0
        reports.append(json.loads(capsys.readouterr().out))
    scores = reports[0]["train"]
    assert reports[0] == reports[1] and scores["episodes"] == 2 * max(1, len(scores["tasks"]))
    first, second = (load_policy(folder, seed=0) for _ in range(2))
    obs = first_observation(first.config)
    np.testing.assert_equal([first.act(obs) for _ in range(9)], [second.act(obs) for _ in range(9)])


@pytest.mark.parametrize("name", EXPORTED)
def test_the_run_can_be_exported(name, runs, tmp_path):
    """The command writes the file only if onnxruntime gives the policy's actions."""
    pytest.importorskip("onnxruntime", reason="needs the onnx extra")
    assert cli.main(["export", str(runs.resumed(name)), f"--out={tmp_path}/policy.onnx"]) == 0
    assert (tmp_path / "policy.onnx").exists()


def kinds_of_array(value):
    if isinstance(value, dict | tuple):
        parts = value.values() if isinstance(value, dict) else value
        return {type(value).__name__}.union(*map(kinds_of_array, parts))
    return {f"{np.asarray(value).dtype.kind} with {np.ndim(value)} axes"}


def parts_to_export(folder):
    """The kinds of layer, input and output that a run's ONNX file has."""
    policy = load_policy(folder)
    config = policy.config
    obs = first_observation(config)
    switches = ("encoder", "activation", "recurrent", "last_action", "atari", "model_version")
    return {
        *(type(layer).__name__ for layer in policy.model.modules()),
        *(f"{name}={getattr(config, name)}" for name in switches),
        f"critic_obs={bool(config.critic_obs)}",
        f"masked={policy._action_spec.masked}",
        *(f"observation: {kind}" for kind in kinds_of_array(obs)),
        *(f"action: {kind}" for kind in kinds_of_array(policy.act(obs))),
    }


def test_the_exported_features_have_every_part_of_the_others(runs):
    exported = set().union(*(parts_to_export(runs.resumed(name)) for name in EXPORTED))
    others = [name for name in FEATURES if name not in (*EXPORTED, *NOT_EXPORTABLE, *runs.failures)]
    missing = {name: parts_to_export(runs.resumed(name)) - exported for name in others}
    assert {name: parts for name, parts in missing.items() if parts} == {}, "Add these to EXPORTED."
