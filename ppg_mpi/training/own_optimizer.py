"""What our Adam and SOAP have in common."""

from typing import Any

import torch
from torch import Tensor

from ppg_mpi.machine.graphs import Graphs
from ppg_mpi.parallel.flat_gradient import Gradients

State = dict[str, dict[str, Any]]


class OwnOptimizer:
    """It has what MPISolver needs of an optimiser, and is not one of torch's for two reasons. They sort their
    tensors at every step, which for a small MLP takes longer than the arithmetic. And they import torch's
    compiler, which costs each rank seconds and 70 MB.
    """

    def __init__(self, weights: dict[str, Tensor], lr: float, betas: tuple[float, float], eps: float) -> None:
        self._weights = weights
        self._betas = betas
        self._eps = eps
        self.state: dict[Tensor, dict[str, Any]] = {}
        self.param_groups: list[dict[str, Any]] = [
            {"params": list(weights.values()), "lr": lr, "betas": betas, "eps": eps}
        ]
        first = next(iter(weights.values()))
        # CUDA's fused Adam reads only float32.
        self._rate = first.new_full((), lr, dtype=torch.float64 if first.is_cpu else torch.float32)
        self._rate_in_tensor = lr
        self.updates = 0  # The host counts too, since it decides when SOAP refreshes its bases.
        self.capture(None, "")

    def rate(self) -> Tensor:
        """The learning rate, always in the same tensor on the weights' device."""
        if (rate := self.param_groups[0]["lr"]) != self._rate_in_tensor:
            self._rate.fill_(rate)
            self._rate_in_tensor = rate
        return self._rate

    def step(self) -> None:
        self.step_with_gradients({w: w.grad for w in self._weights.values() if w.grad is not None})

    def use_kernel(self, fused: bool) -> None:
        """Make later steps in C, or in torch."""
        raise NotImplementedError

    def capture(self, graphs: Graphs | None, name: str) -> None:
        """Make later steps as a graph of that name; or with None, eagerly."""
        self._graphs = graphs
        self._name = name

    @torch.no_grad()
    def step_with_gradients(self, gradients: Gradients, is_moderate: bool = False) -> None:
        """In place of `.grad`. `is_moderate` promises that no gradient is near overflow."""
        self.rate()  # A graph reads that tensor, but would not fill it.
        if gradients and self._graphs and self._is_routine(gradients):
            states = [tensor for weight in gradients for tensor in self.state[weight].values()]
            changed = [*gradients, *gradients.values(), *states]
            self._graphs.call(
                self._name, lambda: self._step(gradients, is_moderate=False) or (), changes=changed
            )
        elif gradients:
            self._step(gradients, is_moderate)
        self.updates += 1

    def _step(self, gradients: Gradients, is_moderate: bool) -> Any:
        raise NotImplementedError

    def _is_routine(self, gradients: Gradients) -> bool:
        """Whether this step runs the same operators on the same tensors as any other routine one."""
        return all(weight in self.state for weight in gradients)

    def state_dict(self) -> State:
        """The live state. It goes by the weights' names, which outlast a change in their order."""
        return {name: self.state[weight] for name, weight in self._weights.items() if weight in self.state}
