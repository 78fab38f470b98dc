"""The running statistics behind `normalize_obs`."""

import torch

from ppg_mpi.data.batch import Batch
from ppg_mpi.models.phasic import PhasicValueModel
from ppg_mpi.parallel.moments import Moments, pool
from ppg_mpi.parallel.world import World
from ppg_mpi.training.returns import real_moments

# Loaded observation statistics without a step count are weighted as ASSUMED_STEPS steps.
ASSUMED_STEPS = 1_000_000
FIXED = 2.0**100  # A step count of FIXED marks observation statistics that are never updated.


class ObsStatistics:
    """The running mean and variance of all workers' observations, for the first `most_iterations`."""

    def __init__(self, model: PhasicValueModel, world: World, most_iterations: float) -> None:
        self._model = model
        self._world = world
        self._most_iterations = most_iterations
        self.moments = Moments()

    def update(self, batches: list[Batch], iteration: int) -> None:
        """Add each worker's observations, and set the model's normaliser. All ranks must call this."""
        normalizer = self._model.normalizer
        named = self._model.named
        if normalizer is None or iteration >= self._most_iterations or self.moments.count >= FIXED:
            return
        # A fitted normaliser with no steps counted means that the user loaded weights, so its
        # statistics are adopted.
        if not self.moments.count and normalizer.is_fitted:
            self.adopt(None)
        parts = [{"obs": real_moments(named.vector(one.obs) if named else one.obs, one)} for one in batches]
        self.moments += pool(self._world, parts)["obs"]
        normalizer.set(torch.tensor(self.moments.mean), torch.tensor(self.moments.std))

    def adopt(self, steps: float | None) -> None:
        """Continue from the normaliser's current statistics, as if they came from this many steps.

        If the normaliser has never been fitted, the model's weights expect unnormalised observations, so its
        statistics are fixed instead.
        """
        if normalizer := self._model.normalizer:
            steps = (steps or ASSUMED_STEPS) if normalizer.is_fitted else FIXED
            mean, std = (buffer.cpu().double().numpy() for buffer in (normalizer.mean, normalizer.std))
            self.moments = Moments(1, mean, std**2 + mean**2) * steps
