"""Which modules a run folder's settings may import. docs/runs.md states the rule for users."""

import importlib.util
import json
import os
import socket
import sys
from collections.abc import Iterable
from pathlib import Path

from safetensors import SafetensorError, safe_open

from ppg_mpi.errors import InputError
from ppg_mpi.runs.folder import SavedRun, checkpoints_of

NAMING_CODE = ("env_name", "encoder", "extension", "optimizer", "lr_schedule")


def require_trust(folder: Path, run: SavedRun, settings: Iterable[str]) -> None:
    """Refuse if one of these settings of someone else's run would run code that the user did not choose."""
    for setting in settings:
        name = getattr(run.config, setting) or ""
        module, colon, attribute = name.rpartition(":") if setting == "env_name" else name.partition(":")
        if not colon or module == "envpool" or _is_own(folder, run, setting):
            continue
        if not _is_installed(module, folder):
            problem = f"imports {module!r:.100}, which is not installed"
        elif setting == "env_name" and attribute.isidentifier() and run.config.env_kwargs:
            # Being installed is no protection here: os:system is installed.
            problem = f"is called with {run.config.env_kwargs!r:.200}"
        else:
            continue
        raise InputError(
            f"{folder} was not made here, and its {setting}, {name!r:.100}, {problem}. That would run code "
            "of its author's choice. If you trust it, add --trust (in Python, trust=True); or give "
            f"{setting} yourself."
        )


def _is_own(folder: Path, run: SavedRun, setting: str) -> bool:
    """Whether it is this user's, and lies where it was trained, or was trained on this host under that
    name.
    """
    if (
        not any("host" in start for start in run.starts)
        or (folder / "config.json").stat().st_uid != os.getuid()
    ):
        return False
    # The recorded path is not resolved: /proc/self/cwd/RUN would match anywhere.
    recorded = str(json.loads((folder / "config.json").read_bytes()).get("log_dir"))
    if os.path.normpath(recorded) in (os.path.abspath(folder), os.path.realpath(folder)):
        return True
    on_this_host = any(start.get("host") == socket.gethostname() for start in run.starts)
    return on_this_host and _as_trained(folder, setting, getattr(run.config, setting))


def _as_trained(folder: Path, setting: str, name: str) -> bool:
    """False if a checkpoint shows that config.json has been edited since."""
    for path in checkpoints_of(folder):
        try:
            with safe_open(path / "shared.safetensors", "numpy") as file:
                return json.loads(file.metadata()["tree"])["settings"].get(setting) == name
        except (OSError, SafetensorError, ValueError, LookupError, TypeError):
            continue
    return True


def _is_installed(module: str, folder: Path) -> bool:
    """Imported already, or found without looking in the current folder, the script's or the run's."""
    parts = module.split(".")
    if module in sys.modules:
        return True
    if "__main__" in parts or not all(part.isidentifier() for part in parts):
        return False
    try:
        spec = importlib.util.find_spec(parts[0])  # For a top-level name this runs none of its code.
    except ValueError:
        return False
    places = spec and (list(spec.submodule_search_locations or []) or [spec.origin or ""])
    unsafe = {Path.cwd().resolve(), folder.resolve(), Path(sys.argv[0]).resolve().parent}
    return bool(places) and all(
        Path(place).resolve().parent not in unsafe for place in places or [] if os.path.isabs(place)
    )
