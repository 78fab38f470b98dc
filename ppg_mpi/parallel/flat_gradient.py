"""The gradients of many weights as one vector, and its mean over parts and ranks."""

import functools
import math
from collections.abc import Callable, Sequence
from itertools import accumulate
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

Gradients = dict[Tensor, Tensor]  # by weight
SCRATCH = 2**16
MODERATE = 1e9  # Far below the size whose square float32 cannot hold.


class NonFiniteGradientError(SharedError):
    """A gradient held NaN or infinity. No weight has changed, and the step's parts are dropped."""


class DesyncError(SharedError):
    """The ranks' weights are no longer the same, or would not be after this step."""


class Summaries(NamedTuple):
    """What the ranks tell each other before any gradient is sent. Each field has an entry for each rank."""

    size: Sequence[int]
    samples: Sequence[float]
    used: Sequence[int]  # Bit i is set if weight i has a gradient.
    non_finite: Sequence[str | None]  # The first weight whose gradient is not finite.
    is_moderate: Sequence[bool]  # Every number in its gradient is known to be below MODERATE.
    is_summed: Sequence[bool]  # It has several parts, so its gradient is a sum in float64.
    can_share: Sequence[bool]  # It uses MPI, and its gradient is in the memory that it may share.
    is_new: Sequence[bool]  # The other ranks have not yet mapped its vector into their memory.
    step_sizes: Sequence[int]  # A checksum of its learning rates.


class Packing(NamedTuple):
    """How some gradients get into the vector."""

    used: int
    pack: Callable[[], float]  # Returns a bound on their size.


class FlatGradient:
    """Collects parts, each a mean gradient with its count, and averages them over all ranks.

    A count times a float32 is exact in float64, and the sum has bits to spare. So the mean, rounded once,
    does not depend on the order of the parts or on which rank had which.
    """

    def __init__(
        self, weights: dict[str, Tensor], world: World, device: torch.device, all_finite: Tensor | None = None
    ) -> None:
        """With the flag `all_finite`, a rank that is alone reads no gradient to check it, which would wait
        for the device. It clears the flag and uses zeros instead. C sees every number anyway, so where that
        does the sums the check comes at once.
        """
        self.names = list(weights)
        self.weights = list(weights.values())
        self._sizes = [weight.numel() for weight in self.weights]
        self.size = sum(self._sizes)
        self.offsets = dict(zip(self.weights, accumulate(self._sizes, initial=0), strict=False))
        self._world = world
        dtype = functools.reduce(torch.promote_types, [w.dtype for w in self.weights], torch.float32)
        # Holds the latest part, and later the mean. Padding makes its length a multiple of the rank count.
        self._flat = torch.zeros(self.size + -self.size % world.size, dtype=dtype, device=device)
        # Between ranks, a GPU's vector travels in a copy on the host.
        self._is_staged = not self._flat.is_cpu and world.size > 1
        self._shared = SharedVector(self._flat.cpu() if self._is_staged else self._flat, world)
        self._flat = self._flat if self._is_staged else self._shared.vector
        self._is_native = sums.covers(self._flat)
        self._all_finite = all_finite if world.size == 1 and not self._is_native else None
        self._views = self.split(self._flat[: self.size])
        # Optimisers need each gradient laid out like its weight.
        self._means = [
            view if _layout(view) == _layout(weight) else torch.empty_like(weight)
            for view, weight in zip(self._views, self.weights, strict=True)
        ]
        self._copied = [index for index, mean in enumerate(self._means) if mean is not self._views[index]]
        pairs = zip(self.weights, self._views, self._means, strict=True)
        self._places = {weight: view for weight, view, mean in pairs if mean is view}
        self.is_plain = self._is_native and not self._copied  # C can read the weights and the means.
        self._result: tuple[int, Gradients] = 0, {}  # The latest, and its `used`.
        self._kept: tuple[Gradients | None, Packing | None] = None, None
        self.clear()

    def clear(self) -> None:
        self._count = 0.0
        self._parts = 0
        self._used = 0
        self._has_sum = False
        self.is_moderate = True  # Of this rank's parts; after `meet`, of all.

    def split(self, flat: Tensor) -> list[Tensor]:
        """Views of a vector of `size` numbers, shaped like the weights."""
        pieces = flat.split(self._sizes)
        return [piece.view(weight.shape) for piece, weight in zip(pieces, self.weights, strict=True)]

    def places(self) -> Gradients:
        """Where the next part's gradients can be written, so that `add` has nothing to copy."""
        if self._parts:
            self._start_sum()
        return self._places

    def add(self, grads: Sequence[Tensor | None], count: float, scale: float = 1.0) -> None:
        self._add(self._packing(grads), count, scale)

    def add_kept(self, gradients: Gradients, count: float) -> None:
        """Quicker, for a dict that comes again and again with new numbers in the same memory."""
        known, packing = self._kept
        if known is not gradients or packing is None:
            packing = self._packing([gradients.get(weight) for weight in self.weights])
            self._kept = gradients, packing
        self._add(packing, count, 1.0)

    def _add(self, packing: Packing, count: float, scale: float) -> None:
        if count == 0:
            return  # The mean of no samples is NaN, which a weight of zero would not remove.
        if self._parts:
            self._start_sum()
        self.is_moderate &= packing.pack() * abs(scale) < MODERATE
        if scale != 1:
            self._flat.mul_(scale)
        if self._parts:
            self._add_to_sum(count)
        self._count += count
        self._parts += 1
        self._used |= packing.used

    def meet(self, backend: Backend, step_sizes: list[float]) -> Gradients:
        """Check that all ranks' parts are sound. Collective.

        Returns where `average` will put the mean of each weight that any part had a gradient for. The dict is
        the same object for as long as those weights are the same.
        """
        is_summed = self._has_sum
        can_share = backend.name == "mpi" and not (is_summed and self._is_staged)
        if can_share and self._is_staged:
            self._shared.vector.copy_(self._flat)
        # As a plain tuple, whose pickle is short enough to travel in the collective's header.
        own = self.size, self._count, self._used, self._first_non_finite(), bool(self.is_moderate), is_summed
        checksum = crc32(repr(step_sizes).encode())
        gathered = self._world.allgather((*own, can_share, self._shared.is_new, checksum))
        ranks = Summaries._make(zip(*gathered, strict=True))
        _require_sound(ranks)
        if len(set(ranks.step_sizes)) > 1:
            raise DesyncError(
                f"The ranks have different step sizes, by rank: {self._world.allgather(step_sizes)!r:.200}. "
                "No weight was changed. Give all ranks the same learning rate, and step a scheduler on all "
                "of them."
            )
        used = functools.reduce(int.__or__, ranks.used)
        self.is_moderate = all(ranks.is_moderate)
        if used and any(ranks.is_new):
            self._shared.connect()
        if used != self._result[0]:
            pairs = enumerate(zip(self.weights, self._means, strict=True))
            self._result = used, dict(pair for index, pair in pairs if used >> index & 1)
        self._met = ranks, backend
        return self._result[1]

    def parts_in_reach(self) -> sums.Span | None:
        """After `meet`, every rank's parts, if all lie in this host's shared memory."""
        ranks, _ = self._met
        if len(self._world.hosts) == 1 and self._shared.is_connected and all(ranks.can_share):
            return self._shared.weighed(ranks.samples, ranks.is_summed)
        return None

    def average(self) -> None:
        """Straight after a `meet` that found a gradient. Collective."""
        self._average(*self._met)
        if self._all_finite is not None:
            is_finite = self._flat.abs().amax().isfinite()
            self._flat.masked_fill_(~is_finite, 0)
            self._all_finite &= is_finite
        used, _ = self._result
        for index in self._copied:
            mean = self._means[index].copy_(self._views[index])
            # Every rank has the same mean, so all raise this together.
            if mean.dtype != self._flat.dtype and used >> index & 1 and not mean.isfinite().all():
                raise NonFiniteGradientError(
                    f"The mean gradient of {self.names[index]} is too large for {mean.dtype}. No weight "
                    "was changed. Lower grad_scale or the loss's scale, or keep the weights in float32."
                )

    def _average(self, ranks: Summaries, backend: Backend) -> None:
        """Leave the mean in `_flat`, by shared memory, an Exchange or an Allreduce, all with equal bits."""
        world = self._world
        counts = ranks.samples
        can_exchange = all(ranks.can_share) and not any(ranks.is_summed) and world.size <= MAX_RANKS
        # Where each rank has a host to itself, the other ways send fewer bytes or fewer messages.
        is_pointless = len(world.hosts) == world.size and (can_exchange or world.size > MAX_RANKS)
        if self._shared.is_connected and all(ranks.can_share) and not is_pointless:
            self._shared.mean_in_place(counts, ranks.is_summed)
        elif not can_exchange:
            self._start_sum()
            backend.sum_in_place(self._sum)
            self._divide_sum(sum(counts))
            return
        elif world.size > 1:
            self._exchange.mean_in_place(counts)
        if self._is_staged:
            self._flat.copy_(self._shared.vector)

    @functools.cached_property
    def _sum(self) -> Tensor:
        return torch.zeros_like(self._flat, dtype=torch.float64) if self._is_staged else self._shared.total

    @functools.cached_property
    def _scratch(self) -> Tensor:
        return torch.empty(SCRATCH, dtype=torch.float64)

    @functools.cached_property
    def _exchange(self) -> Exchange:
        return Exchange(self._shared.vector, self._world)

    def _packing(self, grads: Sequence[Tensor | None]) -> Packing:
        used = sum(1 << index for index, grad in enumerate(grads) if grad is not None)
        native = sums.packer(grads, self._sizes, self._flat) if self._is_native else None
        return Packing(used, native or functools.partial(_pack_in_torch, grads, self._views))

    def _start_sum(self) -> None:
        """The first part moves there, before another takes its place in the vector."""
        if self._has_sum:
            return
        self._has_sum = True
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
        if self._parts == 0 or self.is_moderate or self._all_finite is not None:
            return None
        held = (self._sum if self._has_sum else self._flat)[: self.size]
        # A finite sum proves every entry finite; an infinite one may be overflow.
        if math.isfinite(held.sum()):
            return None
        pieces = zip(self.names, self.split(held), strict=True)
        return next((name for name, piece in pieces if not piece.isfinite().all()), None)


@torch.no_grad()
def _pack_in_torch(grads: Sequence[Tensor | None], views: list[Tensor]) -> float:
    targets = []
    sources = []
    for grad, view in zip(grads, views, strict=True):
        if grad is None:
            view.fill_(-0.0)  # x + -0.0 is x for every x, whereas -0.0 + 0.0 loses its sign.
        else:
            targets.append(view)
            sources.append(grad.to_dense() if grad.is_sparse else grad)
    if targets:
        torch._foreach_copy_(targets, sources)
    return math.inf


def _require_sound(ranks: Summaries) -> None:
    if len(set(ranks.size)) > 1:
        raise SharedError(
            f"The ranks train different numbers of weights: {list(ranks.size)}. Freeze the same on all."
        )
    if any(ranks.non_finite):
        non_finite = {rank: name for rank, name in enumerate(ranks.non_finite) if name}
        raise NonFiniteGradientError(
            f"Non-finite gradient (NaN or infinity) on {', '.join(f'rank {rank}' for rank in non_finite)}, "
            f"first in {non_finite[min(non_finite)]}. No weight was changed. "
            "Check the inputs and the loss, or lower the learning rate."
        )


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.dtype, tensor.device, tensor.stride()
