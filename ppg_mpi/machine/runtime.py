"""How this rank runs the model: the device, the threads, the kernel and the micro-batch."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppg_mpi.config import Config
from ppg_mpi.envs import ActionSpec, ObservationSpec
from ppg_mpi.errors import InputError, SharedError
from ppg_mpi.machine.kernels import choose_kernels
from ppg_mpi.machine.memory import frames_that_fit, keep_freed_memory
from ppg_mpi.machine.stopwatch import Stopwatch
from ppg_mpi.models.build import IMPALA_ENCODERS, encoder_name
from ppg_mpi.models.fused_mlp import FusedMlp
from ppg_mpi.models.impala import ImpalaEncoder
from ppg_mpi.models.phasic import PhasicValueModel
from ppg_mpi.parallel.launcher import abort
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
        self.world, self.device, self.cores = world, device, cores
        self._tf32 = config.precision == "tf32"
        self.stopwatch = Stopwatch()
        self._compile, self._must_fuse = config.compile, config.kernel == "fused"
        self.fused_mlp: FusedMlp | None = None
        self.encoder = encoder_name(config, observation)
        # An MLP's operations are over before a second thread has woken up.
        self.threads = config.threads or (1 if device.type == "cuda" or self.encoder == "mlp" else cores)
        self.kernel, self.why_not_fused, self.vtrace_kernel = choose_kernels(
            config, observation, action, device
        )
        self.micro_batch = config.micro_batch or self._suitable_micro_batch(config, observation)
        keep_freed_memory()

    @property
    def offloads(self) -> bool:
        """Then a call of the model is a round trip, the cores are free, and no bits are promised."""
        return self.device.type != "cpu"

    def _suitable_micro_batch(self, config: Config, observation: ObservationSpec) -> int:
        if observation.kind == "vector":
            return VECTORS
        if self.device.type == "cuda":
            sharing = math.ceil(self.world.local_size / torch.cuda.device_count())
            room = torch.cuda.get_device_properties(self.device).total_memory // sharing
            return frames_that_fit(config, observation, room, GPU_FRAMES)
        torch_impala = self.kernel == "torch" and self.encoder in IMPALA_ENCODERS
        per_thread = TORCH_IMPALA_FRAMES_PER_THREAD if torch_impala else FRAMES_PER_THREAD
        return min(per_thread * self.threads, MOST_CPU_FRAMES)

    def prepare(self, model: PhasicValueModel) -> PhasicValueModel:
        """Move the model to the device and compile it if asked. A copy of a model needs this again."""
        for encoder in (model.policy_encoder, model.value_encoder):
            if self._compile and encoder is not None:
                # With dynamic shapes, which code runs would depend on the calls so far, and so on resuming.
                encoder.compile(dynamic=False)
        if self.offloads:
            # The frames are channels-last, and cuDNN would convert weights of another layout at every call.
            for encoder in filter(lambda module: isinstance(module, ImpalaEncoder), model.modules()):
                encoder.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        return model.to(self.device)

    def keep_mlp_on_torch(self) -> None:
        """For a run that began there, and so goes on to the same bits."""
        if self.encoder == "mlp" and self.kernel == "fused" and not self._must_fuse:
            self.kernel, self.why_not_fused = "torch", "the run began on torch"

    def fuse(self, model: PhasicValueModel) -> None:
        """Set `fused_mlp` for the model as it is now. Between iterations, its user may have changed it."""
        self.fused_mlp = None
        if self.encoder == "mlp" and self.kernel == "fused":
            try:
                self.fused_mlp = FusedMlp(model)
            except ValueError as reason:
                if self._must_fuse:
                    raise InputError(f"kernel=fused cannot be used: {reason}. Set kernel=auto.") from None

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
            if self.offloads:
                stack.enter_context(_cuda_switches(self._tf32))
            if self._compile:
                # Each batch shape is compiled apart. Past its limit on those, torch would run eagerly
                # instead.
                limits = {
                    "recompile_limit": MOST_COMPILED_SHAPES,
                    "accumulated_recompile_limit": MOST_COMPILED_SHAPES,
                }
                stack.enter_context(torch._dynamo.config.patch(limits))
            yield

    @contextmanager
    def explaining_a_full_device(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            message = (
                f"Rank {self.world.rank} ran out of memory on {self.device}. Resume with --micro_batch "
                f"{max(1, self.micro_batch // 4)} (it is {self.micro_batch}), or put fewer ranks on each GPU."
            )
            if self.world.size > 1:  # The others do not know, and would wait.
                abort(message)
            raise SharedError(message) from None

    def finish_queued_work(self) -> None:
        """Call before something that waits for the device anyway, so that the wait is not charged to that."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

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
def _cuda_switches(tf32: bool) -> Iterator[None]:
    """Let cuDNN time its algorithms. TF32, which it would use unasked, rounds float32 inputs to 10 bits."""
    cudnn: Any = torch.backends.cudnn
    matmul: Any = torch.backends.cuda.matmul
    switches: list[tuple[Any, str, Any]] = [(cudnn, "benchmark", True)]
    # From torch 2.9 on there are two switches, and reading the older fails once a caller has set the newer.
    if hasattr(torch.backends, "fp32_precision"):
        switches += [
            (owner, "fp32_precision", "tf32" if tf32 else "ieee") for owner in (cudnn.conv, cudnn.rnn, matmul)
        ]
    else:
        switches += [(owner, "allow_tf32", tf32) for owner in (cudnn, matmul)]
    with ExitStack() as stack:
        for owner, name, value in switches:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield
