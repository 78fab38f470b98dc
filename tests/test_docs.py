import re
import shlex

import pytest

from ppg_mpi import Config, cli
from ppg_mpi.cli.flags import read_flags
from scripts import settings_page
from tests.inline import InlineProcess, start_runs_with
from tests.support import ROOT

PAGES = {path.name: path for path in [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]}
# An example that needs an outside service is fenced as `py`, and is not run.
EXAMPLES = {
    f"{name}-{number}": code
    for name, path in PAGES.items()
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", path.read_text(), re.DOTALL))
}


def test_the_settings_page_is_current():
    assert PAGES["settings.md"].read_text() == settings_page.page(), "run: make docs"


@pytest.mark.parametrize("example", EXAMPLES)
@pytest.mark.slow
def test_python_example_runs(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(EXAMPLES[example], {"__name__": "__main__"})


def test_the_papers_experiments_are_valid_and_all_differ():
    commands = re.findall(r"`(--preset [^`]*)`", PAGES["from-openai.md"].read_text())
    settings = [read_flags(re.sub(r"\b[NKC]\b", "4", command).split()) for command in commands]
    assert len({Config.from_preset(given.pop("preset"), **given) for given in settings}) == len(commands) > 10


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", PAGES[page].read_text())
    assert [target for target in targets if not (PAGES[page].parent / target).exists()] == []


@pytest.mark.parametrize("page", PAGES)
def test_the_files_that_a_page_names_exist(page):
    names = re.findall(r"\b(?:tests|scripts|ppg_mpi)/[\w/]+\.(?:py|sh|c|h)\b", PAGES[page].read_text())
    assert [name for name in names if not (ROOT / name).exists()] == []


@pytest.mark.slow
def test_the_tutorial_runs_at_a_small_size(tmp_path, monkeypatch, capsys):
    text = PAGES["tutorial.md"].read_text()
    environment, deployment = re.findall(r"```py\n(.*?)```", text, re.DOTALL)
    (tmp_path / "reach.py").write_text(environment)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    start_runs_with(InlineProcess, monkeypatch)
    commands = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)).replace("\\\n", "")
    for full, small in {
        "seed=0,1,2": "seed=0,1",
        r"--interacts_total \w+": "--interacts_total 1 --num_envs 2 --nstep 64",
        "episodes 32": "episodes 2",
        r"--trials .* --final_seeds \d+": "--trials 1 --final_seeds 2",
    }.items():
        commands = re.sub(full, small, commands)
    for command in commands.splitlines():
        assert cli.main(shlex.split(command)[1:]) == 0, command
    assert "Probability of improvement" in capsys.readouterr().out
    made = ("health.png", "curves.png", "best.mp4", "policy.onnx")
    assert all((tmp_path / name).stat().st_size > 1000 for name in made)
    exec(deployment, {})
    assert capsys.readouterr().out.startswith("[[")
