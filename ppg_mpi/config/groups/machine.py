"""Where and how the arithmetic runs."""

from dataclasses import dataclass

from ppg_mpi.config.groups.base import Group, setting
from ppg_mpi.errors import InputError


@dataclass(frozen=True, kw_only=True)
class MachineSettings(Group):
    title = "Machine"

    device: str = setting("auto", "where the model runs", choices=("auto", "cpu", "cuda"), bookkeeping=True)
    threads: int | None = setting(
        None,
        "threads per rank; none uses the rank's cores if the results stay bit-identical, else 1",
        ge=1,
        le=1024,
        bookkeeping=True,
    )
    kernel: str = setting(
        "auto",
        "native code or plain torch, for the model, its updates and V-trace; fused insists on a kernel",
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
        "steps per pass through the model; none chooses for the model and the device",
        ge=1,
        bookkeeping=True,
    )
    aux_store: str = setting(
        "auto",
        "keep the frames that later phases read, or render them again",
        choices=("auto", "memory", "replay"),
        needs="store",
        bookkeeping=True,
    )
    backend: str = setting(
        "mpi", "the library that sums the gradients", choices=("mpi", "gloo", "nccl"), bookkeeping=True
    )
    timeout: float = setting(
        600.0, "seconds without progress after which a rank counts as stuck", gt=0, bookkeeping=True
    )

    def _check(self) -> None:
        if self.kernel == "fused" and (self.compile or self.precision == "bf16"):
            raise InputError("kernel=fused excludes compile and precision=bf16. Set kernel=auto.")
