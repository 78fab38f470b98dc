"""Reads the code blocks of the README and the manual, and runs them in this process at a tiny size."""

import glob
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest

from ppg_mpi import cli
from ppg_mpi.cli.flags import Parser
from tests.support import ROOT

PAGES = {path.name: path for path in [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]}

LONG_SCRIPTS = (
    "check_cloning|check_many_tasks|check_resumes|check_self_play|compare_release|default_trials|experiments"
    r"|kill_and_resume|procgen_trials|robot_trials|bench\.sb3_zoo"
)
# A pattern for each command or program that the tests do not run, and the reason.
NOT_RUN = {
    r"^(pip install|python3 -m venv|source \.venv/)": "installs packages",
    r"^make ": "installs packages, and runs whole suites or benchmarks",
    r"^python setup\.py build_ext": "replaces the library that the other tests have loaded",
    r"^#!/bin/bash\n#SBATCH": "needs Slurm. `make test-slurm` runs it",
    r"^(module load|export MPI4PY_LIBMPI=|srun )": "needs a cluster with its own MPI",
    r"--device cuda": "needs a GPU",
    r"^import mjlab|^python -m scripts\.check_simulators": "needs simulators that the tests do not install",
    r"--env_name popgym:": "needs POPGym, which the tests do not install",
    r"^minari download": "needs an outside service",
    rf"^(mpirun -np \d+ )?(python (-m )?)?scripts[./]({LONG_SCRIPTS})\b": "makes many full-length runs",
    r"^python scripts/gradient_equivalence\.py": "needs several ranks. tests/parallel runs it",
    r"^ppg-mpi match A B": "is a synopsis, with placeholders for the players",
}

# These flags are added to each command. A later flag overrides an earlier one.
TINY_RUN = "--interacts_total 1 --num_envs 2 --nstep 8 --eval_episodes 2"
TINY_FLAGS = {
    "train": f"{TINY_RUN} --seed 0",
    "sweep": TINY_RUN,
    "tune": "--interacts_total 1 --num_envs 2 --trials 1 --finalists 1 --final_seeds 2",
    "eval": "--episodes 2 --max_steps 8",
    "match": "--episodes 2",
    "deploy": "--episodes 1 --seconds 0.04",
}
# Further flags, for the commands that match a pattern. A plot needs runs in which some episodes end.
MORE_FLAGS = {
    r"eval .*--video ": "--video_seconds 0.1",
    r"motion play": "--seconds 0.1",
    r"--demonstrations": "--clone_updates 2",
    r"--interacts_total 0\b": "--interacts_total 0",
    r"--log_dir first$|sweep runs/(lr|l2|games) ": "--nstep 64",
    r"--log_dir runs/(slow|two)$": "--nstep 200",
    r"tune search ": """--env_kwargs '{"max_episode_steps": 16}'""",
    r"plain_mujoco\.py": "--episodes 1",
}


class Block(NamedTuple):
    language: str
    file_name: str  # Empty, unless the page asks the reader to save the block.
    text: str


def blocks(page):
    found = re.findall(r'^```(\w*)(?: title="(.*?)")?\n(.*?)^```$', PAGES[page].read_text(), re.S | re.M)
    return [Block(*parts) for parts in found]


def commands(block):
    """The commands of a shell block, each on one line. A batch script counts as one command."""
    if block.text.startswith("#!"):
        return [block.text]
    lines = re.sub(r"\\\n\s*", "", block.text).splitlines()
    return [command for line in lines if (command := re.sub(r"(^|\s+)#.*", "", line))]


def inline_code(page):
    prose = re.sub(r"^```.*?^```$", "", PAGES[page].read_text(), flags=re.S | re.M)
    return re.findall(r"`([^`]+)`", prose)


def reason_not_to_run(text):
    return next((reason for pattern, reason in NOT_RUN.items() if re.search(pattern, text)), None)


class _ParsedError(Exception):
    """Stops a command as soon as it has read its flags."""


def parser_of(words, parse=True):
    """The parser of a ppg-mpi command. With `parse`, it must accept these words."""
    parse_args = Parser.parse_args

    def stop(parser, args):
        if parser.prog == "ppg-mpi motion":  # This one only chooses the subcommand.
            return parse_args(parser, args)
        if parse:
            parse_args(parser, args)
        raise _ParsedError(parser)

    with mock.patch.object(Parser, "parse_args", stop), pytest.raises(_ParsedError) as stopped:
        cli.main(words)
    return stopped.value.args[0]


def check_without_running(text):
    """Check what can be checked of a listed command: its flags, make targets, extras and scripts."""
    text = text.replace("\\\n", " ")
    for flags in re.findall(r"ppg-mpi ([^&\n]*)", text):
        if flags != "doctor":  # It takes no flags, and has no parser.
            parser_of(shlex.split(flags))
    for target in re.findall(r"^make ([\w-]+)", text):
        assert f"\n{target}:" in (ROOT / "Makefile").read_text(), text
    for extras in re.findall(r"'\.\[(.*?)\]'", text):
        for extra in extras.split(","):
            assert f"\n{extra} = [" in (ROOT / "pyproject.toml").read_text(), text
    modules = re.findall(r"-m (scripts[\w.]+)", text)
    modules += [f"scripts.bench.{name}" for name in re.findall(r"BENCH=(\w+)", text)]
    for module in modules:
        assert (ROOT / f"{module.replace('.', '/')}.py").exists(), text


def run_page(page):
    """Do what the page tells its reader to do, in order, in the current folder."""
    for block in blocks(page):
        if block.file_name:
            Path(block.file_name).write_text(block.text)
        elif block.language in ("sh", "bash"):
            for command in commands(block):
                if not reason_not_to_run(command):
                    run_command(command)
        elif block.language in ("python", "py"):
            program = compile(block.text, page, "exec")
            if not reason_not_to_run(block.text):
                exec(program, {"__name__": "__main__"})
        elif block.language != "text":
            pytest.fail(f"{page} has a block that is neither run nor marked as text:\n{block.text}")


def run_command(command):
    # One rank gives the same result as several, which tests/test_properties.py checks.
    command = re.sub(r"^mpirun -np \d+ ", "", command)
    more = []
    for pattern, flags in MORE_FLAGS.items():
        if re.search(pattern, command):
            more += shlex.split(flags)
    two_seeds = re.sub(r"(seed=0,1)[,\d]*", r"\1", command)
    program, *words = [path for word in shlex.split(two_seeds) for path in _expand(word)]
    if program == "ppg-mpi":
        tiny = TINY_FLAGS.get(words[0], "").split()
        assert cli.main([*words, *tiny, *more]) == 0, command
        for output in re.findall(r"--(?:out|video|record|motion_out) (\S+)", command):
            assert Path(output).stat().st_size > 0, command
    elif program == "cp":
        shutil.copy(*words)
    elif script := re.fullmatch(r"python (?:-m mpi4py )?(\S+\.py)(.*)", command):
        with mock.patch.object(sys, "argv", [script[1], *shlex.split(script[2]), *more]):
            runpy.run_path(script[1], run_name="__main__")
    else:
        pytest.fail(f"The tests cannot run `{command}`. If none could, add it to NOT_RUN with the reason.")


def _expand(word):
    """As in a shell, a pattern that matches nothing stays as it is."""
    return sorted(glob.glob(word)) or [word]
