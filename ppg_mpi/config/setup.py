"""Settling, once and among all ranks, what a user may leave open."""

import secrets
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from typing import Any

from ppg_mpi.config.functions import NameOrFunction, names_of
from ppg_mpi.config.invariance import apply_batch_divisor
from ppg_mpi.config.settings import Config
from ppg_mpi.envs import VecEnv, make_envs
from ppg_mpi.errors import InputError
from ppg_mpi.parallel.world import World


@dataclass(frozen=True)
class EnvFunctions:
    """A user's own ways to make environments, in place of `env_name`."""

    env_fn: Callable[[], Any] | None = None
    vec_env_fn: Callable[[int, int], Any] | None = None
    eval_env_fn: Callable[[], Any] | None = None

    @property
    def replace_the_name(self) -> bool:
        return self.env_fn is not None or self.vec_env_fn is not None

    def check(self) -> None:
        for name, function in vars(self).items():
            if function is not None and not callable(function):
                example = (
                    "lambda num_envs, seed: gymnasium.make_vec(...)"
                    if "vec" in name
                    else "lambda: gymnasium.make(...)"
                )
                raise InputError(f"{name} must be a function, such as {example}, not {function!r:.60}.")
        if self.env_fn and self.vec_env_fn:
            raise InputError("env_fn and vec_env_fn both make the environments. Give one of them.")


@dataclass(frozen=True)
class Setup:
    """A run's settings with nothing left open, and the Python objects that came with them."""

    config: Config  # with `seed` and `workers` filled in, and `batch_divisor` applied
    seed: int
    workers: int
    own_workers: range  # those that this rank holds
    undivided: dict[str, Any]  # what `batch_divisor` changed, as it was before
    envs: EnvFunctions
    functions: dict[str, Callable[..., Any]]  # by setting, those that were given as objects

    @property
    def makes_single_envs(self) -> bool:
        """Whether one environment can be made cheaply, to look at its spaces."""
        return self.envs.vec_env_fn is None

    def make_envs(self, num_envs: int, seed: int) -> VecEnv:
        own, config = self.envs, self.config
        return make_envs(
            config.env_name,
            num_envs,
            seed,
            env_fn=own.env_fn,
            vec_env_fn=own.vec_env_fn,
            **config.env_options(),
        )

    def check_eval_env(self, training: VecEnv) -> None:
        if function := self.envs.eval_env_fn:
            with closing(make_envs("", 1, 0, env_fn=function, action_mask=self.config.action_mask)) as envs:
                theirs, ours = (
                    (one.observation_spec.shape, one.action_spec.sizes) for one in (envs, training)
                )
            if theirs != ours:
                raise InputError(
                    f"eval_env_fn has observations {theirs[0]} and actions {theirs[1]}, but training has "
                    f"{ours[0]} and {ours[1]}. Give both the same spaces."
                )


def resolve(config: Config, world: World, envs: EnvFunctions, choices: Mapping[str, NameOrFunction]) -> Setup:
    """`choices` override the settings of the same names. Collective."""
    with world.sharing_errors():
        envs.check()
        config = replace(config, **names_of(choices))
    functions = {setting: choice for setting, choice in choices.items() if callable(choice)}
    # A partial's arguments may rightly differ between ranks, as a device or a path does.
    _require_same(
        asdict(config) | {name: getattr(config, name).partition("(")[0] for name in functions}, world
    )
    seed = world.broadcast(secrets.randbelow(2**31)) if config.seed is None else config.seed
    requested = replace(config, workers=config.workers or world.size, seed=seed)
    config = apply_batch_divisor(requested)
    undivided = {name: value for name, value in asdict(requested).items() if getattr(config, name) != value}
    undivided.pop("applied_batch_divisor", None)
    workers = config.workers or world.size
    return Setup(config, seed, workers, _share(workers, world, config), undivided, envs, functions)


def _require_same(ours: dict[str, Any], world: World) -> None:
    first, *others = world.allgather(ours)
    for rank, settings in enumerate(others, 1):
        if name := next((name for name in first if settings.get(name) != first[name]), None):
            raise InputError(
                f"The ranks were started with different settings: {name} is {first[name]} on rank 0 and "
                f"{settings.get(name)} on rank {rank}. Give every rank the same flags and files."
            )


def _share(workers: int, world: World, config: Config) -> range:
    if workers % world.size:
        cause = ", which is what batch_divisor leaves" if config.batch_divisor > 1 else ""
        fitting = ", ".join(str(ranks) for ranks in range(1, workers + 1) if workers % ranks == 0)
        raise InputError(
            f"{world.size} ranks cannot share workers={workers} equally{cause}. Start {fitting} rank(s), "
            f"or give a new run a multiple of {world.size} workers."
        )
    each = workers // world.size
    return range(world.rank * each, (world.rank + 1) * each)
