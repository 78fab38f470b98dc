"""Filling in the settings that a user may leave unset, such as the seed, identically on all ranks."""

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
    """A run's settings with every value filled in, and the functions that the user passed with them."""

    config: Config  # `config` has `seed` and `workers` filled in, and `batch_divisor` applied.
    seed: int
    workers: int
    own_workers: range  # `own_workers` holds the indices of the workers that this rank runs.
    # If `batch_divisor` is above 1, `before_divisor` holds it and the original values of
    # the settings it scaled.
    before_divisor: dict[str, Any]
    envs: EnvFunctions
    # `functions` holds the settings that the user gave as Python callables and not as names.
    functions: dict[str, Any]
    # `identity` describes the task, with its files as they were before any environment was created.
    identity: Identity
    device: str = "cpu"  # `device` is the model's device, and is "cpu" until one has been chosen.

    @property
    def task(self) -> Task:
        """The task to train on, which creates the environments."""
        return replace(Task.of(vars(self.config), self.envs), device=self.device)

    def by_agent(self, agents: int) -> "Setup":
        """Return a copy with `num_envs` multiplied by the number of agents in each environment.

        The training loop treats each agent as a separate environment.
        """
        if agents == 1:
            return self
        try:
            return replace(self, config=replace(self.config, num_envs=self.config.num_envs * agents))
        except InputError as error:
            raise InputError(f"With {agents} agents, num_envs counts {agents} times here: {error}") from None

    def check_eval_env(self, training: VecEnv) -> None:
        """Check, before training starts, that evaluation will work.

        An `eval_env_fn` must have the same spaces as the `training` environments. A batched simulator must
        allow a second instance, if `eval_every` is set.
        """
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
    """Fill in the seed and the number of workers, apply `batch_divisor`, and divide the workers among ranks.

    Every rank must call this, with the same settings.

    Args:
        config: The settings as the user gave them.
        world: The ranks of the job.
        envs: The user's functions that create environments, if any.
        choices: Names or functions that override the settings of the same names, such as `encoder`.
    """
    with world.sharing_errors():
        envs.check()
        named = names_of(choices)
        if "extension" in named:
            named["extension"] = over_extension(config.extension, named["extension"])
        config = replace(config, **named)
        if config.vec_env_fn and envs.env_fn:
            raise InputError("env_fn and vec_env_fn both make the environments. Give one of them.")
        if envs.vec_env_fn and config.vec_env_fn:
            # A `vec_env_fn` that was passed as a callable takes the place of the one named in the settings.
            config = replace(config, vec_env_fn=None)
    functions = {setting: choice for setting, choice in choices.items() if any(map(callable, listed(choice)))}
    # The ranks compare a function setting by its name only, since a partial's arguments, such as a device or
    # a path, may rightly differ between ranks.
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
    """Return the indices of the workers that this rank runs."""
    if workers % world.size:
        cause = ", which is what batch_divisor leaves" if requested.batch_divisor > 1 else ""
        fitting = ", ".join(str(ranks) for ranks in range(1, workers + 1) if workers % ranks == 0)
        raise InputError(
            f"{world.size} ranks cannot share workers={workers} equally{cause}. Start {fitting} rank(s), "
            f"or give a new run a multiple of {world.size} workers."
        )
    each = workers // world.size
    return range(world.rank * each, (world.rank + 1) * each)
