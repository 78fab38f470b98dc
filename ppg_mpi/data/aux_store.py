"""One worker's observations and value targets, kept for the next auxiliary phase."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ppg_mpi.data.batch import Footage
from ppg_mpi.envs import Replayable, VecEnv
from ppg_mpi.parallel.world import World


class Span(NamedTuple):
    """Steps `start` to `stop` of one stored trajectory."""

    iteration: int
    env: int
    start: int
    stop: int


class AuxStore:
    """Without `keep_frames` it holds each trajectory's starting state and actions, and renders on demand."""

    def __init__(self, envs: VecEnv, world: World, keep_frames: bool) -> None:
        self._envs, self._world, self._keep_frames = envs, world, keep_frames
        self._footage: list[Footage] = []
        self._targets: list[np.ndarray] = []

    def __len__(self) -> int:
        return len(self._targets)

    def add(self, footage: Footage, target: np.ndarray) -> None:
        self._footage.append(footage if self._keep_frames else footage.compact())
        self._targets.append(target)

    def clear(self) -> None:
        self._footage, self._targets = [], []

    def targets(self, spans: Sequence[Span]) -> np.ndarray:
        """(span, time)."""
        return np.stack([self._targets[i][env, start:stop] for i, env, start, stop in spans])

    def observations(self, spans: Sequence[Span]) -> np.ndarray:
        """(span, time, ...)."""
        if self._keep_frames:
            return np.stack([self._kept(i)[env, start:stop] for i, env, start, stop in spans])
        assert isinstance(self._envs, Replayable)
        longest = max(span.stop for span in spans)
        states = [(self._footage[span.iteration].start_states or [])[span.env] for span in spans]
        actions = np.stack([self._footage[span.iteration].action[span.env, :longest] for span in spans])
        frames = self._envs.replay(states, actions, self._world.tick)
        if all(span.start == 0 for span in spans):
            return frames
        return np.stack([row[span.start : span.stop] for row, span in zip(frames, spans, strict=True)])

    def _kept(self, iteration: int) -> np.ndarray:
        # A checkpoint leaves out the frames that it can, so after resuming they are rendered at first use.
        footage = self._footage[iteration] = self._footage[iteration].rendered(self._envs, self._world)
        assert footage.obs is not None
        return footage.obs

    def state_dict(self) -> dict[str, Any]:
        return {
            "footage": [footage.state_dict() for footage in self._footage],
            "targets": list(self._targets),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._footage = [Footage.from_state_dict(footage) for footage in state["footage"]]
        self._targets = list(state["targets"])
        for footage in self._footage:
            footage.check_playable(self._envs, self._world)
