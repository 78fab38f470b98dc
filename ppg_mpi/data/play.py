"""Playing one rollout, and recording it as a Batch for each worker."""

import time
from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from ppg_mpi.data.batch import Batch
from ppg_mpi.data.episodes import numbers_in
from ppg_mpi.data.preemption import Preemption
from ppg_mpi.data.randomness import Purpose, seed_globals
from ppg_mpi.data.worker import Worker
from ppg_mpi.envs import Masked, Replayable, Step
from ppg_mpi.envs.masks import require_a_legal_action
from ppg_mpi.envs.protocol import Rows
from ppg_mpi.envs.spaces import as_array
from ppg_mpi.envs.tensors import is_finite
from ppg_mpi.errors import SharedError
from ppg_mpi.machine.inference import infer
from ppg_mpi.machine.runtime import Runtime
from ppg_mpi.models.phasic import ABSENT, POLICY, VALUE, Inputs, PhasicValueModel


def play(
    workers: list[Worker],
    model: PhasicValueModel,
    runtime: Runtime,
    extended: bool,
    preemption: Preemption | None = None,
) -> list[Batch]:
    """The next `nstep` steps of every environment. `extended` says that an extension will read them.

    A row's rounding can depend on the rest of its batch, so on a CPU each worker plays alone. A GPU needs
    large batches, and gets all of the rank's workers at once.
    """
    together = runtime.on_gpu and not (preemption and preemption.record)
    groups = [workers] if together else [[worker] for worker in workers]
    rollouts = [
        one for group in groups for one in _Collector(group, model, runtime, extended).play(preemption)
    ]
    if preemption:
        runtime.world.arrive()
    return rollouts


class _Collector:
    """Plays one rollout of some workers, whose environments go through the model together."""

    def __init__(
        self, workers: list[Worker], model: PhasicValueModel, runtime: Runtime, extended: bool
    ) -> None:
        self._workers, self._model, self._runtime, self._extended = workers, model, runtime, extended
        config, spec = workers[0].config, workers[0].envs.observation_spec
        self._rows = [slice(i * config.num_envs, (i + 1) * config.num_envs) for i in range(len(workers))]
        shape = (len(workers) * config.num_envs, config.nstep)
        self._device = getattr(workers[0].envs, "device", None)  # of a simulator that speaks torch
        self._obs: Any = (
            np.empty((*shape, *spec.shape), spec.dtype)
            if self._device is None
            else torch.empty((*shape, *spec.shape), dtype=getattr(torch, spec.dtype), device=self._device)
        )
        self._timeout_value = torch.zeros(shape, dtype=torch.float32)
        self._state = _joined([worker.state for worker in workers])
        self._columns: dict[str, list[Tensor]] = defaultdict(list)  # by field of Batch, an entry a step
        self._steps: list[list[Step]] = []  # by time, then by worker
        # A value encoder of its own has no say in the actions. Without a state to keep, it can run while the
        # environments step, or afterwards in larger batches.
        self._values_apart = model.arch == "dual" and not model.state_size
        self._threads: ThreadPoolExecutor | None = None

    @torch.no_grad()
    def play(self, preemption: Preemption | None) -> list[Batch]:
        workers, runtime, first = self._workers, self._runtime, self._workers[0]
        seed_globals(first.seed, Purpose.PLAYING, first.index, first.rollouts_played)
        saved = [
            worker.envs.save_states() if isinstance(worker.envs, Replayable) else None for worker in workers
        ]
        noise = np.concatenate([worker.action_noise(self._model.distribution) for worker in workers], 1)
        with ExitStack() as stack:
            # Users' code, in an environment or in an extension's episode_options, may not be thread-safe.
            if runtime.on_gpu and getattr(first.envs, "steps_on_any_thread", False) and not self._extended:
                self._threads = stack.enter_context(ThreadPoolExecutor(min(runtime.cores, len(workers))))
            for t, own_noise in enumerate(runtime.tensor(noise).unsqueeze(2).unbind()):
                self._play_step(t, own_noise)
                if preemption and preemption.ends(first.index, first.rollouts_played, t + 1):
                    break
        tensors = self._tensors()
        return [
            self._rollout(worker, steps, states, {name: one[rows] for name, one in tensors.items()})
            for worker, rows, states, *steps in zip(workers, self._rows, saved, *self._steps, strict=True)
        ]

    def _play_step(self, t: int, noise: Tensor) -> None:
        model, columns, workers = self._model, self._columns, self._workers
        seen = [_finite_obs(worker, worker.envs.observe()) for worker in workers]
        self._obs[:, t] = obs = _joined(seen)
        mask = _joined(list(map(_mask, workers))) if workers[0].config.action_mask else ABSENT
        if t % workers[0].steps_per_state == 0:
            columns["state"].append(self._state)
        wanted = POLICY if self._values_apart else POLICY | VALUE
        outputs = infer(model, Inputs(_one_step(obs), mask, self._state), wanted, self._runtime)
        action = model.distribution.sample(outputs.policy, noise)
        state = model.next_state(outputs, action)
        columns["mask"].append(mask)
        columns["policy"].append(outputs.policy)
        columns["action"].append(action)
        if not self._values_apart:
            columns["value"].append(outputs.value)
        taken = action.cpu().numpy() if self._device is None else action.to(self._device)
        self._steps.append(steps := self._step(taken[:, 0], t))
        if workers[0].info_keys:
            columns["info_values"].append(_joined(list(map(_info_values, workers, steps))))
        for worker, rows, step in zip(workers, self._rows, steps, strict=True):
            worker.episodes.note(step)
            if step.timed_out:
                cut_off = [rows.start + env for env in step.timed_out]
                final_obs = _one_step(_finite_obs(worker, _stacked(step.timed_out)))
                final = Inputs(final_obs, state=ABSENT if state is None else state[cut_off])
                self._timeout_value[cut_off, t] = infer(model, final, VALUE, self._runtime).value[:, 0].cpu()
        if state is not None:
            done = torch.as_tensor(_joined([step.done for step in steps])).cpu()
            self._state = state.cpu().masked_fill(done[:, None, None], 0)

    def _step(self, action: Any, t: int) -> list[Step]:
        pairs = zip(self._workers, self._rows, strict=True)
        if self._threads is None:
            start = time.perf_counter()
            steps = [worker.envs.step(action[rows]) for worker, rows in pairs]
        else:
            pending = [self._threads.submit(worker.envs.step, action[rows]) for worker, rows in pairs]
            if self._values_apart:
                inputs = Inputs(_one_step(self._obs[:, t]))
                self._columns["value"].append(infer(self._model, inputs, VALUE, self._runtime).value)
            start = time.perf_counter()
            steps = [future.result() for future in pending]
        self._runtime.stopwatch.seconds["environment"] += time.perf_counter() - start
        return steps

    def _tensors(self) -> dict[str, Tensor]:
        """The fields that came from the model, for all these workers. The large ones stay with a simulator,
        and all else is on the CPU.
        """
        tensors = {name: _joined(column, 1) for name, column in self._columns.items()}
        tensors["obs"] = obs = torch.as_tensor(self._obs)[:, : len(self._steps)].contiguous()
        if "value" not in tensors:
            tensors["value"] = infer(self._model, Inputs(obs), VALUE, self._runtime).value
        is_read = self._extended or self._workers[0].config.adapts_lr
        policy = tensors["policy"] if is_read else tensors.pop("policy")
        tensors["log_prob"] = self._model.distribution.log_prob(policy, tensors["action"])
        tensors |= {
            "timeout_value": self._timeout_value[:, : len(self._steps)].contiguous(),
            "last_state": self._state,
        }
        places = dict.fromkeys(("obs", "action", "policy"), self._device)
        return {name: one.to(places.get(name) or "cpu") for name, one in tensors.items() if one is not None}

    def _rollout(
        self, worker: Worker, steps: list[Step], saved: list[bytes] | None, fields: dict[str, Any]
    ) -> Batch:
        if self._device is not None:  # The logs and the rewards' scale are worked out on the host.
            columns: Any = [step.reward for step in steps], [step.done for step in steps]
            rewards, ends = (torch.stack(column).cpu().numpy() for column in columns)
            steps = [step._replace(reward=r, done=d) for step, r, d in zip(steps, rewards, ends, strict=True)]
        fields["last_obs"] = _one_step(_finite_obs(worker, worker.envs.observe())).clone()
        reward = _finite(worker, "reward", np.stack([step.reward for step in steps], 1))
        done = np.stack([step.done for step in steps], 1)
        arrays = {"reward": reward, "done": done}
        _finite(worker, "value estimate", fields["value"].numpy())
        real, terminated = np.ones_like(done), done.copy()
        for t in np.flatnonzero(done.any(0)).tolist():
            if steps[t].skipped or steps[t].timed_out:
                real[list(steps[t].skipped), t] = terminated[[*steps[t].skipped, *steps[t].timed_out], t] = (
                    False
                )
        arrays |= {"terminated": terminated} | ({} if real.all() else {"real": real})
        if self._extended and any(step.timed_out or step.terminal for step in steps):
            arrays["final_obs"] = _final_obs(steps, done, as_array(fields["obs"]))
        worker.episodes.record(steps)
        worker.rollouts_played += 1
        worker.state = fields.get("last_state", ABSENT)
        fields |= {name: torch.from_numpy(array) for name, array in arrays.items()}
        return Batch(
            worker=worker.index,
            info_keys=worker.info_keys,
            start_states=saved and cast(Replayable, worker.envs).with_choices(saved),
            **fields,
        )


def _final_obs(steps: list[Step], done: np.ndarray, obs: np.ndarray) -> np.ndarray:
    final, episode = np.zeros((len(done), done.sum(1).max(), *obs.shape[2:]), obs.dtype), done.cumsum(1) - 1
    for env, t in np.argwhere(done).tolist():
        final[env, episode[env, t]] = as_array(
            steps[t].timed_out.get(env, steps[t].terminal.get(env, obs[env, t]))
        )
    return final


def _info_values(worker: Worker, step: Step) -> Tensor:
    """In float64, which holds a level's number exactly. NaN where an info lacks the key."""
    infos = map(step.info_of or (lambda env: step.infos.get(env, {})), range(len(step.done)))
    rows = [numbers_in(info, worker.info_keys, "info_keys") for info in infos]
    return torch.tensor(
        [[[row.get(key, np.nan) for key in worker.info_keys]] for row in rows], dtype=torch.float64
    )


def _mask(worker: Worker) -> Tensor:
    mask = cast(Masked, worker.envs).action_mask()
    require_a_legal_action(
        mask, worker.envs.action_spec, f"of worker {worker.index} ({worker.config.env_name})"
    )
    return torch.from_numpy(mask[:, None].copy())


def _finite_obs(worker: Worker, obs: Any) -> Any:
    # Checked at once: the action for a NaN observation is NaN too, and that can crash a simulator.
    spec = worker.envs.observation_spec
    if not (isinstance(obs, Tensor) and is_finite(spec, obs)) and (
        rows := spec.non_finite_rows(as_array(obs))
    ):
        raise _non_finite(worker, "observation", rows[0])
    return obs


def _finite(worker: Worker, what: str, array: np.ndarray) -> np.ndarray:
    if not np.isfinite(array).all():
        raise _non_finite(worker, what, np.argwhere(~np.isfinite(array))[0, 0])
    return array


def _non_finite(worker: Worker, what: str, row: int) -> SharedError:
    return SharedError(
        f"Worker {worker.index} got a non-finite {what} (row {row} of its batch) in rollout "
        f"{worker.rollouts_played}. Check the environment for NaN and overflow."
    )


def _joined(parts: list[Any], axis: int = 0) -> Any:
    if len(parts) == 1 or parts[0] is None:
        return parts[0]
    return torch.cat(parts, axis) if isinstance(parts[0], Tensor) else np.concatenate(parts, axis)


def _stacked(table: Mapping[int, Any]) -> Any:
    return table.rows if isinstance(table, Rows) else np.stack(list(table.values()))


def _one_step(obs: Any) -> Tensor:
    """Each environment's observation as a sequence of length 1."""
    return torch.as_tensor(obs[:, None])
