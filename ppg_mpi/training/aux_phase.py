"""The auxiliary phase, one minibatch at a time, so that a run can stop and resume anywhere within it."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppg_mpi.data.aux_store import AuxStore, Span
from ppg_mpi.data.batch import Batch, Minibatch, infer
from ppg_mpi.data.randomness import Purpose, seed_torch, stream
from ppg_mpi.data.worker import Worker
from ppg_mpi.models.build import frozen_copy, weights_of
from ppg_mpi.models.phasic import POLICY, PhasicValueModel
from ppg_mpi.training.objectives import Distillation, Objective
from ppg_mpi.training.stage import Agent, Stage


class AuxPhase:
    """Stores `n_pi` iterations' batches, and then trains on them for `n_aux_epochs`."""

    def __init__(self, agent: Agent, workers: list[Worker], keep_frames: bool) -> None:
        config = self._config = agent.setup.config
        self._seed, self._model, self._runtime = agent.setup.seed, agent.model, agent.runtime
        self.stores = [AuxStore(w.index, w.envs, agent.runtime.world.tick, keep_frames) for w in workers]
        self._objective = Distillation(config, agent.model)
        objectives: list[Objective] = [self._objective, agent.hooks] if agent.hooks else [self._objective]
        self.stage = Stage(
            "auxiliary", objectives, agent, config.aux_lr, (config.aux_beta1, config.aux_beta2)
        )
        self._span_count = config.n_pi * config.num_envs * config.aux_spans
        self._spans_per_minibatch = max(1, round(config.aux_mbsize))
        self.minibatches_per_epoch = math.ceil(self._span_count / self._spans_per_minibatch)
        self.epoch = self.minibatch = 0
        # The model as the phase found it. Its outputs are computed when a span is first used, which saves a
        # pass of rendering, and keeps them out of checkpoints.
        self._old_model: PhasicValueModel | None = None
        self._old_policy: dict[int, Tensor] = {}  # by worker: (iteration, environment, time, P)
        self._old_known: set[tuple[int, Span]] = set()

    @property
    def due(self) -> bool:
        return len(self.stores[0].batches) == self._config.n_pi

    def keep(self, batches: list[Batch]) -> None:
        for store, batch in zip(self.stores, batches, strict=True):
            store.add(batch)

    def advance(self, iteration: int, lr_factor: float) -> dict[str, float] | None:
        """Make one update. At the end of an epoch, return its log columns."""
        if self._old_model is None:
            self._old_model = self._runtime.prepare(frozen_copy(self._model))
        # A resumed run may have made the epoch's last update already, and been stopped before its report.
        if self.minibatch < self.minibatches_per_epoch:
            self.stage.scale_lr(lr_factor)
            self.stage.update(
                (Minibatch(self._minibatch(store, iteration)) for store in self.stores), log=True
            )
            self.minibatch += 1
        return self._end_epoch() if self.minibatch == self.minibatches_per_epoch else None

    def _end_epoch(self) -> dict[str, float]:
        means, weights = self.stage.report(), self._objective.weights
        row: dict[str, float] = {"Epoch": self.epoch}
        row |= {f"unscaled/{name}": means[name] for name in weights}
        row |= {f"scaled/{name}": weight * means.pop(name) for name, weight in weights.items()}
        self.epoch, self.minibatch = self.epoch + 1, 0
        if self.epoch == self._config.n_aux_epochs:
            self.epoch = 0
            self._forget_old_policy()
            for store in self.stores:
                store.batches.clear()
        return row | means

    def _minibatch(self, store: AuxStore, iteration: int) -> Batch:
        config, spans = self._config, self._spans(store.worker, iteration)
        with self._runtime.stopwatch.measure("environment"):
            batch = store.take(spans)
        batch = batch.replace(
            old_policy=torch.stack([self._old(batch, iteration, *one) for one in enumerate(spans)])
        )
        batch = batch if self._model.state_size else batch.as_steps()
        if config.aux_fraction == 1:
            return batch
        rng = stream(self._seed, Purpose.AUX_SUBSET, store.worker, iteration, self.epoch, self.minibatch)
        sequences = torch.arange(batch.steps).view(batch.obs.shape[:2])
        kept = rng.permutation(len(sequences))[: max(1, round(config.aux_fraction * len(sequences)))]
        return batch.take(sequences[kept])

    def _spans(self, worker: int, iteration: int) -> list[Span]:
        config, size = self._config, self._spans_per_minibatch
        rng = stream(self._seed, Purpose.AUX_SHUFFLE, worker, iteration, self.epoch)
        chosen = rng.permutation(self._span_count)[self.minibatch * size :][:size]
        places = np.stack(np.unravel_index(chosen, (config.n_pi, config.num_envs, config.aux_spans)), 1)
        length = config.nstep // config.aux_spans
        return [Span(i, env, k * length, (k + 1) * length) for i, env, k in places.tolist()]

    def _old(self, batch: Batch, iteration: int, row: int, span: Span) -> Tensor:
        """The old policy's output on one span, which is that row of the batch.

        It is computed for each span alone. A row's rounding can depend on the rest of its batch, and a
        resumed run computes it in a later epoch, where the span shares its minibatch with other spans.
        """
        assert self._old_model is not None
        worker, place = batch.worker, (span.iteration, span.env, slice(span.start, span.stop))
        if (worker, span) not in self._old_known:
            seed_torch(self._seed, Purpose.OLD_POLICY, worker, iteration, *span)
            (policy,) = infer(self._old_model, batch.rows(slice(row, row + 1)), POLICY, self._runtime).policy
            if worker not in self._old_policy:
                shape = (self._config.n_pi, self._config.num_envs, self._config.nstep, policy.shape[1])
                self._old_policy[worker] = policy.new_empty(shape)
            self._old_policy[worker][place] = policy
            self._old_known.add((worker, span))
        return self._old_policy[worker][place]

    def _forget_old_policy(self) -> None:
        self._old_model, self._old_policy, self._old_known = None, {}, set()

    def state_dict(self) -> tuple[dict[str, Any], dict[int, dict[str, Any]]]:
        """What all ranks share, and what belongs to each of this rank's workers."""
        shared = {
            "learner": self.stage.state_dict(),
            "epoch": self.epoch,
            "minibatch": self.minibatch,
            "old_weights": None if self._old_model is None else weights_of(self._old_model),
        }
        return shared, {
            store.worker: {
                "aux_store": store.state_dict(),
                "aux_log": self.stage.metrics.state_dict(store.worker),
            }
            for store in self.stores
        }

    def load_state_dict(self, shared: dict[str, Any], workers: dict[int, dict[str, Any]]) -> None:
        self.stage.load_state_dict(shared["learner"])
        self.epoch, self.minibatch = shared["epoch"], shared["minibatch"]
        self._forget_old_policy()
        if shared["old_weights"] is not None:
            self._old_model = self._runtime.prepare(frozen_copy(self._model))
            self._old_model.load_state_dict(shared["old_weights"])
        for store in self.stores:
            store.load_state_dict(workers[store.worker]["aux_store"])
            self.stage.metrics.load_state_dict(store.worker, workers[store.worker]["aux_log"])
