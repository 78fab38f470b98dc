"""Deciding whether `device=auto` should train on the CPU although a GPU is present."""

from ppg_mpi.config import Config
from ppg_mpi.envs import VecEnv
from ppg_mpi.models.build import count_weights, encoder_name

# An MLP trains on the CPU if its weight count times the steps in one update is at most MOST_WORK_FOR_A_CPU.
# One core then updates it in a few milliseconds, and is expected to act faster than a round trip to a GPU.
# The limit has not been tuned on a GPU.
MOST_WORK_FOR_A_CPU = 10**8


def suits_the_cpu(config: Config, envs: VecEnv) -> bool:
    """Return True for a small MLP whose environments run on the CPU, unless a setting calls for a GPU."""
    simulator_device = getattr(envs, "device", None)
    if simulator_device is not None and simulator_device.type != "cpu":
        return False
    if config.device != "auto" or config.precision != "float32" or config.backend == "nccl":
        return False
    # A run with an extension is never judged small enough for the CPU, since its networks may be of any size.
    if config.extension or encoder_name(config, envs.observation_spec) != "mlp":
        return False
    steps = (config.workers or 1) * envs.num_envs * config.nstep / config.nminibatch
    return steps * count_weights(config, envs.observation_spec, envs.action_spec) <= MOST_WORK_FOR_A_CPU
