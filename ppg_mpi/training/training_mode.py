"""torch's training mode for users' modules, and the buffers that change in it, such as BatchNorm's."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from ppg_mpi.errors import SharedError
from ppg_mpi.parallel.moments import gather_parts
from ppg_mpi.parallel.world import World

# Changes holds the module buffers that one worker has changed, by their index in the list of all buffers.
Changes = dict[int, np.ndarray]


@contextmanager
def training(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Put these modules, but not their children, into training mode for the block."""
    for module in modules:
        module.training = True
    try:
        yield
    finally:
        for module in modules:
            module.training = False


def has_batch_norm(modules: Sequence[nn.Module]) -> bool:
    """Return whether any of these modules is a BatchNorm layer."""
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
        """Record what one worker's passes have changed in the buffers, and reset them for the next worker.

        This waits for the device, if there are any buffers.
        """
        changes = {}
        for at, (module, name) in enumerate(self._places):
            now = getattr(module, name)
            if now is None or now.shape != self._agreed[at].shape:
                # A non-persistent buffer may change shape: it is a cache, and need not be
                # averaged over the workers.
                if name in module._non_persistent_buffers_set:
                    continue
                raise SharedError(
                    f"{type(module).__name__} reshaped its buffer {name}. Register it at its full size."
                )
            if not torch.equal(now, self._agreed[at]):
                changes[at] = now.detach().to("cpu", torch.float64, copy=True).numpy()
            # The original buffer tensor is put back, in case the module has replaced it with a new one.
            setattr(module, name, self._buffers[at])
        self._taken.append(changes)
        self._put_back(list(changes))

    def means(self) -> dict[int, Tensor]:
        """Return the mean over all workers of each buffer that changed. All ranks must call this together."""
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
        """Set the buffers to a result of `means`, and return the buffers that have changed."""
        for at, mean in means.items():
            self._agreed[at].copy_(mean if self._agreed[at].is_floating_point() else mean.round())
        self._put_back(list(means))
        return [self._buffers[at] for at in means]

    def discard(self) -> None:
        """Undo all changes to the buffers, after an update that was interrupted."""
        self._taken = []
        for (module, name), buffer in zip(self._places, self._buffers, strict=True):
            setattr(module, name, buffer)
        self._put_back(range(len(self._places)))

    def _put_back(self, places: Sequence[int]) -> None:
        for at in places:
            self._buffers[at].detach().copy_(self._agreed[at])


def mean_of_workers(values: list[np.ndarray]) -> Tensor:
    """Return the mean of the workers' values, added in worker order.

    The sum is taken over the differences from the first value, so that a value on which all workers agree
    stays exactly the same.
    """
    first = values[0]
    # inf - inf is silenced and masked, so that a buffer entry that is infinite for all
    # workers stays infinite.
    with np.errstate(invalid="ignore"):
        offsets = sum(np.where(value == first, 0, value - first) for value in values)
    return torch.as_tensor(first + offsets / len(values))
