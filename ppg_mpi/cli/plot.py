"""`ppg-mpi plot RUN...`: a table of final scores, and learning curves."""

import argparse
import importlib.util
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ppg_mpi.cli.flags import Parser, user_path
from ppg_mpi.config.values import read_value
from ppg_mpi.envs.games import GAMES_BY_MODE
from ppg_mpi.envs.scores import has_normalized_score
from ppg_mpi.envs.task_lists import names_in
from ppg_mpi.errors import InputError, did_you_mean
from ppg_mpi.plots.columns import MEAN_RETURN, RECENT_RETURN, SECONDS, return_column
from ppg_mpi.plots.groups import (
    Group,
    Run,
    find_logs,
    group_runs,
    identify,
    mode_in_path,
    read_runs,
    split_off_repeats,
)
from ppg_mpi.plots.scores import aggregate, compare, reached
from ppg_mpi.plots.table import as_json, as_text, intervals_as_text, reach_as_text
from ppg_mpi.runs.printing import print_note, print_result
from ppg_mpi.watch.hints import Evidence, find_hints

FORMATS = (".png", ".pdf", ".svg")


def main(argv: list[str]) -> int:
    """Run `ppg-mpi plot` with these flags, and return the exit status."""
    flags = _read_flags(argv)
    if flags.diagnostics:
        return _diagnose(flags)
    groups = group_runs(_read_runs(flags))
    if flags.labels:
        _relabel(groups, flags.labels)
    aggregates = []
    if flags.normalized:
        _check_comparable(groups)
        aggregates = [aggregate(group, flags.last) for group in groups]
    _note_doubts(groups, flags)
    reach = [] if flags.reach is None else reached(groups, flags.reach, flags.smooth, flags.normalized)
    comparisons = compare(groups, flags.last) if flags.intervals else []
    if flags.json:
        more: dict[str, list[Any]] = {"reach": reach, "improvement": comparisons}
        print_result(as_json(groups, aggregates, flags.column, flags.last, more))
    else:
        tables = [as_text(groups, aggregates, flags.column, flags.last)]
        tables += [intervals_as_text(groups, flags.last, comparisons)] if flags.intervals else []
        tables += [reach_as_text(reach, flags.reach)] if reach else []
        print_result("\n\n".join(tables))
    if flags.out:
        from ppg_mpi.plots.figure import Look, draw_games, draw_normalized, save

        look = Look(flags.column, flags.spread, flags.smooth, flags.x)
        save(draw_normalized(groups, aggregates, look) if aggregates else draw_games(groups, look), flags.out)
        print_note(f"Wrote {flags.out}")
    return 0


def _diagnose(flags: argparse.Namespace) -> int:
    log, *others = find_logs(flags.runs)
    if others or log.name != "progress.csv":
        raise InputError("--diagnostics is for one run. Give its folder; ppg-mpi watch has hints for many.")
    run = Evidence(log.parent)
    if not len(run.log):
        raise InputError(f"{log.parent} has logged no iteration yet. Try again later.")
    hints = find_hints(run)
    print_result("\n".join(f"hint: {hint}" for hint in hints) or "No hints.")
    if flags.out:
        from ppg_mpi.plots.figure import save
        from ppg_mpi.watch.diagnostics import draw_diagnostics

        save(draw_diagnostics(run, hints), flags.out)
        print_note(f"Wrote {flags.out}")
    return 0


def _read_flags(argv: list[str]) -> argparse.Namespace:
    parser = Parser(
        prog="ppg-mpi plot",
        usage="ppg-mpi plot RUN... [--out FILE] [flags]",
        description="Print final scores and draw learning curves. Runs that differ only in seed are pooled.",
    )
    add = parser.add_argument
    add(
        "runs", metavar="RUN", nargs="+", type=user_path, help="a run folder, a folder of them, or a CSV file"
    )
    add(
        "--out",
        metavar="FILE",
        type=user_path,
        help="the figure: .png, .pdf or .svg (default: only the table)",
    )
    add(
        "--diagnostics",
        action="store_true",
        help="show one run's training diagnostics and hints, instead of scores",
    )
    add("--normalized", action="store_true", help="Procgen's normalised score over all the games")
    add(
        "--intervals",
        action="store_true",
        help="add intervals over seeds, and how likely each group is to beat another",
    )
    add("--json", action="store_true", help="print JSON instead of a table")
    add(
        "--column",
        action="append",
        metavar="NAME",
        help=f"the column of progress.csv or eval.csv to plot (default: {RECENT_RETURN} if all runs have it, "
        f"else {MEAN_RETURN})",
    )
    add(
        "--last",
        metavar="ROWS",
        help="average this many final rows for a run's score (default: the last 5%% of the steps)",
    )
    add(
        "--reach",
        metavar="SCORE",
        help="also print the steps and seconds that each group takes to reach this score",
    )
    add("--x", choices=("steps", "seconds"), default="steps", help="the figure's x axis (default: steps)")
    add("--until", metavar="STEPS", help="leave out the rows after this many steps, such as 25M")
    add("--games", metavar="NAME", nargs="+", help="keep only these games or environments")
    add("--labels", metavar="TEXT", nargs="+", help="names for the groups, in the table's order")
    add(
        "--spread",
        choices=("std", "range", "interval"),
        help="what the shaded band over seeds shows (default: std; with --intervals, interval)",
    )
    add("--smooth", metavar="ROWS", default=1, help="draw a running mean of this many rows (default: 1)")
    add = parser.add_argument_group("For logs with no config.json, such as OpenAI's").add_argument
    add("--env_name", metavar="NAME", help="their game (default: the one in the path)")
    add(
        "--distribution_mode",
        choices=list(GAMES_BY_MODE),
        help="their mode (default: the one in the path, or hard)",
    )
    add("--steps_per_second", metavar="RATE", help="their speed, if they have no times")
    flags = parser.parse_args(argv)
    given = [name for name, value in vars(flags).items() if value != parser.get_default(name)]
    if flags.diagnostics and (
        unused := [name for name in given if name not in ("runs", "out", "diagnostics")]
    ):
        raise InputError(f"--diagnostics has no use for --{unused[0]}. Leave that out.")
    if len(set(flags.column or ())) > 1:
        raise InputError("A plot shows one --column. Run the command once for each.")
    flags.column = flags.column[0] if flags.column else None
    flags.spread = flags.spread or ("interval" if flags.intervals else "std")
    flags.last = read_value("--last", flags.last, int | None, ge=1)
    flags.reach = read_value("--reach", flags.reach, float | None)
    flags.steps_per_second = read_value("--steps_per_second", flags.steps_per_second, float | None, gt=0)
    flags.smooth = read_value("--smooth", flags.smooth, int, ge=1)
    flags.until = read_value("--until", flags.until, int | None, ge=1)
    if flags.normalized and not (flags.column or MEAN_RETURN).lower().endswith(("eprewmean", "eprewrecent")):
        raise InputError(f"--normalized needs returns, not {flags.column}. Use EpRewMean or Eval/EpRewMean.")
    if flags.out:
        _check_out(flags.out)
    return flags


def _check_out(path: Path) -> None:
    if path.suffix.lower() not in FORMATS:
        raise InputError(f"--out must end in one of {', '.join(FORMATS)}, and {path} does not.")
    if os.path.isdir(path) or not os.path.isdir(path.parent):
        raise InputError(f"Cannot write {path}. Give --out a file in a folder that exists.")
    if importlib.util.find_spec("matplotlib") is None:
        raise InputError("--out needs matplotlib. Install the plot extra, or run: pip install matplotlib")


def _read_runs(flags: argparse.Namespace) -> list[Run]:
    logs = find_logs(flags.runs)
    wanted = re.findall(r"[^\s,]+", " ".join(flags.games or ()).lower())
    if wanted:
        games = {
            log: names_in(identify(log, flags.env_name, flags.distribution_mode)[0].game) for log in logs
        }
        present = set().union(*games.values())
        for game in set(wanted) - set(map(str.lower, present)):
            hint = did_you_mean(game, present)
            raise InputError(f"No run plays {game}.{hint} --games takes: {', '.join(sorted(present))}.")
        logs = [log for log in logs if any(game.lower() in wanted for game in games[log])]
    flags.column = flags.column or return_column(logs)
    runs = [
        _timed(run, flags)
        for log in logs
        for run in read_runs(log, flags.column, flags.env_name, flags.distribution_mode)
        if not wanted or set(wanted) & set(names_in(run.task.game.lower()))
    ]
    if flags.until:
        runs = [run.until(flags.until) for run in runs]
    lack = f"value of {flags.column} " + (f"within --until {flags.until:,} steps" if flags.until else "yet")
    if not any(len(run.steps) for run in runs):
        hint = " Training logs held-out scores only with --eval_every."
        raise InputError(f"No run has a {lack}.{hint if flags.column.startswith('Eval/') else ''}")
    for run in runs:
        if not len(run.steps):
            print_note(f"Left out {run.log.parent if run.settings else run.log}, which has no {lack}.")
    runs, repeats = split_off_repeats([run for run in runs if len(run.steps)])
    for run in repeats:
        print_note(f"Left out {run.log.parent}, which repeats another run's settings and seed.")
    return runs


def _timed(run: Run, flags: argparse.Namespace) -> Run:
    """Return the run with its times estimated from --steps_per_second, if its log has none."""
    if np.isfinite(run.seconds).all():
        return run
    if flags.steps_per_second:
        return replace(run, seconds=run.steps / flags.steps_per_second)
    if flags.x == "seconds":
        raise InputError(
            f"{run.log} has no {SECONDS} for --x seconds. Give its speed with --steps_per_second."
        )
    return run


def _relabel(groups: list[Group], labels: list[str]) -> None:
    if len(labels) != len(groups):
        listed = "".join(f"\n  {group.label}" for group in groups)
        raise InputError(
            f"--labels has {len(labels)} label(s); "
            f"give one for each of these {len(groups)} groups of runs:{listed}"
        )
    for group, label in zip(groups, labels, strict=True):
        group.label = label


def _check_comparable(groups: list[Group]) -> None:
    examples = {task: runs[0] for group in groups for task, runs in group.runs.items()}
    for task, run in examples.items():
        if not has_normalized_score(*task):
            fix = "Leave out that run, or --normalized." if run.settings else "Name its game with --env_name."
            raise InputError(f"--normalized needs Procgen games, easy or hard; {run.log} plays {task}. {fix}")
    by_mode = {task.mode: run.log for task, run in examples.items()}
    if len(by_mode) > 1:
        raise InputError(
            f"--normalized cannot mix easy ({by_mode['easy']}) with hard ({by_mode['hard']}). "
            "Plot them apart. Logs with no config.json are hard unless --distribution_mode says otherwise."
        )
    shared = [task.game for task in sorted(examples) if all(task in group.runs for group in groups)]
    for group in groups:
        if missing := [task.game for task in sorted(examples) if task not in group.runs]:
            fix = f"Add --games {' '.join(shared)}" if shared else "Plot the groups apart."
            raise InputError(
                f"--normalized compares means over the same games, but {group.label} lacks "
                f"{', '.join(missing)}. {fix}"
            )


def _note_doubts(groups: list[Group], flags: argparse.Namespace) -> None:
    """Print notes on assumptions that the table does not show."""
    runs = [run for group in groups for seeds in group.runs.values() for run in seeds]
    if not flags.distribution_mode and any(
        run.task.mode and not (run.settings or mode_in_path(run.log)) for run in runs
    ):
        print_note("Logs with no config.json are taken as hard mode; --distribution_mode changes that.")
    if short := sum(1 < len(run.values) <= (flags.last or 0) for run in runs):
        print_note(f"In {short} of {len(runs)} runs the last {flags.last} rows are all the rows; see --last.")
