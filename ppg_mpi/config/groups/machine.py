"""Where and how the arithmetic runs."""

from dataclasses import dataclass

from ppg_mpi.config.groups.base import Group, setting
from ppg_mpi.errors import InputError


@dataclass(frozen=True, kw_only=True)
class MachineSettings(Group):
    """The settings for devices, threads, kernels and communication."""

    title = "Machine"

    device: str = setting("auto", "where the model runs", choices=("auto", "cpu", "cuda"), bookkeeping=True)
    threads: int | None = setting(
        None,
        "CPU threads per rank; none uses all of the rank's cores if the results stay bit-identical, and "
        "else 1",
        ge=1,
        le=1024,
        bookkeeping=True,
    )
    kernel: str = setting(
        "auto",
        "whether the model, its updates and V-trace run in native kernels or in plain torch; fused "
        "requires a native kernel",
        choices=("auto", "fused", "torch"),
        bookkeeping=True,
    )
    precision: str = setting(
        "float32",
        "floating-point format of the encoder; tf32 is for GPUs",
        choices=("float32", "tf32", "bf16"),
    )
    compile: bool = setting(False, "run the encoder through torch.compile", bookkeeping=True)
    micro_batch: int | None = setting(
        None,
        "steps in each forward and backward pass, into which a minibatch is split; none chooses a size for "
        "the model and the device",
        ge=1,
        bookkeeping=True,
    )
    aux_store: str = setting(
        "auto",
        "whether observations for later phases are kept in memory, or rendered again by replaying the "
        "environments",
        choices=("auto", "memory", "replay"),
        needs="store",
        bookkeeping=True,
    )
    backend: str = setting(
        "mpi",
        "the library that sums the gradients over the ranks",
        choices=("mpi", "gloo", "nccl"),
        bookkeeping=True,
    )
    timeout: float = setting(
        600.0, "seconds without progress after which a rank counts as stuck", gt=0, bookkeeping=True
    )

    def _check(self) -> None:
        # A GPU's kernels take bf16. With device=auto, machine/kernels.py refuses it if the CPU is chosen.
        is_bf16_on_a_cpu = self.precision == "bf16" and self.device == "cpu"
        if self.kernel == "fused" and (self.compile or is_bf16_on_a_cpu):
            raise InputError(
                "kernel=fused does not work with compile, or with precision=bf16 on a CPU. Set kernel=auto."
            )
