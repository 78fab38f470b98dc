"""The standard cycle on one GPU, against the plain baseline on the same card. One round by default.

The argument `cpu` rehearses it at a tiny size.
"""

import os
import sys
from typing import Any

from scripts.bench.common import compare, job, report, training
from scripts.bench.cycle import CYCLE

DEVICE = "cpu" if "cpu" in sys.argv[1:] else "cuda"
ENVS, CYCLES = (CYCLE["num_envs"], 6) if DEVICE == "cuda" else (2, 3)
# One rank's games get all of the cores.
SIZED = CYCLE | {"device": DEVICE, "threads": None, "num_envs": ENVS, "aux_mbsize": ENVS // 2}
SIZED["interacts_total"] = CYCLES * CYCLE["workers"] * ENVS * CYCLE["nstep"]


def measure() -> list[dict[str, Any]]:
    os.environ.setdefault("ROUNDS", "1")
    os.environ["WARM_UP_ROWS"] = "1"  # As for the baseline: the first auxiliary phase chooses kernels.
    # The baseline has a rank for each worker, and torch's default, which is TF32 in convolutions.
    base = "plain PyTorch, OpenAI's way, 2 ranks on the GPU"
    precisions = ("float32", "tf32", "bf16") if DEVICE == "cuda" else ("float32",)
    choices = [("torch", "float32"), ("torch", "tf32"), *(("fused", precision) for precision in precisions)]
    ours = {
        f"cycle on the GPU, 1 rank, {kernel}, {precision}": training(
            1, **SIZED, kernel=kernel, precision=precision
        )
        for kernel, precision in choices
    }
    sides = {base: lambda: job(2, "-m", "scripts.bench.plain_ppg", DEVICE, ENVS)} | ours
    return compare(sides, [(name, base, 3) for name in ours])


if __name__ == "__main__":
    report(measure)
