"""Decentralised distributed PPO with RLlib's interface, built on the ordinary training loop."""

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
    """Decentralised distributed PPO: each worker learns from its own samples, and only gradients are sent.

    In each `step`, every worker collects one batch and trains on it for some epochs. The arguments below
    replace the config's settings for epochs and minibatches, and there is no auxiliary phase. All ranks must
    construct the object and call `step` together.

    Args:
        config: A Config, or a dict of settings that may include "preset".
        expected_batch_size: The steps that each worker collects in one `step`. It must equal `num_envs` x
            `nstep`.
        num_sgd_iter: The number of epochs on each batch.
        sgd_minibatch_size: The largest number of one worker's steps in a minibatch. 0 means the whole batch.
        standardize_fields: `{"advantages"}` to normalise the advantages, or an empty collection.
        keep_local_weights_in_sync: If true, rank 0's `local_model` is sent to all workers before each step,
            and every rank's `local_model` is refreshed after it. If false, `local_model` is left alone.
        backend: How the ranks exchange gradients, as in the setting of that name.
        comm: The MPI communicator. The default is all ranks of the job.
        env_fn: Returns one environment, as for Trainer.
        vec_env_fn: Takes a count and a seed, and returns a batch of environments, as for Trainer.
        encoder: A custom encoder function or its name, as for Trainer.
        extension: An Extension class, its name, or a list of those, as for Trainer.
        optimizer: An optimiser function or its name, as for Trainer.
        lr_schedule: A learning rate schedule or its name, as for Trainer.

    Attributes:
        model: The model that is trained.
        local_model: This rank's copy of the model, which corresponds to RLlib's local worker.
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
        """Collect one batch and train on it. All ranks must call this together.

        Returns:
            The iteration's row of the log, which is also the "learner" entry of `stats()`.

        Raises:
            DesyncError: The ranks' weights differ. This is checked only while the logger "ppg_mpi.ddppo" is
                at the DEBUG level.
        """
        if self._keep_in_sync:
            with self._timer("sync_weights_up_time"):
                self.model.load_state_dict(self._world.broadcast(self._local_weights()))
        with self._timer("learn_time_ms"):
            self._trainer.step()
        self._steps_taken += 1
        # All ranks must take part in the comparison of weights, even if only one of them logs at the DEBUG
        # level.
        debugging = any(self._world.allgather(logger.isEnabledFor(logging.DEBUG)))
        if debugging and not self._trainer.check_synced():
            raise DesyncError(
                f"The workers' weights differ after step {self._steps_taken}. Change the weights in the same "
                "way on every rank, and use one kind of CPU or GPU."
            )
        if self._keep_in_sync:
            with self._timer("sync_weights_down_time"):
                self.local_model.load_state_dict(self.model.state_dict())
        return self._trainer.stats()

    def stats(self) -> dict[str, Any]:
        """Return the statistics of the run so far, under RLlib's names.

        Returns:
            A dict. "num_steps_sampled" and "num_steps_trained" count the steps of all workers.
            "sync_weights_up_time", "sync_weights_down_time" and "learn_time_ms" are mean milliseconds per
            `step`. "learner" is the last row of the log.
        """
        row = self._trainer.stats()
        steps = self._steps_taken
        trained = int(row.get("Misc/InteractCount", 0))
        return {
            # The sampled steps include the `staleness` rollouts that are collected but not yet trained on.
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
