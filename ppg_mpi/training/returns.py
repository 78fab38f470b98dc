"""Computing what the policy phase learns from: scaled rewards, value targets and advantages."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppg_mpi.config import Config
from ppg_mpi.config.setup import Setup
from ppg_mpi.data.batch import Batch
from ppg_mpi.data.randomness import Purpose, seed_globals
from ppg_mpi.data.ring import Ring
from ppg_mpi.data.worker import Worker
from ppg_mpi.envs.mixed import rows_by_task
from ppg_mpi.envs.spaces import as_array
from ppg_mpi.machine.inference import Inference
from ppg_mpi.machine.runtime import Runtime
from ppg_mpi.models.phasic import POLICY, VALUE, Outputs, PhasicValueModel, required
from ppg_mpi.ops.gae import gae
from ppg_mpi.ops.vtrace import vtrace_targets
from ppg_mpi.parallel.moments import Moments, pool
from ppg_mpi.training.objectives import vtrace_settings, with_last_value

REWARD_LIMIT = 10.0
EPSILON = 1e-8


class Returns:
    """Computes targets and advantages, and holds the running statistics that scale rewards and advantages.

    The statistics are pooled over all workers.
    """

    def __init__(self, setup: Setup, runtime: Runtime, model: PhasicValueModel) -> None:
        self._config = setup.config
        self._seed = setup.seed
        self._runtime = runtime
        self._inference = Inference(model, runtime)
        self.progress = 0.0  # `progress` is the share of the run that is done, from 0 to 1.
        self._tasks = [part.name for part in setup.task.parts]
        # Each task's statistics of discounted returns start at mean 0 and variance 1, with a negligible
        # weight.
        self._running_returns = [Moments(1e-4, 0.0, 1e-4)] * (len(self._tasks) or 1)
        self._advantage = Moments()
        # `_earlier_advantage` holds the advantages' running moments without the current
        # iteration's contribution.
        self._earlier_advantage = Moments()

    def note_progress(self, steps: int) -> None:
        """Update `progress`. It never falls, so extending a run does not shorten a horizon that has grown."""
        self.progress = max(self.progress, min(1, steps / max(self._config.interacts_total, 1)))

    def horizons(self) -> tuple[float, float]:
        """Return the current gamma and lambda."""
        return horizons(self._config, self.progress)

    def compute(
        self, ring: Ring, workers: list[Worker], iteration: int
    ) -> tuple[list[Batch], dict[str, float]]:
        """Prepare each worker's oldest waiting rollout for training. All ranks must call this together.

        The ring then marks the rollout as trained on, and keeps it as it was collected, with its value
        targets.

        Returns:
            A batch for each worker, with scaled rewards, value targets and advantages, and the log's columns.
        """
        config = self._config
        world = self._runtime.world
        rollouts = [self._with_own_reward(ring.waiting(ring.trained, worker.index)) for worker in workers]
        lengths = [ring.notes(ring.trained, worker.index).length for worker in workers]
        sums = pool(world, map(self._discounted, workers, rollouts, lengths))
        self._running_returns = list(map(Moments.__add__, self._running_returns, sums.values()))
        gamma, lambda_ = self.horizons()
        batches = []
        parts = []
        for worker, rollout, length in zip(workers, rollouts, lengths, strict=True):
            reward = self._scaled(rollout)
            if self._runtime.has_users_model:
                seed_globals(self._seed, Purpose.TARGETS, worker.index, iteration)
            final_value = required(rollout.timeout_value)
            if length < config.nstep:
                final_value = self._with_value_at_cut(rollout, length)
            if config.env_restarts:
                final_value = final_value + _value_before_a_failure(rollout)
            bootstrapped = rollout.replace(reward=reward + gamma * final_value, timeout_value=None)
            batches.append(batch := self._with_targets(bootstrapped, gamma, lambda_))
            parts.append(_moments(batch, reward))

        pooled = pool(world, parts)
        self._earlier_advantage = self._advantage * config.adv_ewma_decay
        self._advantage = self._earlier_advantage + pooled["Adv"]
        ring.keep_oldest_waiting({batch.worker: required(batch.target) for batch in batches})
        columns = _columns(pooled | {"AdvEwma": self._advantage})
        if self._tasks and config.normalize_reward:
            columns |= {
                f"Task/{name}/RewardScale": std for name, std in zip(self._tasks, self._stds(), strict=True)
            }
        return self._standardized(batches, self._advantage), columns

    def recompute(self, batches: list[Batch], update: int) -> list[Batch]:
        """Recompute the batches' targets and advantages from the current values. All ranks must call this."""
        renewed = []
        for batch in batches:
            if self._runtime.has_users_model:
                seed_globals(self._seed, Purpose.RECOMPUTING, batch.worker, update)
            renewed.append(self._with_gae(batch, self._inference.value(batch), *self.horizons()))
        parts = [{"Adv": real_moments(required(batch.advantage), batch)} for batch in renewed]
        return self._standardized(renewed, self._earlier_advantage + pool(self._runtime.world, parts)["Adv"])

    def of_old_rollout(self, batch: Batch) -> Batch:
        """Add V-trace's value targets for the current policy to whole trajectories of an earlier policy."""
        gamma, lambda_ = self.horizons()
        reward = self._scaled(self._with_own_reward(batch)) + gamma * required(batch.timeout_value)
        outputs = self._inference(batch, POLICY | VALUE)
        batch = batch.replace(reward=reward, value=outputs.value, timeout_value=None, extension_reward=None)
        return self._with_vtrace(batch, outputs, gamma, lambda_)

    def _stds(self) -> list[float]:
        return [math.sqrt(moments.variance + EPSILON) for moments in self._running_returns]

    def _scaled(self, batch: Batch) -> Tensor:
        """Return the batch's normalised rewards. Each task has its own scale, so that none dominates."""
        reward = required(batch.reward)
        if not self._config.normalize_reward:
            return reward
        std: Any = self._stds()
        std = std[0] if batch.task is None else self._runtime.tensor(np.array(std, np.float32))[batch.task]
        return (reward / std).clamp(-REWARD_LIMIT, REWARD_LIMIT)

    def _with_vtrace(self, batch: Batch, outputs: Outputs, gamma: float, lambda_: float) -> Batch:
        log_ratio = _transposed(self._log_prob(required(outputs.policy), batch) - required(batch.log_prob))
        values = with_last_value(required(outputs.value), batch, self._inference)
        reward = _transposed(required(batch.reward))
        stops = _transposed(batch.stops())
        settings = vtrace_settings(self._config, gamma, lambda_)
        target, advantage = vtrace_targets(log_ratio, values, reward, stops, **settings)
        return batch.replace(target=_transposed(target), advantage=_transposed(advantage))

    def _standardized(self, batches: list[Batch], moments: Moments) -> list[Batch]:
        if not self._config.normalize_advantage:
            return batches
        mean = float(moments.mean)
        std = float(moments.std)
        return [
            batch.replace(advantage=(required(batch.advantage) - mean) / (std + EPSILON)) for batch in batches
        ]

    def _with_gae(self, batch: Batch, value: Tensor, gamma: float, lambda_: float) -> Batch:
        values = with_last_value(value, batch, self._inference)
        reward = _transposed(required(batch.reward))
        advantage = _transposed(gae(values, reward, _transposed(batch.stops()), gamma=gamma, lambda_=lambda_))
        return batch.replace(advantage=advantage, target=value + advantage)

    def _with_value_at_cut(self, rollout: Batch, length: int) -> Tensor:
        """Return `timeout_value` for a rollout preempted after `length` steps, which acts as a time limit."""
        values = required(rollout.timeout_value).clone()
        last = slice(length - 1, length)
        values[:, last] += self._inference.value_where(rollout.after, ~required(rollout.done)[:, last])
        return values

    def _with_own_reward(self, rollout: Batch) -> Batch:
        """Return the rollout with the reward to learn from: an extension's if there is one, and clipped."""
        reward = required(rollout.reward) if rollout.extension_reward is None else rollout.extension_reward
        if limit := self._config.clip_reward:
            reward = reward.clamp(-limit, limit)
        return rollout.replace(reward=reward, extension_reward=None)

    def _discounted(self, worker: Worker, rollout: Batch, length: int) -> dict[str, Moments]:
        """Return each task's moments of the running discounted return, which set the reward scale."""
        reward, done, real = map(as_array, (rollout.reward, rollout.done, rollout.real))
        by_time = reward.T.astype(np.float64, order="C")
        discounts = np.ascontiguousarray(~done.T) * self._config.reward_gamma
        running = worker.running_return
        for sums_now, discount in zip(by_time[:length], discounts, strict=False):
            sums_now += running
            running = sums_now * discount
        worker.running_return = running
        sums = by_time.T
        return {
            name: Moments.of(sums[rows].ravel() if rollout.all_real else sums[rows][real[rows]])
            for name, rows in (rows_by_task(worker.envs) or {"": slice(None)}).items()
        }

    def _with_targets(self, rollout: Batch, gamma: float, lambda_: float) -> Batch:
        config = self._config
        inference = self._inference
        # V-trace's loss computes its own value targets, so the stored ones serve only later phases. GAE gives
        # the same targets if every importance ratio is 1 and none is clipped.
        ratios_matter = config.staleness or min(config.rho_clip_ratio, config.c_clip_ratio) < 1
        if config.objective == "vtrace" and ratios_matter and config.has_aux_phase:
            return self._with_vtrace(rollout, inference(rollout, POLICY | VALUE), gamma, lambda_)
        batch = self._with_gae(rollout, required(rollout.value), gamma, lambda_)

        # For a rollout from an older policy, `staleness_loss` may make the current policy PPO's behaviour
        # policy or its proximal policy.
        as_behaviour = config.staleness_loss == "proximal"
        as_proximal = config.staleness_loss == "decoupled" and config.kl_ewma_decay is None
        if config.objective != "ppo" or not config.staleness or not (as_behaviour or as_proximal):
            return batch
        current = self._log_prob(inference.policy(batch), batch)
        return batch.replace(log_prob=current) if as_behaviour else batch.replace(proximal=current)

    def _log_prob(self, policy: Tensor, rollout: Batch) -> Tensor:
        return self._inference.model.distribution.log_prob(policy, rollout.action)

    def state_dict(self) -> dict[str, Any]:
        first, *others = (moments.state_dict() for moments in self._running_returns)
        further_tasks = {"of_further_tasks": others} if others else {}
        return further_tasks | {
            "running_return": first,
            "advantage": self._advantage.state_dict(),
            "progress": self.progress,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        saved = [state["running_return"], *state.get("of_further_tasks", ())]
        self._running_returns = list(map(Moments.from_state_dict, saved))
        self._advantage = Moments.from_state_dict(state["advantage"])
        self.progress = state["progress"]


def horizons(config: Config, progress: float) -> tuple[float, float]:
    """Return gamma and lambda at this share of the run, as `horizon_growth` moves both towards 1.

    A short horizon gives less noisy advantages early on, but its best policy takes risks to save time.
    """
    shrunk = 1 - config.horizon_growth**-progress
    return config.gamma + shrunk * (1 - config.gamma), config.lambda_ + shrunk * (1 - config.lambda_)


def _value_before_a_failure(rollout: Batch) -> Tensor:
    """Return the (sequence, time) values to bootstrap from where an environment failed, and 0 elsewhere.

    A failure cuts the episode short as a time limit does, one step before the failed step. The padding of a
    preempted rollout is not real either, but its values are 0, so nothing is added there.
    """
    is_cut = ~required(rollout.done)[:, :-1] & ~required(rollout.real)[:, 1:]
    return torch.nn.functional.pad(required(rollout.value)[:, 1:].where(is_cut, 0), (0, 1))


def _transposed(tensor: Tensor) -> Tensor:
    """Swap between a batch's (sequence, time) axes and the (time, sequence) axes that ops/ uses."""
    return tensor.T.contiguous()


def real_moments(values: Tensor, batch: Batch) -> Moments:
    """Return the moments of a (sequence, time, ...) tensor over the batch's real steps."""
    rows = values.flatten(0, 1)
    real = required(batch.real).flatten()
    # On a CPU, NumPy computes the moments, because the rounding of torch's sums depends on its thread count.
    if rows.is_cpu:
        return Moments.of(rows if batch.all_real else rows.numpy()[real.numpy()])
    wide = rows.double().where(real.view(-1, *[1] * (rows.ndim - 1)), 0)
    count = real.sum().expand(wide.shape[1:])
    count, total, squares = as_array(torch.stack([count, wide.sum(0), wide.square().sum(0)]))
    return Moments(float(count.flat[0]), total, squares)


def _moments(batch: Batch, scaled_reward: Tensor) -> dict[str, Moments]:
    value = required(batch.value)
    target = required(batch.target)
    tensors = {
        "reward": scaled_reward,
        "error": target - value,
        "Vpred": value,
        "Vtarg": target,
        "Adv": required(batch.advantage),
    }
    return {name: real_moments(tensor, batch) for name, tensor in tensors.items()}


def _columns(pooled: dict[str, Moments]) -> dict[str, float]:
    error = pooled["error"].variance
    total = pooled["Vtarg"].variance
    columns = {
        "Misc/FrameRewMean": pooled["reward"].mean,
        "VFStats/EV": 1 - error / total if total else math.nan,
    }
    for name in ("Vpred", "Vtarg", "Adv", "AdvEwma"):
        columns |= {f"VFStats/{name}Mean": pooled[name].mean, f"VFStats/{name}Std": pooled[name].std}
    return {name: float(value) for name, value in columns.items()}
