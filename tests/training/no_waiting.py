"""A guard that notices, on a CPU, each thing for which the host would have to wait for a GPU."""

from contextlib import ExitStack, contextmanager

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
        with ExitStack() as stack:
            stack.enter_context(_Functions(self))
            stack.enter_context(_Operators(self))
            yield self

    @contextmanager
    def paused(self):
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    def note(self, what):
        if not self._paused:
            self.found.append(what)


class _Functions(TorchFunctionMode):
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
        self._guard.operators += 1
        name = operator.overloadpacket.__name__
        if name in INDEXING:
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            waits = bool(TAGS.intersection(operator.tags))
        if waits:
            self._guard.note(name)
        return operator(*args, **kwargs or {})
