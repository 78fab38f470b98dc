"""What the scripts that train and then judge a run have in common."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from ppg_mpi.plots.columns import SECONDS, read_column


def split_flags(words: list[str]) -> tuple[list[str], list[str]]:
    """A script's own, and those after `--`, which go to every run."""
    at = words.index("--") if "--" in words else len(words)
    return words[:at], words[at + 1 :]


def train(folder: Path, ranks: int, *flags: str) -> None:
    """Begin or continue the run in that folder. Of two flags of one name, the later counts."""
    by_name = {}
    for flag in flags:
        if flag.startswith("--"):
            name = flag.partition("=")[0]
            by_name[name] = []
        by_name[name].append(flag)
    launcher = ["mpirun", "-np", str(ranks)] if ranks > 1 else []
    command = [
        *launcher,
        sys.executable,
        "-m",
        "ppg_mpi",
        "train",
        "--resume",
        "--quiet",
        f"--log_dir={folder}",
    ]
    subprocess.run([*command, *(word for words in by_name.values() for word in words)], check=True)


def evaluate(run: Path, *flags: str) -> dict[str, Any]:
    command = [sys.executable, "-m", "ppg_mpi", "eval", str(run), "--json", *flags]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def seconds_of(run: Path) -> float:
    return float(read_column(run / "progress.csv", SECONDS).values[-1])
