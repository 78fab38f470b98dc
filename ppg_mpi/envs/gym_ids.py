"""From the id of an environment of Gymnasium or legacy gym to a function that makes it."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from ppg_mpi.envs.games import GAMES
from ppg_mpi.envs.imports import import_from_user, import_quietly, installed
from ppg_mpi.errors import InputError, did_you_mean


def env_fn_for(name: str, render: bool) -> Callable[[], Any]:
    module, _, env_id = name.rpartition(":")
    if module:
        _import_registering(module)
    library = _library_with(env_id)
    options = {"render_mode": "rgb_array"} if render else {}

    def make() -> Any:
        try:
            # Legacy gym's checker fails under NumPy 2, and the specs check what matters here.
            return library.make(env_id, disable_env_checker=True, **options)
        except (ImportError, library.error.Error) as error:
            extra = " Install MuJoCo with: pip install 'ppg_mpi[mujoco]'" if "[mujoco]" in str(error) else ""
            raise InputError(f"{env_id} cannot be made: {str(error).rstrip('.')}.{extra}") from error

    return make


def _import_registering(module: str) -> None:
    if not all(word.isidentifier() for word in module.split(".")):
        raise InputError(f"{module!r} is not the name of a module. Write env_name as package.module:Id.")
    try:
        import_from_user(module)
    except ImportError as error:
        fix = did_you_mean(module, ["envpool"]) or " Install it, or add its folder to PYTHONPATH."
        raise InputError(f"The module {module} in env_name cannot be imported ({error}).{fix}") from error


def _library_with(env_id: str) -> ModuleType:
    known = list(GAMES)
    for name in filter(installed, ("gymnasium", "gym")):
        library = import_quietly(name)
        if env_id in library.envs.registry:
            return library
        known += library.envs.registry
    raise InputError(
        f"There is no environment {env_id!r}.{did_you_mean(env_id, known)} env_name takes a Procgen game, "
        "a Gymnasium id, module:Id for an id that a module registers, or envpool:TASK."
        + ("" if installed("gym") else " Ids of legacy gym need: pip install 'ppg_mpi[gym]'")
    )
