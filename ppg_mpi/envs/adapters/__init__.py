"""What each library's batched environments mean, with one adapter for each."""

from typing import Any

from ppg_mpi.envs.adapters.base import Adapter
from ppg_mpi.envs.adapters.isaac_lab import FromIsaacLab
from ppg_mpi.envs.adapters.maniskill import FromManiSkill
from ppg_mpi.envs.adapters.pufferlib import FromPufferLib
from ppg_mpi.envs.adapters.rsl_rl import FromRslRl


def adapter_for(env: Any, version: int) -> Adapter:
    """The choice goes by the interface and not by the class, since many simulators imitate a library."""
    for kind in (FromRslRl, FromManiSkill, FromPufferLib, FromIsaacLab):
        if kind.suits(env):
            return kind(env, version)
    return Adapter(env, version)
