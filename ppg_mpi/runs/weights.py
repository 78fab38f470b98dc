"""model.safetensors: the latest weights, with the spaces that they were trained on."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor

from ppg_mpi.config import Config
from ppg_mpi.envs import ActionSpec, ObservationSpec
from ppg_mpi.errors import InputError
from ppg_mpi.models.build import EncoderFunction, build_model
from ppg_mpi.models.phasic import PhasicValueModel
from ppg_mpi.runs import files
from ppg_mpi.runs.folder import SavedRun, read_run
from ppg_mpi.runs.trust import require_trust

MODEL_FILE = "model.safetensors"


class SavedModel(NamedTuple):
    model: PhasicValueModel
    run: SavedRun
    observation_spec: ObservationSpec
    action_spec: ActionSpec

    @property
    def config(self) -> Config:
        return self.run.config


def save_weights(folder: Path, weights: dict[str, Tensor], obs: ObservationSpec, action: ActionSpec) -> None:
    # One entry, since the library writes several in a random order, and equal runs should give equal files.
    about = {"format": files.FORMAT_VERSION, "observation": obs.to_json(), "action": action.to_json()}
    arrays = {name: tensor.cpu().numpy() for name, tensor in weights.items()}
    with files.replacing(folder / MODEL_FILE) as temporary:
        files.write_arrays(temporary, arrays, {"ppg_mpi": json.dumps(about)})


def holds_weights(folder: Path, weights: dict[str, Tensor]) -> bool:
    """Whether the saved weights are these, but for another CPU's rounding."""
    _, saved = _read(folder / MODEL_FILE)
    return saved.keys() == weights.keys() and all(
        saved[name].shape == ours.shape and saved[name].allclose(ours.cpu(), atol=1e-6)
        for name, ours in weights.items()
    )


def load_model(folder: Path, encoder: EncoderFunction | None = None, trust: bool = False) -> SavedModel:
    """A run's model on the CPU. Needs no MPI and no environment."""
    run, path = read_run(folder), folder / MODEL_FILE
    if run is None:
        why = "it lacks config.json or run.json" if folder.is_dir() else "there is no such folder"
        fix = f"Give {folder.parent}." if (folder.parent / "run.json").exists() else "Check the path."
        raise InputError(f"{folder} is not a run folder: {why}. {fix}")
    if encoder is None and not trust:
        require_trust(folder, run, ["encoder"])
    about, weights = _read(path)
    observation, action = (
        ObservationSpec.from_json(about["observation"]),
        ActionSpec.from_json(about["action"]),
    )
    model = build_model(run.config, observation, action, encoder=encoder)
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise InputError(
            f"{path} does not fit the model. Use the run's own encoder and settings. {error}"
        ) from None
    return SavedModel(model, run, observation, action)


def _read(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    try:
        with safe_open(path, "pt") as file:
            about = json.loads((file.metadata() or {})["ppg_mpi"])
            weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (it is no dict)
    except (OSError, SafetensorError, KeyError) as error:
        raise InputError(f"Cannot read {path} ({error}). --resume restores it from a checkpoint.") from None
    files.check_format(about["format"], path)
    return about, weights
