"""The native kernels' thread count. Unlike torch's thread count, it never changes the results."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

_count: ContextVar[int | None] = ContextVar("kernel threads", default=None)


def available() -> int:
    """Return the count that the innermost `using` block set, or else torch's thread count."""
    return _count.get() or torch.get_num_threads()


@contextmanager
def using(count: int) -> Iterator[None]:
    """Let the kernels use `count` threads within the block."""
    token = _count.set(count)
    try:
        yield
    finally:
        _count.reset(token)
