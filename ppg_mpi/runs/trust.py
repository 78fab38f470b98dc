"""Decides which code a stored run may call. docs/runs.md states the rule for users.

Whoever sends a run folder can write anything into it, so nothing in the folder can establish trust. Instead,
training leaves a marker file in the user's own state folder for each function that it calls, and for each
option containing text that it passes to one.
"""

import hashlib
import json
import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ppg_mpi.config import read_settings
from ppg_mpi.config.files import TABLES
from ppg_mpi.config.motion_presets import AMP
from ppg_mpi.envs.credentials import HIDDEN, hidden, revealed, state_folder
from ppg_mpi.envs.identity import checksum_of, texts_in
from ppg_mpi.envs.imports import locate
from ppg_mpi.envs.task import checks_its_options
from ppg_mpi.envs.task_lists import names_in
from ppg_mpi.errors import InputError
from ppg_mpi.runs.folder import SavedRun

# The settings whose values may name code to import.
NAMING_CODE = ("encoder", "extension", "optimizer", "lr_schedule")


def remember(run: SavedRun) -> None:
    """Record that the user has chosen all the code that this run calls, so that it is trusted from now on."""
    # Failing to record the run as trusted, as in a read-only home folder, must not stop training.
    with suppress(OSError):
        for _, _, marks in _risks(run):
            for mark in marks:
                mark.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                mark.touch()


def require_trust(folder: Path, run: SavedRun, needed: Collection[str]) -> None:
    """Raise InputError if using the run would call code that the user has never trained with.

    Args:
        folder: The run folder, for the message.
        run: The stored run.
        needed: The parts of the run that will be used. Each is a setting in NAMING_CODE, "maker" for the
            task, or one of the `option_names`.
    """
    for name, words, marks in _risks(run):
        if name in needed and not any(map(os.path.exists, marks)):
            raise InputError(
                f"{folder} {words}, which could run any code, and there is no record that you have trained "
                "with that: the run is someone else's, or from another machine or an earlier release. "
                "If you trust it, add --trust (in Python, trust=True)."
            )


def option_names(settings: Mapping[str, Any]) -> set[str]:
    """Return the dotted name, such as "env_kwargs.path", of each option in the settings that are dicts."""
    tables = read_settings({name: settings.get(name) for name in TABLES})
    return {f"{name}.{key}" for name, table in tables.items() for key in table or ()}


def _risks(run: SavedRun) -> Iterator[tuple[str, str, list[Path]]]:
    """Yield each way in which the run could call code.

    Each is a name, a phrase for the error message, and marker files of which any one allows it.
    """
    task = run.task
    names = [
        (setting, getattr(run.config, setting) or "") for setting in NAMING_CODE if setting != "extension"
    ]
    names += [("extension", name) for name in run.config.extensions]
    names += [("maker", name) for name in ([task.maker] if task.is_function else names_in(task.maker))]
    for setting, name in names:
        if setting == "maker" and not task.is_function:
            module = "" if name.startswith(("envpool:", "openspiel:")) else name.rpartition(":")[0]
        # A name with brackets, such as a partial's, imports no module, because `import_function` refuses it.
        else:
            module = name.partition(":")[0] if re.fullmatch(r"[^:]*:[^<(]*", name) else ""
        if module and name != AMP and (place := locate(module)) is not None:
            words = f"names {name!r:.100} as its {'environment' if setting == 'maker' else setting}"
            yield setting, words, [mark for sign in _signs_of(place) for mark in _mark(name, sign)]
    for name, value in task.by_contents().items():
        if (
            name.startswith("env_kwargs.")
            and any(texts_in(value, name))
            and not checks_its_options(task.maker)
        ):
            words = f"passes {name}={task.arguments[name]!r:.200} to its environment"
            facts = [value]
            if any(HIDDEN in text for _, text in texts_in(value, name)):
                # A hidden secret may name code like any other text, so the record of trust must depend on its
                # real value.
                try:
                    given = revealed((run.config.env_kwargs or {})[name.partition(".")[2]], name)
                # Skip a secret that is not stored on this machine. Making the environment will fail with a
                # clearer message.
                except InputError:
                    continue
                facts = [given, value] if "sha256:" in str(value) else [given]
            yield name, words, _mark(task.maker, name, *facts)
    for key, value in (run.config.extension_kwargs or {}).items():
        name = f"extension_kwargs.{key}"
        if texts := [text for _, text in texts_in(value, name)]:
            # Skip a secret that is not stored on this machine. Making the extension will fail with a clearer
            # message.
            with suppress(InputError):
                words = f"passes {name}={hidden(value, name)!r:.200} to its extension"
                facts = [revealed(value, name), [checksum_of(text) for text in texts]]
                yield name, words, _mark(run.config.extension, name, *facts)


def _signs_of(place: str) -> list[Any]:
    """Return the signs that a module is the user's own, and not one of the same name that came with a run.

    One sign is its path, which survives edits. The other is its file's inode and time, which survive a move.
    """
    try:
        status = os.stat(place)
    except OSError:  # A built-in module or an interactive session has no source file to read.
        return [place]
    return [os.path.realpath(place), [status.st_ino, status.st_mtime_ns]]


def _mark(*facts: Any) -> list[Path]:
    """Return the path of the marker file for these facts, as a list that is empty without a home folder."""
    state = state_folder()
    name = hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()
    return [state / "trusted" / name] if state else []
