"""Helpers for the global random generators of torch, NumPy and Python."""

import random
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import torch


@contextmanager
def borrowed_generators(gpus: "Sequence[torch.device]" = ()) -> Iterator[None]:
    """Restore the global generators of torch (CPU and `gpus`), NumPy and Python after the block."""
    numpy_state = np.random.get_state()
    python_state = random.getstate()
    # Do not import torch just for this: if it is not loaded, it has no random state to preserve.
    library = sys.modules.get("torch")
    try:
        with library.random.fork_rng(gpus) if library else nullcontext():
            yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)


def global_states(with_torch: bool = True) -> int:
    """Return a checksum that changes with every draw from the global CPU generators."""
    _, words, *position = np.random.get_state()
    library = sys.modules.get("torch") if with_torch else None
    torch_state = library.get_rng_state().numpy().tobytes() if library else None
    return hash((np.asarray(words).tobytes(), *position, random.getstate(), torch_state))
