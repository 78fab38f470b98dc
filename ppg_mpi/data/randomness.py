"""Random streams, each derived from the seed and from what it is for.

A stream is made afresh where it is used. So none depends on the rank that holds a worker, and a
checkpoint needs only the counters that name the streams.

Our own code is passed its stream, and so two parts of it can run at the same time. Users' code draws from the
global generators, which are seeded for it just before it runs.
"""

import hashlib
import random
from enum import IntEnum

import numpy as np
import torch


class Purpose(IntEnum):
    # These numbers decide every run's results. Never change one.
    WEIGHTS = 0
    ENVIRONMENTS = 1
    ACTIONS = 2
    POLICY_SHUFFLE = 3
    AUX_SHUFFLE = 4
    AUX_SUBSET = 5
    # These seed the global generators before users' code runs.
    EXTENSION = 6
    COLLECTING = 7
    REWARD = 8
    TARGETS = 9
    LOSS = 10
    OPTIMIZER = 11
    OLD_POLICY = 12
    EVALUATION = 13
    FIRST_EPISODES = 14
    MAKING_ENVIRONMENTS = 16
    RECOMPUTING = 31
    # A stream again.
    PHASE = 15
    REPLAY = 32
    PAIRINGS = 41
    MATCHES = 42
    CLONING = 43


def stream(seed: int, purpose: Purpose, *position: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(purpose, *position)))


def small_seed(seed: int, purpose: Purpose, *position: int) -> int:
    """A seed for someone else's generator. Procgen takes nothing above 31 bits."""
    return int(stream(seed, purpose, *position).integers(2**31))


def seed_globals(seed: int, purpose: Purpose, *position: int | str) -> None:
    """Seed the global generators of torch, NumPy and Python, which users' code may draw from.

    Call it inside `Runtime.active` or `borrowed_generators`, which give the caller's state back.
    """
    # A hash, because this runs at every update and a SeedSequence takes ten times as long.
    digest = hashlib.sha256(" ".join(map(str, (seed, purpose.value, *position))).encode()).digest()
    number = int.from_bytes(digest[:8], "little")
    torch.default_generator.manual_seed(number)
    np.random.seed(number % 2**32)
    random.seed(number)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(number)
