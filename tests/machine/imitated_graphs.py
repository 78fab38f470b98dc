"""CUDA graphs, imitated on a CPU: a call's operators are replayed on the same tensors and numbers."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.training.no_waiting import Guard


class Imitation:
    replays = 0  # Of all imitations.

    def warm_up(self, function):
        return function()

    def record(self, function):
        tape = _Tape()
        with Guard().watching() as guard, tape:
            results = function()
        if guard.found:
            raise RuntimeError(f"{guard.found[0]} is not permitted while a stream is capturing")
        return tape.replay, results


class _Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self._calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if not operator.is_view and torch.Tag.inplace_view not in operator.tags:
            # `.data` keeps the shape of the moment, which an operator such as squeeze_ may change later.
            frozen = torch.utils._pytree.tree_map_only(
                torch.Tensor, lambda one: one.data, (args, kwargs or {}, result)
            )
            self._calls.append((operator, *frozen))
        return result

    @torch.no_grad()
    def replay(self):
        Imitation.replays += 1
        for operator, args, kwargs, recorded in self._calls:
            result = operator(*args, **kwargs)
            for old, new in zip(tree_leaves(recorded), tree_leaves(result), strict=True):
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)
