"""The environment and the extension of the fixtures format-2 and format-3. Like those, they never change."""

import gymnasium
import numpy as np
import torch

from ppg_mpi import Extension, Phase


class Drifting(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(-99, 99, (2,)), gymnasium.spaces.Box(10, 30, (1,))
    episodes = 0

    def reset(self, *, seed=None, options=None):
        self.episodes, self.time = self.episodes + 1, (options or {}).get("time", 0)
        return np.float32([self.episodes, self.time]), {}

    def step(self, action):
        self.time += 1
        info = {"time": self.time}
        return np.float32([self.episodes, self.time]), float(action[0] > 20), False, self.time == 4, info


class Critic(Extension):
    info_keys = ("time",)

    def __init__(self, model):
        self.model, self.episodes = model, 0

    def episode_options(self):
        self.episodes += 1
        return {"time": self.episodes % 3}

    def phases(self):
        optimizer = torch.optim.SGD(self.model.parameters(), 0.01, momentum=0.5)
        return [Phase("critic", self.critic_loss, optimizer, keep=2, updates=3, steps=4)]

    def critic_loss(self, model, batch):
        calls = self.worker_state["calls"] = self.worker_state.get("calls", 0) + 1
        wanted = batch.target + batch.info["time"].float() / calls
        return {"fit": (model.run(batch.replace(obs=batch.next_obs)).value - wanted).square().mean()}
