"""The task that the options name: to track clips, to move in their style, or to follow commands."""

from ppg_mpi.envs.mimic.options import Options
from ppg_mpi.motion.episodes import Characters
from ppg_mpi.motion.locomotion import Locomotion
from ppg_mpi.motion.styled import Styled
from ppg_mpi.motion.tracking import Tracking


def make_characters(options: Options, num_envs: int, seed: int) -> Characters:
    if options.goal == "velocity":
        return Locomotion(options, num_envs, seed)
    return (Styled if options.style == "amp" else Tracking)(options, num_envs, seed)
