"""The update. Every optimiser step of every phase is made here."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from ppg_mpi.data.batch import Batch, Minibatch
from ppg_mpi.data.randomness import Purpose, seed_globals
from ppg_mpi.machine.inference import aligned
from ppg_mpi.models.phasic import Outputs, required
from ppg_mpi.parallel.flat_gradient import Gradients
from ppg_mpi.parallel.moments import Moments, pool
from ppg_mpi.parallel.solver import NonFiniteGradientError
from ppg_mpi.training.metrics import Totals, added, require_finite_losses
from ppg_mpi.training.objectives import Terms
from ppg_mpi.training.own_optimizer import OwnOptimizer
from ppg_mpi.training.training_mode import PooledBuffers, has_batch_norm, training

if TYPE_CHECKING:
    from ppg_mpi.training.learner import Learner


class Backward(NamedTuple):
    """The outcome of one worker's backward pass."""

    loss: Tensor | float
    totals: Totals  # `totals` holds each logged term, summed over the steps that are not padding.
    gradients: Gradients | None = None  # `gradients` is None if they are in each weight's `.grad`.


class Update(ABC):
    """Makes a learner's optimiser steps during one run of its phase. Subclasses compute the gradients.

    `step` never waits for the device, except to send a gradient to other ranks. Only `metrics` and
    `last_mean` read results from the device.
    """

    def __init__(self, learner: "Learner") -> None:
        self._learner = learner
        self._runtime = learner.runtime
        # `_last` holds the latest update's backward passes, each as (worker, steps without padding, result).
        self._last: list[tuple[int, int, Backward]] = []
        modules = learner.training_modules
        self._buffers = PooledBuffers(modules, self._runtime.world) if modules else None

    @abstractmethod
    def backward(self, minibatch: Minibatch, log: bool) -> Backward:
        """Compute the gradient of the mean loss over the minibatch's real steps. It has at least one."""

    def step(
        self, minibatches: Iterable[Minibatch], log: bool, before_step: Callable[[], None] | None = None
    ) -> None:
        """Make one optimiser step on the mean loss of all workers. All ranks must call this together.

        Args:
            minibatches: One minibatch for each of this rank's workers.
            log: Whether to add this step's terms to the sums that `metrics` reports.
            before_step: Is called after the gradients are computed, and before the weights change.
        """
        learner = self._learner
        try:
            self._accumulate(minibatches, log)
            means = self._buffers.means() if self._buffers else {}
            if before_step:
                before_step()
            self._optimize()
        except BaseException:
            # Drop the partial gradients, so that after a Ctrl-C a Trainer can go on or load a checkpoint.
            learner.solver.discard()
            if self._buffers:
                self._buffers.discard()
            raise
        if self._buffers and means:
            changed = self._buffers.adopt(means)
            if learner.hooks:
                learner.hooks.tensors.note_buffers(changed)
        # The losses are logged only after the optimiser's step, so that an update which a signal
        # abandons logs nothing.
        for worker, steps, result in self._last if log else ():
            learner.sums.add(worker, result.totals, steps)

    def metrics(self) -> dict[str, float]:
        """Return the means of the terms logged since the last call. All ranks must call this together.

        This also raises the errors, such as a non-finite gradient, that `step` could not detect without
        waiting for the device.
        """
        learner = self._learner
        self._check_extension()
        means = learner.sums.report(learner.solver.iter)
        if not learner.gradients_are_finite:
            learner.gradients_are_finite.fill_(True)
            raise NonFiniteGradientError(
                f"A gradient before update {learner.solver.iter} held NaN or infinity, and was left out. "
                "Check the inputs and the loss, or lower the learning rate."
            )
        return means

    def last_mean(self, name: str) -> float:
        """Return one logged term's mean over all workers in the last step. All ranks must call this together.

        This waits for the device.
        """
        parts = [{name: Moments(steps, float(result.totals[name]))} for _, steps, result in self._last]
        return pool(self._runtime.world, parts).get(name, Moments()).mean

    def _accumulate(self, minibatches: Iterable[Minibatch], log: bool) -> None:
        solver = self._learner.solver
        hooks = self._learner.hooks
        self._last = []
        # An extension may fail on one rank only, so the ranks share their errors. That costs a round of
        # messages in each update, and is skipped without extensions.
        with self._runtime.world.sharing_errors() if hooks else nullcontext():
            for worker, real_steps, result in self._parts(minibatches, log):
                self._last.append((worker, real_steps, result))
                solver.accumulate(real_steps, kept=result.gradients)
                if self._buffers:
                    self._buffers.take()
                # All gradients are cleared, since a user's loss may reach weights that
                # another learner trains.
                if hooks:
                    hooks.with_model.zero_grad()

    def _parts(self, minibatches: Iterable[Minibatch], log: bool) -> Iterator[tuple[int, int, Backward]]:
        """Yield each worker's backward pass separately, so that the sum does not depend on the rank count."""
        for minibatch in minibatches:
            if minibatch.real_steps:
                yield minibatch.batch.worker, minibatch.real_steps, self.backward(minibatch, log)

    def _optimize(self) -> None:
        learner = self._learner
        solver = learner.solver
        # The global generators are seeded for a user's optimiser, which may draw random numbers.
        if not isinstance(solver.optimizer, OwnOptimizer):
            seed_globals(learner.seed, Purpose.OPTIMIZER, learner.name, solver.iter)
        waited = solver.communication_seconds
        try:
            solver.step()
        # If an extension or a worker's loss made the gradient non-finite, raise an error
        # that names that cause.
        except NonFiniteGradientError:
            self._check_extension()
            workers = [worker for worker, _, result in self._last if not math.isfinite(result.loss)]
            require_finite_losses(self._runtime.world, workers, solver.iter)
            raise
        self._runtime.stopwatch.seconds["communication"] += solver.communication_seconds - waited

    def _check_extension(self) -> None:
        if hooks := self._learner.hooks:
            with self._runtime.world.sharing_errors():
                hooks.require_finite()
                hooks.tensors.require_unchanged_buffers()


class AutogradUpdate(Update):
    """Computes gradients with torch's autograd, which works for any model, loss and device."""

    def backward(self, minibatch: Minibatch, log: bool) -> Backward:
        learner = self._learner
        batch = minibatch.gather()
        if learner.hooks or self._runtime.has_users_model:
            seed_globals(learner.seed, Purpose.LOSS, learner.name, batch.worker, learner.solver.iter)
        return self._backward(batch, log)

    def _backward(self, batch: Batch, log: bool) -> Backward:
        sequences, length = batch.action.shape[:2]
        losses = []
        totals: Totals = {}
        for rows in self._runtime.micro_batches(
            sequences, length, has_batch_norm(self._learner.training_modules)
        ):
            is_whole = rows.stop - rows.start >= sequences
            part = batch if is_whole else batch.rows(rows).map(aligned)
            loss, logged = self._terms(part, log)
            real = required(part.real)
            if loss.requires_grad:
                share_of_loss = loss if is_whole else loss * (real.sum() / required(batch.real).sum())
                share_of_loss.backward()
            losses.append(loss.detach())
            if logged:
                sums = torch.stack(list(logged.values())).detach().double() * real.sum()
                totals = added(totals, dict(zip(logged, sums, strict=True)))
        return Backward(sum(losses[1:], losses[0]), totals)

    def _terms(self, batch: Batch, log: bool) -> Terms:
        learner = self._learner
        inputs = learner.hooks.augment(batch) if learner.hooks and learner.is_built_in else batch
        steering = self._steering_terms(batch, inputs)
        with training(learner.model.training_modules):
            outputs = learner.model.run(inputs, learner.needs) if learner.needs else Outputs()
        (loss, logged), *others = [objective(batch, outputs, log) for objective in learner.objectives]
        for terms in others:
            loss = loss + terms.loss
            logged = logged | terms.logged
        return Terms(loss, logged | steering if log else {})

    def _steering_terms(self, batch: Batch, inputs: Batch) -> dict[str, Tensor]:
        """Return the KL that `target_kl` or the adaptive learning rate follows, measured in eval mode.

        In training mode, Dropout's noise alone would end every epoch at once, or drive the learning rate to
        its minimum. The result is empty if the model has no modules that use training mode.
        """
        learner = self._learner
        is_steered = learner.config.target_kl or learner.config.adapts_lr
        if not (learner.model.training_modules and is_steered and learner.name == "policy"):
            return {}
        objective = learner.objectives[0]
        with torch.no_grad():
            logged = objective(batch, learner.model.run(inputs, objective.needs), True).logged
        return {name: logged[name] for name in ("Opt/approxkl", "Opt/kl") if name in logged}
