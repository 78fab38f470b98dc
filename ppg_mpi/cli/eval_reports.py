"""Prints and writes the results of `ppg-mpi eval`, for one policy or many."""

import argparse
import csv
import hashlib
import json
import math
import re
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from ppg_mpi.envs.task import Task
from ppg_mpi.errors import InputError
from ppg_mpi.evaluation.episodes import (
    held_out_levels,
)
from ppg_mpi.evaluation.report import Result, as_json, as_text
from ppg_mpi.plots.groups import (
    SNAPSHOT_SCORES,
    Panel,
    Run,
    group_runs,
    panel_of,
    split_off_repeats,
)
from ppg_mpi.plots.scores import compare
from ppg_mpi.plots.table import aligned, intervals_as_text, number
from ppg_mpi.plots.table import as_json as groups_as_json
from ppg_mpi.runs.demonstrations import write_demonstrations
from ppg_mpi.runs.printing import print_note, print_result
from ppg_mpi.runs.sources import Source, read_source
from ppg_mpi.runs.weights import BEST_FILE

# OTHER_TASKS is the subfolder of a run that holds its scores on tasks that it did not train on.
OTHER_TASKS = "other_tasks"
CSV_COLUMNS = ["levels", "level", "seed", "return", "length", "finished"]


def results_folder(source: Source, task: Task, changes: list[str]) -> Path:
    """Return the folder for the results: the run folder, or a subfolder if the task was changed.

    The subfolder keeps scores on another task from being mistaken for scores on the run's own.
    """
    if not changes:
        return source.folder
    identity = task.identity()
    facts = json.dumps([identity.maker, identity.by_contents()], sort_keys=True)
    name = re.sub(r"[^\w-]+", "-", " ".join(task.procgen or [task.name]))[:100]
    folder = source.folder / OTHER_TASKS / f"{name}-{hashlib.sha256(facts.encode()).hexdigest()[:8]}"
    # A failure to make the folder is reported later, when the result file is written.
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder


def report_one(result: Result, flags: argparse.Namespace) -> None:
    rows: list[list[Any]] = [[*CSV_COLUMNS, "task"]]
    rows += [
        [e.levels, e.level, e.seed, e.reward, e.length, int(e.finished), e.task] for e in result.episodes
    ]
    try:
        _write_csv(rows if result.player.task.parts else [row[:-1] for row in rows], flags.csv)
    finally:  # Print the scores even if the CSV cannot be written, for example on a full disk.
        print_result(json.dumps(as_json(result), indent=2) if flags.json else as_text(result, flags.csv))
    # --record keeps only episodes of training levels, so that a policy cloned from them has seen no others.
    if flags.record:
        episodes = [one for played in result.episodes if played.levels == "train" for one in played.recorded]
        write_demonstrations(flags.record, episodes)
        print_note(f"Wrote {len(episodes):,} episodes to {flags.record}")


def report_many(results: list[Result], notes: list[str], flags: argparse.Namespace) -> None:
    rows = [["step", "return", "95% interval", "levels", "weights"]]
    for result in results:
        score = result.held_out
        source = result.saved.source
        step = "?" if source.steps is None else f"{source.steps:,}"
        rows.append(
            [
                step,
                number(score.mean_return),
                f"+/- {score.margin:.2f}",
                held_out_levels(result.player.task),
                str(source.file),
            ]
        )
    seeds, uncounted = ([], []) if flags.snapshots else _as_seeds(results)
    groups = group_runs(seeds)
    notes = notes + uncounted
    others = dict.fromkeys(
        (one.saved.source.folder, ", ".join(one.changes)) for one in results if one.changes
    )
    notes += [f"This is not the task that {folder} trained on: {changes}." for folder, changes in others]
    comparisons = compare(groups, 1)
    if flags.json:
        report = json.loads(groups_as_json(groups, [], "Eval/EpRewMean", 1, {"improvement": comparisons}))
        print_result(json.dumps({"runs": list(map(as_json, results)), **report, "notes": notes}, indent=2))
    else:
        intervals = [intervals_as_text(groups, 1, comparisons)] if groups else []
        print_result("\n\n".join([aligned(rows), *intervals]))
    for note in notes:
        print_note(note)
    if flags.snapshots:
        _write_curves(results)


def _write_curves(results: list[Result]) -> None:
    def folder_of(result: Result) -> Path:
        return results_folder(result.saved.source, result.player.task, result.changes)

    for folder, own in groupby(results, folder_of):
        curve = [[one.saved.source.steps, one.held_out.mean_return, one.held_out.margin] for one in own]
        _write_csv(
            [["Misc/InteractCount", "Eval/EpRewMean", "Eval/EpRewMargin"], *curve], folder / SNAPSHOT_SCORES
        )
        print_note(f"Wrote {folder / SNAPSHOT_SCORES}")


def _as_seeds(results: list[Result]) -> tuple[list[Run], list[str]]:
    """Return the results that count as seeds in the statistics, and a note on each one that does not."""
    ends = [_end_of(result.saved.source) for result in results]
    runs = []
    notes = []
    for result, end in zip(results, ends, strict=True):
        source = result.saved.source
        config = result.saved.config
        # An unfinished run counts as a seed unless a run with the same `interacts_total` got further, because
        # a user's own Trainer loop may never reach that total.
        alike = [one.steps or 0 for one in ends if one.run.config.interacts_total == config.interacts_total]
        if not end.finished and end.steps is not None and end.steps < max(1, *alike):
            notes.append(f"Not counted as a seed: {source.file}, which is unfinished at step {end.steps:,}.")
            continue
        curve = np.reshape([source.steps or 0, result.held_out.mean_return, math.nan], (3, 1))
        if source.is_openais:
            runs.append(
                Run(
                    source.file,
                    Panel(*result.player.task.procgen or (result.player.task.name, "")),
                    None,
                    None,
                    *curve,
                )
            )
        else:
            runs.append(
                Run(
                    source.file,
                    _panel_of(result),
                    vars(config),
                    source.run.task,
                    *curve,
                )
            )
    runs, repeats = split_off_repeats(runs)
    return runs, notes + [
        f"Not counted as a seed: {run.log}, which repeats a run that is already counted." for run in repeats
    ]


def _panel_of(result: Result) -> Panel:
    """Return a panel that names the evaluated task, and also the training task if the two differ."""
    own = panel_of(result.saved.source.run.task)
    if not result.changes:
        return own
    played = panel_of(result.player.task.identity())
    return Panel(f"{own} with other options" if played == own else f"{played} after training on {own}", "")


def _end_of(source: Source) -> Source:
    """Return the weights that show how far the run got.

    best.safetensors may come from any step, so for that file the run's newest weights are used.
    """
    if source.file.name == BEST_FILE:
        with suppress(InputError):
            return read_source(source.folder)
        return source._replace(finished=True)
    return source


def _write_csv(rows: list[list[Any]], path: Path) -> None:
    try:
        with path.open("w", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows(rows)
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror}. Check that its folder is writable."
        ) from None
