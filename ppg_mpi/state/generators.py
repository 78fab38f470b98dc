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
