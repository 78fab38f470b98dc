"""Running an extension's Phase: updates on steps that are drawn from the ring."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ppg_mpi.config.setup import Setup
from ppg_mpi.data.batch import Batch, Minibatch
from ppg_mpi.data.randomness import Purpose, stream
from ppg_mpi.data.ring import Ring
from ppg_mpi.data.worker import Worker
from ppg_mpi.machine.runtime import Runtime
from ppg_mpi.models.phasic import Outputs, PhasicValueModel
from ppg_mpi.training.base_phase import BACKWARD_COST, BasePhase, Row
from ppg_mpi.training.extension import Phase
from ppg_mpi.training.hooks import Hooks
from ppg_mpi.training.learner import Learner
from ppg_mpi.training.objectives import Objective, Terms


class UserPhase(BasePhase, Objective):
    """Runs one Phase of an extension. It is both the loop's phase and the objective of its own learner."""

    reads = None
    resumable = True
    needs = frozenset[str]()

    def __init__(
        self,
        phase: Phase,
        setup: Setup,
        runtime: Runtime,
        model: PhasicValueModel,
        hooks: Hooks,
        workers: list[Worker],
    ) -> None:
        self._phase = phase
        self._hooks = hooks
        self._workers = workers
        self._runtime = runtime
        self._seed = setup.seed
        self._config = setup.config
        self.name = phase.name
        self.every = phase.every
        self.keep = phase.keep
        self.cost = BACKWARD_COST * phase.updates * phase.steps / (setup.config.num_envs * setup.config.nstep)
        self.learners = [Learner(phase.name, [self], phase.optimizer, setup, runtime, model, hooks)]
        # A recurrent model trains on sequences, which must begin at steps whose recurrent state was stored.
        self._length = setup.config.steps_per_state if model.state_size else 1
        self._updates_done = 0

    def __call__(self, batch: Batch, outputs: Outputs, log: bool) -> Terms:
        return self._hooks.terms_of_phase(self._phase, batch)

    def train(self, ring: Ring, iteration: int, lr_factor: float) -> Iterator[Row | None]:
        update = self.learners[0].make_update(None)
        numbers = range(max(ring.oldest, ring.trained - self.keep), ring.trained)
        choices = {worker.index: self._choices(ring, numbers, worker.index) for worker in self._workers}
        while self.due:
            with self._runtime.stopwatch.measure("auxiliary"):
                update.step((self._draw(ring, numbers, *own) for own in choices.items()), log=True)
                self._updates_done += 1
                if self._updates_done == self._phase.updates:
                    self.columns = update.metrics()
                    self._updates_done = 0
                    self.due = False
            yield None

    def _choices(self, ring: Ring, numbers: range, worker: int) -> np.ndarray:
        """Return the indices of the spans to draw from in these rollouts. Single steps must be real."""
        real = np.stack([ring.notes(number, worker).real for number in numbers])
        return (
            np.flatnonzero(real) if self._length == 1 and real.any() else np.arange(real.size // self._length)
        )

    def _draw(self, ring: Ring, numbers: range, worker: int, choices: np.ndarray) -> Minibatch:
        """Draw one worker's minibatch, without replacement unless the rollouts have too few steps."""
        length = self._length
        count = max(1, self._phase.steps // length)
        rng = stream(self._seed, Purpose.PHASE, worker, self.learners[0].solver.iter, *self.name.encode())
        drawn = rng.choice(choices, count, replace=count > len(choices))
        shape = len(numbers), self._config.num_envs, self._config.nstep // length
        rollout, env, span = np.unravel_index(drawn, shape)
        places = np.stack([numbers.start + rollout, env, span * length], 1)
        batch, real = ring.spans(worker, places, length, with_next=True)
        steps = torch.arange(batch.steps, device=self._runtime.device).view(real.shape)
        return Minibatch(batch.replace(phase=self.name), steps, int(np.count_nonzero(real)))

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
