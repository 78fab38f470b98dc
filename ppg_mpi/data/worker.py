"""A logical worker: its environments and all that it has seen. It is the same on whichever rank holds it."""

import time
from collections import deque
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ppg_mpi.config import Config
from ppg_mpi.data.aux_store import AuxStore
from ppg_mpi.data.batch import Footage, Rollout, as_steps
from ppg_mpi.data.episodes import Episodes
from ppg_mpi.data.randomness import Purpose, stream
from ppg_mpi.envs import Replayable, Step, VecEnv
from ppg_mpi.errors import SharedError
from ppg_mpi.machine.runtime import Runtime
from ppg_mpi.models.phasic import PhasicValueModel
from ppg_mpi.ops.distributions import Distribution


class Worker:
    def __init__(self, index: int, envs: VecEnv, config: Config, runtime: Runtime, keep_frames: bool) -> None:
        self.index, self.envs, self.config, self.runtime = index, envs, config, runtime
        self.episodes = Episodes(config.num_envs, config.reward_gamma)
        self.aux_store = AuxStore(envs, runtime.world, keep_frames)
        self.rollouts_played = 0
        self._queue: deque[Rollout] = deque()

    def next_rollout(self, model: PhasicValueModel) -> Rollout:
        """Play on, and hand over the rollout that has waited `staleness` iterations."""
        while len(self._queue) <= self.config.staleness:
            self._queue.append(self._play(model))
        rollout = self._queue.popleft()
        return replace(rollout, footage=rollout.footage.rendered(self.envs, self.runtime.world))

    def action_noise(self, distribution: Distribution) -> np.ndarray:
        """All the randomness of the next rollout's actions, as (time, environment, ...)."""
        rng = stream(self.config.seed, Purpose.ACTIONS, self.index, self.rollouts_played)
        return distribution.noise(rng, self.config.nstep, self.config.num_envs)

    @torch.no_grad()
    def _play(self, model: PhasicValueModel) -> Rollout:
        runtime, distribution = self.runtime, model.distribution
        shape = (self.config.num_envs, self.config.nstep)
        start_states = self.envs.save_states() if isinstance(self.envs, Replayable) else None
        obs = np.empty((*shape, *self.envs.observation_spec.shape), self.envs.observation_spec.dtype)
        timeout_value = np.zeros(shape, np.float32)
        # A value encoder of its own has no say in the actions, so it can run afterwards in larger batches.
        value_later = model.arch == "dual"
        steps, params, actions, values = [], [], [], []

        for t, noise in enumerate(runtime.tensor(self.action_noise(distribution))):
            obs[:, t] = seen = self._observe()
            if value_later:
                params.append(runtime.infer(model.policy, seen))
            else:
                both = runtime.infer(model.policy_beside_value, seen)
                params.append(both[:, :-1])
                values.append(both[:, -1])
            actions.append(distribution.sample(params[-1], noise))
            steps.append(step := self._step(actions[-1].cpu().numpy()))
            if step.timed_out:
                final_obs = self._finite("observation", np.stack(list(step.timed_out.values())))
                timeout_value[list(step.timed_out), t] = runtime.infer(model.value, final_obs).cpu().numpy()

        action = torch.stack(actions, 1)
        log_prob = distribution.log_prob(torch.stack(params, 1), action)
        value = (
            runtime.infer(model.value, as_steps(obs)).view(shape) if value_later else torch.stack(values, 1)
        )
        reward = self._finite("reward", np.stack([step.reward for step in steps], 1))
        done = np.stack([step.done for step in steps], 1)
        self.rollouts_played += 1
        return Rollout(
            footage=Footage(obs, start_states, action.cpu().numpy()),
            last_obs=self._observe().copy(),
            log_prob=log_prob.cpu().numpy(),
            value=self._finite("value estimate", value.cpu().numpy()),
            reward=reward,
            done=done,
            timeout_value=timeout_value,
            running_return=self.episodes.record(reward, done),
        )

    def _observe(self) -> np.ndarray:
        # Checked at once: the action for a NaN observation is NaN too, and that can crash a simulator.
        return self._finite("observation", self.envs.observe())

    def _step(self, action: np.ndarray) -> Step:
        start = time.perf_counter()
        step = self.envs.step(action)
        self.runtime.stopwatch.seconds["environment"] += time.perf_counter() - start
        return step

    def _finite(self, what: str, array: np.ndarray) -> np.ndarray:
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            env = np.argwhere(~np.isfinite(array))[0, 0]
            raise SharedError(
                f"Worker {self.index} got a non-finite {what} (row {env} of its batch) in rollout "
                f"{self.rollouts_played}. Check the environment for NaN and overflow."
            )
        return array

    def state_dict(self) -> dict[str, Any]:
        return {
            "rollouts_played": self.rollouts_played,
            "envs": self.envs.state_dict(),
            "episodes": self.episodes.state_dict(),
            "queue": [rollout.state_dict() for rollout in self._queue],
            "aux_store": self.aux_store.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> bool:
        """False if the environments could not be put back, and began new episodes instead."""
        self.rollouts_played = state["rollouts_played"]
        self.episodes.load_state_dict(state["episodes"])
        self._queue = deque(map(Rollout.from_state_dict, state["queue"]))
        for rollout in self._queue:
            rollout.footage.check_playable(self.envs, self.runtime.world)
        self.aux_store.load_state_dict(state["aux_store"])
        exact = self.envs.load_state_dict(state["envs"], self.runtime.world.tick)
        if not exact:
            self.episodes.restart()
        return exact
