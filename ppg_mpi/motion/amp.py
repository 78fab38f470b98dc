"""Adversarial motion priors (Peng et al., arXiv 2104.02180), for the mimic task with style=amp.

A discriminator learns to tell two successive states of the clips from two of the policy's, and the policy
earns what fools it. Both kinds come in the task's channels, which styled.py describes.
"""

import torch
from torch import Tensor, nn

from ppg_mpi.config.values import read_value
from ppg_mpi.data.batch import Batch
from ppg_mpi.errors import InputError
from ppg_mpi.models.phasic import PhasicValueModel, required
from ppg_mpi.training.extension import Extension, Phase

CHANNELS = {"style", "example", "hint"}
LEAST_SPREAD = 0.1  # Otherwise a joint that the clips hold still would give the policy away by any tremor.


class AMP(Extension):
    style_weight = 0.5  # The rest of the reward is the goal's.
    gradient_penalty = 5.0
    lead_in_iterations = 25  # In these the policy also copies the hints, so that it starts near the clips.
    # The count, the sum and the sum of squares of each rollout's mean example.
    moments: Tensor

    def __init__(
        self,
        model: PhasicValueModel,
        style_weight: float | None = None,
        gradient_penalty: float | None = None,
        lead_in_iterations: int | None = None,
    ) -> None:
        """An option that is left out has its class's value, which a subclass may change."""
        if style_weight is not None:
            self.style_weight = read_value("style_weight", style_weight, float, ge=0, le=1)
        if gradient_penalty is not None:
            self.gradient_penalty = read_value("gradient_penalty", gradient_penalty, float, ge=0)
        if lead_in_iterations is not None:
            self.lead_in_iterations = read_value("lead_in_iterations", lead_in_iterations, int, ge=0)
        if not model.channel_sizes.keys() >= CHANNELS:
            raise InputError(
                "AMP needs the channels style, example and hint, which this task does not send. "
                "Use the amp preset, and leave its env_name=mimic and style=amp as they are."
            )
        size = model.channel_sizes["style"]
        self.discriminator = nn.Sequential(
            nn.Linear(size, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 1)
        )
        self.policy = nn.ModuleDict({"encoder": model.policy_encoder, "head": model.policy_head})
        self.register_buffer("moments", torch.zeros(3, size))
        self.rollouts = 0  # `moments` counts them too, but reading a tensor would wait for the device.
        self.eval()  # In training mode, each update would wait to see whether `moments` has changed.

    def reward(self, batch: Batch) -> Tensor:
        self.rollouts += 1
        shown = batch.channels["example"].flatten(0, 1)
        self.moments += torch.stack([torch.ones_like(shown[0]), shown.mean(0), shown.square().mean(0)])
        score = self.discriminator(self._standardized(batch.channels["style"])).squeeze(-1)
        style = (1 - (score - 1).square() / 4).clamp(min=0) * ~required(batch.terminated)
        return torch.lerp(required(batch.reward), style, self.style_weight)

    def phases(self) -> list[Phase]:
        # Unless it is fused, torch's Adam reads its step count from a tensor.
        judging = torch.optim.Adam(self.discriminator.parameters(), 3e-4, fused=True)
        copying = torch.optim.Adam(self.policy.parameters(), 2e-3, fused=True)
        return [
            Phase("style", self._discriminator_loss, judging, keep=8, updates=4),
            Phase("lead-in", self._lead_in_loss, copying, updates=16, steps=128),
        ]

    def _discriminator_loss(self, model: PhasicValueModel, batch: Batch) -> dict[str, Tensor]:
        shown = self._standardized(batch.channels["example"]).requires_grad_()
        on_clips = self.discriminator(shown)
        on_policy = self.discriminator(self._standardized(batch.channels["style"]))
        (slope,) = torch.autograd.grad(on_clips.sum(), shown, create_graph=True)
        return {
            "clips": (on_clips - 1).square().mean() / 2,
            "policy": (on_policy + 1).square().mean() / 2,
            "penalty": self.gradient_penalty * slope.square().sum(-1).mean(),
        }

    def _lead_in_loss(self, model: PhasicValueModel, batch: Batch) -> dict[str, Tensor]:
        hint = batch.channels["hint"]
        # Copying the hints would undo what a policy from `init_from` has learned.
        if not self.policy_is_new or self.rollouts > self.lead_in_iterations:
            return {"error": hint.new_zeros(())}
        means, _log_stds = required(model.run(batch, {"policy"}).policy).chunk(2, -1)
        return {"error": nn.functional.mse_loss(means, hint)}

    def _standardized(self, pairs: Tensor) -> Tensor:
        mean, square = self.moments[1:] / self.moments[0]
        return (pairs - mean) / (square - mean.square()).clamp(min=LEAST_SPREAD**2).sqrt()
