"""The public way to change the algorithm."""

from typing import Any

from torch import Tensor, nn

from ppg_mpi.data.batch import Batch
from ppg_mpi.models.phasic import Outputs, PhasicValueModel


class Extension(nn.Module):
    """Your own reward, augmentation and loss terms. Override any of the three methods.

    The trainer makes one on each rank, as `YourClass(model)`. Its weights are trained with the model's.
    Its buffers may change in `reward` only: each worker starts from the same values, and afterwards they
    become the mean over all workers. Draws from torch's global generator follow the run's seed.
    """

    whole_trajectories = False
    """Set this to get unbroken trajectories in the policy phase's `loss`, and so `batch.next_obs`."""

    def __new__(cls, *args: Any, **options: Any) -> "Extension":
        # So that a subclass can assign layers whether or not it calls super().__init__().
        extension = super().__new__(cls)
        nn.Module.__init__(extension)
        return extension

    def __init__(self, model: PhasicValueModel | None = None) -> None:
        pass

    def reward(self, batch: Batch) -> Tensor:
        """The reward to learn from, shaped like `batch.reward`. Called once on each new rollout, without
        gradient.
        """
        return batch.reward

    def augment(self, obs: Any) -> Any:
        """The observations for a training pass, shaped like `obs`, which is (steps, ...). Acting never sees
        them.
        """
        return obs

    def loss(self, model: PhasicValueModel, batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
        """Named means over the batch. They are added to the loss, and logged as Extra/<name>."""
        return {}
