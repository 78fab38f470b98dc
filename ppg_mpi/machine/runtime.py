"""How this rank runs the model: the device, the threads, the kernel and the micro-batch."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppg_mpi.config import Config
from ppg_mpi.envs import ObservationSpec
from ppg_mpi.errors import SharedError
from ppg_mpi.kernels import threads as kernel_threads
from ppg_mpi.machine import graphs
from ppg_mpi.machine.kernels import Kernels, choose_kernels
from ppg_mpi.machine.memory import GPU_FRAMES, frames_that_fit, keep_freed_memory
from ppg_mpi.machine.stopwatch import Stopwatch
from ppg_mpi.models.build import BUILT_IN_ENCODERS, IMPALA_ENCODERS, encoder_name
from ppg_mpi.models.fused import outline, users_code_in
from ppg_mpi.models.impala import ImpalaEncoder
from ppg_mpi.models.phasic import PhasicValueModel
from ppg_mpi.models.recurrent import RecurrentCore
from ppg_mpi.parallel.launcher import abort
from ppg_mpi.parallel.resources import gpu_memory_per_rank
from ppg_mpi.parallel.world import World
from ppg_mpi.state.generators import borrowed_generators

# Steps per pass through the model. They show in the bits, so on a CPU none depends on the cores or the ranks.
# The fused encoder needs many frames to share among threads, and a GPU to be busy. Torch needs few.
FUSED_FRAMES = 256
FEWEST_FUSED_FRAMES = 96
TORCH_IMPALA_FRAMES = 32
OTHER_FRAMES = 96
GPU_VECTORS = 32768
VECTORS = 4096
FUSED_ROOM = 800_000_000  # Bytes, as `frames_that_fit` counts them. It keeps a rank of `ppg` under 1 GB.
MOST_COMPILED_SHAPES = 1_000_000


class Runtime:
    """This rank's way of running the model. Nothing here changes the experiment, but the kernel, the
    micro-batch and `torch_threads` change the rounding. Left to itself, it chooses those alike on any number
    of ranks.
    """

    kernels: Kernels  # `start` sets these two.
    has_users_model: bool  # Whether calling the model runs a user's code, which may draw random numbers.

    def __init__(
        self, config: Config, world: World, observation: ObservationSpec, device: torch.device, cores: int
    ) -> None:
        self.world = world
        self.device = device
        self.cores = cores
        self.stopwatch = Stopwatch()
        self.encoder = encoder_name(config, observation)
        self.threads = 1
        self.fuses_frames = False
        self._config = config
        self._observation = observation
        self._models: weakref.WeakSet[PhasicValueModel] = (
            weakref.WeakSet()
        )  # The trained one, and its copies.
        self._began_with: dict[str, Any] = {}
        self.acting_graphs = self._new_graphs()
        self.learning_graphs = self._new_graphs()
        keep_freed_memory()

    def start(self, model: PhasicValueModel, extension_changes_updates: bool) -> None:
        """Choose the kernels for the model that is trained, and the threads and micro-batch to suit them."""
        self._model = model
        self._extension_changes_updates = extension_changes_updates
        self._choose()
        # A checkpoint records these, and not what a user's passing hook on the model makes of them.
        self.first_kernels = self.kernels
        self.fuses_frames = self.kernels.encoder.fused and self.encoder in IMPALA_ENCODERS
        self.threads = self._config.threads or self._suitable_threads()
        self.micro_batch = self._config.micro_batch or self._suitable_micro_batch()

    def follow_model(self) -> None:
        """Choose again if the model's user has changed it, for instance by putting a hook on a layer."""
        if outline(self._model) != self._outline:
            self.acting_graphs = self._new_graphs()
            self.learning_graphs = self._new_graphs()
            self._choose()

    def _choose(self) -> None:
        self.kernels = choose_kernels(
            self._config,
            self._model,
            self._observation,
            self._extension_changes_updates,
            self._began_with,
            can_capture=self.acting_graphs is not None,
        )
        self.has_users_model = users_code_in(self._model) is not None
        self._outline = outline(self._model)
        for model in self._models:
            self._set_kernels(model)

    def _new_graphs(self) -> graphs.Graphs | None:
        recorder = graphs.recorder_for(self.device)
        return None if recorder is None else graphs.Graphs(recorder)

    def _set_kernels(self, model: PhasicValueModel) -> None:
        for module in model.modules():
            if isinstance(module, RecurrentCore) and self.kernels.recurrent:
                module.kernel = self.kernels.recurrent.kernel
            # A user's own function has chosen for the encoders that it made.
            elif isinstance(module, ImpalaEncoder) and self.encoder in BUILT_IN_ENCODERS:
                module.kernel = "torch"
                if self.kernels.encoder.fused:
                    # Under `auto`, a call that C cannot take, such as an extension's with float frames, goes
                    # to torch. Under `fused` it is an error.
                    module.kernel = self._config.kernel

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
    def environment_threads(self) -> int:
        """For environments that can step side by side. Their results do not depend on it."""
        # Beside a GPU, `overlap` needs a core for the thread that launches the updates.
        spared = self.on_gpu and self._config.overlap
        return self._config.threads or max(1, self.cores - spared)

    def _suitable_threads(self) -> int:
        # An MLP's operations are over before a second thread has woken up.
        if self.device.type == "cuda" or self.encoder == "mlp":
            return 1
        # Torch's sums depend on its thread count, and a rank's cores on the rank count. A run of one worker
        # can only ever have one rank.
        return self.cores if self.fuses_frames or self._config.workers == 1 else 1

    def _suitable_micro_batch(self) -> int:
        config = self._config
        observation = self._observation
        if observation.kind == "vector":
            return GPU_VECTORS if self.device.type == "cuda" else VECTORS
        if self.device.type == "cuda":
            return frames_that_fit(
                config, observation, gpu_memory_per_rank(self.device, self.world), GPU_FRAMES
            )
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
        if self.on_gpu:
            # The frames are channels-last, and cuDNN would convert weights of another layout at every call.
            for module in model.modules():
                if isinstance(module, ImpalaEncoder):
                    module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._models.add(model)
        if hasattr(self, "kernels"):
            self._set_kernels(model)
        return model.to(self.device)

    def rounding(self) -> dict[str, Any]:
        """The choices that change the rounding, as a checkpoint records them."""
        kernels = self.first_kernels
        return {
            "device": self.device.type,
            "threads": self.threads,
            "kernel": kernels.encoder.kernel,
            "vtrace_kernel": kernels.vtrace and kernels.vtrace.kernel,
            "recurrent_kernel": kernels.recurrent and kernels.recurrent.kernel,
            "micro_batch": self.micro_batch,
            "compile": self._config.compile,
        }

    def continue_as(self, machine: dict[str, Any]) -> dict[str, Any]:
        """Round as the run that stored `machine` did: take its kernels, torch threads and micro-batch, except
        where the user gave a setting. Returns the stored entries that change the rounding and still differ.
        """
        if machine["device"] != self.device.type:
            return {"device": machine["device"]}
        if self.on_gpu:
            return {}  # A GPU repeats no bits anyway, and its micro-batch must fit today's card.
        config = self._config
        self._began_with = machine
        self.start(self._model, self._extension_changes_updates)
        compared = ["kernel", "vtrace_kernel", "recurrent_kernel", "compile"]
        # Another kernel's threads and micro-batch would bring back no bits, and could cost speed or memory.
        if machine["kernel"] == self.kernels.encoder.kernel:
            self.micro_batch = config.micro_batch or machine["micro_batch"] or self.micro_batch
            compared.append("micro_batch")
            if not self.kernels.encoder.fused:
                self.threads = config.threads or machine["threads"] or self.threads
                compared.append("threads")
        now = self.rounding()
        # None says that the run did not record it.
        return {name: machine[name] for name in compared if machine[name] not in (None, now[name])}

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

    def host_buffer(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Memory on the host that `tensor` sends to a GPU without a further copy, and without waiting.

        torch keeps pinned memory for reuse, and hands it out again only when its transfers are over. An owner
        that overwrites a buffer must itself have waited for the device since sending it.
        """
        return torch.empty(shape, dtype=dtype, pin_memory=self.device.type == "cuda")

    def tensor(self, array: Any) -> Tensor:
        """An array or a tensor on the model's device. It may share its memory with the original."""
        tensor = torch.from_numpy(array) if isinstance(array, np.ndarray) else array
        if self.device.type == "cpu":
            return tensor
        if self.device.type == "cuda" and tensor.is_cpu:
            # Through pinned memory, so that the host need not wait for the device.
            return tensor.contiguous().pin_memory().to(self.device, non_blocking=True)
        return tensor.to(self.device)

    def micro_batches(self, sequences: int, length: int, evenly: bool = False) -> Iterator[slice]:
        """Cut `sequences` of `length` steps into passes through the model. Each resets the timeout.

        `evenly` leaves no small last pass, whose statistics would be useless to a BatchNorm.
        """
        starts: Sequence[int] = range(0, sequences, max(1, self.micro_batch // length))
        if evenly:
            count = max(1, min(len(starts), sequences * length // 2))
            starts = [sequences * index // count for index in range(count)]
        for start, stop in pairwise([*starts, sequences]):
            self.world.tick()
            yield slice(start, stop)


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
    cudnn = backends.cudnn
    owners = []
    if hasattr(backends, "fp32_precision"):
        owners = [cudnn, cudnn.conv, cudnn.rnn, backends.cuda.matmul, backends.mkldnn.matmul]

    def set_all(benchmark: bool, cudnn_tf32: bool, matmul: str, newer: list[str]) -> None:
        cudnn.benchmark = benchmark
        cudnn.allow_tf32 = cudnn_tf32
        torch.set_float32_matmul_precision(matmul)
        for owner, precision in zip(owners, newer, strict=True):
            owner.fp32_precision = precision

    # Where the caller has used only the newer switches, the older are unreadable and at their defaults.
    cudnn_tf32 = True
    matmul = "highest"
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
