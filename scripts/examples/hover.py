"""A batched simulator in plain torch, on any device: drones that must reach a spot and hold it in the wind.

docs/simulators.md trains on it.
"""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

Groups = dict[str, Tensor]


class Hover:
    """The policy has noisy sensors. The critic also knows the true state, the wind and the mass."""

    single_action_space = spaces.Box(-1, 1, (2,))
    metadata = {"render_fps": 20}  # noqa: RUF012

    def __init__(self, num_envs: int, seed: int, device: str = "cpu", steps: int = 100) -> None:
        self.num_envs = num_envs
        self.device = device
        self.steps = steps
        self.random = torch.Generator(device)
        # Two columns each of place, speed and wind; then the mass and the time.
        self.state = torch.zeros(num_envs, 8, device=device)

    # With these two, named as in Isaac Lab, training gives the first episodes different lengths.
    @property
    def episode_length_buf(self) -> Tensor:
        return self.state[:, 7]

    @property
    def max_episode_length(self) -> int:
        return self.steps

    def reset(self, *, seed: int) -> tuple[Groups, dict[str, Any]]:
        self.random.manual_seed(seed)
        self.state = self._first_states(self.num_envs)
        return self._observe(), {}

    def step(self, action: Tensor) -> tuple[Groups, Tensor, Tensor, Tensor, dict[str, Any]]:
        place, speed, wind = self.state[:, :6].split(2, 1)
        mass, time = self.state[:, 6:].unbind(1)
        speed += 0.05 * (4 * action + wind - speed) / mass[:, None]
        place += 0.05 * speed
        distance = place.norm(dim=1)
        reward = torch.exp(-2 * distance)
        time += 1
        terminated = distance > 3
        truncated = time >= self.steps
        info = {}
        # As in Isaac Lab and mjlab, those that end are reset at once, and their last observation is lost.
        if len(ended := (terminated | truncated).nonzero()[:, 0]):
            info = {"log": {"distance": distance[ended].mean()}}
            self.state[ended] = self._first_states(len(ended))
        return self._observe(), reward, terminated, truncated, info

    def _first_states(self, count: int) -> Tensor:
        state = 2 * torch.rand(count, 8, generator=self.random, device=self.device) - 1
        state[:, 6] = 1 + state[:, 6] / 2
        state[:, 7] = 0
        return state

    def _observe(self) -> Groups:
        noise = torch.randn(self.num_envs, 4, generator=self.random, device=self.device)
        return {"policy": self.state[:, :4] + 0.05 * noise, "critic": self.state[:, :7]}

    def render(self) -> np.ndarray:
        picture = np.full((128, 128, 3), 255, np.uint8)
        x, y = (62 + 20 * self.state[0, :2]).int().tolist()
        picture[63:65, 63:65] = 0
        picture[y : y + 4, x : x + 4] = (230, 90, 0)
        return picture

    # With these two, a resumed run goes on exactly where it stopped.
    def state_dict(self) -> dict[str, Tensor]:
        return {"state": self.state, "random": self.random.get_state()}

    def load_state_dict(self, saved: dict[str, Tensor]) -> None:
        self.state = saved["state"]
        self.random.set_state(saved["random"])
