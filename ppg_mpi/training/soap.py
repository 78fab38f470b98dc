"""SOAP (Vyas et al., arXiv 2409.11321): Adam in the eigenbasis of each layer's gradient covariances."""

from typing import Any

import torch
from torch import Tensor

from ppg_mpi.kernels.soap import SoapCalls, can_step
from ppg_mpi.machine.runtime import torch_threads
from ppg_mpi.parallel.flat_gradient import Gradients
from ppg_mpi.training.own_optimizer import OwnOptimizer, State
from ppg_mpi.training.soap_bases import find_basis, refine_bases, refine_bases_together

COVARIANCE_DECAY = 0.99
REFRESH_UPDATES = 10  # SOAP refines each eigenbasis once in REFRESH_UPDATES updates.
WARM_UP_UPDATES = 10
# SOAP does not rotate a weight matrix's side above LONGEST_SIDE, whose basis would cost more than the layer.
LONGEST_SIDE = 512
# LARGEST_STEP bounds a SOAP step, in units of the learning rate, because a basis can turn towards a direction
# whose second moment is still near zero. With betas of 0.9 and 0.99, plain Adam's steps stay below 2.4.
LARGEST_STEP = 4.0
# Gradients are clamped to LARGEST_GRADIENT, so that their squares can be summed over a layer in float32.
LARGEST_GRADIENT = 1e9
# `step_cost` counts multiplications: refining a basis costs REFRESH_COST x side^3, and CALLS_COST stands for
# the overhead of a group of torch calls.
REFRESH_COST = 6
CALLS_COST = 2e6


class Soap(OwnOptimizer):
    """The SOAP optimiser, which takes Adam's steps in a rotated basis.

    Each weight's gradient is viewed as a matrix G of shape (outputs, all other axes), and running means of
    G G^T and G^T G are kept. Adam's second moment is kept, and its step is taken, in the basis of their
    eigenvectors. A bias has no basis, so it gets plain Adam.

    A weight's state has "step", the moments "mean" and "square", and "covarianceN" and "basisN" for each
    side N that is rotated (0 is the outputs, 1 the other axes). All of these tensors are changed in place,
    since ranks may share their memory.
    """

    shares_its_step = True

    def __init__(self, weights: dict[str, Tensor], lr: float, betas: tuple[float, float], eps: float) -> None:
        super().__init__(weights, lr, betas, eps)
        self._no_steps = next(iter(weights.values())).new_zeros((), dtype=torch.int64)
        self._calls: SoapCalls | None = None

    def use_kernel(self, fused: bool) -> None:
        if not fused:
            self._calls = None
        elif self._calls is None:
            self._calls = SoapCalls(max(map(Tensor.numel, self._weights.values())))

    def _step(self, gradients: Gradients, is_moderate: bool) -> None:
        # SOAP steps on one thread, so that its result is bit-identical on ranks with
        # different numbers of cores.
        with torch_threads(1):
            if self._calls:
                gradients = self._step_in_c(self._calls, gradients)
            if gradients:
                grads = [self._take_in(weight, grad) for weight, grad in gradients.items()]
                self._refresh_if_due([self.state[weight] for weight in gradients])
                self._move(list(gradients), grads)

    def _step_in_c(self, calls: SoapCalls, gradients: Gradients) -> Gradients:
        """Step the weights that the C kernel supports. Return the others' gradients, such as float64 ones."""
        limits = COVARIANCE_DECAY, WARM_UP_UPDATES, LARGEST_STEP, LARGEST_GRADIENT
        calls.set([self.param_groups[0]["lr"], *self._betas, self._eps, *limits])
        left = {}
        for weight, grad in gradients.items():
            if not can_step(weight):
                left[weight] = grad
                continue
            grad = grad.contiguous()
            state = self._state_of(weight)
            if weight.ndim > 1:
                calls.update_covariances(weight, grad, state)
                self._refresh_if_due([state])
            calls.move(weight, grad, state)
        return left

    def _is_routine(self, gradients: Gradients) -> bool:
        return self.updates % REFRESH_UPDATES != 0 and super()._is_routine(gradients)

    def step_cost(self, weight: Tensor) -> float:
        """Estimate a weight's cost per step in multiplications, for dividing the weights among the ranks."""
        sides = _rotated_sides(weight).values()
        refresh = sum(REFRESH_COST * side**3 for side in sides) / REFRESH_UPDATES
        return weight.numel() * (4 * sum(sides) + 100) + refresh + CALLS_COST * (1 + len(sides))

    def _take_in(self, weight: Tensor, grad: Tensor) -> Tensor:
        """Add the gradient to its weight's covariances, and return it as a matrix."""
        # `clamp` copies the gradient on purpose: a matrix product's rounding can depend on
        # its input's alignment.
        grad = grad.reshape(_matrix_shape(weight)).clamp(-LARGEST_GRADIENT, LARGEST_GRADIENT)
        state = self._state_of(weight)
        for side in (0, 1):
            if (covariance := state.get(f"covariance{side}")) is not None:
                factors = (grad.T, grad) if side else (grad, grad.T)
                covariance.addmm_(*factors, beta=COVARIANCE_DECAY, alpha=1 - COVARIANCE_DECAY)
        return grad

    def _state_of(self, weight: Tensor) -> dict[str, Any]:
        if (state := self.state.get(weight)) is None:
            state = self.state[weight] = _first_state(weight)
        return state

    def _refresh_if_due(self, states: list[dict[str, Any]]) -> None:
        due = []
        for state in states:
            for side in (0, 1):
                if f"basis{side}" in state:
                    due.append((state, side))
                elif f"covariance{side}" in state:
                    find_basis(state, side)
        if due and self.updates % REFRESH_UPDATES == 0:
            refine = refine_bases_together if self._no_steps.is_cuda else refine_bases
            refine(due)

    def _move(self, weights: list[Tensor], grads: list[Tensor]) -> None:
        """Update the moments of these weights, and take Adam's step in each weight's bases."""
        beta1, beta2 = self._betas
        states = [self.state[weight] for weight in weights]
        steps, means, squares = ([state[key] for state in states] for key in ("step", "mean", "square"))
        torch._foreach_add_(steps, 1)
        first_corrections, second_corrections, learning_rates = self._factors(weights)

        torch._foreach_lerp_(means, grads, 1 - beta1)
        rotated, rotated_means = zip(*map(_rotated, grads, states), strict=True)
        torch._foreach_mul_(squares, beta2)
        torch._foreach_addcmul_(squares, rotated, rotated, value=1 - beta2)
        divisors = torch._foreach_div(squares, second_corrections)
        torch._foreach_sqrt_(divisors)
        torch._foreach_add_(divisors, self._eps)
        torch._foreach_mul_(divisors, first_corrections)
        directions = torch._foreach_div(rotated_means, divisors)
        torch._foreach_clamp_min_(directions, -LARGEST_STEP)
        torch._foreach_clamp_max_(directions, LARGEST_STEP)
        torch._foreach_addcmul_(
            weights, list(map(_rotated_back, directions, states, weights)), learning_rates, value=-1
        )

    def _factors(self, weights: list[Tensor]) -> list[list[Tensor]]:
        """Return three lists, with each weight's two bias corrections and its learning rate."""
        # Every rank computes the bias corrections of all weights, and not only of those that it steps,
        # because the rounding of a power can depend on its position in a vector.
        everyone = list(self._weights.values())
        counts = [
            self.state[weight]["step"] if weight in self.state else self._no_steps for weight in everyone
        ]
        steps = torch.stack(counts).double()
        corrections = [1 - beta**steps for beta in self._betas]
        learning_rates = self.lr_tensor() * (steps / WARM_UP_UPDATES).clamp(max=1)
        tables = (
            dict(zip(everyone, row.float().unbind(), strict=True)) for row in (*corrections, learning_rates)
        )
        return [[table[weight] for weight in weights] for table in tables]

    def state_dict(self) -> State:
        """Return the live state tensors. OptimizerState copies them, and Learner saves `updates`."""
        return {name: own | {"step": int(own["step"])} for name, own in super().state_dict().items()}

    def load_state_dict(self, state: State) -> None:
        self.state = {}
        for name, own in state.items():
            weight = self._weights[name]
            # SOAP's saved state is copied into new tensors, since the C kernel relies on
            # their shapes and layouts.
            fresh = self._state_of(weight)
            fresh |= {f"basis{side}": fresh[f"covariance{side}"].clone() for side in _rotated_sides(weight)}
            for key, tensor in fresh.items():
                saved = torch.as_tensor(own[key])
                if saved.shape != tensor.shape:
                    raise ValueError(
                        f"SOAP's saved {key} of {name} has the shape {tuple(saved.shape)}, "
                        f"not {tuple(tensor.shape)}"
                    )
                tensor.copy_(saved)


def _rotated(grad: Tensor, state: dict[str, Any]) -> tuple[Tensor, ...]:
    """Return the gradient and its running mean, both rotated into the weight's bases."""
    left = state.get("basis0")
    right = state.get("basis1")
    if left is None and right is None:
        return grad, state["mean"]
    both = torch.stack([grad, state["mean"]])
    both = both if left is None else left.T @ both
    return (both if right is None else both @ right).unbind()


def _rotated_back(direction: Tensor, state: dict[str, Any], weight: Tensor) -> Tensor:
    if "basis0" in state:
        direction = state["basis0"] @ direction
    if "basis1" in state:
        direction = direction @ state["basis1"].T
    return direction.view(weight.shape)


def _matrix_shape(weight: Tensor) -> tuple[int, int]:
    rows = len(weight) if weight.ndim > 1 else 1
    return rows, weight.numel() // rows


def _rotated_sides(weight: Tensor) -> dict[int, int]:
    sizes = _matrix_shape(weight) if weight.ndim > 1 else ()
    return {side: size for side, size in enumerate(sizes) if 1 < size <= LONGEST_SIDE}


def _first_state(weight: Tensor) -> dict[str, Any]:
    """Return a weight's initial state. The bases are added at the first step."""
    state = {
        "step": weight.new_zeros((), dtype=torch.int64),
        "mean": weight.new_zeros(_matrix_shape(weight)),
        "square": weight.new_zeros(_matrix_shape(weight)),
    }
    sides = _rotated_sides(weight)
    return state | {f"covariance{side}": weight.new_zeros(size, size) for side, size in sides.items()}
