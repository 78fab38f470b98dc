import pytest
import torch

from tests.parallel.jobs import run_checks
from tests.support import ROOT, run

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_solver(ranks):
    run_checks(ranks, "solver_checks.py")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("ranks", [1, 2])
def test_solver_on_cuda(ranks, monkeypatch):
    monkeypatch.setenv("SOLVER_DEVICE", "cuda")
    run_checks(ranks, "solver_checks.py")


def test_the_example_finds_equal_gradients():
    lines = run(2, ROOT / "scripts" / "gradient_equivalence.py").stdout.splitlines()
    errors = [float(word) for line in lines[1:] for word in line.split()[-2:]]
    assert len(errors) == 6
    assert max(errors) < 1e-5
