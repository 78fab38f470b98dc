"""Each worker's own copy of the plain attributes of an extension and its modules, `worker_state` too.

A rank has one extension object, however many workers it holds. If the workers shared that object's
attributes, a counter in it would count higher in a run on one rank than in the same run on two.
"""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from ppg_mpi.errors import InputError
from ppg_mpi.state.attributes import Attributes
from ppg_mpi.state.code import Reach
from ppg_mpi.state.immutables import module_name
from ppg_mpi.state.values import duplicate

TORCH_ATTRIBUTES = frozenset(vars(nn.Module()))
# An extension's dict with more than SMALL_DICT entries is tracked as a single value, since tracking each
# entry would slow every call.
SMALL_DICT = 64
# Optimisers and schedulers are not copied for each worker, because they must keep acting on the real weights.
ACTING_ON_WEIGHTS = (torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)
Tables = dict[str, dict[str, Any]]  # Tables maps each module's name to its attributes.


class WorkerAttributes:
    """Swaps each worker's own attributes into the extension's user-defined modules during its calls.

    Between calls, the user's program sees the values of the last call. In a list it sees what all of the
    rank's workers have appended. A value that it assigns between calls goes to every worker of the rank.

    Args:
        with_model: The model under the key "model", and the extensions under "extension".
        workers: The indices of this rank's workers.
        count: The number of workers in the whole run.
        constants: Objects that the workers share. Modules and weights are always shared.
        device: The device for the copies of tensors.
    """

    def __init__(
        self,
        with_model: nn.ModuleDict,
        workers: Iterable[int],
        count: int,
        constants: list[Any],
        device: torch.device,
    ) -> None:
        ours = set(with_model["model"].modules())
        self._modules = {
            name: module
            for name, module in with_model["extension"].named_modules()
            if module not in ours and not type(module).__module__.startswith(("torch.", "ppg_mpi.models"))
        }
        self._has_others = count > 1
        self._device = device
        tensors = [*with_model.parameters(), *with_model.buffers()]
        memories = [tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided]
        self._constants = {
            f"module {name}": module for name, module in with_model["extension"].named_modules()
        }
        everything = [*constants, *with_model.modules(), *tensors, *memories]
        self._constants |= {f"#{place}": one for place, one in enumerate(everything)}
        self._constant_ids = set(map(id, self._constants.values()))
        self._holders = {
            worker: {name: SimpleNamespace(**own) for name, own in self._copy(self._present()).items()}
            for worker in workers
        }
        self._saved = {
            worker: Attributes(
                {f"of {name}": holder for name, holder in holders.items()},
                classes={f"of {name}": type(module) for name, module in self._modules.items()},
                constants=self._constants,
                is_constant=_is_trained,
            )
            for worker, holders in self._holders.items()
        }
        self._as_left = self._outlines(self._present())
        # `made_differently` names an extension's constant attributes whose values differ from
        # the loaded checkpoint's.
        self.made_differently: list[str] = []

    @property
    def reaches(self) -> set[Reach]:
        """The user's functions, classes and global variables that the attributes' code can reach."""
        return {reach for saved in self._saved.values() for reach in saved.reaches}

    @property
    def objects(self) -> list[Any]:
        """The extension's modules, and the objects that their attributes hold."""
        return [*self._modules.values(), *(one for saved in self._saved.values() for one in saved.objects)]

    @property
    def unsaved(self) -> list[str]:
        """The names of the attributes that a checkpoint cannot save."""
        return [name for saved in self._saved.values() for name in saved.unsaved]

    @property
    def shared(self) -> list[str]:
        """The class attributes and captured variables that have changed, although all workers share them."""
        return [
            name
            for saved in self._saved.values()
            for name in saved.changed_in_classes + saved.changed_in_closures
        ]

    @contextmanager
    def of(self, worker: int) -> Iterator[None]:
        """Give the modules this worker's attributes for the block."""
        self._share_assignments()
        shown = self._present()
        own = self._own(worker)
        before = self._outlines(own)
        self._show(own)
        try:
            yield
        finally:
            for name, attributes in self._present().items():
                own[name].clear()
                own[name].update(attributes)
            self._show_again({name: _updated(shown[name], own[name], before[name]) for name in own})

    def state_dict(self, worker: int) -> dict[str, Any]:
        self._share_assignments()
        saved = self._saved[worker]
        first = {"first": saved.first_numbers} if saved.first_numbers else {}
        return {"attributes": saved.save(), "lost": saved.unsaved} | first

    def load_state_dict(self, worker: int, state: dict[str, Any]) -> list[str]:
        """Restore one worker's attributes, and return the names of those that could not be restored."""
        self.made_differently = self._saved[worker].made_differently(
            state.get("first", {}), state["attributes"]
        )
        not_restored = self._saved[worker].load(state["attributes"], self._device)
        self._show_again({name: _updated({}, own, None) for name, own in self._own(worker).items()})
        return [*state["lost"], *not_restored]

    def _share_assignments(self) -> None:
        """Copy to every worker the values that the user's program has assigned since the last call."""

        def share(shown: dict[Any, Any], as_left: dict[Any, Any], copies: list[dict[Any, Any]]) -> None:
            for key, value in shown.items():
                left, inner = as_left.get(key, (shown, None))
                if left is not value:
                    for own in copies:
                        own[key] = self._copy({name: {key: value}})[name][key]
                elif isinstance(inner, dict):
                    share(value, inner, [own[key] for own in copies if isinstance(own.get(key), dict)])

        for name, shown in self._present().items():
            share(shown, self._as_left[name], [vars(holders[name]) for holders in self._holders.values()])
        self._as_left = self._outlines(self._present())

    def _own(self, worker: int) -> Tables:
        return {name: vars(holder) for name, holder in self._holders[worker].items()}

    def _present(self) -> Tables:
        """Return the attributes that the modules have now, other than those of torch's Module."""
        return {
            name: {key: value for key, value in vars(module).items() if key not in TORCH_ATTRIBUTES}
            for name, module in self._modules.items()
        }

    def _show(self, tables: Tables) -> None:
        """Replace the modules' attributes with these."""
        for name, module in self._modules.items():
            table = vars(module)
            for key in table.keys() - TORCH_ATTRIBUTES:
                del table[key]
            table.update(tables[name])

    def _show_again(self, tables: Tables) -> None:
        self._show(tables)
        self._as_left = self._outlines(tables)

    @staticmethod
    def _outlines(tables: Tables) -> dict[str, Any]:
        return {name: {key: (one, _outline(one)) for key, one in own.items()} for name, own in tables.items()}

    def _copy(self, tables: Tables) -> Tables:
        """Copy all modules' attributes in one pass, so that an object that two modules share stays shared."""
        holders = tuple(
            SimpleNamespace(**{str(key): one for key, one in own.items()}) for own in tables.values()
        )
        copies, uncopied = duplicate(holders, self._is_shared, self._device)
        for key, thing in uncopied.items() if self._has_others else ():
            if isinstance(thing, Iterator):
                _, _, place, attribute, *_ = key.split("/")
                module = self._modules[list(tables)[int(place)]]
                raise InputError(
                    f"{type(module).__name__}.{attribute} holds a {type(thing).__name__}, of which the "
                    "workers cannot each have a copy, so the weights would depend on the rank count. Keep a "
                    "list and an index in its place."
                )
        return {
            name: dict(zip(own, vars(holder).values(), strict=True))
            for (name, own), holder in zip(tables.items(), copies, strict=True)
        }

    def _is_shared(self, thing: Any) -> bool:
        return id(thing) in self._constant_ids or _is_trained(thing) or isinstance(thing, ACTING_ON_WEIGHTS)


def _is_trained(thing: Any) -> bool:
    """Return whether this is a trainable weight, a module with one, or one of this package's modules.

    Such objects, a teacher policy for example, are shared by the workers. Any other unregistered module is
    copied like a plain object.
    """
    if not isinstance(thing, nn.Module):
        return isinstance(thing, nn.Parameter) and thing.requires_grad
    is_ours = module_name(type(thing)).startswith("ppg_mpi.")
    return is_ours or any(weight.requires_grad for weight in thing.parameters())


def _outline(value: Any) -> Any:
    """Record a list's length or a small dict's entries, to detect later what was assigned or appended."""
    if isinstance(value, dict) and len(value) <= SMALL_DICT:
        return {key: (item, _outline(item)) for key, item in value.items()}
    return len(value) if type(value) is list else None


def _updated(shown: Any, own: Any, before: Any) -> Any:
    """Merge one call's changes into the value that the user's program sees, and return the result.

    Args:
        shown: The value that the user's program saw before the call.
        own: The worker's value after the call.
        before: The `_outline` of the worker's value before the call.
    """
    if isinstance(own, dict) and len(own) <= SMALL_DICT:
        shown = shown if isinstance(shown, dict) and shown is not own else copy.copy(own)
        for key, item in own.items():
            known = before.get(key, (None, 0))[1] if isinstance(before, dict) else None
            shown[key] = _updated(shown.get(key), item, known)
        return shown
    if type(own) is not list:
        return own
    if type(shown) is not list or shown is own or not isinstance(before, int) or len(own) < before:
        return list(own)
    if len(shown) == before:
        shown[:] = own
    else:
        shown += own[before:]
    return shown
