"""Each release trains its presets and features with its own code, from git's history, and stops them at
every kind of point. This tree then opens, evaluates and resumes each of those runs.

python -m scripts.check_releases [--cache FOLDER] [--only PATTERN] [COMMIT ...]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from scripts import release

SCRIPTS = Path(__file__).parent / "releases"


def prepare(commit: str, folder: Path) -> None:
    """Leaves the release's package in `source`, and its tests and examples, as a user's code, in `user`."""
    if (folder / "user").exists():
        return
    source = release.unpack(commit, folder / "source")
    if source is None:
        sys.exit(f"git does not have {commit}. Fetch the whole history.")
    release.build(source)
    (folder / "user").mkdir()
    for name in ("tests", "scripts"):
        (source / name).rename(folder / "user" / name)


def python(script: str, package: Path, folder: Path, *words: str, quiet: bool = False) -> bool:
    """Run a script with the ppg_mpi that is in `package`. Returns whether it succeeded."""
    env = os.environ | {
        "PYTHONPATH": f"{folder / 'user'}{os.pathsep}{package}",
        "XDG_STATE_HOME": str(folder / "state"),  # Training notes there which code the user trusts.
        "OMP_NUM_THREADS": "1",
    }
    command = [sys.executable, str(SCRIPTS / script), *words]
    output = subprocess.DEVNULL if quiet else None
    return subprocess.run(command, cwd=folder, env=env, stdout=output).returncode == 0


def check(commit: str, folder: Path, only: str) -> bool:
    prepare(commit, folder)
    if not python("train.py", folder / "source", folder, quiet=True):
        sys.exit(f"Release {commit} could not train its runs.")
    print(f"{commit} has trained {len(list(folder.glob('runs/*')))} runs.", flush=True)
    start = time.monotonic()
    passed = python("reopen.py", release.ROOT.resolve(), folder, only)
    print(f"{commit}: {'passed' if passed else 'FAILED'} in {time.monotonic() - start:.0f} s.", flush=True)
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("commits", nargs="*", default=release.RELEASES, help="default: every release")
    parser.add_argument("--cache", type=Path, help="keeps the releases' builds and runs for the next check")
    parser.add_argument("--only", default="", help="a regular expression for CASE/STOP, such as 'amp/inside'")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        cache = (args.cache or Path(scratch)).resolve()
        passed = [check(commit, cache / commit, args.only) for commit in args.commits]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
