"""Choosing default settings from the kind of task, for a run that names no preset."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ppg_mpi.config import DEFAULTS, read_settings, task_defaults
from ppg_mpi.config.functions import Extensions, import_function, listed
from ppg_mpi.config.groups.model import SHAPE_SETTINGS
from ppg_mpi.config.groups.task import TaskSettings
from ppg_mpi.config.presets import PRESETS
from ppg_mpi.config.task_defaults import Settings
from ppg_mpi.envs import VecEnv
from ppg_mpi.envs.gym_ids import is_registered
from ppg_mpi.envs.mimic import options as mimic
from ppg_mpi.envs.mimic.sources import is_robot_file
from ppg_mpi.envs.seats import takes_turns
from ppg_mpi.envs.task import EnvFunctions, Task
from ppg_mpi.errors import exit_is_failure
from ppg_mpi.state.generators import borrowed_generators


class Chosen(NamedTuple):
    """The default settings chosen for a task, and the reason to print. The user's settings override them."""

    settings: Settings
    reason: str


@exit_is_failure()
def examine(task: Task) -> VecEnv:
    """Create one environment of the task and close it. Return it, since its spaces can still be read."""
    with borrowed_generators(), closing(task.make(1, 0)) as envs:
        return envs


def choose_settings(
    given: Settings,
    functions: EnvFunctions,
    examine: Callable[[Task], VecEnv] = examine,
    extension: Extensions = None,
) -> Chosen:
    """Choose default settings that suit the task. This may create one environment and close it again.

    Args:
        given: The settings that the user gave.
        functions: The user's functions that create environments, if any.
        examine: Returns a closed environment of a task. A sweep passes a version that caches them.
        extension: The argument of that name from Python, whose classes may not be importable by name.
    """
    given = read_settings(given)
    own = {item.name: given[item.name] for item in fields(TaskSettings) if item.name in given}
    task = Task.of(given | vars(TaskSettings(**own)), functions)
    if all(part.procgen for part in task.parts or [task]):
        return Chosen({}, "the PPG paper's defaults, for Procgen. --preset benchmark learns far sooner")
    if given.get("batch_divisor", 1) > 1:
        return Chosen({}, "the PPG paper's defaults, since batch_divisor's rules hold for one epoch of Adam")
    settings, kind = _for_task(task, given, examine)
    if "minibatch_unit" in settings and _needs_whole_trajectories(extension or given.get("extension")):
        settings = settings | {"minibatch_unit": "trajectory"}
    model = _model_of(given["init_from"]) if given.get("init_from") else {}
    settings = task_defaults.beside(settings, model | given) | model
    if given.get("demonstrations") and "kl_ewma_decay" not in settings:
        settings |= task_defaults.after_cloning(settings | given)
    # `num_envs` is rounded up, so that every task gets the same number of environments.
    if task.parts and "num_envs" in settings:
        settings["num_envs"] += -settings["num_envs"] % len(task.parts)
    if model or given.get("demonstrations"):
        # After `init_from` or cloning, the task's defaults for action noise would overwrite the learned
        # standard deviation, so they are dropped.
        for name in task_defaults.NOISE_SETTINGS:
            settings.pop(name, None)
    if model:
        kind += ", with the model of init_from"
    # The task's defaults for `env_kwargs` and `extension` apply even if the user gave those settings,
    # because the two are merged.
    changes = {
        name: value
        for name, value in settings.items()
        if value != DEFAULTS[name] and (name not in given or name in ("env_kwargs", "extension"))
    }
    return Chosen(changes, f"for {kind}")


def _for_task(task: Task, given: Settings, examine: Callable[[Task], VecEnv]) -> tuple[Settings, str]:
    """Return the default settings for the task, and a description of its kind for the run's summary."""
    if task.is_batched:
        return task_defaults.for_simulator(given), "a batched simulator"
    if task.name == mimic.NAME:
        options = task.env_kwargs or {}
        if options["goal"] == "velocity":
            preset = "locomotion"
        elif options["style"] == "amp":
            preset = "amp"
        elif is_robot_file(options["character"]):
            preset = "robot"
        else:
            preset = "mimic"
        return dict(PRESETS[preset]), f"a character, as in the preset {preset}"
    envs = examine(task)
    observation = envs.observation_spec
    if takes_turns(envs):
        is_native = getattr(envs, "is_built_in", False)
        hides_nothing = getattr(envs, "hides_nothing", False)
        kind = "of perfect information" if hides_nothing else "that may hide information"
        settings = task_defaults.for_turns(observation, envs.action_spec, given, is_native, hides_nothing)
        return settings, f"self-play in a turn-based game {kind}"
    # Atari preprocessing is added only for a registered id, since a user's own function may already apply it.
    is_an_id = task.given_as == "env_name" and all(
        is_registered(part.name.rpartition(":")[2]) for part in task.parts or [task]
    )
    if is_an_id and observation.kind == "image" and given.get("atari", getattr(envs, "is_bare_atari", False)):
        return dict(task_defaults.ATARI), "an Atari game"
    agents = len(getattr(envs, "agents", ()))
    seen = {"vector": "vectors", "image": "images", "named": "images among other parts"}[observation.kind]
    kind = f"{seen} and {'discrete' if envs.action_spec.choices else 'continuous'} actions"
    if agents:
        kind += f" of {agents} agents"
    return task_defaults.for_spaces(observation, envs.action_spec, agents or 1), kind


def _needs_whole_trajectories(extensions: Extensions) -> bool:
    """Return whether the class of any of these extensions sets `whole_trajectories`."""
    makers = [one if callable(one) else import_function("extension", one) for one in listed(extensions)]
    classes = [maker.func if isinstance(maker, partial) else maker for maker in makers]
    return any(getattr(one, "whole_trajectories", False) for one in classes)


def _model_of(source: str) -> Settings:
    """Return the architecture settings of the run whose weights `init_from` names."""
    # models.build and runs.sources are imported late because they import torch, which takes seconds.
    from ppg_mpi.models.build import BUILT_IN_ENCODERS
    from ppg_mpi.runs.sources import read_source

    trained = read_source(Path(source).expanduser()).run.config
    settings = {name: getattr(trained, name) for name in (*SHAPE_SETTINGS, "arch")}
    # A custom encoder's name is not taken from the `init_from` file, which must not decide
    # what code is imported.
    if trained.encoder not in BUILT_IN_ENCODERS:
        del settings["encoder"]
    return settings
