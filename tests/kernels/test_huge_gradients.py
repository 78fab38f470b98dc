"""A finite gradient whose square overflows float32 must still move the weights by the right step."""

import pytest
import torch

from ppg_mpi import MPISolver
from ppg_mpi.kernels.adam import AdamCall, Entry

SIZES = [1e3, 1e20, 1e30, 7e37]


@pytest.mark.parametrize("max_norm", [None, 0.5])
@pytest.mark.parametrize("size", SIZES)
def test_the_native_adam_steps_by_its_rate(size, max_norm):
    weight, mean, square = torch.zeros(3, 20)
    signs = torch.tensor([1.0, -1.0]).repeat(10)
    adam = AdamCall([Entry(weight, 4 * size * signs, mean, square, torch.zeros(()))])
    for _ in range(3):
        adam.step([{"lr": 0.1, "betas": (0.9, 0.999), "eps": 1e-8}], max_norm)
    torch.testing.assert_close(weight, -0.3 * signs)


@pytest.mark.parametrize("size", SIZES)
def test_clipping_keeps_the_direction(size):
    weights = torch.nn.ParameterList([torch.zeros(1), torch.zeros(2)])
    solver = MPISolver(weights, torch.optim.SGD(weights, 1.0), max_grad_norm=0.5)
    solver.update([torch.tensor([3 * size]), torch.tensor([0.0, -4 * size])])
    torch.testing.assert_close(torch.cat(list(weights)), torch.tensor([-0.3, 0.0, 0.4]))
