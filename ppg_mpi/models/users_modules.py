"""Checks of a user's torch module: which of its parts a run trains, and what a run could not train."""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ppg_mpi.errors import InputError
from ppg_mpi.state.immutables import module_name

TORCH_ATTRIBUTES = frozenset(vars(nn.Module()))
SEARCH_DEPTH = 6  # The search for unregistered weights goes through this many levels of containers.


def to_eval_mode(root: nn.Module) -> list[nn.Module]:
    """Put a module into eval mode, and return the submodules that updates must put into training mode.

    Those are the submodules that `root.train()` would switch, except any that the user has put into eval mode
    on purpose.
    """
    as_made = [module for module in root.modules() if module.training]
    root.train()
    trained = [module for module in as_made if module.training]
    root.eval()
    return trained


def require_registered_weights(root: nn.Module, known: nn.Module) -> None:
    """Raise InputError if `root` holds a trainable weight that is not among the parameters of `known`.

    No optimiser would train such a weight. Lazy layers are refused too, since their weights have no size yet.
    """
    registered = {id(one) for one in (*known.parameters(), *known.modules())}
    for module in root.modules():
        owner = type(module).__name__
        for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            if is_lazy(tensor):
                raise InputError(
                    f"{owner}.{name} has no size yet. Replace the lazy layer with one of a fixed size."
                )
        for name, value in _attributes(module).items():
            for path, found in _trainable_in(value, f"{owner}.{name}", set(registered), SEARCH_DEPTH):
                fix = (
                    "Make it an attribute of its own, or put it in an nn.ModuleList or nn.ModuleDict"
                    if isinstance(found, nn.Module)
                    else "Make it an nn.Parameter, as an attribute of its own or in an nn.ParameterList"
                )
                raise InputError(
                    f"{path} requires a gradient, but is not among its module's parameters(), so nothing "
                    f"would train it. {fix}. If it is to stay fixed, call its requires_grad_(False)."
                )


def _attributes(module: nn.Module) -> dict[str, Any]:
    """Return a module's buffers, its own attributes, and the attributes of its user-defined classes."""
    found: dict[str, Any] = {}
    for kind in reversed(type(module).__mro__):
        if not module_name(kind).startswith(("torch.", "ppg_mpi.", "builtins")):
            found |= {name: one for name, one in vars(kind).items() if not isinstance(one, FunctionType)}
    found |= {name: value for name, value in vars(module).items() if name not in TORCH_ATTRIBUTES}
    return found | dict(module.named_buffers(recurse=False))


def _trainable_in(value: Any, path: str, seen: set[int], depth: int) -> Iterator[tuple[str, Any]]:
    """Yield the path and object of each trainable tensor or module in `value` whose id is not in `seen`."""
    if id(value) in seen or isinstance(value, str | int | float | type | ModuleType) or not depth:
        return
    seen.add(id(value))
    if isinstance(value, Tensor):
        if value.requires_grad and value.is_leaf:
            yield path, value
    # A policy from `load_policy` is a fixed teacher, whose weights are not meant to be trained.
    elif module_name(type(value)).startswith("ppg_mpi.evaluation"):
        return
    elif isinstance(value, nn.Module):
        if any(weight.requires_grad and id(weight) not in seen for weight in value.parameters()):
            yield path, value
    else:
        for step, item in _contents(value):
            yield from _trainable_in(item, path + step, seen, depth - 1)


def _contents(value: Any) -> Iterator[tuple[str, Any]]:
    """Yield the objects that `value` holds, each with the text that extends its path in an error message."""
    if isinstance(value, dict):
        yield from ((f"[{key!r}]", item) for key, item in value.items())
    elif isinstance(value, list | tuple | set | deque):
        yield from ((f"[{at}]", item) for at, item in enumerate(value))
    elif isinstance(value, partial):
        yield from (("", item) for item in (value.func, *value.args, *value.keywords.values()))
    elif isinstance(value, MethodType):
        yield "", value.__self__
    elif isinstance(value, FunctionType):
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            # ValueError means that a closure's variable has no value yet, so it is skipped.
            with suppress(ValueError):
                yield f"'s {name}", cell.cell_contents
    else:
        yield from ((f".{name}", item) for name, item in getattr(value, "__dict__", {}).items())


@torch.no_grad()
def require_steady_acting(encoder: nn.Module, batch: Any) -> None:
    """Raise InputError if the encoder changes its weights or buffers when it runs in eval mode.

    Each rank collects different observations, so the ranks' copies of such an encoder would drift apart.
    """

    def tensors() -> dict[str, Tensor]:
        return {**dict(encoder.named_parameters()), **dict(encoder.named_buffers())}

    before = {name: (tensor, tensor._version) for name, tensor in tensors().items()}
    values = {name: buffer.clone() for name, buffer in encoder.named_buffers()}
    with torch.random.fork_rng(devices=[]):
        encoder(batch)
    for name, now in tensors().items():
        tensor, version = before.get(name, (None, None))
        is_same = now is tensor and now._version == version
        if not is_same or (name in values and not torch.allclose(now, values[name], 0, 0, equal_nan=True)):
            raise InputError(
                f"The encoder changes its {name} in eval mode, so the policy would depend on the rank count "
                "and on evaluations. Change a buffer only `if self.training`, and leave the weights to the "
                "optimiser: an nn.Embedding can have no max_norm."
            )
