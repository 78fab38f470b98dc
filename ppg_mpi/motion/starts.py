"""Chooses each episode's clip and start time: at random, but more often shortly before past failures."""

import numpy as np

from ppg_mpi.envs.mimic.options import Options
from ppg_mpi.motion.clip import Clip

SLOT_SECONDS = 0.25  # Failed episodes are counted by their time in the clip, in bins of this many seconds.
# An episode that retries a failure starts up to this many seconds earlier in the clip, where the cause lies.
RUN_UP_SECONDS = 1.0
# The counts of where in a clip episodes fail decay by a factor of e over about this many episodes.
DECAY_EPISODES = 500


class Starts:
    """Samples episode starts, and counts where in the clips episodes have failed."""

    def __init__(self, clip: Clip, options: Options) -> None:
        self._motions = clip.motions
        self._shares = clip.shares
        self._options = options
        slots = (clip.motions.durations // SLOT_SECONDS).astype(int) + 1
        self._first_slots = slots.cumsum() - slots
        self.only_clip: int | None = None
        self.failures = np.zeros(slots.sum())

    def draw(self, rng: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the clip indices (count,) and the start times in seconds (count,) for new episodes."""
        motions = self._motions
        phases = rng.random(count)
        several = len(self._shares) > 1
        clips = rng.choice(len(self._shares), count, p=self._shares) if several else np.zeros(count, int)
        if self.only_clip is not None:
            clips[:] = self.only_clip
        times = phases * motions.durations[clips]
        if total := self.failures.sum():
            # While failures are rare, start fewer than `retry_share` of episodes near one, so that one
            # stumble does not dominate.
            rows = np.flatnonzero(
                rng.random(count) < min(self._options.retry_share, 2 * total / DECAY_EPISODES)
            )
            slots = rng.choice(len(self.failures), len(rows), p=self.failures / total)
            again = clips[rows] = self._first_slots.searchsorted(slots, "right") - 1
            before = (slots - self._first_slots[again]) * SLOT_SECONDS - RUN_UP_SECONDS * phases[rows]
            times[rows] = np.where(motions.loops[again], before % motions.durations[again], before.clip(0))
        return clips, times * self._options.random_start

    def record(self, clips: np.ndarray, times: np.ndarray, failed: np.ndarray) -> None:
        """Record the clips and times at which some episodes ended, and whether each of them failed."""
        if self._options.retry_share:
            within = self._motions.phase(clips, times) * self._motions.durations[clips]
            self.failures *= (1 - 1 / DECAY_EPISODES) ** len(clips)
            np.add.at(self.failures, self._first_slots[clips] + (within // SLOT_SECONDS).astype(int), failed)
