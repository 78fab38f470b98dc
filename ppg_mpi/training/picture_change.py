"""The targets of `change_coef`, with which the encoder also learns where an action will change the image.

Rewards can be too rare to teach the encoder what the player looks like, what moves, and what is in the way,
but the change in the image shows this at every step. The idea is akin to UNREAL's pixel control (arXiv
1611.05397), but looks only one step ahead.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from ppg_mpi.config import Config
from ppg_mpi.data.batch import Batch
from ppg_mpi.kernels.impala import changed_pixels
from ppg_mpi.models.phasic import required

# If an average step changes more than MOST_CHANGE of the pixels, the camera is moving, and that task's
# part of the rollout gets no pixel-change targets: predicting the background would use up the encoder's
# capacity. Procgen's games with a fixed view change up to 10% of the pixels, and those that scroll change 27%
# or more.
MOST_CHANGE = 0.15
NO_TARGET = -1.0


def change_targets(rollout: Batch, config: Config, in_c: bool) -> Tensor:
    """Return the (sequence, time, position) targets for a rollout, or NO_TARGET where there are none.

    Each position of the encoder's last feature map covers one cell of the image. Its target is the square
    root of the share of that cell's pixels that the step changed. `in_c` selects the native kernel.
    """
    cell = config.stride * 2 ** len(config.chans)
    count = changed_pixels if in_c else _changed_pixels_in_torch
    counts = count(rollout.obs, required(rollout.last_obs), cell).flatten(2)
    # An episode's last step has no pixel-change target, because the next frame shows another level.
    known = (required(rollout.real) & ~required(rollout.done)).unsqueeze(2)
    changed = _sum_of_each_task(counts * known, rollout.task)
    pixels = cell**2 * counts.shape[2] * _sum_of_each_task(known, rollout.task)
    is_still = changed <= MOST_CHANGE * pixels
    return (counts.sqrt() / cell).where(known & is_still, NO_TARGET)


def _sum_of_each_task(values: Tensor, task: Tensor | None) -> Tensor:
    """Sum (sequence, time, position) values over each task, and give every sequence its task's sum."""
    if task is None:
        return values.sum(dtype=torch.float64)
    sums = values.sum((1, 2), dtype=torch.float64)
    is_same_task = task[:, :1] == task[:, 0]
    return (is_same_task * sums).sum(1).view(-1, 1, 1)


def _changed_pixels_in_torch(frames: Tensor, last: Tensor, cell: int) -> Tensor:
    height, width = frames.shape[2:4]
    differs = torch.cat([(frames[:, 1:] != frames[:, :-1]).any(4), (last != frames[:, -1:]).any(4)], 1)
    differs = F.pad(differs, (0, -width % cell, 0, -height % cell))
    return differs.unflatten(3, (-1, cell)).unflatten(2, (-1, cell)).sum((3, 5), dtype=torch.float32)
