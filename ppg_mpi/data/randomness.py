"""Random streams, each derived from the seed and from what it is for.

A stream is made afresh where it is used. So none depends on the rank that holds a worker, and a
checkpoint needs only the counters that name the streams.
"""

from enum import IntEnum

import numpy as np


class Purpose(IntEnum):
    # These numbers decide every run's results. Never change one.
    WEIGHTS = 0
    ENVIRONMENTS = 1
    ACTIONS = 2
    POLICY_SHUFFLE = 3
    AUX_SHUFFLE = 4
    AUX_SUBSET = 5


def stream(seed: int | None, purpose: Purpose, *position: int) -> np.random.Generator:
    assert seed is not None, "the trainer draws a missing seed first"
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(purpose, *position)))


def small_seed(seed: int | None, purpose: Purpose, *position: int) -> int:
    """A seed for someone else's generator. Procgen takes nothing above 31 bits."""
    return int(stream(seed, purpose, *position).integers(2**31))
