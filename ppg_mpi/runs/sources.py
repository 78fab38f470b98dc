"""Weights from whatever a user points at: a run folder, one of its files or checkpoints, or OpenAI's
model.jd.
"""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from ppg_mpi.config import Config
from ppg_mpi.config.stored import changed_settings
from ppg_mpi.data.randomness import Purpose, small_seed
from ppg_mpi.envs import ActionSpec, ObservationSpec
from ppg_mpi.envs.identity import Identity
from ppg_mpi.envs.task import UNNAMED, stored_identity
from ppg_mpi.envs.wrapper_state import WrapperState
from ppg_mpi.errors import InputError
from ppg_mpi.models.build import EncoderFunction, build_model
from ppg_mpi.models.phasic import PhasicValueModel
from ppg_mpi.runs import files, migration
from ppg_mpi.runs.checkpoint import MANIFEST, SHARED, read_checkpoint
from ppg_mpi.runs.folder import SavedRun, read_run
from ppg_mpi.runs.openai import read_openai_model
from ppg_mpi.runs.trust import require_trust
from ppg_mpi.runs.weights import LATEST_FILE, MODEL_FILE, WRAPPERS, are_close, read_weights, run_folder_of


class Source(NamedTuple):
    file: Path
    folder: Path  # the run's; or the file's own, if that stands alone
    steps: int | None  # that the weights were trained for, if known
    weights: dict[str, Tensor]
    run: SavedRun
    observation: ObservationSpec
    action: ActionSpec
    finished: bool = False  # whether the run had reached its goal with these weights
    wrappers: WrapperState | None = None
    normalizer_steps: float | None = None  # the weight of the normaliser's statistics, if known

    @property
    def is_openais(self) -> bool:
        return self.file.suffix != ".safetensors"


class SavedModel(NamedTuple):
    model: PhasicValueModel
    source: Source

    @property
    def config(self) -> Config:
        return self.source.run.config

    def describe(self) -> str:
        steps = self.source.steps
        when = "an unknown step" if steps is None else f"step {steps:,}"
        if steps == 0 and not self.config.init_from:
            is_cloned = self.config.demonstrations and self.source.finished
            when += ", after cloning" if is_cloned else ", which is UNTRAINED"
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
    folder = run_folder_of(path)
    beside = read_run(folder)
    about, weights = read_weights(path)
    run = _run_of(about, beside)
    steps = about["steps"]
    finished = about.get("finished", False)  # Only model.safetensors says.
    specs = ObservationSpec.from_json(about["observation"]), ActionSpec.from_json(about["action"])
    finished = finished or (steps or 0) >= max(run.config.interacts_total, 1)
    return Source(
        path,
        folder,
        steps,
        weights,
        run,
        *specs,
        finished,
        about.get(WRAPPERS),
        about.get("normalizer_steps"),
    )


def _run_of(about: dict[str, Any], beside: SavedRun | None) -> SavedRun:
    """The run `beside` a file, unless the file says that it was copied there from another."""
    config = Config.from_preset(None, **about["settings"])
    own = SavedRun(config, {}, [], stored_identity(vars(config), about["task"]))
    if beside is None or changed_settings(vars(config), vars(beside.config)):
        return own
    return own if beside.task.changes_since(own.task) else beside


def steps_in(shared: dict[str, Any]) -> int:
    """The steps that a checkpoint's shared state was trained for."""
    return int(shared["stats"].get("Misc/InteractCount", 0))


def normalizer_steps_in(shared: dict[str, Any]) -> float:
    return shared["phases"]["policy"]["obs_moments"]["count"]


def _from_checkpoint(folder: Path) -> Source:
    file = folder / SHARED
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        migration.check_format(manifest["format"], folder)
        sound = files.checksum(file, lambda: None) == manifest["sha256"][SHARED]
    except (OSError, json.JSONDecodeError, UnicodeError, LookupError, TypeError):
        sound = False
    if not sound:
        raise InputError(f"The checkpoint {folder} is damaged. Give another, or the run's folder.")
    shared = read_checkpoint(folder, workers=[], warn=lambda text: None)["shared"]
    of_run = read_source(folder.absolute().parent.parent)
    if _run_of(shared, of_run.run) is not of_run.run:
        raise InputError(f"The checkpoint {folder} is of another run than the folder around it. Put it back.")
    steps = steps_in(shared)
    finished = of_run.finished and steps == of_run.steps
    return of_run._replace(
        file=file,
        steps=steps,
        weights=shared["weights"],
        finished=finished,
        wrappers=shared.get("wrappers"),
        normalizer_steps=normalizer_steps_in(shared),
    )


def _from_openai(path: Path) -> Source:
    settings, weights = read_openai_model(path)
    config = Config(env_name=UNNAMED, **settings)
    run = SavedRun(config, {}, [], Identity(maker="", given_as="env_fn", arguments={}))
    actions = ActionSpec("discrete", (len(weights["policy_head.bias"]),))
    return Source(
        path, path.parent, None, weights, run, ObservationSpec("image", (64, 64, 3), "uint8"), actions
    )
