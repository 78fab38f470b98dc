"""Adapters, which present each library's batched environments through one interface."""

from typing import Any

from ppg_mpi.envs.adapters.base import Adapter
from ppg_mpi.envs.adapters.isaac_lab import FromIsaacLab
from ppg_mpi.envs.adapters.maniskill import FromManiSkill
from ppg_mpi.envs.adapters.pufferlib import FromPufferLib
from ppg_mpi.envs.adapters.rsl_rl import FromRslRl


def adapter_for(env: Any, version: int) -> Adapter:
    """Return the adapter for a batched environment.

    The choice depends on the environment's attributes and not on its class, because many simulators imitate a
    library's interface without inheriting from it.

    Args:
        env: What the user's `vec_env_fn` returned.
        version: The run's `env_version`.
    """
    for kind in (FromRslRl, FromManiSkill, FromPufferLib, FromIsaacLab):
        if kind.suits(env):
            return kind(env, version)
    return Adapter(env, version)
