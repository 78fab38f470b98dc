"""Adam, in a handful of calls."""

from typing import Any

import torch
from torch import Tensor

from ppg_mpi.kernels.adam import AdamCall

State = dict[str, dict[str, Tensor]]
LARGEST_GRADIENT = 1e18  # A larger one's square would be infinite, and its weight would never move again.


class Adam:
    """The arithmetic of torch's `Adam(fused=True)`, for float32 on one device.

    It has what MPISolver needs of an optimiser, and is not one of torch's for two reasons. They sort their
    tensors at every step, which for a small MLP takes longer than the arithmetic. And they import torch's
    compiler, which costs each rank seconds and 70 MB.
    """

    def __init__(self, weights: dict[str, Tensor], lr: float, betas: tuple[float, float], eps: float) -> None:
        self._weights, self._betas, self._eps = weights, betas, eps
        self._state: State = {}
        # Beside the fused MLP, the step is native too, and then it also clips the gradient.
        self.native: bool = False
        self.native_max_norm: float | None = None
        self._call: tuple[list[tuple[int, int]], AdamCall] | None = None
        self._ones = [next(iter(weights.values())).new_ones(())] * len(weights)
        self.param_groups: list[dict[str, Any]] = [{"params": list(weights.values()), "lr": lr}]

    def step(self) -> None:
        reached = {name: grad for name, weight in self._weights.items() if (grad := weight.grad) is not None}
        if reached:
            (self._step_natively if self.native else self._step_in_torch)(reached)

    def _step_natively(self, reached: dict[str, Tensor]) -> None:
        addresses = [(self._weights[name].data_ptr(), grad.data_ptr()) for name, grad in reached.items()]
        if self._call is None or self._call[0] != addresses:
            states = {name: self._state.get(name) or self._begin(name) for name in reached}
            keys = ("exp_avg", "exp_avg_sq", "step")
            entries = [
                (self._weights[name], reached[name], *map(own.__getitem__, keys))
                for name, own in states.items()
            ]
            self._call = addresses, AdamCall(entries)
        self._call[1](self.param_groups[0]["lr"], self._betas, self._eps, self.native_max_norm)

    @torch.no_grad()
    def _step_in_torch(self, reached: dict[str, Tensor]) -> None:
        weights, grads = [self._weights[name] for name in reached], list(reached.values())
        states = [self._state.get(name) or self._begin(name) for name in reached]
        steps, means, squares = ([s[key] for s in states] for key in ("step", "exp_avg", "exp_avg_sq"))
        torch._foreach_clamp_min_(grads, -LARGEST_GRADIENT)
        torch._foreach_clamp_max_(grads, LARGEST_GRADIENT)
        torch._foreach_add_(steps, self._ones[: len(steps)])
        torch._fused_adam_(
            weights, grads, means, squares, [], steps, lr=self.param_groups[0]["lr"], beta1=self._betas[0],
            beta2=self._betas[1], eps=self._eps, weight_decay=0.0, amsgrad=False, maximize=False,
        )  # fmt: skip

    def _begin(self, name: str) -> dict[str, Tensor]:
        weight = self._weights[name]
        moments = {key: torch.zeros_like(weight) for key in ("exp_avg", "exp_avg_sq")}
        self._state[name] = {"step": weight.new_zeros(()), **moments}
        return self._state[name]

    def state_dict(self) -> State:
        """A copy. It goes by the weights' names, which outlast a change in their order."""
        return {name: {k: v.clone() for k, v in kept.items()} for name, kept in self._state.items()}

    def load_state_dict(self, state: State) -> None:
        self._state, self._call = {}, None
        for name, saved in state.items():
            # Into fresh tensors, since the fused step needs each laid out like its weight.
            for key, tensor in self._begin(name).items():
                tensor.copy_(saved[key])
