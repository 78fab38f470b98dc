"""SOAP (Vyas et al., arXiv 2409.11321): Adam in the eigenbasis of each layer's gradient covariances."""

from typing import Any

import torch
from torch import Tensor

from ppg_mpi.machine.runtime import torch_threads
from ppg_mpi.parallel.flat_gradient import Gradients
from ppg_mpi.training.own_optimizer import OwnOptimizer, State

COVARIANCE_DECAY = 0.99
REFRESH_UPDATES = 10  # Between refinements of a basis.
WARM_UP_UPDATES = 10
LONGEST_SIDE = 512  # A longer side is not rotated, since its basis would cost more than the layer.
# A basis can turn towards a direction whose second moment is still near zero, so a step needs a bound. It is
# in units of the rate. With betas of 0.9 and 0.99, plain Adam stays below 2.4.
LARGEST_STEP = 4.0
LARGEST_GRADIENT = 1e9  # Leaves float32 room for the squares, and for their sums over a whole layer.
REFRESH_COST, CALLS_COST = 6, 2e6


class Soap(OwnOptimizer):
    """Each weight is a matrix G of (outputs, the rest), with running means of G Gt and Gt G.

    Adam's second moment is kept, and its step taken, in the basis of their eigenvectors. A bias has no
    basis, so it gets plain Adam.

    A weight's state has "step", the moments "mean" and "square", and "covarianceN" and "basisN" for each
    side N that is rotated (0 is the outputs, 1 the rest). All change in place, since ranks may share them.
    """

    shares_its_step = True

    @torch.no_grad()
    def step_with_gradients(self, gradients: Gradients, is_moderate: bool = False) -> None:
        # Every rank must get the same bits from a step, even one that has more cores than the others.
        with torch_threads(1):
            for weight, grad in gradients.items():
                # Not in place: a product's rounding can depend on where in memory its input starts.
                grad = grad.reshape(_matrix_shape(weight)).clamp(-LARGEST_GRADIENT, LARGEST_GRADIENT)
                if weight not in self.state:
                    self.state[weight] = _begin(grad, _rotated_sides(weight))
                self._update(weight, grad, self.state[weight])

    def step_cost(self, weight: Tensor) -> float:
        """Roughly, in multiplications, for sharing the weights among ranks. Torch's calls count too."""
        sides = _rotated_sides(weight).values()
        refresh = sum(REFRESH_COST * side**3 for side in sides) / REFRESH_UPDATES
        return weight.numel() * (4 * sum(sides) + 100) + refresh + CALLS_COST * (1 + len(sides))

    def _update(self, weight: Tensor, grad: Tensor, state: dict[str, Any]) -> None:
        step = int(state["step"])
        for side, matrix in enumerate((grad, grad.T)):
            if f"covariance{side}" in state:
                state[f"covariance{side}"].addmm_(
                    matrix, matrix.T, beta=COVARIANCE_DECAY, alpha=1 - COVARIANCE_DECAY
                )
                if step % REFRESH_UPDATES == 0:
                    _refresh_basis(state, side)
        state["step"].fill_(step := step + 1)
        (beta1, beta2), left, right = self._betas, state.get("basis0"), state.get("basis1")

        both = torch.stack([grad, state["mean"].lerp_(grad, 1 - beta1)])
        both = both if left is None else left.T @ both
        rotated, rotated_mean = both if right is None else both @ right
        state["square"].mul_(beta2).addcmul_(rotated, rotated, value=1 - beta2)
        direction = rotated_mean / (state["square"] / (1 - beta2**step)).sqrt_().add_(self._eps)
        bias_correction = 1 - beta1**step
        direction.clamp_(-LARGEST_STEP * bias_correction, LARGEST_STEP * bias_correction)
        direction = direction if left is None else left @ direction
        direction = direction if right is None else direction @ right.T
        rate = self.param_groups[0]["lr"] * min(1, step / WARM_UP_UPDATES) / bias_correction
        weight.add_(direction.view(weight.shape), alpha=-rate)

    def state_dict(self) -> State:
        return {name: own | {"step": int(own["step"])} for name, own in super().state_dict().items()}

    def load_state_dict(self, state: State) -> None:
        self.state = {
            self._weights[name]: {
                key: item.to(self._weights[name].device) if key != "step" else torch.tensor(item)
                for key, item in own.items()
            }
            for name, own in state.items()
        }


def _matrix_shape(weight: Tensor) -> tuple[int, int]:
    rows = len(weight) if weight.ndim > 1 else 1
    return rows, weight.numel() // rows


def _rotated_sides(weight: Tensor) -> dict[int, int]:
    sizes = _matrix_shape(weight) if weight.ndim > 1 else ()
    return {side: size for side, size in enumerate(sizes) if 1 < size <= LONGEST_SIDE}


def _begin(grad: Tensor, sides: dict[int, int]) -> dict[str, Any]:
    state = {"step": torch.tensor(0), "mean": torch.zeros_like(grad), "square": torch.zeros_like(grad)}
    return state | {f"covariance{side}": grad.new_zeros(size, size) for side, size in sides.items()}


def _refresh_basis(state: dict[str, Any], side: int) -> None:
    """Exact eigenvectors the first time. Later, one step of orthogonal iteration from the last basis."""
    covariance, basis = state[f"covariance{side}"], state.get(f"basis{side}")
    if basis is None:
        # One gradient's covariance is of low rank, on which float32's solver can fail to converge.
        eigenvectors = torch.linalg.eigh(covariance.double()).eigenvectors
        state[f"basis{side}"] = eigenvectors.flip(1).to(covariance.dtype)
        return
    product = covariance @ basis
    # QR needs the largest eigenvalues first, and the second moments must follow their vectors.
    order = (basis * product).sum(0).argsort(descending=True, stable=True)
    state["square"].copy_(state["square"].index_select(side, order))
    basis.copy_(torch.linalg.qr(product[:, order]).Q)
