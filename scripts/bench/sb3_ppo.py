"""Stable-Baselines3's PPO, timed after its first iteration. The argument is our settings, as JSON."""

import importlib
import json
import sys
import time
from itertools import repeat
from typing import Any

import gymnasium
import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecEnv

from ppg_mpi import ImpalaEncoder
from ppg_mpi.envs import is_procgen, make_envs
from scripts.bench.common import peak_mb, timed


class Procgen(VecEnv):
    """Procgen's own vectorised environment, the fastest way to feed it."""

    def __init__(self, game: str, count: int) -> None:
        self.envs = make_envs(game, count, 0)
        frames = gymnasium.spaces.Box(0, 255, (64, 64, 3), np.uint8)
        super().__init__(count, frames, gymnasium.spaces.Discrete(15))

    def reset(self) -> np.ndarray:
        return self.envs.observe().copy()

    def step_async(self, actions: np.ndarray) -> None:
        self.result = self.envs.step(actions)

    def step_wait(self) -> Any:
        return self.reset(), self.result.reward, self.result.done, [{} for _ in range(self.num_envs)]

    def get_attr(self, *_: Any, **__: Any) -> list[None]:
        return list(repeat(None, self.num_envs))

    close = set_attr = env_method = env_is_wrapped = get_attr


class Impala(BaseFeaturesExtractor):
    """The same network in plain torch, channels-last."""

    def __init__(self, space: gymnasium.Space) -> None:
        super().__init__(space, 256)
        self.encoder = ImpalaEncoder(kernel="torch")

    def forward(self, obs: torch.Tensor) -> torch.Tensor:
        return self.encoder(obs.permute(0, 2, 3, 1))


if __name__ == "__main__":
    settings = json.loads(sys.argv[1])
    torch.set_num_threads(settings["threads"])
    name = settings["env_name"]
    count = settings["workers"] * settings["num_envs"]
    batch = count * settings["nstep"]
    images = is_procgen(name)
    model = (importlib.import_module("sbx").PPO if settings.get("sbx") else PPO)(
        "CnnPolicy" if images else "MlpPolicy",
        Procgen(name, count) if images else make_vec_env(name, count),
        n_steps=settings["nstep"],
        batch_size=batch // settings["nminibatch"],
        n_epochs=settings["n_epoch_pi"],
        policy_kwargs={"features_extractor_class": Impala, "net_arch": []} if images else {},
        device="cpu",
        seed=0,
    )
    first_seconds = timed(lambda: model.learn(batch))
    start = time.perf_counter()
    steps = settings["interacts_total"] - batch
    model.learn(steps, reset_num_timesteps=False)
    print(
        json.dumps(
            {
                "speed": steps / (time.perf_counter() - start),
                "peak_mb": peak_mb(),
                "first_seconds": first_seconds,
            }
        )
    )
