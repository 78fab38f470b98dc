"""Random network distillation (Burda et al., arXiv 1810.12894), for vector observations.

A predictor learns to copy a fixed random network. Its error is large where the agent has seldom been, and
is paid as a bonus. Unlike the paper's, this form has one value head for both rewards.

    python scripts/examples/rnd.py
    ppg-mpi train --preset control --env_name MountainCar-v0 --extension scripts.examples.rnd:RND
"""

import torch
from torch import nn

from ppg_mpi import Extension, train_fn


def network(inputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 32))


class RND(Extension):
    """Needs normalize_obs, which the control preset sets."""

    weight = 1.0

    def __init__(self, model):
        super().__init__()
        self.normalizer = model.normalizer
        self.target = network(len(model.normalizer.mean)).requires_grad_(False)
        self.predictor = network(len(model.normalizer.mean))
        self.register_buffer("usual_error", torch.zeros(()))

    def error(self, obs):
        obs = self.normalizer(obs).clamp(-5, 5)
        return (self.predictor(obs) - self.target(obs)).square().mean(-1)

    def reward(self, batch):
        error = self.error(batch.next_obs)
        # A running statistic. Each worker moves it from the same start, and the trainer averages the results.
        self.usual_error.lerp_(error.mean(), 0.5)
        return batch.reward + self.weight * (error / self.usual_error).clamp(max=10) * ~batch.done

    def loss(self, model, batch, outputs):
        return {"rnd": self.error(batch.obs).mean()}


if __name__ == "__main__":
    train_fn("MountainCar-v0", preset="control", interacts_total=100_000, extension=RND)
