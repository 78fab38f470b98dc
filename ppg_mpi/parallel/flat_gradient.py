"""The gradients of many weights as one float64 vector, ready to be summed over parts and ranks."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ppg_mpi.errors import SharedError
from ppg_mpi.parallel.backends import Backend
from ppg_mpi.parallel.world import World


class NonFiniteGradientError(SharedError):
    """A gradient held NaN or infinity. No weight has changed, and the step's parts are dropped."""


class FlatGradient:
    """The count-weighted sum of some parts' gradients.

    A count times a float32 is exact in float64, and the sum has bits to spare. So the mean, rounded once,
    does not depend on the order of the parts or on which rank had which.
    """

    def __init__(self, weights: dict[str, Tensor], world: World, device: torch.device) -> None:
        self.names, self.weights = list(weights), list(weights.values())
        self._world = world
        self.size = sum(weight.numel() for weight in self.weights)
        # A tail travels with the gradient: the count, whether each weight has a gradient, and for each
        # rank the sum of its gradient, which shows whose was not finite.
        self._own_tail = torch.zeros(1 + len(weights) + world.size, dtype=torch.float64)
        self._flat = torch.zeros(self.size + len(self._own_tail), dtype=torch.float64, device=device)
        self._sum, self._tail = self._flat[: self.size], self._flat[self.size :]
        self._own_check = self._tail[1 + len(weights) + world.rank]
        self._sum_views = self.split(self._sum)
        self._part: Tensor | None = None
        self._part_views: list[Tensor] = []
        self.rounded = [torch.empty_like(weight) for weight in self.weights]
        self.clear()

    def clear(self) -> None:
        self.count = 0.0
        self._used = [False] * len(self.weights)

    def split(self, flat: Tensor) -> list[Tensor]:
        """Views of a vector of `size` numbers, shaped like the weights."""
        pieces = flat.split([weight.numel() for weight in self.weights])
        return [piece.view(weight.shape) for piece, weight in zip(pieces, self.weights, strict=True)]

    def add(self, grads: Sequence[Tensor | None], count: float) -> None:
        if count == 0:
            return  # The mean of no samples is NaN, which a weight of zero would not remove.
        if self.count == 0:
            self._widen(grads, self._sum_views)
            if count != 1:
                self._sum.mul_(count)
        else:
            # Adding float32 straight to float64 would make torch allocate this copy every time.
            if self._part is None:
                self._part = torch.empty_like(self._sum)
                self._part_views = self.split(self._part)
            self._widen(grads, self._part_views)
            self._sum.add_(self._part, alpha=count)
        self.count += count

    def mean_over_ranks(self, backend: Backend) -> list[Tensor | None]:
        """The mean gradient of each weight, in its own dtype; None where no part had one. Collective."""
        n = len(self.weights)
        if self.count == 0:
            self._sum.fill_(-0.0)
        self._own_tail.numpy()[: 1 + n] = [self.count, *self._used]
        self._tail.copy_(self._own_tail, non_blocking=True)
        torch.sum(self._sum, dim=0, out=self._own_check)

        if len(set(sizes := self._world.meet(self.size))) > 1:
            raise SharedError(
                f"The ranks train different numbers of weights: {sizes}. Freeze the same on all."
            )
        count, *tail = backend.sum_in_place(self._flat)[self.size :].tolist()
        used, checks = tail[:n], tail[n:]
        if not all(map(math.isfinite, checks)):
            raise self._non_finite(checks)
        if any(used):
            self._sum.div_(count)
            torch._foreach_copy_(self.rounded, self._sum_views)
        return [mean if is_used else None for mean, is_used in zip(self.rounded, used, strict=True)]

    def _widen(self, grads: Sequence[Tensor | None], views: list[Tensor]) -> None:
        targets, sources = [], []
        for index, (grad, view) in enumerate(zip(grads, views, strict=True)):
            if grad is None:
                view.fill_(-0.0)  # Adding this zero changes no bit, not even another zero's sign.
            else:
                self._used[index] = True
                targets.append(view)
                sources.append(grad.to_dense() if grad.is_sparse else grad)
        if targets:
            with torch.no_grad():
                torch._foreach_copy_(targets, sources)

    def _non_finite(self, checks: list[float]) -> NonFiniteGradientError:
        ranks = ", ".join(f"rank {rank}" for rank, check in enumerate(checks) if not math.isfinite(check))
        views = zip(self.names, self._sum_views, strict=True)
        where = next((f", first in {name}" for name, view in views if not view.isfinite().all()), "")
        return NonFiniteGradientError(
            f"Non-finite gradient (NaN or infinity) on {ranks}{where}. No weight was changed. "
            "Check the inputs and the loss, or lower the learning rate."
        )
