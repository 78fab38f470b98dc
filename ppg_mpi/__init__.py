"""Phasic Policy Gradient and PPO under MPI. Only the names exported here are public."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ppg_mpi.config import Config as Config
    from ppg_mpi.errors import Stop as Stop
    from ppg_mpi.evaluation.policy import load_policy as load_policy
    from ppg_mpi.job.launch import train_fn as train_fn
    from ppg_mpi.job.trainer import Trainer as Trainer
    from ppg_mpi.models.impala import ImpalaEncoder as ImpalaEncoder
    from ppg_mpi.models.phasic import PhasicValueModel as PhasicValueModel
    from ppg_mpi.ops.vtrace import vtrace_loss as vtrace_loss
    from ppg_mpi.parallel.solver import DesyncError as DesyncError
    from ppg_mpi.parallel.solver import MPISolver as MPISolver
    from ppg_mpi.runs.demonstrations import read_demonstrations as read_demonstrations
    from ppg_mpi.training.ddppo import DDPPO as DDPPO
    from ppg_mpi.training.extension import Extension as Extension
    from ppg_mpi.training.extension import Phase as Phase

# The module that defines each public name. A name is imported at first use, so that importing MPISolver does
# not import the environments, and plotting does not import torch.
_MODULE_OF = {
    "Config": "config",
    "DDPPO": "training.ddppo",
    "DesyncError": "parallel.solver",
    "Extension": "training.extension",
    "ImpalaEncoder": "models.impala",
    "MPISolver": "parallel.solver",
    "Phase": "training.extension",
    "PhasicValueModel": "models.phasic",
    "Stop": "errors",
    "Trainer": "job.trainer",
    "load_policy": "evaluation.policy",
    "read_demonstrations": "runs.demonstrations",
    "train_fn": "job.launch",
    "vtrace_loss": "ops.vtrace",
}
__all__ = list(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_MODULE_OF})
