"""`change_coef`: the encoder also learns to predict where an action will change the picture.

Rewards can be too rare to teach it what the player looks like, what moves, and what is in the way. Every step
shows that. It is akin to UNREAL's pixel control (arXiv 1611.05397), but looks one step ahead.
"""

import numpy as np
import torch
from torch.nn import functional as F

from ppg_mpi.config import Config
from ppg_mpi.data.batch import Batch
from ppg_mpi.models.phasic import LAST_MAP, Outputs, PhasicValueModel
from ppg_mpi.training.objectives import Objective, Terms

LEAST_VARIANCE = 1e-4  # In a picture that stands still, there is nothing to learn.
# Where more of the picture changes in an average step, the view is moving. Learning its background would then
# use up the encoder. Procgen's games with a fixed view change up to 10%, and those that scroll 27% or more.
MOST_CHANGE = 0.15
NO_TARGET = -1.0


class PictureChange(Objective):
    needs = LAST_MAP

    def __init__(self, config: Config, model: PhasicValueModel) -> None:
        self._model = model
        self._weight, self._cell = config.change_coef, config.stride * 2 ** len(config.chans)

    def with_targets(self, rollout: Batch) -> Batch:
        """For each place of the last map: the root of the share of its pixels that the step changed."""
        pairs = zip(rollout.obs.cpu().numpy(), rollout.last_obs.cpu().numpy(), strict=True)
        change = np.stack([self._of_trajectory(np.concatenate(frames)) for frames in pairs])
        # After an episode's last step comes another level, which nobody could predict.
        known = ~rollout.done.cpu().numpy()
        known &= np.square(change[known]).sum() <= MOST_CHANGE * change[known].size
        change[~known] = NO_TARGET
        return rollout.replace(change=torch.from_numpy(change).flatten(2).to(rollout.obs.device))

    def _of_trajectory(self, frames: np.ndarray) -> np.ndarray:
        differs, cell = frames[1:] != frames[:-1], self._cell
        _, height, width, channels = differs.shape
        # Each pixel's first channel takes in its others. numpy is several times as fast on unbroken memory,
        # so the rest are carried along until the rows are summed.
        merged = differs.copy()
        for shift in range(1, channels):
            merged.reshape(-1)[:-shift] |= differs.reshape(-1)[shift:]
        bands = (merged[:, top : top + cell].view(np.uint8) for top in range(0, height, cell))
        by_column = np.stack([band.sum(1, np.min_scalar_type(cell))[..., 0] for band in bands], 1)
        return np.sqrt(np.add.reduceat(by_column, range(0, width, cell), 2, np.float32)) / cell

    def __call__(self, batch: Batch, outputs: Outputs, log: bool) -> Terms:
        head = self._model.change_head
        assert head is not None
        known = batch.change[..., 0] != NO_TARGET
        if not known.any():
            return Terms(zero := batch.change.new_zeros(()), {"Opt/change_unexplained": zero})
        # Only the action that was taken has a target, so only its outputs are computed.
        weight, bias = (F.embedding(batch.action, one) + one[-1] for one in (head.weight, head.bias[:, None]))
        predicted = (weight.unsqueeze(2) @ outputs.last_map).squeeze(2) + bias
        errors, target = (predicted - batch.change)[known], batch.change[known]
        # As a share of the variance, so that one weight suits calm games and busy ones.
        unexplained = errors.square().mean() / ((target - target.mean()).square().mean() + LEAST_VARIANCE)
        return Terms(self._weight * unexplained, {"Opt/change_unexplained": unexplained})
