"""One Adam behind the MPI solver. Every update of every phase is made here."""

import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from ppg_mpi.config import Config
from ppg_mpi.errors import SharedError
from ppg_mpi.machine.runtime import Runtime
from ppg_mpi.parallel.moments import Moments, gather_parts, pool
from ppg_mpi.parallel.solver import MPISolver, NonFiniteGradientError
from ppg_mpi.training.adam import ClippedAdam


class Loss(NamedTuple):
    """Means over one micro-batch."""

    value: Tensor
    steps: int
    logged: dict[str, Tensor]


class Part(NamedTuple):
    """One worker's share of an update. The losses are computed as they are asked for."""

    worker: int
    steps: int
    losses: Iterator[Loss]


class Learner:
    def __init__(
        self, model: nn.Module, config: Config, runtime: Runtime, lr: float, betas: tuple[float, float]
    ) -> None:
        self._world, self._stopwatch = runtime.world, runtime.stopwatch
        self._lr = lr
        weights: dict[str, Tensor] = {name: w for name, w in model.named_parameters() if w.requires_grad}
        self.optimizer = ClippedAdam(weights, lr, betas, config.adam_eps, config.max_grad_norm)
        self.solver = MPISolver(model, cast(Any, self.optimizer), runtime.world, backend=config.backend)
        # For each worker, sums over the steps since the last report. They stay on the device until then.
        self._logged: dict[int, dict[str, Tensor]] = {}
        self._steps: dict[int, int] = {}

    def scale_lr(self, factor: float) -> None:
        self.optimizer.param_groups[0]["lr"] = self._lr * factor

    def update(self, parts: Iterable[Part]) -> None:
        """One step on the mean loss over all workers' parts. A stop leaves weights and logs untouched."""
        seen = []
        for part in parts:
            for loss in part.losses:
                share = loss.value if loss.steps == part.steps else loss.value * (loss.steps / part.steps)
                share.backward()
                seen.append((part.worker, loss))
            self.solver.accumulate(part.steps)
        start = time.perf_counter()
        try:
            self.solver.step()
        except NonFiniteGradientError:
            self._name_culprits({worker for worker, loss in seen if not loss.value.isfinite()})
            raise
        self._stopwatch.seconds["communication"] += self.optimizer.step_began - start
        for worker, loss in seen:
            if loss.logged:
                self._record(worker, loss)

    def report(self) -> dict[str, float]:
        """The means, over all workers, of what the losses logged since the last report."""
        sums = {worker: {k: v.item() for k, v in logged.items()} for worker, logged in self._logged.items()}
        self._name_culprits({worker for worker in sums if not np.isfinite(list(sums[worker].values())).all()})
        parts = [
            {name: Moments(self._steps[worker], total) for name, total in sums[worker].items()}
            for worker in sorted(sums)
        ]
        means = {name: moments.mean for name, moments in pool(self._world, parts).items()}
        self._logged, self._steps = {}, {}
        return means

    def _record(self, worker: int, loss: Loss) -> None:
        sums = self._logged.setdefault(worker, {})
        values = torch.stack(list(loss.logged.values())).detach().double() * loss.steps
        for name, value in zip(loss.logged, values, strict=True):
            sums[name] = sums[name] + value if name in sums else value
        self._steps[worker] = self._steps.get(worker, 0) + loss.steps

    def _name_culprits(self, workers: set[int]) -> None:
        if culprits := gather_parts(self._world, sorted(workers)):
            raise SharedError(
                f"The loss of worker {', '.join(map(str, culprits))} is non-finite at update "
                f"{self.solver.iter}. Lower lr, set max_grad_norm, or check the rewards' scale."
            )

    def state_dict(self) -> dict[str, Any]:
        return {"updates": self.solver.iter, "adam": self.optimizer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.solver.iter = state["updates"]
        self.optimizer.load_state_dict(state["adam"])

    def unreported(self, worker: int) -> dict[str, Any]:
        """The part of the state that belongs to one worker."""
        return {"steps": self._steps.get(worker, 0), "sums": dict(self._logged.get(worker, {}))}

    def load_unreported(self, worker: int, state: dict[str, Any]) -> None:
        self._steps[worker], self._logged[worker] = state["steps"], dict(state["sums"])
