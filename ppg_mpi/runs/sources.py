"""Loads weights from a run folder, from one of its files or checkpoints, or from OpenAI's model.jd."""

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
    """Stored weights, with what is known about the run that trained them.

    Attributes:
        file: The file that holds the weights.
        folder: The run folder, or the file's own folder if the file is not in a run.
        steps: The number of environment steps that the weights were trained for, if known.
        weights: The model's state dict.
        run: The run's settings and task.
        observation: The observations that the model was trained on.
        action: The actions that the model was trained on.
        finished: Whether these are the weights with which the run finished.
        wrappers: The state of the environment's wrappers, if the policy depends on any.
        normalizer_steps: The sample count behind the observation normaliser's statistics, if known.
    """

    file: Path
    folder: Path
    steps: int | None
    weights: dict[str, Tensor]
    run: SavedRun
    observation: ObservationSpec
    action: ActionSpec
    finished: bool = False
    wrappers: WrapperState | None = None
    normalizer_steps: float | None = None

    @property
    def is_openais(self) -> bool:
        """Whether the file is a model.jd of OpenAI's implementation."""
        return self.file.suffix != ".safetensors"


class SavedModel(NamedTuple):
    """A model with its stored weights loaded, and the source of those weights."""

    model: PhasicValueModel
    source: Source

    @property
    def config(self) -> Config:
        """The settings of the run that trained the model."""
        return self.source.run.config

    def describe(self) -> str:
        """Say which file the weights came from and how far they were trained, for messages."""
        steps = self.source.steps
        when = "an unknown step" if steps is None else f"step {steps:,}"
        if steps == 0 and not self.config.init_from:
            is_cloned = self.config.demonstrations and self.source.finished
            when += ", after cloning" if is_cloned else ", which is UNTRAINED"
        return f"{self.source.file}, from {when}"


def load_model(path: Path, encoder: EncoderFunction | None = None, trust: bool = False) -> SavedModel:
    """Build a stored model on the CPU and load its weights. This needs neither MPI nor an environment.

    Args:
        path: Anything that `read_source` accepts.
        encoder: A function that builds the encoder, in place of the one that the run names.
        trust: Whether to import the run's encoder even if this user has never trained with it.
    """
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
    """Read weights without importing any code that their run names.

    `path` is a run folder, which gives its newest weights, or a weights file, a checkpoint, or OpenAI's
    model.jd.
    """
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
    with suppress(InputError):  # Try latest.safetensors first. It does not exist just after a checkpoint.
        return _from_file(path / LATEST_FILE)
    return _from_file(path / MODEL_FILE)


def _from_file(path: Path) -> Source:
    folder = run_folder_of(path)
    beside = read_run(folder)
    about, weights = read_weights(path)
    run = _run_of(about, beside)
    steps = about["steps"]
    finished = about.get("finished", False)  # Only model.safetensors records whether training finished.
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
    """Return the run that a weights file belongs to.

    That is `beside`, the run in the file's folder, unless the file's header `about` describes a different
    run.
    """
    config = Config.from_preset(None, **about["settings"])
    own = SavedRun(config, {}, [], stored_identity(vars(config), about["task"]))
    if beside is None or changed_settings(vars(config), vars(beside.config)):
        return own
    return own if beside.task.changes_since(own.task) else beside


def steps_in(shared: dict[str, Any]) -> int:
    """Return the number of environment steps recorded in a checkpoint's shared state."""
    return int(shared["stats"].get("Misc/InteractCount", 0))


def normalizer_steps_in(shared: dict[str, Any]) -> float:
    """Return the observation normaliser's sample count in a checkpoint's shared state."""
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
        raise InputError(f"The checkpoint {folder} is damaged. Give another checkpoint, or the run's folder.")
    shared = read_checkpoint(folder, workers=[], warn=lambda text: None)["shared"]
    of_run = read_source(folder.absolute().parent.parent)
    if _run_of(shared, of_run.run) is not of_run.run:
        raise InputError(
            f"The checkpoint {folder} is of another run than the folder around it. Put it back in its own "
            "run's folder."
        )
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
