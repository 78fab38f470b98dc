"""Adam, in a handful of calls."""

import torch
from torch import Tensor

from ppg_mpi.kernels.adam import AdamCall
from ppg_mpi.parallel.shared_step import Gradients
from ppg_mpi.training.own_optimizer import OwnOptimizer, State

LARGEST_GRADIENT = 1e18  # A larger one's square would be infinite, and its weight would never move again.
FEWEST_SHARED = 200_000  # For fewer weights, sharing a step among ranks costs more than it saves.


class Adam(OwnOptimizer):
    """The arithmetic of torch's `Adam(fused=True)`, for float32 on one device."""

    def __init__(self, weights: dict[str, Tensor], lr: float, betas: tuple[float, float], eps: float) -> None:
        super().__init__(weights, lr, betas, eps)
        # Beside the fused MLP, the step is native too, and then it also clips the gradient.
        self.native: bool = False
        self.native_max_norm: float | None = None
        self._call: tuple[Gradients, list[int], AdamCall] | None = None
        self._is_large = sum(map(Tensor.numel, weights.values())) >= FEWEST_SHARED
        self._ones = [next(iter(weights.values())).new_ones(())] * len(weights)

    @property
    def shares_its_step(self) -> bool:
        """The native step needs the whole gradient to clip it."""
        return self._is_large and not self.native

    def step_with_gradients(self, gradients: Gradients, is_moderate: bool = False) -> None:
        if gradients and self.native:
            self._step_natively(gradients)
        elif gradients:
            self._step_in_torch(gradients, is_moderate)

    def _step_natively(self, gradients: Gradients) -> None:
        addresses = list(map(Tensor.data_ptr, gradients))  # A weight's `.data` may have been replaced.
        if self._call is None or self._call[0] is not gradients or self._call[1] != addresses:
            keys = ("exp_avg", "exp_avg_sq", "step")
            entries = [(w, grad, *map(self._state_of(w).__getitem__, keys)) for w, grad in gradients.items()]
            self._call = gradients, addresses, AdamCall(entries)
        self._call[2](self.param_groups[0]["lr"], self._betas, self._eps, self.native_max_norm)

    @torch.no_grad()
    def _step_in_torch(self, gradients: Gradients, is_moderate: bool) -> None:
        self._call = None  # While this step is shared, the state moves.
        weights, grads = list(gradients), list(gradients.values())
        states = list(map(self._state_of, weights))
        steps, means, squares = ([s[key] for s in states] for key in ("step", "exp_avg", "exp_avg_sq"))
        if not is_moderate:
            torch._foreach_clamp_min_(grads, -LARGEST_GRADIENT)
            torch._foreach_clamp_max_(grads, LARGEST_GRADIENT)
        torch._foreach_add_(steps, self._ones[: len(steps)])
        torch._fused_adam_(
            weights, grads, means, squares, [], steps, lr=self.param_groups[0]["lr"], beta1=self._betas[0],
            beta2=self._betas[1], eps=self._eps, weight_decay=0.0, amsgrad=False, maximize=False,
        )  # fmt: skip

    def _state_of(self, weight: Tensor) -> dict[str, Tensor]:
        if (state := self.state.get(weight)) is None:
            moments = {key: torch.zeros_like(weight) for key in ("exp_avg", "exp_avg_sq")}
            state = self.state[weight] = {"step": weight.new_zeros(()), **moments}
        return state

    def state_dict(self) -> State:
        """A copy."""
        return {name: {k: v.clone() for k, v in kept.items()} for name, kept in super().state_dict().items()}

    def load_state_dict(self, state: State) -> None:
        self.state, self._call = {}, None
        for name, saved in state.items():
            # Into fresh tensors, since the fused step needs each laid out like its weight.
            for key, tensor in self._state_of(self._weights[name]).items():
                tensor.copy_(saved[key])
