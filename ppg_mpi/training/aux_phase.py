"""The auxiliary phase, one minibatch at a time, so that a run can stop and resume anywhere within it."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import mse_loss

from ppg_mpi.config import Config
from ppg_mpi.data.aux_store import Span
from ppg_mpi.data.batch import as_steps
from ppg_mpi.data.randomness import Purpose, stream
from ppg_mpi.data.worker import Worker
from ppg_mpi.machine.runtime import Runtime
from ppg_mpi.models.build import frozen_copy, weights_of
from ppg_mpi.models.phasic import PhasicValueModel
from ppg_mpi.training.stage import Learner, Loss, Part


class AuxPhase:
    def __init__(
        self, config: Config, model: PhasicValueModel, runtime: Runtime, workers: list[Worker]
    ) -> None:
        self._config, self._model, self._runtime, self._workers = config, model, runtime, workers
        betas = (config.aux_beta1, config.aux_beta2)
        self.learner = Learner(model, config, runtime, config.aux_lr, betas)
        self._loss_weights = {
            "pol_distance": config.beta_clone,
            "vf_aux": 1.0,
            "vf_true": config.vf_true_weight,
        }
        self._span_count = config.n_pi * config.num_envs * config.aux_spans
        self._spans_per_minibatch = max(1, round(config.aux_mbsize))
        self.minibatches_per_epoch = math.ceil(self._span_count / self._spans_per_minibatch)
        self.epoch = self.minibatch = 0
        # The model as the phase found it. Its outputs are computed when a span is first used, which saves a
        # pass of rendering, and keeps them out of checkpoints.
        self._old_model: PhasicValueModel | None = None
        self._old_policy: dict[int, Tensor] = {}  # by worker: (iteration, environment, time, P)
        self._old_known: set[tuple[int, Span]] = set()

    def advance(self, iteration: int, lr_factor: float) -> dict[str, float] | None:
        """Make one update. At the end of an epoch, return its log columns."""
        if self._old_model is None:
            self._old_model = self._runtime.prepare(frozen_copy(self._model))
        # A stop can fall between an epoch's last update and its report.
        if self.minibatch < self.minibatches_per_epoch:
            self.learner.scale_lr(lr_factor)
            self.learner.update(self._part(worker, iteration) for worker in self._workers)
            self.minibatch += 1
        return self._end_epoch() if self.minibatch == self.minibatches_per_epoch else None

    def _end_epoch(self) -> dict[str, float]:
        means = self.learner.report()
        row: dict[str, float] = {"Epoch": self.epoch}
        row |= {f"unscaled/{name}": means[name] for name in self._loss_weights}
        row |= {f"scaled/{name}": weight * means[name] for name, weight in self._loss_weights.items()}
        self.epoch, self.minibatch = self.epoch + 1, 0
        if self.epoch == self._config.n_aux_epochs:
            self.epoch = 0
            self._forget_old_policy()
            for worker in self._workers:
                worker.aux_store.clear()
        return row

    def _spans(self, worker: Worker, iteration: int) -> list[Span]:
        config, size = self._config, self._spans_per_minibatch
        rng = stream(config.seed, Purpose.AUX_SHUFFLE, worker.index, iteration, self.epoch)
        chosen = rng.permutation(self._span_count)[self.minibatch * size :][:size]
        places = np.stack(np.unravel_index(chosen, (config.n_pi, config.num_envs, config.aux_spans)), 1)
        length = config.nstep // config.aux_spans
        return [Span(i, env, k * length, (k + 1) * length) for i, env, k in places.tolist()]

    def _part(self, worker: Worker, iteration: int) -> Part:
        config, spans = self._config, self._spans(worker, iteration)
        with self._runtime.stopwatch.measure("environment"):
            obs = worker.aux_store.observations(spans)
        old = torch.cat([self._old(worker, span, frames) for span, frames in zip(spans, obs, strict=True)])
        obs, target = as_steps(obs), as_steps(worker.aux_store.targets(spans))
        if config.aux_fraction < 1:
            rng = stream(config.seed, Purpose.AUX_SUBSET, worker.index, iteration, self.epoch, self.minibatch)
            kept = rng.permutation(len(obs))[: max(1, round(config.aux_fraction * len(obs)))]
            obs, target, old = obs[kept], target[kept], old[self._runtime.tensor(kept)]
        return Part(worker.index, len(obs), self._losses(obs, self._runtime.tensor(target), old))

    def _old(self, worker: Worker, span: Span, obs: np.ndarray) -> Tensor:
        # Span by span: rounding can depend on the batch, and a resumed run meets the spans in other company.
        assert self._old_model is not None
        place = (span.iteration, span.env, slice(span.start, span.stop))
        if (worker.index, span) not in self._old_known:
            params = self._runtime.infer(self._old_model.policy, obs)
            if worker.index not in self._old_policy:
                shape = (self._config.n_pi, self._config.num_envs, self._config.nstep, params.shape[1])
                self._old_policy[worker.index] = params.new_empty(shape)
            self._old_policy[worker.index][place] = params
            self._old_known.add((worker.index, span))
        return self._old_policy[worker.index][place]

    def _forget_old_policy(self) -> None:
        self._old_model, self._old_policy, self._old_known = None, {}, set()

    def _losses(self, obs: np.ndarray, target: Tensor, old_policy: Tensor) -> Iterator[Loss]:
        for part in self._runtime.micro_batches(len(obs)):
            outputs = self._model(self._runtime.tensor(obs[part]))
            terms = {
                "pol_distance": self._model.distribution.kl(old_policy[part], outputs.policy).mean(),
                "vf_aux": 0.5 * mse_loss(outputs.aux_value, target[part]),
                "vf_true": 0.5 * mse_loss(outputs.value, target[part]),
            }
            loss = torch.stack([weight * terms[name] for name, weight in self._loss_weights.items()]).sum()
            yield Loss(loss, len(outputs.value), terms)

    def state_dict(self) -> dict[str, Any]:
        return {
            "learner": self.learner.state_dict(),
            "epoch": self.epoch,
            "minibatch": self.minibatch,
            "old_weights": None if self._old_model is None else weights_of(self._old_model),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.learner.load_state_dict(state["learner"])
        self.epoch, self.minibatch = state["epoch"], state["minibatch"]
        self._forget_old_policy()
        if state["old_weights"] is not None:
            self._old_model = self._runtime.prepare(frozen_copy(self._model))
            self._old_model.load_state_dict(state["old_weights"])
