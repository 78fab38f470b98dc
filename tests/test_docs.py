"""The README and the manual: their commands and programs run, and what they name exists."""

import re
import sys
from pathlib import Path

import pytest

import ppg_mpi
from ppg_mpi import Config, cli
from ppg_mpi.cli.flags import read_flags
from scripts import release, settings_page
from tests import manual
from tests.inline import InlineProcess, start_runs_with
from tests.manual import PAGES
from tests.motion.humanoids import humanoid
from tests.motion.recordings import as_bvh
from tests.support import ROOT

# A command in a sentence or a table. A bare name, such as `ppg-mpi plot`, is only a mention.
INLINE_COMMAND = re.compile(
    r"(mpirun -np \d+|srun|sbatch|make|pip|pytest|minari) |python3? (?!-m ppg_mpi\S*$)|scripts/\S+ "
    r"|ppg-mpi (?!(motion )?\w+$)"
)
FLAGS_OF_OTHER_PROGRAMS = {"--mpi", "--cpus-per-task", "--bind-to", "--no-deps", "--no-build-isolation"}


def write_recording():
    Path("take.bvh").write_text(as_bvh())


def write_robot_and_recording():
    write_recording()
    Path("unitree_g1").mkdir()
    Path("unitree_g1/scene.xml").write_text(humanoid())


def write_published_curves():
    for run in range(2):
        folder = Path(f"results/ppo-easy-all-run{run}")
        folder.mkdir(parents=True)
        for curve in ROOT.glob("docs/curves/benchmark-easy-run0/*.csv"):
            (folder / curve.name).write_text(f"eprewmean,misc/total_timesteps\n1,65536\n{2 + run},131072\n")


# Stand-ins for the files that a page expects its reader to have.
INPUTS = {
    "mimic.md": write_recording,
    "robots.md": write_robot_and_recording,
    "results.md": write_published_curves,
}
# What a page says that its commands print.
OUTPUTS = {
    "simulators.md": r"input +obs/policy:",
    "sweeps.md": "Probability of improvement",
    "tutorial.md": r"(?m)^\[\[.*\]\]$",
}


@pytest.fixture
def project_folder(tmp_path, monkeypatch):
    """An empty working folder, from which the project's files can be reached by their usual paths."""
    for name in ("docs", "ppg_mpi", "scripts"):
        (tmp_path / name).symlink_to(ROOT / name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    start_runs_with(InlineProcess, monkeypatch)
    return tmp_path


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Gimbal lock")
@pytest.mark.parametrize("page", [page for page in PAGES if manual.blocks(page)])
def test_a_pages_commands_and_programs_run(page, project_folder, capsys):
    if page in INPUTS:
        INPUTS[page]()
    manual.run_page(page)
    assert re.search(OUTPUTS.get(page, ""), capsys.readouterr().out)


def listed_commands(page):
    """The page's commands and programs that are not run. Every command outside a block must be one."""
    listed = [code for code in manual.inline_code(page) if INLINE_COMMAND.match(code)]
    unlisted = [command for command in listed if not manual.reason_not_to_run(command)]
    assert unlisted == [], "Move these into a block, where they are run, or add them to NOT_RUN."
    for block in manual.blocks(page):
        texts = manual.commands(block) if block.language in ("sh", "bash") else [block.text]
        listed += filter(manual.reason_not_to_run, texts)
    return listed


@pytest.mark.parametrize("page", PAGES)
def test_the_commands_that_are_not_run_are_listed_and_valid(page):
    for command in listed_commands(page):
        manual.check_without_running(command)


def test_each_reason_not_to_run_is_still_needed():
    listed = [command for page in PAGES for command in listed_commands(page)]
    assert [pattern for pattern in manual.NOT_RUN if not any(re.search(pattern, c) for c in listed)] == []


@pytest.mark.parametrize(
    "text",
    [
        "```sh\ntensorboard --logdir runs\n```",
        "```sh\nppg-mpi plot runs --no_such_flag\n```",
        "```sh\nsrun ppg-mpi train --no_such_flag\n```",
        "```sh\nmake no-such-target\n```",
        "```\nppg-mpi doctor\n```",
        "Run `ppg-mpi eval RUN --json`.",
    ],
)
def test_a_new_command_that_is_wrong_or_unlisted_fails(text, project_folder, monkeypatch):
    page = project_folder / "new.md"
    page.write_text(text)
    monkeypatch.setitem(PAGES, page.name, page)
    with pytest.raises((AssertionError, pytest.fail.Exception)):
        manual.run_page(page.name)
        test_the_commands_that_are_not_run_are_listed_and_valid(page.name)


def test_the_flags_in_sentences_and_tables_exist():
    commands = ["train", "motion convert", "motion play", *(cli.TOOLS.keys() - {"motion", "doctor"})]
    parsers = [manual.parser_of(command.split(), parse=False) for command in commands]
    known = {flag.replace("_", "-") for parser in parsers for flag in parser._option_string_actions}
    unknown = [
        f"{page}: {flag}"
        for page in PAGES
        for code in manual.inline_code(page)
        if not re.match(r"ARGS=|--sbatch=", code)
        for flag in re.findall(r"(?<!\S)--[\w-]+", code)
        if flag.replace("_", "-") not in known | FLAGS_OF_OTHER_PROGRAMS
    ]
    assert unknown == []


def test_the_papers_experiments_are_valid_and_all_differ():
    commands = re.findall(r"`(--preset [^`]*)`", PAGES["from-openai.md"].read_text())
    settings = [read_flags(re.sub(r"\b[NKC]\b", "4", command).split()) for command in commands]
    assert len({Config.from_preset(given.pop("preset"), **given) for given in settings}) == len(commands) > 10


def test_the_settings_page_is_current():
    assert PAGES["settings.md"].read_text() == settings_page.page(), "run: make docs"


def test_the_python_reference_has_every_public_name():
    names = re.findall(r"^::: ppg_mpi\.(.*)", PAGES["reference.md"].read_text(), re.MULTILINE)
    assert sorted(names) == sorted([*ppg_mpi.__all__, "evaluation.policy.Policy"])


def test_the_version_is_that_of_the_changelogs_first_section():
    (version,) = re.findall(r'^version = "(.*)"', (ROOT / "pyproject.toml").read_text(), re.MULTILINE)
    changelog = PAGES["CHANGELOG.md"].read_text()
    assert re.findall(r"^## (.*)", changelog, re.MULTILINE)[0] == version
    assert [commit for commit in release.RELEASES if commit not in changelog] == []


def anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        target = PAGES[page].parent / (name or page)
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


@pytest.mark.parametrize("page", PAGES)
def test_the_files_that_a_page_names_exist(page):
    names = re.findall(r"(?<![\w/.])(?:\w+/)+\w+\.(?:py|sh|c|h)\b", PAGES[page].read_text())
    assert [
        name for name in names if not any((root / name).exists() for root in (ROOT, ROOT / "ppg_mpi"))
    ] == []


def test_every_image_is_shown():
    text = "".join(path.read_text() for path in PAGES.values())
    assert [path.name for path in ROOT.glob("docs/images/*") if f"images/{path.name}" not in text] == []
