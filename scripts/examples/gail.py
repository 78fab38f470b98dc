"""Generative adversarial imitation (Ho and Ermon, arXiv 1606.03476): learn from episodes, with no reward.

A discriminator learns to tell an expert's transitions from the agent's, and the agent earns what fools it.

    python scripts/examples/gail.py
"""

from functools import partial

import gymnasium
import numpy as np
import torch
from torch import nn
from torch.nn.functional import softplus

from ppg_mpi import Extension, Phase, load_policy, train_fn


def expert_transitions(run, episodes):
    """Each row is an observation beside the next."""
    expert, rows = load_policy(run), []
    env = gymnasium.make(expert.config.env_name)
    for seed in range(episodes):
        (obs, _), over = env.reset(seed=seed), False
        while not over:
            following, _, terminated, truncated, _ = env.step(expert.act(obs, deterministic=True))
            rows.append(np.concatenate([obs, following]))
            obs, over = following, terminated or truncated
    return torch.tensor(np.array(rows))


class GAIL(Extension):
    def __init__(self, model, run, episodes=20):
        super().__init__()
        self.expert = expert_transitions(run, episodes)
        self.mean, self.std = self.expert.mean(0), self.expert.std(0)
        self.judge = nn.Sequential(nn.Linear(self.expert.shape[1], 64), nn.Tanh(), nn.Linear(64, 1))

    def logit(self, transitions):
        """Above 0 for what looks like the expert's."""
        return self.judge((transitions - self.mean) / self.std).squeeze(-1)

    def reward(self, batch):
        # The logit itself, as in AIRL: the paper's softplus of it is flat where the agent is still poor.
        return self.logit(torch.cat([batch.obs, batch.next_obs], -1))

    def phases(self):
        optimizer = torch.optim.Adam(self.judge.parameters(), 3e-3)
        return [Phase("judge", self.judge_loss, optimizer, keep=8, updates=16, steps=256)]

    def judge_loss(self, model, batch):
        own = torch.cat([batch.obs, batch.next_obs], -1)
        shown = self.expert[torch.randint(len(self.expert), own.shape[:2])]
        return {"agent": softplus(self.logit(own)).mean(), "expert": softplus(-self.logit(shown)).mean()}


if __name__ == "__main__":
    settings = {"env_name": "Pendulum-v1", "preset": "control", "gamma": 0.9, "lr": 1e-3}
    teacher = train_fn(**settings, interacts_total=100_000)
    # The logs still show the task's own return, which the agent never sees.
    train_fn(**settings, interacts_total=200_000, extension=partial(GAIL, run=teacher.log_dir))
