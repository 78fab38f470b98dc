"""One worker's observations and value targets, kept for the next auxiliary phase."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ppg_mpi.data import storage
from ppg_mpi.data.batch import Batch
from ppg_mpi.envs import Replayable, VecEnv
from ppg_mpi.models.phasic import ABSENT


class Span(NamedTuple):
    """Steps `start` to `stop` of one stored trajectory."""

    iteration: int
    env: int
    start: int
    stop: int


class AuxStore:
    """Without `keep_frames` it holds each trajectory's starting state and actions, and renders on demand."""

    def __init__(self, worker: int, envs: VecEnv, tick: storage.Tick, keep_frames: bool) -> None:
        self.worker, self._envs, self._tick, self._keep_frames = worker, envs, tick, keep_frames
        self.batches: list[Batch] = []

    def add(self, batch: Batch) -> None:
        done = ABSENT if batch.state is None else batch.done
        kept = Batch(
            batch.obs,
            batch.mask,
            batch.state,
            done,
            worker=self.worker,
            start_states=batch.start_states,
            action=batch.action,
            target=batch.target,
        )
        self.batches.append(kept if self._keep_frames else storage.without_frames(kept))

    def take(self, spans: Sequence[Span]) -> Batch:
        """One sequence for each span. They must be of one length."""
        obs = self._stored_frames(spans) if self._keep_frames else self._rendered_frames(spans)
        first = self.batches[0]
        present = [
            field for field in ("action", "target", "mask", "done") if getattr(first, field) is not None
        ]
        fields: dict[str, Any] = {field: self._stack(field, spans) for field in present}
        if first.state is not None:
            stride = first.action.shape[1] // first.state.shape[1]
            states = [self.batches[i].state[env, start // stride] for i, env, start, _ in spans]
            fields["state"] = torch.stack(states).unsqueeze(1)
        return Batch(obs, worker=self.worker, phase="auxiliary", **fields)

    def _stack(self, field: str, spans: Sequence[Span]) -> Tensor:
        return torch.stack(
            [getattr(self.batches[i], field)[env, start:stop] for i, env, start, stop in spans]
        )

    def _stored_frames(self, spans: Sequence[Span]) -> Tensor:
        # A checkpoint leaves out the frames that it can, so after resuming they are rendered at first use.
        for span in spans:
            self.batches[span.iteration] = storage.with_frames(
                self.batches[span.iteration], self._envs, self._tick
            )
        return self._stack("obs", spans)

    def _rendered_frames(self, spans: Sequence[Span]) -> Tensor:
        assert isinstance(self._envs, Replayable)
        longest = max(span.stop for span in spans)
        states = [(self.batches[span.iteration].start_states or [])[span.env] for span in spans]
        actions = self._stack("action", [span._replace(start=0, stop=longest) for span in spans])
        frames = self._envs.replay(states, actions.numpy(), self._tick)
        if any(span.start for span in spans):
            frames = np.stack([row[span.start : span.stop] for row, span in zip(frames, spans, strict=True)])
        return torch.from_numpy(frames)

    def state_dict(self) -> dict[str, Any]:
        return {
            "footage": [storage.save_frames(batch) for batch in self.batches],
            "targets": [batch.target.numpy() for batch in self.batches],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.batches = [
            storage.load_frames(frames, self.worker, self._envs, self._tick).replace(
                target=torch.from_numpy(target)
            )
            for frames, target in zip(state["footage"], state["targets"], strict=True)
        ]
