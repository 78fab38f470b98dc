"""Packs a model's gradients into one vector, and averages it over micro-batches and ranks.

In this package, a "part" is the mean gradient of one micro-batch together with its sample count.
"""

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

Gradients = dict[Tensor, Tensor]  # Gradients maps each parameter to its gradient.
SCRATCH = 2**16
# A gradient is "moderate" if every entry is below MODERATE, so that its squares cannot overflow float32.
MODERATE = 1e9


class NonFiniteGradientError(SharedError):
    """A gradient contained NaN or infinity. The accumulated gradients were discarded without a step."""


class DesyncError(SharedError):
    """The ranks' weights differ, or would differ after this step because their learning rates do."""


class Summaries(NamedTuple):
    """What the ranks tell each other before any gradient is sent. Each field has an entry for each rank."""

    size: Sequence[int]
    samples: Sequence[float]
    used: Sequence[int]  # Bit i of a rank's `used` is set if parameter i has a gradient.
    # `non_finite` names each rank's first parameter whose gradient is not finite.
    non_finite: Sequence[str | None]
    # `is_moderate` is true for a rank whose gradient entries are all known to be below MODERATE.
    is_moderate: Sequence[bool]
    # `is_summed` is true for a rank that accumulated several gradients, and so holds a float64 sum.
    is_summed: Sequence[bool]
    # `can_share` is true for a rank that uses the mpi backend and has its gradient in shareable memory.
    can_share: Sequence[bool]
    # `is_new` is true for a rank whose gradient vector the other ranks have not yet memory-mapped.
    is_new: Sequence[bool]
    step_sizes: Sequence[int]  # `step_sizes` holds a checksum of each rank's learning rates.


class Packing(NamedTuple):
    """A prepared copy of a list of gradients into the flat vector."""

    used: int  # Bit i of `used` is set if parameter i has a gradient.
    # `pack` copies the gradients into the flat vector, and returns an upper bound on their magnitude.
    pack: Callable[[], float]


class FlatGradient:
    """Accumulates micro-batch gradients with their sample counts, and averages them over all ranks.

    A count times a float32 is exact in float64, and the float64 sum has precision to spare. The mean is
    rounded once, so it does not depend on the order of the micro-batches or on which rank computed each.

    Args:
        weights: The trained parameters, by name.
        world: The ranks to average over.
        device: The device of the parameters.
        all_finite: An optional boolean scalar that lets a single-rank job avoid waiting for the GPU. If it is
            given, a non-finite gradient is replaced by zeros and the flag is set to False, instead of raising
            an error. The flag is not used when the C kernels do the sums, because they check every entry at
            no extra cost.
    """

    def __init__(
        self, weights: dict[str, Tensor], world: World, device: torch.device, all_finite: Tensor | None = None
    ) -> None:
        self.names = list(weights)
        self.weights = list(weights.values())
        self._sizes = [weight.numel() for weight in self.weights]
        self.size = sum(self._sizes)
        self.offsets = dict(zip(self.weights, accumulate(self._sizes, initial=0), strict=False))
        self._world = world
        dtype = functools.reduce(torch.promote_types, [w.dtype for w in self.weights], torch.float32)
        # `_flat` holds the latest micro-batch's gradient, and later the mean over all ranks. It is padded to
        # a multiple of the rank count.
        self._flat = torch.zeros(self.size + -self.size % world.size, dtype=dtype, device=device)
        # A gradient on a GPU is sent to other ranks through a staging copy on the CPU.
        self._is_staged = not self._flat.is_cpu and world.size > 1
        self._shared = SharedVector(self._flat.cpu() if self._is_staged else self._flat, world)
        self._flat = self._flat if self._is_staged else self._shared.vector
        self._is_native = sums.covers(self._flat)
        self._all_finite = all_finite if world.size == 1 and not self._is_native else None
        self._views = self.split(self._flat[: self.size])
        # A weight whose memory layout differs from the flat vector's gets a separate gradient tensor, because
        # optimisers need both laid out alike.
        self._means = [
            view if _layout(view) == _layout(weight) else torch.empty_like(weight)
            for view, weight in zip(self._views, self.weights, strict=True)
        ]
        self._copied = [index for index, mean in enumerate(self._means) if mean is not self._views[index]]
        pairs = zip(self.weights, self._views, self._means, strict=True)
        self._places = {weight: view for weight, view, mean in pairs if mean is view}
        # `is_plain` is true if the C kernels can read the parameters and their mean gradients directly.
        self.is_plain = self._is_native and not self._copied
        # `_result` caches the latest `meet`: the bit mask of parameters with a gradient,
        # and the dict it returned.
        self._result: tuple[int, Gradients] = 0, {}
        self._kept: tuple[Gradients | None, Packing | None] = None, None
        self.clear()

    def clear(self) -> None:
        """Forget the accumulated gradients."""
        self._count = 0.0
        self._parts = 0
        self._used = 0
        self._has_sum = False
        # `is_moderate` describes this rank's gradients until `meet` is called, and all
        # ranks' gradients afterwards.
        self.is_moderate = True

    def split(self, flat: Tensor) -> list[Tensor]:
        """Split a vector of `self.size` entries into views that are shaped like the parameters."""
        pieces = flat.split(self._sizes)
        return [piece.view(weight.shape) for piece, weight in zip(pieces, self.weights, strict=True)]

    def places(self) -> Gradients:
        """Return tensors into which the next micro-batch's gradients can be written, to save `add` a copy."""
        if self._parts:
            self._start_sum()
        return self._places

    def add(self, grads: Sequence[Tensor | None], count: float, scale: float = 1.0) -> None:
        """Accumulate `scale` times `grads`, one entry per parameter, as the mean over `count` samples."""
        self._add(self._packing(grads), count, scale)

    def add_kept(self, gradients: Gradients, count: float) -> None:
        """Like `add`, but faster when the caller passes the same dict of the same tensors every time."""
        known, packing = self._kept
        if known is not gradients or packing is None:
            packing = self._packing([gradients.get(weight) for weight in self.weights])
            self._kept = gradients, packing
        self._add(packing, count, 1.0)

    def _add(self, packing: Packing, count: float, scale: float) -> None:
        if count == 0:
            # A gradient over no samples is skipped: as a mean it is NaN, and a weight of zero
            # would not remove that.
            return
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
        """Check that the ranks' gradients are finite and can be averaged. All ranks must call this together.

        Args:
            backend: The backend that `average` will use.
            step_sizes: The learning rate of each parameter group, which must agree between the ranks.

        Returns:
            For each parameter that has a gradient on any rank, the tensor that `average` will fill with its
            mean. The same dict object is returned for as long as that set of parameters stays the same.
        """
        is_summed = self._has_sum
        can_share = backend.name == "mpi" and not (is_summed and self._is_staged)
        if can_share and self._is_staged:
            self._shared.vector.copy_(self._flat)
        # The gradient's summary is sent as a plain tuple, whose pickle fits in the
        # collective's first message.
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
        """After `meet`, return all ranks' gradients if all are in this host's shared memory, or else None."""
        ranks, _ = self._met
        if len(self._world.hosts) == 1 and self._shared.is_connected and all(ranks.can_share):
            return self._shared.weighed(ranks.samples, ranks.is_summed)
        return None

    def average(self) -> None:
        """Compute the mean gradient. All ranks must call this right after a `meet` that found a gradient."""
        self._average(*self._met)
        if self._all_finite is not None:
            is_finite = self._flat.abs().amax().isfinite()
            self._flat.masked_fill_(~is_finite, 0)
            self._all_finite &= is_finite
        used, _ = self._result
        for index in self._copied:
            mean = self._means[index].copy_(self._views[index])
            # Every rank has the same mean gradient, so all raise NonFiniteGradientError together.
            if mean.dtype != self._flat.dtype and used >> index & 1 and not mean.isfinite().all():
                raise NonFiniteGradientError(
                    f"The mean gradient of {self.names[index]} is too large for {mean.dtype}. No weight "
                    "was changed. Lower grad_scale or the loss's scale, or keep the weights in float32."
                )

    def _average(self, ranks: Summaries, backend: Backend) -> None:
        """Write the mean to `_flat`. Shared memory, Exchange and Allreduce give bit-identical results."""
        world = self._world
        counts = ranks.samples
        can_exchange = all(ranks.can_share) and not any(ranks.is_summed) and world.size <= MAX_RANKS
        # With one rank per host, averaging through shared memory saves nothing, and an Exchange or Allreduce
        # sends fewer bytes or messages.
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
        """Move the first micro-batch's gradient into the float64 sum, before the next one overwrites it."""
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
        else:
            # The gradient is added in chunks, because on the CPU `add_` would allocate a
            # float64 copy of all of it.
            for total, part in zip(self._sum.split(SCRATCH), self._flat.split(SCRATCH), strict=True):
                total.add_(self._scratch[: len(part)].copy_(part), alpha=count)

    def _divide_sum(self, count: float) -> None:
        if self._is_native:
            sums.divide(self._sum, count, self._flat)
        # The divisor is a tensor, since CUDA would multiply by a Python number's reciprocal,
        # which rounds differently.
        else:
            self._flat.copy_(self._sum.div_(self._sum.new_full((), count)))

    def _first_non_finite(self) -> str | None:
        if self._parts == 0 or self.is_moderate or self._all_finite is not None:
            return None
        held = (self._sum if self._has_sum else self._flat)[: self.size]
        # A finite sum proves the whole gradient finite. An infinite one may be an overflow, so
        # the entries are checked.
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
            # A missing gradient is filled with -0.0, since x + -0.0 is x for every x, whereas
            # -0.0 + 0.0 loses its sign.
            view.fill_(-0.0)
        else:
            targets.append(view)
            sources.append(grad.to_dense() if grad.is_sparse else grad)
    if targets:
        torch._foreach_copy_(targets, sources)
    return math.inf


def _require_sound(ranks: Summaries) -> None:
    if len(set(ranks.size)) > 1:
        raise SharedError(
            f"The ranks train different numbers of weights: {list(ranks.size)}. "
            "Freeze the same parameters on every rank."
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
