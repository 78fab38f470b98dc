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
    folder = tmp_path_factory.mktemp("features")
    for ranks in (1, 4):
        run(ranks, features.__file__, folder / str(ranks), "whole", timeout=400)
    run(2, features.__file__, folder / "resumed", "stop", timeout=400)
    assert {len(rows(folder / "resumed" / name)) for name in FEATURES} == {2}
    run(2, features.__file__, folder / "resumed", "resume", timeout=400)
    return folder


@pytest.mark.timeout(900)
def test_rank_count_does_not_change_the_result(runs):
    alone = {name: outcome(runs / "1" / name) for name in FEATURES}
    assert {name: outcome(runs / "4" / name) for name in FEATURES} == alone
    assert alone["cartpole over gloo"] == alone["cartpole"] == outcome(runs / "4" / "alone-3")
    assert len({weights for _, weights in alone.values()}) == len(FEATURES) - 1


@pytest.mark.parametrize("name", FEATURES)
def test_a_stop_and_a_resume_on_two_ranks_change_nothing(name, runs):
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
