"""`overlap`: the next rollout is collected while the policy phase learns from the last one.

With `staleness`, collecting and learning begin from the same weights, and neither reads what the other
writes. So a copy of the model can collect during the updates, without changing the run's results.
"""

import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from typing import TypeVar

import torch

from ppg_mpi.config import Config
from ppg_mpi.envs import VecEnv
from ppg_mpi.machine.inference import Inference
from ppg_mpi.machine.kernels import Kernels
from ppg_mpi.machine.runtime import Runtime, torch_threads
from ppg_mpi.models.build import frozen_copy
from ppg_mpi.models.phasic import PhasicValueModel
from ppg_mpi.training.optimizers import OWN_OPTIMIZERS

T = TypeVar("T")


class Overlap:
    """Runs learning on a second thread, and collecting on the caller's, which environments may require."""

    def __init__(self, config: Config, model: PhasicValueModel, runtime: Runtime, envs: VecEnv) -> None:
        self._config = config
        self._model = model
        self._runtime = runtime
        self._has_users_envs = not getattr(envs, "is_built_in", False)
        self._thread = ThreadPoolExecutor(1, "ppg_mpi learning")
        self._stream = torch.cuda.Stream(runtime.device) if runtime.device.type == "cuda" else None
        self._copy: tuple[Kernels, Inference] | None = None

    @property
    def why_in_turn(self) -> str | None:
        """The reason why collecting and learning must take turns after all, or None if they can overlap."""
        config = self._config
        has_users_optimizer = config.optimizer.lower() not in OWN_OPTIMIZERS
        reasons = {
            "an extension runs in both": config.extension,
            "both run your own code in the model": self._runtime.has_users_model,
            "the optimiser and the environments may both draw from the global generators": (
                has_users_optimizer and self._has_users_envs
            ),
            "with preempt, both exchange messages with the other ranks": config.preempt,
            "torch's compiler and autocast work on one thread": (
                config.compile or torch.is_autocast_enabled(self._runtime.device.type)
            ),
        }
        return next((reason for reason, holds in reasons.items() if holds), None)

    @torch.no_grad()
    def acting(self) -> Inference:
        """Return a copy of the model with its current weights, for collecting."""
        runtime = self._runtime
        # The acting copy of the model is made again if the kernels changed, which means that
        # the user changed a layer.
        if self._copy is None or self._copy[0] is not runtime.kernels:
            self._copy = runtime.kernels, Inference(runtime.prepare(frozen_copy(self._model)), runtime)
        _, inference = self._copy
        ours, theirs = ([*one.parameters(), *one.buffers()] for one in (inference.model, self._model))
        for copy, original in zip(ours, theirs, strict=True):
            copy.copy_(original)
        return inference

    def run(self, learn: Callable[[], object], collect: Callable[[], T]) -> T:
        """Call `learn` and `collect` at the same time, and return the result of `collect`.

        Only `learn` may use collective MPI operations. If `collect` fails, `learn` still finishes, because
        the other ranks wait for it in those operations.
        """
        world = self._runtime.world
        collector = threading.current_thread()
        is_cancelled = threading.Event()

        def may_heartbeat() -> bool:
            """Allow heartbeats only on the learning thread while it runs, since one can be a collective."""
            if threading.current_thread() is not collector:
                if is_cancelled.is_set():
                    raise CancelledError
                return True
            if learning.done():
                # If the learning thread has failed or been stopped, `result` raises its error,
                # which ends collecting too.
                learning.result()
                return True
            return False

        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream())
        world.may_heartbeat = may_heartbeat
        learning: Future[None] = self._thread.submit(contextvars.copy_context().run, self._learn, learn)
        try:
            try:
                return collect()
            except KeyboardInterrupt:
                is_cancelled.set()
                raise
            finally:
                with self._runtime.stopwatch.measure("policy"):
                    wait([learning])
                if not is_cancelled.is_set():
                    # The learning thread's error takes precedence over an error in collecting,
                    # because all ranks share it.
                    learning.result()
        except KeyboardInterrupt:
            # A Ctrl-C may also arrive while the collecting thread waits for the learning thread to end.
            is_cancelled.set()
            wait([learning])
            raise
        finally:
            world.may_heartbeat = None

    def _learn(self, learn: Callable[[], object]) -> None:
        # The learning thread sets torch's thread count, GPU and CUDA stream itself, since
        # each thread has its own.
        with torch_threads(self._runtime.torch_threads):
            if self._stream is None:
                learn()
                return
            torch.cuda.set_device(self._runtime.device)
            try:
                with torch.cuda.stream(self._stream):
                    learn()
            finally:
                self._stream.synchronize()

    def close(self) -> None:
        """Let the learning thread end."""
        self._thread.shutdown(wait=False)
