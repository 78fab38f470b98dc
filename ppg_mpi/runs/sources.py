"""Weights from whatever a user points at: a run folder, one of its files or checkpoints, or OpenAI's
model.jd.
"""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError
from torch import Tensor

from ppg_mpi.config import Config
from ppg_mpi.config.stored import as_trained
from ppg_mpi.data.randomness import Purpose, small_seed
from ppg_mpi.envs import ActionSpec, ObservationSpec
from ppg_mpi.errors import InputError
from ppg_mpi.models.build import EncoderFunction, build_model
from ppg_mpi.models.phasic import PhasicValueModel
from ppg_mpi.runs import files
from ppg_mpi.runs.checkpoint import MANIFEST, SHARED
from ppg_mpi.runs.folder import UNNAMED_TASK, SavedRun, checkpoints_of, read_run
from ppg_mpi.runs.openai import read_openai_model
from ppg_mpi.runs.trees import read_tree
from ppg_mpi.runs.trust import require_trust
from ppg_mpi.runs.weights import LATEST_FILE, MODEL_FILE, SNAPSHOTS, are_close, read_weights


class Source(NamedTuple):
    file: Path
    folder: Path  # the run's; or the file's own, if that stands alone
    steps: int | None  # that the weights were trained for, if known
    weights: dict[str, Tensor]
    run: SavedRun
    observation: ObservationSpec
    action: ActionSpec


class SavedModel(NamedTuple):
    model: PhasicValueModel
    source: Source

    @property
    def config(self) -> Config:
        return self.source.run.config

    def describe(self) -> str:
        steps = self.source.steps
        when = (
            "an unknown step" if steps is None else f"step {steps:,}" + ", which is UNTRAINED" * (steps == 0)
        )
        return f"{self.source.file}, from {when}"


def load_model(path: Path, encoder: EncoderFunction | None = None, trust: bool = False) -> SavedModel:
    """On the CPU. Needs no MPI and no environment."""
    source = read_source(path)
    if encoder is None and not trust:
        require_trust(source.folder, source.run, ["encoder"])
    config = source.run.config
    seed = small_seed(config.seed or 0, Purpose.WEIGHTS)
    model = build_model(config, source.observation, source.action, encoder=encoder, seed=seed)
    if source.steps is None and are_close(source.weights, model.state_dict()):
        source = source._replace(steps=0)
    try:
        model.load_state_dict(source.weights)
    except RuntimeError as error:
        raise InputError(
            f"{source.file} does not fit the model. Use the run's own encoder and settings. {error}"
        ) from None
    return SavedModel(model, source)


def read_source(path: Path) -> Source:
    """Of a run folder, the newest weights. It imports nothing that the run names."""
    if path.name == SHARED or (path / SHARED).exists():
        return _from_checkpoint(path.parent if path.name == SHARED else path)
    if path.is_file():
        return _from_file(path) if path.suffix == ".safetensors" else _from_openai(path)
    if read_run(path) is None:
        if path.suffix in (".safetensors", ".jd"):
            raise InputError(f"There is no file or run folder {path}. Check the path.")
        why = "it lacks config.json or run.json" if path.is_dir() else "there is no such folder"
        fix = f"Give {path.parent}." if (path.parent / "run.json").exists() else "Check the path."
        raise InputError(f"{path} is not a run folder: {why}. {fix}")
    with suppress(InputError):  # There is none just after a checkpoint.
        return _from_file(path / LATEST_FILE)
    return _from_file(path / MODEL_FILE)


def _from_file(path: Path) -> Source:
    about, weights = read_weights(path)
    folder = path.parent.parent if path.parent.name == SNAPSHOTS else path.parent
    run = read_run(folder)
    if "settings" in about:
        # A file may have been copied into another run's folder.
        own = Config.from_preset(None, **as_trained(about["settings"]))
        if run is None or any(getattr(run.config, name) != getattr(own, name) for name in about["settings"]):
            run = SavedRun(own, {}, [{"env_fn": own.env_name == UNNAMED_TASK}])
    if run is None:
        raise InputError(
            f"{path} needs the config.json and run.json of its run beside it. Give the run's folder."
        )
    specs = ObservationSpec.from_json(about["observation"]), ActionSpec.from_json(about["action"])
    return Source(
        path, folder, about["steps"] if "steps" in about else _steps_of(folder, weights), weights, run, *specs
    )


def _steps_of(folder: Path, weights: dict[str, Tensor]) -> int | None:
    """model.safetensors does not say. The checkpoint that has the same weights does."""
    for path in reversed(checkpoints_of(folder)):
        with suppress(OSError, SafetensorError, ValueError, LookupError, TypeError):
            if are_close((shared := read_tree(path / SHARED))["weights"], weights, 0):
                return _steps_in(shared)
    return None


def _steps_in(shared: dict[str, Any]) -> int:
    return int(shared["stats"].get("Misc/InteractCount", 0))


def _from_checkpoint(folder: Path) -> Source:
    file = folder / SHARED
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        files.check_format(manifest["format"], folder)
        sound = files.checksum(file, lambda: None) == manifest["sha256"][SHARED]
    except (OSError, json.JSONDecodeError, UnicodeError, LookupError, TypeError):
        sound = False
    if not sound:
        raise InputError(f"The checkpoint {folder} is damaged. Give another, or the run's folder.")
    shared, of_run = read_tree(file), read_source(folder.absolute().parent.parent)
    return of_run._replace(file=file, steps=_steps_in(shared), weights=shared["weights"])


def _from_openai(path: Path) -> Source:
    settings, weights = read_openai_model(path)
    run = SavedRun(Config(env_name=UNNAMED_TASK, **settings), {}, [])
    actions = ActionSpec("discrete", (len(weights["policy_head.bias"]),))
    return Source(
        path, path.parent, None, weights, run, ObservationSpec("image", (64, 64, 3), "uint8"), actions
    )
