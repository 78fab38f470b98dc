"""Action distributions, as functions of the policy's output `params`, of shape (N, P).

Sampling takes its noise as an argument, so that each worker can bring its own random stream.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Categorical:
    """One choice among `size`. Params are logits; an action is (N,) int64."""

    size: int

    def noise(self, rng: np.random.Generator, *shape: int) -> np.ndarray:
        return rng.gumbel(size=(*shape, self.size)).astype(np.float32)

    def sample(self, params: Tensor, noise: Tensor) -> Tensor:
        return self.mode(params + noise)

    def mode(self, params: Tensor) -> Tensor:
        return params.argmax(-1)

    def log_prob(self, params: Tensor, action: Tensor) -> Tensor:
        return params.log_softmax(-1).gather(-1, action.unsqueeze(-1)).squeeze(-1)

    def log_prob_and_entropy(self, params: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        log_probs = params.log_softmax(-1)
        return log_probs.gather(-1, action.unsqueeze(-1)).squeeze(-1), -(log_probs.exp() * log_probs).sum(-1)

    def kl(self, old: Tensor, new: Tensor) -> Tensor:
        """KL(old || new), of shape (N,)."""
        old = old.log_softmax(-1)
        return (old.exp() * (old - new.log_softmax(-1))).sum(-1)


@dataclass(frozen=True)
class MultiCategorical:
    """Independent choices. Params are their logits side by side; an action is (N, K) int64."""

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
        """Logits as (N, K, widest). The padding has probability 0, yet is finite, so 0 x log 0 stays 0."""
        widest = max(self.sizes)
        rows = params.split(list(self.sizes), -1)
        padded = [torch.nn.functional.pad(row, (0, widest - row.shape[-1]), value=-1e30) for row in rows]
        return torch.stack(padded, -2)


@dataclass(frozen=True)
class DiagonalGaussian:
    """Params are `size` means, then `size` log standard deviations; an action is (N, size) float32."""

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
        (old_mean, old_log_std), (mean, log_std) = old.chunk(2, -1), new.chunk(2, -1)
        log_ratio = old_log_std - log_std
        distance = ((old_mean - mean) / log_std.exp()).square()
        return (0.5 * ((2 * log_ratio).exp() + distance - 1) - log_ratio).sum(-1)


Distribution = Categorical | MultiCategorical | DiagonalGaussian
