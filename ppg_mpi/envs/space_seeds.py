"""Makes `action_space.sample()` follow the run's seed, since `reset(seed=...)` does not seed spaces."""

import copy
import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ppg_mpi.envs.carryover import layers_to_keep
from ppg_mpi.state.kinds import inherits

# A random generator whose seed entropy is at least this counts as unseeded: NumPy then draws 128 bits from
# the system, far more than any seed that a user writes.
UNSEEDED = 2**64


class SpaceSeeds:
    """Gives the spaces of an environment and its wrappers one shared generator.

    Spaces that the environment has seeded itself are left alone.
    """

    def __init__(self, env: Any) -> None:
        layers = layers_to_keep(env)
        self._generator = np.random.default_rng(UNSEEDED) if layers else None
        copies: dict[int, Any] = {}
        for layer in layers:
            own = vars(layer)
            of_classes = {name: one for cls in type(layer).__mro__[::-1] for name, one in vars(cls).items()}
            for name, value in (of_classes | own).items():
                spaces = list(_spaces_in(value))
                if not spaces or not all(map(_is_unseeded, spaces)):
                    continue
                # Copy a space that is a class attribute or that another environment uses, so that
                # environments do not share a random generator.
                if name not in own or any(
                    space._np_random not in (None, self._generator) for space in spaces
                ):
                    own[name] = copy.deepcopy(value, copies)
                for space in _spaces_in(own[name]):
                    space._np_random = self._generator
            # PettingZoo's action_space is a method of the agent, so give each agent's unseeded spaces our
            # generator too.
            if callable(getattr(type(layer), "action_space", None)):
                for agent in getattr(layer, "possible_agents", ()):
                    for space in filter(_is_unseeded, _spaces_in(layer.action_space(agent))):
                        space._np_random = self._generator

    def seed(self, seed: int) -> None:
        """Reseed the spaces' generator."""
        if self._generator is not None:
            # Set the PCG64 state directly: this runs at every reset, and making a new generator takes ten
            # times as long.
            number = int.from_bytes(hashlib.md5(b"%d" % seed, usedforsecurity=False).digest(), "little")
            state = {"state": number, "inc": 1}
            self._generator.bit_generator.state = {
                "bit_generator": "PCG64",
                "state": state,
                "has_uint32": 0,
                "uinteger": 0,
            }


def _spaces_in(value: Any) -> Iterator[Any]:
    """Yield a space and its subspaces, or those of each space in a dict, list or tuple of spaces."""
    if inherits(type(value), "Space"):
        yield value
        for part in vars(value).values():
            yield from _spaces_in(part)
    elif isinstance(value, Mapping | list | tuple) and type(value).__module__ in ("builtins", "collections"):
        for member in value.values() if isinstance(value, Mapping) else value:
            if not inherits(type(member), "Space"):
                return
            yield from _spaces_in(member)


def _is_unseeded(space: Any) -> bool:
    if (generator := getattr(space, "_np_random", False)) is None:
        return True
    seeds = getattr(getattr(generator, "bit_generator", None), "seed_seq", None)
    return isinstance(entropy := getattr(seeds, "entropy", None), int) and entropy >= UNSEEDED
