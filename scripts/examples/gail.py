"""Generative adversarial imitation (Ho and Ermon, arXiv 1606.03476): learn from episodes, with no reward.

A discriminator learns to tell an expert's transitions from the agent's, and the agent earns what fools it.

    python scripts/examples/gail.py
"""

import subprocess
import sys
from functools import partial

import numpy as np
import torch
from torch import nn
from torch.nn.functional import softplus

from ppg_mpi import Extension, Phase, read_demonstrations, train_fn


class GAIL(Extension):
    def __init__(self, model, demonstrations):
        """`demonstrations` is an .npz from `eval --record`, or a Minari data set's id."""
        super().__init__()
        episodes = [episode.observations for episode in read_demonstrations(demonstrations)]
        # Each row is an observation beside the next.
        self.expert = torch.tensor(np.vstack([np.hstack([obs[:-1], obs[1:]]) for obs in episodes])).float()
        self.mean = self.expert.mean(0)
        self.std = self.expert.std(0)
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
    recording = teacher.log_dir / "episodes.npz"
    play = ["eval", teacher.log_dir, "--episodes=20", "--deterministic", f"--record={recording}"]
    subprocess.run([sys.executable, "-m", "ppg_mpi", *play], check=True)
    # The logs still show the task's own return, which the agent never sees.
    train_fn(**settings, interacts_total=200_000, extension=partial(GAIL, demonstrations=recording))
