"""For a run without a preset: finding out what kind of task it has, and so which settings it gets."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import fields
from pathlib import Path
from typing import NamedTuple

from ppg_mpi.config import DEFAULTS, read_settings, task_defaults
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
    """Settings that lie under the user's own, and the reason for them."""

    settings: Settings
    reason: str


@exit_is_failure()
def examine(task: Task) -> VecEnv:
    """A closed environment of the task, which still has its spaces."""
    with borrowed_generators(), closing(task.make(1, 0)) as envs:
        return envs


def choose_settings(
    given: Settings, functions: EnvFunctions, examine: Callable[[Task], VecEnv] = examine
) -> Chosen:
    """`given` are the user's settings. It may make one environment, and close it again."""
    given = read_settings(given)
    own = {item.name: given[item.name] for item in fields(TaskSettings) if item.name in given}
    task = Task.of(given | vars(TaskSettings(**own)), functions)
    if all(part.procgen for part in task.parts or [task]):
        return Chosen({}, "the PPG paper's defaults, for Procgen. --preset benchmark learns far sooner")
    if given.get("batch_divisor", 1) > 1:
        return Chosen({}, "the PPG paper's defaults, since batch_divisor's rules hold for one epoch of Adam")
    settings, kind = _for_task(task, given, examine)
    model = _model_of(given["init_from"]) if given.get("init_from") else {}
    settings = task_defaults.beside(settings, model | given) | model
    if given.get("demonstrations") and "kl_ewma_decay" not in settings:
        settings |= task_defaults.after_cloning(settings | given)
    if task.parts and "num_envs" in settings:  # Each task gets as many environments as the others.
        settings["num_envs"] += -settings["num_envs"] % len(task.parts)
    if model or given.get("demonstrations"):
        for name in task_defaults.NOISE_SETTINGS:  # These would undo the noise that was learned.
            settings.pop(name, None)
    if model:
        kind += ", with the model of init_from"
    # Of `env_kwargs` and `extension`, a preset gives some entries and the user others.
    changes = {
        name: value
        for name, value in settings.items()
        if value != DEFAULTS[name] and (name not in given or name in ("env_kwargs", "extension"))
    }
    return Chosen(changes, f"for {kind}")


def _for_task(task: Task, given: Settings, examine: Callable[[Task], VecEnv]) -> tuple[Settings, str]:
    if task.is_batched:
        return task_defaults.for_simulator(given), "a batched simulator"
    if task.name == mimic.NAME:
        options = task.env_kwargs or {}
        preset = (
            "amp"
            if options["style"] == "amp"
            else "robot"
            if is_robot_file(options["character"])
            else "mimic"
        )
        if options["goal"] == "velocity":
            preset = "locomotion"
        return dict(PRESETS[preset]), f"a character, as in the preset {preset}"
    envs = examine(task)
    observation = envs.observation_spec
    if takes_turns(envs):
        is_native = getattr(envs, "is_built_in", False)
        hides_nothing = getattr(envs, "hides_nothing", False)
        kind = "of perfect information" if hides_nothing else "that may hide information"
        settings = task_defaults.for_turns(observation, envs.action_spec, given, is_native, hides_nothing)
        return settings, f"self-play in a turn-based game {kind}"
    # A user's own function may have done the preprocessing already.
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


def _model_of(source: str) -> Settings:
    # These import torch, which takes seconds.
    from ppg_mpi.models.build import BUILT_IN_ENCODERS
    from ppg_mpi.runs.sources import read_source

    trained = read_source(Path(source).expanduser()).run.config
    settings = {name: getattr(trained, name) for name in (*SHAPE_SETTINGS, "arch")}
    if trained.encoder not in BUILT_IN_ENCODERS:  # A received file must not choose the code that runs.
        del settings["encoder"]
    return settings
