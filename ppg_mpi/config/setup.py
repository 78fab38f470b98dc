"""Settling, once and among all ranks, what a user may leave open."""

import secrets
from collections.abc import Mapping
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from typing import Any

from ppg_mpi.config.files import over_extension
from ppg_mpi.config.functions import listed, names_of
from ppg_mpi.config.invariance import apply_batch_divisor
from ppg_mpi.config.settings import Config
from ppg_mpi.envs import VecEnv
from ppg_mpi.envs.fit import describe_spaces, require_masks, same_actions, same_observations
from ppg_mpi.envs.identity import Identity
from ppg_mpi.envs.task import EnvFunctions, Task
from ppg_mpi.errors import InputError
from ppg_mpi.parallel.world import World


@dataclass(frozen=True)
class Setup:
    """A run's settings with nothing left open, and the Python objects that came with them."""

    config: Config  # with `seed` and `workers` filled in, and `batch_divisor` applied
    seed: int
    workers: int
    own_workers: range  # those that this rank holds
    before_divisor: dict[str, Any]  # `batch_divisor`, if above 1, and what it changed, as they were given
    envs: EnvFunctions
    functions: dict[str, Any]  # by setting, the arguments that are, or list, Python objects
    identity: Identity  # of the task, with its files as they were before any environment was made
    device: str = "cpu"  # the model's, once that is chosen

    @property
    def task(self) -> Task:
        return replace(Task.of(vars(self.config), self.envs), device=self.device)

    def by_agent(self, agents: int) -> "Setup":
        """For the training loop, to which each agent of an environment is an environment of its own."""
        if agents == 1:
            return self
        try:
            return replace(self, config=replace(self.config, num_envs=self.config.num_envs * agents))
        except InputError as error:
            raise InputError(f"With {agents} agents, num_envs counts {agents} times here: {error}") from None

    def check_eval_env(self, training: VecEnv) -> None:
        if self.envs.eval_env_fn:
            with closing(self.task.for_evaluation().make(1, 0)) as envs:
                ours, theirs = ((one.observation_spec, one.action_spec) for one in (training, envs))
            version = self.config.model_version
            if not (
                same_observations(ours[0], theirs[0], version) and same_actions(ours[1], theirs[1], version)
            ):
                raise InputError(
                    f"eval_env_fn has {describe_spaces(*theirs)}, but training has {describe_spaces(*ours)}. "
                    "Give both the same spaces."
                )
            require_masks(ours[1], theirs[1], "eval_env_fn")
        elif self.config.eval_every and self.task.is_batched:
            try:
                self.task.for_evaluation().make(1, 0).close()
            except Exception as error:
                raise InputError(
                    f"eval_every needs a second simulator, and making it failed: {error!r:.200}. "
                    "If a process can hold only one, use snapshot_every, and then eval --snapshots."
                ) from error


def resolve(config: Config, world: World, envs: EnvFunctions, choices: Mapping[str, Any]) -> Setup:
    """`choices` override the settings of the same names. Collective."""
    with world.sharing_errors():
        envs.check()
        named = names_of(choices)
        if "extension" in named:
            named["extension"] = over_extension(config.extension, named["extension"])
        config = replace(config, **named)
        if config.vec_env_fn and envs.env_fn:
            raise InputError("env_fn and vec_env_fn both make the environments. Give one of them.")
        if envs.vec_env_fn and config.vec_env_fn:
            config = replace(config, vec_env_fn=None)  # The function itself replaces its name.
    functions = {setting: choice for setting, choice in choices.items() if any(map(callable, listed(choice)))}
    # A partial's arguments may rightly differ between ranks, as a device or a path does.
    _require_same(
        asdict(config) | {name: getattr(config, name).partition("(")[0] for name in functions}, world
    )
    seed = world.broadcast(secrets.randbelow(2**31)) if config.seed is None else config.seed
    requested = replace(config, workers=config.workers or world.size, seed=seed)
    config = apply_batch_divisor(requested)
    before_divisor = {
        name: value for name, value in asdict(requested).items() if getattr(config, name) != value
    }
    workers = config.workers or world.size
    identity: Any = world.broadcast(Task.of(vars(config), envs).identity() if world.rank == 0 else None)
    return Setup(
        config, seed, workers, _share(workers, world, requested), before_divisor, envs, functions, identity
    )


def _require_same(ours: dict[str, Any], world: World) -> None:
    first, *others = world.allgather(ours)
    for rank, settings in enumerate(others, 1):
        if name := next((name for name in first if settings.get(name) != first[name]), None):
            raise InputError(
                f"The ranks were started with different settings: {name} is {first[name]} on rank 0 and "
                f"{settings.get(name)} on rank {rank}. Give every rank the same flags and files."
            )


def _share(workers: int, world: World, requested: Config) -> range:
    if workers % world.size:
        cause = ", which is what batch_divisor leaves" if requested.batch_divisor > 1 else ""
        fitting = ", ".join(str(ranks) for ranks in range(1, workers + 1) if workers % ranks == 0)
        raise InputError(
            f"{world.size} ranks cannot share workers={workers} equally{cause}. Start {fitting} rank(s), "
            f"or give a new run a multiple of {world.size} workers."
        )
    each = workers // world.size
    return range(world.rank * each, (world.rank + 1) * each)
