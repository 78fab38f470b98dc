"""A rank's memory: whether a run fits, where its old frames lie, and the allocator."""

import ctypes
import itertools
import math
import platform
import resource
import sys
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from ppg_mpi.config import Config
from ppg_mpi.envs import ObservationSpec, Replayable, VecEnv
from ppg_mpi.errors import InputError

# Actions, rewards, values, advantages and the old policy's output.
OTHER_BYTES_PER_STEP = 128
SAVED_STATE_BYTES = 16_000
PROCGEN_GAME_BYTES = 800_000
EVAL_EPISODE_BYTES = 1_000
# Buffers, and one micro-batch's activations at the default sizes.
WORKING_BYTES = 500_000_000
# The share of free memory that `auto` spends on frames. Rendering them again costs a CPU run a few per cent,
# but would leave a GPU waiting.
SHARE_FOR_FRAMES = {"cpu": 0.25, "cuda": 0.8}
GPU_FRAMES = 2048  # The most in one pass through the model.
# On a GPU, graphs keep one pass's activations for good, and passes without a gradient need about half again.
GPU_PASSES = 1.5
GPU_WORKING_BYTES = 2_000_000_000  # Minibatches, and the workspaces of cuDNN and cuBLAS.


@dataclass(frozen=True)
class MemoryPlan:
    frames: str  # Where the observations that later phases read lie: "device", "host" or "replay".
    needed: int  # bytes a rank, on top of what it holds at the start
    available: int


def plan_memory(
    config: Config,
    envs: VecEnv,
    local_workers: int,
    device: str,
    available: int,
    keep: int = 0,
    device_bytes: int = 0,
) -> MemoryPlan:
    """`keep` is how many iterations an extension's phases look back. `device_bytes` is a rank's share of a
    GPU's memory.
    """
    replayable = isinstance(envs, Replayable)
    if config.aux_store == "replay" and (config.has_aux_phase or keep) and not replayable:
        raise InputError(
            f"aux_store=replay needs saved states, which {config.env_name} lacks. Set aux_store=auto."
        )
    spec = envs.observation_spec
    steps = config.num_envs * config.nstep
    frames = steps * math.prod(spec.shape) * np.dtype(spec.dtype).itemsize
    rest = steps * OTHER_BYTES_PER_STEP + replayable * config.num_envs * SAVED_STATE_BYTES
    rest += 4 * steps * sum(envs.action_spec.sizes) if config.last_action else 0
    if config.recurrent != "none":  # Up to four vectors, wherever a sequence can begin.
        rest += (
            16
            * config.recurrent_size
            * steps
            // math.gcd(config.shuffled_length, config.nstep // config.aux_spans or 1)
        )
    iterations = math.ceil(config.interacts_total / (steps * (config.workers or 1)))
    stored = min(max(config.n_pi * config.has_aux_phase, keep, config.replay_rollouts), iterations)
    if keep:  # Then a rollout is kept whole, with the behaviour policy and the episodes' last observations.
        rest += (
            steps * 8 * (sum(envs.action_spec.choices) + 2 * envs.action_spec.numbers)
            + frames // config.nstep
            + frames * (not replayable)
        )
    waiting = config.staleness + 1
    model = _model_bytes(config, envs)
    games = replayable * local_workers * config.num_envs * PROCGEN_GAME_BYTES
    scores = config.eval_episodes * EVAL_EPISODE_BYTES if config.eval_every else 0
    without_frames = (
        WORKING_BYTES + model + games + scores + local_workers * (waiting * (frames + rest) + stored * rest)
    )
    with_frames = without_frames + local_workers * stored * frames

    copies = 2 if keep and not replayable else 1  # A Phase keeps the final observations too.
    on_device = model + local_workers * (stored + waiting) * (copies * frames + rest)
    fits_a_gpu = device != "cpu" and on_device <= _room_on_a_gpu(config, spec, device_bytes)
    roomy = fits_a_gpu or with_frames <= SHARE_FOR_FRAMES[device] * available
    keep_frames = not replayable or config.aux_store == "memory" or (config.aux_store == "auto" and roomy)
    # Frames that cannot be rendered again pass through the host, on their way into a checkpoint.
    needed = with_frames if keep_frames and not (fits_a_gpu and replayable) else without_frames
    if needed > available:
        fix = "Lower num_envs, nstep, n_pi or staleness, or spread the ranks over more hosts"
        if model > needed / 2:
            fix = "The model takes most of it: lower hidden_sizes, chans, outsize or recurrent_size"
        elif keep >= stored > 1 and not (replayable and without_frames <= available):
            fix = f"Lower the keep={keep:,} of the extension's Phase"
        elif scores > needed / 2:
            fix = "Lower eval_episodes"
        elif replayable and without_frames <= available:
            fix = f"Set aux_store=replay, which needs {gigabytes(without_frames)}"
        raise InputError(
            f"This run needs about {gigabytes(needed)} a rank, and {gigabytes(available)} is free. {fix}."
        )
    if not keep_frames:
        return MemoryPlan("replay", needed, available)
    return MemoryPlan("device" if device == "cpu" or fits_a_gpu else "host", needed, available)


def _room_on_a_gpu(config: Config, spec: ObservationSpec, device_bytes: int) -> float:
    """The bytes that passes through the model leave free."""
    frames = config.micro_batch or frames_that_fit(config, spec, device_bytes, GPU_FRAMES)
    return device_bytes - GPU_WORKING_BYTES - GPU_PASSES * frames * _activation_bytes(config, spec)


def _model_bytes(config: Config, envs: VecEnv) -> int:
    """Of the weights, and all that training keeps for each."""
    from ppg_mpi.models.build import count_weights  # Not before it is needed, since it imports torch.

    learners = (
        1 + (config.n_epoch_pi != config.n_epoch_vf) + config.has_aux_phase + bool(config.replay_rollouts)
    )
    # In float32 copies. A learner has a flat gradient (1), its float64 sum (2), and two moments with their
    # snapshot (4). The model has its gradient and its snapshot; so, but for the gradient, have the EWMA and
    # the old policy.
    copies = 7 * learners + 3 + 2 * (config.kl_ewma_decay is not None) + 2 * config.has_aux_phase
    return 4 * copies * count_weights(config, envs.observation_spec, envs.action_spec)


def frames_that_fit(config: Config, spec: ObservationSpec, device_bytes: int, most: int) -> int:
    """How many steps a pass in plain torch can take, if its activations get half of the device's memory."""
    return max(1, min(most, device_bytes // 2 // max(1, _activation_bytes(config, spec))))


def _activation_bytes(config: Config, spec: ObservationSpec) -> int:
    """Of one step's images, in a pass with a gradient."""
    numbers = 0
    for image in _images(spec):
        height, width, channels = image.shape
        numbers += 2 * height * width * channels
        positions = height * width / config.stride**2
        for wider, blocks in _stacks(config):
            # The entry's output and its gradient; then, on a quarter of the positions, the pool's output, its
            # int64 indices, and three maps for each block.
            numbers += math.ceil(positions * wider * (2 + (3 + 3 * blocks) / 4))
            positions /= 4
    return 4 * numbers * (1 + (config.arch == "dual"))


def _images(spec: ObservationSpec) -> list[ObservationSpec]:
    return [part.image for part in spec.parts if part.image] or [spec] * (spec.kind == "image")


def _stacks(config: Config) -> Iterable[tuple[int, int]]:
    """Each one's channels and blocks."""
    return zip(config.chans, config.blocks or itertools.repeat(2), strict=False)


def keep_freed_memory() -> None:
    """Have glibc reuse what one micro-batch frees. By default the next faults in every page afresh."""
    if platform.libc_ver()[0] == "glibc":
        # From malloc.h.
        trim_threshold = -1
        mmap_threshold = -3
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 256 * 2**20)
        mallopt(mmap_threshold, 32 * 2**20)


def gigabytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB"


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
