"""A run's weights files, each of which also records the spaces that its weights were trained on."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from msgspec import msgpack
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ppg_mpi.envs import ActionSpec, ObservationSpec
from ppg_mpi.envs.wrapper_state import WrapperState
from ppg_mpi.errors import InputError
from ppg_mpi.runs import files, migration

MODEL_FILE = "model.safetensors"  # The file with the model's weights at the newest checkpoint.
# The file with weights newer than the newest checkpoint's. It exists only between checkpoints.
LATEST_FILE = "latest.safetensors"
BEST_FILE = "best.safetensors"
SNAPSHOTS = "snapshots"
# The name of the array, in a weights file, that holds the state of the environment's wrappers.
WRAPPERS = "wrappers"


def save_weights(
    path: Path,
    weights: dict[str, Tensor],
    obs: ObservationSpec,
    action: ActionSpec,
    wrappers: WrapperState | None = None,
    **more: Any,
) -> None:
    """Write a weights file atomically.

    Args:
        path: The file to write.
        weights: The model's state dict.
        obs: The observations that the model was trained on.
        action: The actions that the model was trained on.
        wrappers: The state of the environment's wrappers, if the policy depends on any.
        more: Further JSON values for the file's header.
    """
    # Write the header as one metadata entry: safetensors orders several at random, and identical runs should
    # give identical files.
    about = {
        "format": migration.FORMAT_VERSION,
        "observation": obs.to_json(),
        "action": action.to_json(),
        **more,
    }
    arrays = {name: tensor.cpu().numpy() for name, tensor in weights.items()}
    # Store the environment wrappers' state as an array, because a safetensors header has a size limit.
    if wrappers:
        arrays[WRAPPERS] = np.frombuffer(msgpack.encode(wrappers), np.uint8)
    with files.replacing(path) as temporary:
        files.write_arrays(temporary, arrays, {"ppg_mpi": json.dumps(about)})


def read_weights(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return a weights file's header, migrated to the current format, and its weights."""
    try:
        with safe_open(path, "numpy") as file:
            about = json.loads((file.metadata() or {})["ppg_mpi"])
            version = about["format"]
            weights = {name: torch.tensor(file.get_tensor(name)) for name in file.keys()}  # noqa: SIM118 (not a dict)
    except (OSError, SafetensorError, KeyError, TypeError, json.JSONDecodeError) as error:
        fix = (
            "--resume restores it from a checkpoint."
            if path.name == MODEL_FILE
            else "Give a file that a run wrote."
        )
        raise InputError(f"Cannot read {path} ({error}). {fix}") from None
    migration.check_format(version, path)
    if WRAPPERS in weights:
        about[WRAPPERS] = msgpack.decode(weights.pop(WRAPPERS).numpy().tobytes())
    return migration.weights(run_folder_of(path), about, weights), weights


def run_folder_of(path: Path) -> Path:
    """Return the run folder of a weights file, assuming that the file has not been copied out of its run."""
    return path.parent.parent if path.parent.name == SNAPSHOTS else path.parent


def are_close(first: dict[str, Tensor], second: dict[str, Tensor], tolerance: float = 1e-6) -> bool:
    """Whether two state dicts are nearly equal.

    The default tolerance allows only for another CPU's rounding.
    """
    return first.keys() == second.keys() and all(
        first[name].shape == other.shape
        and first[name].allclose(other.cpu(), rtol=10 * tolerance, atol=tolerance)
        for name, other in second.items()
    )
