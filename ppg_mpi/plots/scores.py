"""Statistics over seeds and games: final scores, their aggregates, and the bands around curves."""

import itertools
from typing import NamedTuple

import numpy as np

from ppg_mpi.envs.scores import normalized_score
from ppg_mpi.plots.groups import Group, Run
from ppg_mpi.plots.statistics import Aggregate, Interval, estimate, probability_of_improvement

FINAL_SHARE = 0.05


def final_score(steps: np.ndarray, values: np.ndarray, last: int | None = None) -> float:
    """Return a run's mean value over the last FINAL_SHARE of its steps, or over its `last` rows if given."""
    return float((values[-last:] if last else values[steps >= (1 - FINAL_SHARE) * steps[-1]]).mean())


def final_scores(runs: list[Run], last: int | None) -> np.ndarray:
    """Return the `final_score` of each run, with shape (runs,)."""
    return np.array([final_score(run.steps, run.values, last) for run in runs])


def aggregate(group: Group, last: int | None) -> Aggregate:
    """Return the mean and interquartile mean of a group's normalised final scores, over all its games."""
    return estimate(
        [normalized_score(*task, final_scores(runs, last)) for task, runs in sorted(group.runs.items())]
    )


class Comparison(NamedTuple):
    """The probability of improvement of one group over another. The groups are named by their labels."""

    first: str
    second: str
    games: int  # `games` is the number of games that both groups of runs trained on.
    probability: float  # `probability` is the chance that a run of the first group beats a run of the second.
    interval: Interval


def compare(groups: list[Group], last: int | None) -> list[Comparison]:
    """Compare each pair of groups that have a game in common."""
    results = []
    for pair in itertools.combinations(groups, 2):
        if shared := sorted(pair[0].runs.keys() & pair[1].runs.keys()):
            scores = ([final_scores(group.runs[task], last) for task in shared] for group in pair)
            results.append(
                Comparison(pair[0].label, pair[1].label, len(shared), *probability_of_improvement(*scores))
            )
    return results


class Band(NamedTuple):
    """A mean curve over seeds, with the band around it. Each array has shape (points,)."""

    steps: np.ndarray
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray
    # `seconds` is the time taken to reach each step, averaged over seeds and then over games.
    seconds: np.ndarray


def smoothed(values: np.ndarray, rows: int) -> np.ndarray:
    """Return the trailing mean over `rows` values. The first entries average the values that exist so far."""
    sums = np.convolve(values, np.ones(min(rows, len(values))))[: len(values)]
    return sums / np.arange(1, len(values) + 1).clip(max=rows)


def band(games: list[list[Run]], spread: str, smooth: int, normalize: bool = False) -> Band:
    """Return the learning curve averaged over seeds and games, with a band for the variation between seeds.

    The curve covers only the steps that all runs cover, so that the mean does not jump where one run ends.

    Args:
        games: For each game, the runs of its seeds.
        spread: What the band shows: "std", "range", or "interval" for a 95% bootstrap interval.
        smooth: The number of rows in each run's trailing mean.
        normalize: Whether to convert returns to Procgen's normalised scores first.
    """
    runs = [run for seeds in games for run in seeds]
    steps = np.unique(np.concatenate([run.steps for run in runs]))
    steps = steps[
        (steps >= max(run.steps[0] for run in runs)) & (steps <= min(run.steps[-1] for run in runs))
    ]

    def curve(run: Run) -> np.ndarray:
        values = np.interp(steps, run.steps, smoothed(run.values, smooth))
        return normalized_score(*run.task, values) if normalize else values

    curves = [np.array([curve(run) for run in seeds]) for seeds in games]
    mean = np.mean([seeds.mean(axis=0) for seeds in curves], axis=0)
    seconds = np.mean(
        [np.mean([np.interp(steps, run.steps, run.seconds) for run in seeds], axis=0) for seeds in games],
        axis=0,
    )
    if spread == "range":
        low = np.mean([seeds.min(axis=0) for seeds in curves], axis=0)
        return Band(steps, mean, low, np.mean([seeds.max(axis=0) for seeds in curves], axis=0), seconds)
    if spread == "interval":
        rng = np.random.default_rng(0)
        # `draws` holds each seed's weight in each of 1,000 bootstrap resamples.
        draws = [
            rng.multinomial(len(seeds), np.full(len(seeds), 1 / len(seeds)), 1000) / len(seeds)
            for seeds in curves
        ]
        parts = np.array_split(np.arange(len(steps)), len(steps) // 1000 + 1)
        means = (
            sum(draw @ seeds[:, part] for draw, seeds in zip(draws, curves, strict=True)) / len(curves)
            for part in parts
        )
        low, high = np.hstack([np.percentile(one, [2.5, 97.5], axis=0) for one in means])
        return Band(steps, mean, low, high, seconds)
    std = np.sqrt(sum(seeds.var(axis=0, ddof=1) for seeds in curves if len(seeds) > 1)) / len(curves)
    return Band(steps, mean, mean - std, mean + std, seconds)


class Reached(NamedTuple):
    """When a group's mean curve first reaches a score.

    Both values are None if it never does. `seconds` is also None if the logs have no times.
    """

    game: str
    label: str
    steps: int | None
    seconds: float | None


def reached(groups: list[Group], score: float, smooth: int, normalize: bool) -> list[Reached]:
    """Find when each group first reaches `score` in each game, or with `normalize`, over all its games."""
    cells = [
        (name, group.label, games)
        for group in groups
        for name, games in (
            [(f"all {len(group.runs)}", list(group.runs.values()))]
            if normalize
            else [(str(task), [runs]) for task, runs in group.runs.items()]
        )
    ]
    results = []
    for name, label, games in sorted(cells, key=lambda cell: cell[0]):
        curve = band(games, "std", smooth, normalize)
        at = next(iter(np.flatnonzero(curve.mean >= score)), None)
        timed = at is not None and np.isfinite(curve.seconds[at])
        results.append(
            Reached(
                name,
                label,
                None if at is None else int(curve.steps[at]),
                float(curve.seconds[at]) if timed else None,
            )
        )
    return results
