"""Estimates over seeds with their intervals, following Agarwal et al. (arXiv 2108.13264).

Scores are given as one array for each task, with one entry for each seed. The bootstrap resamples the seeds
within each task, and not the tasks, which are fixed. Every task has the same weight, however many seeds it
has.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ppg_mpi.ops.student import t_95

RESAMPLES = 10_000
# An Interval is a 95% bootstrap percentile interval, or None if some task has only one seed.
Interval = tuple[float, float] | None


@dataclass(frozen=True)
class Aggregate:
    """The mean and the interquartile mean (IQM) of scores, each with its interval."""

    mean: float
    mean_interval: Interval
    iqm: float
    iqm_interval: Interval


def estimate(tasks: Sequence[np.ndarray]) -> Aggregate:
    """Aggregate scores over tasks and seeds. `tasks` holds one array of shape (seeds,) for each task."""
    # The scores are sorted, so that the order of the runs cannot change the rounding of their mean.
    tasks = [np.sort(seeds) for seeds in tasks]
    weights = np.concatenate([np.full(len(seeds), 1 / len(seeds) / len(tasks)) for seeds in tasks])
    scores = np.concatenate(tasks)
    mean = float(scores @ weights)
    iqm = float(interquartile_mean(scores, weights))
    if min(map(len, tasks)) < 2:
        return Aggregate(mean, None, iqm, None)
    rng = np.random.default_rng(0)
    drawn = np.hstack([_resampled(seeds, rng) for seeds in tasks])
    return Aggregate(mean, _interval(drawn @ weights), iqm, _interval(interquartile_mean(drawn, weights)))


def student_interval(scores: Sequence[float]) -> tuple[float, float]:
    """Return the mean's 95% Student's t interval.

    With few seeds, a bootstrap interval would be too narrow.
    """
    mean = np.mean(scores)
    margin = t_95(len(scores)) * np.std(scores, ddof=1) / np.sqrt(len(scores))
    return float(mean - margin), float(mean + margin)


def probability_of_improvement(
    first: Sequence[np.ndarray], second: Sequence[np.ndarray]
) -> tuple[float, Interval]:
    """Return the probability that a run of `first` beats a run of `second`, and its interval.

    Each argument has one array of shape (seeds,) for each task. Tasks count equally, and a tie counts as
    half.
    """

    def chance(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
        signs = [np.sign(ours[..., seed, None] - theirs).mean(-1) for seed in range(ours.shape[-1])]
        return (np.mean(signs, 0) + 1) / 2

    pairs = list(zip(first, second, strict=True))
    probability = float(np.mean([chance(*pair) for pair in pairs]))
    if min(map(len, [*first, *second])) < 2:
        return probability, None
    rng = np.random.default_rng(0)
    return probability, _interval(
        np.mean([chance(_resampled(a, rng), _resampled(b, rng)) for a, b in pairs], 0)
    )


def interquartile_mean(scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the weighted interquartile mean along the last axis.

    With equal weights, it drops the lowest and the highest quarter of the scores, rounded down to whole
    scores.

    Args:
        scores: Shape (..., runs).
        weights: Shape (runs,), summing to 1.
    """
    order = scores.argsort(axis=-1)
    cut = len(weights) // 4 / len(weights)
    kept = np.diff(weights[order].cumsum(axis=-1).clip(cut, 1 - cut), prepend=cut)
    return (kept * np.take_along_axis(scores, order, axis=-1)).sum(axis=-1) / (1 - 2 * cut)


def _resampled(seeds: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    # Sort the scores, so that the order in which runs were given cannot change an interval.
    return rng.choice(np.sort(seeds), (RESAMPLES, len(seeds)))


def _interval(estimates: np.ndarray) -> Interval:
    low, high = np.percentile(estimates, [2.5, 97.5])
    return float(low), float(high)
