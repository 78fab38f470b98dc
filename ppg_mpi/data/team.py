"""Playing a rollout: workers whose environments go through the model together."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppg_mpi.data.batch import Batch, infer
from ppg_mpi.data.worker import Worker
from ppg_mpi.envs import Replayable, Step
from ppg_mpi.machine.runtime import Runtime
from ppg_mpi.models.phasic import ABSENT, POLICY, VALUE, Inputs, PhasicValueModel


def play(workers: list[Worker], model: PhasicValueModel, runtime: Runtime) -> list[Batch]:
    """The next `nstep` steps of every environment, with raw rewards.

    A row's rounding can depend on the rest of its batch, so on a CPU each worker is a team of its own.
    """
    teams = [workers] if runtime.offloads else [[worker] for worker in workers]
    return [rollout for team in teams for rollout in Team(team, model, runtime).play()]


@dataclass
class _Notes:
    """One entry for each step so far. Tensors have a row for each of the team's environments."""

    policies: list[Tensor] = field(default_factory=list)
    values: list[Tensor] = field(default_factory=list)
    actions: list[Tensor] = field(default_factory=list)
    masks: list[Tensor] = field(default_factory=list)
    states: list[Tensor] = field(default_factory=list)  # only where a sequence can begin
    steps: list[list[Step]] = field(default_factory=list)  # by worker


class Team:
    """For one rollout."""

    def __init__(self, workers: list[Worker], model: PhasicValueModel, runtime: Runtime) -> None:
        self._workers, self._model, self._runtime = workers, model, runtime
        config, envs = workers[0].config, workers[0].envs
        self._rows = [slice(i * config.num_envs, (i + 1) * config.num_envs) for i in range(len(workers))]
        shape = (len(workers) * config.num_envs, config.nstep)
        self._obs = np.empty((*shape, *envs.observation_spec.shape), envs.observation_spec.dtype)
        self._timeout_value = torch.zeros(shape, dtype=torch.float32)
        self._state = _joined([worker.state for worker in workers])
        self._notes = _Notes()
        # A value encoder of its own has no say in the actions. Without a state to keep, it can run while the
        # environments step, or afterwards in larger batches.
        self._values_apart = model.arch == "dual" and not model.state_size
        self._threads: ThreadPoolExecutor | None = None

    @torch.no_grad()
    def play(self) -> list[Batch]:
        workers, runtime = self._workers, self._runtime
        workers[0].seed_torch()
        start_states = [
            worker.envs.save_states() if isinstance(worker.envs, Replayable) else None for worker in workers
        ]
        noise = np.concatenate([worker.action_noise(self._model.distribution) for worker in workers], 1)
        with ExitStack() as stack:
            # Only our own environments are known to be safe on other threads.
            if runtime.offloads and getattr(workers[0].envs, "steps_on_any_thread", False):
                self._threads = stack.enter_context(ThreadPoolExecutor(min(runtime.cores, len(workers))))
            for t, own_noise in enumerate(runtime.tensor(noise).unsqueeze(2).unbind()):
                self._play_step(t, own_noise)
        return self._rollouts(start_states)

    def _play_step(self, t: int, noise: Tensor) -> None:
        model, notes, workers = self._model, self._notes, self._workers
        seen = [worker.observe() for worker in workers]
        self._obs[:, t] = obs = seen[0] if len(seen) == 1 else np.concatenate(seen)
        inputs = Inputs(_one_step(obs), _joined([worker.mask() for worker in workers]), self._state)
        if t % workers[0].steps_per_state == 0:
            notes.states.append(self._state)
        outputs = infer(model, inputs, POLICY if self._values_apart else POLICY | VALUE, self._runtime)
        action = model.distribution.sample(outputs.policy, noise)
        notes.masks.append(inputs.mask)
        notes.policies.append(outputs.policy)
        notes.actions.append(action)
        if not self._values_apart:
            notes.values.append(outputs.value)
        steps = self._step(action.cpu().numpy()[:, 0], t)
        notes.steps.append(steps)
        for worker, rows, step in zip(workers, self._rows, steps, strict=True):
            if step.timed_out:
                cut_off = [rows.start + env for env in step.timed_out]
                final_obs = _one_step(worker.finite_obs(np.stack(list(step.timed_out.values()))))
                final = Inputs(final_obs, state=ABSENT if outputs.state is None else outputs.state[cut_off])
                self._timeout_value[cut_off, t] = infer(model, final, VALUE, self._runtime).value[:, 0].cpu()
        if outputs.state is not None:
            done = torch.from_numpy(np.concatenate([step.done for step in steps]))
            self._state = outputs.state.cpu().masked_fill(done[:, None, None], 0)

    def _step(self, action: np.ndarray, t: int) -> list[Step]:
        pairs = zip(self._workers, self._rows, strict=True)
        if self._threads is None:
            start = time.perf_counter()
            steps = [worker.envs.step(action[rows]) for worker, rows in pairs]
        else:
            pending = [self._threads.submit(worker.envs.step, action[rows]) for worker, rows in pairs]
            if self._values_apart:
                inputs = Inputs(_one_step(self._obs[:, t]))
                self._notes.values.append(infer(self._model, inputs, VALUE, self._runtime).value)
            start = time.perf_counter()
            steps = [future.result() for future in pending]
        self._runtime.stopwatch.seconds["environment"] += time.perf_counter() - start
        return steps

    def _rollouts(self, start_states: list[list[bytes] | None]) -> list[Batch]:
        model, notes, obs = self._model, self._notes, torch.from_numpy(self._obs)
        value = (
            torch.cat(notes.values, 1)
            if notes.values
            else infer(model, Inputs(obs), VALUE, self._runtime).value
        )
        action = torch.cat(notes.actions, 1)
        tensors = {
            "obs": obs,
            "mask": _joined(notes.masks, 1),
            "state": _joined(notes.states, 1),
            "action": action.cpu(),
            "log_prob": model.distribution.log_prob(torch.cat(notes.policies, 1), action).cpu(),
            "value": value.cpu(),
            "timeout_value": self._timeout_value,
            "last_state": self._state,
        }
        return [
            worker.finish_rollout(
                steps,
                start_states=saved,
                **{name: ABSENT if one is None else one[rows] for name, one in tensors.items()},
            )
            for worker, rows, saved, *steps in zip(
                self._workers, self._rows, start_states, *notes.steps, strict=True
            )
        ]


def _joined(tensors: list[Tensor], axis: int = 0) -> Any:
    return tensors[0] if len(tensors) == 1 or tensors[0] is None else torch.cat(tensors, axis)


def _one_step(obs: np.ndarray) -> Tensor:
    """Each environment's observation as a sequence of length 1."""
    return torch.from_numpy(obs[:, None])
