"""Modules that a release had elsewhere stay importable, for old scripts and old pickles."""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

MOVED = {
    f"ppg_mpi.{old}": [f"ppg_mpi.{home}" for home in homes.split()]
    for old, homes in {
        "doctor": "cli.doctor",
        "envs.specs": "envs.actions envs.observations",
        "flags": "cli.flags config.files",
        "invariance": "config.invariance",
        "presets": "config.presets",
        "values": "config.values",
        "runs.eval_command": "cli.eval",
        "runs.evaluate": "evaluation.episodes",
        "runs.job": "job.job",
        "runs.plot_command": "cli.plot",
        "runs.plot_csv": "plots.columns",
        "runs.plot_figure": "plots.figure",
        "runs.plot_runs": "plots.groups",
        "runs.plot_scores": "plots.scores",
        "runs.plot_table": "plots.table",
        "runs.policy": "evaluation.policy",
        "runs.progress": "job.progress",
        "runs.recorder": "job.recorder",
        "runs.resume": "job.resume",
        "runs.summary": "job.summary",
        "runs.video": "evaluation.video",
        "training.agreement": "config.setup",
        "training.aux_store": "data.aux_store",
        "training.episodes": "data.episodes",
        "training.learner": "training.stage",
        "training.memory": "machine.memory",
        "training.randomness": "data.randomness",
        "training.rollout": "data.batch",
        "training.runtime": "machine.runtime",
        "training.stopwatch": "machine.stopwatch",
        "training.trainer": "training.loop job.trainer",
        "training.worker": "data.worker",
    }.items()
}


class _OldNames(MetaPathFinder, Loader):
    """Makes a module under the old name, and fills it with the contents of the new ones."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        for home in MOVED[module.__name__]:
            contents = vars(importlib.import_module(home))
            vars(module).update({name: contents[name] for name in contents if not name.startswith("__")})


def install() -> None:
    sys.meta_path.insert(0, _OldNames())
