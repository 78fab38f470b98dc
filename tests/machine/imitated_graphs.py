"""CUDA graphs, imitated on a CPU: a call's operators are replayed on the same tensors and numbers."""

import functools

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.training.no_waiting import Guard, Reads


class Imitation:
    replays = 0  # Of all imitations.

    def warm_up(self, function):
        return function()

    def record(self, function):
        guard = Guard()
        with Reads(guard), _Tape(guard) as tape:
            results = function()
        if guard.found:
            raise RuntimeError(f"{guard.found[0]} is not permitted while a stream is capturing")
        return tape.replay, results


class _Tape(TorchDispatchMode):
    def __init__(self, guard):
        super().__init__()
        self._guard = guard
        self._calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        self._guard.see(operator, args)
        result = operator(*args, **kwargs)
        if _computes(operator):
            keywords = {name: _frozen(value) for name, value in kwargs.items()}
            self._calls.append((operator, _frozen(args), keywords, _frozen(result)))
        return result

    @torch.no_grad()
    def replay(self):
        Imitation.replays += 1
        for operator, args, kwargs, recorded in self._calls:
            _overwrite(recorded, operator(*args, **kwargs))


@functools.cache
def _computes(operator):
    return not operator.is_view and torch.Tag.inplace_view not in operator.tags


def _frozen(value):
    """`.data` keeps the shape of the moment, which an operator such as squeeze_ may change later."""
    if isinstance(value, list | tuple):
        return list(map(_frozen, value))
    return value.data if isinstance(value, torch.Tensor) else value


def _overwrite(old, new):
    if isinstance(old, list):
        for pair in zip(old, new, strict=True):
            _overwrite(*pair)
    elif isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
        old.copy_(new)
