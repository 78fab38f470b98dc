"""From wins, draws and losses to scores and Elo ratings, with 95% intervals."""

import math
from typing import NamedTuple

import numpy as np

ELO_PER_LOGIT = 400 / math.log(10)
NORMAL_95 = 1.96
RESAMPLES = 1000


class Estimate(NamedTuple):
    """A value with the bounds of its 95% interval."""

    value: float
    low: float
    high: float


def score(wins: int, draws: int, losses: int) -> Estimate:
    """Return the fraction of points won, counting a draw as half a win, with its 95% Wilson interval.

    The Wilson interval stays valid near 0 and 1. With draws it is slightly too wide.
    """
    games = wins + draws + losses
    share = (wins + draws / 2) / games
    slack = NORMAL_95**2 / games
    centre = (share + slack / 2) / (1 + slack)
    margin = math.sqrt(slack * share * (1 - share) + slack**2 / 4) / (1 + slack)
    return Estimate(share, max(0.0, min(share, centre - margin)), min(1.0, max(share, centre + margin)))


def ratings(results: dict[tuple[int, int], tuple[int, int, int]], anchor: int) -> list[Estimate]:
    """Fit Bradley-Terry ratings on the Elo scale, with 95% intervals from a Bayesian bootstrap.

    Each pair gets an extra half win and half loss, so that a player who wins every game has a finite rating.

    Args:
        results: For each pair of player indices, the first player's wins, draws and losses.
        anchor: The index of the player whose rating is fixed at 0.

    Returns:
        One estimate for each player.
    """
    players = 1 + max(map(max, results))
    rng = np.random.default_rng(0)
    # points[r, i, j] is what player i scored against player j in resample r. Index 0 holds the actual
    # results.
    points = np.zeros((1 + RESAMPLES, players, players))
    for (first, second), (wins, draws, losses) in results.items():
        counts = np.array([wins + 0.5, draws, losses + 0.5])
        weights = np.vstack([counts, rng.gamma(counts, size=(RESAMPLES, 3))])
        weights *= counts.sum() / weights.sum(1, keepdims=True)
        points[:, first, second] = weights @ [1, 0.5, 0]
        points[:, second, first] = weights @ [0, 0.5, 1]
    logits = _fit(points)
    elo = ELO_PER_LOGIT * (logits - logits[:, anchor, None])
    lows, highs = np.percentile(elo[1:], [2.5, 97.5], axis=0)
    return [Estimate(*map(float, row)) for row in zip(elo[0], lows, highs, strict=True)]


def _fit(points: np.ndarray) -> np.ndarray:
    """Fit maximum-likelihood strengths by Newton's method.

    Args:
        points: What each player scored against each other one, of shape (resamples, players, players).

    Returns:
        The strengths as logits, of shape (resamples, players).
    """
    games = points + points.transpose(0, 2, 1)
    logits = np.zeros(points.shape[:2])
    for _ in range(200):
        expected = 1 / (1 + np.exp(logits[:, None, :] - logits[:, :, None]))
        gradient = (points - games * expected).sum(2)
        information = games * expected * (1 - expected)
        # Shifting all players' ratings equally changes no prediction, so the Hessian is singular. Adding 1 to
        # every entry fixes the ratings' sum, and makes the matrix invertible.
        curvature = np.eye(len(logits[0])) * information.sum(2, keepdims=True) - information + 1
        step = np.linalg.solve(curvature, gradient[..., None])[..., 0]
        longest = np.abs(step).max(1, keepdims=True)
        logits += step / np.maximum(longest, 1)
        if longest.max() < 1e-6:
            break
    return logits
