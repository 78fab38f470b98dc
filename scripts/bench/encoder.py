"""The fused encoder beside the best that torch can do with the same network, on one core."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ppg_mpi.machine.runtime import FUSED_FRAMES
from ppg_mpi.models.impala import ImpalaEncoder
from scripts.bench.common import alternate, report, timed

TRAINING_FRAMES = 192
MICRO_BATCHES = (8, 16, 32, 64)
COMPILED_MICRO_BATCHES = (8, 64)  # Each size costs a compilation.
ROUNDS = 9

Encoder = Callable[[torch.Tensor], torch.Tensor]


def train(encoder: Encoder, frames: torch.Tensor, micro_batch: int) -> None:
    for some in frames.split(micro_batch):
        encoder(some).square().sum().backward()


@torch.no_grad()
def infer(encoder: Encoder, frames: torch.Tensor, micro_batch: int) -> None:
    for some in frames.split(micro_batch):
        encoder(some)


def encoders() -> tuple[Encoder, Encoder, Encoder]:
    """Fused, eager and compiled, with equal weights."""
    fused = ImpalaEncoder(kernel="fused")
    for parameter in fused.parameters():
        parameter.data += 1e-3 * torch.randn_like(parameter)  # As after an update: no bias is zero.
    eager = copy.deepcopy(fused).to(memory_format=torch.channels_last)
    eager.kernel = "torch"
    return fused, eager, torch.compile(copy.deepcopy(eager), dynamic=False)


def compare(
    name: str, work: Callable[..., None], count: int, target: float, models: tuple[Encoder, ...]
) -> dict[str, Any]:
    fused, eager, compiled = models
    frames = torch.randint(256, (count, 64, 64, 3), dtype=torch.uint8)
    ways = {"fused": (fused, FUSED_FRAMES)}
    ways |= {f"torch eager, {size} at a time": (eager, size) for size in MICRO_BATCHES if size <= count}
    ways |= {
        f"torch.compile, {size} at a time": (compiled, size)
        for size in COMPILED_MICRO_BATCHES
        if size <= count
    }
    repeats = TRAINING_FRAMES // count
    sides = {
        way: partial(timed, partial(work, model, frames, size), repeats)
        for way, (model, size) in ways.items()
    }
    alternate(sides, 2)  # Compiles, and lets the allocator settle.
    seconds = alternate(sides, ROUNDS)
    ours = seconds.pop("fused")
    best = min(seconds, key=seconds.__getitem__)
    return {
        "work": name,
        "against": f"the best torch ({best})",
        "unit": "frames/s",
        "ours": count / ours,
        "theirs": count / seconds[best],
        "speedup": seconds[best] / ours,
        "target": target,
        "peak_mb": None,
    }


def measure() -> list[dict[str, Any]]:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    models = encoders()
    return [
        compare("encoder forward and backward, one core", train, TRAINING_FRAMES, 3.0, models),
        compare("encoder forward, 8 frames", infer, 8, 2.5, models),
        compare("encoder forward, 64 frames", infer, 64, 2.5, models),
    ]


if __name__ == "__main__":
    report(measure)
