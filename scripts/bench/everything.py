"""Every CPU benchmark that needs no root, in one table. Set ROUNDS=1 for a quicker, noisier one."""

from importlib import import_module
from typing import Any

from scripts.bench.common import report

BENCHMARKS = "cycle encoder mimic peers recurrent scale simulators small solver update vtrace"


def measure() -> list[dict[str, Any]]:
    return [row for name in BENCHMARKS.split() for row in import_module(f"scripts.bench.{name}").measure()]


if __name__ == "__main__":
    report(measure)
