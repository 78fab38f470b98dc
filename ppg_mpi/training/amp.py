"""Adversarial motion priors (Peng et al., arXiv 2104.02180), for the mimic task with style=amp.

A discriminator learns to tell two successive states of the clips from two of the policy's, and the policy
earns what fools it. Both kinds come in the observation's last parts, as motion/styled.py describes.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ppg_mpi.data.batch import Batch
from ppg_mpi.training.extension import Extension, Phase

LEAST_SPREAD = 0.1  # Otherwise a joint that the clips hold still would give the policy away by any tremor.


class AMP(Extension):
    style_weight = 0.5  # The rest of the reward is the goal's.
    gradient_penalty = 5.0
    lead_in_iterations = 25  # In these the policy also copies the hints, so that it starts near the clips.
    # The count, the sum and the sum of squares of each rollout's mean example.
    moments: Tensor
    is_new: Tensor  # A policy from `init_from` is not, and copying the hints would undo what it has learned.

    def __init__(self, model: Any) -> None:
        self._first, self._actions = len(model.policy_columns), len(model.log_std)
        size = self._size = (len(model.normalizer.mean) - self._first - self._actions) // 3
        self.discriminator = nn.Sequential(
            nn.Linear(2 * size, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 1)
        )
        self.policy = nn.ModuleDict({"encoder": model.policy_encoder, "head": model.policy_head})
        self.register_buffer("moments", torch.zeros(3, 2 * size))
        self.register_buffer("is_new", torch.ones(()))

    def reward(self, batch: Batch) -> Tensor:
        if not self.moments[0, 0]:
            self.is_new.fill_(not self.policy.get_parameter("head.bias").any())  # A new head has no bias.
        shown = self._examples(batch).flatten(0, 1)
        self.moments += torch.stack([torch.ones_like(shown[0]), shown.mean(0), shown.square().mean(0)])
        score = self.discriminator(self._standardized(self._own(batch))).squeeze(-1)
        style = (1 - (score - 1).square() / 4).clamp(min=0) * ~batch.terminated
        return torch.lerp(batch.reward, style, self.style_weight)

    def phases(self) -> list[Phase]:
        judging = torch.optim.Adam(self.discriminator.parameters(), 3e-4)
        copying = torch.optim.Adam(self.policy.parameters(), 2e-3)
        return [
            Phase("style", self._discriminator_loss, judging, keep=8, updates=4),
            Phase("lead-in", self._lead_in_loss, copying, updates=16, steps=128),
        ]

    def _discriminator_loss(self, model: Any, batch: Batch) -> dict[str, Tensor]:
        shown = self._standardized(self._examples(batch)).requires_grad_()
        on_clips, on_policy = map(self.discriminator, (shown, self._standardized(self._own(batch))))
        (slope,) = torch.autograd.grad(on_clips.sum(), shown, create_graph=True)
        return {
            "clips": (on_clips - 1).square().mean() / 2,
            "policy": (on_policy + 1).square().mean() / 2,
            "penalty": self.gradient_penalty * slope.square().sum(-1).mean(),
        }

    def _lead_in_loss(self, model: Any, batch: Batch) -> dict[str, Tensor]:
        if not self.is_new or self.moments[0, 0] > self.lead_in_iterations:
            return {"error": torch.zeros(())}
        means = model.run(batch, {"policy"}).policy[..., : self._actions]
        return {"error": nn.functional.mse_loss(means, batch.obs[..., -self._actions :])}

    def _own(self, batch: Batch) -> Tensor:
        columns = slice(self._first, self._first + self._size)
        return torch.cat([batch.obs[..., columns], batch.next_obs[..., columns]], -1)

    def _examples(self, batch: Batch) -> Tensor:
        return batch.obs[..., self._first + self._size : -self._actions]

    def _standardized(self, pairs: Tensor) -> Tensor:
        mean, square = self.moments[1:] / self.moments[0]
        return (pairs - mean) / (square - mean.square()).clamp(min=LEAST_SPREAD**2).sqrt()
