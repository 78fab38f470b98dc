"""torch's training mode for users' modules, and the buffers that change in it, such as BatchNorm's."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from ppg_mpi.errors import SharedError
from ppg_mpi.parallel.moments import gather_parts
from ppg_mpi.parallel.world import World

Changes = dict[int, np.ndarray]  # the buffers that one worker has changed, by their place in a list


@contextmanager
def training(modules: Sequence[nn.Module]) -> Iterator[None]:
    """These modules, and not their children, are in training mode for the block."""
    for module in modules:
        module.training = True
    try:
        yield
    finally:
        for module in modules:
            module.training = False


def has_batch_norm(modules: Sequence[nn.Module]) -> bool:
    return any(isinstance(module, nn.modules.batchnorm._BatchNorm) for module in modules)


class PooledBuffers:
    """Keeps these modules' buffers the same on every rank, through one run of a phase.

    In an update, each worker starts from the same values, which then become the mean of the workers' results.
    """

    def __init__(self, modules: Sequence[nn.Module], world: World) -> None:
        self._world = world
        self._places = [(one, name) for one in modules for name, _ in one.named_buffers(recurse=False)]
        self._buffers = [getattr(module, name) for module, name in self._places]
        self._agreed = [buffer.clone() for buffer in self._buffers]
        self._taken: list[Changes] = []

    def take(self) -> None:
        """After one worker's passes. This waits for the device, if there are any buffers."""
        changes = {}
        for at, (module, name) in enumerate(self._places):
            now = getattr(module, name)
            if now is None or now.shape != self._agreed[at].shape:
                if name in module._non_persistent_buffers_set:  # A cache, which need not be pooled.
                    continue
                raise SharedError(
                    f"{type(module).__name__} reshaped its buffer {name}. Register it at its full size."
                )
            if not torch.equal(now, self._agreed[at]):
                changes[at] = now.detach().to("cpu", torch.float64, copy=True).numpy()
            setattr(module, name, self._buffers[at])  # It may have been assigned anew.
        self._taken.append(changes)
        self._put_back(list(changes))

    def means(self) -> dict[int, Tensor]:
        """Of all that any worker has changed. Collective."""
        taken = self._taken
        self._taken = []
        if not self._places:
            return {}
        everyone = gather_parts(self._world, taken)
        means = {}
        for at in {at for changes in everyone for at in changes}:
            unchanged = self._agreed[at].to("cpu", torch.float64).numpy()
            means[at] = mean_of_workers([changes.get(at, unchanged) for changes in everyone])
        return means

    def adopt(self, means: dict[int, Tensor]) -> list[Tensor]:
        """Returns the buffers that it has changed."""
        for at, mean in means.items():
            self._agreed[at].copy_(mean if self._agreed[at].is_floating_point() else mean.round())
        self._put_back(list(means))
        return [self._buffers[at] for at in means]

    def discard(self) -> None:
        """After an update that was cut short."""
        self._taken = []
        for (module, name), buffer in zip(self._places, self._buffers, strict=True):
            setattr(module, name, buffer)
        self._put_back(range(len(self._places)))

    def _put_back(self, places: Sequence[int]) -> None:
        for at in places:
            self._buffers[at].detach().copy_(self._agreed[at])


def mean_of_workers(values: list[np.ndarray]) -> Tensor:
    """In worker order. Taken around the first, so that a value on which all agree stays exactly as it is."""
    first = values[0]
    with np.errstate(invalid="ignore"):  # An infinity on which all agree stays too.
        offsets = sum(np.where(value == first, 0, value - first) for value in values)
    return torch.as_tensor(first + offsets / len(values))
