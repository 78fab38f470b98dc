"""Data-regularised actor-critic (Raileanu et al., arXiv 2006.12862) on Procgen.

The policy and the value of a randomly cropped frame are pulled towards those of the frame itself.
PPO's own loss sees only true frames, so its probability ratios stay right.

    mpirun -np 2 python scripts/examples/drac.py
    ppg-mpi train --preset ppo --extension scripts.examples.drac:DrAC
"""

import torch
from torch.nn.functional import mse_loss

from ppg_mpi import Extension, train_fn


def random_crop(frames: torch.Tensor, margin: int = 12) -> torch.Tensor:
    """Shift each (height, width, channels) frame by up to `margin` pixels, and repeat its edge in the gap."""
    count, height, width, _ = frames.shape
    down, across = torch.randint(-margin, margin + 1, (2, count, 1))
    rows = (torch.arange(height) + down).clamp(0, height - 1)
    columns = (torch.arange(width) + across).clamp(0, width - 1)
    return frames[torch.arange(count)[:, None, None], rows[:, :, None], columns[:, None, :]]


class DrAC(Extension):
    weight = 0.1

    def loss(self, model, batch, outputs):
        if batch.phase != "policy":
            return {}
        cropped = random_crop(batch.obs.flatten(0, 1)).view_as(batch.obs)
        other = model.run(batch.replace(obs=cropped))
        return {
            "drac_policy": self.weight * model.distribution.kl(outputs.policy.detach(), other.policy).mean(),
            "drac_value": self.weight * mse_loss(other.value, outputs.value.detach()),
        }


if __name__ == "__main__":
    train_fn("starpilot", preset="ppo", distribution_mode="easy", num_levels=200, extension=DrAC)
