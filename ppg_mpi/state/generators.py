"""Leaving the global random generators to whoever called us."""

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
    """After the block, the global generators of torch, NumPy and Python are as the caller had them."""
    numpys = np.random.get_state()
    pythons = random.getstate()
    library = sys.modules.get("torch")  # A caller that has not imported torch has no state in it.
    try:
        with library.random.fork_rng(gpus) if library else nullcontext():
            yield
    finally:
        np.random.set_state(numpys)
        random.setstate(pythons)


def global_states(with_torch: bool = True) -> int:
    """A checksum that changes with every draw from the global generators."""
    _, words, *position = np.random.get_state()
    library = sys.modules.get("torch") if with_torch else None
    torchs = library and library.get_rng_state().numpy().tobytes()
    return hash((np.asarray(words).tobytes(), *position, random.getstate(), torchs))
