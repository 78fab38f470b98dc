"""A logical worker, which plays its environments in the same way on whichever rank holds it."""

import time
from collections import deque
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppg_mpi.config.setup import Setup
from ppg_mpi.data import storage
from ppg_mpi.data.batch import Batch, infer
from ppg_mpi.data.episodes import Episodes
from ppg_mpi.data.randomness import Purpose, seed_torch, stream
from ppg_mpi.envs import Replayable, Step, VecEnv
from ppg_mpi.errors import SharedError
from ppg_mpi.machine.runtime import Runtime
from ppg_mpi.models.phasic import POLICY, VALUE, PhasicValueModel
from ppg_mpi.ops.distributions import Distribution


class Worker:
    """Environments, their episodes, and the rollouts that wait `staleness` iterations to be trained on."""

    def __init__(self, index: int, envs: VecEnv, setup: Setup, runtime: Runtime) -> None:
        self.index, self.envs, self.config = index, envs, setup.config
        self._seed, self._runtime = setup.seed, runtime
        self.episodes = Episodes(self.config.num_envs, self.config.reward_gamma)
        self.rollouts_played = 0
        self.queue: deque[Batch] = deque()

    @torch.no_grad()
    def play(self, model: PhasicValueModel) -> Batch:
        """The next `nstep` steps of every environment, with raw rewards."""
        runtime, distribution = self._runtime, model.distribution
        seed_torch(self._seed, Purpose.PLAYING, self.index, self.rollouts_played)
        shape = (self.config.num_envs, self.config.nstep)
        start_states = self.envs.save_states() if isinstance(self.envs, Replayable) else None
        obs = np.empty((*shape, *self.envs.observation_spec.shape), self.envs.observation_spec.dtype)
        timeout_value = torch.zeros(shape, dtype=torch.float32)
        # A value encoder of its own has no say in the actions, so it can run afterwards in larger batches.
        wanted = POLICY if model.arch == "dual" else POLICY | VALUE
        outputs, actions, steps = [], [], []

        for t, noise in enumerate(runtime.tensor(self.action_noise(distribution)).unsqueeze(2)):
            obs[:, t] = seen = self._observe()
            outputs.append(infer(model, _one_step(seen), wanted, runtime))
            actions.append(distribution.sample(outputs[-1].policy, noise))
            steps.append(step := self._step(actions[-1].cpu().numpy()[:, 0]))
            if step.timed_out:
                final_obs = self._finite("observation", np.stack(list(step.timed_out.values())))
                final_value = infer(model, _one_step(final_obs), VALUE, runtime).value
                timeout_value[list(step.timed_out), t] = final_value[:, 0].cpu()

        if "value" in wanted:
            value = torch.cat([output.value for output in outputs], 1).cpu()
        else:
            value = infer(model, torch.from_numpy(obs), VALUE, runtime).value.cpu()
        action, policy = torch.cat(actions, 1), torch.cat([output.policy for output in outputs], 1)
        reward = self._finite("reward", np.stack([step.reward for step in steps], 1))
        done = np.stack([step.done for step in steps], 1)
        last_obs = self._observe().copy()
        self._finite("value estimate", value.numpy())
        self.episodes.record(reward, done)
        self.rollouts_played += 1
        return Batch(
            torch.from_numpy(obs),
            worker=self.index,
            action=action.cpu(),
            log_prob=distribution.log_prob(policy, action).cpu(),
            value=value,
            reward=torch.from_numpy(reward),
            done=torch.from_numpy(done),
            timeout_value=timeout_value,
            last_obs=_one_step(last_obs),
            start_states=start_states,
        )

    def enqueue(self, rollout: Batch) -> None:
        """Take back a rollout from `play`, once it has the rewards to learn from."""
        running_return = self.episodes.discount(rollout.reward.numpy(), rollout.done.numpy())
        self.queue.append(rollout.replace(running_return=torch.from_numpy(running_return)))

    def dequeue(self) -> Batch:
        return storage.with_frames(self.queue.popleft(), self.envs, self._runtime.world.tick)

    def action_noise(self, distribution: Distribution) -> np.ndarray:
        """All the randomness of the next rollout's actions, as (time, environment, ...)."""
        rng = stream(self._seed, Purpose.ACTIONS, self.index, self.rollouts_played)
        return distribution.noise(rng, self.config.nstep, self.config.num_envs)

    def _observe(self) -> np.ndarray:
        # Checked at once: the action for a NaN observation is NaN too, and that can crash a simulator.
        return self._finite("observation", self.envs.observe())

    def _step(self, action: np.ndarray) -> Step:
        start = time.perf_counter()
        step = self.envs.step(action)
        self._runtime.stopwatch.seconds["environment"] += time.perf_counter() - start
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
            "queue": list(map(storage.save_rollout, self.queue)),
        }

    def load_state_dict(self, state: dict[str, Any]) -> bool:
        """False if the environments could not be put back, and began new episodes instead."""
        tick = self._runtime.world.tick
        self.rollouts_played = state["rollouts_played"]
        self.episodes.load_state_dict(state["episodes"])
        self.queue = deque(storage.load_rollout(one, self.index, self.envs, tick) for one in state["queue"])
        exact = self.envs.load_state_dict(state["envs"], tick)
        if not exact:
            self.episodes.restart()
        return exact


def _one_step(obs: np.ndarray) -> Tensor:
    """Each environment's observation as a sequence of length 1."""
    return torch.from_numpy(obs[:, None])
