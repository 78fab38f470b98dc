"""Making a learner's optimiser, and saving its state."""

import inspect
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ppg_mpi.config.functions import import_function
from ppg_mpi.config.setup import Setup
from ppg_mpi.errors import InputError, SharedError
from ppg_mpi.state.attributes import NOTHING_CHANGED, Attributes
from ppg_mpi.state.known import Unsavable
from ppg_mpi.state.values import decode, encode
from ppg_mpi.training.adam import Adam
from ppg_mpi.training.soap import Soap

OWN_OPTIMIZERS: dict[str, Any] = {"adam": Adam, "soap": Soap}
TORCH_OPTIMIZERS = {
    name.lower(): kind
    for name, kind in vars(torch.optim).items()
    if isinstance(kind, type) and kind is not torch.optim.Optimizer
}
# An optimiser's IN_STATE_DICT attributes are torch's own, so they are not saved again as a user's attributes.
IN_STATE_DICT = ("state", "param_groups", "defaults")


class Weights(list[Tensor]):
    """The list of weights that a user's optimiser function gets. It also knows their names."""

    def __init__(self, named: dict[str, Tensor]) -> None:
        super().__init__(named.values())
        # The prefix "model." is removed, so that the weights have the same names with
        # and without an extension.
        self._named = {name.removeprefix("model."): weight for name, weight in named.items()}

    def named_parameters(self) -> Iterator[tuple[str, Tensor]]:
        """Yield each weight with its name, such as "policy_head.bias"."""
        return iter(self._named.items())


def reads_adams_settings(name: str) -> bool:
    """Whether the optimiser of that name gets the settings for betas and epsilon."""
    module, _, short = name.lower().rpartition(":")
    if not module and short in OWN_OPTIMIZERS:
        return True
    kind = TORCH_OPTIMIZERS.get(short) if not module or module.startswith("torch.optim") else None
    return kind is not None and "betas" in inspect.signature(kind).parameters


def make_optimizer(setup: Setup, weights: dict[str, Any], lr: float, betas: tuple[float, float]) -> Any:
    """Make the optimiser that the run's settings name, for those of the weights that need a gradient."""
    name = setup.config.optimizer
    weights = {key: weight for key, weight in weights.items() if weight.requires_grad}
    if name.lower() in OWN_OPTIMIZERS:
        return OWN_OPTIMIZERS[name.lower()](weights, lr, betas, setup.config.adam_eps)
    function = setup.functions.get("optimizer") or TORCH_OPTIMIZERS.get(name.lower())
    function = function or import_function("optimizer", name, sorted(OWN_OPTIMIZERS | TORCH_OPTIMIZERS))
    contract = f"The optimizer {name} must take (weights, lr) and return a torch.optim.Optimizer"
    options = {"betas": betas, "eps": setup.config.adam_eps} if reads_adams_settings(name) else {}
    try:
        optimizer = function(Weights(weights), lr, **options)
    except Exception as error:
        raise InputError(f"{contract}: {error!r}") from error
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise InputError(f"{contract}, not {optimizer!r:.60}.")
    require_a_plain_step(optimizer, f"The optimizer {name}")
    if setup.config.weight_decay and function in TORCH_OPTIMIZERS.values():
        for group in optimizer.param_groups:
            # MPISolver applies `weight_decay`, so an optimiser's own default, such as AdamW's, is turned off.
            group["weight_decay"] = 0.0
    return optimizer


def require_a_plain_step(optimizer: torch.optim.Optimizer, subject: str) -> None:
    """Raise InputError if the optimiser needs a closure or sparse gradients. `subject` names it."""
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if (closure and closure.default is closure.empty) or isinstance(optimizer, torch.optim.SparseAdam):
        raise InputError(
            f"{subject} cannot step from one dense gradient: it needs a closure or sparse gradients. "
            "Choose another optimizer."
        )


class OptimizerState:
    """Saves and loads an optimiser's `state_dict`, and any other attributes of a user's optimiser class."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self._weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        is_users = not type(optimizer).__module__.startswith(("torch.", "ppg_mpi."))
        self._attributes: Attributes | None = None
        if is_users:
            memories = [weight.untyped_storage() for weight in self._weights]
            constants = {f"#{place}": one for place, one in enumerate([*self._weights, *memories])}
            self._attributes = Attributes(
                {"optimizer": optimizer}, constants=constants, skip=IN_STATE_DICT, ask_owners=False
            )
        # `not_restored` names the optimiser's attributes that the last `load` could not restore.
        self.not_restored: list[str] = []

    @property
    def unsaved(self) -> list[str]:
        """The names of the optimiser's attributes that a checkpoint cannot save."""
        return self._attributes.unsaved if self._attributes else []

    def save(self) -> dict[str, Any]:
        """Return a copy of the optimiser's state, in a form that needs no pickle."""
        if isinstance(self._optimizer, Adam):
            return {"adam": self._optimizer.state_dict()}
        try:
            state = encode(self._optimizer.state_dict())
        except Unsavable as kind:
            raise SharedError(
                f"The optimizer's state_dict() holds a {kind}, which only a pickle could save. "
                "Keep its state in tensors, numbers, text, lists and dicts."
            ) from None
        return {
            "optimizer": state,
            "attributes": self._attributes and self._attributes.save(),
            "lost": self.unsaved,
        }

    def load(self, state: dict[str, Any]) -> None:
        """Restore the optimiser from a result of `save`."""
        optimizer = self._optimizer
        device = self._weights[0].device
        if isinstance(optimizer, Adam):
            optimizer.load_state_dict(state["adam"])
            return
        saved = decode(state["optimizer"], device=device)
        try:
            optimizer.load_state_dict(saved)
        except (ValueError, KeyError) as error:
            raise InputError(
                f"The checkpoint does not fit the optimizer ({error}). "
                "Pass the optimizer that the run began with."
            ) from None
        if self._attributes:
            self.not_restored = self._attributes.load(state["attributes"] or NOTHING_CHANGED, device)
        if not isinstance(optimizer, torch.optim.Optimizer):
            return
        # torch's load_state_dict rebuilds containers and casts tensors to their weight's dtype, which would
        # round float64 sums. So the saved values are put back, on the devices that torch has chosen.
        for index, own in saved.get("state", {}).items():
            if isinstance(index, int) and (weight := self._weights[index]) in optimizer.state:
                optimizer.state[weight] = _placed(own, optimizer.state[weight])


def _placed(value: Any, like: Any) -> Any:
    """Return `value` with each tensor moved to the device of the corresponding tensor in `like`."""
    if isinstance(value, Tensor):
        return value.to(like.device)
    if isinstance(value, dict):
        value.update({key: _placed(item, like[key]) for key, item in value.items()})
    elif isinstance(value, list | tuple | deque):
        items = list(map(_placed, value, like))
        return deque(items, value.maxlen) if isinstance(value, deque) else type(value)(items)
    return value
