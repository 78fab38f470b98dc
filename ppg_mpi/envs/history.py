"""The record of recent actions, from which a resume replays the running episodes."""

from collections.abc import Callable

import numpy as np

# The most steps whose actions are kept for replay on resume, which bounds an endless episode's memory. It
# exceeds Atari's time limit of 108,000.
MAX_REPLAY_STEPS = 120_000


class ActionHistory:
    """The recent actions of all environments, with one row per step.

    No row is ever overwritten, so a slice serves as a snapshot without being copied.
    """

    def __init__(self, rows: np.ndarray | None = None) -> None:
        self._rows = np.empty(0) if rows is None else rows
        self._first = 0  # The number of the step whose actions are in the first row of `_rows`.
        self.steps = len(self._rows)

    def append(self, action: np.ndarray, oldest_needed: Callable[[], int]) -> None:
        """Add one step's actions.

        When the buffer is full, the rows before step `oldest_needed()` are dropped.
        """
        if self.steps - self._first == len(self._rows):
            kept = self.since(oldest_needed())
            self._rows = np.empty((2 * len(kept) + 256, *action.shape), action.dtype)
            if len(kept):
                self._rows[: len(kept)] = kept
            self._first = self.steps - len(kept)
        self._rows[self.steps - self._first] = action
        self.steps += 1

    def since(self, step: int) -> np.ndarray:
        """Return the rows from `step` on, without any that are no longer kept."""
        step = max(step, self._first, self.steps - MAX_REPLAY_STEPS)
        return self._rows[step - self._first : self.steps - self._first]
