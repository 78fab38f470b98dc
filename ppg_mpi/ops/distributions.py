"""Action distributions, as functions of the policy's output `params`, of shape (N, P).

Any leading axes, such as (sequence, time), may take the place of N. Sampling takes its noise as an argument,
so that each worker can use its own random stream. All distributions have the methods that Categorical
documents.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

# IMPOSSIBLE is the logit of an illegal action. It gives a probability of 0 but is finite, so that the
# action's term in the entropy is 0 and not NaN.
IMPOSSIBLE = -1e30


@dataclass(frozen=True)
class Categorical:
    """One choice among `size`. The params are (N, size) logits, and the actions are (N,) int64."""

    size: int

    def noise(self, rng: np.random.Generator, *shape: int) -> np.ndarray:
        """Draw the noise that `sample` needs, with `shape` as its leading axes."""
        return rng.gumbel(size=(*shape, self.size)).astype(np.float32)

    def sample(self, params: Tensor, noise: Tensor) -> Tensor:
        """Return random actions, which depend only on the params and the noise."""
        return self.mode(params + noise)

    def mode(self, params: Tensor) -> Tensor:
        """Return the most likely actions."""
        return params.argmax(-1)

    def log_prob(self, params: Tensor, action: Tensor) -> Tensor:
        """Return the (N,) log-probabilities of the actions."""
        return params.log_softmax(-1).gather(-1, action.unsqueeze(-1)).squeeze(-1)

    def log_prob_and_entropy(self, params: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (N,) log-probabilities of the actions and the (N,) entropies of the distributions."""
        log_probs = params.log_softmax(-1).clamp(min=IMPOSSIBLE)
        return log_probs.gather(-1, action.unsqueeze(-1)).squeeze(-1), -(log_probs.exp() * log_probs).sum(-1)

    def kl(self, old: Tensor, new: Tensor) -> Tensor:
        """Return the (N,) divergences KL(old || new) between two sets of params."""
        old, new = (logits.log_softmax(-1).clamp(min=IMPOSSIBLE) for logits in (old, new))
        return (old.exp() * (old - new)).sum(-1)


@dataclass(frozen=True)
class MultiCategorical:
    """K independent choices. The params are their concatenated logits, and the actions are (N, K) int64."""

    sizes: tuple[int, ...]

    @property
    def size(self) -> int:
        return sum(self.sizes)

    def noise(self, rng: np.random.Generator, *shape: int) -> np.ndarray:
        return Categorical(self.size).noise(rng, *shape)

    def sample(self, params: Tensor, noise: Tensor) -> Tensor:
        return self.mode(params + noise)

    def mode(self, params: Tensor) -> Tensor:
        return self._table(params).argmax(-1)

    def log_prob(self, params: Tensor, action: Tensor) -> Tensor:
        return Categorical(max(self.sizes)).log_prob(self._table(params), action).sum(-1)

    def log_prob_and_entropy(self, params: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        log_prob, entropy = Categorical(max(self.sizes)).log_prob_and_entropy(self._table(params), action)
        return log_prob.sum(-1), entropy.sum(-1)

    def kl(self, old: Tensor, new: Tensor) -> Tensor:
        return Categorical(max(self.sizes)).kl(self._table(old), self._table(new)).sum(-1)

    def _table(self, params: Tensor) -> Tensor:
        """Arrange the logits as (N, K, largest size), and pad the shorter choices with impossible actions."""
        widest = max(self.sizes)
        rows = params.split(list(self.sizes), -1)
        padded = [torch.nn.functional.pad(row, (0, widest - row.shape[-1]), value=IMPOSSIBLE) for row in rows]
        return torch.stack(padded, -2)


@dataclass(frozen=True)
class DiagonalGaussian:
    """Independent Gaussians, whose actions are (N, size) float32.

    The params are `size` means, followed by `size` log standard deviations.
    """

    size: int

    def noise(self, rng: np.random.Generator, *shape: int) -> np.ndarray:
        return rng.standard_normal((*shape, self.size), dtype=np.float32)

    def sample(self, params: Tensor, noise: Tensor) -> Tensor:
        mean, log_std = params.chunk(2, -1)
        return torch.addcmul(mean, log_std.exp(), noise)

    def mode(self, params: Tensor) -> Tensor:
        return params[..., : self.size]

    def log_prob(self, params: Tensor, action: Tensor) -> Tensor:
        return self.log_prob_and_entropy(params, action)[0]

    def log_prob_and_entropy(self, params: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = params.chunk(2, -1)
        log_scale = log_std.sum(-1) + 0.5 * self.size * math.log(2 * math.pi)
        distance = ((action - mean) / log_std.exp()).square().sum(-1)
        return -0.5 * distance - log_scale, log_scale + 0.5 * self.size

    def kl(self, old: Tensor, new: Tensor) -> Tensor:
        old_mean, old_log_std = old.chunk(2, -1)
        mean, log_std = new.chunk(2, -1)
        log_ratio = old_log_std - log_std
        distance = ((old_mean - mean) / log_std.exp()).square()
        return (0.5 * ((2 * log_ratio).exp() + distance - 1) - log_ratio).sum(-1)


@dataclass(frozen=True)
class Mixed:
    """Discrete choices together with continuous actions, all independent.

    The discrete part comes first, both in the params and in the actions. The actions are float32.
    """

    choices: MultiCategorical
    numbers: DiagonalGaussian

    @property
    def size(self) -> int:
        return self.choices.size + self.numbers.size

    def noise(self, rng: np.random.Generator, *shape: int) -> np.ndarray:
        return np.concatenate([self.choices.noise(rng, *shape), self.numbers.noise(rng, *shape)], -1)

    def sample(self, params: Tensor, noise: Tensor) -> Tensor:
        logits, normal = self._split(params)
        gumbel, unit = self._split(noise)
        return torch.cat([self.choices.sample(logits, gumbel), self.numbers.sample(normal, unit)], -1)

    def mode(self, params: Tensor) -> Tensor:
        logits, normal = self._split(params)
        return torch.cat([self.choices.mode(logits), self.numbers.mode(normal)], -1)

    def log_prob(self, params: Tensor, action: Tensor) -> Tensor:
        return self.log_prob_and_entropy(params, action)[0]

    def log_prob_and_entropy(self, params: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        logits, normal = self._split(params)
        indices, values = action.tensor_split([len(self.choices.sizes)], -1)
        first = self.choices.log_prob_and_entropy(logits, indices.long())
        second = self.numbers.log_prob_and_entropy(normal, values)
        return first[0] + second[0], first[1] + second[1]

    def kl(self, old: Tensor, new: Tensor) -> Tensor:
        old_logits, old_normal = self._split(old)
        logits, normal = self._split(new)
        return self.choices.kl(old_logits, logits) + self.numbers.kl(old_normal, normal)

    def _split(self, tensor: Tensor) -> tuple[Tensor, ...]:
        return tensor.tensor_split([self.choices.size], -1)


Distribution = Categorical | MultiCategorical | DiagonalGaussian | Mixed
