"""Procgen's normalised score (Cobbe et al., arXiv 1912.01588)."""

from typing import TypeVar

import numpy as np

Returns = TypeVar("Returns", float, np.ndarray)

# For each Procgen game and mode, the returns that map to a normalised score of 0 and of 1.
SCORE_RANGES: dict[str, dict[str, tuple[float, float]]] = {
    "bigfish": {"hard": (0, 40), "easy": (1, 40)},
    "bossfight": {"hard": (0.5, 13), "easy": (0.5, 13)},
    "caveflyer": {"hard": (2, 13.4), "easy": (3.5, 12)},
    "chaser": {"hard": (0.5, 14.2), "easy": (0.5, 13)},
    "climber": {"hard": (1, 12.6), "easy": (2, 12.6)},
    "coinrun": {"hard": (5, 10), "easy": (5, 10)},
    "dodgeball": {"hard": (1.5, 19), "easy": (1.5, 19)},
    "fruitbot": {"hard": (-0.5, 27.2), "easy": (-1.5, 32.4)},
    "heist": {"hard": (2, 10), "easy": (3.5, 10)},
    "jumper": {"hard": (1, 10), "easy": (3, 10)},
    "leaper": {"hard": (1.5, 10), "easy": (3, 10)},
    "maze": {"hard": (4, 10), "easy": (5, 10)},
    "miner": {"hard": (1.5, 20), "easy": (1.5, 13)},
    "ninja": {"hard": (2, 10), "easy": (3.5, 10)},
    "plunder": {"hard": (3, 30), "easy": (4.5, 30)},
    "starpilot": {"hard": (1.5, 35), "easy": (2.5, 64)},
}


def has_normalized_score(game: str, mode: str) -> bool:
    """Whether the paper gives constants for this game and mode."""
    return mode in SCORE_RANGES.get(game, {})


def normalized_score(game: str, mode: str, value: Returns) -> Returns:
    """Return (value - min) / (max - min) for a return `value`, with the paper's constants."""
    if not has_normalized_score(game, mode):
        raise ValueError(
            f"There is no normalised score for {game} in {mode} mode: only for Procgen games, easy or hard. "
            "Use the raw return instead."
        )
    low, high = SCORE_RANGES[game][mode]
    return (value - low) / (high - low)
