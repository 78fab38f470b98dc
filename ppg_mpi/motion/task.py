"""The imitation task, in the style that its options name."""

from ppg_mpi.envs.mimic.options import Options
from ppg_mpi.motion.episodes import Characters
from ppg_mpi.motion.styled import Styled
from ppg_mpi.motion.tracking import Tracking


def make_characters(options: Options, num_envs: int, seed: int) -> Characters:
    return (Styled if options.style == "amp" else Tracking)(options, num_envs, seed)
