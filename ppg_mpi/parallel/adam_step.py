"""The Adam update in C, divided evenly among the ranks of a host.

When the job has one host, each rank averages its slice of all ranks' gradients and updates that slice of the
weights in the same pass, so the mean gradient is never stored. Each rank then copies the other slices' new
weights. Apart from that copy, the work per rank falls as ranks are added.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ppg_mpi.kernels import library
from ppg_mpi.kernels.adam import AdamCall, Entry
from ppg_mpi.parallel.flat_gradient import FlatGradient, Gradients
from ppg_mpi.parallel.shared_state import SharedState
from ppg_mpi.parallel.world import World

# With fewer weights than FEWEST_SHARED, dividing an Adam step among ranks costs more time than it saves.
FEWEST_SHARED = 200_000
KEYS = "exp_avg", "exp_avg_sq", "step"


def first_state(weight: Tensor) -> dict[str, Tensor]:
    """Return Adam's state for a parameter that has not been updated yet."""
    return {"step": weight.new_zeros(()), **{key: torch.zeros_like(weight) for key in KEYS[:2]}}


def is_plain_adam(optimizer: Any) -> bool:
    """Return whether the C kernel can replace `optimizer`: a torch Adam without extra options or hooks."""
    options = "weight_decay", "amsgrad", "maximize", "capturable", "differentiable"
    return (
        type(optimizer) is torch.optim.Adam
        and not any(group[name] for group in optimizer.param_groups for name in options)
        and not (optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)
        and not library.why_unavailable()
    )


class AdamStep:
    """Runs the C Adam update on the `state` and `param_groups` of this package's Adam or of torch's.

    All ranks must call each method together.
    """

    def __init__(self, optimizer: Any, world: World) -> None:
        self._optimizer = optimizer
        self._world = world
        self._state = SharedState(optimizer, world, private=["step"])
        self._prepared: list[int] = []

    def _prepare(self, means: Gradients, gradient: FlatGradient) -> None:
        if self._marks(means) != self._prepared:
            if self._state.is_outdated():
                self._state.release()
            self._call = self._make_call(means, gradient)
            self._prepared = self._marks(means)
            # `_marked` keeps the gradients and Adam's state alive, so that Python cannot
            # reuse the ids in `_marks`.
            self._marked = means, self._state.tensors()

    def step(
        self, means: Gradients, gradient: FlatGradient, max_norm: float | None, timed: Callable[[Any], None]
    ) -> None:
        """Average the gradient over the ranks and update the weights. Call this right after `gradient.meet`.

        Args:
            means: The result of `gradient.meet`: for each parameter, the tensor for its mean gradient.
            gradient: This rank's accumulated gradient.
            max_norm: The norm to which the mean gradient is clipped, or None for no clipping.
            timed: Calls the function that it is given, and counts the time as communication.
        """
        self._prepare(means, gradient)
        is_shared = bool(self._state.slots)
        # The C step can average the ranks' gradients as it goes, unless clipping first needs
        # the whole mean's norm.
        parts = gradient.parts_in_reach() if is_shared and max_norm is None else None
        if parts is None:
            timed(gradient.average)
        self._call.step(self._optimizer.param_groups, max_norm, parts)
        if is_shared:
            # One fence is enough: the next update starts with a collective, so no rank can overwrite the
            # shared weights while another is still copying them.
            timed(self._world.fence)
            self._call.collect()

    def stop(self) -> None:
        """Move the optimiser state out of shared memory, back into this rank's private memory."""
        self._state.release()
        self._prepared = []

    def _marks(self, means: Gradients) -> list[int]:
        """Return ids and addresses that change when a parameter's `.data` or a state tensor is replaced."""
        return [id(means), *map(Tensor.data_ptr, means), *map(id, self._state.tensors())]

    def _make_call(self, means: Gradients, gradient: FlatGradient) -> AdamCall:
        optimizer = self._optimizer
        world = self._world
        state = self._optimizer.state
        state.update({weight: first_state(weight) for weight in means if not state.get(weight)})
        if isinstance(optimizer, torch.optim.Optimizer):
            # `optimizer.step()` changes nothing here, because no parameter has a `.grad`. It only keeps a
            # learning-rate scheduler from warning that it was never called.
            optimizer.step()
        # The C Adam step needs all parameters in shared memory or none, so once some are
        # there, new ones follow.
        if gradient.size >= FEWEST_SHARED or self._state.slots:
            self._state.take_in(means)
        slots = self._state.slots
        offsets = gradient.offsets
        groups = {w: index for index, group in enumerate(optimizer.param_groups) for w in group["params"]}
        entries = [
            Entry._make([w, mean, *map(state[w].get, KEYS), slots.get(w), groups[w], offsets[w]])
            for w, mean in means.items()
        ]
        start, end = (gradient.size * (world.local_rank + i) // world.local_size for i in (0, 1))
        return AdamCall(entries, (start, end)) if slots else AdamCall(entries)
