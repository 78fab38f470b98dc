"""Each stage's optimiser, its state as a checkpoint holds it, and the schedule of its learning rate."""

import inspect
import math
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ppg_mpi.config.functions import import_function
from ppg_mpi.config.setup import Setup
from ppg_mpi.errors import InputError, SharedError
from ppg_mpi.training.adam import Adam
from ppg_mpi.training.soap import Soap

# These read the settings for betas and epsilon.
OWN_OPTIMIZERS: dict[str, Any] = {"adam": Adam, "soap": Soap}
TORCH_OPTIMIZERS = {
    name.lower(): kind
    for name, kind in vars(torch.optim).items()
    if isinstance(kind, type) and kind is not torch.optim.Optimizer
}
SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda progress: 1.0,
    "linear": lambda progress: 1 - progress,
    "trapezoid": lambda progress: min(1.0, 2 * (1 - progress)),
}


def make_optimizer(setup: Setup, trained: nn.Module, lr: float, betas: tuple[float, float]) -> Any:
    name = setup.config.optimizer
    weights = {key: weight for key, weight in trained.named_parameters() if weight.requires_grad}
    if name.lower() in OWN_OPTIMIZERS:
        return OWN_OPTIMIZERS[name.lower()](weights, lr, betas, setup.config.adam_eps)
    function = setup.functions.get("optimizer") or TORCH_OPTIMIZERS.get(name.lower())
    function = function or import_function("optimizer", name, sorted(OWN_OPTIMIZERS | TORCH_OPTIMIZERS))
    contract = f"The optimizer {name} must take (weights, lr) and return a torch.optim.Optimizer"
    try:
        optimizer = function(list(weights.values()), lr)
    except Exception as error:
        raise InputError(f"{contract}: {error!r}") from error
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise InputError(f"{contract}, not {optimizer!r:.60}.")
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if (closure and closure.default is closure.empty) or isinstance(optimizer, torch.optim.SparseAdam):
        raise InputError(f"The optimizer {name} cannot step from one dense gradient. Choose another.")
    return optimizer


def save_optimizer(optimizer: Any) -> dict[str, Any]:
    """A copy of its state, in the types that a checkpoint can hold."""
    if isinstance(optimizer, Adam):
        return {"adam": optimizer.state_dict()}
    return {"optimizer": _encode(optimizer.state_dict())}


def load_optimizer(optimizer: Any, state: dict[str, Any]) -> None:
    if isinstance(optimizer, Adam):
        optimizer.load_state_dict(state["adam"])
        return
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    saved = _decode(state["optimizer"], weights[0].device)
    try:
        optimizer.load_state_dict(saved)
    except (ValueError, KeyError) as error:
        raise InputError(
            f"The checkpoint does not fit the optimizer ({error}). Pass the run's own."
        ) from None
    if not isinstance(optimizer, torch.optim.Optimizer):
        return
    # torch rebuilds containers and casts tensors to their weight's dtype, which would round float64 sums.
    for index, own in saved.get("state", {}).items():
        if isinstance(index, int) and weights[index] in optimizer.state:
            optimizer.state[weights[index]] = own


def _encode(value: Any) -> Any:
    """JSON would turn a tuple into a list and a key into text, and safetensors would reorder a tensor."""
    if isinstance(value, Tensor):
        copy = value.detach().clone()
        return {"tensor": copy, "strides": list(copy.stride()), "on_cpu": copy.is_cpu}
    if isinstance(value, dict):
        return {"dict": [[_encode(key), _encode(item)] for key, item in value.items()]}
    if isinstance(value, deque):
        return {"deque": list(map(_encode, value)), "most": value.maxlen}
    if isinstance(value, list | tuple):
        return {"list" if isinstance(value, list) else "tuple": list(map(_encode, value))}
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, str | int | float | np.generic | None):
        return value
    raise SharedError(
        f"The optimizer's state_dict() holds a {type(value).__name__}, which only a pickle could save. "
        "Keep its state in tensors, numbers, text, lists and dicts."
    )


def _decode(node: Any, device: torch.device) -> Any:
    if not isinstance(node, dict):
        return node
    if "tensor" in node:
        saved, place = node["tensor"], "cpu" if node["on_cpu"] else device
        return saved.new_empty_strided(saved.shape, node["strides"], device=place).copy_(saved)
    if "dict" in node:
        return {_decode(key, device): _decode(item, device) for key, item in node["dict"]}
    (kind,) = node.keys() - {"most"}
    items = [_decode(item, device) for item in node[kind]]
    return deque(items, node["most"]) if kind == "deque" else tuple(items) if kind == "tuple" else items


def make_schedule(setup: Setup) -> Callable[[float], float]:
    """From a run's progress, 0 to 1, to the factor on its learning rates."""
    name = setup.config.lr_schedule
    if name is None:
        return SCHEDULES["linear" if setup.config.lr_decay else "constant"]
    function = setup.functions.get("lr_schedule") or SCHEDULES.get(name.lower())
    function = function or import_function("lr_schedule", name, list(SCHEDULES))

    def checked(progress: float, error_type: type[Exception] = SharedError) -> float:
        contract = f"The lr_schedule {name} must take the progress and return a finite number, 0 or more"
        try:
            factor = float(function(progress))
        except Exception as error:
            raise error_type(f"{contract}. At {progress:g}: {error!r}") from error
        if not 0 <= factor < math.inf:
            raise error_type(f"{contract}. At {progress:g} it gave {factor}.")
        return factor

    checked(0.0, InputError)
    return checked
