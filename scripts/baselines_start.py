"""How OpenAI's baselines begin a run, where no flag covers it: their first weights, and TensorFlow's Adam."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from ppg_mpi import Extension
from ppg_mpi.models.init import normed


class BaselinesStart(Extension):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        for layer in model.policy_encoder.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                torch.nn.init.xavier_uniform_(layer.weight)
        normed(model.value_head, 1.0)
        normed(model.policy_head, 0.01)


class TensorFlowAdam(torch.optim.Adam):
    """TensorFlow adds epsilon before the bias correction, which is like 32 times as much of it in the
    first update, and twice as much in the 290th."""

    def __init__(self, weights: Iterable[nn.Parameter], lr: float) -> None:
        super().__init__(weights, lr)
        self.updates = 0

    def step(self, closure: Any = None) -> Any:
        self.updates += 1
        for group in self.param_groups:
            group["eps"] = 1e-5 / math.sqrt(1 - group["betas"][1] ** self.updates)
        return super().step(closure)
