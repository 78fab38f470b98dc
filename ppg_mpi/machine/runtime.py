"""How this rank runs the model: the device, the threads, the kernel and the micro-batch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from ppg_mpi.config import Config
from ppg_mpi.envs import ObservationSpec
from ppg_mpi.errors import InputError
from ppg_mpi.machine.memory import keep_freed_memory
from ppg_mpi.machine.stopwatch import Stopwatch
from ppg_mpi.models.build import IMPALA_ENCODERS, EncoderFunction, encoder_name
from ppg_mpi.models.impala import why_not_fused
from ppg_mpi.models.phasic import PhasicValueModel
from ppg_mpi.parallel.world import World

# Steps per pass. On CPUs more frames than this cost memory and gain little; a GPU needs many to be busy.
FRAMES_PER_THREAD, TORCH_IMPALA_FRAMES_PER_THREAD, MOST_CPU_FRAMES = 96, 16, 256
GPU_FRAMES, VECTORS = 2048, 4096


class Runtime:
    def __init__(
        self,
        config: Config,
        world: World,
        observation: ObservationSpec,
        device: torch.device,
        cores: int,
        encoder: EncoderFunction | None,
    ) -> None:
        self.world, self.device = world, device
        self.stopwatch = Stopwatch()
        self._compile = config.compile
        on_gpu = device.type == "cuda"
        self.encoder = "custom" if encoder else encoder_name(config, observation)
        # An MLP's operations are over before a second thread has woken up.
        self.threads = config.threads or (1 if on_gpu or self.encoder == "mlp" else cores)
        self.why_not_fused = _why_not_fused(config, observation, device, self.encoder)
        self.kernel = "torch" if self.why_not_fused else "fused"
        if config.kernel == "fused" and self.why_not_fused and config.objective != "vtrace":
            raise InputError(f"kernel=fused cannot be used: {self.why_not_fused}. Set kernel=auto.")
        self.micro_batch = config.micro_batch or self._suitable_micro_batch(observation)
        keep_freed_memory()

    def _suitable_micro_batch(self, observation: ObservationSpec) -> int:
        if observation.kind != "image":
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
        """Set torch's global switches for the block, and give the caller's back after it."""
        threads, tf32 = torch.get_num_threads(), torch.backends.cudnn.allow_tf32
        torch.set_num_threads(self.threads)
        # cuDNN would otherwise round float32 inputs to 10 bits.
        torch.backends.cudnn.allow_tf32 = False
        try:
            with torch.enable_grad():
                yield
        finally:
            torch.set_num_threads(threads)
            torch.backends.cudnn.allow_tf32 = tf32

    def tensor(self, array: np.ndarray) -> Tensor:
        """The array on the device, in its own dtype, without waiting for the device."""
        tensor = torch.from_numpy(array)
        if self.device.type == "cuda":
            return tensor.contiguous().pin_memory().to(self.device, non_blocking=True)
        # A matrix product's rounding can depend on its input's alignment. Torch's is fixed; numpy's is not.
        return tensor.clone() if array.ndim > 1 and array.dtype.kind == "f" else tensor

    def micro_batches(self, count: int, unit: int = 1) -> Iterator[slice]:
        """Cut `count` steps into passes that are whole multiples of `unit`. Each is a sign of life."""
        size = max(1, self.micro_batch // unit) * unit
        for start in range(0, count, size):
            self.world.tick()
            yield slice(start, min(start + size, count))

    def infer(self, function: Callable[[Tensor], Tensor], obs: np.ndarray) -> Tensor:
        """`function` of any number of observations, without gradient."""
        with torch.no_grad():
            parts = [function(self.tensor(obs[part])) for part in self.micro_batches(len(obs))]
        return parts[0] if len(parts) == 1 else torch.cat(parts)


def _why_not_fused(
    config: Config, observation: ObservationSpec, device: torch.device, encoder: str
) -> str | None:
    reasons = [
        (config.kernel == "torch", "kernel=torch was asked for"),
        (device.type != "cpu", "the fused encoder is for CPUs"),
        (encoder not in IMPALA_ENCODERS, "only the IMPALA encoder has a fused form"),
        (config.precision != "float32", "the fused encoder is float32"),
        (config.compile, "compile was asked for"),
        (observation.dtype != "uint8", "the fused encoder takes uint8 frames"),
    ]
    reason = next((reason for holds, reason in reasons if holds), None)
    return reason or why_not_fused(observation.shape, config.chans)
