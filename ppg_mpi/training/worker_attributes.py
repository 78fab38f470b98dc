"""Each worker's own copy of the plain attributes of an extension and its modules, `worker_state` too.

A rank has one extension for however many workers it holds. If they shared its attributes, a counter would
count further on one rank than on two.
"""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from ppg_mpi.state.attributes import Attributes

TORCHS_OWN = frozenset(vars(nn.Module()))
SMALL_DICT = 64  # Entries. A larger dict is taken as a whole, since each call would have to go through it.


class WorkerAttributes:
    """For one module. `constants` are never copied.

    Between calls the user's program sees the values of the last call, and in a list what all of the rank's
    workers have appended. What it assigns there goes to every worker.
    """

    def __init__(
        self, module: nn.Module, workers: Iterable[int], constants: list[Any], device: torch.device
    ) -> None:
        self._module, self._constants, self._device = module, [module, *constants], device
        self._holders = {index: SimpleNamespace(**self._copy(self._present())) for index in workers}
        self._saved = {
            index: Attributes(one, constants=self._constants) for index, one in self._holders.items()
        }
        self._as_left = _outline(self._present())

    @contextmanager
    def of(self, worker: int) -> Iterator[None]:
        """Give the module this worker's attributes for the block."""
        self._share_assignments()
        shown, own = self._present(), vars(self._holders[worker])
        before = _outline(own)
        self._show(own)
        try:
            yield
        finally:
            own.clear()
            own.update(self._present())
            self._show_again(_updated(shown, own, before))

    def unsaved(self, worker: int) -> list[str]:
        name = type(self._module).__name__
        return [f"{name}.{path} ({kind})" for path, kind in self._saved[worker].unsaved.items()]

    def state_dict(self, worker: int) -> dict[str, Any]:
        self._share_assignments()
        return {"attributes": self._saved[worker].save(), "lost": self.unsaved(worker)}

    def load_state_dict(self, worker: int, state: dict[str, Any]) -> list[str]:
        """Returns what could not be put back."""
        self._saved[worker].load(state["attributes"], self._device)
        self._show_again(_updated({}, vars(self._holders[worker]), None))
        return [*state["lost"], *self.unsaved(worker)]

    def _share_assignments(self) -> None:
        def share(shown: dict[Any, Any], as_left: dict[Any, Any], copies: list[dict[Any, Any]]) -> None:
            for key, value in shown.items():
                left, inner = as_left.get(key, (shown, None))
                if left is not value:
                    for own in copies:
                        own[key] = self._copy({"value": value})["value"]
                elif isinstance(inner, dict):
                    share(value, inner, [own[key] for own in copies if isinstance(own.get(key), dict)])

        share(self._present(), self._as_left, list(map(vars, self._holders.values())))
        self._as_left = _outline(self._present())

    def _show_again(self, attributes: dict[str, Any]) -> None:
        self._show(attributes)
        self._as_left = _outline(attributes)

    def _present(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self._module).items() if name not in TORCHS_OWN}

    def _show(self, attributes: dict[str, Any]) -> None:
        table = vars(self._module)
        for name in table.keys() - TORCHS_OWN:
            del table[name]
        table.update(attributes)

    def _copy(self, attributes: dict[str, Any]) -> dict[str, Any]:
        found = Attributes(SimpleNamespace(**attributes), constants=self._constants)
        # An optimiser or its scheduler must go on acting on the real weights.
        shared = {
            id(one): one
            for name, one in found.known.objects.items()
            if id(one) in found.known.constants
            or name.replace("/", ".") in found.unsaved
            or isinstance(one, torch.optim.Optimizer | torch.optim.lr_scheduler.LRScheduler)
        }
        return copy.deepcopy(attributes, shared)


def _outline(value: Any) -> Any:
    """Enough to see later what was assigned or appended: a list's length, and a small dict's entries."""
    if isinstance(value, dict) and len(value) <= SMALL_DICT:
        return {key: (item, _outline(item)) for key, item in value.items()}
    return len(value) if type(value) is list else None


def _updated(shown: Any, own: Any, before: Any) -> Any:
    """`shown`, after a call that has changed `own` from the outline `before`."""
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
