"""`ppg-mpi sweep DIR --over NAME=A,B ...`: one run for each combination of values, and a table of them."""

import os
import shlex
import shutil
import statistics
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ppg_mpi.cli.flags import Parser, read_flags, train_parser
from ppg_mpi.config.values import read_value
from ppg_mpi.errors import InputError
from ppg_mpi.parallel.launcher import launched_processes
from ppg_mpi.plots.columns import return_column
from ppg_mpi.plots.groups import group_runs, read_run
from ppg_mpi.plots.scores import FINAL_SHARE, final_scores
from ppg_mpi.plots.table import aligned, number
from ppg_mpi.runs.printing import print_note, print_result
from ppg_mpi.sweeps import slurm
from ppg_mpi.sweeps.sweep import OUTPUT, Sweep
from ppg_mpi.sweeps.sweep_plan import PlannedRun, plan_runs, read_grid, require_effects

AddFlags = Callable[[Parser], Parser]


def main(argv: list[str]) -> int:
    """Run `ppg-mpi sweep` with these flags, and return the exit status."""
    if {"-h", "--help"} & set(argv):
        return print_help("sweep", __doc__, _with_own_flags)
    flags, common = read_own_and_common("sweep", argv, _with_own_flags)
    grid = read_grid(flags["over"])
    runs = plan_runs(flags["folder"], grid, common)
    # Only a new sweep is refused for varying a setting without effect, so that a begun one can always finish.
    if not any(run.folder.exists() for run in runs):
        require_effects(grid, runs)
    if flags["task"] is not None:
        runs = [runs[read_value("--task", flags["task"], int, lt=len(runs))]]
    elif flags["slurm"] and not all(run.finished for run in runs):
        for run in runs:
            run.check_environment()
        tasks = [run.index for run in runs if not run.finished]
        cpus = max(run.config.threads or 1 for run in runs)
        for answer in slurm.submit(
            flags["folder"], ["sweep", *argv], tasks, cpus, flags["jobs"], flags["sbatch"]
        ):
            print_note(answer)
        print_note(
            "When the jobs are over, the same command submits what is unfinished, or prints the table."
        )
        return 0

    sweep = Sweep(runs, flags["jobs"], print_note)
    sweep.run()
    if sweep.stopped_by:
        return stopped("sweep", sweep.stopped_by, flags["task"] is not None)
    print_result(_table([run for run in runs if run.finished]))
    for name, why in sweep.failed.items():
        print_note(f"{name} failed: {why}\n  See {flags['folder'] / name / OUTPUT}")
    return int(bool(sweep.failed))


def print_help(command: str, about: str | None, add_flags: AddFlags) -> int:
    """Print the --help of `sweep` or `tune`, which lists only that command's own flags."""
    parser = Parser(
        prog=f"ppg-mpi {command}",
        description=about,
        epilog="Every flag of ppg-mpi train is accepted too, and applies to all runs.",
    )
    print(add_flags(parser).format_help())
    return 0


def stopped(what: str, by_signal: int, is_task: bool) -> int:
    """Report that a signal stopped a sweep or search, and return exit status 75.

    A Slurm task that is about to reach its time limit requeues itself.
    """
    print_note(f"Stopped. The same command finishes the {what}.")
    if by_signal == slurm.TIME_WARNING and is_task:
        slurm.requeue()
    return os.EX_TEMPFAIL


def _with_own_flags(parser: Parser) -> Parser:
    add = parser.add_argument
    add("folder", metavar="DIR", help="the sweep's folder, which gets one run folder for each combination")
    add(
        "--over",
        metavar="NAME=A,B",
        action="append",
        required=True,
        help="a setting and the values to try; repeat the flag for more settings",
    )
    add(
        "--jobs",
        metavar="N",
        help="the most runs at a time, if memory allows (default: as many as the cores allow)",
    )
    add(
        "--task",
        metavar="N",
        help="run only this combination, counted from 0, as a task of a Slurm array does",
    )
    return with_slurm_flags(parser)


def with_slurm_flags(parser: Parser) -> Parser:
    """Add the --slurm and --sbatch flags to a parser, and return it."""
    add = parser.add_argument
    add("--slurm", action="store_true", help="submit a job array instead of running here")
    add("--sbatch", metavar="TEXT", help="more options for sbatch, as in --sbatch='--time=2:00:00 --mem=4G'")
    return parser


def read_own_and_common(
    command: str, argv: list[str], add_flags: AddFlags
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Parse the flags of `sweep` or `tune`. Return its own flags, and the settings that all runs share."""
    parser = add_flags(train_parser())
    parser.prog = f"ppg-mpi {command}"
    common = read_flags(argv, parser)
    own = (action.dest for action in add_flags(Parser(add_help=False))._actions)
    flags = {name: common.pop(name, None) for name in own}
    common.pop("resume", None)  # Sweeps and searches always resume, so --resume is accepted and ignored.
    if common.pop("trust", False) and "config" not in parser.parse_args(argv):
        raise InputError(f"{parser.prog} takes --trust only for --config. Name the modules in its flags.")
    if launched_processes() > 1:
        raise InputError(f"{parser.prog} starts its own processes. Run it without mpirun or srun.")
    if common.pop("log_dir", "auto") != "auto":
        raise InputError(f"{parser.prog} names its runs' folders itself, under DIR. Leave log_dir out.")
    folder = flags["folder"] = Path(flags["folder"]).expanduser()
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))
    if not (existing.is_dir() and os.access(existing, os.W_OK)) or (folder / "run.json").exists():
        raise InputError(f"{folder} is a run, a file, or not writable. Give a new folder to hold the runs.")
    flags["jobs"] = read_value("--jobs", flags["jobs"], int | None, ge=1)
    flags["task"] = read_value("--task", flags["task"], int | None, ge=0)
    if flags["sbatch"] and not flags["slurm"]:
        raise InputError("--sbatch has options for --slurm. Give --slurm too, or leave --sbatch out.")
    if flags["slurm"] and flags["task"] is None and not shutil.which("sbatch"):
        raise InputError(
            "--slurm needs sbatch, which is not on the PATH. Run this on the cluster's login host."
        )
    try:
        flags["sbatch"] = shlex.split(flags["sbatch"] or "")
    except ValueError as error:
        raise InputError(f"Cannot read --sbatch: {error}. Write it as you would after sbatch.") from None
    return flags, common


def _table(runs: list[PlannedRun]) -> str:
    """Format the final scores, with one row for each set of runs that differ only in their seed.

    Within each task, the best row comes first.
    """
    logs = {run.folder / "progress.csv": run for run in runs}
    column = return_column(logs)
    seeds = defaultdict(list)
    for log, run in logs.items():
        swept = [f"{k}={v}" for k, v in run.choices.items() if k not in ("seed", "env_name", "vec_env_fn")]
        task = run.config.vec_env_fn or run.config.env_name
        seeds[task, " ".join(swept)].append(read_run(log, column, None, None))
    groups: dict[tuple[str, str], list[float]] = {}
    for (task, label), repeats in seeds.items():
        # The seeds of one table row split into several groups only if the user edited the environment's
        # function between two of them.
        for group in (variants := group_runs(repeats)):
            scored = [run for own in group.runs.values() for run in own if len(run.steps)]
            full_label = f"{label} {group.label}".strip() if len(variants) > 1 else label
            groups[task, full_label] = final_scores(scored, None).tolist()
    rows = [["task", "seeds", "mean", "std", "lowest", "highest", "settings"]]
    for (task, label), scores in sorted(
        groups.items(), key=lambda item: (item[0][0], -statistics.fmean(item[1] or [-1e300]))
    ):
        std = statistics.stdev(scores) if len(scores) > 1 else None
        figures = [statistics.fmean(scores), std, min(scores), max(scores)] if scores else [None] * 4
        rows.append([task, str(len(scores)), *map(number, figures), label])
    return f"Final {column}: each run's mean over the last {FINAL_SHARE:.0%} of its steps\n{aligned(rows)}"
