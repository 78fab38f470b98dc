"""Planning a rank's memory: whether a run fits, and where the observations of past rollouts are kept."""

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

# OTHER_BYTES_PER_STEP estimates one step's actions, rewards, values, advantages and old policy output.
OTHER_BYTES_PER_STEP = 128
SAVED_STATE_BYTES = 16_000
PROCGEN_GAME_BYTES = 800_000
EVAL_EPISODE_BYTES = 1_000
# WORKING_BYTES estimates the scratch buffers, and one micro-batch's activations at the default model size.
WORKING_BYTES = 500_000_000
# The share of free memory that `aux_store=auto` may spend on stored frames. Rendering the frames again
# instead slows a CPU run by a few per cent, but would leave a GPU waiting.
SHARE_FOR_FRAMES = {"cpu": 0.25, "cuda": 0.8}
GPU_FRAMES = 2048  # A micro-batch on a GPU holds at most this many frames.
# A GPU needs memory for GPU_PASSES micro-batches of activations: CUDA graphs hold one permanently, and passes
# without gradients need about half of another.
GPU_PASSES = 1.5
# GPU_WORKING_BYTES covers the minibatches, and the workspaces of cuDNN and cuBLAS.
GPU_WORKING_BYTES = 2_000_000_000


@dataclass(frozen=True)
class MemoryPlan:
    """How a run will use a rank's memory.

    Attributes:
        frames: Where the observations that later phases read are kept: on the model's "device", on the
            "host", or nowhere, since Procgen can "replay" the steps to render them again.
        needed: The bytes that a rank needs, in addition to what it holds at the start.
        available: The bytes that are free for a rank.
    """

    frames: str
    needed: int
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
    """Estimate a rank's memory use, and decide where past observations are kept.

    Args:
        config: The run's settings.
        envs: One worker's environments.
        local_workers: The number of workers on this rank.
        device: The type of the model's device, "cpu" or "cuda".
        available: The bytes of host memory that are free for this rank.
        keep: How many iterations an extension's phases look back, or 0 if there are no such phases.
        device_bytes: This rank's share of a GPU's memory.

    Raises:
        InputError: The run does not fit. The message says which setting to lower.
    """
    replayable = isinstance(envs, Replayable)
    if config.aux_store == "replay" and (config.has_aux_phase or keep) and not replayable:
        raise InputError(
            f"aux_store=replay needs saved states, which {config.env_name} lacks. Set aux_store=auto."
        )
    spec = envs.observation_spec
    steps = config.num_envs * config.nstep
    frames = steps * math.prod(spec.shape) * np.dtype(spec.dtype).itemsize
    # `frames` is the size of one worker's observations in a rollout, and `rest` that of its other fields.
    rest = steps * OTHER_BYTES_PER_STEP
    if replayable:
        rest += config.num_envs * SAVED_STATE_BYTES
    rest += 4 * steps * sum(envs.action_spec.sizes) if config.last_action else 0
    # A recurrent model stores up to four float32 state vectors at each step where a
    # training sequence can begin.
    if config.recurrent != "none":
        rest += (
            16
            * config.recurrent_size
            * steps
            // math.gcd(config.shuffled_length, config.nstep // config.aux_spans or 1)
        )
    iterations = math.ceil(config.interacts_total / (steps * (config.workers or 1)))
    stored = min(max(config.n_pi if config.has_aux_phase else 0, keep, config.replay_rollouts), iterations)
    # An extension's Phase needs whole rollouts, with the behaviour policy and the episodes' last
    # observations.
    if keep:
        rest += (
            steps * 8 * (sum(envs.action_spec.choices) + 2 * envs.action_spec.numbers)
            + frames // config.nstep
            + (0 if replayable else frames)
        )
    waiting = config.staleness + 1
    model = _model_bytes(config, envs)
    games = local_workers * config.num_envs * PROCGEN_GAME_BYTES if replayable else 0
    scores = config.eval_episodes * EVAL_EPISODE_BYTES if config.eval_every else 0
    without_frames = (
        WORKING_BYTES + model + games + scores + local_workers * (waiting * (frames + rest) + stored * rest)
    )
    with_frames = without_frames + local_workers * stored * frames

    # An extension's Phase doubles the stored frames, because it keeps `final_obs` too (except on Procgen).
    copies = 2 if keep and not replayable else 1
    on_device = model + local_workers * (stored + waiting) * (copies * frames + rest)
    fits_a_gpu = device != "cpu" and on_device <= _room_on_a_gpu(config, spec, device_bytes)
    roomy = fits_a_gpu or with_frames <= SHARE_FOR_FRAMES[device] * available
    keep_frames = not replayable or config.aux_store == "memory" or (config.aux_store == "auto" and roomy)
    # Frames that cannot be rendered again need host memory even if they fit the GPU, because a checkpoint
    # copies them there.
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
    """Return the bytes of GPU memory that remain beside the model's activations and workspaces."""
    frames = config.micro_batch or frames_that_fit(config, spec, device_bytes, GPU_FRAMES)
    return device_bytes - GPU_WORKING_BYTES - GPU_PASSES * frames * _activation_bytes(config, spec)


def _model_bytes(config: Config, envs: VecEnv) -> int:
    """Estimate the size of the weights together with their gradients, optimiser state and snapshots."""
    from ppg_mpi.models.build import count_weights  # models.build is imported late, because it imports torch.

    learners = (
        1 + (config.n_epoch_pi != config.n_epoch_vf) + config.has_aux_phase + bool(config.replay_rollouts)
    )
    # Count float32 copies of the weights. Each learner has a flat gradient (1), its float64 sum (2), and two
    # moments with their snapshots (4). The model has its weights, their gradient and their snapshot (3). The
    # EWMA model and the auxiliary phase's old policy each have weights and a snapshot (2).
    copies = 7 * learners + 3 + 2 * (config.kl_ewma_decay is not None) + 2 * config.has_aux_phase
    return 4 * copies * count_weights(config, envs.observation_spec, envs.action_spec)


def frames_that_fit(config: Config, spec: ObservationSpec, device_bytes: int, most: int) -> int:
    """Return how many steps fit a micro-batch whose activations get half of `device_bytes`, up to `most`."""
    return max(1, min(most, device_bytes // 2 // max(1, _activation_bytes(config, spec))))


def _activation_bytes(config: Config, spec: ObservationSpec) -> int:
    """Estimate the size of the activations of one step's images, in a pass with gradients."""
    numbers = 0
    for image in _images(spec):
        height, width, channels = image.shape
        numbers += 2 * height * width * channels
        positions = height * width / config.stride**2
        for wider, blocks in _stacks(config):
            # A stack's activations are its first convolution's output and gradient and, on a
            # quarter of the positions, the max pool's output, its int64 indices, and three
            # feature maps for each residual block.
            numbers += math.ceil(positions * wider * (2 + (3 + 3 * blocks) / 4))
            positions /= 4
    encoders = 2 if config.arch == "dual" else 1
    return 4 * numbers * encoders


def _images(spec: ObservationSpec) -> list[ObservationSpec]:
    images = [part.image for part in spec.parts if part.image]
    if not images and spec.kind == "image":
        return [spec]
    return images


def _stacks(config: Config) -> Iterable[tuple[int, int]]:
    """Return the channel count and the number of residual blocks of each stack of the IMPALA encoder."""
    return zip(config.chans, config.blocks or itertools.repeat(2), strict=False)


def keep_freed_memory() -> None:
    """Make glibc keep the memory that a micro-batch frees, so that the next one causes no page faults."""
    if platform.libc_ver()[0] == "glibc":
        # -1 and -3 are the values of M_TRIM_THRESHOLD and M_MMAP_THRESHOLD in malloc.h.
        trim_threshold = -1
        mmap_threshold = -3
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 256 * 2**20)
        mallopt(mmap_threshold, 32 * 2**20)


def gigabytes(size: float) -> str:
    """Format a number of bytes for a message, as in "1.5 GB"."""
    return f"{size / 1e9:,.1f} GB"


def peak_bytes() -> int:
    """Return the largest resident memory that this process has had."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
