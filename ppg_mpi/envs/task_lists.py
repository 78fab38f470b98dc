"""An `env_name` that lists several tasks, such as coinrun,starpilot."""

import re

from ppg_mpi.envs.games import GAMES
from ppg_mpi.errors import InputError

ALL_OF_PROCGEN = "procgen"
# Splits a list of task names at commas, except inside brackets, which hold a game's parameters.
SEPARATOR = re.compile(r",(?![^(]*\))")


def canonical_name(env_name: str) -> str:
    """Return `env_name` as a run records it: Procgen's games in lower case, and no spaces around commas."""
    names = [name.strip() for name in SEPARATOR.split(env_name)]
    return ",".join(name.lower() if name.lower() in (*GAMES, ALL_OF_PROCGEN) else name for name in names)


def names_in(env_name: str) -> list[str]:
    """Return the tasks that `env_name` lists. "procgen" stands for all Procgen games."""
    words = SEPARATOR.split(canonical_name(env_name))
    return [name for word in words for name in (GAMES if word == ALL_OF_PROCGEN else [word])]


def check_list(env_name: str) -> None:
    """Raise InputError if `env_name` lists an empty name, or the same task twice."""
    names = names_in(env_name)
    if "" in names:
        raise InputError(f"env_name={env_name:.200} has an empty name. Put one comma between two names.")
    if repeated := [name for name in names if names.count(name) > 1]:
        raise InputError(f"env_name has {repeated[0]} twice. Name each task once.")
