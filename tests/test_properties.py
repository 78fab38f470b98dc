"""The three properties of every feature: the same bits on any rank count, exact resume, and playing it."""

import json

import numpy as np
import pytest

from ppg_mpi import cli, load_policy
from tests import features
from tests.features import FEATURES
from tests.support import run
from tests.tasks import first_observation, outcome, rows

# One test process runs them all, since they share the runs.
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("properties")]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Each feature whole on 1 rank; and begun on 4, stopped, and finished on 2."""
    folder = tmp_path_factory.mktemp("features")
    run(1, features.__file__, folder / "1", "whole", timeout=400)
    run(4, features.__file__, folder / "resumed", "stop", timeout=400)
    assert {len(rows(folder / "resumed" / name)) for name in FEATURES} == {2}
    run(2, features.__file__, folder / "resumed", "resume", timeout=400)
    return folder


@pytest.mark.timeout(900)
def test_features_differ_but_backends_and_communicators_do_not(runs):
    alone = {name: outcome(runs / "1" / name) for name in FEATURES}
    assert alone["cartpole over gloo"] == alone["cartpole"] == outcome(runs / "resumed" / "alone-3")
    assert len({weights for _, weights in alone.values()}) == len(FEATURES) - 1


@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", FEATURES)
def test_neither_the_rank_count_nor_a_resume_changes_the_result(name, runs):
    assert outcome(runs / "resumed" / name) == outcome(runs / "1" / name)


@pytest.mark.parametrize("name", FEATURES)
def test_the_run_can_be_played(name, runs, tmp_path, capsys):
    folder, reports = runs / "resumed" / name, []
    for _ in range(2):
        assert (
            cli.main(
                ["eval", str(folder), "--episodes=2", "--max_steps=20", "--json", f"--csv={tmp_path}/a.csv"]
            )
            == 0
        )
        reports.append(json.loads(capsys.readouterr().out))
    assert reports[0] == reports[1] and reports[0]["train"]["episodes"] == 2
    first, second = (load_policy(folder, seed=0) for _ in range(2))
    obs = first_observation(first.config)
    np.testing.assert_equal([first.act(obs) for _ in range(9)], [second.act(obs) for _ in range(9)])
