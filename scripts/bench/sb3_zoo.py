"""Trains Stable-Baselines3's PPO for 1M steps with its zoo's settings, and writes the curve.

python -m scripts.bench.sb3_zoo TASK

The settings are those of rl_zoo3 2.9.2 for version 4 of each task. The run takes one core, which is the
fastest choice for networks of this size.
"""

import sys
import time
from typing import Any

import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from scripts.default_trials import POINTS, SEEDS, Trial, write_curve

STEPS = 1_000_000
WIDE_NETWORKS = {
    "log_std_init": -2,
    "ortho_init": False,
    "activation_fn": torch.nn.ReLU,
    "net_arch": {"pi": [256, 256], "vf": [256, 256]},
}
SETTINGS: dict[str, dict[str, Any]] = {
    "Ant-v5": {},
    "Hopper-v5": {
        "batch_size": 32, "n_steps": 512, "gamma": 0.999, "learning_rate": 9.80828e-05,
        "ent_coef": 0.00229519, "clip_range": 0.2, "n_epochs": 5, "gae_lambda": 0.99,
        "max_grad_norm": 0.7, "vf_coef": 0.835671, "policy_kwargs": WIDE_NETWORKS,
    },
    "HalfCheetah-v5": {
        "batch_size": 64, "n_steps": 512, "gamma": 0.98, "learning_rate": 2.0633e-05,
        "ent_coef": 0.000401762, "clip_range": 0.1, "n_epochs": 20, "gae_lambda": 0.92,
        "max_grad_norm": 0.8, "vf_coef": 0.58096, "policy_kwargs": WIDE_NETWORKS,
    },
}  # fmt: skip


def main(task: str) -> None:
    torch.set_num_threads(1)
    settings = SETTINGS[task]
    plain_envs = make_vec_env(task, seed=SEEDS[0])
    envs = VecNormalize(plain_envs, gamma=settings.get("gamma", 0.99))
    model = PPO("MlpPolicy", envs, seed=SEEDS[0], device="cpu", **settings)
    monitor: Any = plain_envs.envs[0]
    start = time.process_time()
    points = []
    episodes = 0
    for point in range(1, POINTS + 1):
        model.learn(point * STEPS // POINTS - model.num_timesteps, reset_num_timesteps=False)
        returns = monitor.get_episode_rewards()[episodes:]
        episodes += len(returns)
        points.append((model.num_timesteps, float(np.mean(returns)), time.process_time() - start))
    write_curve(Trial("sb3-zoo", task, 0).curve, points)


if __name__ == "__main__":
    main(sys.argv[1])
