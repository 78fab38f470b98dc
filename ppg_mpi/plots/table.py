"""Formatting the groups' final scores, as text or as JSON.

Wherever a function takes `aggregates`, that list has one entry for each group, or is empty. `last` is the
number of rows that a final score averages, as in `final_score`.
"""

import json
import math
from dataclasses import asdict
from typing import Any

from ppg_mpi.plots.groups import Group, Panel, Run
from ppg_mpi.plots.scores import FINAL_SHARE, Comparison, Reached, final_scores
from ppg_mpi.plots.statistics import Aggregate, estimate
from ppg_mpi.runs.printing import printable


def _summary(task: Panel, runs: list[Run], last: int | None) -> dict[str, Any]:
    scores = final_scores(runs, last)
    return {
        "game": task.game,
        "mode": task.mode or None,
        **asdict(estimate([scores])),
        "std": scores.std(ddof=1) if len(runs) > 1 else None,
        "runs": [
            {"log": str(run.log), "steps": int(run.steps[-1]), "score": score}
            for run, score in zip(runs, scores, strict=True)
        ],
    }


def as_json(
    groups: list[Group],
    aggregates: list[Aggregate],
    column: str,
    last: int | None,
    more: dict[str, list[Any]],
) -> str:
    """Return the final scores as JSON text. Each non-empty list of named tuples in `more` is added to it."""
    described = [
        {
            "label": group.label,
            "games": [_summary(task, runs, last) for task, runs in sorted(group.runs.items())],
            "normalized": asdict(aggregates[index]) if aggregates else None,
        }
        for index, group in enumerate(groups)
    ]
    return json.dumps(
        {"column": column, "last": last, "groups": described}
        | {name: [one._asdict() for one in rows] for name, rows in more.items() if rows},
        indent=2,
    )


def as_text(groups: list[Group], aggregates: list[Aggregate], column: str, last: int | None) -> str:
    """Return a table of final scores by game and group, and one of normalised scores if there are any."""
    rows = [["game", "seeds", "steps", "mean", "std", "group"]]
    for task in sorted({task for group in groups for task in group.runs}):
        for group in (group for group in groups if task in group.runs):
            final = _summary(task, group.runs[task], last)
            ends = [run["steps"] for run in final["runs"]]
            steps = " to ".join(f"{end:,}" for end in sorted({min(ends), max(ends)}))
            rows.append(
                [str(task), str(len(ends)), steps, number(final["mean"]), number(final["std"]), group.label]
            )
    how = "each run's last row" if last == 1 else f"the mean of each run's last {last} rows"
    how = how if last else f"each run's mean over the last {FINAL_SHARE:.0%} of its steps"
    text = f"Final {column}: {how}\n{aligned(rows)}"
    if not aggregates:
        return text
    rows = [["games", "mean", "95% interval", "interquartile mean", "95% interval", "group"]]
    for group, total in zip(groups, aggregates, strict=True):
        cells = [*_estimate(total.mean, total.mean_interval), *_estimate(total.iqm, total.iqm_interval)]
        rows.append([str(len(group.runs)), *cells, group.label])
    remark = (
        ""
        if all(total.mean_interval for total in aggregates)
        else "\nAn interval needs 2 seeds of every game."
    )
    return f"{text}\n\nNormalised score\n{aligned(rows)}{remark}"


def intervals_as_text(groups: list[Group], last: int | None, comparisons: list[Comparison]) -> str:
    """Return tables of the bootstrap intervals, and of the probabilities of improvement."""
    rows = [["game", "mean", "95% interval", "interquartile mean", "95% interval", "group"]]
    for task in sorted({task for group in groups for task in group.runs}):
        for group in (group for group in groups if task in group.runs):
            one = estimate([final_scores(group.runs[task], last)])
            rows.append(
                [
                    str(task),
                    *_estimate(one.mean, one.mean_interval),
                    *_estimate(one.iqm, one.iqm_interval),
                    group.label,
                ]
            )
    text = f"Bootstrap over seeds. It needs 2 seeds, and is too narrow below about 10\n{aligned(rows)}"
    if not comparisons:
        return text
    rows = [["games", "probability", "95% interval", "that a run of"]]
    rows += [
        [
            str(one.games),
            *_estimate(one.probability, one.interval),
            f"{one.first}  scores higher than one of  {one.second}",
        ]
        for one in comparisons
    ]
    return f"{text}\n\nProbability of improvement\n{aligned(rows)}"


def reach_as_text(reach: list[Reached], score: float) -> str:
    """Return a table of the steps and seconds that each group took to reach `score`."""
    rows = [["game", "steps", "seconds", "group"]]
    for game, label, steps, seconds in reach:
        rows.append(
            [
                game,
                "never" if steps is None else f"{steps:,}",
                "-" if seconds is None else f"{seconds:,.0f}",
                label,
            ]
        )
    return f"Until the mean over seeds first reaches {score:g}\n{aligned(rows)}"


def number(value: float | None) -> str:
    """Format a number for a table, or "-" for None."""
    if value is None:
        return "-"
    return f"{value:.2e}" if 0 < abs(value) < 0.01 else f"{value:,.3f}"


def duration(seconds: float) -> str:
    """Format a duration in its two largest units, such as "3h 05m", or "-" if it is unknown."""
    if not math.isfinite(seconds):
        return "-"
    minutes = int(seconds // 60)
    hours = int(seconds // 3600)
    if hours >= 48:
        return f"{hours // 24}d {hours % 24}h"
    return f"{hours}h {minutes % 60:02d}m" if hours else f"{minutes}m {int(seconds % 60):02d}s"


def _estimate(score: float, interval: tuple[float, float] | None) -> list[str]:
    return [number(score), " to ".join(map(number, interval)) if interval else "-"]


def aligned(rows: list[list[str]]) -> str:
    """Format rows as a table, with the first and last column aligned left and the others aligned right.

    The last column is not padded, so it suits long labels.
    """
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([first.ljust(widths[0]), *map(str.rjust, numbers, widths[1:]), label])
        for first, *numbers, label in rows
    )
