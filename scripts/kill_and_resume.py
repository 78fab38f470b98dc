"""Kill a run with SIGKILL at random moments, resume it each time, and compare it with an unbroken run.

Every third kill waits for a checkpoint to be half written. The jobs take turns on the numbers of ranks.
"""

import argparse
import contextlib
import csv
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil

COMMON = """
    --seed 0 --threads 1 --device cpu --workers 4 --num_envs 2 --nstep 8 --nminibatch 2 --n_pi 2
    --n_aux_epochs 2 --staleness 1 --kl_ewma_decay 0.9 --checkpoint_minutes 0.001 --resume
"""
RUNS = {
    # It has just enough weights for the ranks to share Adam's step.
    "procgen": "--env_name starpilot --chans 4,4,4 --outsize 400 --aux_store replay",
    "recurrent": "--env_name CartPole-v1 --recurrent lstm --recurrent_size 8",
    "extension": "--env_name MountainCar-v0 --normalize_obs --extension scripts.examples.rnd:RND --optimizer "
    "soap",
}
COST_COLUMNS = ("Misc/TimeElapsed", "IPS_total", "CpuMaxMemory", "Time/")
# Each job is given more iterations than it can finish before it is killed.
ITERATIONS_AHEAD = {"procgen": 15, "recurrent": 40, "extension": 40}


def start(folder: Path, ranks: int, iterations: int, *more: str) -> subprocess.Popen[bytes]:
    train = [
        sys.executable,
        "-m",
        "ppg_mpi",
        "train",
        *COMMON.split(),
        *RUNS[folder.parent.name].split(),
        f"--log_dir={folder}",
    ]
    return subprocess.Popen(
        ["mpirun", "-np", str(ranks), *train, f"--interacts_total={64 * iterations}", *more],
        env=os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"},
        stdout=subprocess.DEVNULL,
        cwd=Path(__file__).parent.parent,
    )


def wait_until(happened: Callable[[], bool], job: subprocess.Popen[bytes]) -> None:
    while not happened():
        if job.poll() is not None:
            sys.exit(f"The job ended by itself, with status {job.returncode}, before it could be killed.")
        time.sleep(0.001)


def kill_one_job(folder: Path, ranks: int, iterations: int, delay: float, during_save: bool) -> bool:
    """Returns whether the kill left half a checkpoint."""
    record = folder / "run.json"
    partials = "checkpoints/.partial*"
    before = record.read_bytes() if record.exists() else b""
    job = start(folder, ranks, iterations)
    wait_until(lambda: record.exists() and record.read_bytes() != before, job)
    processes = psutil.Process(job.pid).children(recursive=True)
    left_over = set(folder.glob(partials))

    def is_saving() -> bool:
        try:
            return any(any(partial.iterdir()) for partial in set(folder.glob(partials)) - left_over)
        except FileNotFoundError:
            return False

    time.sleep(delay)
    wait_until(is_saving if during_save else lambda: True, job)
    for process in [*reversed(processes), job]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    job.wait()
    psutil.wait_procs(processes, timeout=0.5)
    return is_saving()


def outcome(folder: Path) -> list[object]:
    logs = [
        csv.DictReader((folder / log).read_text().splitlines()) for log in ("progress.csv", "aux_phase.csv")
    ]
    rows = [{k: v for k, v in row.items() if not k.startswith(COST_COLUMNS)} for log in logs for row in log]
    return [(folder / "model.safetensors").read_bytes(), rows]


def check(folder: Path, kills: int, rank_counts: list[int], rng: random.Random) -> None:
    broken = folder / "broken"
    unbroken = folder / "unbroken"
    iterations = 0
    in_saves = 0
    for kill in range(kills):
        log = broken / "progress.csv"
        done = log.read_text().count("\n") if log.exists() else 0
        iterations = max(iterations, done + ITERATIONS_AHEAD[folder.name])
        ranks = rank_counts[kill % len(rank_counts)]
        delay = rng.uniform(0, 0.5)
        in_saves += kill_one_job(broken, ranks, iterations, delay, during_save=kill % 3 == 1)
    seldom = "--checkpoint_minutes=10"  # Nothing kills these two.
    if start(broken, 2, iterations, seldom).wait() or start(unbroken, 1, iterations, seldom).wait():
        sys.exit("A job failed.")
    if outcome(broken) != outcome(unbroken):
        sys.exit(f"{folder.name}: the killed run's weights or logs differ from the unbroken run's.")
    if left := [path for path in broken.rglob(".*") if path.name != ".lock"]:
        sys.exit(f"{folder.name}: temporary files are left: {left}")
    print(f"{folder.name}: {kills} kills, {in_saves} of them during a save: weights and logs are identical.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20, help="for each run")
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--ranks", nargs="+", type=int, default=[2, 1, 4])
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.runs:
            check(Path(scratch, name), args.kills, args.ranks, random.Random(args.seed))


if __name__ == "__main__":
    main()
