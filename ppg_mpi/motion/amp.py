"""Adversarial motion priors (Peng et al., arXiv 2104.02180), for the mimic task with style=amp.

A discriminator learns to tell the clips' state transitions from the policy's, and the policy is rewarded for
fooling it. The task sends both kinds of transition in the channels that styled.py describes.
"""

import torch
from torch import Tensor, nn

from ppg_mpi.config.values import read_value
from ppg_mpi.data.batch import Batch
from ppg_mpi.errors import InputError
from ppg_mpi.models.phasic import PhasicValueModel, required
from ppg_mpi.training.extension import Extension, Phase

CHANNELS = {"style", "example", "hint"}
# A floor on the standard deviation that normalises the discriminator's input. Without it, the slightest
# tremor of a joint that the clips never move would give the policy's motion away.
MIN_STD = 0.1


class AMP(Extension):
    """An extension that trains a discriminator and mixes its style reward into the task's reward.

    An argument that is left out takes the value of the class attribute, which a subclass may override.

    Args:
        model: The policy and value model.
        style_weight: The style reward's share of the reward, from 0 to 1. The rest is the task's reward.
        gradient_penalty: The weight of the penalty on the discriminator's gradient at the clips' states.
        lead_in_iterations: For this many iterations, a new policy is also trained to copy the actions in the
            `hint` channel, so that it starts close to the clips.
    """

    style_weight = 0.5
    gradient_penalty = 5.0
    lead_in_iterations = 25
    # Statistics that normalise the discriminator's input, (3, features): the number of rollouts, and the sums
    # over rollouts of the reference examples' mean and mean square.
    moments: Tensor

    def __init__(
        self,
        model: PhasicValueModel,
        style_weight: float | None = None,
        gradient_penalty: float | None = None,
        lead_in_iterations: int | None = None,
    ) -> None:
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
        # The number of rollouts seen. The `moments` buffer has it too, but reading that would wait for the
        # GPU.
        self.rollouts = 0
        # Stay in eval mode: in training mode, every update would wait for the GPU to check if the `moments`
        # buffer changed.
        self.eval()

    def reward(self, batch: Batch) -> Tensor:
        """Return the rollout's reward mixed with the style reward, and update the input normalisation."""
        self.rollouts += 1
        shown = batch.channels["example"].flatten(0, 1)
        self.moments += torch.stack([torch.ones_like(shown[0]), shown.mean(0), shown.square().mean(0)])
        score = self.discriminator(self._standardized(batch.channels["style"])).squeeze(-1)
        style = (1 - (score - 1).square() / 4).clamp(min=0) * ~required(batch.terminated)
        return torch.lerp(required(batch.reward), style, self.style_weight)

    def phases(self) -> list[Phase]:
        """Return the discriminator's training phase and the lead-in's behaviour-cloning phase."""
        # Use fused Adam, because unfused Adam reads its step count back from a tensor at every update.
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
        # Clone the hint actions only in a new policy's first iterations: cloning would undo what a policy
        # loaded with `init_from` has learned.
        if not self.policy_is_new or self.rollouts > self.lead_in_iterations:
            return {"error": hint.new_zeros(())}
        means, _log_stds = required(model.run(batch, {"policy"}).policy).chunk(2, -1)
        return {"error": nn.functional.mse_loss(means, hint)}

    def _standardized(self, pairs: Tensor) -> Tensor:
        mean, square = self.moments[1:] / self.moments[0]
        return (pairs - mean) / (square - mean.square()).clamp(min=MIN_STD**2).sqrt()
