"""Every CPU benchmark in one table. Set ROUNDS=1 for a quicker, noisier one."""

from typing import Any

from scripts.bench import (
    cycle,
    encoder,
    mimic,
    peers,
    recurrent,
    scale,
    simulators,
    small,
    solver,
    update,
    vtrace,
)
from scripts.bench.common import report


def measure() -> list[dict[str, Any]]:
    return [
        row
        for benchmark in (
            cycle,
            encoder,
            mimic,
            peers,
            recurrent,
            scale,
            simulators,
            small,
            solver,
            update,
            vtrace,
        )
        for row in benchmark.measure()
    ]


if __name__ == "__main__":
    report(measure)
