"""Random network distillation (Burda et al., arXiv 1810.12894), for vector observations.

A predictor learns to copy a fixed random network. Its error is large where the agent has seldom been, and
its excess over the usual is a bonus. Unlike the paper's, this form has one value head for both rewards.

    python scripts/examples/rnd.py
"""

import gymnasium
import torch
from torch import nn

from ppg_mpi import Extension, train_fn


def network(inputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 32))


class RND(Extension):
    """Needs normalize_obs, which the control preset sets."""

    weight = 0.01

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
        return batch.reward + self.weight * (error / self.usual_error - 1).clamp(max=10) * ~batch.done

    def loss(self, model, batch, outputs):
        return {"rnd": self.error(batch.obs).mean()}


class SparseCar(gymnasium.Wrapper):
    """MountainCar that pays 1 at the goal, and nothing before."""

    def __init__(self):
        super().__init__(gymnasium.make("MountainCar-v0"))

    def step(self, action):
        obs, _, at_goal, timed_out, info = self.env.step(action)
        return obs, float(at_goal), at_goal, timed_out, info


if __name__ == "__main__":
    train_fn(env_fn=SparseCar, preset="control", interacts_total=100_000, extension=RND)
