"""The running statistics behind `normalize_obs`."""

import torch

from ppg_mpi.data.batch import Batch
from ppg_mpi.models.phasic import PhasicValueModel
from ppg_mpi.parallel.moments import Moments, pool
from ppg_mpi.parallel.world import World


class ObsStatistics:
    def __init__(self, model: PhasicValueModel, world: World, most_iterations: float) -> None:
        self._model, self._world, self._most_iterations = model, world, most_iterations
        self.moments = Moments()

    def update(self, batches: list[Batch], iteration: int) -> None:
        """Add each worker's observations, and set the model's normaliser. Collective."""
        normalizer, named = self._model.normalizer, self._model.named
        if normalizer is None or iteration >= self._most_iterations:
            return
        rows = [batch.only_real(batch.obs) for batch in batches]
        parts = [{"obs": _moments(named.vector(obs) if named else obs)} for obs in rows]
        self.moments += pool(self._world, parts)["obs"]
        normalizer.set(torch.tensor(self.moments.mean), torch.tensor(self.moments.std))

    def adopt(self, steps: int) -> None:
        """Count the normaliser's present statistics as those of this many steps, so that new ones add on."""
        if normalizer := self._model.normalizer:
            mean, std = (buffer.cpu().double().numpy() for buffer in (normalizer.mean, normalizer.std))
            self.moments = Moments(1, mean, std**2 + mean**2) * steps


def _moments(rows: torch.Tensor) -> Moments:
    if rows.is_cpu:
        return Moments.of(rows)
    wide = rows.double()
    return Moments(len(rows), wide.sum(0).cpu().numpy(), wide.square().sum(0).cpu().numpy())
