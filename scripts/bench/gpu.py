"""The standard cycle on one GPU, in each precision, with and without compiling."""

from typing import Any

from scripts.bench.common import compare, report, training
from scripts.bench.cycle import CYCLE

LONGER = CYCLE | {"device": "cuda", "interacts_total": 6 * 4096}


def measure() -> list[dict[str, Any]]:
    base = "cycle on the GPU, 1 rank, float32"
    others = {
        "bf16": training(1, **LONGER, precision="bf16"),
        "bf16, compile": training(1, **LONGER, precision="bf16", compile=True),
        "backend=nccl": training(1, **LONGER, backend="nccl"),
        "2 ranks on the one GPU": training(2, **LONGER),
    }
    return compare({base: training(1, **LONGER)} | others, [(name, base, None) for name in others])


if __name__ == "__main__":
    report(measure)
