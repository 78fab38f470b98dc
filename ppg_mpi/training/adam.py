"""Adam with gradient clipping, in a handful of calls."""

import time
from typing import Any

import torch
from torch import Tensor

State = dict[str, dict[str, Tensor]]


class ClippedAdam:
    """The arithmetic of `clip_grad_norm_` and then `Adam(fused=True).step()`, for float32 on one device.

    It has what MPISolver needs of an optimiser, and is not one of torch's for two reasons. They sort their
    tensors at every step, which for a small MLP takes longer than the arithmetic. And they import torch's
    compiler, which costs each rank seconds and 70 MB.
    """

    def __init__(
        self,
        weights: dict[str, Tensor],
        lr: float,
        betas: tuple[float, float],
        eps: float,
        max_norm: float | None,
    ) -> None:
        self._weights, self._betas, self._eps, self._max_norm = weights, betas, eps, max_norm
        self._state: State = {}
        self._ones = [next(iter(weights.values())).new_ones(())] * len(weights)
        self.param_groups: list[dict[str, Any]] = [{"params": list(weights.values()), "lr": lr}]
        self.step_began = 0.0  # The solver's time before this moment is logged as communication.

    @torch.no_grad()
    def step(self) -> None:
        self.step_began = time.perf_counter()
        reached = {name: weight.grad for name, weight in self._weights.items() if weight.grad is not None}
        if not reached:
            return
        weights, grads = [self._weights[name] for name in reached], list(reached.values())
        states = [self._state.get(name) or self._begin(name) for name in reached]
        steps, means, squares = ([s[key] for s in states] for key in ("step", "exp_avg", "exp_avg_sq"))
        if self._max_norm is not None:
            norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(grads)))
            torch._foreach_mul_(grads, (self._max_norm / (norm + 1e-6)).clamp_(max=1))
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
        self._state = {}
        for name, saved in state.items():
            # Into fresh tensors, since the fused step needs each laid out like its weight.
            for key, tensor in self._begin(name).items():
                tensor.copy_(saved[key])
