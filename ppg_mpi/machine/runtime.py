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
from ppg_mpi.kernels import gpu_encoder
from ppg_mpi.kernels import threads as kernel_threads
from ppg_mpi.machine import graphs
from ppg_mpi.machine.kernels import Kernels, choose_kernels
from ppg_mpi.machine.memory import GPU_FRAMES, frames_that_fit, keep_freed_memory
from ppg_mpi.machine.stopwatch import Stopwatch
from ppg_mpi.models.build import BUILT_IN_ENCODERS, IMPALA_ENCODERS, encoder_name
from ppg_mpi.models.fused import fingerprint, users_code_in
from ppg_mpi.models.impala import ImpalaEncoder
from ppg_mpi.models.phasic import PhasicValueModel
from ppg_mpi.models.recurrent import RecurrentCore
from ppg_mpi.parallel.launcher import abort
from ppg_mpi.parallel.resources import gpu_memory_per_rank
from ppg_mpi.parallel.world import World
from ppg_mpi.state.generators import borrowed_generators

# Default micro-batch sizes, in steps. The micro-batch size changes floating-point rounding, so on a CPU it
# never depends on the number of cores or ranks. The fused encoder needs many frames to share among its
# threads, and a GPU needs many to stay busy. Torch on a CPU needs few.
FUSED_FRAMES = 256
FEWEST_FUSED_FRAMES = 96
TORCH_IMPALA_FRAMES = 32
OTHER_FRAMES = 96
GPU_VECTORS = 32768
VECTORS = 4096
# FUSED_ROOM is the memory, in bytes, to which the fused encoder's micro-batch is fitted. This value keeps a
# rank of the `ppg` preset under 1 GB.
FUSED_ROOM = 800_000_000
MOST_COMPILED_SHAPES = 1_000_000


class Runtime:
    """How this rank runs the model: its device, kernels, threads and micro-batch size.

    These choices do not change the algorithm, but the kernel, the micro-batch size and `torch_threads` change
    floating-point rounding. By default they are therefore the same for any number of ranks. Call `start` once
    the model exists, to make the choices.

    Args:
        config: The run's settings.
        world: The ranks of the job.
        observation: The task's observation space.
        device: The device that the model runs on.
        cores: The number of CPU cores that this rank may use.
    """

    kernels: Kernels  # `kernels` and `has_users_model` exist only after `Runtime.start`.
    # `has_users_model` is true if calling the model runs a user's code, which may draw random numbers.
    has_users_model: bool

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
        # `_models` holds the trained model and its copies, which must all use the same kernels.
        self._models: weakref.WeakSet[PhasicValueModel] = weakref.WeakSet()
        self._began_with: dict[str, Any] = {}
        self.acting_graphs = self._new_graphs()
        self.learning_graphs = self._new_graphs()
        keep_freed_memory()

    def start(self, model: PhasicValueModel, extension_changes_updates: bool) -> None:
        """Choose the kernels for the model that is trained, and the threads and micro-batch to suit them."""
        self._model = model
        self._extension_changes_updates = extension_changes_updates
        self._choose()
        # Checkpoints record `first_kernels`, so that a module hook which a user adds for a while, and which
        # forces the torch kernels, does not affect a resume.
        self.first_kernels = self.kernels
        self.fuses_frames = self.kernels.encoder.fused and self.encoder in IMPALA_ENCODERS
        self.threads = self._config.threads or self._suitable_threads()
        self.micro_batch = self._config.micro_batch or self._suitable_micro_batch()

    def follow_model(self) -> None:
        """Choose the kernels again if the user has changed the model, for instance by adding a hook."""
        if fingerprint(self._model) != self._fingerprint:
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
        self._fingerprint = fingerprint(self._model)
        for model in self._models:
            self._set_kernels(model)

    def _new_graphs(self) -> graphs.Graphs | None:
        recorder = graphs.recorder_for(self.device)
        return None if recorder is None else graphs.Graphs(recorder)

    def _set_kernels(self, model: PhasicValueModel) -> None:
        for module in model.modules():
            if isinstance(module, RecurrentCore) and self.kernels.recurrent:
                module.kernel = self.kernels.recurrent.kernel
            # An ImpalaEncoder that a user's encoder function has made keeps the kernel that it was given.
            elif isinstance(module, ImpalaEncoder) and self.encoder in BUILT_IN_ENCODERS:
                module.kernel = "torch"
                if self.kernels.encoder.fused:
                    # With kernel=auto, a call that the C kernel does not support, such as an extension's call
                    # with float frames, falls back on torch. With kernel=fused it is an error.
                    module.kernel = self._config.kernel

    @property
    def on_gpu(self) -> bool:
        """Whether the model runs on a GPU.

        On a GPU, a few large calls are faster than many small ones, the CPU cores are free for the
        environments, and repeated runs agree only up to rounding.
        """
        return self.device.type != "cpu"

    @property
    def torch_threads(self) -> int:
        """The thread count for torch's operations. It is 1 if the fused encoder uses the threads instead."""
        return 1 if self.fuses_frames else self.threads

    @property
    def environment_threads(self) -> int:
        """The thread count for environments that can step in parallel. It does not change their results."""
        # With a GPU, `overlap` needs one core for the thread that launches the updates.
        spared = 1 if self.on_gpu and self._config.overlap else 0
        return self._config.threads or max(1, self.cores - spared)

    def _suitable_threads(self) -> int:
        # A run on a GPU needs only one CPU thread. So does an MLP, whose operations end
        # before a second thread wakes.
        if self.device.type == "cuda" or self.encoder == "mlp":
            return 1
        # The rounding of torch's sums depends on its thread count, and a rank's core count depends on the
        # number of ranks. So torch gets all cores only in a run of one worker, which always has one rank.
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
        """Move the model to the device, and compile it if asked. Every copy of the model needs this too."""
        for encoder in (model.policy_encoder, model.value_encoder):
            if self._config.compile and encoder is not None:
                # The encoder is compiled for static shapes. Dynamic ones would make the compiled code depend
                # on earlier calls, and so differ after a resume.
                encoder.compile(dynamic=False)
        if self.on_gpu:
            # The convolutions' weights are made channels-last like the frames, or cuDNN would
            # convert them at every call.
            for module in model.modules():
                if isinstance(module, ImpalaEncoder):
                    module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._models.add(model)
        if hasattr(self, "kernels"):
            self._set_kernels(model)
        return model.to(self.device)

    def rounding(self) -> dict[str, Any]:
        """Return the choices that change floating-point rounding, in the form that a checkpoint records."""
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
        """Adopt a resumed run's kernels, torch threads and micro-batch size, so that it rounds as before.

        A setting that the user has given takes precedence.

        Args:
            machine: The result of `rounding` that the checkpoint has stored.

        Returns:
            The stored entries that change the rounding and could not be adopted.
        """
        if machine["device"] != self.device.type:
            return {"device": machine["device"]}
        if self.on_gpu:
            # A resume on a GPU ignores the saved thread count and micro-batch size: it is never bit-identical
            # anyway, and the micro-batch must fit the present GPU.
            return {}
        config = self._config
        self._began_with = machine
        self.start(self._model, self._extension_changes_updates)
        compared = ["kernel", "vtrace_kernel", "recurrent_kernel", "compile"]
        # The saved thread count and micro-batch size are reused only with the same encoder kernel. With
        # another, they cannot make the run bit-identical, and could cost speed or memory.
        if machine["kernel"] == self.kernels.encoder.kernel:
            self.micro_batch = config.micro_batch or machine["micro_batch"] or self.micro_batch
            compared.append("micro_batch")
            if not self.kernels.encoder.fused:
                self.threads = config.threads or machine["threads"] or self.threads
                compared.append("threads")
        now = self.rounding()
        # An entry of `machine` is None if the saved run did not record it, which does not
        # count as a difference.
        return {name: machine[name] for name in compared if machine[name] not in (None, now[name])}

    @contextmanager
    def active(self) -> Iterator[None]:
        """Apply the run's global torch settings for the block, then restore them and the generators."""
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
            if hasattr(self, "kernels") and self.kernels.gpu_encoder and self.kernels.gpu_encoder.fused:
                stack.enter_context(gpu_encoder.using(self._config.precision))
            if self._config.compile:
                # torch.compile's recompile limits are raised, because each batch
                # shape is compiled separately.
                limits = {
                    "recompile_limit": MOST_COMPILED_SHAPES,
                    "accumulated_recompile_limit": MOST_COMPILED_SHAPES,
                }
                stack.enter_context(torch._dynamo.config.patch(limits))
            yield

    @contextmanager
    def explaining_a_full_device(self) -> Iterator[None]:
        """Turn a GPU's out-of-memory error in the block into a message that says what to change."""
        try:
            yield
        except torch.OutOfMemoryError:
            message = (
                f"Rank {self.world.rank} ran out of memory on {self.device}. Resume with --micro_batch "
                f"{max(1, self.micro_batch // 4)} (it is {self.micro_batch}), or put fewer ranks on each GPU."
            )
            # Running out of memory aborts the whole job, since the other ranks would wait
            # for this one for ever.
            if self.world.size > 1:
                abort(message)
            raise SharedError(message) from None

    def host_buffer(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Allocate host memory that `tensor` can send to a GPU without another copy and without waiting.

        torch keeps pinned memory for reuse, and hands it out again only when its transfers are over. A caller
        that overwrites its own buffer must first wait until the device has received the old contents.
        """
        return torch.empty(shape, dtype=dtype, pin_memory=self.device.type == "cuda")

    def tensor(self, array: Any) -> Tensor:
        """Return an array or tensor as a tensor on the model's device. It may share the original's memory."""
        tensor = torch.from_numpy(array) if isinstance(array, np.ndarray) else array
        if self.device.type == "cpu":
            return tensor
        if self.device.type == "cuda" and tensor.is_cpu:
            # A tensor goes to the GPU through pinned memory, so that the host need not wait for the copy.
            return tensor.contiguous().pin_memory().to(self.device, non_blocking=True)
        return tensor.to(self.device)

    def micro_batches(self, sequences: int, length: int, evenly: bool = False) -> Iterator[slice]:
        """Yield slices that divide a batch into micro-batches, and send a heartbeat before each.

        Args:
            sequences: The number of sequences in the batch.
            length: The number of steps in each sequence.
            evenly: Whether to make the sizes nearly equal. A BatchNorm needs that, because the statistics of
                a small last micro-batch would be useless.
        """
        starts: Sequence[int] = range(0, sequences, max(1, self.micro_batch // length))
        if evenly:
            count = max(1, min(len(starts), sequences * length // 2))
            starts = [sequences * index // count for index in range(count)]
        for start, stop in pairwise([*starts, sequences]):
            self.world.heartbeat()
            yield slice(start, stop)


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Set torch's thread count for the block."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def _cuda_switches(tf32: bool) -> Iterator[None]:
    """Let cuDNN time its algorithms, and allow TF32 only if asked: it rounds float32 inputs to 10 bits.

    From version 2.9 on, torch has both older and newer switches for TF32. Its compiler reads both kinds, and
    reading an older switch raises an error if the newer one disagrees. So this function sets both kinds. The
    older switches go first, because setting them overwrites the newer ones.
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

    # Reading torch's older TF32 flags raises if the user has set only the newer ones. The older flags then
    # still have their default values.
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
