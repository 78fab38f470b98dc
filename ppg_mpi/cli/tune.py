"""`ppg-mpi tune DIR --over NAME=RANGE ...`: search for good settings, and write them to DIR/best.toml."""

import json
import re
import shlex
import statistics
from functools import partial
from typing import Any

from ppg_mpi.cli import sweep
from ppg_mpi.cli.flags import Parser
from ppg_mpi.config import read_settings
from ppg_mpi.config.values import read_value, show
from ppg_mpi.envs.credentials import for_a_file
from ppg_mpi.errors import InputError
from ppg_mpi.plots.columns import MEAN_RETURN, RECENT_RETURN, read_column
from ppg_mpi.plots.scores import final_score
from ppg_mpi.plots.statistics import student_interval
from ppg_mpi.plots.table import aligned, number
from ppg_mpi.runs import files
from ppg_mpi.runs.printing import print_note, print_result
from ppg_mpi.sweeps import slurm
from ppg_mpi.sweeps.search import UNTUNED, Goal, Search, as_words
from ppg_mpi.sweeps.search_record import FINALS, RECORD, TRIALS, SearchRecord
from ppg_mpi.sweeps.search_rules import FAILED, FINISHED, RUNNING, importances, untried_choices
from ppg_mpi.sweeps.search_space import FORMS, read_space
from ppg_mpi.sweeps.sweep import OUTPUT
from ppg_mpi.sweeps.sweep_plan import MOST_RUNS, as_it_began, usual_option, with_choices

BEST = "best.toml"
SLURM_TASKS = 4
# A search's Slurm tasks poll this slowly to reduce the load on a shared file system.
SLURM_POLL_SECONDS = 2.0


def main(argv: list[str]) -> int:
    """Run `ppg-mpi tune` with these flags, and return the exit status."""
    if {"-h", "--help"} & set(argv):
        return sweep.print_help("tune", __doc__, _with_own_flags)
    flags, common = sweep.read_own_and_common("tune", argv, _with_own_flags)
    goal = _read_goal(flags, as_it_began(flags["folder"], common))
    is_task = flags["task"] is not None
    record = goal.open_record()
    if flags["slurm"]:
        record.require_locks()
    with record.editing():
        for run in record.runs.values():
            # Repeating the command retries the runs that failed, as it does in a sweep.
            if run.state == FAILED and not is_task:
                run.state = RUNNING
                run.why = ""
    if flags["slurm"] and not is_task and not goal.is_reached(record):
        tasks = range(flags["jobs"] or SLURM_TASKS)
        cpus = goal.plan(UNTUNED, {}).config.threads or 1
        for answer in slurm.submit(goal.folder, ["tune", *argv], tasks, cpus, None, flags["sbatch"]):
            print_note(answer)
        print_note(
            "When the jobs are over, the same command submits what is unfinished, or prints the result."
        )
        return 0
    search = Search(goal, record, 1 if is_task else flags["jobs"], print_note)
    if is_task:
        search.poll_seconds = SLURM_POLL_SECONDS
    search.run()
    if search.stopped_by:
        return sweep.stopped("search", search.stopped_by, is_task)
    found = _report(goal, record)
    failed = {name: run.why for name, run in record.runs.items() if run.state == FAILED}
    for name, why in failed.items():
        print_note(f"{name} failed: {why}\n  See {goal.folder / name / OUTPUT}")
    return int(bool(failed) or not found)


def _with_own_flags(parser: Parser) -> Parser:
    add = parser.add_argument
    add(
        "folder",
        metavar="DIR",
        help=f"the search's folder, which gets a run folder for each trial, and {BEST}",
    )
    add(
        "--over",
        metavar="NAME=RANGE",
        action="append",
        required=True,
        help=f"a setting and its range or choices, as in {FORMS}; repeat the flag for more settings",
    )
    add("--trials", metavar="N", default=30, help="combinations of settings to try (default: 30)")
    add(
        "--finalists",
        metavar="N",
        default=3,
        help="how many of the best trials are trained again on new seeds (default: 3)",
    )
    add("--final_seeds", metavar="N", default=5, help="new seeds for each finalist (default: 5)")
    add(
        "--column",
        metavar="NAME",
        default=RECENT_RETURN,
        help=f"the log column to maximise (default: {RECENT_RETURN})",
    )
    add("--random", action="store_true", help="choose every trial at random, and stop none early")
    add("--jobs", metavar="N", help=f"runs at a time (default: as the cores allow; on Slurm, {SLURM_TASKS})")
    add("--task", metavar="N", help="work as one task of a Slurm array, on one run at a time")
    return sweep.with_slurm_flags(parser)


def _read_goal(flags: dict[str, Any], common: dict[str, Any]) -> Goal:
    folder = flags["folder"]
    column = flags["column"].strip()
    if not (folder / RECORD).exists() and (
        taken := [n for n in (BEST, TRIALS, FINALS) if (folder / n).exists()]
    ):
        raise InputError(f"{folder} holds {taken[0]}, but no {RECORD}. Give the search a folder of its own.")
    goal = Goal(
        folder,
        read_space(flags["over"], partial(usual_option, folder / UNTUNED, common)),
        common,
        seed=read_value("seed", common.pop("seed", None), int | None, ge=0, lt=2**32) or 0,
        trials=read_value("--trials", flags["trials"], int, ge=1, le=MOST_RUNS),
        finalists=read_value("--finalists", flags["finalists"], int, ge=1, le=100),
        final_seeds=read_value("--final_seeds", flags["final_seeds"], int, ge=2, le=100),
        column=column,
        at_random=bool(flags["random"]),
    )
    config = goal.plan(UNTUNED, {}).config
    if column.lower().startswith("eval/") and not config.eval_every:
        raise InputError(
            f"{column} is logged only with --eval_every. Add that flag, or use another --column."
        )
    if match := re.fullmatch("(?:eval/)?info/(.+)", column, re.IGNORECASE):
        entry = match[1]
        logged = {name.lower() for name in config.log_info or ()}
        # One `log_info` entry may be logged as several columns, named ENTRY/CASE, so ENTRY alone matches too.
        if not {entry.lower(), entry.lower().partition("/")[0]} & logged:
            raise InputError(f"{column} is logged only with --log_info {entry}. Add that flag.")
    return goal


def _report(goal: Goal, record: SearchRecord) -> bool:
    """Print the search's results and write best.toml. Return False if no finalist has a score."""
    trials = record.trials
    final = goal.final(record)
    states = [trial.state for trial in trials.values()]
    counts = ", ".join(f"{states.count(state)} {state}" for state in sorted(set(states)))
    print_result(f"{len(trials)} trials in {sum(trial.steps for trial in trials.values()):,} steps: {counts}")
    for name, untried in untried_choices(goal.space, list(trials.values())).items():
        print_note(f"No trial had {name}={','.join(untried)}. More --trials would try each choice.")
    shown = [*(name for name in final if name in trials), *(name for runs in final.values() for name in runs)]
    column, score_of = _scores_in_one_column(goal, record, shown)
    scores = {
        player: [score_of[name] for name in runs]
        for player, runs in final.items()
        if all(run.state == FINISHED for run in runs.values())
    }
    if not scores:
        print_note(f"No settings finished all their runs, so there is no {BEST}. See {goal.folder / RECORD}")
        return False
    ranking = sorted(
        scores, key=lambda player: (statistics.fmean(scores[player]), player == UNTUNED), reverse=True
    )
    rows = [["", "as a trial", "on new seeds", "95% interval", "settings"]]
    for player in [*ranking, *(player for player in final if player not in scores)]:
        figures = ["a run failed", "-"]
        if own := scores.get(player):
            figures = [number(statistics.fmean(own)), " to ".join(map(number, student_interval(own)))]
        trial = trials.get(player)
        rows.append(
            [
                player,
                number(score_of.get(player)),
                *figures,
                as_words(trial.choices) if trial else "as given",
            ]
        )
    print_result(f"\nFinal {column}, on {goal.final_seeds} new seeds\n{aligned(rows)}")
    if shares := importances(goal.space, list(trials.values())):
        print_result("\nWhat mattered: " + ", ".join(f"{name} {share:.0%}" for name, share in shares.items()))
    best = ranking[0]
    choices = trials[ranking[0]].choices if ranking[0] in trials else {}
    if best == UNTUNED:
        print_result("\nNo trial beat the settings as given.")
    elif UNTUNED in scores:
        gains = [ours - theirs for ours, theirs in zip(scores[best], scores[UNTUNED], strict=True)]
        if student_interval(gains)[0] <= 0:
            print_result("\nThe gain over the settings as given may be luck. More --final_seeds would tell.")
    # Lock the search's record while writing best.toml, since all of its Slurm tasks finish at the same time.
    with record.editing():
        _write_best(
            goal,
            choices,
            f"{column} {rows[1][2]} (95% interval {rows[1][3]}) on {goal.final_seeds} new seeds",
        )
    print_result(f"\nTo use the best: ppg-mpi train --config {shlex.quote(str(goal.folder / BEST))}")
    return True


def _scores_in_one_column(goal: Goal, record: SearchRecord, names: list[str]) -> tuple[str, dict[str, float]]:
    """Return the column by which the named runs are compared, and each run's score in that column.

    A run without EpRewRecent was scored by EpRewMean, which lags behind. If there is such a run, all are
    scored by EpRewMean, to keep the comparison fair.
    """
    runs = {name: record.runs[name] for name in names if name in record.runs}
    scores = {name: run.score for name, run in runs.items() if run.score is not None}
    logs = {name: goal.folder / name / "progress.csv" for name in scores}
    if goal.column != RECENT_RETURN or not all(log.exists() for log in logs.values()):
        return goal.column, scores
    if all(len(read_column(log, RECENT_RETURN).steps) for log in logs.values()):
        return goal.column, scores
    curves = {name: read_column(log, MEAN_RETURN) for name, log in logs.items()}
    return MEAN_RETURN, {name: final_score(curve.steps, curve.values) for name, curve in curves.items()}


def _write_best(goal: Goal, choices: dict[str, str], remark: str) -> None:
    given = {name: value for name, value in goal.common.items() if name != "preset"}
    # best.toml states `workers`. Otherwise the batch size would depend on the rank count
    # of the job that uses it.
    workers = {"workers": goal.plan(UNTUNED, choices).config.workers or 1}
    preset = {"preset": goal.common["preset"]} if goal.common.get("preset") else {}
    lines = [f"# {' '.join(remark.split())}"]
    for name, value in (preset | for_a_file(read_settings(with_choices(given, choices) | workers))).items():
        # TOML has no null, so None, and dicts (which may contain None), are written as strings. Other values
        # look the same in TOML as in JSON.
        text = json.dumps(
            show(value) if value is None or isinstance(value, dict) else value, ensure_ascii=False
        )
        lines.append(f"{name} = {text}")
    with files.replacing(goal.folder / BEST) as temporary:
        temporary.write_text("\n".join(lines) + "\n", encoding="utf-8")
