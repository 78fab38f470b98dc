"""Where a rank's time goes."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

ACTIVITIES = ("environment", "inference", "policy", "auxiliary", "communication")


class Stopwatch(threading.local):
    """Adds up seconds by activity. Each second counts once, for the innermost activity.

    Each thread has sums of its own. So with `overlap`, learning counts only while collecting waits for it.
    """

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(ACTIVITIES, 0.0)

    @contextmanager
    def measure(self, activity: str) -> Iterator[None]:
        start = time.perf_counter()
        counted = sum(self.seconds.values())
        yield
        self.seconds[activity] += time.perf_counter() - start - (sum(self.seconds.values()) - counted)

    def lap(self) -> dict[str, float]:
        """Log columns with the seconds since the last lap."""
        seconds = self.seconds
        self.seconds = dict.fromkeys(ACTIVITIES, 0.0)
        return {f"Time/{activity}": value for activity, value in seconds.items()}
