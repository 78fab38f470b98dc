"""PPG's auxiliary phase, which distils the value into the policy's encoder while preserving the policy."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor

from ppg_mpi.config.setup import Setup
from ppg_mpi.data.batch import Batch, Minibatch
from ppg_mpi.data.randomness import Purpose, seed_globals, stream
from ppg_mpi.data.ring import Ring
from ppg_mpi.data.worker import Worker
from ppg_mpi.machine.inference import Inference
from ppg_mpi.machine.runtime import Runtime
from ppg_mpi.models.build import frozen_copy, weights_of
from ppg_mpi.models.ewma import EwmaModel
from ppg_mpi.models.phasic import PhasicValueModel
from ppg_mpi.training.base_phase import BACKWARD_COST, BasePhase, Row
from ppg_mpi.training.hooks import Hooks
from ppg_mpi.training.learner import Learner
from ppg_mpi.training.objectives import Distillation, Objective
from ppg_mpi.training.update import Update


class AuxPhase(BasePhase):
    """After every `n_pi` iterations, trains for `n_aux_epochs` epochs on those iterations' rollouts.

    Minibatches are made of spans, and each trajectory is cut into `aux_spans` of them. `ewma` is the policy
    phase's moving average of the weights, which is reset when this phase ends.
    """

    name = "auxiliary"
    log = "aux_phase"
    resumable = True
    reads = ("obs", "mask", "state", "done", "real", "action", "target")

    def __init__(
        self,
        ewma: EwmaModel | None,
        setup: Setup,
        runtime: Runtime,
        model: PhasicValueModel,
        hooks: Hooks | None,
        workers: list[Worker],
    ) -> None:
        config = self._config = setup.config
        self._seed = setup.seed
        self._model = model
        self._runtime = runtime
        self._workers = workers
        self.ewma = ewma
        self.every = self.keep = config.n_pi
        self.cost = config.n_pi * (1 + BACKWARD_COST * config.n_aux_epochs * config.aux_fraction)
        self._objective = Distillation(config, model)
        objectives: list[Objective] = [self._objective, *([hooks] if hooks and hooks.changes_updates else [])]
        optimizer = config.aux_lr, (config.aux_beta1, config.aux_beta2)
        self.learners = [Learner(self.name, objectives, optimizer, setup, runtime, model, hooks)]
        self._span_count = config.n_pi * config.num_envs * config.aux_spans
        self._span_length = config.nstep // config.aux_spans
        self._spans_per_minibatch = max(1, round(config.aux_mbsize))
        self._minibatches_per_epoch = math.ceil(self._span_count / self._spans_per_minibatch)
        self.epoch = self.minibatch = 0
        # `_old_model` is the model from the start of the auxiliary phase. Its outputs are computed at a
        # sequence's first use, which saves rendering every frame once more and keeps them out of checkpoints.
        self._old_model: Inference | None = None
        # `_old_policy` caches the old model's policy outputs for each worker, as (sequence, time, outputs).
        self._old_policy: dict[int, Tensor] = {}
        # `_old_known` flags, for each worker, the sequences that `_old_policy` already holds.
        self._old_known: dict[int, np.ndarray] = {}

    def train(self, ring: Ring, iteration: int, lr_factor: float) -> Iterator[Row | None]:
        (learner,) = self.learners
        learner.scale_lr(lr_factor)
        update = learner.make_update(self._runtime.kernels.aux_update)
        self._old_model = self._old_model or self._frozen_model()
        while self.due:
            with self._runtime.stopwatch.measure("auxiliary"):
                # A resumed auxiliary epoch may have no update left, if the run stopped just
                # before the epoch's log row.
                if self.minibatch < self._minibatches_per_epoch:
                    update.step(
                        (self._next_minibatch(ring, one, iteration) for one in self._workers), log=True
                    )
                    self.minibatch += 1
                row = self._end_epoch(update) if self.minibatch == self._minibatches_per_epoch else None
            yield row

    def _frozen_model(self) -> Inference:
        # The frozen model uses the same kernel as the update, so that the KL between them starts at exactly
        # 0. Adam would magnify a rounding error into a real step.
        choice = self._runtime.kernels.aux_update
        model = self._runtime.prepare(frozen_copy(self._model))
        return Inference(model, self._runtime, may_fuse=bool(choice and choice.fused))

    def _end_epoch(self, update: Update) -> Row:
        """Return the epoch's row for aux_phase.csv, and end the phase if this was its last epoch."""
        means = update.metrics()
        weights = self._objective.weights
        row: Row = {"Epoch": self.epoch}
        row |= {f"unscaled/{name}": means[name] for name in weights}
        row |= {f"scaled/{name}": weight * means.pop(name) for name, weight in weights.items()}
        self.epoch = self.epoch + 1
        self.minibatch = 0
        if self.epoch == self._config.n_aux_epochs:
            self.epoch = 0
            self.due = False
            self._forget_old_policy()
            if self.ewma:
                self.ewma.reset()
        return row | means

    def _next_minibatch(self, ring: Ring, worker: Worker, iteration: int) -> Minibatch:
        config = self._config
        size = self._spans_per_minibatch
        rng = stream(self._seed, Purpose.AUX_SHUFFLE, worker.index, iteration, self.epoch)
        chosen = rng.permutation(self._span_count)[self.minibatch * size :][:size]
        spans = np.stack(np.unravel_index(chosen, (config.n_pi, config.num_envs, config.aux_spans)), 1)
        spans[:, 2] *= self._span_length
        with self._runtime.stopwatch.measure("environment"):
            # The auxiliary phase reads the latest n_pi rollouts. The ring buffer may keep older
            # ones for another phase.
            places = spans + np.array([ring.trained - config.n_pi, 0, 0])
            batch, real = ring.spans(worker.index, places, self._span_length)
        batch = batch.replace(phase=self.name, old_policy=self._old_policy_of(batch, iteration, spans))
        steps = np.arange(batch.steps).reshape(-1, 1 if config.recurrent == "none" else self._span_length)
        if config.aux_fraction < 1:
            rng = stream(self._seed, Purpose.AUX_SUBSET, worker.index, iteration, self.epoch, self.minibatch)
            steps = steps[rng.permutation(len(steps))[: max(1, round(config.aux_fraction * len(steps)))]]
        return Minibatch(batch, self._runtime.tensor(steps), int(np.count_nonzero(real.ravel()[steps])))

    def _old_policy_of(self, batch: Batch, iteration: int, spans: np.ndarray) -> Tensor:
        """Return the old policy's output on the batch, computing it for the spans that lack it.

        `spans` has each sequence's rollout, environment and first step. On a CPU, each span is computed
        alone. A row's rounding can depend on the rest of its batch, and a resumed run computes the output in
        a later epoch, when the span shares its minibatch with other spans.
        """
        assert self._old_model is not None
        config = self._config
        worker = batch.worker
        length = self._span_length
        rollout, env, start = spans.T
        numbers = (rollout * config.num_envs + env) * config.aux_spans + start // length
        places = self._runtime.tensor(numbers)
        known = self._old_known.setdefault(worker, np.zeros(self._span_count, bool))
        missing = np.flatnonzero(~known[numbers]).tolist()
        passes = [slice(row, row + 1) for row in missing]
        if missing and self._runtime.on_gpu:
            passes = [slice(0, len(spans))]
        for rows in passes:
            if self._runtime.has_users_model:
                span = spans[rows.start].tolist()
                seed_globals(self._seed, Purpose.OLD_POLICY, worker, iteration, *span, span[2] + length)
            policy = self._old_model.policy(batch.rows(rows))
            if worker not in self._old_policy:
                self._old_policy[worker] = policy.new_empty(self._span_count, *policy.shape[1:])
            self._old_policy[worker].index_copy_(0, places[rows], policy)
            known[numbers[rows]] = True
        return self._old_policy[worker].index_select(0, places)

    def _forget_old_policy(self) -> None:
        self._old_model = None
        self._old_policy = {}
        self._old_known = {}

    @property
    def share_done(self) -> float:
        return (self.epoch + self.minibatch / self._minibatches_per_epoch) / self._config.n_aux_epochs

    def describe(self, row: Row | None) -> str:
        epoch = f"auxiliary epoch {(row['Epoch'] if row else self.epoch) + 1}/{self._config.n_aux_epochs}"
        if row:
            return (
                f"{epoch} | KL {row['unscaled/pol_distance']:.4f} | value loss {row['unscaled/vf_true']:.4f}"
            )
        return f"{epoch}, minibatch {self.minibatch + 1}/{self._minibatches_per_epoch}"

    def state_dict(self) -> dict[str, Any]:
        old_weights = None if self._old_model is None else weights_of(self._old_model.model)
        return super().state_dict() | {
            "epoch": self.epoch,
            "minibatch": self.minibatch,
            "old_weights": old_weights,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.epoch = state["epoch"]
        self.minibatch = state["minibatch"]
        self._forget_old_policy()
        if state["old_weights"] is not None:
            self._old_model = self._frozen_model()
            self._old_model.model.load_state_dict(state["old_weights"])
