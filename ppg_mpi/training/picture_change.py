"""The targets of `change_coef`, with which the encoder also learns where an action will change the picture.

Rewards can be too rare to teach it what the player looks like, what moves, and what is in the way. Every step
shows that. It is akin to UNREAL's pixel control (arXiv 1611.05397), but looks one step ahead.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from ppg_mpi.config import Config
from ppg_mpi.data.batch import Batch
from ppg_mpi.kernels.impala import changed_pixels
from ppg_mpi.models.phasic import required

# Where more of the picture changes in an average step, the view is moving. Learning its background would then
# use up the encoder. Procgen's games with a fixed view change up to 10%, and those that scroll 27% or more.
MOST_CHANGE = 0.15
NO_TARGET = -1.0


def change_targets(rollout: Batch, config: Config, in_c: bool) -> Tensor:
    """For each step and each place of the last map: the root of the share of its pixels that changed."""
    cell = config.stride * 2 ** len(config.chans)
    count = changed_pixels if in_c else _changed_pixels_in_torch
    counts = count(rollout.obs, required(rollout.last_obs), cell).flatten(2)
    # After an episode's last step comes another level, which nobody could predict.
    known = (required(rollout.real) & ~required(rollout.done)).unsqueeze(2)
    changed = (counts * known).sum(dtype=torch.float64)
    is_still = changed <= MOST_CHANGE * cell**2 * counts.shape[2] * known.sum(dtype=torch.float64)
    return (counts.sqrt() / cell).where(known & is_still, NO_TARGET)


def _changed_pixels_in_torch(frames: Tensor, last: Tensor, cell: int) -> Tensor:
    height, width = frames.shape[2:4]
    differs = torch.cat([(frames[:, 1:] != frames[:, :-1]).any(4), (last != frames[:, -1:]).any(4)], 1)
    differs = F.pad(differs, (0, -width % cell, 0, -height % cell))
    return differs.unflatten(3, (-1, cell)).unflatten(2, (-1, cell)).sum((3, 5), dtype=torch.float32)
