"""The epochs of one policy iteration."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppg_mpi.config import Config
from ppg_mpi.data.randomness import Purpose, stream
from ppg_mpi.machine.runtime import Runtime
from ppg_mpi.models.ewma import EwmaModel
from ppg_mpi.models.phasic import PhasicValueModel
from ppg_mpi.training.objectives import LOGGED, Objectives
from ppg_mpi.training.returns import Batch
from ppg_mpi.training.stage import Learner, Loss, Part


@dataclass(frozen=True)
class Stage:
    """Some epochs on one loss, with an Adam of their own."""

    epochs: int
    objective: Callable[[Batch, np.ndarray, bool], Loss]
    learner: Learner


class PolicyPhase:
    def __init__(self, config: Config, model: PhasicValueModel, runtime: Runtime) -> None:
        self._config, self._runtime = config, runtime
        self.ewma = None if config.kl_ewma_decay is None else EwmaModel(model, config.kl_ewma_decay)
        objectives = Objectives(
            config, model, runtime.prepare(self.ewma.model) if self.ewma else None, runtime
        )

        if config.objective == "vtrace":
            plan = {"policy": (config.n_epoch_pi, objectives.vtrace)}
        elif config.n_epoch_pi == config.n_epoch_vf:
            plan = {"policy": (config.n_epoch_pi, objectives.joint)}
        else:
            plan = {
                "value": (config.n_epoch_vf, objectives.value),
                "policy": (config.n_epoch_pi, objectives.policy),
            }
        betas = (config.beta1, config.beta2)
        self.stages = {
            name: Stage(epochs, objective, Learner(model, config, runtime, config.lr, betas))
            for name, (epochs, objective) in plan.items()
            if epochs
        }

    def train(self, batches: dict[int, Batch], iteration: int, lr_factor: float) -> dict[str, float]:
        """Learn from this rank's batches, given by worker. Returns the last epoch's log columns."""
        config = self._config
        if self.ewma and iteration == 0:
            self.ewma.reset()  # The caller may have loaded other weights since the copy was made.
        rngs = {worker: stream(config.seed, Purpose.POLICY_SHUFFLE, worker, iteration) for worker in batches}
        means: dict[str, float] = {}
        for name, stage in self.stages.items():
            stage.learner.scale_lr(lr_factor)
            for epoch in range(stage.epochs):
                groups = {worker: minibatches(config, rng) for worker, rng in rngs.items()}
                log = epoch == stage.epochs - 1
                for i in range(config.nminibatch):
                    stage.learner.update(self._part(stage, w, batches[w], groups[w][i], log) for w in batches)
                    if self.ewma and name == "policy":
                        self.ewma.update()
            means |= stage.learner.report()
        return {f"Opt/{name}": means.get(name, 0.0) for name in LOGGED}

    def _part(self, stage: Stage, worker: int, batch: Batch, steps: np.ndarray, log: bool) -> Part:
        unit = self._config.nstep if self._config.objective == "vtrace" else 1
        passes = self._runtime.micro_batches(len(steps), unit)
        return Part(worker, len(steps), (stage.objective(batch, steps[part], log) for part in passes))

    def state_dict(self) -> dict[str, Any]:
        return {
            "learners": {name: stage.learner.state_dict() for name, stage in self.stages.items()},
            "ewma": self.ewma and self.ewma.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, stage in self.stages.items():
            stage.learner.load_state_dict(state["learners"][name])
        if self.ewma:
            self.ewma.load_state_dict(state["ewma"])


def minibatches(config: Config, rng: np.random.Generator) -> list[np.ndarray]:
    """Deal a worker's steps into `nminibatch` groups: of trajectories, of spans, or of single steps."""
    steps = config.num_envs * config.nstep
    count = steps if config.minibatch_unit == "step" else max(config.num_envs, config.nminibatch)
    units = np.arange(steps).reshape(count, -1)[rng.permutation(count)]
    return [group.ravel() for group in np.array_split(units, config.nminibatch)]
