"""The two batched environments on which simulators.py compares trainers."""

from typing import Any

import gymnasium
import torch
from torch import Tensor


def cartpole(num_envs: int, seed: int) -> gymnasium.vector.VectorEnv:
    """Gymnasium's own batched CartPole, which takes a few NumPy calls for all of its environments."""
    return gymnasium.make_vec("CartPole-v1", num_envs, vectorization_mode="vector_entry_point")


class Joints:
    """Twelve pendulums on springs, to be held at target angles. It has rsl_rl's interface, and a quadruped's
    48 observations and 12 actions. It costs little, so that what is timed is the trainer.

    A step costs a tenth of the mean squared error, which is 0.033 for doing nothing.
    """

    num_actions = 12
    observations = 48
    max_episode_length = 200
    cfg = None

    def __init__(self, num_envs: int, seed: int, device: str = "cpu") -> None:
        self.num_envs = num_envs
        self.device = device
        self._generator = torch.Generator(device).manual_seed(seed)
        self._angle, self._speed, self._torque = torch.zeros(3, num_envs, self.num_actions, device=device)
        self._target = self._new_targets(num_envs)
        # Some episodes end at every step.
        self._age = torch.arange(num_envs, device=device) % self.max_episode_length
        self.total_reward = torch.zeros((), dtype=torch.float64, device=device)

    def get_observations(self) -> dict[str, Tensor]:
        error = self._target - self._angle
        return {"policy": torch.cat([self._angle, 0.25 * self._speed, error, self._torque], 1)}

    def step(self, action: Tensor) -> tuple[Any, Tensor, Tensor, dict[str, Any]]:
        self._torque = action.clamp(-1, 1)
        pull = self._angle.roll(1, 1) - self._angle - 4 * self._angle.sin()
        self._speed = 0.8 * self._speed + 0.05 * (12 * self._torque + pull)
        self._angle = self._angle + 0.05 * self._speed
        reward = -0.1 * (self._target - self._angle).square().mean(1)
        self.total_reward = self.total_reward + reward.sum()
        self._age = self._age + 1
        done = self._age == self.max_episode_length
        ended = done.nonzero()[:, 0]
        self._angle[ended] = self._speed[ended] = self._age[ended] = 0
        self._target[ended] = self._new_targets(len(ended))
        return self.get_observations(), reward, done, {"time_outs": done}

    def _new_targets(self, count: int) -> Tensor:
        return 2 * torch.rand(count, self.num_actions, generator=self._generator, device=self.device) - 1
