import json

import pytest
import torch

from tests.support import run
from tests.training import golden_game

CASES = list(golden_game.EXPECTED["cases"])
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.mark.parametrize("kernel", ["torch", "fused"])
@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("case", CASES)
def test_golden(case, workers, kernel):
    assert golden_game.check_case(case, workers, kernel=kernel, threads=1) <= 1e-4


@pytest.mark.parametrize("case", CASES)
def test_golden_in_uneven_micro_batches(case):
    assert golden_game.check_case(case, 3, micro_batch=7, threads=1) <= 1e-4


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_golden_on_two_ranks(device):
    result = run(2, golden_game.__file__, json.dumps({"workers": 2, "device": device}))
    assert result.stdout.count("checked 11 cases") == 2


@needs_gpu
@pytest.mark.parametrize("backend", ["mpi", "nccl"])
@pytest.mark.parametrize("case", CASES)
def test_golden_on_cuda(case, backend):
    assert golden_game.check_case(case, 2, device="cuda", backend=backend) <= 1e-4
