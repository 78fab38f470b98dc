"""What one worker has played, for as long as some phase will read it."""

from collections import deque
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppg_mpi.config import Config
from ppg_mpi.data.batch import OF_TRAJECTORY, Batch, joined
from ppg_mpi.envs import Replayable, VecEnv
from ppg_mpi.errors import InputError


class Store:
    """Rollouts as they were played. Each waits for the policy phase, and is then kept with its value targets.

    Of a kept rollout, only the tensors in `fields` remain; None is all. Without `keep_frames`, observations
    that the environments can render again are dropped, which leaves about 1/250 of the bytes.
    """

    def __init__(self, worker: int, envs: VecEnv, tick: Callable[[], None], config: Config) -> None:
        self._worker, self._envs, self._tick, self._config = worker, envs, tick, config
        self.fields: Collection[str] | None = None
        self.keep_frames = True
        self.waiting: deque[Batch] = deque()
        self.kept: list[Batch] = []  # oldest first

    def add(self, rollout: Batch) -> None:
        self.waiting.append(rollout)

    def oldest_waiting(self) -> Batch:
        return self._with_frames(self.waiting[0])

    def keep_oldest_waiting(self, target: Tensor) -> None:
        rollout = self.waiting.popleft().replace(target=target)
        if self.fields is not None and not self.fields:
            return  # No phase looks back.
        rollout = rollout.padded(self._config.nstep, self._config.steps_per_state)
        dropped = set() if self.fields is None else rollout.tensors().keys() - self.fields
        if rollout.start_states is not None and not self.keep_frames:
            dropped.add("obs")
        on_host = {name: one.cpu() for name, one in rollout.tensors().items() if name not in dropped}
        self.kept.append(rollout.replace(**on_host, **dict.fromkeys(dropped)))

    def forget_all_but(self, count: int) -> None:
        del self.kept[: max(0, len(self.kept) - count)]

    def spans(self, places: np.ndarray, length: int, next_obs: bool = False) -> Batch:
        """One sequence of `length` steps for each row of `places`: an index into `kept`, an environment and
        a first step.
        """
        parts, order = [], []
        for index in np.unique(places[:, 0]).tolist():
            order.append(rows := np.flatnonzero(places[:, 0] == index))
            env, start = torch.from_numpy(places[rows, 1:]).T
            parts.append(self._spans_of(index, env, start, length, next_obs))
        return joined(parts, torch.from_numpy(np.concatenate(order)))

    def _spans_of(self, index: int, env: Tensor, start: Tensor, length: int, next_obs: bool) -> Batch:
        if (
            self.keep_frames
        ):  # A checkpoint leaves them out, so after a resume they are rendered at first use.
            self.kept[index] = self._with_frames(self.kept[index])
        rollout, time = self.kept[index], start[:, None] + torch.arange(length)
        nstep = rollout.action.shape[1]
        taken = rollout.replace(obs=None, **dict.fromkeys(OF_TRAJECTORY)).take(env[:, None] * nstep + time)
        frames, row = rollout.obs, env
        if frames is None:
            needed, row = env.unique(return_inverse=True)
            frames = self._render(rollout, needed.tolist(), min(nstep, int(time.max()) + 1 + next_obs))

        def pick(time: Tensor) -> Tensor:
            flat = (row[:, None] * frames.shape[1] + time).flatten()
            return frames.flatten(0, 1).index_select(0, flat).unflatten(0, time.shape)

        taken = taken.replace(obs=pick(time))
        if not next_obs:
            return taken
        following, envs = pick((time + 1).clamp(max=nstep - 1)), env[:, None].expand_as(time)
        at_end, done = time == nstep - 1, taken.done
        following[at_end] = rollout.last_obs[envs[at_end], 0]
        episode = rollout.done.cumsum(1)[envs[done], time[done]] - 1
        following[done] = (
            taken.obs[done] if rollout.final_obs is None else rollout.final_obs[envs[done], episode]
        )
        return taken.replace(following_obs=following)

    def _with_frames(self, rollout: Batch) -> Batch:
        if rollout.obs is not None:
            return rollout
        count, nstep = rollout.action.shape
        return rollout.replace(obs=self._render(rollout, list(range(count)), nstep))

    def _render(self, rollout: Batch, envs: list[int], steps: int) -> Tensor:
        if not isinstance(self._envs, Replayable):
            raise InputError("The checkpoint holds Procgen states. Install the Procgen package in run.json.")
        states = [(rollout.start_states or [])[env] for env in envs]
        return torch.from_numpy(self._envs.replay(states, rollout.action[envs, :steps].numpy(), self._tick))

    def state_dict(self) -> dict[str, Any]:
        def saved(rollout: Batch) -> dict[str, Any]:
            frames = {"obs": None} if rollout.start_states else {}
            return rollout.tensors() | {"start_states": rollout.start_states} | frames

        return {"waiting": list(map(saved, self.waiting)), "kept": list(map(saved, self.kept))}

    def load_state_dict(self, state: dict[str, Any], info_keys: tuple[str, ...]) -> None:
        waiting, self.kept = (
            [Batch(worker=self._worker, info_keys=info_keys, **saved) for saved in state[part]]
            for part in ("waiting", "kept")
        )
        self.waiting = deque(waiting)
        for rollout in (*waiting, *self.kept):
            if rollout.obs is None:
                self._render(rollout, [0], 1)  # States of another Procgen should fail now, not in an hour.
