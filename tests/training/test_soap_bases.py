"""The batched refinement of SOAP's bases, which a GPU uses, against the plain one."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ppg_mpi.training.soap_bases import refine_bases, refine_bases_together

DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")),
]


def side_of(size, rank, scale, device):
    gradient = scale * torch.randn(size, rank)
    basis = torch.linalg.qr(torch.randn(size, size)).Q.contiguous()
    state = {"covariance1": gradient @ gradient.T, "basis1": basis, "square": torch.rand(3, size)}
    return {name: tensor.to(device) for name, tensor in state.items()}, 1


@pytest.mark.parametrize("device", DEVICES)
@given(sizes=st.lists(st.integers(2, 40), min_size=1, max_size=4), scale=st.sampled_from([1e-9, 1, 1e9]))
def test_a_batch_gives_the_plain_bases_up_to_their_signs(device, sizes, scale):
    torch.manual_seed(0)
    plain = [side_of(size, 4 * size, scale, device) for size in sizes]
    batched = copy.deepcopy(plain)
    refine_bases(plain)
    refine_bases_together(batched)
    for (ours, _), (theirs, _) in zip(batched, plain, strict=True):
        assert torch.equal(ours["square"], theirs["square"])
        torch.testing.assert_close(ours["basis1"].abs(), theirs["basis1"].abs(), atol=1e-3, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("rank", "scale"), [(1, 1), (5, 1e-12), (5, 1e9), (3, 0)])
def test_a_covariance_of_low_rank_gets_an_orthonormal_basis_that_diagonalises_it(device, rank, scale):
    torch.manual_seed(0)
    sides = [side_of(size, rank, scale, device) for size in (8, 288)]
    refine_bases_together(sides)
    for state, _ in sides:
        basis = state["basis1"].double().cpu()
        torch.testing.assert_close(basis.T @ basis, torch.eye(len(basis)).double(), atol=1e-3, rtol=0)
        eigenvalues = (basis.T @ state["covariance1"].double().cpu() @ basis).diagonal()
        assert eigenvalues[:rank].sum() >= 0.999 * eigenvalues.sum()
