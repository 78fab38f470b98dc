"""Measuring how a rank's time divides among its activities."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

ACTIVITIES = ("environment", "inference", "policy", "auxiliary", "communication")


class Stopwatch(threading.local):
    """Adds up seconds by activity. Each second counts once, for the innermost activity.

    Each thread has its own sums. So with `overlap`, the logged learning time is only the time for which the
    collecting thread waits for the learning thread.
    """

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(ACTIVITIES, 0.0)

    @contextmanager
    def measure(self, activity: str) -> Iterator[None]:
        """Add the block's time to one of ACTIVITIES, less the time that nested blocks count."""
        start = time.perf_counter()
        counted = sum(self.seconds.values())
        yield
        self.seconds[activity] += time.perf_counter() - start - (sum(self.seconds.values()) - counted)

    def lap(self) -> dict[str, float]:
        """Return log columns with each activity's seconds since the last lap, and start a new lap."""
        seconds = self.seconds
        self.seconds = dict.fromkeys(ACTIVITIES, 0.0)
        return {f"Time/{activity}": value for activity, value in seconds.items()}
