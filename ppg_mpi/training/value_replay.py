"""Extra training of the value function on the last few rollouts, in the spirit of PPG.

A single rollout is little data, and a value function that trains only on the latest one forgets the earlier
ones. The policy has changed since it collected those, so V-trace computes their targets again.
"""

from collections.abc import Iterator

import numpy as np

from ppg_mpi.config.setup import Setup
from ppg_mpi.data.batch import Minibatch
from ppg_mpi.data.randomness import Purpose, seed_globals, stream
from ppg_mpi.data.ring import Ring
from ppg_mpi.data.worker import Worker
from ppg_mpi.machine.runtime import Runtime
from ppg_mpi.models.phasic import PhasicValueModel
from ppg_mpi.training.base_phase import BACKWARD_COST, BasePhase, Row
from ppg_mpi.training.hooks import Hooks
from ppg_mpi.training.learner import Learner
from ppg_mpi.training.objectives import ValueRegression
from ppg_mpi.training.policy_phase import shuffled
from ppg_mpi.training.returns import Returns


class ValueReplay(BasePhase):
    """Trains the value function on the last `replay_rollouts` rollouts, for `replay_epochs` epochs.

    In each epoch, a worker draws as many trajectories as one rollout has.
    """

    name = "value_replay"
    reads = (
        *("obs", "last_obs", "mask", "action", "log_prob"),
        *("reward", "extension_reward", "timeout_value", "done", "real", "task"),
    )

    def __init__(
        self,
        returns: Returns,
        setup: Setup,
        runtime: Runtime,
        model: PhasicValueModel,
        hooks: Hooks | None,
        workers: list[Worker],
    ) -> None:
        config = self._config = setup.config
        self._seed = setup.seed
        self._returns = returns
        self._runtime = runtime
        self._workers = workers
        self.keep = config.replay_rollouts
        self.cost = config.replay_epochs * (1 + BACKWARD_COST / 2)
        optimizer = config.lr, (config.beta1, config.beta2)
        self.learners = [
            Learner(self.name, [ValueRegression(config)], optimizer, setup, runtime, model, hooks)
        ]

    def train(self, ring: Ring, iteration: int, lr_factor: float) -> Iterator[Row | None]:
        (learner,) = self.learners
        with self._runtime.stopwatch.measure("auxiliary"):
            # `due` is cleared before the updates, so that after a Ctrl-C a Trainer skips the remaining ones.
            self.due = False
            learner.scale_lr(lr_factor)
            learner.sums.clear()
            update = learner.make_update(self._runtime.kernels.policy_update)
            for epoch in range(self._config.replay_epochs):
                drawn = [self._draw(ring, worker.index, iteration, epoch) for worker in self._workers]
                for minibatches in zip(*drawn, strict=True):
                    update.step(minibatches, log=epoch == 0)
            self.columns = {"Opt/loss_vf_replay": update.metrics().get("Opt/loss_vf", np.nan)}
        # `yield from ()` makes `train` a generator, although a run cannot be saved in the
        # middle of value replay.
        yield from ()

    def _draw(self, ring: Ring, worker: int, iteration: int, epoch: int) -> list[Minibatch]:
        config = self._config
        rng = stream(self._seed, Purpose.REPLAY, worker, iteration, epoch)
        oldest = max(ring.oldest, ring.trained - self.keep)
        trajectories = rng.choice((ring.trained - oldest) * config.num_envs, config.num_envs, replace=False)
        rollout, env = np.divmod(trajectories, config.num_envs)
        places = np.stack([oldest + rollout, env, np.zeros_like(env)], 1)
        batch, real = ring.spans(worker, places, config.nstep, with_next=True)
        if self._runtime.has_users_model:
            seed_globals(self._seed, Purpose.REPLAY, worker, iteration, epoch)
        return shuffled(self._returns.of_old_rollout(batch), real, config, rng, self._runtime)
