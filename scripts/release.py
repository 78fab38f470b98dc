"""An earlier release's source, from git's history, for checks that run it beside this tree."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
RELEASES = ("93a49a2", "dd63b8f", "6f9c331")  # oldest first


def unpack(commit: str, folder: Path) -> Path | None:
    """Put that commit's files in `folder`. None if the history lacks it, as in a shallow clone."""
    archive = subprocess.run(["git", "-C", ROOT, "archive", commit], capture_output=True)
    if archive.returncode:
        return None
    folder.mkdir(parents=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


def build(folder: Path) -> None:
    """Compile an unpacked release's native library in place."""
    command = [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"]
    subprocess.run(command, cwd=folder, capture_output=True, check=True)
