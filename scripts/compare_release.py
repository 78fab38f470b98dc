"""Holds this tree to an earlier release, from git's history: its results and its docs.

python -m scripts.compare_release bits docs [--commit COMMIT]
"""

import argparse
import csv
import hashlib
import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import safetensors.numpy

from scripts import release

# Cut short, but through an auxiliary phase and into the next cycle.
SHORT = "--num_envs 8 --nstep 8 --n_pi 2 --n_aux_epochs 2 --interacts_total 768 --env_name chaser"
# The releases sum the fused encoder's gradients in another order, and have other automatic micro-batches.
SHORT += " --kernel torch --micro_batch 16"
RUNS = [
    f"--preset ppg {SHORT}",
    f"--preset ppg-ewma {SHORT}",
    f"--preset ppg-fast {SHORT} --staleness 1 --n_epoch_vf 2",
    f"--preset ppo {SHORT} --n_aux_epochs 0",
    f"--preset impala {SHORT} --staleness 1",
    "--preset control --interacts_total 8192 --normalize_obs false",
    "--preset control --interacts_total 8192 --normalize_obs false --env_name MountainCarContinuous-v0",
    "--preset demo --interacts_total 9216 --kernel torch --micro_batch 16",
]
COSTS = ("Misc/TimeElapsed", "IPS_total", "CpuMaxMemory", "Time/")
# Later flags win, so these make any documented training command brief.
BRIEF = "--interacts_total 1 --num_envs 8 --nstep 8 --eval_episodes 2"


def python(tree: Path, *words: object, cwd: Path, ranks: int = 1) -> str:
    """Run Python on the package in `tree`, and return what it prints."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command = ["mpirun", "-np", str(ranks), sys.executable, *map(str, words)]
    env = os.environ | {"PATH": path, "PYTHONPATH": str(tree)}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if done.returncode:
        sys.exit(f"FAILED: {shlex.join(command)}\n{done.stdout}{done.stderr}")
    return done.stdout


def bits(old: Path, scratch: Path) -> None:
    def outcome(tree: Path, flags: str) -> tuple[str, list[dict[str, str]]]:
        folder = Path(tempfile.mkdtemp(dir=scratch))
        python(
            tree,
            "-m",
            "ppg_mpi",
            "train",
            *flags.split(),
            "--seed=0",
            "--threads=1",
            f"--log_dir={folder}",
            cwd=scratch,
        )
        rows = [
            row
            for log in sorted(folder.glob("*.csv"))
            for row in csv.DictReader(log.read_text().splitlines())
        ]
        logged = [{name: cell for name, cell in row.items() if not name.startswith(COSTS)} for row in rows]
        weights = sorted(safetensors.numpy.load_file(folder / "model.safetensors").items())
        return hashlib.sha256(b"".join(array.tobytes() for _, array in weights)).hexdigest(), logged

    for flags in RUNS:
        theirs = outcome(old, flags)
        ours = outcome(release.ROOT, flags)
        shared = [
            {name: row[name] for name in old_row} for old_row, row in zip(theirs[1], ours[1], strict=True)
        ]
        if theirs != (ours[0], shared):
            sys.exit(f"DIFFERENT {'logs' if theirs[0] == ours[0] else 'weights'}: {flags}")
        print(f"same weights and logs: {flags}", flush=True)


def docs(old: Path, scratch: Path) -> None:
    """Runs the Python blocks and the training commands. The other commands run on what those leave."""
    text = "\n".join(page.read_text() for page in [old / "README.md", *sorted(old.glob("docs/*.md"))])
    blocks = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    for code in blocks:
        python(release.ROOT, "-c", code, cwd=scratch)
    print(f"{len(blocks)} Python blocks run", flush=True)
    fenced = "\n".join(re.findall(r"^```\w*\n(.*?)^```", text, re.DOTALL | re.MULTILINE)).replace("\\\n", " ")
    lines = re.findall(r"ppg-mpi (.*)", fenced) + [
        f"train {flags}" for flags in re.findall(r"\| `(--[^`]*preset[^`]*)`", text)
    ]
    brief = [*BRIEF.split(), "--nstep=128", "--eval_every=1", "--env_name=starpilot", "--num_levels=2"]
    python(release.ROOT, "-m", "ppg_mpi", "train", *brief, "--log_dir=given/run", cwd=scratch)
    for number, line in enumerate(lines):
        command, *words = shlex.split(
            re.sub(r"\b[NKC]\b", "4", line.replace("$preset", "ppo")), comments=True
        )
        if command == "train":
            words += [*BRIEF.split(), f"--log_dir=trained/{number}"]
        elif command == "eval":
            words = ["given/run", *words[1:], "--episodes=2", "--video_seconds=1"]
        elif command == "plot":
            words = ["given", *(word for word in words if not word.startswith(("runs/", "results/", "RUN")))]
            words += ["--labels", "one"] * ("--labels" in words)
        python(release.ROOT, "-m", "ppg_mpi", command, *words, cwd=scratch)
    print(f"{len(lines)} commands run, cut short", flush=True)


def main() -> None:
    checks = {check.__name__: check for check in (bits, docs)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checks", nargs="+", choices=checks)
    parser.add_argument("--commit", default=release.RELEASES[-1])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        old = release.unpack(args.commit, Path(scratch, "release"))
        if old is None:
            sys.exit(f"git does not have {args.commit}. Fetch the whole history.")
        if "bits" in args.checks:
            release.build(old)
        for name in args.checks:
            checks[name](old, Path(scratch))


if __name__ == "__main__":
    main()
