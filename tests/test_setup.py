"""The make targets get their own system packages. Each test runs on a stand-in machine: a PATH of scripts."""

import shutil
import subprocess

import pytest

from tests.support import ROOT

MAKE = shutil.which("make")
pytestmark = pytest.mark.skipif(MAKE is None, reason="needs make")
# Until apt-get has installed something, Python can only tell its version. Making a venv ends the test's make.
TOOLS = {
    "python3": """case "$*" in
        *version_info*) echo 3.11;;
        "-m venv"*) echo "made the venv"; exit 1;;
        *) test -f "$PATH/Python.h" && echo "$PATH";;
    esac""",
    "cc": 'test -f "$PATH/Python.h"',
    "g++": 'test -f "$PATH/Python.h"',
    "apt-get": 'echo "apt-get $*"; [ $1 = update ] || { : >"$PATH/Python.h"; chmod +x "$PATH/ip"; }',
    "sudo": 'shift; echo "sudo"; "$@"',
    "id": "echo 0",
    "find": "",
    "date": "",
    "true": "",
}
NEEDS = {
    "demo": "python3.11-venv build-essential libgl1 libglib2.0-0",
    "demo-mimic": "python3.11-venv build-essential libosmesa6",
    "test": "python3.11-venv build-essential libgl1 libglib2.0-0 libosmesa6 g++ python3.11-dev iproute2",
}


def make(target, folder, **changes):
    """The lines that make printed, without its own."""
    # The Makefile puts the venv before PATH, so the scripts are told their folder.
    for name, text in (TOOLS | changes).items():
        if text is not None:
            (folder / name).write_text(f"#!/bin/sh\nPATH={folder}\n{text}\n")
            (folder / name).chmod(0o755)
    for name in ("env", "chmod"):
        if not (folder / name).exists():
            (folder / name).symlink_to(shutil.which(name))
    (folder / "ip").touch()
    command = [MAKE, "--silent", "--jobs=2", target, f"VENV={folder}/venv"]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    done = subprocess.run(command, cwd=ROOT, env={"PATH": str(folder)}, **output)
    return [line for line in done.stdout.splitlines() if not line.startswith("make:")]


@pytest.mark.parametrize("user", [0, 1000])
@pytest.mark.parametrize("target", NEEDS)
def test_what_is_missing_is_installed_first_and_once(target, user, tmp_path):
    lines = make(target, tmp_path, id=f"echo {user}")
    assert lines[-2:] == [f"apt-get install -qq --no-install-recommends {NEEDS[target]}", "made the venv"]
    assert ("sudo" in lines) == (user != 0)
    assert make(target, tmp_path) == ["made the venv"]


@pytest.mark.parametrize("sudo", [None, "exit 1"])
@pytest.mark.parametrize("target", NEEDS)
def test_without_the_right_to_install_it_stops_with_one_line(target, sudo, tmp_path):
    (line,) = make(target, tmp_path, id="echo 1000", sudo=sudo)
    assert line.endswith(f"sudo apt-get update && sudo apt-get install {NEEDS[target]}")


@pytest.mark.parametrize(
    ("apt", "words"), [(None, "your system's"), ("exit 100", "could not install"), ("", "Even after")]
)
def test_where_apt_does_not_help_it_stops_and_names_the_packages(apt, words, tmp_path):
    last = make("demo", tmp_path, **{"apt-get": apt})[-1]
    assert words in last and NEEDS["demo"] in last
