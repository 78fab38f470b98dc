"""Adam's step in C, divided evenly among a host's ranks.

On one host, a rank averages its share of everyone's gradient and steps it in the same pass, so the mean is
never stored. Then it copies the other shares' weights. Its cost falls with the ranks, but for that copy.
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

FEWEST_SHARED = 200_000  # For fewer weights, sharing a step among ranks costs more than it saves.
KEYS = "exp_avg", "exp_avg_sq", "step"


def first_state(weight: Tensor) -> dict[str, Tensor]:
    return {"step": weight.new_zeros(()), **{key: torch.zeros_like(weight) for key in KEYS[:2]}}


def is_plain_adam(optimizer: Any) -> bool:
    """Whether C would do all that this optimiser of torch's does."""
    options = "weight_decay", "amsgrad", "maximize", "capturable", "differentiable"
    return (
        type(optimizer) is torch.optim.Adam
        and not any(group[name] for group in optimizer.param_groups for name in options)
        and not (optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)
        and not library.why_unavailable()
    )


class AdamStep:
    """For our Adam or torch's, whose `state` and `param_groups` it uses. Every call is collective."""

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
            self._marked = means, self._state.tensors()  # While they live, nothing else can have their ids.

    def step(
        self, means: Gradients, gradient: FlatGradient, max_norm: float | None, timed: Callable[[Any], None]
    ) -> None:
        """Straight after the gradient's `meet`. `timed` makes the calls that involve other ranks."""
        self._prepare(means, gradient)
        is_shared = bool(self._state.slots)
        # Clipping needs all of the mean first.
        parts = gradient.parts_in_reach() if is_shared and max_norm is None else None
        if parts is None:
            timed(gradient.average)
        self._call.step(self._optimizer.param_groups, max_norm, parts)
        if is_shared:
            # The collective before the next step keeps the slots from being overwritten too soon.
            timed(self._world.fence)
            self._call.collect()

    def stop(self) -> None:
        """Give this rank a state of its own again."""
        self._state.release()
        self._prepared = []

    def _marks(self, means: Gradients) -> list[int]:
        """They change when a weight's `.data` or any of the state is replaced."""
        return [id(means), *map(Tensor.data_ptr, means), *map(id, self._state.tensors())]

    def _make_call(self, means: Gradients, gradient: FlatGradient) -> AdamCall:
        optimizer = self._optimizer
        world = self._world
        state = self._optimizer.state
        state.update({weight: first_state(weight) for weight in means if not state.get(weight)})
        if isinstance(optimizer, torch.optim.Optimizer):
            optimizer.step()  # It finds no gradient, but a scheduler would warn if it was never called.
        if gradient.size >= FEWEST_SHARED or self._state.slots:  # It shares all of them, or none.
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
