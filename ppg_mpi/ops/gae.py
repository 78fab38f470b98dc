"""Generalised advantage estimation (arXiv 1506.02438)."""

import torch
from torch import Tensor


def gae(value: Tensor, reward: Tensor, done: Tensor, *, gamma: float, lambda_: float) -> Tensor:
    """A_t = r_t + gamma (1 - done_t)(V_{t+1} + lambda A_{t+1}) - V_t, with A_T = 0.

    Time comes first: `value` is (T + 1, B); `reward`, `done` and the result are (T, B).
    """
    discount = gamma * (~done).to(value.dtype)
    errors = reward + discount * value[1:] - value[:-1]
    advantages = [torch.zeros_like(value[0])]
    for error, carry in zip(errors.flip(0), (lambda_ * discount).flip(0), strict=True):
        advantages.append(torch.addcmul(error, carry, advantages[-1]))
    return torch.stack(advantages[:0:-1])
