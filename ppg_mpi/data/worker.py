"""A logical worker, which plays its environments in the same way on whichever rank holds it."""

import math
import time
from collections import deque
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from ppg_mpi.config.setup import Setup
from ppg_mpi.data import storage
from ppg_mpi.data.batch import Batch, infer
from ppg_mpi.data.episodes import Episodes
from ppg_mpi.data.randomness import Purpose, seed_torch, stream
from ppg_mpi.envs import Masked, Replayable, Step, VecEnv
from ppg_mpi.envs.masks import require_a_legal_action
from ppg_mpi.errors import SharedError
from ppg_mpi.machine.runtime import Runtime
from ppg_mpi.models.phasic import ABSENT, POLICY, VALUE, Inputs, PhasicValueModel
from ppg_mpi.ops.distributions import Distribution


class Worker:
    """Environments, their episodes, and the rollouts that wait `staleness` iterations to be trained on."""

    def __init__(self, index: int, envs: VecEnv, setup: Setup, runtime: Runtime, state_size: int) -> None:
        self.index, self.envs, self.config = index, envs, setup.config
        self._seed, self._runtime = setup.seed, runtime
        self.episodes = Episodes(self.config.num_envs, self.config.reward_gamma, self.config.log_info or ())
        self.rollouts_played = 0
        self.queue: deque[Batch] = deque()
        # A recurrent model's state, which is stored wherever a sequence of either phase can begin.
        self._state = (
            torch.zeros(self.config.num_envs, 1, state_size, dtype=torch.float32) if state_size else ABSENT
        )
        aux_length = self.config.nstep // self.config.aux_spans if self.config.has_aux_phase else 0
        self._steps_per_state = math.gcd(self.config.shuffled_length, aux_length)

    @torch.no_grad()
    def play(self, model: PhasicValueModel) -> Batch:
        """The next `nstep` steps of every environment, with raw rewards."""
        runtime, distribution = self._runtime, model.distribution
        seed_torch(self._seed, Purpose.PLAYING, self.index, self.rollouts_played)
        shape = (self.config.num_envs, self.config.nstep)
        start_states = self.envs.save_states() if isinstance(self.envs, Replayable) else None
        obs = np.empty((*shape, *self.envs.observation_spec.shape), self.envs.observation_spec.dtype)
        timeout_value = torch.zeros(shape, dtype=torch.float32)
        # A value encoder of its own has no say in the actions. Without a state to keep, it can run afterwards
        # in larger batches.
        wanted = POLICY if model.arch == "dual" and not model.state_size else POLICY | VALUE
        values, policies, actions, steps, masks, states = [], [], [], [], [], []

        for t, noise in enumerate(runtime.tensor(self.action_noise(distribution)).unsqueeze(2)):
            obs[:, t] = seen = self._finite_obs(self.envs.observe())
            masks.append(self._mask())
            if t % self._steps_per_state == 0:
                states.append(self._state)
            outputs = infer(model, Inputs(_one_step(seen), masks[-1], self._state), wanted, runtime)
            values.append(outputs.value)
            policies.append(outputs.policy)
            actions.append(distribution.sample(outputs.policy, noise))
            steps.append(step := self._step(actions[-1].cpu().numpy()[:, 0]))
            if step.timed_out:
                timeout_value[list(step.timed_out), t] = self._final_values(model, step, outputs.state)
            if outputs.state is not None:
                self._state = outputs.state.cpu().masked_fill(torch.from_numpy(step.done)[:, None, None], 0)

        if "value" in wanted:
            value = torch.cat(values, 1).cpu()
        else:
            value = infer(model, Inputs(torch.from_numpy(obs)), VALUE, runtime).value.cpu()
        action = torch.cat(actions, 1)
        reward = self._finite("reward", np.stack([step.reward for step in steps], 1))
        last_obs = self._finite_obs(self.envs.observe()).copy()
        self._finite("value estimate", value.numpy())
        self.episodes.record(steps)
        self.rollouts_played += 1
        return Batch(
            torch.from_numpy(obs),
            mask=torch.cat(masks, 1) if self.config.action_mask else ABSENT,
            state=torch.cat(states, 1) if model.state_size else ABSENT,
            done=torch.from_numpy(np.stack([step.done for step in steps], 1)),
            worker=self.index,
            action=action.cpu(),
            log_prob=distribution.log_prob(torch.cat(policies, 1), action).cpu(),
            value=value,
            reward=torch.from_numpy(reward),
            timeout_value=timeout_value,
            last_obs=_one_step(last_obs),
            last_state=self._state,
            start_states=start_states,
        )

    def enqueue(self, rollout: Batch) -> None:
        """Take back a rollout from `play`, once it has the rewards to learn from."""
        if limit := self.config.clip_reward:
            rollout = rollout.replace(reward=rollout.reward.clamp(-limit, limit))
        running_return = self.episodes.discount(rollout.reward.numpy(), rollout.done.numpy())
        self.queue.append(rollout.replace(running_return=torch.from_numpy(running_return)))

    def dequeue(self) -> Batch:
        return storage.with_frames(self.queue.popleft(), self.envs, self._runtime.world.tick)

    def action_noise(self, distribution: Distribution) -> np.ndarray:
        """All the randomness of the next rollout's actions, as (time, environment, ...)."""
        rng = stream(self._seed, Purpose.ACTIONS, self.index, self.rollouts_played)
        return distribution.noise(rng, self.config.nstep, self.config.num_envs)

    def _mask(self) -> Tensor:
        if not self.config.action_mask:
            return ABSENT
        mask = cast(Masked, self.envs).action_mask()
        require_a_legal_action(
            mask, self.envs.action_spec, f"of worker {self.index} ({self.config.env_name})"
        )
        return _one_step(mask.copy())

    def _final_values(self, model: PhasicValueModel, step: Step, state: Tensor) -> Tensor:
        """Of the observations at which a time limit cut episodes off."""
        final_obs = _one_step(self._finite_obs(np.stack(list(step.timed_out.values()))))
        inputs = Inputs(final_obs, state=ABSENT if state is None else state[list(step.timed_out)])
        return infer(model, inputs, VALUE, self._runtime).value[:, 0].cpu()

    def _step(self, action: np.ndarray) -> Step:
        start = time.perf_counter()
        step = self.envs.step(action)
        self._runtime.stopwatch.seconds["environment"] += time.perf_counter() - start
        return step

    def _finite_obs(self, obs: np.ndarray) -> np.ndarray:
        # Checked at once: the action for a NaN observation is NaN too, and that can crash a simulator.
        if rows := self.envs.observation_spec.non_finite_rows(obs):
            raise self._non_finite("observation", rows[0])
        return obs

    def _finite(self, what: str, array: np.ndarray) -> np.ndarray:
        if not np.isfinite(array).all():
            raise self._non_finite(what, np.argwhere(~np.isfinite(array))[0, 0])
        return array

    def _non_finite(self, what: str, row: int) -> SharedError:
        return SharedError(
            f"Worker {self.index} got a non-finite {what} (row {row} of its batch) in rollout "
            f"{self.rollouts_played}. Check the environment for NaN and overflow."
        )

    def state_dict(self) -> dict[str, Any]:
        return {
            "rollouts_played": self.rollouts_played,
            "envs": self.envs.state_dict(),
            "episodes": self.episodes.state_dict(),
            "queue": list(map(storage.save_rollout, self.queue)),
            "recurrent_state": self._state,
        }

    def load_state_dict(self, state: dict[str, Any]) -> bool:
        """False if the environments could not be put back, and began new episodes instead."""
        tick = self._runtime.world.tick
        self.rollouts_played = state["rollouts_played"]
        self.episodes.load_state_dict(state["episodes"])
        self.queue = deque(storage.load_rollout(one, self.index, self.envs, tick) for one in state["queue"])
        exact = self.envs.load_state_dict(state["envs"], tick)
        if self._state is not None:
            self._state = state["recurrent_state"] if exact else torch.zeros_like(self._state)
        if not exact:
            self.episodes.restart()
        return exact


def _one_step(obs: np.ndarray) -> Tensor:
    """Each environment's observation as a sequence of length 1."""
    return torch.from_numpy(obs[:, None])
