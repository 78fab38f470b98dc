"""Imports point down the layers, and those of earlier releases keep working."""

import ast
import importlib
import pickle

import pytest

from ppg_mpi import Config, _moved
from tests.support import ROOT

LAYERS = ["cli", "job", "plots", "evaluation", "runs", "training", "data", "machine", "models", "config"]
# These know nothing of PPG. Of each other, they know only the kernels.
FOUNDATIONS = {"ops": {"kernels"}, "envs": set(), "parallel": {"kernels"}, "kernels": set()}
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
    return found - {folder, "errors"}


@pytest.mark.parametrize("folder", FOLDERS)
def test_imports_point_down(folder):
    allowed = (
        FOUNDATIONS[folder] if folder in FOUNDATIONS else {*LAYERS[LAYERS.index(folder) :], *FOUNDATIONS}
    )
    assert imported_folders(folder) - allowed == set()


@pytest.mark.parametrize("module", _moved.MOVED)
def test_a_moved_module_has_its_contents(module):
    assert any(not name.startswith("_") for name in vars(importlib.import_module(module)))


def test_released_imports_and_pickles():
    from ppg_mpi.flags import read_config_file, read_flags, show
    from ppg_mpi.presets import PRESETS
    from ppg_mpi.runs.policy import load_policy

    from ppg_mpi.cli import main
    from ppg_mpi.parallel.solver import NonFiniteGradientError
    from ppg_mpi.train import train_fn

    assert all(map(callable, [main, read_config_file, show, NonFiniteGradientError, load_policy, train_fn]))
    assert read_flags(["--preset", "ppo"])["preset"] in PRESETS
    assert pickle.loads(b"cppg_mpi.config\nConfig\n.") is Config
