import math

import torch

from scripts.baselines_start import TensorFlowAdam


def test_adam_takes_tensorflows_steps():
    generator = torch.Generator().manual_seed(0)
    weight = torch.nn.Parameter(torch.zeros(50, dtype=torch.float64))
    optimizer, expected, first, second = TensorFlowAdam([weight], 5e-4), 0, 0, 0
    for update in range(1, 30):
        # Small enough for epsilon to matter.
        weight.grad = 1e-4 * torch.randn(50, dtype=torch.float64, generator=generator)
        optimizer.step()
        first, second = 0.9 * first + 0.1 * weight.grad, 0.999 * second + 0.001 * weight.grad**2
        rate = 5e-4 * math.sqrt(1 - 0.999**update) / (1 - 0.9**update)
        expected = expected - rate * first / (second.sqrt() + 1e-5)
    torch.testing.assert_close(weight.detach(), expected, rtol=1e-9, atol=0)
