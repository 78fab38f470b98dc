"""The run folder: its name, settings and provenance."""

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
from ppg_mpi.config.files import read_config_file
from ppg_mpi.config.stored import as_trained
from ppg_mpi.envs.identity import Identity
from ppg_mpi.envs.task import stored_identity
from ppg_mpi.errors import InputError
from ppg_mpi.runs import files

PACKAGES = ("ppg_mpi", "torch", "numpy", "mpi4py", "gymnasium", "procgen", "procgen-mirror", "procgen-gym")


@dataclass(frozen=True)
class SavedRun:
    config: Config
    before_divisor: dict[str, Any]  # what batch_divisor changed, as it was before
    starts: list[dict[str, Any]]  # where and how each job ran
    task: Identity


def read_run(path: Path) -> SavedRun | None:
    """None if the folder holds no run."""
    record_file, config_file = path / "run.json", path / "config.json"
    try:
        if not (record_file.exists() and config_file.exists()):
            return None
        record = json.loads(record_file.read_bytes())
        files.check_format(record["format"], record_file)
        before_divisor, starts = read_settings(record["undivided"]), record["starts"]
        config = Config.from_preset(None, **as_trained(read_config_file(config_file)))
        return SavedRun(config, before_divisor, starts, stored_identity(vars(config), record))
    except (OSError, json.JSONDecodeError, UnicodeError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"Cannot read {record_file} ({error}). Restore it, or use another folder.") from None


def checkpoints_of(run_folder: Path) -> list[Path]:
    """Oldest first."""
    numbered = (path for path in run_folder.glob("checkpoints/*") if path.name.isdecimal())
    return sorted(numbered, key=lambda path: int(path.name))


def write_run(path: Path, run: SavedRun) -> None:
    # A run exists from the moment that config.json does, so that comes last.
    record = {"task": asdict(run.task), "undivided": run.before_divisor, "starts": run.starts}
    files.write_json(path / "run.json", {"format": files.FORMAT_VERSION} | record)
    files.write_json(path / "config.json", asdict(run.config))


def new_folder(env_name: str) -> Path:
    stem = re.sub(r"[^\w.-]+", "-", env_name) + time.strftime("-%Y%m%d-%H%M%S")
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
    versions = {"python": platform.python_version()}
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    when = time.strftime("%Y-%m-%dT%H:%M:%S%z")
    where = {"host": socket.gethostname(), "job": secrets.token_hex(8)}  # Many jobs may start in one second.
    return {"time": when, **where, "commit": _commit(), "versions": versions}


def _commit() -> str | None:
    """Of this package: from its checkout, or as pip recorded it when installing from git."""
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
