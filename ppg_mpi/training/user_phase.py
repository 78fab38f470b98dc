"""Running an extension's Phase: updates on steps that are drawn from the store."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ppg_mpi.config.setup import Setup
from ppg_mpi.data.batch import Batch, Minibatch
from ppg_mpi.data.randomness import Purpose, stream
from ppg_mpi.data.worker import Worker
from ppg_mpi.machine.runtime import Runtime
from ppg_mpi.models.phasic import Outputs, PhasicValueModel
from ppg_mpi.training.base_phase import BACKWARD_COST, BasePhase, Row
from ppg_mpi.training.extension import Phase
from ppg_mpi.training.hooks import Hooks
from ppg_mpi.training.learner import Learner
from ppg_mpi.training.objectives import Objective, Terms


class UserPhase(BasePhase, Objective):
    reads, resumable = None, True
    needs, is_users = frozenset[str](), True

    def __init__(
        self,
        phase: Phase,
        setup: Setup,
        runtime: Runtime,
        model: PhasicValueModel,
        hooks: Hooks,
        workers: list[Worker],
    ) -> None:
        self._phase, self._hooks, self._workers, self._runtime = phase, hooks, workers, runtime
        self._seed, self._config = setup.seed, setup.config
        self.name, self.every, self.keep = phase.name, phase.every, phase.keep
        self.cost = BACKWARD_COST * phase.updates * phase.steps / (setup.config.num_envs * setup.config.nstep)
        self.learners = [Learner(phase.name, [self], phase.optimizer, setup, runtime, model, hooks)]
        # A recurrent model needs sequences, which begin where its state was recorded.
        self._length = workers[0].steps_per_state if model.state_size else 1
        self._updates_done = 0

    def __call__(self, batch: Batch, outputs: Outputs, log: bool) -> Terms:
        return self._hooks.terms(self._phase.loss, f"Extra/{self.name}/", batch)

    def train(self, iteration: int, lr_factor: float) -> Iterator[Row | None]:
        (learner,) = self.learners
        while self.due:
            with self._runtime.stopwatch.measure("auxiliary"):
                learner.update((self._draw(worker, iteration) for worker in self._workers), log=True)
                self._updates_done += 1
                if self._updates_done == self._phase.updates:
                    self.columns, self._updates_done, self.due = learner.report(), 0, False
            yield None

    def _draw(self, worker: Worker, iteration: int) -> Minibatch:
        """No step comes twice, unless the store has too few."""
        rollouts, config, length = worker.store.kept[-self.keep :], self._config, self._length
        shape = len(rollouts), config.num_envs, config.nstep // length
        choices: Any = int(np.prod(shape))
        if length == 1 and any(one.real is not None for one in rollouts):
            real = [np.ones(shape[1:], bool) if one.real is None else one.real.numpy() for one in rollouts]
            choices = np.flatnonzero(real) if np.any(real) else choices
        count = max(1, self._phase.steps // length)
        rng = stream(
            self._seed, Purpose.PHASE, worker.index, self.learners[0].solver.iter, *self.name.encode()
        )
        drawn = rng.choice(
            choices, count, replace=count > (choices if isinstance(choices, int) else len(choices))
        )
        places = np.stack(np.unravel_index(drawn, shape), 1) * [1, 1, length] - [len(rollouts), 0, 0]
        return Minibatch(worker.store.spans(places, length, next_obs=True).replace(phase=self.name))

    @property
    def share_done(self) -> float:
        return self._updates_done / self._phase.updates

    def describe(self, row: Row | None) -> str | None:
        return None if row else f"{self.name}, update {self._updates_done + 1}/{self._phase.updates}"

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"updates_done": self._updates_done}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._updates_done = state["updates_done"]
