"""Which code a stored run may call. docs/runs.md states the rule for users.

A sender can write anything in a run folder, so nothing in it earns trust. Instead, training leaves a mark in
the user's own state folder for each function that it calls, and for each option with text that it passes.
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

NAMING_CODE = ("encoder", "extension", "optimizer", "lr_schedule")


def remember(run: SavedRun) -> None:
    """Mark all that this run calls as the user's own choice."""
    with suppress(OSError):  # With a read-only home, the run trains all the same.
        for _, _, marks in _risks(run):
            for mark in marks:
                mark.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                mark.touch()


def require_trust(folder: Path, run: SavedRun, needed: Collection[str]) -> None:
    """Refuse if something that is `needed` from the run would call code that the user has never chosen.

    That is a setting of NAMING_CODE, "maker", or one of the `option_names`.
    """
    for name, words, marks in _risks(run):
        if name in needed and not any(map(os.path.exists, marks)):
            raise InputError(
                f"{folder} {words}, which could run any code, and there is no record that you have trained "
                "with that: the run is someone else's, or from another machine or an earlier release. "
                "If you trust it, add --trust (in Python, trust=True)."
            )


def option_names(settings: Mapping[str, Any]) -> set[str]:
    """Such as "env_kwargs.path", for each option in these settings' tables."""
    tables = read_settings({name: settings.get(name) for name in TABLES})
    return {f"{name}.{key}" for name, table in tables.items() for key in table or ()}


def _risks(run: SavedRun) -> Iterator[tuple[str, str, list[Path]]]:
    """Each way in which the run could call code: its name, some words, and the marks that would allow it."""
    task = run.task
    names = [
        (setting, getattr(run.config, setting) or "") for setting in NAMING_CODE if setting != "extension"
    ]
    names += [("extension", name) for name in run.config.extensions]
    names += [("maker", name) for name in ([task.maker] if task.is_function else names_in(task.maker))]
    for setting, name in names:
        if setting == "maker" and not task.is_function:
            module = "" if name.startswith(("envpool:", "openspiel:")) else name.rpartition(":")[0]
        else:  # `import_function` refuses a name with brackets.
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
                # The hidden text may name code as well as any other, so the mark is for the text itself.
                try:
                    given = revealed((run.config.env_kwargs or {})[name.partition(".")[2]], name)
                except InputError:  # No environment will be made with it, and that refusal says more.
                    continue
                facts = [given, value] if "sha256:" in str(value) else [given]
            yield name, words, _mark(task.maker, name, *facts)
    for key, value in (run.config.extension_kwargs or {}).items():
        name = f"extension_kwargs.{key}"
        if texts := [text for _, text in texts_in(value, name)]:
            with suppress(InputError):  # A secret is missing, and that refusal says more.
                words = f"passes {name}={hidden(value, name)!r:.200} to its extension"
                facts = [revealed(value, name), [checksum_of(text) for text in texts]]
                yield name, words, _mark(run.config.extension, name, *facts)


def _signs_of(place: str) -> list[Any]:
    """What shows a module to be the user's own, and not a namesake that came with a run: its path, which
    lasts through edits, or its file's inode and time, which last through a move.
    """
    try:
        status = os.stat(place)
    except OSError:  # It is built in, or was typed at a prompt.
        return [place]
    return [os.path.realpath(place), [status.st_ino, status.st_mtime_ns]]


def _mark(*facts: Any) -> list[Path]:
    """Empty if the user has no home."""
    state = state_folder()
    name = hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()
    return [state / "trusted" / name] if state else []
