import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from ppg_mpi.kernels import library
from ppg_mpi.training import soap
from ppg_mpi.training.soap import Soap


def descend(weight, gradient_of, steps, lr=0.1, eps=1e-8):
    weight = weight.clone()
    optimizer = Soap({"weight": weight}, lr, (0.9, 0.99), eps)
    for step in range(steps):
        weight.grad = gradient_of(weight, step)
        optimizer.step()
    return weight


def normal(*shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


@given(st.integers(2, 6), st.integers(0, 99))
def test_it_is_adam_in_the_eigenbasis(size, seed):
    """Until the first refinement the bases are the first gradient's singular vectors."""
    grads = normal(soap.REFRESH_UPDATES, size, size, seed=seed)
    left, _, right = torch.linalg.svd(grads[0])
    rotated = torch.zeros(size, size, dtype=torch.float64)
    adam = torch.optim.Adam([rotated], betas=(0.9, 0.99), eps=1e-3)
    for step, grad in enumerate(grads):
        adam.param_groups[0]["lr"] = 0.1 * min(1, (step + 1) / soap.WARM_UP_UPDATES)
        rotated.grad = left.T @ grad @ right.T
        adam.step()
    ours = descend(torch.zeros_like(rotated), lambda _, step: grads[step], len(grads), eps=1e-3)
    torch.testing.assert_close(ours, left @ rotated @ right)


def test_the_basis_follows_the_gradients_and_beats_adam_on_a_rotated_valley(monkeypatch):
    basis = torch.linalg.qr(normal(12, 12, seed=0)).Q
    curvature = basis * torch.logspace(0, -4, 12, dtype=torch.float64) @ basis.T
    start = normal(3, 12, seed=1)

    def distance():
        return descend(start, lambda weight, _: weight @ curvature, 200).norm() / start.norm()

    ours = distance()
    monkeypatch.setattr(soap, "LONGEST_SIDE", 0)
    assert ours < 0.1 * distance()


@pytest.mark.parametrize("shape", [(), (5,), (1, 5), (4, 3, 3, 3), (2, 600)])
def test_any_shape_and_a_zero_gradient_stay_finite(shape):
    start = torch.ones(shape)
    end = descend(start, lambda weight, step: weight * (step > 11), 25, lr=0.01)
    assert end.norm() < start.norm()


@given(
    shape=st.sampled_from([(7,), (2, 2), (5, 9), (12, 3, 2), (3, 600)]),
    # Each phase has gradients of one size and rank, so the next one's lie where the basis has seen none.
    phases=st.lists(
        st.tuples(st.floats(-45, 38), st.integers(1, 3), st.integers(1, 14)), min_size=1, max_size=4
    ),
    betas=st.sampled_from([(0.9, 0.99), (0.9, 0.999), (0.99, 0.5), (0.0, 0.0)]),
)
@example(shape=(5, 9), phases=[(20, 3, 12)], betas=(0.9, 0.99))
@example(shape=(5, 9), phases=[(3, 1, 10), (3, 1, 1), (-9, 1, 12)], betas=(0.9, 0.99))
@pytest.mark.parametrize("fused", [False, True])
def test_any_finite_gradient_gives_a_bounded_step(fused, shape, phases, betas):
    weight = torch.zeros(shape)
    optimizer = Soap({"weight": weight}, 1.0, betas, 1e-8)
    optimizer.use_kernel(fused)
    for seed, (exponent, rank, steps) in enumerate(phases):
        grad = normal(shape[0], rank, seed=seed) @ normal(rank, weight[0].numel(), seed=seed + 9)
        weight.grad = (grad / grad.abs().max() * 3 * 10.0**exponent).float().view(shape)
        for _ in range(steps):
            weight.zero_()
            optimizer.step()
            assert weight.square().mean().sqrt() <= 4.001
    state = optimizer.state_dict()["weight"]
    assert all(torch.as_tensor(value).isfinite().all() for value in state.values())


@pytest.mark.parametrize("size", [1e20, 1e37])
def test_huge_gradients_still_lead_downhill(size):
    start = normal(4, 6, seed=0).float()
    assert descend(start, lambda weight, _: weight * size, 40).norm() < 0.5 * start.norm()


@pytest.mark.parametrize("isa", library.instruction_sets())
@pytest.mark.parametrize("shape", [(), (5,), (1, 70), (3, 600), (37, 21), (16, 8, 3, 3), (130, 131)], ids=str)
def test_each_step_in_c_is_that_of_torch_in_float64(shape, isa, monkeypatch):
    """Both begin each step from one state, since the bases of a low-rank covariance are arbitrary."""
    monkeypatch.setenv("PPG_MPI_ISA", isa)
    weight = normal(*shape, seed=0).float()
    wide = weight.double()
    fused = Soap({"weight": weight}, 0.1, (0.9, 0.99), 1e-2)
    plain = Soap({"weight": wide}, 0.1, (0.9, 0.99), 1e-2)
    fused.use_kernel(True)
    monkeypatch.setattr(fused, "_move", None)  # The torch path must not run.
    for step in range(soap.WARM_UP_UPDATES + 3):
        plain.load_state_dict(fused.state_dict())
        plain.updates = fused.updates
        wide.copy_(weight)
        grad = normal(*shape, seed=step + 1).float()
        fused.step_with_gradients({weight: grad})
        plain.step_with_gradients({wide: grad.double()})
        ours = fused.state[weight]
        theirs = plain.state[wide]
        assert ours.keys() == theirs.keys()
        compared = {"step", "mean", "covariance0", "covariance1"}
        if step % soap.REFRESH_UPDATES:
            compared.add("square")
            torch.testing.assert_close(weight.double(), wide, atol=1e-5, rtol=0)
        for key in compared & ours.keys():
            torch.testing.assert_close(ours[key], theirs[key], atol=1e-5, rtol=1e-4, check_dtype=False)
