"""SOAP (Vyas et al., arXiv 2409.11321): Adam in the eigenbasis of each layer's gradient covariances."""

from typing import Any

import torch
from torch import Tensor

from ppg_mpi.machine.runtime import torch_threads

COVARIANCE_DECAY = 0.99
REFRESH_UPDATES = 10  # Between refinements of a basis.
WARM_UP_UPDATES = 10
LONGEST_SIDE = 512  # A longer side is not rotated, since its basis would cost more than the layer.
# A basis can turn towards a direction whose second moment is still near zero, so a step needs a bound. It is
# in units of the rate. With betas of 0.9 and 0.99, plain Adam stays below 2.4.
LARGEST_STEP = 4.0
LARGEST_GRADIENT = 1e9  # Leaves float32 room for the squares, and for their sums over a whole layer.


class Soap:
    """Each weight is a matrix G of (outputs, the rest), with running means of G Gt and Gt G.

    Adam's second moment is kept, and its step taken, in the basis of their eigenvectors. A bias has no
    basis, so it gets plain Adam. Like `Adam`, this has only what MPISolver needs of an optimiser.
    """

    def __init__(self, weights: dict[str, Tensor], lr: float, betas: tuple[float, float], eps: float) -> None:
        self._weights, self._betas, self._eps = weights, betas, eps
        # For each weight: "step", the moments "mean" and "square", and "covarianceN" and "basisN" for each
        # side N that is rotated (0 is the outputs, 1 the rest).
        self._state: dict[str, dict[str, Any]] = {}
        self.param_groups: list[dict[str, Any]] = [{"params": list(weights.values()), "lr": lr}]

    @torch.no_grad()
    def step(self) -> None:
        # Every rank must get the same bits from a step, even one that has more cores than the others.
        with torch_threads(1):
            for name, weight in self._weights.items():
                if weight.grad is not None:
                    is_matrix = weight.ndim > 1
                    grad = weight.grad.reshape(len(weight) if is_matrix else 1, -1)
                    # Not in place: a product's rounding can depend on where in memory its input starts.
                    grad = grad.clamp(-LARGEST_GRADIENT, LARGEST_GRADIENT)
                    if name not in self._state:
                        self._state[name] = _begin(grad, is_matrix)
                    self._update(weight, grad, self._state[name])

    def _update(self, weight: Tensor, grad: Tensor, state: dict[str, Any]) -> None:
        for side, matrix in enumerate((grad, grad.T)):
            if f"covariance{side}" in state:
                state[f"covariance{side}"].addmm_(
                    matrix, matrix.T, beta=COVARIANCE_DECAY, alpha=1 - COVARIANCE_DECAY
                )
                if state["step"] % REFRESH_UPDATES == 0:
                    _refresh_basis(state, side)
        step = state["step"] = state["step"] + 1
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

    def state_dict(self) -> dict[str, dict[str, Any]]:
        """The live state. `save_optimizer` copies it."""
        return self._state

    def load_state_dict(self, state: dict[str, dict[str, Any]]) -> None:
        self._state = {
            name: {
                key: item.to(self._weights[name].device) if isinstance(item, Tensor) else item
                for key, item in own.items()
            }
            for name, own in state.items()
        }


def _begin(grad: Tensor, is_matrix: bool) -> dict[str, Any]:
    state = {"step": 0, "mean": torch.zeros_like(grad), "square": torch.zeros_like(grad)}
    sides = {side: size for side, size in enumerate(grad.shape) if is_matrix and 1 < size <= LONGEST_SIDE}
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
    state["square"] = state["square"].index_select(side, order)
    state[f"basis{side}"] = torch.linalg.qr(product[:, order]).Q
