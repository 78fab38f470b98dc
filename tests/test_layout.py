"""Imports point down the layers, and each line makes one assignment."""

import ast

import pytest

from tests.support import ROOT

LAYERS = ["cli", "motion", "sweeps", "job", "watch", "plots", "evaluation", "runs", "training", "data"]
LAYERS += ["machine", "models", "config"]
# These know nothing of PPG. Of each other, they know only the kernels and state.
FOUNDATIONS = {
    "ops": {"kernels"},
    "envs": {"state", "kernels"},
    "state": set(),
    "parallel": {"kernels"},
    "kernels": set(),
}
FOLDERS = sorted(path.parent.name for path in ROOT.glob("ppg_mpi/*/__init__.py"))


def imported_folders(folder):
    found = set()
    for path in (ROOT / "ppg_mpi" / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not getattr(node, "level", 0), f"{path} has a relative import"
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                names = [f"{prefix}{alias.name}." for alias in node.names]
                found |= {name.split(".")[1] for name in names if name.startswith("ppg_mpi.")}
    return found - {folder, "errors", "csv_files"}


@pytest.mark.parametrize("folder", FOLDERS)
def test_imports_point_down(folder):
    allowed = (
        FOUNDATIONS[folder] if folder in FOUNDATIONS else {*LAYERS[LAYERS.index(folder) :], *FOUNDATIONS}
    )
    assert imported_folders(folder) - allowed == set()


def is_several_assignments(node):
    """`a, b = x, y` is, unless the right side reads a target, as a swap does."""
    if not (isinstance(node, ast.Assign) and isinstance(node.value, ast.Tuple)):
        return False
    if not isinstance(node.targets[0], ast.Tuple) or any(isinstance(x, ast.Starred) for x in node.value.elts):
        return False
    read = {ast.unparse(part) for part in ast.walk(node.value) if isinstance(part, ast.expr)}
    return not read & set(map(ast.unparse, node.targets[0].elts))


def test_each_line_makes_one_assignment():
    found = [
        f"{path.relative_to(ROOT)}:{node.lineno}"
        for path in ROOT.glob("ppg_mpi/**/*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if is_several_assignments(node)
    ]
    assert found == []
