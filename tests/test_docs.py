import re

import pytest

from ppg_mpi import Config
from ppg_mpi.cli.flags import read_flags
from scripts import settings_page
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
