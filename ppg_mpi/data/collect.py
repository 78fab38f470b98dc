"""Collecting a rollout: the model acts, the environments step, and the results go into the ring."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from ppg_mpi.data.episodes import numbers_in
from ppg_mpi.data.preemption import Preemption
from ppg_mpi.data.randomness import Purpose, seed_globals
from ppg_mpi.data.ring import Notes, Ring
from ppg_mpi.data.worker import Worker
from ppg_mpi.envs import Masked, Replayable, Step
from ppg_mpi.envs.masks import require_a_legal_action
from ppg_mpi.envs.mixed import rows_by_task
from ppg_mpi.envs.procgen import ProcgenEnvs
from ppg_mpi.envs.spaces import as_array
from ppg_mpi.envs.tensors import is_finite
from ppg_mpi.errors import EnvironmentFailed
from ppg_mpi.machine.graphs import Tensors
from ppg_mpi.machine.inference import Inference
from ppg_mpi.machine.runtime import Runtime
from ppg_mpi.models.phasic import POLICY, VALUE, Inputs, required
from ppg_mpi.state.generators import global_states

# STEP_ARRAYS names the fields of Step that `stacked` joins along the time axis.
STEP_ARRAYS: tuple[str, ...] = (
    "reward",
    "terminated",
    "truncated",
    "real",
    "score",
    "lost_life",
    "shortened",
    "seat_reward",
    "seat_terminated",
    "seat_truncated",
)


def collect(
    workers: list[Worker],
    ring: Ring,
    inference: Inference,
    runtime: Runtime,
    extended: bool,
    preemption: Preemption | None = None,
    kind: Callable[..., "Collection"] | None = None,
) -> dict[int, Notes]:
    """Write the next `nstep` steps of every environment into the ring.

    The rounding of one row's result can depend on the other rows in its batch, so on a CPU each worker
    collects alone. A GPU needs large batches, so it runs all of the rank's workers at once.

    Args:
        workers: This rank's workers.
        ring: The rollout storage.
        inference: Runs the model that chooses the actions.
        runtime: The rank's device, kernels and threads.
        extended: Whether an extension will read the rollout, which then needs more fields.
        preemption: Ends slow workers' rollouts early, if the run uses `preempt`.
        kind: Makes the Collection, for a task that needs a subclass of it.

    Returns:
        Each worker's Notes, to be passed to `Ring.add`.
    """
    together = runtime.on_gpu and not (preemption and preemption.record)
    notes: dict[int, Notes] = {}
    groups = [workers] if together else [[worker] for worker in workers]
    for group in groups:
        notes |= (kind or Collection)(group, ring, inference, runtime, extended).run(preemption)
    if preemption:
        runtime.world.arrive()
    return notes


class Collection:
    """Collects one rollout for a group of workers, whose observations go through the model as one batch.

    Until the rollout ends, only the actions leave the model's device, and only for environments that run on
    the CPU. `collect` describes the arguments.
    """

    def __init__(
        self, workers: list[Worker], ring: Ring, inference: Inference, runtime: Runtime, extended: bool
    ) -> None:
        config = self._config = workers[0].config
        envs = workers[0].envs
        self._workers = workers
        self._ring = ring
        self._inference = inference
        self._model = inference.model
        self._runtime = runtime
        self._extended = extended
        self._number = ring.collected
        self._rows = ring.rows(*(worker.index for worker in workers))
        self._worker_rows = [
            slice(i * config.num_envs, (i + 1) * config.num_envs) for i in range(len(workers))
        ]
        # `_simulator_device` is None for environments that take NumPy arrays and not tensors.
        self._simulator_device = getattr(envs, "device", None)
        self._steps_per_state = config.steps_per_state

        shape = (config.nstep, *envs.observation_spec.shape)
        dtype = getattr(torch, envs.observation_spec.dtype)
        self._obs = ring.slot("obs", self._number, shape, dtype)[self._rows]
        self._obs_at = self._obs.split(1, 1)
        self._final_obs = None
        # No final observations are stored for Procgen, which never shows an episode's last frame.
        if extended and not isinstance(envs, Replayable):
            self._final_obs = ring.slot("final_obs", self._number, shape, dtype)[self._rows]
        self._timeout_value = ring.slot("timeout_value", self._number, shape[:1], torch.float32)[self._rows]
        self._timeout_value.zero_()
        self._state = joined([worker.state for worker in workers])
        # `_columns` gathers the rollout's small fields step by step, so that each reaches the
        # ring buffer in one copy.
        self._columns: dict[str, list[Tensor | None]] = defaultdict(list)
        # `_steps` holds the environments' results, indexed as [time][worker].
        self._steps: list[list[Step]] = []
        # A separate value encoder does not affect the actions, so a model without recurrent state computes
        # its values after the rollout, in larger batches.
        self._defers_values = self._model.arch == "dual" and not self._model.state_size
        self._graphs = runtime.acting_graphs if runtime.kernels.captured_acting else None
        self._weights = [*self._model.parameters(), *self._model.buffers()] if self._graphs else []
        self._threads: ThreadPoolExecutor | None = None
        has_threads = isinstance(envs, ProcgenEnvs) and envs.threads > 0
        # With `env_restarts`, the workers step their Procgen games separately, so that each can
        # handle its own failure.
        self._games_step_together = has_threads and len(workers) > 1 and not config.env_restarts

    @torch.no_grad()
    def run(self, preemption: Preemption | None) -> dict[int, Notes]:
        """Collect the rollout into the ring, and return each worker's Notes."""
        workers = self._workers
        runtime = self._runtime
        first = workers[0]
        if self._extended or runtime.has_users_model or not getattr(first.envs, "is_built_in", False):
            seed_globals(first.seed, Purpose.COLLECTING, first.index, self._number)
        # Procgen's game states are saved at the start of a rollout, so that its frames can be rendered again.
        # The states also record the levels that an extension chooses.
        saves_states = isinstance(first.envs, Replayable) and (
            self._ring.holds_old_rollouts or self._extended
        )
        states = [cast(Replayable, one.envs).save_states() if saves_states else None for one in workers]
        for worker in workers:
            worker.restarts.keep_a_spare()
        noise = np.concatenate(
            [one.action_noise(self._model.distribution, self._number) for one in workers], 1
        )
        with ExitStack() as stack:
            # Note if an environment uses the global random generators, which a resume cannot replay.
            # An extension's episode_options may use them harmlessly, as checkpoints store its
            # results, so it turns the check off.
            if not (getattr(first.envs, "is_built_in", False) or first.restarts.has_options):
                stack.enter_context(self._noting_global_draws())
            # Environments step on threads only if they declare that safe, and only without extensions,
            # whose episode_options may not be thread-safe.
            if runtime.on_gpu and getattr(first.envs, "steps_on_any_thread", False) and not self._extended:
                self._threads = stack.enter_context(
                    ThreadPoolExecutor(min(runtime.environment_threads, len(workers)))
                )
            for t, own_noise in enumerate(runtime.tensor(noise).unsqueeze(2).unbind()):
                self.advance(t, own_noise)
                if preemption and preemption.ends(first.index, self._number, t + 1):
                    break
        return self._finish(states)

    @contextmanager
    def _noting_global_draws(self) -> Iterator[None]:
        """Set the first worker's `draws_globally` if a global random generator is used during the block."""
        # A change of torch's global generator is not blamed on the environment if a user's model may have
        # drawn from it. Nor is it for a simulator, whose replay seeds that generator again.
        with_torch = not self._runtime.has_users_model and self._simulator_device is None
        before = global_states(with_torch)
        yield
        self._workers[0].draws_globally |= global_states(with_torch) != before

    def advance(self, t: int, noise: Tensor) -> None:
        """Choose the actions of step `t` with this sampling noise, and step every environment."""
        columns = self._columns
        obs = self._observe()
        self._obs_at[t].copy_(obs)
        mask = self._mask() if self._workers[0].envs.action_spec.masked else None
        if t % self._steps_per_state == 0:
            columns["state"].append(self._state)
        policy, value, action, state = self._decide(obs, mask, noise)
        columns["mask"].append(mask)
        columns["policy"].append(policy)
        columns["action"].append(action)
        if not self._defers_values:
            columns["value"].append(value)

        steps = self.step_environments(t, action)
        self._steps.append(steps)
        self._carry_on(t, obs, steps, state)

    def _decide(self, obs: Tensor, mask: Tensor | None, noise: Tensor) -> Tensors:
        return self._call("acting", self._act, obs, mask, self._state, noise)

    def _carry_on(self, t: int, obs: Tensor, steps: list[Step], state: Tensor | None) -> None:
        """Record the episodes that this step ended, and clear the model's state for their environments."""
        self._note_ends(t, obs, steps, state)
        if state is not None:
            done = joined([step.done for step in steps])
            self._state = (
                state.masked_fill(self._runtime.tensor(done[:, None, None]), 0)
                if _may_be_set(done)
                else state
            )

    def _act(self, obs: Tensor, mask: Tensor | None, state: Tensor | None, noise: Tensor) -> Tensors:
        """Return the policy's output, the value, the sampled action and the model's next state."""
        outputs = self._inference(Inputs(obs, mask, state), POLICY if self._defers_values else POLICY | VALUE)
        action = self._model.distribution.sample(required(outputs.policy), noise)
        return outputs.policy, outputs.value, action, self._model.next_state(outputs, action)

    def _value_where(self, obs: Tensor, state: Tensor | None, wanted: Tensor) -> Tensors:
        return [self._inference.value_where(Inputs(obs, state=state), wanted)]

    def _call(self, name: str, function: Callable[..., Tensors], *inputs: Tensor | None) -> Tensors:
        """Call `function(*inputs)`, as a CUDA graph if the run uses graphs for acting."""
        if self._graphs is None:
            return function(*inputs)
        self._runtime.world.heartbeat()
        results = self._graphs.call(name, function, inputs, self._weights)
        return [None if result is None else result.clone() for result in results]

    def step_environments(self, t: int, action: Tensor) -> list[Step]:
        """Step the environments with (environment, 1, ...) actions, and record their infos and channels."""
        if self._simulator_device is None:
            taken: Any = action.cpu().numpy()[:, 0]
        else:
            # NaN actions are replaced, since they could crash a simulator, whose observations are checked for
            # NaN only after the rollout.
            taken = action[:, 0].nan_to_num().to(self._simulator_device)
        actions = [taken[rows] for rows in self._worker_rows]
        start = time.perf_counter()
        if self._games_step_together:
            steps = ProcgenEnvs.step_together([cast(ProcgenEnvs, one.envs) for one in self._workers], actions)
        else:
            each = map if self._threads is None else self._threads.map
            steps = list(each(Worker.step, self._workers, actions))
        self._runtime.stopwatch.seconds["environment"] += time.perf_counter() - start

        for worker, step in zip(self._workers, steps, strict=True):
            worker.episodes.note(step)
        first = self._workers[0]
        if first.info_keys:
            self._columns["info_values"].append(self._tensor(list(map(_infos, self._workers, steps))))
        if first.channel_sizes and self._extended:
            values = [np.hstack([step.channels[name] for name, _ in first.channel_sizes]) for step in steps]
            self._columns["channel_values"].append(self._tensor(values))
        return steps

    def _observe(self) -> Tensor:
        seen = [worker.envs.observe() for worker in self._workers]
        if self._simulator_device is None:
            # NumPy observations are cheap to check for NaN at every step, which keeps NaN
            # actions from the environment.
            for worker, obs in zip(self._workers, seen, strict=True):
                if rows := worker.envs.observation_spec.non_finite_rows(obs):
                    raise self._non_finite(worker, "observation", rows[0])
        # Procgen's frames are in pinned memory, so each worker's are sent first and joined on the device.
        if self._games_step_together:
            return self._tensor(list(map(self._runtime.tensor, seen)))
        return self._tensor(seen)

    def _mask(self) -> Tensor:
        masks = []
        for worker in self._workers:
            mask = cast(Masked, worker.envs).action_mask()
            where = f"of worker {worker.index} ({self._config.env_name})"
            require_a_legal_action(mask, worker.envs.action_spec, where)
            masks.append(mask.copy())
        return self._tensor(masks)

    def _note_ends(self, t: int, obs: Tensor, steps: list[Step], state: Tensor | None) -> None:
        """Record the episodes' last observations, and their values where a time limit has cut them short."""
        truncated = joined([step.truncated for step in steps])
        may_time_out = _may_be_set(truncated)
        if not may_time_out and self._final_obs is None:
            return
        # Without final observations, those from before the step stand in. NumPy observations are read from
        # the ring buffer's copy, since the step may have overwritten the environment's array.
        before = self._obs_at[t] if self._simulator_device is None else obs
        finals = [
            before[rows] if step.final_obs is None else self._tensor([step.final_obs])
            for step, rows in zip(steps, self._worker_rows, strict=True)
        ]
        final_obs = joined(finals)
        if self._final_obs is not None:
            self._final_obs[:, t : t + 1] = final_obs
        if may_time_out:
            (value,) = self._call(
                "the value at a time limit", self._value_where, final_obs, state, self._tensor([truncated])
            )
            self._timeout_value[:, t : t + 1] = value

    def _finish(self, start_states: list[list[bytes] | None]) -> dict[int, Notes]:
        """Write the remaining fields to the ring, check them, and return each worker's Notes."""
        length = len(self._steps)
        last_obs = self._observe()
        # A rollout that preemption cut short is padded with `last_obs`, so that its last collected step is
        # followed by the observation that it led to.
        self._obs[:, length:] = last_obs
        fields = {name: joined(column, 1) for name, column in self._columns.items()}
        if "value" not in fields:
            fields["value"] = self._inference.value(Inputs(self._obs[:, :length]))
        is_read = self._extended or self._config.adapts_lr
        policy = fields["policy"] if is_read else fields.pop("policy")
        fields["log_prob"] = self._model.distribution.log_prob(policy, fields["action"])

        outcomes = [stacked(own) for own in zip(*self._steps, strict=True)]
        results = {
            name: np.concatenate([getattr(own, name).T for own in outcomes])
            for name in ("reward", "terminated", "done", "real")
        }
        if tasks := rows_by_task(self._workers[0].envs):
            of_row = np.repeat(range(len(tasks)), [rows.stop - rows.start for rows in tasks.values()])
            results["task"] = np.tile(of_row[:, None], (len(self._workers), length))
        self._arrange(fields, results, outcomes)
        fields |= {name: self._runtime.tensor(values) for name, values in results.items()}
        for name, values in fields.items():
            if values is not None:
                self._ring.write(name, self._number, self._rows, self._padded(name, values))
        self._ring.write("last_obs", self._number, self._rows, last_obs)
        if self._state is not None:
            self._ring.write("last_state", self._number, self._rows, self._state)

        notes = {}
        for worker, rows, outcome, states in zip(
            self._workers, self._worker_rows, outcomes, start_states, strict=True
        ):
            self._require_finite(worker, outcome)
            worker.episodes.record(outcome)
            worker.state = None if self._state is None else self._state[rows]
            real = np.zeros((self._config.num_envs, self._config.nstep), bool)
            real[:, :length] = results["real"][rows]
            notes[worker.index] = Notes(real, length)
            if states:
                action = self._padded("action", fields["action"][rows]).cpu().numpy()
                states = cast(Replayable, worker.envs).with_choices(states)
                notes[worker.index] = Notes(real, length, states, action)
        return notes

    def _arrange(
        self, fields: dict[str, Tensor], results: dict[str, np.ndarray], outcomes: list[Step]
    ) -> None:
        """Let a subclass change the model's `fields` and the environments' `results` before storing them."""

    def _padded(self, name: str, values: Tensor) -> Tensor:
        """Pad a preempted rollout's field to full length, with zeros or with masks that allow everything."""
        entries = self._config.nstep // (self._config.steps_per_state if name == "state" else 1)
        if values.shape[1] == entries:
            return values
        padded = values.new_full((len(values), entries, *values.shape[2:]), name == "mask")
        padded[:, : values.shape[1]] = values
        return padded

    def _require_finite(self, worker: Worker, outcome: Step) -> None:
        batch = self._ring.batch_of(self._number, worker.index)
        if self._simulator_device is not None:
            spec = worker.envs.observation_spec
            for obs in (batch.obs, required(batch.last_obs)):
                steps = obs.flatten(0, 1)
                if not is_finite(spec, steps) and (rows := spec.non_finite_rows(as_array(steps))):
                    raise self._non_finite(worker, "observation", rows[0] // obs.shape[1])
        checked = {
            "reward": outcome.by_seat().reward.T,
            "value estimate": as_array(batch.value),
            "observation at a time limit": as_array(batch.timeout_value),
        }
        for what, array in checked.items():
            if not np.isfinite(array).all():
                raise self._non_finite(worker, what, np.argwhere(~np.isfinite(array))[0, 0])

    def _non_finite(self, worker: Worker, what: str, row: int) -> EnvironmentFailed:
        return EnvironmentFailed(
            f"Worker {worker.index} got a non-finite {what} (row {row} of its batch) in rollout "
            f"{self._number}. Check the environment for NaN and overflow."
        )

    def _tensor(self, parts: list[Any]) -> Tensor:
        """Join the workers' arrays of one step into an (environment, 1, ...) tensor on the model's device."""
        return self._runtime.tensor(joined(parts)[:, None])


def stacked(steps: Sequence[Step]) -> Step:
    """Join one worker's steps into a Step whose fields are NumPy arrays of shape (time, environment)."""
    arrays: dict[str, Any] = {}
    for name, column in zip(Step._fields, zip(*steps, strict=True), strict=True):
        given = next((one for one in column if one is not None), None)
        if name in STEP_ARRAYS and given is not None:
            library: Any = torch if isinstance(given, Tensor) else np
            # A step in which the environments failed lacks Step's optional arrays, so they
            # are filled with zeros.
            filled = [library.zeros_like(given) if one is None else one for one in column]
            arrays[name] = as_array(torch.stack(filled)) if library is torch else np.array(filled)
    return Step(**arrays)


def _may_be_set(flags: Any) -> bool:
    """Return whether any flag may be true. Tensors are not read, since that would wait for the device."""
    return not isinstance(flags, np.ndarray) or np.count_nonzero(flags) > 0


def _infos(worker: Worker, step: Step) -> np.ndarray:
    """Return the (environment, key) values of the worker's `info_keys`, with NaN where an info lacks a key.

    The dtype is float64, which holds a level's number exactly.
    """
    keys = worker.info_keys
    infos = [step.info_of(env) for env in range(len(step.reward))]
    worker.info_names.update(*infos)
    rows = [numbers_in(info, keys, "info_keys") for info in infos]
    return np.array([[row.get(key, np.nan) for key in keys] for row in rows], np.float64)


def joined(parts: list[Any], axis: int = 0) -> Any:
    """Concatenate tensors or arrays. A single part is returned without a copy, and Nones give None."""
    if len(parts) == 1 or parts[0] is None:
        return parts[0]
    return torch.cat(parts, axis) if isinstance(parts[0], Tensor) else np.concatenate(parts, axis)
