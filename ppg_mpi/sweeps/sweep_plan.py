"""The runs of a sweep: one for each combination of values, all checked before any starts."""

import hashlib
import itertools
import json
import math
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ppg_mpi.config import SETTINGS, Config, read_settings
from ppg_mpi.config.files import TABLES, layered
from ppg_mpi.config.invariance import apply_batch_divisor
from ppg_mpi.config.presets import preset_settings
from ppg_mpi.config.values import show
from ppg_mpi.envs import VecEnv
from ppg_mpi.envs.credentials import hidden
from ppg_mpi.envs.task import EnvFunctions, Task
from ppg_mpi.errors import InputError
from ppg_mpi.job.choosing import choose_settings, examine
from ppg_mpi.job.resume import (
    changes_to,
    choose_config,
    find_run,
    refuse_another_task,
    require_trust_to_resume,
)
from ppg_mpi.machine.memory import MemoryPlan, plan_memory
from ppg_mpi.runs.folder import SavedRun, read_run
from ppg_mpi.runs.migration import older_amp, older_defaults

MOST_RUNS = 10_000
# Setting either of AUX_SWITCHES to 0 turns off the auxiliary phase, so that the other has no effect.
AUX_SWITCHES = {"n_pi", "n_aux_epochs"}
# VALUE matches up to the next comma outside brackets, so that chans=[16,32],[32,32] has two values.
VALUE = re.compile(r"(?:\[[^\]]*\]|\([^)]*\)|\{[^}]*\}|[^,])+")
# `_examined` caches one closed environment for each task, whose spaces are needed to plan a run, because a
# simulator can take a minute to start.
_examined: dict[str, VecEnv] = {}


@dataclass(frozen=True)
class PlannedRun:
    """One run of a sweep or search, with its folder and its checked settings."""

    index: int
    folder: Path
    choices: dict[str, str]  # `choices` holds the run's value of each swept setting, as text.
    settings: dict[str, Any]  # `settings` holds what is passed to the run's process as flags.
    config: Config

    @property
    def finished(self) -> bool:
        """Whether a sweep has seen this run finish, with the same `interacts_total` and `stop_at_return`."""
        marker = self.folder / ".finished"
        return marker.exists() and marker.read_text() == self._goals

    @property
    def _goals(self) -> str:
        return f"{self.config.interacts_total} {self.config.stop_at_return}"

    def mark_finished(self) -> None:
        """Write the marker file that `finished` reads."""
        (self.folder / ".finished").write_text(self._goals)

    def memory(self, available: int) -> MemoryPlan:
        """Plan the run's memory use on a CPU, given `available` bytes."""
        config, envs = self._as_trained()
        return plan_memory(config, envs, config.workers or 1, "cpu", available)

    def idle_settings(self) -> set[str]:
        """Return the settings that have no effect on this run."""
        from ppg_mpi.job.effects import missing_parts  # job.effects is imported late, since it imports torch.

        config, envs = self._as_trained()
        missing = missing_parts(config, envs.observation_spec, envs.action_spec)
        # No auxiliary phase follows the last iteration, so a run needs more than n_pi iterations to have one.
        # With preempt the rollouts are shorter, so the number of iterations is not known.
        steps_to_aux_phase = config.n_pi * (config.workers or 1) * config.num_envs * config.nstep
        if config.interacts_total <= steps_to_aux_phase and not config.preempt:
            missing.add("aux_phase")
        idle = {name for name, about in SETTINGS.items() if missing.intersection(about.needs)}
        return idle | AUX_SWITCHES if "aux_phase" in missing else idle

    def _as_trained(self) -> tuple[Config, VecEnv]:
        """Return the settings as the training loop will see them, and a closed environment of the task."""
        config = apply_batch_divisor(replace(self.config, workers=self.config.workers or 1))
        envs = _examine_once(Task.of(vars(config)))
        # The training loop counts each agent as an environment.
        agents = len(getattr(envs, "agents", ())) or 1
        return replace(config, num_envs=config.num_envs * agents), envs

    def check_environment(self) -> None:
        """Check that the environment can be created and fits the settings, ignoring memory limits.

        This suits a run for another host, whose memory is not known here.
        """
        with _naming(self.folder):
            self.memory(sys.maxsize)


def _examine_once(task: Task) -> VecEnv:
    key = repr(task)
    if key not in _examined:
        _examined[key] = examine(task)
    return _examined[key]


def require_effects(names: Iterable[str], runs: Iterable[PlannedRun]) -> None:
    """Refuse to vary a setting that has no effect on any of the runs."""
    idle = {name for name in names if name in SETTINGS and (SETTINGS[name].needs or name in AUX_SWITCHES)}
    for run in runs:
        if not idle:
            return
        with _naming(run.folder):
            idle &= run.idle_settings()
    if idle:
        raise InputError(" ".join(map(_why_idle, sorted(idle))))


def _why_idle(name: str) -> str:
    from ppg_mpi.job.effects import PARTS_IN_WORDS  # job.effects is imported late, since it imports torch.

    needs = " and ".join(PARTS_IN_WORDS.get(part, part) for part in SETTINGS[name].needs or ["aux_phase"])
    return f"{name} has no effect on these runs, since it needs {needs}. Leave it out of --over."


def setting_name(text: str) -> str:
    """Normalise a name from --over: a setting, or one option of a dict setting, such as env_kwargs.g."""
    name, dot, option = text.strip().lstrip("-").partition(".")
    name = name.replace("-", "_").replace("lambda", "lambda_").replace("__", "_")
    if dot and (name not in TABLES or "" in option.split(".")):
        forms = " and ".join(f"{table}.NAME" for table in TABLES)
        raise InputError(f"--over cannot take {text!r:.60}. Only {forms} have a dot.")
    return name + dot + option


def read_choice(name: str, text: str) -> Any:
    """Parse one value of a setting or option.

    An option such as env_kwargs.g has no declared type, so its value is read as JSON, or else kept as a
    string.
    """
    if "." not in name:
        return read_settings({name: text})[name]
    with suppress(ValueError):
        return json.loads(text.lower() if text in ("True", "False") else text)
    if re.search(r"\d", text):
        with suppress(ValueError):
            return float(text)
    elif text.lower() == "none":
        return None
    return text


def spelt_choice(name: str, value: Any) -> str:
    """Format a value so that `read_choice` parses it back to the same value."""
    is_plain = "." not in name or (isinstance(value, str) and read_choice(name, value) == value)
    return spelt(value) if is_plain else json.dumps(value, sort_keys=True)


def with_choices(settings: dict[str, Any], choices: dict[str, str]) -> dict[str, Any]:
    """Return `settings` with a run's swept values applied, including options such as env_kwargs.g."""
    settings = layered(settings, {name: text for name, text in choices.items() if "." not in name})
    for name, text in choices.items():
        if "." in name:
            table, *path, option = name.split(".")
            settings[table] = inner = read_settings({table: settings.get(table)})[table] or {}
            for key in path:
                inner = inner.setdefault(key, {})
                if not isinstance(inner, dict):
                    raise InputError(
                        f"--over has {name}, but {key} is given as {inner!r:.60}, not as a table. "
                        f"Make {key} a dict of options."
                    )
            inner[option] = read_choice(name, text)
    return settings


def read_grid(texts: list[str]) -> dict[str, list[str]]:
    """Parse the --over flags (NAME=A,B,...) into each setting's values, as text.

    The values are normalised, so that 1e-3 and 0.001 name the same run.
    """
    grid: dict[str, list[str]] = {}
    for text in texts:
        name, _, listed = text.partition("=")
        name = setting_name(name)
        values = [value.strip() for value in VALUE.findall(listed) if value.strip()]
        if not values:
            raise InputError(f"--over takes a setting and its values, such as seed=0,1,2, not {text!r:.60}.")
        if name == "log_dir":
            raise InputError("A sweep names its runs' folders itself. Leave log_dir out.")
        if name != "preset":
            typed = [read_choice(name, value) for value in values]
            table = name.partition(".")[0]
            if table in TABLES and any(hidden(value, name) != value for value in typed):
                raise InputError(
                    "The values of --over name the runs' folders, and this one has a key or password. "
                    f"Give that in --{table}, to which each value is added."
                )
            values = [spelt_choice(name, value) for value in typed]
        if name in grid or len(set(values)) < len(values):
            raise InputError(f"--over has {name} twice, or one of its values twice. Give each once.")
        grid[name] = values
    if (count := math.prod(map(len, grid.values()))) > MOST_RUNS:
        raise InputError(
            f"The values of --over make {count:,} runs, and a sweep takes up to {MOST_RUNS:,}. "
            "Give fewer values."
        )
    return grid


def as_it_began(folder: Path, common: dict[str, Any]) -> dict[str, Any]:
    """Return `common`, adding the reference preset if the sweep's existing runs had no task defaults.

    Earlier releases did not choose defaults by task, and new runs must match the runs already in the folder.
    """
    first = next(filter(None, (read_run(file.parent) for file in folder.rglob("run.json"))), None)
    if first is None or any(start.get("chosen") for start in first.starts):
        return common
    return {"preset": "reference"} | common


def plan_runs(folder: Path, grid: dict[str, list[str]], common: dict[str, Any]) -> list[PlannedRun]:
    """Plan one run for each combination in `grid`, with the last setting varying fastest.

    `common` holds the settings that all runs share.
    """
    combinations = (dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values()))
    runs_choices = [(folder / _folder_name(choices), choices) for choices in combinations]
    return plan_folders(runs_choices, as_it_began(folder, common))


def plan_folders(runs_choices: list[tuple[Path, dict[str, str]]], common: dict[str, Any]) -> list[PlannedRun]:
    """Plan and check a run for each pair of folder and swept values. `common` holds the shared settings."""
    planned = []
    # `chosen` holds the task's default settings for each run that has no preset, by the run's folder.
    chosen: dict[Path, dict[str, Any]] = {}
    for path, choices in runs_choices:
        with _naming(path):
            given = with_choices(common, choices) | {"log_dir": str(path)}
            # A sweep's runs default to one thread, since parallel runs use the cores better
            # than threads within a run.
            preset = given.pop("preset", None)
            settings = read_settings(layered({"threads": 1}, preset_settings(preset), given))
            if preset is None:
                chosen[path] = choose_settings(settings, EnvFunctions(), _examine_once).settings
            planned.append((path, choices, settings, find_run(settings)))
    # A sweep that an earlier release began is finished under that release's defaults.
    older = {
        saved.config.env_name: older_defaults(saved.config, settings)
        for _, _, settings, saved in planned
        if saved and not saved.config.init_from
    }
    begun_amp = [
        saved.config for _, _, settings, saved in planned if saved and older_amp(saved.config, settings)
    ]
    runs = []
    omissions = {}
    for index, (path, choices, settings, saved) in enumerate(planned):
        with _naming(path):
            if not settings.get("init_from"):
                elsewhere = {k: v for one in older.values() for k, v in one.items() if k != "env_kwargs"}
                settings = layered(older.get(str(settings.get("env_name", "")), elsewhere), settings)
            if begun_amp:
                settings = layered(older_amp(begun_amp[0], settings), settings)
            # The task's default settings are not passed as flags, because the run chooses the
            # same ones and prints them.
            flags = settings if path in chosen else settings | {"preset": "reference"}
            fresh = layered(chosen.get(path, {}), settings)
            config = choose_config(settings if saved else fresh, saved)
            if saved:
                require_trust_to_resume(saved, settings, EnvFunctions())
                refuse_another_task(saved.task, Task.of(vars(config)).identity(), path)
            if config.extension_kwargs:
                # extension_list is imported late, since it imports torch.
                from ppg_mpi.training.extension_list import recipes_of

                recipes_of(config)
            omissions[_left_out_of(fresh, saved) if saved else ""] = path.name
        runs.append(PlannedRun(index, path, choices, flags, config))
    if len(omissions) > 1:
        changes = max(omissions, key=len)
        raise InputError(
            f"This command would not make {omissions[changes]} as it was trained: it differs in {changes}. "
            "The table would mix experiments. Give the flags that began the sweep, or use another folder."
        )
    return runs


def usual_option(folder: Path, common: dict[str, Any], name: str) -> Any:
    """Return an option's value in a run with only the `common` settings, or None if it is not known.

    The value comes from those settings, or from the default in an extension's signature.
    """
    (run,) = plan_folders([(folder, {})], common)
    table, *path = name.split(".")
    if table == "extension_kwargs":
        # extension_list is imported late, since it imports torch.
        from ppg_mpi.training.extension_list import recipes_of

        recipes = [one for one in recipes_of(run.config) if path[:-1] in ([], [one.short_name])]
        return next(
            (own[path[-1]] for one in recipes if path[-1] in (own := one.parameters | one.options)), None
        )
    value: Any = run.config.env_kwargs
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _left_out_of(settings: dict[str, Any], saved: SavedRun) -> str:
    """Describe how a saved run differs from a new run with these settings, or return "" if it does not."""
    fresh = vars(Config(**settings))
    settled = ["model_version", "train_mode"] if saved.config.init_from else []
    changes = changes_to(saved, {name: value for name, value in fresh.items() if name not in settled})
    return ", ".join([*changes, *Task.of(fresh).identity().changes_since(saved.task).values()])


@contextmanager
def _naming(run: Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{run.name}: {error}") from None


def as_flags(settings: dict[str, Any]) -> list[str]:
    """Format settings as flags of `ppg-mpi train`."""
    return [f"--{name}={spelt(value)}" for name, value in settings.items()]


def spelt(value: Any) -> str:
    """Format a value as in a flag, with floats at full precision."""
    return repr(value) if isinstance(value, float) else show(value)


def _folder_name(choices: dict[str, str]) -> str:
    name = ",".join(f"{setting}={value}" for setting, value in sorted(choices.items()))
    safe = re.sub(r"[^\w=,.+-]", "_", name, flags=re.ASCII)[:200]
    return safe if safe == name else f"{safe}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"
