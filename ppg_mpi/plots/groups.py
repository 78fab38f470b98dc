"""Finds the runs under some paths, reads their curves, and groups those that repeat one experiment."""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from ppg_mpi.config import DEFAULTS, SETTINGS
from ppg_mpi.config.values import show
from ppg_mpi.envs.games import GAMES, game_and_mode
from ppg_mpi.errors import InputError
from ppg_mpi.plots.columns import STEPS, Curve, MissingColumn, read_column

SNAPSHOT_SCORES = "snapshots.csv"  # From `eval --snapshots`. It serves where a run has no eval.csv.
DEEPEST = 4  # Levels of folders that are searched for runs; this also ends a loop of links.
# The seed tells repeats apart, and the task picks the panel.
EXPERIMENT = [
    name
    for name, about in SETTINGS.items()
    if not about.bookkeeping and name not in ("seed", "env_name", "distribution_mode")
]
GAME = rf"(?<![a-z])(?:{'|'.join(GAMES)})(?![a-z])"
REPEAT = r"(?<![a-z])(?:run|seed)[-_= ]?\d+"


class Task(NamedTuple):
    game: str
    mode: str  # Empty unless the game is Procgen's.

    def __str__(self) -> str:
        return f"{self.game} ({self.mode})" if self.mode else self.game


@dataclass(frozen=True, eq=False)
class Run:
    log: Path
    task: Task
    settings: dict[str, Any] | None  # None without a config.json, as with OpenAI's logs.
    steps: np.ndarray
    values: np.ndarray
    seconds: np.ndarray  # NaN where the log has none.

    def until(self, steps: int) -> "Run":
        kept = self.steps <= steps
        return replace(self, steps=self.steps[kept], values=self.values[kept], seconds=self.seconds[kept])


@dataclass
class Group:
    label: str
    runs: dict[Task, list[Run]]


def find_logs(paths: list[Path]) -> list[Path]:
    """The CSV files that these files and folders stand for, each once."""
    logs: dict[Path, Path] = {}
    for path in paths:
        try:
            if not path.exists():
                raise InputError(f"There is no {path}. Give a run folder, a folder of them, or a CSV file.")
            found = list(logs_under(path)) if path.is_dir() else [path]
        except OSError as error:
            raise InputError(f"Cannot read {error.filename}: {error.strerror}. Check the path.") from None
        if not found:
            raise InputError(f"{path} holds no progress.csv or progress-GAME.csv. Give a run folder.")
        for log in found:
            logs.setdefault(log.resolve(), log)
    return list(logs.values())


def logs_under(folder: Path, depth: int = DEEPEST) -> Iterator[Path]:
    if (folder / "progress.csv").exists() or (folder / "run.json").exists():
        yield folder / "progress.csv"
        return
    names = (f"progress-{game}{levels}.csv" for game in GAMES for levels in ("", "-train", "-test"))
    yield from (folder / name for name in names if (folder / name).exists())
    for child in sorted(folder.iterdir(), key=_natural_order) if depth else []:
        if child.is_dir() and not child.name.startswith("."):
            yield from logs_under(child, depth - 1)


def _natural_order(path: Path) -> str:
    """Puts c4 before c16."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.name)


def read_run(log: Path, column: str, env_name: str | None, mode: str | None) -> Run:
    """env_name and mode serve where there is no config.json. The curve is empty if no row has a value yet."""
    return Run(log, *identify(log, env_name, mode), *_read_curve(log, column))


def identify(
    log: Path, env_name: str | None = None, mode: str | None = None
) -> tuple[Task, dict[str, Any] | None]:
    """The task and the settings of the run that wrote this log."""
    settings = _read_settings(log.with_name("config.json"))
    if settings and (own_task := _own_task(log.parent, str(settings["env_name"]))):
        return Task(own_task, ""), settings
    if settings:
        env_name, mode = str(settings["env_name"]), str(settings["distribution_mode"])
    else:
        folders = " ".join(_absolute(log).parts[-4:-1])
        env_name = _game_in(log.name) or env_name or _game_in(folders) or "unknown game"
        mode = mode or mode_in_path(log)
    procgen = game_and_mode(env_name, mode or "hard")
    return Task(*procgen) if procgen else Task(env_name, ""), settings


def _own_task(folder: Path, env_name: str) -> str | None:
    """For a run that made its environments with a function: what that made. The name in its settings says
    too little.
    """
    try:
        start = json.loads((folder / "run.json").read_bytes())["starts"][0]
        if not start.get("env_fn") or start.get("task"):
            return start.get("task")
        # A folder without that record still has its spaces.
        with safe_open(folder / "model.safetensors", "numpy") as file:
            about = json.loads(file.metadata()["ppg_mpi"])
        shape, sizes = json.loads(about["observation"])["shape"], json.loads(about["action"])["sizes"]
        return f"{env_name} with observations {shape} and actions {sizes}"
    except (OSError, ValueError, LookupError, TypeError, AttributeError, SafetensorError):
        return None


def mode_in_path(log: Path) -> str | None:
    """Easy or hard, if the file's name or its folder's says so."""
    modes = re.findall(r"(?<![a-z])(?:easy|hard)(?![a-z])", " ".join(_absolute(log).parts[-2:]).lower())
    return modes[-1] if modes else None


def _game_in(text: str) -> str | None:
    games = re.findall(GAME, text.lower())
    return games[-1] if games else None


def _absolute(path: Path) -> Path:
    return Path(os.path.abspath(path))  # resolve() would lose the name that the user gave to a link.


def _read_curve(log: Path, column: str) -> Curve:
    held_out = _held_out_log(log)
    if log.name == "progress.csv" and column.lower().startswith("eval/"):
        return _held_out_curve(log, column) if held_out.exists() else Curve(*np.empty((3, 0)))
    if not log.exists():
        return Curve(*np.empty((3, 0)))
    try:
        return read_column(log, column)
    except MissingColumn as missing:
        if log.name != "progress.csv" or not held_out.exists():
            raise
        try:
            return _held_out_curve(log, column)
        except MissingColumn as also_missing:
            raise InputError(f"{missing}\n{also_missing}") from None


def _held_out_log(log: Path) -> Path:
    return log.with_name("eval.csv" if log.with_name("eval.csv").exists() else SNAPSHOT_SCORES)


def _held_out_curve(log: Path, column: str) -> Curve:
    """eval.csv has no times of its own, so they are those of the same steps in progress.csv."""
    curve = read_column(_held_out_log(log), column)
    timed = read_column(log, STEPS) if log.exists() else Curve(*np.empty((3, 0)))
    return (
        curve._replace(seconds=np.interp(curve.steps, timed.steps, timed.seconds))
        if len(timed.steps)
        else curve
    )


def _read_settings(path: Path) -> dict[str, Any] | None:
    if not path.exists():
        return None
    try:
        settings = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"Cannot read {path}: {error}. Correct it, or move it away.") from None
    if not isinstance(settings, dict) or "env_name" not in settings:
        return None  # Another program's file.
    # Not through Config: a run from another release is still worth a plot.
    return DEFAULTS | {
        name: tuple(value) if isinstance(value, list) else value for name, value in settings.items()
    }


def group_runs(runs: list[Run]) -> list[Group]:
    """In order of first appearance. Runs go by their label or else their settings, or without a config.json
    by their paths.
    """
    keys = [_settings_key(run.settings) if run.settings else _path_key(run.log) for run in runs]
    by_settings = {key for key, run in zip(keys, runs, strict=True) if run.settings and len(key) > 1}
    by_path = {key for key, run in zip(keys, runs, strict=True) if not run.settings}
    labels = {key: " ".join(_distinctive(key, by_settings)) or "ppg_mpi" for key in by_settings}
    labels |= {key: "/".join(_distinctive(key, by_path)) or key[-1] for key in by_path}
    groups: dict[tuple[str, ...], Group] = {}
    for key, run in zip(keys, runs, strict=True):
        groups.setdefault(key, Group(labels.get(key) or key[0], {})).runs.setdefault(run.task, []).append(run)
    return list(groups.values())


def _settings_key(settings: dict[str, Any]) -> tuple[str, ...]:
    if settings["label"]:
        return (str(settings["label"]),)
    return tuple(f"{name}={show(settings[name])}" for name in EXPERIMENT)


def _path_key(log: Path) -> tuple[str, ...]:
    """The path less games and repeats: ppg-run0/progress-maze.csv and ppg/seed1/progress.csv agree."""
    parts = (*_absolute(log).parent.parts, log.stem.removeprefix("progress"))
    words = (re.sub(rf"[-_. ]*(?:{GAME}|{REPEAT})", "", part, flags=re.I).strip("-_. ") for part in parts)
    return tuple(filter(None, words))


def _distinctive(key: tuple[str, ...], keys: set[tuple[str, ...]]) -> list[str]:
    """The parts of a key in which some other key differs."""
    return [part for at, part in enumerate(key) if any(other[at : at + 1] != (part,) for other in keys)]
