"""The schedule: policy iterations, with an auxiliary phase after every `n_pi` of them."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ppg_mpi.config import Config
from ppg_mpi.config.invariance import apply_batch_divisor
from ppg_mpi.config.setup import agree_on, workers_of_rank
from ppg_mpi.data.batch import Rollout, as_steps
from ppg_mpi.data.episodes import episode_columns
from ppg_mpi.data.randomness import Purpose, small_seed
from ppg_mpi.data.worker import Worker
from ppg_mpi.envs import VecEnv, make_envs
from ppg_mpi.machine.memory import peak_bytes, plan_memory
from ppg_mpi.machine.runtime import Runtime
from ppg_mpi.models.build import EncoderFunction, build_model, weights_of
from ppg_mpi.parallel.moments import Moments, pool
from ppg_mpi.parallel.resources import cores_per_rank, memory_per_rank, pick_device
from ppg_mpi.parallel.world import World
from ppg_mpi.training.aux_phase import AuxPhase
from ppg_mpi.training.policy_phase import PolicyPhase
from ppg_mpi.training.returns import Returns

Row = dict[str, float]


class Trainer:
    """Trains `model` on the ranks of `comm` (default: all). It writes no files and prints nothing.

    Every rank must make one, and call `step` on it. `env_fn()` returns one Gymnasium or gym environment,
    in place of `config.env_name`; `encoder(obs_shape)` returns a torch module, in place of `config.encoder`.
    """

    def __init__(
        self,
        config: Config,
        comm: Any = None,
        *,
        env_fn: Callable[[], Any] | None = None,
        encoder: EncoderFunction | None = None,
    ) -> None:
        world = self.world = comm if isinstance(comm, World) else World(comm, config.timeout)
        config = self.config = apply_batch_divisor(agree_on(config, world))
        assert config.workers is not None
        self.env_fn = env_fn
        self.steps_per_iteration = config.workers * config.num_envs * config.nstep
        indices = workers_of_rank(config, world)
        cores, memory = cores_per_rank(world), min(world.allgather(memory_per_rank(world)))

        with world.together():
            device = pick_device(config.device, world)
            envs = [self._make_envs(index) for index in indices]
            self.memory = plan_memory(config, envs[0], len(indices), device.type, memory)
            self.observation_spec, self.action_spec = envs[0].observation_spec, envs[0].action_spec
            runtime = self.runtime = Runtime(config, world, self.observation_spec, device, cores, encoder)
            with runtime.active():
                seed = small_seed(config.seed, Purpose.WEIGHTS)
                specs = (self.observation_spec, self.action_spec)
                model = build_model(config, *specs, encoder=encoder, kernel=runtime.kernel, seed=seed)
        self.model = runtime.prepare(model)
        self.workers = [
            Worker(index, env, config, runtime, self.memory.keep_frames)
            for index, env in zip(indices, envs, strict=True)
        ]
        self.returns = Returns(config, model, runtime)
        self.policy_phase = PolicyPhase(config, model, runtime)
        self.aux_phase = AuxPhase(config, model, runtime, self.workers) if config.has_aux_phase else None
        self.iteration = 0
        self.seconds = 0.0
        self._obs_moments = Moments()
        self._stats: Row = {}

    @property
    def interacts(self) -> int:
        """Steps trained on so far, over all workers."""
        return self.iteration * self.steps_per_iteration

    @property
    def finished(self) -> bool:
        return self.interacts >= self.config.interacts_total

    @property
    def aux_phase_due(self) -> bool:
        return self.aux_phase is not None and len(self.workers[0].aux_store) == self.config.n_pi

    def step(self) -> Row:
        """One policy iteration, then the auxiliary phase if it is due and the run is not finished."""
        while self.aux_phase_due:
            self.advance()
        self.advance()
        while self.aux_phase_due and not self.finished:
            self.advance()
        return self.stats()

    def stats(self) -> Row:
        """The last policy iteration's row of progress.csv; empty before the first."""
        return dict(self._stats)

    def advance(self) -> Row | None:
        """The smallest piece of work: an auxiliary minibatch if one is due, else a policy iteration.

        Returns the row of the policy iteration or auxiliary epoch that it finished, if any. An interrupted
        auxiliary minibatch leaves `state_dict` sound; an interrupted policy iteration does not.
        """
        start = time.perf_counter()
        with self.runtime.active():
            if self.aux_phase_due:
                row = self._aux_minibatch()
                self.seconds += time.perf_counter() - start
                return row
            row = self._policy_iteration()
        self.seconds += time.perf_counter() - start
        self._stats = row | self._cost_columns()
        return self.stats()

    def close(self) -> None:
        for worker in self.workers:
            worker.envs.close()

    def _policy_iteration(self) -> Row:
        measure = self.runtime.stopwatch.measure
        with measure("communication"), self.world.together(), measure("inference"):
            rollouts = [worker.next_rollout(self.model) for worker in self.workers]
        with measure("policy"):
            batches, value_columns = self.returns.compute(rollouts)
            by_worker = {worker.index: batch for worker, batch in zip(self.workers, batches, strict=True)}
            loss_columns = self.policy_phase.train(by_worker, self.iteration, self._lr_factor())
            # After the updates, which have to see the observations as the acting policy saw them.
            self._update_normalizer(rollouts)
        if self.aux_phase:
            for worker, batch in zip(self.workers, batches, strict=True):
                worker.aux_store.add(batch.rollout.footage, batch.target)
        episodes = pool(self.world, [worker.episodes.report() for worker in self.workers])
        self.iteration += 1
        position = {"Iter": self.iteration - 1, "Misc/InteractCount": self.interacts}
        return position | episode_columns(episodes, self.config.log_new_eps) | value_columns | loss_columns

    def _aux_minibatch(self) -> Row | None:
        assert self.aux_phase is not None
        with self.runtime.stopwatch.measure("auxiliary"):
            row = self.aux_phase.advance(self.iteration, self._lr_factor())
        if self.policy_phase.ewma and not self.aux_phase_due:
            self.policy_phase.ewma.reset()
        return row and {"Iter": self.iteration - 1, "Misc/InteractCount": self.interacts} | row

    def _lr_factor(self) -> float:
        return max(0.0, 1 - self.interacts / self.config.interacts_total) if self.config.lr_decay else 1.0

    def _update_normalizer(self, rollouts: list[Rollout]) -> None:
        if self.model.normalizer is None or self.interacts >= (self.config.normalize_obs_steps or np.inf):
            return
        parts = [{"obs": Moments.of(as_steps(rollout.obs))} for rollout in rollouts]
        self._obs_moments += pool(self.world, parts)["obs"]
        self.model.normalizer.set(torch.tensor(self._obs_moments.mean), torch.tensor(self._obs_moments.std))
        if self.policy_phase.ewma:
            self.policy_phase.ewma.copy_buffers()

    def _cost_columns(self) -> Row:
        ours = {
            "Misc/TimeElapsed": self.seconds,
            "IPS_total": self.interacts / self.seconds,
            "CpuMaxMemory": peak_bytes(),
        }
        ranks = self.world.allgather(ours | self.runtime.stopwatch.lap())
        return ranks[0] | {"CpuMaxMemory": max(rank["CpuMaxMemory"] for rank in ranks)}

    def _make_envs(self, worker: int) -> VecEnv:
        self.world.tick()
        config = self.config
        return make_envs(
            config.env_name,
            config.num_envs,
            small_seed(config.seed, Purpose.ENVIRONMENTS, worker),
            distribution_mode=config.distribution_mode,
            num_levels=config.num_levels,
            start_level=config.start_level,
            env_fn=self.env_fn,
        )

    def state_dict(self) -> dict[str, Any]:
        """A snapshot that further training leaves alone: what all ranks share, and this rank's workers."""
        shared = {
            "iteration": self.iteration,
            "seconds": self.seconds,
            "stats": self.stats(),
            "weights": weights_of(self.model),
            "obs_moments": self._obs_moments.state_dict(),
            "returns": self.returns.state_dict(),
            "policy_phase": self.policy_phase.state_dict(),
            "aux_phase": self.aux_phase and self.aux_phase.state_dict(),
        }
        workers = {worker.index: worker.state_dict() for worker in self.workers}
        if self.aux_phase:
            for index, state in workers.items():
                state["aux_log"] = self.aux_phase.learner.unreported(index)
        return {"shared": shared, "workers": workers}

    def load_state_dict(self, state: dict[str, Any]) -> list[int]:
        """Returns those of this rank's workers whose environments had to begin new episodes."""
        shared = state["shared"]
        self.iteration, self.seconds, self._stats = shared["iteration"], shared["seconds"], shared["stats"]
        self.model.load_state_dict(shared["weights"])
        self._obs_moments = Moments.from_state_dict(shared["obs_moments"])
        self.returns.load_state_dict(shared["returns"])
        self.policy_phase.load_state_dict(shared["policy_phase"])
        if self.aux_phase:
            self.aux_phase.load_state_dict(shared["aux_phase"])
        inexact = []
        for worker in self.workers:
            self.world.tick()
            own = state["workers"][worker.index]
            if self.aux_phase:
                self.aux_phase.learner.load_unreported(worker.index, own["aux_log"])
            if not worker.load_state_dict(own):
                inexact.append(worker.index)
        return inexact
