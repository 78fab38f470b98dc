"""Generalised advantage estimation (arXiv 1506.02438)."""

import torch
from torch import Tensor


def gae(value: Tensor, reward: Tensor, done: Tensor, *, gamma: float, lambda_: float) -> Tensor:
    """Compute the advantages A_t = r_t + gamma (1 - done_t)(V_{t+1} + lambda A_{t+1}) - V_t, with A_T = 0.

    Args:
        value: (T + 1, B), the value estimates. The last row is the value after the last step.
        reward: (T, B), the rewards.
        done: (T, B), true on an episode's last step.
        gamma: The discount factor.
        lambda_: The decay of the eligibility trace.

    Returns:
        The (T, B) advantages.
    """
    discount = gamma * (~done).to(value.dtype)
    errors = reward + discount * value[1:] - value[:-1]
    advantages = [torch.zeros_like(value[0])]
    for error, carry in zip(errors.flip(0), (lambda_ * discount).flip(0), strict=True):
        advantages.append(torch.addcmul(error, carry, advantages[-1]))
    # `advantages` runs backwards in time. Its first entry, for the step after the last, is left out.
    return torch.stack(advantages[:0:-1])
