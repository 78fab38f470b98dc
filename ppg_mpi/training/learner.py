"""The update. Every optimiser step of every phase is made here."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppg_mpi.config.setup import Setup
from ppg_mpi.data.batch import Batch, Minibatch
from ppg_mpi.data.randomness import Purpose, seed_globals
from ppg_mpi.machine.runtime import Runtime
from ppg_mpi.models.phasic import Outputs, PhasicValueModel
from ppg_mpi.parallel.flat_gradient import Gradients
from ppg_mpi.parallel.moments import Moments, pool
from ppg_mpi.parallel.solver import MPISolver, NonFiniteGradientError
from ppg_mpi.training.adam import Adam
from ppg_mpi.training.fused_losses import FusedLosses
from ppg_mpi.training.hooks import Hooks
from ppg_mpi.training.metrics import Metrics, require_finite_losses
from ppg_mpi.training.objectives import Objective, Terms, only_real_steps
from ppg_mpi.training.optimizers import OptimizerState, make_optimizer


class Pass(NamedTuple):
    """The outcome of one pass through the model."""

    worker: int
    terms: Terms
    steps: int


class Learner:
    """Objectives, and the optimiser that minimises their sum.

    `optimizer` is a Phase's own; or the learning rate and betas from which to make the run's kind.
    """

    def __init__(
        self,
        name: str,
        objectives: list[Objective],
        optimizer: torch.optim.Optimizer | tuple[float, tuple[float, float]],
        setup: Setup,
        runtime: Runtime,
        model: PhasicValueModel,
        hooks: Hooks | None,
    ) -> None:
        self.name, self.objectives, self._runtime, self._model = name, objectives, runtime, model
        self._seed, config, world = setup.seed, setup.config, runtime.world
        self._needs = frozenset().union(*(objective.needs for objective in objectives))
        self.whole_trajectories = any(objective.whole_trajectories for objective in objectives)
        self._trained = hooks.with_model if hooks else model
        # Users' code may fail on one rank only. Sharing its errors costs each update a round of messages.
        is_built_in = isinstance(optimizer, tuple)
        self._hooks = hooks if hooks and (hooks.changes_updates or not is_built_in) else None
        self._augments, max_norm = is_built_in, config.max_grad_norm if is_built_in else None
        with world.sharing_errors():
            if isinstance(optimizer, tuple):
                seed_globals(self._seed, Purpose.OPTIMIZER, name)
                weights = hooks.main_weights if hooks else dict(model.named_parameters())
                optimizer = make_optimizer(setup, weights, *optimizer)
        assert not isinstance(optimizer, tuple)
        self._first_rates = [float(group["lr"]) for group in optimizer.param_groups]
        self.solver = MPISolver(
            self._trained, optimizer, world, backend=config.backend, max_grad_norm=max_norm
        )
        self.optimizer_state = OptimizerState(optimizer)
        self.metrics = Metrics(world)
        self._last_passes: list[Pass] = []
        self._config = config
        self._fused: FusedLosses | None = None

    def begin(self, lr_factor: float) -> None:
        """Before a run of its phase. Since the last one, the model's user may have changed it."""
        self.scale_lr(lr_factor)
        places = self.solver.gradient_places()
        self._fused = FusedLosses.covering(self.objectives, self._config, self._runtime, self._model, places)

    def update(
        self, minibatches: Iterable[Minibatch], log: bool, before_step: Callable[[], None] | None = None
    ) -> None:
        """One optimiser step on the mean loss over every worker's minibatch. Collective."""
        try:
            self._update(minibatches, log, before_step)
        except BaseException:
            self.solver.discard()  # After a Ctrl-C, a Trainer can go on, or back to a checkpoint.
            raise

    def _update(
        self, minibatches: Iterable[Minibatch], log: bool, before_step: Callable[[], None] | None
    ) -> None:
        passes = self._last_passes = []
        with self._runtime.world.sharing_errors() if self._hooks else nullcontext():
            for minibatch in minibatches:
                own, kept = self._backward_in_c(*minibatch, log) or (self._backward(*minibatch, log), None)
                passes += own
                # One part per worker, so that the sum does not depend on which rank holds it.
                self.solver.accumulate(sum(steps for _, _, steps in own), kept=kept)
                if self._hooks:  # A user's loss may reach weights that another learner trains.
                    self._trained.zero_grad()
            if self._hooks:
                self._hooks.tensors.require_unchanged_buffers()

        if before_step:
            before_step()
        if isinstance(adam := self.solver.optimizer, Adam):
            adam.steps_in_c = self._runtime.fuses_frames or self._fused is not None
        else:  # Another optimiser may draw random numbers.
            seed_globals(self._seed, Purpose.OPTIMIZER, self.name, self.solver.iter)
        self._runtime.finish_queued_work()
        waited = self.solver.communication_seconds
        try:
            self.solver.step()
        except NonFiniteGradientError:
            workers = (worker for worker, terms, _ in passes if not terms.loss.isfinite())
            require_finite_losses(self._runtime.world, workers, self.solver.iter)
            raise
        self._runtime.stopwatch.seconds["communication"] += self.solver.communication_seconds - waited
        # Only now: a signal can abandon the update up to the step, and must leave the logs as they were.
        for worker, terms, steps in passes if log else ():
            self.metrics.add(worker, terms.logged, steps)

    def _backward_in_c(
        self, batch: Batch, steps: Tensor | None, log: bool
    ) -> tuple[list[Pass], Gradients] | None:
        """None unless C can compute this worker's mean loss, and its gradient."""
        if not self._fused:
            return None
        steps = torch.arange(batch.steps).view(batch.obs.shape[:2]) if steps is None else steps
        if not 0 < steps.numel() <= self._fused.most_steps:
            return None
        self._runtime.world.tick()
        self.solver.gradient_places()  # The worker before must move out of them.
        terms = self._fused.backward(batch, steps, log)
        return [Pass(batch.worker, terms, steps.numel())], self._fused.gradients

    def _backward(self, batch: Batch, steps: Tensor | None, log: bool) -> list[Pass]:
        """Leave the gradient of one worker's mean loss, over its real steps, in `.grad`."""
        if steps is not None and not len(steps):
            return []
        batch, passes = batch if steps is None else batch.take(steps), []
        seed_globals(self._seed, Purpose.LOSS, self.name, batch.worker, self.solver.iter)
        for part in batch.micro_batches(self._runtime):
            if count := part.real_steps:
                terms, share = self._terms(part, log), count / batch.real_steps
                if terms.loss.requires_grad:
                    (terms.loss if share == 1 else terms.loss * share).backward()
                passes.append(Pass(batch.worker, terms, count))
        return passes

    def _terms(self, batch: Batch, log: bool) -> Terms:
        inputs = self._hooks.augment(batch) if self._hooks and self._augments else batch
        outputs = self._model.run(inputs, self._needs) if self._needs else Outputs()
        real = only_real_steps(batch, outputs)
        (loss, logged), *others = [
            objective(*((batch, outputs) if objective.reads_sequences(batch) else real), log)
            for objective in self.objectives
        ]
        for terms in others:
            loss, logged = loss + terms.loss, logged | terms.logged
        return Terms(loss, logged)

    def scale_lr(self, factor: float) -> None:
        for group, rate in zip(self.solver.optimizer.param_groups, self._first_rates, strict=True):
            group["lr"] = rate * factor

    def last_mean(self, name: str) -> float:
        """Of one logged term in the last update, over all workers. Collective."""
        parts = [{name: Moments(n, n * float(terms.logged[name]))} for _, terms, n in self._last_passes]
        return pool(self._runtime.world, parts).get(name, Moments()).mean

    def report(self) -> dict[str, float]:
        """The means of what was logged since the last report. Collective."""
        if self._fused:
            self._fused.forget_rollouts()
        return self.metrics.report(self.solver.iter)

    def state_dict(self) -> dict[str, Any]:
        return {"updates": self.solver.iter, **self.optimizer_state.save()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.solver.iter = state["updates"]
        self.optimizer_state.load(state)
