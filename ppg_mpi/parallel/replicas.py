"""Compares and synchronises the ranks' copies of a model. All ranks must call each function together."""

import hashlib
import io
import itertools
from collections import Counter

import torch
from torch import Tensor, nn

from ppg_mpi.errors import InputError
from ppg_mpi.parallel.world import World


def require_same_layout(model: nn.Module, trained: list[str], settings: str, world: World) -> None:
    """Raise InputError unless all ranks have the same tensor names, shapes, dtypes and solver settings.

    Args:
        model: This rank's model.
        trained: The names of the parameters that are trained.
        settings: The solver's settings as text.
        world: The ranks to compare.
    """
    is_trained = set(trained)
    layout = [
        f"{name} of shape {tuple(tensor.shape)}, {tensor.dtype}{', trained' if name in is_trained else ''}"
        for name, tensor in _tensors(model).items()
    ]
    layouts = world.allgather([settings, *layout])
    for rank, other in enumerate(layouts):
        for ours, theirs in itertools.zip_longest(layouts[0], other, fillvalue="nothing more"):
            if ours != theirs:
                raise InputError(
                    f"The ranks' models or solvers differ: rank 0 has {ours}, but rank {rank} has {theirs}. "
                    "Build them in the same way on every rank."
                )


def first_difference(model: nn.Module, world: World) -> str | None:
    """Describe which ranks' weights differ from the majority's. Return None if all are bit-identical."""
    if world.size == 1:
        return None
    weights = dict(model.named_parameters())
    hashes = world.allgather(tuple(_hash(weight) for weight in weights.values()))
    [(usual, _)] = Counter(hashes).most_common(1)
    odd = [rank for rank, own in enumerate(hashes) if own != usual]
    if not odd:
        return None
    name = next(name for name, *found in zip(weights, *hashes, strict=False) if len(set(found)) > 1)
    ranks = ", ".join(f"rank {rank}" for rank in odd)
    return f"the weights of {ranks} differ from those of rank {hashes.index(usual)}, first in {name}"


def copy_from_first_rank(model: nn.Module, optimizer: torch.optim.Optimizer, world: World) -> None:
    """Give every rank the weights, buffers and optimiser state of rank 0."""
    if world.size == 1:
        return
    tensors = list(_tensors(model).values())
    # The weights are sent in torch.save's format, which unlike a pickle loads without
    # touching the sender's GPU.
    saved = io.BytesIO()
    if world.rank == 0:
        torch.save(([tensor.detach() for tensor in tensors], optimizer.state_dict()), saved)
    received = world.broadcast(saved.getvalue())
    if world.rank != 0:
        values, optimizer_state = torch.load(io.BytesIO(received), map_location="cpu", weights_only=False)
        with torch.no_grad():
            for tensor, value in zip(tensors, values, strict=True):
                tensor.copy_(value)
        optimizer.load_state_dict(optimizer_state)


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}


def _hash(tensor: Tensor) -> bytes:
    raw = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8)
    return hashlib.sha256(raw.numpy().data).digest()[:16]
