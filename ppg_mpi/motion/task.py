"""Builds the task that the options select: tracking clips, imitating their style, or following commands."""

from ppg_mpi.envs.mimic.options import Options
from ppg_mpi.motion.episodes import Characters
from ppg_mpi.motion.locomotion import Locomotion
from ppg_mpi.motion.styled import Styled
from ppg_mpi.motion.tracking import Tracking


def make_characters(options: Options, num_envs: int, seed: int) -> Characters:
    """Return a batch of `num_envs` environments of the selected task."""
    if options.goal == "velocity":
        return Locomotion(options, num_envs, seed)
    if options.style == "amp":
        return Styled(options, num_envs, seed)
    return Tracking(options, num_envs, seed)
