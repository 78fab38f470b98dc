"""A run's files of weights, each with the spaces that they were trained on."""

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

MODEL_FILE = "model.safetensors"  # as of the newest checkpoint
LATEST_FILE = "latest.safetensors"  # newer than that; it exists only between checkpoints
BEST_FILE = "best.safetensors"
SNAPSHOTS = "snapshots"
WRAPPERS = "wrappers"  # an entry beside the weights, with the state of envs/wrapper_state.py


def save_weights(
    path: Path,
    weights: dict[str, Tensor],
    obs: ObservationSpec,
    action: ActionSpec,
    wrappers: WrapperState | None = None,
    **more: Any,
) -> None:
    # One entry, since the library writes several in a random order, and equal runs should give equal files.
    about = {
        "format": migration.FORMAT_VERSION,
        "observation": obs.to_json(),
        "action": action.to_json(),
        **more,
    }
    arrays = {name: tensor.cpu().numpy() for name, tensor in weights.items()}
    if wrappers:  # Not in the header, whose size is limited.
        arrays[WRAPPERS] = np.frombuffer(msgpack.encode(wrappers), np.uint8)
    with files.replacing(path) as temporary:
        files.write_arrays(temporary, arrays, {"ppg_mpi": json.dumps(about)})


def read_weights(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """What the file says about its weights, and those."""
    try:
        with safe_open(path, "numpy") as file:
            about = json.loads((file.metadata() or {})["ppg_mpi"])
            weights = {name: torch.tensor(file.get_tensor(name)) for name in file.keys()}  # noqa: SIM118 (it is no dict)
    except (OSError, SafetensorError, KeyError) as error:
        fix = (
            "--resume restores it from a checkpoint."
            if path.name == MODEL_FILE
            else "Give a file that a run wrote."
        )
        raise InputError(f"Cannot read {path} ({error}). {fix}") from None
    migration.check_format(about["format"], path)
    if WRAPPERS in weights:
        about[WRAPPERS] = msgpack.decode(weights.pop(WRAPPERS).numpy().tobytes())
    return migration.weights(run_folder_of(path), about, weights), weights


def run_folder_of(path: Path) -> Path:
    """Where the run of a file of weights is, unless the file has been copied away from it."""
    return path.parent.parent if path.parent.name == SNAPSHOTS else path.parent


def are_close(first: dict[str, Tensor], second: dict[str, Tensor], tolerance: float = 1e-6) -> bool:
    """By default, whether they are the same weights but for another CPU's rounding."""
    return first.keys() == second.keys() and all(
        first[name].shape == other.shape
        and first[name].allclose(other.cpu(), rtol=10 * tolerance, atol=tolerance)
        for name, other in second.items()
    )
