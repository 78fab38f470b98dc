"""An extension that only gives the model first weights like those of OpenAI's baselines."""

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
