"""Rebuilding the task of a saved run for evaluation, with any changes that the user asks for."""

from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ppg_mpi.config import Config
from ppg_mpi.config.files import layered
from ppg_mpi.config.functions import import_function
from ppg_mpi.data.randomness import Purpose, seed_globals
from ppg_mpi.envs import VecEnv
from ppg_mpi.envs.fit import describe_spaces, require_masks, same_actions, same_observations
from ppg_mpi.envs.identity import Identity
from ppg_mpi.envs.protocol import Wrapped
from ppg_mpi.envs.spaces import as_array
from ppg_mpi.envs.task import EnvFunctions, Task
from ppg_mpi.envs.wrapper_state import WrapperState
from ppg_mpi.errors import InputError, exit_is_failure
from ppg_mpi.runs.sources import Source
from ppg_mpi.runs.trust import require_trust
from ppg_mpi.state.generators import borrowed_generators

STEPS_TO_COMPARE = 4


def task_to_play(source: Source, given: dict[str, Any], trust: bool) -> tuple[Task, list[str]]:
    """Build the task on which to evaluate saved weights, and check that its spaces fit them.

    Args:
        source: The saved weights and their run.
        given: Task settings that override the run's. Any other change to the task is an InputError.
        trust: Whether the run may import code that the user has not trained with on this machine.

    Returns:
        The task, and a description of each way in which it differs from the run's.
    """
    trained = source.run.task
    settings = dict(vars(source.run.config))
    asked = {*given, *(f"env_kwargs.{name}" for name in given.get("env_kwargs") or ())}
    is_named = "env_name" in given or given.get("vec_env_fn")
    is_another = (
        not trained.is_function
        and (given.get("vec_env_fn") or given.get("env_name", trained.maker)) != trained.maker
    )
    if "env_kwargs" in given and (is_another or given["env_kwargs"] is None):
        settings["env_kwargs"] = None
        asked |= {name for name in trained.arguments if name.startswith("env_kwargs.")}
    if is_named:
        asked |= {"maker", *(name for name in trained.arguments if "_fn." in name)}
    elif source.is_openais:
        raise InputError(f"{source.file} does not say which game it plays. Give --env_name.")
    if not trust:
        require_trust(source.folder, source.run, {"maker", *trained.arguments} - asked)
    config = Config(**layered(settings, given))
    task = Task.of(
        vars(config), None if is_named or config.vec_env_fn else _functions_of(trained, source.file)
    )

    def changes(identity: Identity) -> list[str]:
        found = identity.changes_since(trained)
        if unasked := [found[name] for name in found if name in {"maker", *trained.arguments} - asked]:
            raise InputError(
                f"The task of {source.file} has changed: {', '.join(unasked)}. Restore it; or, to "
                "evaluate on another, name that with --env_kwargs or --env_name."
            )
        return [] if source.is_openais else list(found.values())

    def check(envs: VecEnv) -> None:
        observation = envs.observation_spec
        action = envs.action_spec
        version = config.model_version
        if not (
            same_observations(source.observation, observation, 1 if source.is_openais else version)
            and same_actions(source.action, action, version)
        ):
            raise InputError(
                f"{task.name} has {describe_spaces(observation, action)}, but the policy trained with "
                f"{describe_spaces(source.observation, source.action)}. Give --env_name an environment like "
                "the one that it trained on."
            )
        require_masks(source.action, action, task.name)
        # The environment's wrappers are compared with training's only if the user changed no task setting,
        # since other settings may rightly add other wrappers.
        if not given:
            changes(task.describe(envs, identity))

    # The task is compared with the trained one before any environment is made, which
    # could read a replaced file.
    identity = task.identity()
    differences = changes(identity)
    # A simulator can take minutes to start, so it is checked only when the evaluation creates it.
    if task.is_batched:
        device = "cuda" if config.device != "cpu" and torch.cuda.is_available() else "cpu"
        return replace(task, check=check, device=device), differences
    with exit_is_failure(), closing(task.make(1, 0)) as envs:
        check(envs)
    return task.for_evaluation(), differences


def check_wrappers(source: Source, trust: bool) -> list[str]:
    """Refuse to export a policy that depends on a wrapper's state, which an ONNX file cannot hold.

    A reset clears most wrapper state, such as a stack of frames, and that state does not matter. To find out,
    the environment is run with and without the saved state, and its observations are compared.

    Returns:
        A note for the user if the check could not be run, and else an empty list.
    """
    state = source.wrappers
    if not state or state["scaling"]:
        return []
    names = " and ".join(state["layers"])
    try:
        task, _ = task_to_play(source, {}, trust)
    except InputError as error:
        return [f"The file lacks the state of {names}. Whether the policy needs it is unknown: {error}"]
    as_made = _first_observations(task, None)
    # The wrappers' saved state matters if restoring it changes the observations. Two runs without it are
    # compared too, to rule out an environment that is simply not deterministic.
    if as_made != _first_observations(task, state) and as_made == _first_observations(task, None):
        raise InputError(
            f"The policy needs the state that {names} gathered in training, which an ONNX file cannot hold. "
            "Use load_policy and restore_wrappers. Or train with normalize_obs in place of the wrapper."
        )
    return []


def _first_observations(task: Task, state: WrapperState | None) -> list[bytes]:
    with exit_is_failure(), borrowed_generators():
        seed_globals(0, Purpose.EVALUATION)
        with closing(task.make(1, 0)) as envs:
            assert isinstance(envs, Wrapped)
            envs.adopt_wrappers(state or {"layers": {}}, frozen=False)
            spec = envs.action_spec
            size = () if spec.kind == "discrete" else (len(spec.choices) + spec.numbers,)
            action = np.zeros((envs.num_envs, *size), np.float32 if spec.numbers else np.int64)
            seen = [as_array(envs.observe()).tobytes()]
            # An environment with an action mask is not stepped, since the fixed action 0 might be illegal.
            for _ in range(0 if spec.masked else STEPS_TO_COMPARE):
                envs.step(action)
                seen.append(as_array(envs.observe()).tobytes())
    return seen


def _functions_of(trained: Identity, file: Path) -> EnvFunctions:
    if not trained.is_function:
        return EnvFunctions()
    # A failed import's error has advice for train_fn, so it is replaced by one with advice for eval.
    with suppress(InputError):
        return EnvFunctions(**{trained.given_as: import_function(trained.given_as, trained.maker)})
    flag = "vec_env_fn" if trained.given_as == "vec_env_fn" else "env_name"
    raise InputError(
        f"{file} was trained on environments from {trained.maker or 'an env_fn'}, which eval cannot find by "
        f"itself. Give that as --{flag} module:function, or run the policy in Python with load_policy."
    )
