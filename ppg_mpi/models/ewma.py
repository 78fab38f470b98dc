"""The proximal policy of PPO-EWMA (arXiv 2110.00641)."""

from typing import Any

import torch

from ppg_mpi.models.build import frozen_copy, weights_of
from ppg_mpi.models.phasic import PhasicValueModel


class EwmaModel:
    """An exponentially weighted moving average (EWMA) of a model's weights since the last reset.

    Args:
        source: The model that is trained.
        decay: The factor by which each update reduces the share of all earlier weights in the average.
    """

    def __init__(self, source: PhasicValueModel, decay: float) -> None:
        self.source = source
        self.decay = decay
        self.model = frozen_copy(source)
        # The EWMA's total weight is a tensor, because a CUDA graph would keep the first
        # value of a Python number.
        self.total_weight = source.policy_head.weight.new_ones((), dtype=torch.float64)

    @torch.no_grad()
    def update(self) -> None:
        """Add the source's current weights to the average.

        With decay d and total weight W: mean <- (d W mean + weights) / (d W + 1), and then W <- d W + 1.
        """
        share = self.total_weight.mul_(self.decay).add_(1).reciprocal().float()
        for mean, weight in zip(self.model.parameters(), self.source.parameters(), strict=True):
            mean.lerp_(weight, share)

    def copy_buffers(self) -> None:
        """Copy the source's buffers, such as the observation statistics, which are not averaged."""
        for ours, theirs in zip(self.model.buffers(), self.source.buffers(), strict=True):
            ours.copy_(theirs)

    def reset(self) -> None:
        """Restart the average from the source's current weights."""
        self.model.load_state_dict(self.source.state_dict())
        self.total_weight.fill_(1)

    def state_dict(self) -> dict[str, Any]:
        return {"weights": weights_of(self.model), "total_weight": float(self.total_weight)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["weights"])
        self.total_weight.fill_(state["total_weight"])
