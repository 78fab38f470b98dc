"""A release runs this. It trains every case into runs/CASE/whole, and copies the run at each kind of stop."""

import importlib
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from cases import COMMANDS, cases

import ppg_mpi


def module(*homes: str) -> Any:
    """The first of these that the release has."""
    root = Path(ppg_mpi.__file__).parent
    home = next(home for home in homes if (root / f"{home.replace('.', '/')}.py").exists())
    return importlib.import_module(f"ppg_mpi.{home}")


def coming_phase(trainer: Any) -> str | None:
    if hasattr(trainer, "phase"):
        return trainer.phase.name if trainer.phase and trainer.phase.resumable else None
    return "auxiliary" if trainer.aux_phase_due else None


def copy_at_stops(recorder: Any) -> bool:
    """Takes the place of `checkpoint_due`, which a job asks wherever a signal could have stopped it."""
    trainer = recorder._trainer
    phase = coming_phase(trainer)
    if phase is None:
        stop = "between iterations"
    else:
        stop = f"inside {phase}" if phase == getattr(recorder, "last_phase", None) else f"before {phase}"
    recorder.last_phase = phase
    copy = recorder.path.with_name(stop)
    if trainer.iteration and not copy.exists():
        recorder.save(trainer.state_dict())
        shutil.copytree(recorder.path, copy)
        for older in sorted(copy.glob("checkpoints/*"))[:-1]:
            shutil.rmtree(older)
    return False


def main() -> None:
    module("job.recorder", "runs.recorder").Recorder.checkpoint_due = copy_at_stops
    for name, settings in cases(module("config.presets", "presets").PRESETS).items():
        if not Path("runs", name).exists():
            shutil.rmtree("unfinished", ignore_errors=True)
            ppg_mpi.train_fn(**settings, log_dir="unfinished/whole")
            Path("runs").mkdir(exist_ok=True)
            Path("unfinished").rename(Path("runs", name))
    for name, (flags, _) in COMMANDS.items():
        has_command = Path(ppg_mpi.__file__).with_name("cli").joinpath(f"{name}.py").exists()
        if has_command and not Path(name).exists():
            shutil.rmtree("unfinished", ignore_errors=True)
            subprocess.run([sys.executable, "-m", "ppg_mpi", name, "unfinished", *flags], check=True)
            Path("unfinished").rename(name)


if __name__ == "__main__":
    main()
