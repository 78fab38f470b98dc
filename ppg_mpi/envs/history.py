"""The actions that a resume plays again."""

from collections.abc import Callable

import numpy as np

MAX_REPLAY_STEPS = 120_000  # bounds the memory that an endless episode takes; Atari's limit is 108,000


class ActionHistory:
    """The recent actions of all environments. No row is ever rewritten, so a slice is a free snapshot."""

    def __init__(self, rows: np.ndarray | None = None) -> None:
        self._rows = np.empty(0) if rows is None else rows
        self._first = 0  # the step that row 0 holds
        self.steps = len(self._rows)

    def append(self, action: np.ndarray, oldest_needed: Callable[[], int]) -> None:
        if self.steps - self._first == len(self._rows):
            kept = self.since(oldest_needed())
            self._rows = np.empty((2 * len(kept) + 256, *action.shape), action.dtype)
            if len(kept):
                self._rows[: len(kept)] = kept
            self._first = self.steps - len(kept)
        self._rows[self.steps - self._first] = action
        self.steps += 1

    def since(self, step: int) -> np.ndarray:
        """The rows from that step on, as far as they are kept."""
        step = max(step, self._first, self.steps - MAX_REPLAY_STEPS)
        return self._rows[step - self._first : self.steps - self._first]
