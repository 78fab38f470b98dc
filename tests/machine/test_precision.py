"""Torch has older and newer switches for TF32. Its compiler reads both, which raises if they disagree."""

import pytest
import torch

from ppg_mpi.machine.runtime import _cuda_switches

backends = torch.backends
pytestmark = pytest.mark.skipif(not hasattr(backends, "fp32_precision"), reason="needs torch 2.9's switches")
CALLERS = {
    "defaults": lambda: None,
    "older": lambda: torch.set_float32_matmul_precision("medium"),
    "newer": lambda: setattr(backends.cuda.matmul, "fp32_precision", "tf32"),
    "newer for cuDNN": lambda: setattr(backends.cudnn.conv, "fp32_precision", "ieee"),
}
READERS = [
    lambda: backends.cudnn.allow_tf32,
    lambda: backends.cuda.matmul.allow_tf32,
    torch.get_float32_matmul_precision,
    lambda: backends.cudnn.fp32_precision,
    lambda: backends.cudnn.conv.fp32_precision,
    lambda: backends.cuda.matmul.fp32_precision,
]


def read(reader):
    try:
        return reader()
    except RuntimeError:
        return "raises"


@pytest.mark.parametrize("caller", CALLERS)
@pytest.mark.parametrize(
    ("tf32", "expected"),
    [(True, [True, True, "high", *["tf32"] * 3]), (False, [False, False, "highest", *["ieee"] * 3])],
)
def test_all_switches_agree_and_the_callers_come_back(caller, tf32, expected):
    with _cuda_switches(False):  # This undoes the caller's change at the end.
        backends.cudnn.allow_tf32 = True
        CALLERS[caller]()
        before = list(map(read, READERS))
        with _cuda_switches(tf32):
            assert list(map(read, READERS)) == expected
        assert list(map(read, READERS)) == before
