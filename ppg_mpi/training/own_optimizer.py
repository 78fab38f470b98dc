"""The base class of this package's Adam and SOAP optimisers."""

from typing import Any

import torch
from torch import Tensor

from ppg_mpi.machine.graphs import Graphs
from ppg_mpi.parallel.flat_gradient import Gradients

State = dict[str, dict[str, Any]]


class OwnOptimizer:
    """The interface that MPISolver needs of an optimiser, without deriving from torch's Optimizer.

    torch's optimisers sort their tensors into groups at every step, which for a small MLP takes longer than
    the arithmetic. They also import torch's compiler, which costs each rank seconds and 70 MB.

    Args:
        weights: The weights to train, by name.
        lr: The initial learning rate.
        betas: The decay factors of the first and second moments.
        eps: A small number that is added to the denominator of each step.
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
        # CUDA's fused Adam takes the learning rate only as float32.
        self._lr_tensor = first.new_full((), lr, dtype=torch.float64 if first.is_cpu else torch.float32)
        self._lr_in_tensor = lr
        # `updates` counts the steps in Python as well as in tensors, to decide when SOAP
        # refreshes its eigenbases.
        self.updates = 0
        self.capture(None, "")

    def lr_tensor(self) -> Tensor:
        """Return the current learning rate, always in the same tensor on the weights' device."""
        if (lr := self.param_groups[0]["lr"]) != self._lr_in_tensor:
            self._lr_tensor.fill_(lr)
            self._lr_in_tensor = lr
        return self._lr_tensor

    def step(self) -> None:
        """Make one step with the gradients in each weight's `.grad`."""
        self.step_with_gradients({w: w.grad for w in self._weights.values() if w.grad is not None})

    def use_kernel(self, fused: bool) -> None:
        """Choose whether later steps run in the fused C kernel or in torch."""
        raise NotImplementedError

    def capture(self, graphs: Graphs | None, name: str) -> None:
        """Make later steps run as a CUDA graph of this name, or eagerly if `graphs` is None."""
        self._graphs = graphs
        self._name = name

    @torch.no_grad()
    def step_with_gradients(self, gradients: Gradients, is_moderate: bool = False) -> None:
        """Make one step with these gradients. `is_moderate` promises that none is near overflow."""
        # `lr_tensor()` writes the current learning rate into the tensor that a CUDA graph reads.
        self.lr_tensor()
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
        """Return whether this step runs the usual operators on the usual tensors, as a graph requires."""
        return all(weight in self.state for weight in gradients)

    def state_dict(self) -> State:
        """Return the state without copying it. The keys are names, so the weights' order may change."""
        return {name: self.state[weight] for name, weight in self._weights.items() if weight in self.state}
