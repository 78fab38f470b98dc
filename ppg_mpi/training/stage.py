"""The update. Every optimiser step of every phase is made here."""

from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any, NamedTuple

from torch import Tensor, nn

from ppg_mpi.config.setup import Setup
from ppg_mpi.data.batch import Batch, Minibatch
from ppg_mpi.data.randomness import Purpose, seed_torch
from ppg_mpi.machine.runtime import Runtime
from ppg_mpi.models.phasic import PhasicValueModel
from ppg_mpi.parallel.solver import MPISolver, NonFiniteGradientError
from ppg_mpi.training.adam import Adam
from ppg_mpi.training.fused_losses import FusedLosses, are_fused
from ppg_mpi.training.hooks import Hooks
from ppg_mpi.training.metrics import Metrics, require_finite_losses
from ppg_mpi.training.objectives import Objective, Terms
from ppg_mpi.training.optimizers import load_optimizer, make_optimizer, save_optimizer


class Agent(NamedTuple):
    """What every stage trains, and how it is run."""

    setup: Setup
    runtime: Runtime
    model: PhasicValueModel
    hooks: Hooks | None  # the user's extension


class Piece(NamedTuple):
    """The outcome of one pass through the model."""

    worker: int
    terms: Terms
    steps: int


class Stage:
    """Objectives whose sum is minimised by an optimiser of their own."""

    def __init__(
        self, name: str, objectives: list[Objective], agent: Agent, lr: float, betas: tuple[float, float]
    ) -> None:
        self._name, self._objectives = name, objectives
        setup, self._runtime, self._model, self._hooks = agent
        self._seed, config, world = setup.seed, setup.config, self._runtime.world
        self._needs = frozenset().union(*(objective.needs for objective in objectives))
        self.whole_trajectories = any(objective.whole_trajectories for objective in objectives)

        trained: nn.Module = self._hooks.with_model if self._hooks else self._model
        with world.sharing_errors():
            seed_torch(self._seed, Purpose.OPTIMIZER, name)
            optimizer = make_optimizer(setup, trained, lr, betas)
        self._first_rates = [float(group["lr"]) for group in optimizer.param_groups]
        self.solver = MPISolver(
            trained, optimizer, world, backend=config.backend, max_grad_norm=config.max_grad_norm
        )
        self.metrics = Metrics(world)
        self._seen: list[Piece] = []  # in the last update
        self._config = config
        self._fused: FusedLosses | None = None

    def update(self, minibatches: Iterable[Minibatch], log: bool) -> None:
        """One optimiser step on the mean loss over every worker's minibatch. Collective."""
        seen = self._seen = []
        # An extension's errors may arise on one rank only. Sharing them costs a round of messages.
        with self._runtime.world.sharing_errors() if self._hooks else nullcontext():
            for minibatch in minibatches:
                pieces = self._backward(*minibatch, log)
                seen += pieces
                # One part per worker, so that the sum does not depend on which rank holds it.
                self.solver.accumulate(sum(steps for _, _, steps in pieces))
            if self._hooks:
                self._hooks.require_unchanged_buffers()

        if not isinstance(self.solver.optimizer, Adam):  # Ours draws nothing, and seeding takes time.
            seed_torch(self._seed, Purpose.OPTIMIZER, self._name, self.solver.iter)
        self._runtime.finish_queued_work()
        waited = self.solver.communication_seconds
        try:
            self.solver.step()
        except NonFiniteGradientError:
            workers = (worker for worker, terms, _ in seen if not terms.loss.isfinite())
            require_finite_losses(self._runtime.world, workers, self.solver.iter)
            raise
        self._runtime.stopwatch.seconds["communication"] += self.solver.communication_seconds - waited
        # Only now: a signal can abandon the update up to the step, and must leave the logs as they were.
        for worker, terms, steps in seen if log else ():
            self.metrics.add(worker, terms.logged, steps)

    def _backward(self, batch: Batch, steps: Tensor | None, log: bool) -> list[Piece]:
        """Leave the gradient of one worker's mean loss in the weights' `.grad`."""
        if steps is not None and (fused := self._fused_losses()):
            self._runtime.world.tick()
            return [Piece(batch.worker, fused.backward(batch, steps, log), steps.numel())]
        batch, pieces = batch if steps is None else batch.take(steps), []
        seed_torch(self._seed, Purpose.LOSS, self._name, batch.worker, self.solver.iter)
        for piece in batch.micro_batches(self._runtime):
            terms, share = self._terms(piece, log), piece.steps / batch.steps
            (terms.loss if share == 1 else terms.loss * share).backward()
            pieces.append(Piece(batch.worker, terms, piece.steps))
        return pieces

    def _fused_losses(self) -> FusedLosses | None:
        mlp = self._runtime.fused_mlp
        if mlp is not (self._fused and self._fused.mlp):
            self._fused = (
                FusedLosses(self._config, self._objectives, mlp)
                if mlp and are_fused(self._objectives)
                else None
            )
            if isinstance(adam := self.solver.optimizer, Adam):
                adam.native, adam.native_max_norm = self._fused is not None, self._config.max_grad_norm
                self.solver.max_grad_norm = None if adam.native else self._config.max_grad_norm
        return self._fused

    def _terms(self, batch: Batch, log: bool) -> Terms:
        outputs = self._model.run(self._hooks.augment(batch) if self._hooks else batch, self._needs)
        (loss, logged), *others = [objective(batch, outputs, log) for objective in self._objectives]
        for terms in others:
            loss, logged = loss + terms.loss, logged | terms.logged
        return Terms(loss, logged)

    def scale_lr(self, factor: float) -> None:
        for group, rate in zip(self.solver.optimizer.param_groups, self._first_rates, strict=True):
            group["lr"] = rate * factor

    def last_mean(self, name: str) -> float:
        """Of one logged term in the last update, over all workers. Collective."""
        metrics = Metrics(self._runtime.world)
        for worker, terms, steps in self._seen:
            metrics.add(worker, {name: terms.logged[name]}, steps)
        return metrics.report(self.solver.iter)[name]

    def report(self) -> dict[str, float]:
        """The means of what was logged since the last report. Collective."""
        return self.metrics.report(self.solver.iter)

    def state_dict(self) -> dict[str, Any]:
        return {"updates": self.solver.iter, **save_optimizer(self.solver.optimizer)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.solver.iter = state["updates"]
        load_optimizer(self.solver.optimizer, state)
