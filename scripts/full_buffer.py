"""Memory and checkpoint size with the paper's full auxiliary buffer, over several cycles.

    mpirun -np 2 python scripts/full_buffer.py

The encoder is tiny and there is one auxiliary epoch, so that this takes minutes. Exits 1 beyond a limit.
"""

import sys
import tempfile
from pathlib import Path

import psutil
import torch
from mpi4py import MPI

from ppg_mpi import train_fn

CYCLES = 2
N_PI = 32
MEMORY_LIMIT_MB = 2000
CHECKPOINT_LIMIT_MB = 500
GROWTH_LIMIT = 1.02


class Glance(torch.nn.Module):
    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(8 * 8 * 3, 8)

    def forward(self, frames: torch.Tensor) -> torch.Tensor:
        return self.layer(frames[:, ::8, ::8].flatten(1) / 255).tanh()


def main() -> None:
    comm = MPI.COMM_WORLD
    peaks = []
    held = []
    sizes = []
    settings = {"preset": "ppg", "env_name": "starpilot", "n_aux_epochs": 1, "seed": 0, "device": "cpu"}

    def after_each_cycle(row: dict[str, float]) -> None:
        if row["Iter"] and row["Iter"] % N_PI == 0:
            peaks.append(round(row["CpuMaxMemory"] / 1e6))
            held.append(round(psutil.Process().memory_info().rss / 1e6))
            # The newest checkpoint is from the auxiliary phase, so it has the whole buffer.
            newest = max((folder / "checkpoints").iterdir())
            sizes.append(round(sum(path.stat().st_size for path in newest.iterdir()) / 1e6))

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(comm.bcast(scratch))
        settings |= {"encoder": Glance, "log_dir": folder, "checkpoint_minutes": 0.25}
        train_fn(**settings, callback=after_each_cycle, interacts_total=(CYCLES * N_PI + 1) * 65536)
    if comm.rank == 0:
        print(f"MB after each cycle. Peak of any rank: {peaks}; held by rank 0: {held}; checkpoint: {sizes}")
        sys.exit(
            max(sizes) > CHECKPOINT_LIMIT_MB or peaks[-1] > min(MEMORY_LIMIT_MB, GROWTH_LIMIT * peaks[0])
        )


if __name__ == "__main__":
    main()
