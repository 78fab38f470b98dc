"""All that needs a GPU, most valuable first, within a time limit: `python -m scripts.gpu_check [STEP ...]`.

It needs no network. Output goes to report.txt as it comes, so a check that is cut off leaves figures.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import TextIO

import torch

from scripts.bench.common import hardware

TESTS = "tests/training/test_gpu.py tests/training/test_golden.py tests/parallel/test_solver.py tests/ops"
TESTS += " tests/kernels/test_gpu_encoder.py tests/training/test_soap_bases.py"
TESTS += " tests/machine/test_graphs.py"  # Its imitation of `benchmark` gives a rehearsal one test to run.
OWN = "scripts.gpu_steps {step} {device} {seconds} {out}"
# Each step's module with its arguments, and its share of the time. What one leaves over goes to the next.
STEPS = {
    "benchmark": (OWN, 80),
    "tests": (f"pytest --quiet --tb=short --numprocesses {{jobs}} -k {{which}} {TESTS}", 110),
    "choices": (OWN, 50),
    "cycle": ("scripts.bench.gpu {device}", 70),
    "simulator": (OWN, 35),
    "vtrace": ("scripts.bench.vtrace --device {device}", 25),
    "profiles": (OWN, 45),
    "cores": (OWN, 50),
    "paper": (OWN, 0),  # It gets only what the others leave.
}
GRACE_SECONDS = 5  # For a step that ignores the request to end.
LEAST_SECONDS = 15  # A step with less would only start Python.


def run_step(name: str, seconds: float, device: str, out: Path, report: TextIO) -> str:
    """Runs it for at most `seconds`, and returns its outcome in words."""
    fields = {"step": name, "device": device, "seconds": int(seconds), "out": out}
    fields |= {"jobs": min(8, len(os.sched_getaffinity(0))), "which": "cuda or benchmark"}
    arguments = [word.format(**fields) for word in STEPS[name][0].split()]
    # `timeout` ends a step's ranks and test processes too, which Python's own time limit would leave running.
    command = [
        "timeout",
        f"--kill-after={GRACE_SECONDS}",
        str(int(seconds)),
        sys.executable,
        "-um",
        *arguments,
    ]
    env = os.environ | ({"ROUNDS": "1"} if device == "cpu" else {})
    status = subprocess.run(command, stdout=report, stderr=subprocess.STDOUT, env=env).returncode
    return {0: "done", 124: "ran out of time"}.get(status, "failed")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", default=list(STEPS), help=f"of {', '.join(STEPS)}")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-check"))
    parser.add_argument("--minutes", type=float, default=8)
    parser.add_argument(
        "--device", choices=("cuda", "cpu"), default="cuda", help="cpu rehearses each step at a tiny size"
    )
    args = parser.parse_args()
    if unknown := set(args.steps) - set(STEPS):
        parser.error(f"there is no step {min(unknown)}")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU. `make gpu-pack` packs the check for a machine that has one")
    args.out.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + 60 * args.minutes - 2 * GRACE_SECONDS  # Importing torch has taken some too.
    failed = False
    with (args.out / "report.txt").open("a", buffering=1) as report:
        print(f"# {hardware()}", file=report)
        if args.device == "cpu":
            print("This is a rehearsal on a CPU, at tiny sizes. Its figures mean nothing.", file=report)
        for position, name in enumerate(args.steps):
            start = time.monotonic()
            shares = [STEPS[one][1] for one in args.steps[position:]]
            seconds = (deadline - start) * (shares[0] / sum(shares) if sum(shares) else 1)
            print(f"\n## {name}\n", file=report)
            outcome = "not begun"
            if seconds >= LEAST_SECONDS:
                outcome = run_step(name, seconds, args.device, args.out, report)
            failed |= outcome == "failed" or (outcome != "done" and shares[0] > 0)
            for file in report, sys.stdout:
                print(f"{name}: {outcome} after {time.monotonic() - start:.0f} s", file=file, flush=True)
    print(f"See {report.name}")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
