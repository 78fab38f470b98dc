"""Finds the runs under some paths, reads their curves, and groups those that repeat one experiment."""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ppg_mpi.config import DEFAULTS, SETTINGS
from ppg_mpi.config.values import show
from ppg_mpi.envs.credentials import hidden
from ppg_mpi.envs.games import GAMES, game_and_mode
from ppg_mpi.envs.identity import Identity, texts_in
from ppg_mpi.envs.task import TASK_SETTINGS, stored_identity
from ppg_mpi.envs.task_lists import names_in
from ppg_mpi.errors import InputError
from ppg_mpi.plots.columns import STEPS, Curve, MissingColumn, read_column
from ppg_mpi.runs import migration
from ppg_mpi.runs.printing import printable

# `eval --snapshots` writes snapshots.csv, which is plotted if a run has no eval.csv.
SNAPSHOT_SCORES = "snapshots.csv"
DEEPEST = 4  # Runs are searched for up to DEEPEST folders down. The limit also stops a loop of symlinks.
# Runs that agree in the EXPERIMENT settings are seeds of one experiment. The task's settings are compared
# separately, through its `Identity`.
EXPERIMENT = [
    name for name, about in SETTINGS.items() if not (about.bookkeeping or name in ("seed", *TASK_SETTINGS))
]
GAME = rf"(?<![a-z])(?:{'|'.join(GAMES)})(?![a-z])"
REPEAT = r"(?<![a-z])(?:run|seed)[-_= ]?\d+"


class Panel(NamedTuple):
    """A task, which gets one panel of a figure. Runs are compared only within the same panel."""

    game: str
    mode: str  # `mode` is Procgen's distribution mode, and is empty for other tasks.

    def __str__(self) -> str:
        return printable(f"{self.game} ({self.mode})" if self.mode else self.game)


@dataclass(frozen=True, eq=False)
class Run:
    """One run's curve of a log column, with its settings and task. The arrays have shape (rows,)."""

    log: Path
    task: Panel
    settings: dict[str, Any] | None  # `settings` is None for a log without a config.json, such as OpenAI's.
    identity: Identity | None
    steps: np.ndarray
    values: np.ndarray
    seconds: np.ndarray  # `seconds` is NaN where the log records no elapsed time.

    def until(self, steps: int) -> "Run":
        """Return a copy with only the rows up to this number of steps."""
        kept = self.steps <= steps
        return replace(self, steps=self.steps[kept], values=self.values[kept], seconds=self.seconds[kept])


@dataclass
class Group:
    """The runs of one experiment: for each task, runs that differ only in their seed."""

    label: str
    runs: dict[Panel, list[Run]]


def find_logs(paths: list[Path]) -> list[Path]:
    """Return the CSV logs in these files and folders, without duplicates."""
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
    """Yield the logs up to `depth` levels below `folder`: each run's progress.csv, and OpenAI's files."""
    if (folder / "progress.csv").exists() or (folder / "run.json").exists():
        yield folder / "progress.csv"
        return
    names = (f"progress-{game}{levels}.csv" for game in GAMES for levels in ("", "-train", "-test"))
    yield from (folder / name for name in names if (folder / name).exists())
    for child in sorted(folder.iterdir(), key=_natural_order) if depth else []:
        if child.is_dir() and not child.name.startswith("."):
            yield from logs_under(child, depth - 1)


def _natural_order(path: Path) -> str:
    """Return a sort key that compares numbers by value, so that c4 comes before c16."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.name)


def read_run(log: Path, column: str, env_name: str | None, mode: str | None) -> Run:
    """Read one column of a run's log. The curve is empty if no row has a value yet.

    `env_name` and `mode` name the game and its difficulty for a log that has no config.json.
    """
    return Run(log, *identify(log, env_name, mode), *_read_curve(log, column))


def read_runs(log: Path, column: str, env_name: str | None, mode: str | None) -> list[Run]:
    """Like `read_run`, but return one Run for each task if the run logs this column for several tasks."""
    _, settings, identity = identify(log, env_name, mode)
    of_tasks = re.fullmatch(r"(eval/)?(EpRewMean|EpRewRecent|EpLenMean)", column, re.IGNORECASE)
    if not (identity and of_tasks and _is_a_list(identity)):
        return [read_run(log, column, env_name, mode)]
    return [
        Run(
            log,
            panel_of(replace(identity, maker=name)),
            settings,
            identity,
            *_read_curve(log, f"{of_tasks[1] or ''}Task/{name}/{of_tasks[2]}"),
        )
        for name in names_in(identity.maker)
    ]


def _is_a_list(identity: Identity) -> bool:
    return not identity.is_function and len(names_in(identity.maker)) > 1


def identify(
    log: Path, env_name: str | None = None, mode: str | None = None
) -> tuple[Panel, dict[str, Any] | None, Identity | None]:
    """Return the panel, the settings and the task's identity of the run that wrote this log.

    Without a config.json, the game is taken from the path or `env_name`, and the other two results are None.
    """
    settings = read_json(log.with_name("config.json"))
    # Without `env_name`, the log's config.json is missing or belongs to another program.
    if "env_name" not in settings:
        folders = " ".join(_absolute(log).parts[-4:-1])
        name = _game_in(log.name) or env_name or _game_in(folders) or "unknown game"
        return Panel(*(game_and_mode(name, mode or mode_in_path(log) or "hard") or (name, ""))), None, None
    try:
        record = migration.run(log.parent, read_json(log.with_name("run.json")), settings)
        # The settings stay a dict, because Config would reject the unknown settings of a
        # run from a later release.
        tuples = {name: tuple(value) for name, value in record["settings"].items() if isinstance(value, list)}
        settings = DEFAULTS | record["settings"] | tuples
        identity = stored_identity(settings, record["task"])
    except (LookupError, TypeError, AttributeError) as error:
        raise InputError(f"Cannot read the task of {log.parent}: {error}. Restore its files.") from None
    return panel_of(identity), settings, identity


def panel_of(identity: Identity) -> Panel:
    """Return the panel that a task's runs are drawn in."""
    if not identity.is_function:
        mode = identity.arguments.get("distribution_mode", "hard")
        return Panel(*(game_and_mode(identity.maker, mode) or (identity.maker, "")))
    if identity.makes and not identity.maker:
        return Panel(identity.makes, "")
    carried = [part.partition(".")[2] for part in _arguments(identity) if part.startswith(identity.given_as)]
    return Panel(" ".join([identity.makes, "from", identity.function_name or "env_fn", *carried]).strip(), "")


def mode_in_path(log: Path) -> str | None:
    """Return "easy" or "hard" if the name of the file or its folder contains that word, and else None."""
    modes = re.findall(r"(?<![a-z])(?:easy|hard)(?![a-z])", " ".join(_absolute(log).parts[-2:]).lower())
    return modes[-1] if modes else None


def _game_in(text: str) -> str | None:
    games = re.findall(GAME, text.lower())
    return games[-1] if games else None


def _absolute(path: Path) -> Path:
    # Path.resolve() is avoided, because it would replace the name that the user gave to a symlink.
    return Path(os.path.abspath(path))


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
    """Read a column of eval.csv. That file has no times, so they are interpolated from progress.csv."""
    curve = read_column(_held_out_log(log), column)
    timed = read_column(log, STEPS) if log.exists() else Curve(*np.empty((3, 0)))
    return (
        curve._replace(seconds=np.interp(curve.steps, timed.steps, timed.seconds))
        if len(timed.steps)
        else curve
    )


def read_json(path: Path) -> dict[str, Any]:
    """Return the JSON object in a file, or an empty dict if the file is missing or holds no object."""
    try:
        table = json.loads(path.read_bytes()) if path.exists() else {}
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"Cannot read {path}: {error}. Correct it, or move it away.") from None
    return table if isinstance(table, dict) else {}


def split_off_repeats(runs: list[Run]) -> tuple[list[Run], list[Run]]:
    """Separate independent runs from duplicates that have the same settings and seed.

    Returns:
        The runs to count, including the longest of each set of duplicates; and the other duplicates.
    """
    longest: dict[object, Run] = {}
    for run in sorted(runs, key=lambda run: -run.steps[-1]):
        key: object = run
        if run.settings and run.settings["seed"] is not None and run.identity and run.identity.maker:
            names = ("seed", "label", *(name for name in EXPERIMENT if name != "interacts_total"))
            key = (
                run.task,
                run.identity.makes,
                *_arguments(run.identity),
                *(show(run.settings[name]) for name in names),
            )
        longest.setdefault(key, run)
    kept = set(longest.values())
    return [run for run in runs if run in kept], [run for run in runs if run not in kept]


def group_runs(runs: list[Run]) -> list[Group]:
    """Group the runs that are seeds of the same experiment, in order of first appearance.

    Runs are grouped by their `label` if they have one, and else by their settings. Runs without a config.json
    are grouped by their paths. Runs of different tasks never count as seeds of each other.
    """
    keys = [
        _settings_key(run.settings, run.identity) if run.settings and run.identity else _path_key(run.log)
        for run in runs
    ]
    cells: dict[object, set[tuple[str, ...]]] = {}
    for key, run in zip(keys, runs, strict=True):
        cells.setdefault((key, run.task), set()).add(_variant(run))
    groups: dict[tuple[str, ...], Group] = {}
    by_settings = {
        key for key, run in zip(keys, runs, strict=True) if run.settings and not run.settings["label"]
    }
    by_path = {key for key, run in zip(keys, runs, strict=True) if not run.settings}
    shared = _shared(by_settings)
    file_names = _file_names(runs)
    for key, run in zip(keys, runs, strict=True):
        common = _shared(cells[key, run.task])
        variant = [part for part in _variant(run) if part not in common]
        if key in by_path:
            label = "/".join(_distinctive(key, by_path)) or key[-1]
        else:
            words = [part for part in key if part not in shared]
            label = " ".join([*words, *variant]) or "ppg_mpi"
            label = re.sub(r"sha256:(\w{6})\w*", lambda sha: f"{file_names.get(sha[0], '')}#{sha[1]}", label)
        group = groups.setdefault((*key, *variant), Group(printable(label), {}))
        group.runs.setdefault(run.task, []).append(run)
    return list(groups.values())


def _settings_key(settings: dict[str, Any], identity: Identity) -> tuple[str, ...]:
    if settings["label"]:
        return (str(settings["label"]),)
    own = (
        part for part in _arguments(identity) if not part.startswith(("distribution_mode", identity.given_as))
    )
    options = sorted((hidden(settings["extension_kwargs"]) or {}).items())
    return (
        *own,
        *(f"{name}={show(settings[name])}" for name in EXPERIMENT if name != "extension_kwargs"),
        *(f"extension_kwargs.{name}={show(value)}" for name, value in options),
    )


def _variant(run: Run) -> tuple[str, ...]:
    """Return the details that can distinguish two tasks in the same panel, such as their options."""
    return (*_arguments(run.identity), *filter(None, [run.identity.makes])) if run.identity else ()


def _arguments(identity: Identity) -> list[str]:
    # A run that learned a game together with others must not count as a seed of that game alone.
    arguments = identity.by_contents() | ({"env_name": identity.maker} if _is_a_list(identity) else {})
    return [f"{name}={show(value)}" for name, value in sorted(arguments.items())]


def _file_names(runs: list[Run]) -> dict[str, str]:
    """Map the checksum of each of the tasks' input files to the file's name, for use in labels."""
    return {
        f"sha256:{task.files[place]}": os.path.basename(path)
        for task in (run.identity for run in runs)
        if task
        for name, value in task.arguments.items()
        for place, path in texts_in(value, name)
        if place in task.inputs
    }


def _shared(keys: set[tuple[str, ...]]) -> set[str]:
    return set.intersection(*map(set, keys)) if keys else set()


def _path_key(log: Path) -> tuple[str, ...]:
    """Return a log's path without game names and seed numbers, as a key to group by.

    For example, ppg-run0/progress-maze.csv and ppg/seed1/progress.csv have the same key.
    """
    parts = (*_absolute(log).parent.parts, log.stem.removeprefix("progress"))
    words = (re.sub(rf"[-_. ]*(?:{GAME}|{REPEAT})", "", part, flags=re.I).strip("-_. ") for part in parts)
    return tuple(filter(None, words))


def _distinctive(key: tuple[str, ...], keys: set[tuple[str, ...]]) -> list[str]:
    """Return the parts of `key` in which at least one of the other keys differs."""
    return [part for at, part in enumerate(key) if any(other[at : at + 1] != (part,) for other in keys)]
