"""The estimates and intervals against scipy's."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from ppg_mpi.plots.statistics import estimate, interquartile_mean, probability_of_improvement

SCORES = st.lists(st.integers(-9, 9), min_size=1, max_size=30).map(np.array)


def bootstrap(samples, statistic):
    """scipy resamples each sample apart, which is the stratified bootstrap."""
    return stats.bootstrap(
        samples, statistic, n_resamples=20_000, method="percentile", random_state=1
    ).confidence_interval


@given(SCORES, SCORES)
def test_the_estimates(first, second):
    assert interquartile_mean(first, np.full(len(first), 1 / len(first))) == pytest.approx(
        stats.trim_mean(first, 0.25), abs=1e-9
    )
    wins = stats.mannwhitneyu(first, second, method="asymptotic").statistic
    assert probability_of_improvement([first], [second])[0] == pytest.approx(wins / len(first) / len(second))


@pytest.mark.parametrize("games", [1, 3])
def test_the_intervals(games):
    first, second = np.random.default_rng(0).normal(np.arange(games)[:, None], size=(2, games, 10))
    ours = estimate(list(first))
    mean = bootstrap(first, lambda *seeds, axis: np.concatenate(seeds, axis).mean(axis))
    iqm = bootstrap(first, lambda *seeds, axis: stats.trim_mean(np.concatenate(seeds, axis), 0.25, axis))
    assert [*ours.mean_interval, *ours.iqm_interval] == pytest.approx([*mean, *iqm], abs=0.02)

    def chance(*seeds, axis):
        pairs = zip(seeds[:games], seeds[games:], strict=True)
        return np.mean(
            [stats.mannwhitneyu(*pair, axis=axis, method="asymptotic").statistic / 100 for pair in pairs], 0
        )

    assert probability_of_improvement(list(first), list(second))[1] == pytest.approx(
        bootstrap([*first, *second], chance), abs=0.015
    )
