"""The gradients of many weights as one vector, and its mean over parts and ranks."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple
from zlib import crc32

import torch
from torch import Tensor

from ppg_mpi.errors import SharedError
from ppg_mpi.kernels import sums
from ppg_mpi.parallel.backends import Backend
from ppg_mpi.parallel.exchange import MAX_RANKS, Exchange
from ppg_mpi.parallel.shared_vector import SharedVector
from ppg_mpi.parallel.world import World

SCRATCH = 2**16


class NonFiniteGradientError(SharedError):
    """A gradient held NaN or infinity. No weight has changed, and the step's parts are dropped."""


class DesyncError(SharedError):
    """The ranks' weights are no longer the same, or would not be after this step."""


class Summary(NamedTuple):
    """What each rank tells the others before any gradient is sent."""

    size: int
    samples: float
    used: int  # Bit i is set if weight i has a gradient.
    non_finite: str | None  # The first weight whose gradient is not finite.
    can_exchange: bool  # It has at most one part and uses MPI, so its gradient can travel as float32.
    is_new: bool  # The other ranks have not yet mapped its vector into their memory.
    step_sizes: int  # A checksum of its learning rates.


class FlatGradient:
    """Collects parts, each a mean gradient with its count, and averages them over all ranks.

    A count times a float32 is exact in float64, and the sum has bits to spare. So the mean, rounded once,
    does not depend on the order of the parts or on which rank had which.
    """

    def __init__(self, weights: dict[str, Tensor], world: World, device: torch.device) -> None:
        self.names, self.weights = list(weights), list(weights.values())
        self.size = sum(weight.numel() for weight in self.weights)
        self._world = world
        dtype = functools.reduce(torch.promote_types, [w.dtype for w in self.weights], torch.float32)
        # Holds the latest part, and later the mean. Padding makes its length a multiple of the rank count.
        self._flat = torch.zeros(self.size + -self.size % world.size, dtype=dtype, device=device)
        # Between ranks, a GPU's vector travels in a copy on the host.
        self._is_staged = not self._flat.is_cpu and world.size > 1
        self._shared = SharedVector(self._flat.cpu() if self._is_staged else self._flat, world)
        self._flat = self._flat if self._is_staged else self._shared.vector
        self._is_native = sums.covers(self._flat)
        self._views = self.split(self._flat[: self.size])
        # Optimisers need each gradient laid out like its weight.
        self._means = [
            view if _layout(view) == _layout(weight) else torch.empty_like(weight)
            for view, weight in zip(self._views, self.weights, strict=True)
        ]
        self.clear()

    def clear(self) -> None:
        self._count, self._parts, self._used = 0.0, 0, 0

    def split(self, flat: Tensor) -> list[Tensor]:
        """Views of a vector of `size` numbers, shaped like the weights."""
        pieces = flat.split([weight.numel() for weight in self.weights])
        return [piece.view(weight.shape) for piece, weight in zip(pieces, self.weights, strict=True)]

    def add(self, grads: Sequence[Tensor | None], count: float, scale: float = 1.0) -> None:
        if count == 0:
            return  # The mean of no samples is NaN, which a weight of zero would not remove.
        if self._parts == 1:
            self._start_sum()
        self._pack(grads)
        if scale != 1:
            self._flat.mul_(scale)
        if self._parts:
            self._add_to_sum(count)
        self._count += count
        self._parts += 1

    def mean_over_ranks(self, backend: Backend, step_sizes: list[float]) -> list[Tensor | None]:
        """The mean gradient of each weight; None where no part had one. Collective."""
        can_exchange = self._parts <= 1 and backend.name == "mpi"
        if can_exchange and self._is_staged:
            self._shared.vector.copy_(self._flat)
        own = Summary(
            self.size,
            self._count,
            self._used,
            self._first_non_finite(),
            can_exchange,
            self._shared.is_new,
            crc32(repr(step_sizes).encode()),
        )
        # As a plain tuple, whose pickle is short enough to travel in the collective's header.
        summaries = list(map(Summary._make, self._world.allgather(tuple(own))))
        _require_sound(summaries)
        if len({summary.step_sizes for summary in summaries}) > 1:
            raise DesyncError(
                f"The ranks have different step sizes, by rank: {self._world.allgather(step_sizes)!r:.200}. "
                "No weight was changed. Give all ranks the same learning rate, and step a scheduler on all "
                "of them."
            )
        used = functools.reduce(int.__or__, [summary.used for summary in summaries])
        if not used:
            return [None] * len(self.weights)

        self._average(summaries, backend)
        for index, (mean, view) in enumerate(zip(self._means, self._views, strict=True)):
            if mean is not view:
                mean.copy_(view)
                # Every rank has the same mean, so all raise this together.
                if mean.dtype != view.dtype and used >> index & 1 and not mean.isfinite().all():
                    raise NonFiniteGradientError(
                        f"The mean gradient of {self.names[index]} is too large for {mean.dtype}. No weight "
                        "was changed. Lower grad_scale or the loss's scale, or keep the weights in float32."
                    )
        return [mean if used >> index & 1 else None for index, mean in enumerate(self._means)]

    def _average(self, summaries: list[Summary], backend: Backend) -> None:
        """Leave the mean in `_flat`, by shared memory, an Exchange or an Allreduce, all with equal bits."""
        counts, size = [summary.samples for summary in summaries], self._world.size
        if any(summary.is_new for summary in summaries):
            self._shared.connect()
        if not all(summary.can_exchange for summary in summaries) or (
            size > MAX_RANKS and not self._shared.is_connected
        ):
            if self._parts <= 1:
                self._start_sum()
            backend.sum_in_place(self._sum)
            self._divide_sum(sum(counts))
        elif size > 1:
            (self._shared if self._shared.is_connected else self._exchange).mean_in_place(counts)
            if self._is_staged:
                self._flat.copy_(self._shared.vector)

    @functools.cached_property
    def _sum(self) -> Tensor:
        return torch.zeros_like(self._flat, dtype=torch.float64)

    @functools.cached_property
    def _scratch(self) -> Tensor:
        return torch.empty(SCRATCH, dtype=torch.float64)

    @functools.cached_property
    def _exchange(self) -> Exchange:
        return Exchange(self._shared.vector, self._world)

    def _pack(self, grads: Sequence[Tensor | None]) -> None:
        targets, sources = [], []
        for index, (grad, view) in enumerate(zip(grads, self._views, strict=True)):
            if grad is None:
                view.fill_(-0.0)  # x + -0.0 is x for every x, whereas -0.0 + 0.0 loses its sign.
            else:
                self._used |= 1 << index
                targets.append(view)
                sources.append(grad.to_dense() if grad.is_sparse else grad)
        if targets:
            with torch.no_grad():
                torch._foreach_copy_(targets, sources)

    def _start_sum(self) -> None:
        if self._parts and self._is_native:
            sums.add(self._sum, self._flat, self._count, first=True)
        elif self._parts:
            self._sum.copy_(self._flat).mul_(self._count)
        else:
            self._sum.fill_(-0.0)

    def _add_to_sum(self, count: float) -> None:
        if self._is_native:
            sums.add(self._sum, self._flat, count, first=False)
        elif not self._flat.is_cpu:
            self._sum.add_(self._flat, alpha=count)
        else:  # In pieces, since on the CPU `add_` would allocate a float64 copy of the whole part.
            for total, part in zip(self._sum.split(SCRATCH), self._flat.split(SCRATCH), strict=True):
                total.add_(self._scratch[: len(part)].copy_(part), alpha=count)

    def _divide_sum(self, count: float) -> None:
        if self._is_native:
            sums.divide(self._sum, count, self._flat)
        else:  # Given a plain number, CUDA would multiply by its reciprocal, which rounds differently.
            self._flat.copy_(self._sum.div_(self._sum.new_full((), count)))

    def _first_non_finite(self) -> str | None:
        if self._parts == 0:
            return None
        held = (self._flat if self._parts == 1 else self._sum)[: self.size]
        if math.isfinite(
            held.sum()
        ):  # A finite sum proves every entry finite; an infinite one may be overflow.
            return None
        pieces = zip(self.names, self.split(held), strict=True)
        return next((name for name, piece in pieces if not piece.isfinite().all()), None)


def _require_sound(summaries: list[Summary]) -> None:
    if len(set(sizes := [summary.size for summary in summaries])) > 1:
        raise SharedError(f"The ranks train different numbers of weights: {sizes}. Freeze the same on all.")
    if non_finite := {rank: own.non_finite for rank, own in enumerate(summaries) if own.non_finite}:
        raise NonFiniteGradientError(
            f"Non-finite gradient (NaN or infinity) on {', '.join(f'rank {rank}' for rank in non_finite)}, "
            f"first in {non_finite[min(non_finite)]}. No weight was changed. "
            "Check the inputs and the loss, or lower the learning rate."
        )


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.dtype, tensor.device, tensor.stride()
