"""The schedule: policy iterations, with an auxiliary phase after every `n_pi` of them."""

import time
from collections.abc import Mapping
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np
import torch

from ppg_mpi.config import Config
from ppg_mpi.config.functions import NameOrFunction
from ppg_mpi.config.setup import EnvFunctions, resolve
from ppg_mpi.data.batch import Batch
from ppg_mpi.data.episodes import RECENT_EPISODES, episode_columns
from ppg_mpi.data.randomness import Purpose, small_seed
from ppg_mpi.data.team import play
from ppg_mpi.data.worker import Worker
from ppg_mpi.envs import VecEnv
from ppg_mpi.errors import exit_is_failure
from ppg_mpi.machine.memory import peak_bytes, plan_memory
from ppg_mpi.machine.runtime import Runtime
from ppg_mpi.models.build import build_model, weights_of
from ppg_mpi.parallel.launcher import require_one_job
from ppg_mpi.parallel.moments import Moments, pool
from ppg_mpi.parallel.resources import cores_per_rank, memory_per_rank, pick_device
from ppg_mpi.parallel.world import World
from ppg_mpi.training.aux_phase import AuxPhase
from ppg_mpi.training.hooks import Hooks
from ppg_mpi.training.optimizers import make_schedule
from ppg_mpi.training.policy_phase import POLICY_STAGE, PolicyPhase
from ppg_mpi.training.returns import Returns
from ppg_mpi.training.stage import Agent

Row = dict[str, float]
FEW_ENVIRONMENTS = 512  # Up to this many on a rank are made before the memory is checked.


class TrainingLoop:
    """All of `ppg_mpi.Trainer` that needs no files. `choices` are the user's functions or names, by
    setting.
    """

    origin: dict[str, Any] | None = None  # about the weights that it started from, if those were not new

    @exit_is_failure()
    def __init__(
        self, config: Config, comm: Any, envs: EnvFunctions, choices: Mapping[str, NameOrFunction]
    ) -> None:
        world = self.world = comm if isinstance(comm, World) else World(comm, config.timeout)
        if comm is None:
            require_one_job(world.size)
        setup = self.setup = resolve(config, world, envs, choices)
        config = self.config = setup.config
        self.steps_per_iteration = setup.workers * config.num_envs * config.nstep
        self.iteration = 0
        self.seconds = 0.0
        self._obs_moments = Moments()
        self._stats: Row = {}
        self._stopped_under: list[float | None] | None = None
        self._envs: dict[int, VecEnv] = {}  # by worker
        try:
            self._build()
        except BaseException:
            self.close()  # An environment's threads would keep the process alive.
            raise

    def _build(self) -> None:
        setup, config, world = self.setup, self.config, self.world
        cores, memory = cores_per_rank(world), min(world.allgather(memory_per_rank(world)))
        with world.sharing_errors():
            self._schedule = make_schedule(setup)
            device = pick_device(config.device, world)
            plan = partial(
                plan_memory,
                config,
                local_workers=len(setup.own_workers),
                device=device.type,
                available=memory,
            )
            if setup.makes_single_envs and config.num_envs * len(setup.own_workers) > FEW_ENVIRONMENTS:
                # One shows the spaces, and so whether the rest would fit.
                with closing(setup.make_envs(1, 0)) as one:
                    plan(one)
            for index in setup.own_workers:
                self._envs[index] = envs = self._make_envs(index)
            self.memory = plan(envs)
            specs = self.observation_spec, self.action_spec = envs.observation_spec, envs.action_spec
            setup.check_eval_env(envs)
            runtime = self.runtime = Runtime(config, world, *specs, device, cores)
            with runtime.active():
                seed, function = small_seed(setup.seed, Purpose.WEIGHTS), setup.functions.get("encoder")
                model = build_model(config, *specs, encoder=function, kernel=runtime.kernel, seed=seed)
                self.model = runtime.prepare(model)
                self._hooks = Hooks(config.extension, setup, model, runtime) if config.extension else None
        self.extension = self._hooks.extension if self._hooks else None
        self.workers = [
            Worker(index, own, setup, runtime, model.state_size) for index, own in self._envs.items()
        ]
        agent = Agent(setup, runtime, model, self._hooks)
        with runtime.active():
            self.policy_phase = PolicyPhase(agent)
            self.aux_phase = (
                AuxPhase(agent, self.workers, self.memory.keep_frames) if config.has_aux_phase else None
            )
        self.returns = Returns(setup, self.policy_phase.objective, world)
        if self._hooks:
            self._hooks.note_buffers()  # The stages' solvers have given every rank those of rank 0.

    @property
    def interacts(self) -> int:
        """Steps trained on so far, over all workers."""
        return self.iteration * self.steps_per_iteration

    @property
    def finished(self) -> bool:
        return self.interacts >= self.config.interacts_total or self._stopped_under == self._goals()

    def finish_early(self) -> None:
        """The run stays finished, also across a resume, until it is given other goals."""
        self._stopped_under = self._goals()

    def is_due(self, every: int | None) -> bool:
        """Whether the last iteration passed a multiple of `every` steps, or ended the run."""
        return every is not None and (self.interacts % every < self.steps_per_iteration or self.finished)

    def adopt_normalizer(self, steps: int) -> None:
        """Count the normaliser's present statistics as those of this many steps, so that new ones add to
        them.
        """
        if normalizer := self.model.normalizer:
            mean, std = (buffer.cpu().double().numpy() for buffer in (normalizer.mean, normalizer.std))
            self._obs_moments = Moments(1, mean, std**2 + mean**2) * steps

    def _goals(self) -> list[float | None]:
        return [self.config.interacts_total, self.config.stop_at_return]

    @property
    def aux_phase_due(self) -> bool:
        return self.aux_phase is not None and self.aux_phase.due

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

    def check_synced(self) -> bool:
        """Whether all ranks have the same weights, bit for bit. Every rank must ask, and gets the same
        answer.
        """
        return self.policy_phase.stages[POLICY_STAGE].solver.check_synced()

    @exit_is_failure()
    def advance(self) -> Row | None:
        """The smallest piece of work: an auxiliary minibatch if one is due, else a policy iteration.

        Returns the row of the policy iteration or auxiliary epoch that it finished, if any. An interrupted
        auxiliary minibatch leaves `state_dict` sound; an interrupted policy iteration does not.
        """
        start = time.perf_counter()
        with self.runtime.active(), self.runtime.explaining_a_full_device():
            self.runtime.fuse(self.model)
            if self.aux_phase_due:
                row = self._aux_minibatch()
                self.seconds += time.perf_counter() - start
                return row
            row = self._policy_iteration()
        self.seconds += time.perf_counter() - start
        self._stats = row | self._cost_columns()
        return self.stats()

    def close(self) -> None:
        for envs in self._envs.values():
            envs.close()

    def _policy_iteration(self) -> Row:
        with self.runtime.stopwatch.measure("inference"):
            rollouts = self._collect()
        with self.runtime.stopwatch.measure("policy"):
            batches, value_columns = self.returns.compute(rollouts, self.iteration)
            loss_columns = self.policy_phase.train(batches, self.iteration, self._lr_factor())
            # After the updates, which have to see the observations as the acting policy saw them.
            self._update_normalizer(batches)
        if self.aux_phase:
            self.aux_phase.keep(batches)
        episodes = pool(self.world, [worker.episodes.report() for worker in self.workers])
        self.iteration += 1
        # The first episodes to end are the shortest, and no fair sample.
        recent, enough = episodes["recent"], self.setup.workers * min(self.config.num_envs, RECENT_EPISODES)
        if (
            self.config.stop_at_return is not None
            and recent.count >= enough
            and recent.mean[0] >= self.config.stop_at_return
        ):
            self.finish_early()
        position = {"Iter": self.iteration - 1, "Misc/InteractCount": self.interacts}
        return position | episode_columns(episodes, self.config.log_new_eps) | value_columns | loss_columns

    def _collect(self) -> list[Batch]:
        """Play on, and return each worker's rollout that has waited `staleness` iterations."""
        measure = self.runtime.stopwatch.measure
        while len(self.workers[0].queue) <= self.config.staleness:
            # The time at the end of the block is spent waiting for slower ranks.
            with measure("communication"), self.world.sharing_errors(), measure("inference"):
                rollouts = play(self.workers, self.model, self.runtime)
            if self._hooks:
                rollouts = self._hooks.rewarded(rollouts, self.workers[0].rollouts_played)
            for worker, rollout in zip(self.workers, rollouts, strict=True):
                worker.enqueue(rollout)
        return [worker.dequeue() for worker in self.workers]

    def _aux_minibatch(self) -> Row | None:
        assert self.aux_phase is not None
        with self.runtime.stopwatch.measure("auxiliary"):
            row = self.aux_phase.advance(self.iteration, self._lr_factor())
        if self.policy_phase.ewma and not self.aux_phase_due:
            self.policy_phase.ewma.reset()
        return row and {"Iter": self.iteration - 1, "Misc/InteractCount": self.interacts} | row

    def _lr_factor(self) -> float:
        return self._schedule(min(self.interacts / self.config.interacts_total, 1.0))

    def _update_normalizer(self, batches: list[Batch]) -> None:
        if self.model.normalizer is None or self.interacts >= (self.config.normalize_obs_steps or np.inf):
            return
        named, rows = self.model.named, [batch.obs.flatten(0, 1) for batch in batches]
        parts = [{"obs": Moments.of(named.vector(obs) if named else obs)} for obs in rows]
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
        return self.setup.make_envs(
            self.config.num_envs, small_seed(self.setup.seed, Purpose.ENVIRONMENTS, worker)
        )

    def state_dict(self) -> dict[str, Any]:
        """A snapshot that further training leaves alone: what all ranks share, and this rank's workers."""
        aux_shared, aux_workers = self.aux_phase.state_dict() if self.aux_phase else (None, {})
        shared = {
            "iteration": self.iteration,
            "seconds": self.seconds,
            "stats": self.stats(),
            "stopped_under": self._stopped_under,
            "weights": weights_of(self.model),
            "obs_moments": self._obs_moments.state_dict(),
            "returns": self.returns.state_dict(),
            "policy_phase": self.policy_phase.state_dict(),
            "aux_phase": aux_shared,
            "extension": self._hooks and self._hooks.state_dict(),
        }
        workers = {w.index: w.state_dict() | aux_workers.get(w.index, {}) for w in self.workers}
        return {"shared": shared, "workers": workers}

    @exit_is_failure()
    def load_state_dict(self, state: dict[str, Any]) -> list[int]:
        """Returns those of this rank's workers whose environments had to begin new episodes."""
        shared = state["shared"]
        self.iteration, self.seconds, self._stats = shared["iteration"], shared["seconds"], shared["stats"]
        self._stopped_under = shared.get("stopped_under")
        self.model.load_state_dict(shared["weights"])
        self._obs_moments = Moments.from_state_dict(shared["obs_moments"])
        self.returns.load_state_dict(shared["returns"])
        self.policy_phase.load_state_dict(shared["policy_phase"])
        if self.aux_phase:
            self.aux_phase.load_state_dict(shared["aux_phase"], state["workers"])
        if self._hooks:
            self._hooks.load_state_dict(shared["extension"])
        inexact = []
        for worker in self.workers:
            self.world.tick()
            if not worker.load_state_dict(state["workers"][worker.index]):
                inexact.append(worker.index)
        return inexact
