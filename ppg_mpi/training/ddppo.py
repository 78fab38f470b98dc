"""Decentralised PPO with RLlib's interface, as settings of the one trainer."""

import copy
import logging
import math
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from ppg_mpi.config import Config
from ppg_mpi.config.functions import Extensions, NameOrFunction
from ppg_mpi.config.setup import EnvFunctions
from ppg_mpi.errors import InputError
from ppg_mpi.parallel.solver import DesyncError
from ppg_mpi.parallel.world import World
from ppg_mpi.training.loop import TrainingLoop

logger = logging.getLogger("ppg_mpi.ddppo")


class DDPPO:
    """PPO in which each worker learns from its own samples, and only gradients travel.

    In each `step` every worker samples `expected_batch_size` steps, which must be `num_envs` x `nstep`, and
    makes `num_sgd_iter` epochs in shuffled minibatches of at most `sgd_minibatch_size` steps (0: all). These
    arguments replace the config's epochs and minibatches, and there is no auxiliary phase.

    With `keep_local_weights_in_sync`, rank 0's `local_model` is sent to all workers before each step, and
    every rank's is refreshed after it. Without, it is left alone, and `model` is the one that learns.
    The arguments from `env_fn` on are as for Trainer.
    """

    def __init__(
        self,
        config: Config | Mapping[str, Any],
        expected_batch_size: int,
        num_sgd_iter: int = 1,
        sgd_minibatch_size: int = 0,
        standardize_fields: Collection[str] = frozenset(),
        keep_local_weights_in_sync: bool = True,
        backend: str = "mpi",
        comm: Any = None,
        *,
        env_fn: Callable[[], Any] | None = None,
        vec_env_fn: Callable[[int, int], Any] | None = None,
        encoder: NameOrFunction = None,
        extension: Extensions = None,
        optimizer: NameOrFunction = None,
        lr_schedule: NameOrFunction = None,
    ) -> None:
        if not isinstance(config, Config):
            settings = dict(config)
            config = Config.from_preset(settings.pop("preset", None), **settings)
        _check_arguments(config, expected_batch_size, num_sgd_iter, sgd_minibatch_size, standardize_fields)
        if config.demonstrations:
            raise InputError("DDPPO reads no demonstrations. Clone them with Trainer, and load its weights.")
        config = replace(
            config,
            n_epoch_pi=num_sgd_iter,
            n_epoch_vf=num_sgd_iter,
            nminibatch=math.ceil(expected_batch_size / (sgd_minibatch_size or expected_batch_size)),
            minibatch_unit="step",
            normalize_advantage="advantages" in standardize_fields,
            n_aux_epochs=0,
            backend=backend,
        )
        choices = {
            "encoder": encoder,
            "extension": extension,
            "optimizer": optimizer,
            "lr_schedule": lr_schedule,
        }
        self._world = World(comm, config.timeout)
        self._trainer = TrainingLoop(config, self._world, EnvFunctions(env_fn, vec_env_fn), choices)
        self._steps_taken = 0
        self._keep_in_sync = keep_local_weights_in_sync
        self._seconds = {"sync_weights_up_time": 0.0, "sync_weights_down_time": 0.0, "learn_time_ms": 0.0}
        self.model = self._trainer.model
        self.local_model = copy.deepcopy(self.model)

    def step(self) -> dict[str, float]:
        """Sample and learn once, on every rank. Returns the `learner` part of `stats`."""
        if self._keep_in_sync:
            with self._timer("sync_weights_up_time"):
                self.model.load_state_dict(self._world.broadcast(self._local_weights()))
        with self._timer("learn_time_ms"):
            self._trainer.step()
        self._steps_taken += 1
        # Ranks may log at different levels, and the comparison needs all of them.
        debugging = any(self._world.allgather(logger.isEnabledFor(logging.DEBUG)))
        if debugging and not self._trainer.check_synced():
            raise DesyncError(f"The workers' weights differ after step {self._steps_taken}.")
        if self._keep_in_sync:
            with self._timer("sync_weights_down_time"):
                self.local_model.load_state_dict(self.model.state_dict())
        return self._trainer.stats()

    def stats(self) -> dict[str, Any]:
        """Step counts over all workers, mean milliseconds per `step`, and the last row of the log."""
        row = self._trainer.stats()
        steps = self._steps_taken
        trained = int(row.get("Misc/InteractCount", 0))
        return {
            # With staleness, that many more rollouts have been played and are waiting.
            "num_steps_sampled": trained + trained // max(steps, 1) * self._trainer.config.staleness,
            "num_steps_trained": trained,
            **{name: 1000 * seconds / max(steps, 1) for name, seconds in self._seconds.items()},
            "learner": row,
        }

    def close(self) -> None:
        """Close the environments."""
        self._trainer.close()

    def _local_weights(self) -> dict[str, Any]:
        return {name: tensor.cpu() for name, tensor in self.local_model.state_dict().items()}

    @contextmanager
    def _timer(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._seconds[name] += time.perf_counter() - start


def _check_arguments(
    config: Config, batch: int, epochs: int, minibatch: int, fields: Collection[str]
) -> None:
    if config.batch_divisor > 1:
        raise InputError("DDPPO's batch is expected_batch_size. Leave batch_divisor at 1.")
    if config.init_from:
        raise InputError("DDPPO does not read init_from. Load the weights into its local_model instead.")
    if batch != config.num_envs * config.nstep:
        raise InputError(
            f"expected_batch_size is {batch}, but each worker samples num_envs x nstep = "
            f"{config.num_envs} x {config.nstep} = {config.num_envs * config.nstep} steps. Make them equal."
        )
    if epochs < 1:
        raise InputError(f"num_sgd_iter must be at least 1, not {epochs}.")
    if not 0 <= minibatch <= batch:
        raise InputError(f"sgd_minibatch_size must be from 0 to the batch's {batch}, not {minibatch}.")
    if set(fields) - {"advantages"}:
        raise InputError(f'standardize_fields must be {{"advantages"}} or empty, not {fields!r}.')
