"""The runs of a sweep: one for each combination of values, all checked before any starts."""

import hashlib
import itertools
import math
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ppg_mpi.config import SETTINGS, Config, read_settings
from ppg_mpi.config.files import layered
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
# A value runs to the next comma outside brackets, so that chans=[16,32],[32,32] has two.
VALUE = re.compile(r"(?:\[[^\]]*\]|\([^)]*\)|\{[^}]*\}|[^,])+")
# A closed environment of each task, whose spaces give a run's size. A simulator may take a minute to start.
_examined: dict[str, VecEnv] = {}


@dataclass(frozen=True)
class PlannedRun:
    index: int
    folder: Path
    choices: dict[str, str]  # its value of each swept setting
    settings: dict[str, Any]  # all that it is given
    config: Config

    @property
    def finished(self) -> bool:
        """Whether a sweep saw its job exit with 0, with these goals."""
        marker = self.folder / ".finished"
        return marker.exists() and marker.read_text() == self._goals

    @property
    def _goals(self) -> str:
        return f"{self.config.interacts_total} {self.config.stop_at_return}"

    def mark_finished(self) -> None:
        (self.folder / ".finished").write_text(self._goals)

    def memory(self, available: int) -> MemoryPlan:
        config, envs = self._as_trained()
        return plan_memory(config, envs, config.workers or 1, "cpu", available)

    def idle_settings(self) -> set[str]:
        """The settings that have no effect on this run."""
        from ppg_mpi.job.effects import missing_parts  # Only here, since it imports torch.

        config, envs = self._as_trained()
        missing = missing_parts(config, envs.observation_spec, envs.action_spec)
        # No auxiliary phase follows the last iteration. Preempted rollouts are shorter, so there are more.
        steps_to_aux_phase = config.n_pi * (config.workers or 1) * config.num_envs * config.nstep
        if config.interacts_total <= steps_to_aux_phase and not config.preempt:
            missing.add("aux_phase")
        idle = {name for name, about in SETTINGS.items() if missing.intersection(about.needs)}
        return idle | {"n_pi", "n_aux_epochs"} if "aux_phase" in missing else idle

    def _as_trained(self) -> tuple[Config, VecEnv]:
        """The settings as the training loop will have them, and a closed environment with the spaces."""
        config = apply_batch_divisor(replace(self.config, workers=self.config.workers or 1))
        envs = _examine_once(Task.of(vars(config)))
        agents = len(getattr(envs, "agents", ())) or 1  # Each has trajectories of its own.
        return replace(config, num_envs=config.num_envs * agents), envs

    def check_environment(self) -> None:
        """For a run on a host whose memory is not known here."""
        with _naming(self.folder):
            self.memory(sys.maxsize)


def _examine_once(task: Task) -> VecEnv:
    key = repr(task)
    if key not in _examined:
        _examined[key] = examine(task)
    return _examined[key]


def setting_name(text: str) -> str:
    return text.strip().lstrip("-").replace("-", "_").replace("lambda", "lambda_").replace("__", "_")


def read_grid(texts: list[str]) -> dict[str, list[str]]:
    """From each NAME=A,B,... the values, spelt in one way, so that 1e-3 and 0.001 name the same run."""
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
            typed = [read_settings({name: value})[name] for value in values]
            if name == "env_kwargs" and hidden(typed) != typed:
                raise InputError(
                    "The values of --over name the runs' folders, and this one has a key or password. "
                    "Give that in --env_kwargs, to which each value is added."
                )
            values = [spelt(value) for value in typed]
        if name in grid or len(set(values)) < len(values):
            raise InputError(f"--over has {name} twice, or one of its values twice. Give each once.")
        grid[name] = values
    if (count := math.prod(map(len, grid.values()))) > MOST_RUNS:
        raise InputError(
            f"That makes {count:,} runs, and a sweep takes up to {MOST_RUNS:,}. Give fewer values."
        )
    return grid


def as_it_began(folder: Path, common: dict[str, Any]) -> dict[str, Any]:
    """If the folder's runs did not choose their settings, as no earlier release's did, new ones must not."""
    first = next(filter(None, (read_run(file.parent) for file in folder.rglob("run.json"))), None)
    if first is None or any(start.get("chosen") for start in first.starts):
        return common
    return {"preset": "reference"} | common


def plan_runs(folder: Path, grid: dict[str, list[str]], common: dict[str, Any]) -> list[PlannedRun]:
    """The last setting varies fastest. `common` is what every run is given."""
    combinations = (dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values()))
    runs_choices = [(folder / _folder_name(choices), choices) for choices in combinations]
    return plan_folders(runs_choices, as_it_began(folder, common))


def plan_folders(runs_choices: list[tuple[Path, dict[str, str]]], common: dict[str, Any]) -> list[PlannedRun]:
    planned = []
    chosen: dict[Path, dict[str, Any]] = {}  # For each run that has no preset.
    for path, choices in runs_choices:
        with _naming(path):
            given = layered(common, choices, {"log_dir": str(path)})
            # Runs side by side use the cores better than threads within one.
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
    runs, omissions = [], {}
    for index, (path, choices, settings, saved) in enumerate(planned):
        with _naming(path):
            if not settings.get("init_from"):
                elsewhere = {k: v for one in older.values() for k, v in one.items() if k != "env_kwargs"}
                settings = layered(older.get(settings.get("env_name", ""), elsewhere), settings)
            if begun_amp:
                settings = layered(older_amp(begun_amp[0], settings), settings)
            # The run's own job makes the same choice, and reports it.
            flags = settings if path in chosen else settings | {"preset": "reference"}
            fresh = layered(chosen.get(path, {}), settings)
            config = choose_config(settings if saved else fresh, saved)
            if saved:
                require_trust_to_resume(saved, settings, EnvFunctions())
                refuse_another_task(saved.task, Task.of(vars(config)).identity(), path)
            omissions[_left_out_of(fresh, saved) if saved else ""] = path.name
        runs.append(PlannedRun(index, path, choices, flags, config))
    if len(omissions) > 1:
        changes = max(omissions, key=len)
        raise InputError(
            f"This command would not make {omissions[changes]} as it was trained: it differs in {changes}. "
            "The table would mix experiments. Give the flags that began the sweep, or use another folder."
        )
    return runs


def _left_out_of(settings: dict[str, Any], saved: SavedRun) -> str:
    """What a run keeps from an earlier command, and a new run beside it would lack."""
    fresh = vars(Config(**settings))
    settled = ["model_version"] if saved.config.init_from else []
    changes = changes_to(saved, {name: value for name, value in fresh.items() if name not in settled})
    return ", ".join([*changes, *Task.of(fresh).identity().changes_since(saved.task).values()])


@contextmanager
def _naming(run: Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{run.name}: {error}") from None


def as_flags(settings: dict[str, Any]) -> list[str]:
    return [f"--{name}={spelt(value)}" for name, value in settings.items()]


def spelt(value: Any) -> str:
    return repr(value) if isinstance(value, float) else show(value)


def _folder_name(choices: dict[str, str]) -> str:
    name = ",".join(f"{setting}={value}" for setting, value in sorted(choices.items()))
    safe = re.sub(r"[^\w=,.+-]", "_", name, flags=re.ASCII)[:200]
    return safe if safe == name else f"{safe}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"
