"""PPO's objective in its decoupled form (arXiv 2110.00641). Every tensor here has shape (N,).

l is the current log-probability of the action, m the behaviour policy's and p the proximal policy's.
With p = m this is ordinary PPO.
"""

import math

import torch
from torch import Tensor


def capped_behaviour(log_prob: Tensor, behaviour: Tensor, imp_samp_max: float) -> Tensor:
    """b = max(m, l - log `imp_samp_max`), without gradient, so that the ratio exp(l - b) is bounded."""
    if imp_samp_max <= 0:
        return behaviour
    return torch.maximum(behaviour, log_prob.detach() - math.log(imp_samp_max))


def clip_log_ratio(log_ratio: Tensor, clip_param: float) -> Tensor:
    if clip_param == 0:
        return log_ratio
    return log_ratio.clamp(math.log1p(-clip_param), math.log1p(clip_param))


def surrogate_loss(
    log_prob: Tensor, behaviour: Tensor, proximal: Tensor, advantage: Tensor, clip_param: float
) -> Tensor:
    """mean max(-A exp(l - b), -A exp(clip(l - p) + p - b)); only the first term if `clip_param` is 0."""
    gain = advantage * (log_prob - behaviour).exp()
    if clip_param > 0:
        clipped = clip_log_ratio(log_prob - proximal, clip_param) + (proximal - behaviour)
        gain = torch.minimum(gain, advantage * clipped.exp())
    return -gain.mean()


def approximate_kl(log_prob: Tensor, proximal: Tensor) -> Tensor:
    """0.5 mean (l - p)^2."""
    return 0.5 * torch.nn.functional.mse_loss(log_prob, proximal)
