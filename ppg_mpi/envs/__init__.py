"""Environments of many libraries behind one protocol, `VecEnv`.

Importing this needs neither torch nor MPI.
"""

from ppg_mpi.envs.actions import ActionSpec
from ppg_mpi.envs.games import GAMES, check_procgen_settings, is_procgen
from ppg_mpi.envs.make import make_envs
from ppg_mpi.envs.observations import ObservationSpec
from ppg_mpi.envs.protocol import Masked, Replayable, Step, VecEnv
from ppg_mpi.envs.scores import normalized_score
from ppg_mpi.envs.task_lists import canonical_name

__all__ = [
    "GAMES",
    "ActionSpec",
    "Masked",
    "ObservationSpec",
    "Replayable",
    "Step",
    "VecEnv",
    "canonical_name",
    "check_procgen_settings",
    "is_procgen",
    "make_envs",
    "normalized_score",
]
