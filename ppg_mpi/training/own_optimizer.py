"""What our Adam and SOAP have in common."""

from typing import Any

import torch
from torch import Tensor

from ppg_mpi.parallel.flat_gradient import Gradients

State = dict[str, dict[str, Any]]


class OwnOptimizer:
    """It has what MPISolver needs of an optimiser, and is not one of torch's for two reasons. They sort their
    tensors at every step, which for a small MLP takes longer than the arithmetic. And they import torch's
    compiler, which costs each rank seconds and 70 MB.
    """

    def __init__(self, weights: dict[str, Tensor], lr: float, betas: tuple[float, float], eps: float) -> None:
        self._weights, self._betas, self._eps = weights, betas, eps
        self.state: dict[Tensor, dict[str, Any]] = {}
        self.param_groups: list[dict[str, Any]] = [
            {"params": list(weights.values()), "lr": lr, "betas": betas, "eps": eps}
        ]
        first = next(iter(weights.values()))
        # CUDA's fused Adam reads only float32.
        self._rate = first.new_full((), lr, dtype=torch.float64 if first.is_cpu else torch.float32)
        self._rate_in_tensor = lr

    def rate(self) -> Tensor:
        """The learning rate, always in the same tensor on the weights' device."""
        if (rate := self.param_groups[0]["lr"]) != self._rate_in_tensor:
            self._rate.fill_(rate)
            self._rate_in_tensor = rate
        return self._rate

    def step(self) -> None:
        self.step_with_gradients({w: w.grad for w in self._weights.values() if w.grad is not None})

    def step_with_gradients(self, gradients: Gradients, is_moderate: bool = False) -> None:
        """In place of `.grad`. `is_moderate` promises that no gradient is near overflow."""
        raise NotImplementedError

    def state_dict(self) -> State:
        """The live state. It goes by the weights' names, which outlast a change in their order."""
        return {name: self.state[weight] for name, weight in self._weights.items() if weight in self.state}
