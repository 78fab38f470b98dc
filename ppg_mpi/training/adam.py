"""Adam with gradient clipping, in a handful of calls."""

import time
from collections.abc import Iterable

import torch
from torch import Tensor


class ClippedAdam(torch.optim.Adam):
    """The same arithmetic as `clip_grad_norm_` followed by `Adam(fused=True).step()`.

    Those sort their tensors by device and type at every call, which for a small MLP takes longer than the
    arithmetic. Here all weights are float32 on one device.
    """

    def __init__(
        self,
        weights: Iterable[Tensor],
        lr: float,
        betas: tuple[float, float],
        eps: float,
        max_norm: float | None,
    ) -> None:
        super().__init__(weights, lr, betas, eps, fused=True)
        self.max_norm = max_norm
        self.step_began = 0.0

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        self.step_began = time.perf_counter()
        (group,) = self.param_groups
        weights = [weight for weight in group["params"] if weight.grad is not None]
        if not weights:
            return
        grads = [weight.grad for weight in weights]
        states = [self.state[weight] or self._begin(weight) for weight in weights]
        steps, means, squares = ([s[key] for s in states] for key in ("step", "exp_avg", "exp_avg_sq"))
        beta1, beta2 = group["betas"]
        with torch.no_grad():
            if self.max_norm is not None:
                norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(grads)))
                torch._foreach_mul_(grads, (self.max_norm / (norm + 1e-6)).clamp_(max=1))
            torch._foreach_add_(steps, [steps[0].new_ones(())] * len(steps))
            torch._fused_adam_(
                weights, grads, means, squares, [], steps, lr=group["lr"], beta1=beta1, beta2=beta2,
                eps=group["eps"], weight_decay=0.0, amsgrad=False, maximize=False,
            )  # fmt: skip

    def _begin(self, weight: Tensor) -> dict[str, Tensor]:
        moments = {key: torch.zeros_like(weight) for key in ("exp_avg", "exp_avg_sq")}
        self.state[weight] = {"step": weight.new_zeros(()), **moments}
        return self.state[weight]
