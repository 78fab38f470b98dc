"""Settling, among all ranks, the settings that a user may leave open."""

import secrets
from dataclasses import asdict, replace

from ppg_mpi.config.settings import Config
from ppg_mpi.errors import InputError
from ppg_mpi.parallel.world import World


def agree_on(config: Config, world: World) -> Config:
    """Check that every rank has the same settings, and fill in `workers` and `seed`. Collective."""
    first, *others = world.allgather(asdict(config))
    for rank, settings in enumerate(others, 1):
        if name := next((name for name in first if settings.get(name) != first[name]), None):
            raise InputError(
                f"The ranks were started with different settings: {name} is {first[name]} on rank 0 and "
                f"{settings.get(name)} on rank {rank}. Give every rank the same flags and files."
            )
    seed = world.broadcast(secrets.randbelow(2**31)) if config.seed is None else config.seed
    return replace(config, workers=config.workers or world.size, seed=seed)


def workers_of_rank(config: Config, world: World) -> range:
    workers = config.workers
    assert workers is not None
    if workers % world.size:
        cause = ", which is what batch_divisor leaves" if config.batch_divisor > 1 else ""
        fitting = ", ".join(str(ranks) for ranks in range(1, workers + 1) if workers % ranks == 0)
        raise InputError(
            f"{world.size} ranks cannot share workers={workers} equally{cause}. Start {fitting} rank(s), "
            f"or give a new run a multiple of {world.size} workers."
        )
    each = workers // world.size
    return range(world.rank * each, (world.rank + 1) * each)
