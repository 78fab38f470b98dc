"""Turns a Gymnasium, gym or PettingZoo id, or a factory's name, into a function that makes the task."""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import ModuleType
from typing import Any

from ppg_mpi.envs import atari
from ppg_mpi.envs.credentials import hidden, without_secrets_of
from ppg_mpi.envs.games import GAMES
from ppg_mpi.envs.imports import import_from_user, import_quietly, installed
from ppg_mpi.errors import InputError, did_you_mean, install_hint


def env_fn_for(name: str, options: Mapping[str, Any], render: bool) -> Callable[[], Any]:
    """Return a function that makes one environment.

    Args:
        name: A registered id, `module:Id` or `module:function`.
        options: Keyword arguments for the environment.
        render: Whether to make it with `render_mode="rgb_array"`.
    """
    module_name, _, env_id = name.rpartition(":")
    module = _import(module_name) if module_name else None
    # Importing ale_py registers its games, also under older ids such as PongNoFrameskip-v4 and Pong-v4.
    is_atari = env_id.startswith("ALE/") or "NoFrameskip-" in env_id
    if is_atari or (not module and not is_registered(env_id) and installed("ale_py")):
        atari.require("ale_py")
    if callable(getattr(module, env_id, None)) and not is_registered(env_id):
        return _from_factory(name, getattr(module, env_id), options, render)
    if "/" in env_id and not is_registered(env_id) and installed("pettingzoo"):
        zoo = import_quietly("pettingzoo")
        for kind in ("parallel", "aec"):
            # Look the id up in PettingZoo's registries, which versions before 1.27 lack.
            if env_id in getattr(zoo, f"{kind}_registry", ()):
                return _from_factory(name, partial(zoo.make, kind, env_id), options, render)
    library = _library_with(env_id, dir(module) if module else [])
    # Disable the environment checker: legacy gym's fails under NumPy 2, and we check the spaces ourselves.
    keywords = {"disable_env_checker": True, **options}
    if render:
        keywords["render_mode"] = "rgb_array"

    def make() -> Any:
        try:
            return library.make(env_id, **copy.deepcopy(keywords))
        except (ImportError, library.error.Error) as error:
            extra = f" Install MuJoCo too. {install_hint('mujoco')}" if "[mujoco]" in str(error) else ""
            why = without_secrets_of(options, str(error).rstrip("."))
            raise InputError(f"{env_id} cannot be made: {why}.{extra}") from error
        except (TypeError, ValueError, LookupError, AssertionError, RuntimeError, OSError) as error:
            if not options:
                raise
            why = without_secrets_of(options, f"{type(error).__name__}: {str(error).rstrip('.')}")
            raise InputError(
                f"{env_id} cannot be made with these env_kwargs: {why}. Correct them."
            ) from error

    return make


def is_registered(env_id: str) -> bool:
    """Whether Gymnasium or legacy gym knows this id."""
    return any(env_id in library.envs.registry for library in _libraries())


def require_callable_with(name: str, function: Any, options: Mapping[str, Any], *sizes: int) -> None:
    """Raise InputError unless `function(*sizes, **options)` fits its signature.

    The message calls it `name`.
    """
    if not callable(function):
        raise InputError(f"{name} must be a function that makes an environment, not {function!r:.60}.")
    try:
        inspect.signature(function).bind(*sizes, **options)
    except TypeError as error:
        shown = hidden(dict(options))
        raise InputError(
            f"{name} cannot be called with env_kwargs={shown}: {error}. Make env_kwargs match the function's "
            "parameters."
        ) from None
    except ValueError:  # `inspect.signature` may raise for a function written in C.
        pass


def _libraries() -> Iterator[ModuleType]:
    return map(import_quietly, filter(installed, ("gymnasium", "gym")))


def _from_factory(
    name: str, factory: Callable[..., Any], options: Mapping[str, Any], render: bool
) -> Callable[[], Any]:
    require_callable_with(name, factory, options)
    try:
        takes_mode = "render_mode" in inspect.signature(factory).parameters
    except ValueError:  # `inspect.signature` may raise for a function written in C.
        takes_mode = False

    def make() -> Any:
        keywords = copy.deepcopy(dict(options))
        if render and takes_mode:
            keywords["render_mode"] = "rgb_array"
        env = factory(**keywords)
        if render and not takes_mode:
            # Setting render_mode after construction works, since most environments read it only when they
            # draw.
            getattr(env, "unwrapped", env).render_mode = "rgb_array"
        return env

    return make


def _import(module: str) -> ModuleType:
    if not all(word.isidentifier() for word in module.split(".")):
        raise InputError(f"{module!r} is not the name of a module. Write env_name as package.module:Id.")
    try:
        return import_from_user(module)
    except ImportError as error:
        fix = (
            did_you_mean(module, ["envpool", "openspiel"]) or " Install it, or add its folder to PYTHONPATH."
        )
        fix = " Leave out the .py." if module.endswith(".py") else fix
        raise InputError(f"The module {module} in env_name cannot be imported ({error}).{fix}") from error


def _library_with(env_id: str, functions: list[str]) -> ModuleType:
    known = [*GAMES, "mimic", *functions]
    for library in _libraries():
        if env_id in library.envs.registry:
            return library
        known += library.envs.registry
    raise InputError(
        f"There is no environment {env_id!r}.{did_you_mean(env_id, known)} env_name takes a Procgen game, "
        "mimic, a Gymnasium id, module:Id for one that a module registers, module:function, envpool:TASK "
        "or openspiel:GAME."
        + ("" if installed("gym") else f" Ids of legacy gym need an extra. {install_hint('gym')}")
    )
