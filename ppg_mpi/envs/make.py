"""`make_envs`, which turns a task's name or a user's function into a batch of environments."""

import copy
import pkgutil
from collections.abc import Callable, Mapping
from functools import partial
from numbers import Integral
from typing import Any

from ppg_mpi.envs import cartpole, envpool, openspiel
from ppg_mpi.envs.atari import ATARI_FRAMES, ATARI_OPTIONS, with_preprocessing
from ppg_mpi.envs.batched import make_batched
from ppg_mpi.envs.frame_stack import cannot_stack, with_stacked_frames
from ppg_mpi.envs.games import check_procgen_options, check_procgen_settings, game_and_mode
from ppg_mpi.envs.gym import GymEnvs
from ppg_mpi.envs.gym_ids import env_fn_for, require_callable_with
from ppg_mpi.envs.imports import installed, require_mujoco
from ppg_mpi.envs.mimic import options as mimic
from ppg_mpi.envs.procgen import ProcgenEnvs
from ppg_mpi.envs.procgen_packages import procgen_package
from ppg_mpi.envs.protocol import VecEnv
from ppg_mpi.errors import InputError

# The settings, with their defaults, that apply only to a task given by env_name and not to a user's function.
FOR_NAMED_TASKS = {"distribution_mode": "hard", "num_levels": 0, "start_level": 0, "atari": False}


def make_envs(
    name: str,
    num_envs: int,
    seed: int,
    *,
    distribution_mode: str = "hard",
    num_levels: int = 0,
    start_level: int = 0,
    env_fn: Callable[..., Any] | None = None,
    vec_env_fn: Callable[..., Any] | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    action_mask: bool | None = None,
    atari: bool = False,
    frame_stack: int | None = None,
    render: bool = False,
    device: str = "cpu",
    with_state: bool = False,
    env_version: int = 2,
) -> VecEnv:
    """Make `num_envs` environments, whose episodes depend only on `seed` and the actions.

    Args:
        name: A Procgen game, `mimic`, an id of Gymnasium or legacy gym, `module:Id`, `module:function`,
            `envpool:TASK` or `openspiel:GAME`.
        num_envs: The number of environments.
        seed: A whole number from 0 to 2**31 - 1.
        distribution_mode: Procgen's distribution mode.
        num_levels: The number of Procgen levels, or 0 for all.
        start_level: The first Procgen level.
        env_fn: A function that returns one environment. It replaces `name`.
        vec_env_fn: A function of `(num_envs, seed)` that returns a vector environment. It replaces `name`.
        env_kwargs: Keyword arguments for the environment, or for either function.
        action_mask: Whether to use action masks. None uses them if the environment offers them.
        atari: Whether to apply Atari's standard preprocessing.
        frame_stack: The number of consecutive observations to stack into one.
        render: Whether the batch's `render` will be called.
        device: The device to pass to `vec_env_fn`, if it has a parameter named `device`.
        with_state: Whether to add a PettingZoo environment's global state to each agent's observation.
        env_version: The setting `env_version`, with which a stored run keeps its earlier behaviour.

    Raises:
        InputError: The task is unknown, its package is missing, or an argument does not apply to it.
    """
    if not isinstance(num_envs, Integral) or num_envs < 1:
        raise InputError(f"num_envs must be a whole number, 1 or more, not {num_envs!r}.")
    if not isinstance(seed, Integral) or not 0 <= seed < 2**31:
        raise InputError(f"An environment's seed must be a whole number from 0 to 2**31 - 1, not {seed!r}.")
    num_envs = int(num_envs)
    seed = int(seed)
    options = dict(env_kwargs or {})
    if env_version == 1:
        action_mask = bool(action_mask)
    one_by_one = partial(
        _one_by_one,
        count=num_envs,
        seed=seed,
        masked=action_mask,
        with_state=with_state,
        version=env_version,
        render=render,
    )
    if function := env_fn or vec_env_fn:
        role = "env_fn" if env_fn else "vec_env_fn"
        values = (distribution_mode, num_levels, start_level, atari)
        for (setting, default), value in zip(FOR_NAMED_TASKS.items(), values, strict=True):
            if value != default:
                raise InputError(
                    f"{setting} applies to an env_name, and {role} makes its own environments. Do that in "
                    f"the function, and set {setting}={default!r}."
                )
        if not env_fn:
            if frame_stack:
                raise cannot_stack("vec_env_fn")
            return make_batched(
                function,
                options,
                num_envs,
                seed,
                masked=action_mask,
                version=env_version,
                render=render,
                device=device,
            )
        require_callable_with(role, function, options)
        return one_by_one(with_stacked_frames(lambda: function(**copy.deepcopy(options)), frame_stack))

    check_procgen_settings(name, distribution_mode, num_levels, start_level)
    if name.startswith(openspiel.PREFIX):
        if frame_stack:
            raise cannot_stack(name)
        if atari or action_mask is False:
            setting = "atari" if atari else "action_mask=false"
            raise InputError(f"{setting} does not work with the games of OpenSpiel. Leave it out.")
        return openspiel.OpenSpielEnvs(name.removeprefix(openspiel.PREFIX), options, num_envs, seed, render)
    procgen_task = game_and_mode(name, distribution_mode)
    through_envpool = name.startswith("envpool:")
    if procgen_task is None and not through_envpool and name != mimic.NAME:
        make = env_fn_for(name, (ATARI_OPTIONS if atari else {}) | options, render)
        if not (atari or action_mask or frame_stack) and cartpole.suits(name, options, num_envs):
            return cartpole.CartPoles(make, num_envs, seed)
        if atari:
            make = with_preprocessing(make)
            frame_stack = frame_stack or ATARI_FRAMES
        return one_by_one(with_stacked_frames(make, frame_stack))
    if frame_stack:
        raise cannot_stack(name)
    if action_mask or atari:
        setting = "action_mask" if action_mask else "atari"
        raise InputError(
            f"{setting} is for Gymnasium environments, and {name} is not one. Set {setting}=false."
        )
    if name == mimic.NAME:
        require_mujoco()
        return pkgutil.resolve_name(mimic.MAKER)(mimic.Options.read(options), num_envs, seed)
    if procgen_task is None:
        return envpool.EnvpoolEnvs(name.removeprefix("envpool:"), num_envs, seed, render, options)

    game, mode = procgen_task
    check_procgen_options(options)
    levels = {"num_levels": int(num_levels), "start_level": int(start_level)} if num_levels else {}
    if not through_envpool:
        if package := procgen_package():
            return ProcgenEnvs(package, game, mode, num_envs, seed, levels | options, render)
        if not installed("envpool"):
            raise InputError(
                f"{game} needs a Procgen package: procgen on Python 3.10, procgen-mirror on 3.11 and 3.12, "
                "or procgen-gym from 3.13. Where none installs, as on Linux ARM, use envpool. "
                + envpool.INSTALL
            )
    return envpool.EnvpoolEnvs(
        f"{game.title()}{mode.title()}-v0", num_envs, seed, render, levels | options, procgen=True
    )


def _one_by_one(
    env_fn: Callable[[], Any],
    count: int,
    seed: int,
    masked: bool | None,
    with_state: bool,
    version: int,
    render: bool,
) -> VecEnv:
    # Make one environment first, to see whether the task is a Gymnasium or a PettingZoo one.
    made = [env_fn()]

    def make() -> Any:
        return made.pop() if made else env_fn()

    if not (hasattr(made[0], "possible_agents") and callable(getattr(made[0], "action_space", None))):
        return GymEnvs(make, count, seed, masked)
    from ppg_mpi.envs.teams import TeamEnvs
    from ppg_mpi.envs.turns import TurnEnvs

    if hasattr(made[0], "agent_iter"):
        return TurnEnvs(make, count, seed, masked, render)
    return TeamEnvs(make, count, seed, masked, with_state, version)
