"""Stores nested state in a safetensors file, so that loading it needs no pickle."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, SupportsBytes

import numpy as np
import torch
from safetensors import safe_open

from ppg_mpi.runs.files import write_arrays


def write_tree(path: Path, tree: Any) -> None:
    """Save nested dicts and lists as safetensors: the arrays as tensors, the rest as JSON in its header."""
    arrays: dict[str, np.ndarray] = {}

    def set_aside(leaf: Any) -> Any:
        if isinstance(leaf, np.generic):
            return leaf.item()
        # A bfloat16 tensor needs its own encoding, because NumPy has no such dtype.
        if isinstance(leaf, torch.Tensor) and leaf.dtype == torch.bfloat16:
            kind = "bfloat16"
            array = leaf.detach().cpu().view(torch.int16).numpy()
        elif isinstance(leaf, torch.Tensor):
            kind = "tensor"
            array = leaf.detach().cpu().numpy()
        elif isinstance(leaf, np.ndarray):
            kind = "array"
            array = leaf
        elif isinstance(leaf, bytes | SupportsBytes):
            kind = "bytes"
            array = np.frombuffer(bytes(leaf), np.uint8)
        else:
            raise TypeError(
                f"A {type(leaf).__name__} cannot be saved. Convert it to a tensor, an array, bytes or a JSON "
                "value."
            )
        name = str(len(arrays))
        arrays[name] = array
        return {"$kind": kind, "$name": name}

    skeleton = json.dumps(tree, default=set_aside)
    write_arrays(path, arrays, {"tree": skeleton})


def read_tree(path: Path) -> Any:
    """Load what `write_tree` saved. Tensors are on the CPU, and tuples have become lists."""
    restore: dict[str, Callable[[np.ndarray], Any]] = {
        "tensor": torch.tensor,
        "bfloat16": lambda bits: torch.tensor(bits).view(torch.bfloat16),
        "bytes": np.ndarray.tobytes,
        "array": np.asarray,
    }
    with safe_open(path, "numpy") as file:

        def put_back(node: dict[str, Any]) -> Any:
            return restore[node["$kind"]](file.get_tensor(node["$name"])) if "$kind" in node else node

        return json.loads(file.metadata()["tree"], object_hook=put_back)
