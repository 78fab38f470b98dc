"""The rollout storage of one rank: a preallocated ring buffer on the model's device."""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ppg_mpi.config import Config
from ppg_mpi.data.batch import OBSERVATIONS, PER_SEQUENCE_FIELDS, Batch
from ppg_mpi.data.worker import Worker
from ppg_mpi.envs import Replayable
from ppg_mpi.errors import InputError
from ppg_mpi.machine.runtime import Runtime
from ppg_mpi.models.phasic import required

# HOST_OBS names the ring buffer's field in host memory for old observations that do not fit on the GPU.
HOST_OBS = "host_obs"


class Notes(NamedTuple):
    """What the CPU knows about one worker's rollout, so that it need not read from the device."""

    real: np.ndarray  # `real` flags the steps that are not padding, in the shape (environment, time).
    # `length` is the number of steps collected, which is less than `nstep` if preemption
    # cut the rollout short.
    length: int
    # For Procgen, whose frames can be rendered again: the environments' states at the start of the rollout,
    # and the actions that followed.
    start_states: list[bytes] | None = None
    action: np.ndarray | None = None


class Ring:
    """Stores a rank's rollouts. Each field of Batch is one tensor of shape (slot, environment, time, ...).

    Rollouts are numbered from 0, and rollout n is stored in slot n modulo the field's number of slots. Each
    worker owns a slice of the environment axis. A new rollout is "waiting" until the policy phase trains on
    it. After that it is "kept", with its value targets, for as long as a later phase will read it. Only the
    fields that such phases read have slots for kept rollouts.

    Between iterations, every field has a free slot. So the next rollout does not overwrite the views that
    `state_dict` has returned at that time.

    Args:
        config: The run's settings.
        workers: This rank's workers.
        runtime: Gives the model's device.
        keep: How many rollouts the phases look back, the latest included.
        kept_fields: The fields that the phases read from kept rollouts, or None for all fields.
        frames: Where kept observations are stored: "device" or "host". With "replay" they are not stored, and
            are rendered again when needed.
    """

    def __init__(
        self,
        config: Config,
        workers: Sequence[Worker],
        runtime: Runtime,
        keep: int,
        kept_fields: Collection[str] | None,
        frames: str,
    ) -> None:
        self.collected = 0  # The rollouts in range(trained, collected) are waiting to be trained on.
        # The rollouts in range(oldest, trained) have been trained on, and are kept for later phases.
        self.trained = 0
        self.oldest = 0
        self._config = config
        self._workers = {worker.index: worker for worker in workers}
        self._runtime = runtime
        self._kept_fields = kept_fields
        self._frames = frames
        self._old_obs_field = "obs" if frames == "device" else HOST_OBS
        self._most_slots = keep + config.staleness
        # The ring buffer has no more slots than the run has rollouts, so that a short run
        # allocates less memory.
        iterations = math.ceil(
            config.interacts_total / (config.num_envs * config.nstep * (config.workers or 1))
        )
        self._slots = min(self._most_slots, iterations + config.staleness)
        self._fields: dict[str, Tensor] = {}
        self._notes: dict[tuple[int, int], Notes] = {}  # `_notes` is keyed by (rollout number, worker index).
        # `_saved_kept` caches each old rollout's checkpoint form, because the run's state is
        # saved in every iteration.
        self._saved_kept: dict[tuple[int, int], dict[str, Any]] = {}
        # `_unrendered` holds the rollouts that were loaded without their frames, which are
        # rendered at first use.
        self._unrendered: set[tuple[int, int]] = set()

    @property
    def holds_old_rollouts(self) -> bool:
        """Whether a rollout can still be needed after the iteration that collected it."""
        return self._config.staleness > 0 or self._is_kept("action")

    def rows(self, *workers: int) -> slice:
        """Return the slice of the environment axis that belongs to these consecutive workers."""
        first = min(self._workers)
        size = self._config.num_envs
        return slice((workers[0] - first) * size, (workers[-1] + 1 - first) * size)

    def slot(self, name: str, number: int, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Return the storage of one field of rollout `number` for all workers, allocating it if needed.

        `shape` is the field's shape for one environment.
        """
        self.make_room(number)
        if name not in self._fields:
            slots = self._slots if self._is_kept(name) else self._config.staleness + 1
            is_on_host = self._frames == "host" and name in (HOST_OBS, "final_obs")
            device = "cpu" if is_on_host else self._runtime.device
            # Observations are left uninitialised, so that the operating system commits their memory only as
            # they are written.
            allocate = torch.empty if name in (*OBSERVATIONS, HOST_OBS) else torch.zeros
            environments = len(self._workers) * self._config.num_envs
            self._fields[name] = allocate((slots, environments, *shape), dtype=dtype, device=device)
        field = self._fields[name]
        return field[number % len(field)]

    def write(self, name: str, number: int, rows: slice, values: Tensor) -> None:
        """Store `values` in one field of rollout `number`, for the environments in `rows`."""
        self.slot(name, number, values.shape[1:], values.dtype)[rows] = values

    def begin_as_copy(self, name: str, original: str) -> None:
        """Create the field `name` as a copy of `original`, unless it exists already.

        This gives the field a value in the rollouts that were stored without it.
        """
        if name not in self._fields:
            self._fields[name] = self._fields[original].clone()

    def add(self, notes: dict[int, Notes]) -> None:
        """Mark the rollout that has just been written as waiting. `notes` has an entry for each worker."""
        self._notes |= {(self.collected, worker): own for worker, own in notes.items()}
        self._unrendered -= {(self.collected, worker) for worker in notes}
        self.collected += 1

    def notes(self, number: int, worker: int) -> Notes:
        """Return the Notes on one worker's part of rollout `number`."""
        return self._notes[number, worker]

    def waiting(self, number: int, worker: int) -> Batch:
        """Return one worker's part of a waiting rollout, as views that later rollouts will overwrite."""
        self._render_if_missing("obs", number, worker)
        return self.batch_of(number, worker).replace(all_real=bool(self.notes(number, worker).real.all()))

    def batch_of(self, number: int, worker: int) -> Batch:
        """Return the fields of one worker's rollout that have been written, even before `add` is called."""
        views = self._views(number, worker, self._fields.keys() - {"target", HOST_OBS})
        return self._batch(worker, views).map(self._runtime.tensor)

    def keep_oldest_waiting(self, targets: dict[int, Tensor]) -> None:
        """Mark the oldest waiting rollout as trained on, and store each worker's value targets with it."""
        number = self.trained
        for worker, target in targets.items():
            rows = self.rows(worker)
            if self._is_kept("target"):
                self.write("target", number, rows, target)
            if self._frames == "host" and self._is_kept(HOST_OBS):
                self.write(HOST_OBS, number, rows, self._views(number, worker, ["obs"])["obs"])
        self.trained += 1

    def forget_all_but(self, count: int) -> None:
        """Drop all kept rollouts except the latest `count`."""
        oldest = max(self.oldest, self.trained - count)
        for key in itertools.product(range(self.oldest, oldest), self._workers):
            del self._notes[key]
            self._saved_kept.pop(key, None)
            self._unrendered.discard(key)
        self.oldest = oldest

    def spans(
        self, worker: int, places: np.ndarray, length: int, with_next: bool = False
    ) -> tuple[Batch, np.ndarray]:
        """Gather spans of consecutive steps from one worker's kept rollouts.

        Args:
            worker: The worker's index.
            places: (span, 3), each span's rollout number, environment within the worker, and first step.
            length: The number of steps in each span.
            with_next: Whether the batch must be able to give `next_obs`.

        Returns:
            A batch with the axes (span, time), and its `real` flags as a NumPy array.
        """
        nstep = self._config.nstep
        number, env, start = places.T
        sequence = (number % self._slots) * len(self._workers) * self._config.num_envs
        sequence += self.rows(worker).start + env
        time = start[:, None] + np.arange(length)
        names = [
            name
            for name in self._fields
            if self._is_kept(name) and name not in ("obs", "final_obs", HOST_OBS)
        ]
        whole = self._batch(worker, {name: self._fields[name].flatten(0, 1) for name in names})
        batch = whole.take(self._runtime.tensor(sequence[:, None] * nstep + time))
        real = np.empty(time.shape, bool)
        for one in np.unique(number).tolist():
            own = number == one
            real[own] = self.notes(one, worker).real[env[own, None], time[own]]

        # `with_next` fetches the frame after each sequence too. At a rollout's end,
        # `last_obs` takes its place.
        if with_next:
            time = np.concatenate([time, np.minimum(time[:, -1:] + 1, nstep - 1)], 1)
        if self._frames == "replay":
            frames = self._replayed(worker, number, env, time)
        else:
            for one in np.unique(number).tolist():
                self._render_if_missing(self._old_obs_field, one, worker)
            frames = self._gathered(self._old_obs_field, sequence[:, None] * nstep + time)
        frames = self._runtime.tensor(frames)
        batch = batch.replace(
            obs=frames[:, :length], all_real=bool(real.all()), **dict.fromkeys(PER_SEQUENCE_FIELDS)
        )
        if with_next and "final_obs" in self._fields and self._is_kept("final_obs"):
            final_obs = self._gathered("final_obs", sequence[:, None] * nstep + time[:, :length])
            batch = batch.replace(final_obs=self._runtime.tensor(final_obs))
        if with_next:
            ends_rollout = self._runtime.tensor(start + length == nstep).view(-1, *[1] * (frames.ndim - 1))
            last_obs = required(whole.last_obs)[self._runtime.tensor(sequence)]
            batch = batch.replace(last_obs=torch.where(ends_rollout, last_obs, frames[:, length:]))
        return batch, real

    def state_dict(self, worker: int, copy: bool) -> dict[str, Any]:
        """Return one worker's waiting and kept rollouts.

        Without `copy`, the result holds views of the ring. Views that are taken between iterations stay valid
        while the next rollout is collected.
        """
        waiting = self._fields.keys() - {"target", HOST_OBS}
        kept = set(filter(self._is_kept, self._fields))
        numbers = range(self.oldest, self.trained) if kept else ()
        for number in numbers:
            if (number, worker) not in self._saved_kept:
                self._saved_kept[number, worker] = self._saved(number, worker, kept)
        parts = {
            "waiting": [
                self._saved(number, worker, waiting) for number in range(self.trained, self.collected)
            ],
            "kept": [self._saved_kept[number, worker] for number in numbers],
        }
        if copy:
            parts = {name: list(map(_copied, rollouts)) for name, rollouts in parts.items()}
        return {"collected": self.collected, **parts}

    def load_state_dict(self, worker: int, state: dict[str, Any]) -> None:
        self._saved_kept = {}
        self.collected = state["collected"]
        self.trained = self.collected - len(state["waiting"])
        self.oldest = self.trained - len(state["kept"])
        for number, saved in enumerate([*state["kept"], *state["waiting"]], self.oldest):
            self._load(number, worker, dict(saved))

    def _gathered(self, name: str, steps: np.ndarray) -> Tensor:
        """Gather steps of a field on any device. `steps` indexes the field's first three axes, flattened."""
        field = self._fields[name].flatten(0, 2)
        indices = torch.from_numpy(steps).flatten()
        if field.is_cpu:
            rows = self._runtime.host_buffer((len(indices), *field.shape[1:]), field.dtype)
            return torch.index_select(field, 0, indices, out=rows).unflatten(0, steps.shape)
        return field.index_select(0, self._runtime.tensor(indices)).unflatten(0, steps.shape)

    def _saved(self, number: int, worker: int, names: Collection[str]) -> dict[str, Any]:
        notes = self.notes(number, worker)
        saved = self._views(number, worker, names)
        if HOST_OBS in saved:
            saved["obs"] = saved.pop(HOST_OBS)
        if notes.start_states:
            saved.pop("obs", None)
        # `final_obs` is valid only at steps that end an episode, so a checkpoint saves only those.
        if "final_obs" in saved:
            saved["final_obs"] = saved["final_obs"][saved["done"].to(saved["final_obs"].device)]
        return saved | {"length": notes.length, "start_states": notes.start_states}

    def _load(self, number: int, worker: int, saved: dict[str, Any]) -> None:
        start_states = saved.pop("start_states")
        action = saved["action"].cpu().numpy().copy() if start_states else None
        real = saved["real"].cpu().numpy().copy()
        self._notes[number, worker] = Notes(real, saved.pop("length"), start_states, action)
        if "final_obs" in saved:
            ends = saved["final_obs"]
            saved["final_obs"] = saved["obs"].to(ends.device, copy=True)
            saved["final_obs"][saved["done"].to(ends.device)] = ends
        is_waiting = number >= self.trained
        if "obs" in saved and not is_waiting:
            saved[self._old_obs_field] = saved.pop("obs")
        for name, values in saved.items():
            if is_waiting or self._is_kept(name):
                self.write(name, number, self.rows(worker), values)
        if start_states:
            self._unrendered.add((number, worker))
            # Render one frame now, so that states from an incompatible Procgen build fail at once.
            self._render(worker, [(number, 0)], 1)

    def _is_kept(self, name: str) -> bool:
        if name in ("obs", HOST_OBS):
            if self._frames == "replay" or name != self._old_obs_field:
                return False
            name = "obs"
        return self._kept_fields is None or name in self._kept_fields

    def make_room(self, number: int) -> None:
        """Add slots for rollout `number`, if the run goes on for longer than the ring was sized for.

        A ring with fewer than its full number of slots has never wrapped around, so each rollout stays in its
        slot.
        """
        if self._slots == self._most_slots or number < self._slots:
            return
        self._slots = min(self._most_slots, 2 * (number + 1))
        self._saved_kept = {}
        for name, old in self._fields.items():
            if self._is_kept(name):
                self._fields[name] = old.new_empty(self._slots, *old.shape[1:])
                self._fields[name][: len(old)] = old

    def _views(self, number: int, worker: int, names: Collection[str]) -> dict[str, Tensor]:
        rows = self.rows(worker)
        return {
            name: field[number % len(field), rows] for name, field in self._fields.items() if name in names
        }

    def _batch(self, worker: int, tensors: dict[str, Any]) -> Batch:
        own = self._workers[worker]
        tensors = {"obs": None} | tensors
        return Batch(worker=worker, info_keys=own.info_keys, channel_sizes=own.channel_sizes, **tensors)

    def _render_if_missing(self, name: str, number: int, worker: int) -> None:
        if (number, worker) in self._unrendered:
            trajectories = [(number, env) for env in range(self._config.num_envs)]
            frames = self._render(worker, trajectories, self._config.nstep)
            self.write(name, number, self.rows(worker), frames)
            self._unrendered.remove((number, worker))

    def _replayed(self, worker: int, number: np.ndarray, env: np.ndarray, time: np.ndarray) -> Tensor:
        """Render the frames of some spans again. `time` is (span, time); `number` and `env` are (span,)."""
        spec = self._workers[worker].envs.observation_spec
        frames = self._runtime.host_buffer((*time.shape, *spec.shape), getattr(torch, spec.dtype))
        # `spans` groups the indices of the requested sequences by (rollout, environment).
        spans: dict[tuple[int, int], list[int]] = defaultdict(list)
        for span, trajectory in enumerate(zip(number.tolist(), env.tolist(), strict=True)):
            spans[trajectory].append(span)
        # Trajectories that are needed up to the same step are rendered in one call, which divides them among
        # its threads.
        trajectories: dict[int, list[tuple[int, int]]] = defaultdict(list)
        for trajectory, own in spans.items():
            trajectories[int(time[own].max()) + 1].append(trajectory)
        for steps, alike in trajectories.items():
            for trajectory, rendered in zip(alike, self._render(worker, alike, steps), strict=True):
                for span in spans[trajectory]:
                    torch.index_select(rendered, 0, torch.from_numpy(time[span]), out=frames[span])
        return frames

    def _render(self, worker: int, trajectories: Sequence[tuple[int, int]], steps: int) -> Tensor:
        """Render the first `steps` frames of each trajectory, which is given as (rollout, environment)."""
        envs = self._workers[worker].envs
        if not isinstance(envs, Replayable):
            raise InputError(
                "The checkpoint holds Procgen states, which these environments cannot replay. "
                "Install the Procgen package that run.json names."
            )
        states = []
        actions = []
        for number, env in trajectories:
            notes = self.notes(number, worker)
            assert notes.start_states is not None and notes.action is not None
            states.append(notes.start_states[env])
            actions.append(notes.action[env, :steps])
        return torch.from_numpy(envs.replay(states, np.stack(actions), self._runtime.world.heartbeat))


def _copied(saved: dict[str, Any]) -> dict[str, Any]:
    return {name: one.clone() if isinstance(one, Tensor) else one for name, one in saved.items()}
