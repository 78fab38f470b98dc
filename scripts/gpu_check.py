"""All that needs a GPU, most valuable first, within a time limit: `python -m scripts.gpu_check [STEP ...]`.

It needs no network. Each step's output goes to a file as it comes, so a check that is cut off leaves figures.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

import torch

TESTS = "tests/training/test_gpu.py tests/training/test_golden.py tests/parallel tests/ops"
STEPS = {
    "learning": "ppg_mpi train --preset rapid --env_name starpilot --interacts_total 350k --seed 0 "
    "--device cuda --log_dir none",
    "tests": f"pytest --quiet --tb=short --numprocesses 6 -k cuda {TESTS}",
    "cycle": "scripts.bench.gpu",
    "vtrace": "scripts.bench.vtrace --device cuda",
}


def run_step(name: str, folder: Path, seconds: float) -> str:
    """Runs it for at most `seconds`, and returns its outcome in words."""
    # `timeout` ends a step's ranks and test processes too, which Python's own time limit would leave running.
    command = ["timeout", "--kill-after=5", f"{seconds:.0f}", sys.executable, "-um", *STEPS[name].split()]
    with (folder / f"{name}.txt").open("w") as output:
        status = subprocess.run(command, stdout=output, stderr=subprocess.STDOUT).returncode
    return {0: "passed", 124: "ran out of time"}.get(status, "failed")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", default=list(STEPS), help=f"of {', '.join(STEPS)}")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-check"))
    parser.add_argument("--minutes", type=float, default=8)
    args = parser.parse_args()
    if unknown := set(args.steps) - set(STEPS):
        parser.error(f"there is no step {min(unknown)}")
    if not torch.cuda.is_available():
        parser.error("torch finds no GPU")
    args.out.mkdir(parents=True, exist_ok=True)
    deadline, outcomes = time.monotonic() + 60 * args.minutes, []
    for name in args.steps:
        start = time.monotonic()
        outcomes.append(run_step(name, args.out, deadline - start) if deadline - start >= 1 else "not begun")
        print(f"{name}: {outcomes[-1]} after {time.monotonic() - start:.0f} s; see {args.out / name}.txt")
        sys.stdout.flush()
    return int(set(outcomes) != {"passed"})


if __name__ == "__main__":
    sys.exit(main())
