"""What the benchmarks share: alternating timings, jobs under mpirun, and the report."""

import argparse
import json
import os
import platform
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any


def timed(work: Callable[[], object], repeats: int = 1) -> float:
    """Seconds per call."""
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    return (time.perf_counter() - start) / repeats


def alternate(sides: dict[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """The median of what each side returns. Taking turns spreads the machine's drift over all of them."""
    results = [{name: side() for name, side in sides.items()} for _ in range(rounds)]
    return {name: statistics.median(result[name] for result in results) for name in sides}


def peak_mb() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def job(ranks: int, *python_args: object, cwd: Path | None = None) -> Any:
    """Run Python under mpirun, and return the JSON on the last line that it prints."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command = ["mpirun", "-np", str(ranks), sys.executable, *map(str, python_args)]
    done = subprocess.run(command, env={**os.environ, "PATH": path}, cwd=cwd, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{' '.join(command)} failed:\n{done.stdout}\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def hardware() -> str:
    import torch

    cpu_info = Path("/proc/cpuinfo")
    lines = cpu_info.read_text().splitlines() if cpu_info.exists() else []
    name = next((line.split(": ")[1] for line in lines if line.startswith("model name")), platform.machine())
    gpu = f", {torch.cuda.get_device_name()}" if torch.cuda.is_available() else ""
    capability = torch.backends.cpu.get_cpu_capability()
    return f"{name} ({capability}), {os.cpu_count()} cores{gpu}, torch {torch.__version__}"


def format_row(row: dict[str, Any]) -> str:
    target = row.get("target")
    peak = row.get("peak_mb")
    verdict = "" if target is None else f"{target:.3g}x, {'reached' if row['speedup'] >= target else 'SHORT'}"
    figures = [f"{row[side]:,.{0 if row[side] >= 100 else 2}f} {row['unit']}" for side in ("ours", "theirs")]
    ratio = f"{row['speedup']:.2f}x"
    memory = f"{peak:.0f}" if peak else ""
    return f"| {' | '.join([row['work'], row['against'], *figures, ratio, verdict, memory])} |"


def report(measure: Callable[[], list[dict[str, Any]]]) -> None:
    """Run a benchmark and print its rows: as a Markdown table, or with --json as JSON."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--json", action="store_true")
    as_json = parser.parse_known_args()[0].json
    rows = measure()
    if as_json:
        print(json.dumps({"hardware": hardware(), "rows": rows}))
        return
    print("| work | against | ours | theirs | ratio | goal | peak MB |\n" + "|---" * 7 + "|")
    print("\n".join(map(format_row, rows)), hardware(), sep="\n\n")


def training(ranks: int, **settings: object) -> Callable[[], dict[str, Any]]:
    """A side for `compare`: our trainer with these settings."""
    return lambda: job(ranks, "-m", "scripts.bench.timed_run", json.dumps(settings))


def compare(
    sides: dict[str, Callable[[], dict[str, Any]]], pairs: list[tuple[str, str, float | None]]
) -> list[dict[str, Any]]:
    """Rows for (ours, theirs, goal) pairs of sides, each of which returns its `speed` and `peak_mb`."""
    last: dict[str, dict[str, Any]] = {}

    def speed_of(name: str) -> float:
        last[name] = sides[name]()
        print(f"{name}: {last[name]['speed']:,.1f} steps/s", file=sys.stderr, flush=True)
        return last[name]["speed"]

    speed = alternate({name: partial(speed_of, name) for name in sides}, int(os.environ.get("ROUNDS", 3)))
    return [
        {
            "work": ours,
            "against": theirs,
            "unit": "steps/s",
            "ours": speed[ours],
            "theirs": speed[theirs],
            "speedup": speed[ours] / speed[theirs],
            "target": goal,
            "peak_mb": last[ours]["peak_mb"],
            "their_peak_mb": last[theirs]["peak_mb"],
            "shares": last[ours].get("shares"),
        }
        for ours, theirs, goal in pairs
    ]
