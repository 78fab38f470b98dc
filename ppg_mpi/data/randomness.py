"""Random streams, each derived from the run's seed and from the stream's purpose.

A stream is created anew wherever it is used. So no stream depends on the rank that holds a worker, and a
checkpoint needs only the counters that identify the streams.

This package's own code gets its stream as an argument, so two parts of it can run at the same time. Users'
code draws from the global generators, which are seeded just before that code runs.
"""

import hashlib
import random
from enum import IntEnum

import numpy as np
import torch


class Purpose(IntEnum):
    """What a random stream is used for."""

    # A Purpose's number is part of its random seed, so renumbering one would change the results of runs.
    WEIGHTS = 0
    ENVIRONMENTS = 1
    ACTIONS = 2
    POLICY_SHUFFLE = 3
    AUX_SHUFFLE = 4
    AUX_SUBSET = 5
    # The purposes from EXTENSION to RECOMPUTING seed the global generators before users' code runs.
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
    # The purposes from PHASE on seed private generators through `stream`, and some the global ones too.
    PHASE = 15
    REPLAY = 32
    PAIRINGS = 41
    MATCHES = 42
    CLONING = 43


def stream(seed: int, purpose: Purpose, *position: int) -> np.random.Generator:
    """Return a new generator for this purpose and `position`, such as a worker and an iteration."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(purpose, *position)))


def small_seed(seed: int, purpose: Purpose, *position: int) -> int:
    """Return a seed for another library's generator. It has 31 bits, which is the most that Procgen takes."""
    return int(stream(seed, purpose, *position).integers(2**31))


def seed_globals(seed: int, purpose: Purpose, *position: int | str) -> None:
    """Seed the global generators of torch, NumPy and Python, which users' code may draw from.

    Call it inside `Runtime.active` or `borrowed_generators`, which restore the generators afterwards.
    """
    # The seed is a SHA-256 hash, because seeding happens at every update and a
    # SeedSequence is ten times slower.
    digest = hashlib.sha256(" ".join(map(str, (seed, purpose.value, *position))).encode()).digest()
    number = int.from_bytes(digest[:8], "little")
    torch.default_generator.manual_seed(number)
    np.random.seed(number % 2**32)
    random.seed(number)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(number)
