"""How many threads the native kernels use. Unlike torch's thread count, this one changes no bit."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

_count: ContextVar[int | None] = ContextVar("kernel threads", default=None)


def available() -> int:
    """The count of the innermost `using` block, or else torch's."""
    return _count.get() or torch.get_num_threads()


@contextmanager
def using(count: int) -> Iterator[None]:
    token = _count.set(count)
    try:
        yield
    finally:
        _count.reset(token)
