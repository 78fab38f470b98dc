"""Names a run folder, and reads and writes its config.json and run.json."""

import functools
import itertools
import json
import platform
import re
import secrets
import socket
import subprocess
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from ppg_mpi.config import Config, read_settings
from ppg_mpi.envs.credentials import for_a_file
from ppg_mpi.envs.identity import Identity
from ppg_mpi.envs.task import stored_identity
from ppg_mpi.errors import InputError
from ppg_mpi.runs import files, migration

PACKAGES = ("ppg_mpi", "torch", "numpy", "mpi4py", "gymnasium", "procgen", "procgen-mirror", "procgen-gym")
# The errors that reading a damaged run.json may raise.
DAMAGED = (
    OSError,
    json.JSONDecodeError,
    UnicodeError,
    RecursionError,
    LookupError,
    TypeError,
    AttributeError,
)


@dataclass(frozen=True)
class SavedRun:
    """What a run folder records about its run.

    Attributes:
        config: The run's settings.
        before_divisor: If `batch_divisor` was above 1, that setting and those that it changed, as the user
            gave them.
        starts: One entry for each job that has worked on the run, saying where and how it ran.
        task: The identity of the run's task.
    """

    config: Config
    before_divisor: dict[str, Any]
    starts: list[dict[str, Any]]
    task: Identity


def read_run(path: Path) -> SavedRun | None:
    """Read a run's records, migrated to the current format. Return None if the folder holds no run."""
    record_file = path / "run.json"
    config_file = path / "config.json"
    try:
        if not (record_file.exists() and config_file.exists()):
            return None
        record = json.loads(record_file.read_bytes())
        migration.check_format(record["format"], record_file)
        record = migration.run(path, record, _read_settings(config_file))
        config = _config_of(record["settings"], config_file)
        task = stored_identity(vars(config), record["task"])
        return SavedRun(config, read_settings(record["undivided"]), record["starts"], task)
    except DAMAGED as error:
        raise InputError(
            f"Cannot read {record_file} ({error}). Restore it from a backup, or use another folder."
        ) from None


def _read_settings(config_file: Path) -> dict[str, Any]:
    """Read config.json without checking the settings, since old ones are valid only after their migration."""
    try:
        settings = json.loads(config_file.read_bytes())
        settings.pop("log_dir", None)  # Drop the stored log_dir, which is wrong if the run folder has moved.
    except (ValueError, RecursionError, TypeError, AttributeError) as error:
        raise InputError(
            f"{config_file} is not valid JSON, or is not a JSON object ({error}). Restore it from a backup."
        ) from None
    return settings


def _config_of(settings: dict[str, Any], config_file: Path) -> Config:
    try:
        return Config.from_preset(None, **settings)
    except InputError as error:
        raise InputError(f"{config_file}: {error}") from None


def checkpoints_of(run_folder: Path) -> list[Path]:
    """Return a run's checkpoint folders, oldest first."""
    numbered = (path for path in run_folder.glob("checkpoints/*") if path.name.isdecimal())
    return sorted(numbered, key=lambda path: int(path.name))


def write_run(path: Path, run: SavedRun) -> None:
    """Write a run's run.json and config.json. Secrets in the settings are replaced by references."""
    record = {"task": asdict(run.task), "undivided": run.before_divisor, "starts": run.starts}
    settings = for_a_file(asdict(run.config))
    contents = {"run.json": {"format": migration.FORMAT_VERSION} | record, "config.json": settings}
    # A new run writes config.json last, since that file marks the run as existing. An existing run writes
    # run.json last, so that a crash cannot leave its format version newer than the settings.
    for name in reversed(contents) if (path / "config.json").exists() else contents:
        files.write_json(path / name, contents[name])


def place_of(path: Path, saved: SavedRun | None) -> dict[str, Any]:
    """Return, for run.json, the folder's inode and whether it is a copy of the last job's folder.

    A moved folder keeps its inode, and one restored from a backup keeps its path. A copy keeps neither.
    """
    status = path.stat()
    inode = [status.st_dev, status.st_ino]
    if saved is None or not saved.starts:
        return {"inode": inode, "copied": False}
    last_path = json.loads((path / "config.json").read_bytes()).get("log_dir")
    is_same = last_path == str(path.resolve()) or saved.starts[-1].get("inode") == inode
    return {"inode": inode, "copied": not is_same}


def new_folder(env_name: str) -> Path:
    """Create a new folder under runs/, named after the task and the current time."""
    stem = re.sub(r"[^\w.-]+", "-", env_name)[:150] + time.strftime("-%Y%m%d-%H%M%S")
    for copy in itertools.count():
        path = Path("runs", f"{stem}-{copy}" if copy else stem)
        try:
            path.mkdir(parents=True)
            break
        except OSError as error:
            if not path.exists():
                raise files.unwritable(path, error) from None
    return path


def provenance() -> dict[str, Any]:
    """Return the time, host, job id, commit and package versions that run.json records for each job."""
    when = time.strftime("%Y-%m-%dT%H:%M:%S%z")
    # Give the job a random ID, because two jobs can have the same start time.
    where = {"host": socket.gethostname(), "job": secrets.token_hex(8)}
    return {"time": when, **where, "commit": _commit(), "versions": dict(_versions())}


@functools.cache
def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


@functools.cache
def _commit() -> str | None:
    """Return this package's git commit: from its checkout, or as pip recorded it when installing from git."""
    root = Path(__file__).parents[2]
    try:
        if (root / ".git").exists():
            command = [
                "git",
                "-C",
                str(root),
                "describe",
                "--always",
                "--dirty",
                "--abbrev=40",
                "--exclude=*",
            ]
            return subprocess.run(command, capture_output=True, text=True, timeout=5).stdout.strip() or None
        origin = json.loads(metadata.distribution("ppg_mpi").read_text("direct_url.json") or "{}")
    except (OSError, subprocess.TimeoutExpired, metadata.PackageNotFoundError):
        return None
    return origin.get("vcs_info", {}).get("commit_id")
