"""The runs behind docs/defaults.md: each task with no setting but its name, a seed and its length.

python -m scripts.default_trials FOLDER [--jobs N] [--only PATTERN]   trains what has no curve yet
python -m scripts.default_trials --table                              prints the table of the curves
"""

import argparse
import math
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ppg_mpi.plots.columns import SECONDS, STEPS, Curve, read_column
from scripts.release import ROOT

TUNED = (
    "HalfCheetah-v5", "Hopper-v5", "Walker2d-v5", "Ant-v5",
    "Acrobot-v1", "LunarLander-v3", "MountainCarContinuous-v0", "CartPole-v1",
)  # fmt: skip
UNTUNED = (
    "Pendulum-v1", "Humanoid-v5",
    "Swimmer-v5", "Reacher-v5", "Pusher-v5", "BipedalWalker-v3",
)  # fmt: skip
# CarRacing showed the need for the rule that pedals start released, so it counts as tuned.
CAR = "CarRacing-v3"
ATARI = ("ALE/Pong-v5", "ALE/Breakout-v5", "ALE/Qbert-v5", "ALE/SpaceInvaders-v5")
SEEDS = (100, 101, 102)  # None of them was used for tuning.
COLUMN = "EpRewRecent"
POINTS = 50  # of a curve; the last one is a run's final return


class Trial(NamedTuple):
    side: str
    task: str
    run: int
    flags: tuple[str, ...] = ()

    @property
    def curve(self) -> Path:
        name = self.task.removeprefix("ALE/")
        return ROOT / "docs" / "curves" / f"{self.side}-run{self.run}" / f"progress-{name}.csv"


def trials() -> list[Trial]:
    """In the order of their worth, since a queue may not get to its end."""
    tasks = (*UNTUNED, *TUNED)
    ours = [[Trial("defaults", task, run) for task in tasks] for run in range(len(SEEDS))]
    control = [Trial("control", task, 0, ("--preset=control",)) for task in tasks]
    # The published figures are without sticky actions.
    no_sticking = ('--env_kwargs={"repeat_action_probability": 0}',)
    images = [Trial("defaults", game, 0, no_sticking) for game in ATARI] + [Trial("defaults", CAR, 0)]
    return [*ours[0], *ours[1], *control, *ours[2], *images]


def train(trial: Trial, folder: Path) -> None:
    if trial.curve.exists():
        return
    run = folder / trial.curve.parent.name / trial.curve.stem
    flags = [f"--env_name={trial.task}", f"--seed={SEEDS[trial.run]}", *trial.flags]
    command = [sys.executable, "-m", "ppg_mpi", "train", *flags, "--threads=1", "--quiet", "--resume"]
    was_begun = run.exists()
    process = subprocess.Popen([*command, f"--log_dir={run}"])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        print(f"FAILED: {trial}", file=sys.stderr)
        return
    # CPU time hardly depends on what else the machine is doing. It is spread evenly over the steps.
    seconds = math.nan if was_begun else usage.ru_utime + usage.ru_stime
    column = read_column(run / "progress.csv", COLUMN)
    points = []
    for part in np.array_split(np.arange(len(column.steps)), POINTS):
        steps = column.steps[part[-1]]
        points.append((steps, column.values[part].mean(), seconds * steps / column.steps[-1]))
    write_curve(trial.curve, points)


def write_curve(path: Path, points: Sequence[tuple[float, float, float]]) -> None:
    """Each point has the steps so far, the mean return since the last point, and the CPU seconds so far."""
    rows = [f"{steps:.0f},{value:.2f},{seconds:.1f}" for steps, value, seconds in points]
    path.parent.mkdir(exist_ok=True)
    path.write_text("\n".join([f"{STEPS},{COLUMN},{SECONDS}", *rows, ""]))


def scores(values: Sequence[float]) -> str:
    return "; ".join(f"{value:,.{0 if abs(value) >= 50 else 1}f}" for value in values)


def table() -> str:
    """Each task's final returns, and the mean CPU time of its runs with the default settings."""
    curves: dict[str, dict[str, list[Curve]]] = {}
    for trial in trials():
        if trial.curve.exists():
            sides = curves.setdefault(trial.task, {"defaults": [], "control": []})
            sides[trial.side].append(read_column(trial.curve, COLUMN))
    lines = ["| Task | Mean | Each seed | `control` | CPU minutes |", "|---|---|---|---|---|"]
    for task, sides in curves.items():
        finals = [curve.values[-1] for curve in sides["defaults"]]
        control = [curve.values[-1] for curve in sides["control"]]
        minutes = np.nanmean([curve.seconds[-1] for curve in sides["defaults"]]) / 60
        name = f"{task} *" if task in (*TUNED, CAR) else task
        cells = [name, scores([np.mean(finals)]), scores(finals), scores(control), f"{minutes:.1f}"]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, nargs="?", help="for the runs")
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time, each on one core")
    parser.add_argument("--only", default="", help="a regular expression for a curve's path")
    parser.add_argument("--table", action="store_true")
    args = parser.parse_args()
    if args.folder:
        wanted = [trial for trial in trials() if re.search(args.only, str(trial.curve))]
        with ThreadPoolExecutor(args.jobs) as pool:
            list(pool.map(lambda trial: train(trial, args.folder), wanted))
    if args.table:
        print(table())


if __name__ == "__main__":
    main()
