"""The standard cycle on one GPU, against the plain baseline on the same card. One round by default."""

import os
from typing import Any

from scripts.bench.common import compare, job, report, training
from scripts.bench.cycle import CYCLE

LONGER = CYCLE | {"device": "cuda", "interacts_total": 6 * 4096}


def measure() -> list[dict[str, Any]]:
    os.environ.setdefault("ROUNDS", "1")
    os.environ["WARM_UP_ROWS"] = "1"  # As for the baseline: the first auxiliary phase chooses kernels.
    # The baseline has a rank for each worker, and torch's default, which is TF32 in convolutions.
    base = "plain PyTorch, OpenAI's way, 2 ranks on the GPU"
    ours = {
        f"cycle on the GPU, {ranks} rank(s), {precision}": training(ranks, **LONGER, precision=precision)
        for ranks, precision in [(1, "float32"), (1, "tf32"), (1, "bf16"), (2, "tf32")]
    }
    sides = {base: lambda: job(2, "-m", "scripts.bench.plain_ppg", "cuda")} | ours
    return compare(sides, [(name, base, 3) for name in ours])


if __name__ == "__main__":
    report(measure)
