"""How this rank runs the model: the device, the threads, the kernel and the micro-batch."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppg_mpi.config import Config
from ppg_mpi.envs import ActionSpec, ObservationSpec
from ppg_mpi.machine.kernels import choose_kernels
from ppg_mpi.machine.memory import keep_freed_memory
from ppg_mpi.machine.stopwatch import Stopwatch
from ppg_mpi.models.build import IMPALA_ENCODERS, encoder_name
from ppg_mpi.models.phasic import PhasicValueModel
from ppg_mpi.parallel.world import World

# Steps per pass. On CPUs more frames than this cost memory and gain little; a GPU needs many to be busy.
FRAMES_PER_THREAD, TORCH_IMPALA_FRAMES_PER_THREAD, MOST_CPU_FRAMES = 96, 16, 256
GPU_FRAMES, VECTORS = 2048, 4096
MOST_COMPILED_SHAPES = 1_000_000


class Runtime:
    """This rank's way of running the model. Nothing here changes the experiment, though rounding can
    differ.
    """

    def __init__(
        self,
        config: Config,
        world: World,
        observation: ObservationSpec,
        action: ActionSpec,
        device: torch.device,
        cores: int,
    ) -> None:
        self.world, self.device = world, device
        self.stopwatch = Stopwatch()
        self._compile = config.compile
        self.encoder = encoder_name(config, observation)
        # An MLP's operations are over before a second thread has woken up.
        self.threads = config.threads or (1 if device.type == "cuda" or self.encoder == "mlp" else cores)
        self.kernel, self.why_not_fused, self.vtrace_kernel = choose_kernels(
            config, observation, action, device
        )
        self.micro_batch = config.micro_batch or self._suitable_micro_batch(observation)
        keep_freed_memory()

    def _suitable_micro_batch(self, observation: ObservationSpec) -> int:
        if observation.kind == "vector":
            return VECTORS
        if self.device.type == "cuda":
            return GPU_FRAMES
        torch_impala = self.kernel == "torch" and self.encoder in IMPALA_ENCODERS
        per_thread = TORCH_IMPALA_FRAMES_PER_THREAD if torch_impala else FRAMES_PER_THREAD
        return min(per_thread * self.threads, MOST_CPU_FRAMES)

    def prepare(self, model: PhasicValueModel) -> PhasicValueModel:
        """Move the model to the device and compile it if asked. A copy of a model needs this again."""
        for encoder in (model.policy_encoder, model.value_encoder):
            if self._compile and encoder is not None:
                # With dynamic shapes, which code runs would depend on the calls so far, and so on resuming.
                encoder.compile(dynamic=False)
        return model.to(self.device)

    @contextmanager
    def active(self) -> Iterator[None]:
        """Set torch's global switches for the block. Afterwards they and its generators are as they were."""
        gpus = [self.device] if self.device.type == "cuda" else []
        with (
            torch_threads(self.threads),
            torch.enable_grad(),
            torch.random.fork_rng(gpus),
            ExitStack() as stack,
        ):
            if gpus:
                stack.enter_context(_without_tf32())
            if self._compile:
                # Each batch shape is compiled apart. Past its limit on those, torch would run eagerly
                # instead.
                limits = {
                    "recompile_limit": MOST_COMPILED_SHAPES,
                    "accumulated_recompile_limit": MOST_COMPILED_SHAPES,
                }
                stack.enter_context(torch._dynamo.config.patch(limits))
            yield

    def tensor(self, array: np.ndarray) -> Tensor:
        """A copy of the array on the device, in its own dtype."""
        return torch.tensor(array, device=self.device)

    def micro_batches(self, sequences: int, length: int) -> Iterator[slice]:
        """Cut `sequences` of `length` steps into passes through the model. Each is a sign of life."""
        size = max(1, self.micro_batch // length)
        for start in range(0, sequences, size):
            self.world.tick()
            yield slice(start, start + size)


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def _without_tf32() -> Iterator[None]:
    """cuDNN would otherwise round float32 inputs to 10 bits."""
    # From torch 2.9 on there are two switches, and reading the older fails once a caller has set the newer.
    cudnn: Any = torch.backends.cudnn
    switches = [(cudnn, "allow_tf32", False)]
    if hasattr(torch.backends, "fp32_precision"):
        switches = [(owner, "fp32_precision", "ieee") for owner in (cudnn.conv, cudnn.rnn)]  # type: ignore[misc]
    with ExitStack() as stack:
        for owner, name, value in switches:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield
