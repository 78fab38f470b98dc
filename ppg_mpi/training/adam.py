"""The Adam optimiser, with little Python overhead in each step."""

import torch
from torch import Tensor

from ppg_mpi.parallel import adam_step
from ppg_mpi.parallel.flat_gradient import Gradients
from ppg_mpi.training.own_optimizer import OwnOptimizer, State

# Gradients are clamped to LARGEST_GRADIENT. The square of a much larger one would overflow float32, and its
# weight would never move again.
LARGEST_GRADIENT = 1e18


class Adam(OwnOptimizer):
    """Adam with the same arithmetic as torch's `Adam(fused=True)`, for float32 weights on one device."""

    # With `steps_in_c`, MPISolver makes the Adam step itself, in C. See parallel/adam_step.py.
    steps_in_c = False

    def __init__(self, weights: dict[str, Tensor], lr: float, betas: tuple[float, float], eps: float) -> None:
        super().__init__(weights, lr, betas, eps)
        self.shares_its_step = sum(map(Tensor.numel, weights.values())) >= adam_step.FEWEST_SHARED
        self._ones = [next(iter(weights.values())).new_ones(())] * len(weights)

    def use_kernel(self, fused: bool) -> None:
        self.steps_in_c = fused

    def _step(self, gradients: Gradients, is_moderate: bool) -> None:
        weights = list(gradients)
        grads = list(gradients.values())
        states = list(map(self._state_of, weights))
        steps, means, squares = ([s[key] for s in states] for key in ("step", "exp_avg", "exp_avg_sq"))
        if not is_moderate:
            torch._foreach_clamp_min_(grads, -LARGEST_GRADIENT)
            torch._foreach_clamp_max_(grads, LARGEST_GRADIENT)
        torch._foreach_add_(steps, self._ones[: len(steps)])
        torch._fused_adam_(
            weights, grads, means, squares, [], steps, lr=self.lr_tensor(), beta1=self._betas[0],
            beta2=self._betas[1], eps=self._eps, weight_decay=0.0, amsgrad=False, maximize=False,
        )  # fmt: skip

    def _state_of(self, weight: Tensor) -> dict[str, Tensor]:
        if (state := self.state.get(weight)) is None:
            state = self.state[weight] = adam_step.first_state(weight)
        return state

    def state_dict(self) -> State:
        """Return a copy of each weight's state, by the weight's name."""
        return {name: {k: v.clone() for k, v in kept.items()} for name, kept in super().state_dict().items()}

    def load_state_dict(self, state: State) -> None:
        self.state = {}
        for name, saved in state.items():
            # Adam's saved state is copied into new tensors, since the fused step needs them laid
            # out like their weights.
            for key, tensor in self._state_of(self._weights[name]).items():
                tensor.copy_(saved[key])
