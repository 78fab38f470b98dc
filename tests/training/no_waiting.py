"""A guard that notices, on a CPU, each thing for which the host would have to wait for a GPU."""

import functools
from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

# These give Python a tensor's numbers without passing the dispatcher.
READS = {"tolist", "numpy", "cpu", "__array__", "__repr__", "__format__"}
# torch itself marks the operators whose result or shape depends on the numbers.
TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
INDEXING = {"index", "index_put", "index_put_"}  # They carry a tag, but need the numbers only for a mask.


class Guard:
    def __init__(self):
        self.found = []
        self.operators = 0
        self._paused = False

    @contextmanager
    def watching(self):
        with Reads(self), _Operators(self):
            yield self

    @contextmanager
    def paused(self):
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    def see(self, operator, args):
        self.operators += 1
        name, waits = _about(operator)
        if name in INDEXING:
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        if waits:
            self.note(name)

    def note(self, what):
        if not self._paused:
            self.found.append(what)


@functools.cache
def _about(operator):
    return operator.overloadpacket.__name__, bool(TAGS.intersection(operator.tags))


class Reads(TorchFunctionMode):
    def __init__(self, guard):
        super().__init__()
        self._guard = guard

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in READS:
            self._guard.note(function.__name__)
        return function(*args, **kwargs or {})


class _Operators(TorchDispatchMode):
    def __init__(self, guard):
        super().__init__()
        self._guard = guard

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self._guard.see(operator, args)
        return operator(*args, **kwargs or {})
