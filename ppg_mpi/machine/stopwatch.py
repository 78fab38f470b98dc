"""Where a rank's time goes."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

ACTIVITIES = ("environment", "inference", "policy", "auxiliary", "communication")


class Stopwatch:
    """Adds up seconds by activity. Each second counts once, for the innermost activity."""

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(ACTIVITIES, 0.0)

    @contextmanager
    def measure(self, activity: str) -> Iterator[None]:
        start, counted = time.perf_counter(), sum(self.seconds.values())
        yield
        self.seconds[activity] += time.perf_counter() - start - (sum(self.seconds.values()) - counted)

    def lap(self) -> dict[str, float]:
        """Log columns with the seconds since the last lap."""
        seconds, self.seconds = self.seconds, dict.fromkeys(ACTIVITIES, 0.0)
        return {f"Time/{activity}": value for activity, value in seconds.items()}
