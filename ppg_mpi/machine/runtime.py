"""How this rank runs the model: the device, the threads, the kernel and the micro-batch."""

import math
import random
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppg_mpi.config import Config
from ppg_mpi.envs import ActionSpec, ObservationSpec
from ppg_mpi.errors import InputError, SharedError
from ppg_mpi.kernels import threads as kernel_threads
from ppg_mpi.machine.kernels import choose_kernels
from ppg_mpi.machine.memory import frames_that_fit, keep_freed_memory
from ppg_mpi.machine.stopwatch import Stopwatch
from ppg_mpi.models.build import IMPALA_ENCODERS, encoder_name
from ppg_mpi.models.fused import FusedMlp
from ppg_mpi.models.impala import ImpalaEncoder
from ppg_mpi.models.phasic import PhasicValueModel
from ppg_mpi.parallel.launcher import abort
from ppg_mpi.parallel.world import World

# Steps per pass through the model. They show in the bits, so on a CPU none depends on the cores or the ranks.
# The fused encoder needs many frames to share among threads, and a GPU to be busy. Torch needs few.
FUSED_FRAMES, FEWEST_FUSED_FRAMES, TORCH_IMPALA_FRAMES, OTHER_FRAMES = 256, 96, 32, 96
GPU_FRAMES, GPU_VECTORS, VECTORS = 2048, 32768, 4096
FUSED_ROOM = 2_000_000_000  # Bytes, as `frames_that_fit` counts them. The paper's model needs a little less.
MOST_COMPILED_SHAPES = 1_000_000


class Runtime:
    """This rank's way of running the model. Nothing here changes the experiment, but the kernel, the
    micro-batch and `torch_threads` change the rounding. Left to itself, it chooses those alike on any number
    of ranks.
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
        self._config = config
        self.stopwatch = Stopwatch()
        self._must_fuse = config.kernel == "fused"
        self._impala_encoders: weakref.WeakSet[ImpalaEncoder] = weakref.WeakSet()
        self.fused_mlp: FusedMlp | None = None
        self.encoder = encoder_name(config, observation)
        self.kernel, self.why_not_fused, self.vtrace_kernel = choose_kernels(
            config, observation, action, device
        )
        self.threads = config.threads or self._suitable_threads()
        self.micro_batch = config.micro_batch or self._suitable_micro_batch(config, observation)
        keep_freed_memory()

    @property
    def on_gpu(self) -> bool:
        """Whether the model runs on a GPU. There each call waits for the device, so few large ones are best;
        the cores are free for environments; and runs agree only up to rounding.
        """
        return self.device.type != "cpu"

    @property
    def torch_threads(self) -> int:
        """The threads for torch's own operations. Beside the fused encoder, all others work in the kernel."""
        return 1 if self.fuses_frames else self.threads

    @property
    def fuses_frames(self) -> bool:
        return self.kernel == "fused" and self.encoder in IMPALA_ENCODERS

    def _suitable_threads(self) -> int:
        # An MLP's operations are over before a second thread has woken up.
        if self.device.type == "cuda" or self.encoder == "mlp":
            return 1
        # Torch's sums depend on its thread count, and a rank's cores on the rank count. A run of one worker
        # can only ever have one rank.
        return self.cores if self.fuses_frames or self._config.workers == 1 else 1

    def _suitable_micro_batch(self, config: Config, observation: ObservationSpec) -> int:
        if observation.kind == "vector":
            return GPU_VECTORS if self.device.type == "cuda" else VECTORS
        if self.device.type == "cuda":
            sharing = math.ceil(self.world.local_size / torch.cuda.device_count())
            room = torch.cuda.get_device_properties(self.device).total_memory // sharing
            return frames_that_fit(config, observation, room, GPU_FRAMES)
        if self.fuses_frames:
            fitting = frames_that_fit(config, observation, FUSED_ROOM, FUSED_FRAMES)
            return max(FEWEST_FUSED_FRAMES, fitting - fitting % 32)
        return TORCH_IMPALA_FRAMES if self.encoder in IMPALA_ENCODERS else OTHER_FRAMES

    def prepare(self, model: PhasicValueModel) -> PhasicValueModel:
        """Move the model to the device and compile it if asked. A copy of a model needs this again."""
        for encoder in (model.policy_encoder, model.value_encoder):
            if self._config.compile and encoder is not None:
                # With dynamic shapes, which code runs would depend on the calls so far, and so on resuming.
                encoder.compile(dynamic=False)
        impala_encoders = [module for module in model.modules() if isinstance(module, ImpalaEncoder)]
        self._impala_encoders.update(impala_encoders)
        if self.on_gpu:
            # The frames are channels-last, and cuDNN would convert weights of another layout at every call.
            for encoder in impala_encoders:
                encoder.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        return model.to(self.device)

    def continue_as(self, machine: dict[str, Any]) -> dict[str, Any]:
        """Round as the run that stored `machine` did: take its kernels, torch threads and micro-batch, except
        where the user gave a setting. Returns the stored entries that show in the bits and still differ.
        """
        if machine.get("device", self.device.type) != self.device.type:
            return {"device": machine["device"]}
        if self.on_gpu:
            return {}  # A GPU repeats no bits anyway, and its micro-batch must fit today's card.
        config = self._config
        # Torch can always replace a kernel. The reverse is never needed: `auto` has fused all that it can.
        if config.kernel == "auto" and machine.get("vtrace_kernel") == "torch":
            self.vtrace_kernel = "torch"
        if config.kernel == "auto" and machine.get("kernel") == "torch" and self.kernel == "fused":
            self.kernel, self.why_not_fused = "torch", "the run began on torch"
            for encoder in self._impala_encoders:
                encoder.kernel = "torch"
        now: dict[str, Any] = {"kernel": self.kernel, "vtrace_kernel": self.vtrace_kernel}
        now["compile"] = config.compile
        # Another kernel's threads and micro-batch would bring back no bits, and could cost speed or memory.
        if machine.get("kernel", self.kernel) == self.kernel:
            now["micro_batch"] = self.micro_batch = (
                config.micro_batch or machine.get("micro_batch") or self.micro_batch
            )
            if self.kernel == "torch":
                now["threads"] = self.threads = config.threads or machine.get("threads") or self.threads
        return {name: machine[name] for name, value in now.items() if machine.get(name, value) != value}

    def leave_fused_mlp(self, reason: str) -> None:
        if self.encoder == "mlp" and self.kernel == "fused":
            if self._must_fuse:
                raise InputError(f"kernel=fused cannot be used: {reason}. Set kernel=auto.")
            self.kernel, self.why_not_fused = "torch", reason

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
            torch_threads(self.torch_threads),
            kernel_threads.using(self.threads),
            torch.enable_grad(),
            borrowed_generators(gpus),
            ExitStack() as stack,
        ):
            if self.on_gpu:
                stack.enter_context(_cuda_switches(self._config.precision == "tf32"))
            if self._config.compile:
                # Each batch shape is compiled apart, and past these limits torch would stop compiling.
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
            if self.world.size > 1:  # The other ranks know nothing of the error, and would wait for ever.
                abort(message)
            raise SharedError(message) from None

    def finish_queued_work(self) -> None:
        """Wait for the GPU, so that the stopwatch does not charge its queued work to whatever comes next."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def tensor(self, array: np.ndarray) -> Tensor:
        """A copy of the array on the device, in its own dtype."""
        return torch.tensor(array, device=self.device)

    def micro_batches(self, sequences: int, length: int) -> Iterator[slice]:
        """Cut `sequences` of `length` steps into passes through the model. Each resets the timeout."""
        size = max(1, self.micro_batch // length)
        for start in range(0, sequences, size):
            self.world.tick()
            yield slice(start, start + size)


@contextmanager
def borrowed_generators(gpus: Sequence[torch.device] = ()) -> Iterator[None]:
    """After the block, the global generators of torch, NumPy and Python are as the caller had them."""
    numpys, pythons = np.random.get_state(), random.getstate()
    try:
        with torch.random.fork_rng(gpus):
            yield
    finally:
        np.random.set_state(numpys)
        random.setstate(pythons)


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
    """Let cuDNN time its algorithms, and allow TF32 only if asked: it rounds float32 inputs to 10 bits.

    From 2.9 on torch has older and newer switches for TF32. Its compiler reads both, and reading an older one
    raises if the newer disagrees. So both are set, the older first, since that overwrites the newer.
    """
    backends: Any = torch.backends
    cudnn, owners = backends.cudnn, []
    if hasattr(backends, "fp32_precision"):
        owners = [cudnn, cudnn.conv, cudnn.rnn, backends.cuda.matmul, backends.mkldnn.matmul]

    def set_all(benchmark: bool, cudnn_tf32: bool, matmul: str, newer: list[str]) -> None:
        cudnn.benchmark, cudnn.allow_tf32 = benchmark, cudnn_tf32
        torch.set_float32_matmul_precision(matmul)
        for owner, precision in zip(owners, newer, strict=True):
            owner.fp32_precision = precision

    # Where the caller has used only the newer switches, the older are unreadable and at their defaults.
    cudnn_tf32, matmul = True, "highest"
    with suppress(RuntimeError):
        cudnn_tf32 = cudnn.allow_tf32
    with suppress(RuntimeError):
        matmul = torch.get_float32_matmul_precision()
    before = cudnn.benchmark, cudnn_tf32, matmul, [owner.fp32_precision for owner in owners]
    set_all(True, tf32, "high" if tf32 else "highest", ["tf32" if tf32 else "ieee"] * len(owners))
    try:
        yield
    finally:
        set_all(*before)
