"""Building the parts of a run: its environments, workers, model and extensions."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ppg_mpi.config import Config
from ppg_mpi.config.setup import EnvFunctions, resolve
from ppg_mpi.data.env_processes import NOT_GYMNASIUM, ProcessEnvs
from ppg_mpi.data.matches import is_a_contest
from ppg_mpi.data.opponents import require_sides
from ppg_mpi.data.randomness import Purpose, seed_globals, small_seed
from ppg_mpi.data.worker import Worker
from ppg_mpi.envs import VecEnv
from ppg_mpi.envs.restarts import Restarts
from ppg_mpi.errors import InputError, exit_is_failure
from ppg_mpi.machine.device import suits_the_cpu
from ppg_mpi.machine.memory import MemoryPlan, plan_memory
from ppg_mpi.machine.runtime import Runtime
from ppg_mpi.models.build import build_model
from ppg_mpi.parallel.launcher import require_one_job
from ppg_mpi.parallel.resources import cores_per_rank, gpu_memory_per_rank, memory_per_rank, pick_device
from ppg_mpi.parallel.world import World
from ppg_mpi.state.generators import borrowed_generators
from ppg_mpi.training.hooks import Hooks
from ppg_mpi.training.lr_schedule import LrSchedule

# A rank with more than FEW_ENVIRONMENTS checks that they will fit in memory before it makes them.
FEW_ENVIRONMENTS = 512


class Assembly:
    """The environments, workers, model and extensions of one rank. All ranks must construct it together.

    Args:
        config: The run's settings.
        comm: An MPI communicator or a World. None means all ranks of the job.
        envs: The user's functions that make environments, if any.
        choices: The user's function or name for each setting that takes one, such as "encoder".
    """

    @exit_is_failure()
    def __init__(self, config: Config, comm: Any, envs: EnvFunctions, choices: Mapping[str, Any]) -> None:
        world = self.world = comm if isinstance(comm, World) else World(comm, config.timeout)
        if comm is None:
            require_one_job(world.size)
        setup = self.setup = resolve(config, world, envs, choices)
        self.config = setup.config
        self._envs: dict[int, Restarts] = {}  # `_envs` maps each worker's index to its environments.
        try:
            self._build()
        except BaseException:
            # After a failed start the environments are closed, or their threads would keep the process alive.
            self.close()
            raise

    def _build(self) -> None:
        setup = self.setup
        config = self.config
        world = self.world
        cores = cores_per_rank(world)
        memory = min(world.allgather(memory_per_rank(world)))
        with world.sharing_errors():
            self.lr_schedule = LrSchedule(setup)
            device = pick_device(config.device, world)
            setup = self.setup = replace(setup, device=str(device))
            task = setup.task
            if config.num_envs < len(task.parts):
                raise InputError(
                    f"Each worker collects from all {len(task.parts)} tasks, and num_envs={config.num_envs} "
                    f"is too few for that. Set it to a multiple of {len(task.parts)}."
                )

            def plan(envs: VecEnv, keep: int = 0) -> MemoryPlan:
                sizes = self.setup.by_agent(_agents(envs)).config
                device_bytes = gpu_memory_per_rank(device, world)
                return plan_memory(
                    sizes, envs, len(setup.own_workers), device.type, memory, keep, device_bytes
                )

            if not task.is_batched and config.num_envs * len(setup.own_workers) > FEW_ENVIRONMENTS:
                # One environment is enough to learn the spaces, and so whether all of them would fit in
                # memory.
                with closing(task.make(1, 0)) as one:
                    plan(one)
            for index in setup.own_workers:
                world.heartbeat()
                envs = self._make_envs(index)
                make = partial(self._make_envs, index)
                seed = self._first_seed(index)
                self._envs[index] = Restarts(envs, make, seed, config.env_restarts, f"worker {index}")
                _require_reachable(envs, device)
            require_sides(config, envs)
            self.is_a_contest = is_a_contest(task, envs, config.opponents)
            self.leaves_a_gpu = device.type != "cpu" and suits_the_cpu(config, envs)
            if self.leaves_a_gpu:
                device = torch.device("cpu")
                setup = self.setup = replace(setup, device=str(device))
            plan(envs)
            setup = setup.by_agent(_agents(envs))
            self.steps_per_iteration = setup.workers * envs.num_envs * config.nstep
            specs = self.observation_spec, self.action_spec = envs.observation_spec, envs.action_spec
            setup.check_eval_env(envs)
            runtime = self.runtime = Runtime(config, world, envs.observation_spec, device, cores)
            with runtime.active():
                seed = small_seed(setup.seed, Purpose.WEIGHTS)
                model = build_model(config, *specs, encoder=setup.functions.get("encoder"), seed=seed)
                self.model = runtime.prepare(model)
                self.workers = [
                    Worker(i, own, setup, runtime, model.state_size) for i, own in self._envs.items()
                ]
                is_extended = config.extension or config.extension_kwargs
                hooks = self._hooks = Hooks(setup, runtime, model, self.workers) if is_extended else None
            if config.objective == "none" and not hooks:
                raise InputError(
                    "objective=none leaves only an extension's loss to train on. Give an extension."
                )
            self.extension = hooks.extension if hooks else None
            runtime.start(model, extension_changes_updates=bool(hooks and hooks.changes_updates))
            keep = max((phase.keep for phase in hooks.phases), default=0) if hooks else 0
            self.memory = plan(envs, keep)
            self.setup = setup

    def _make_envs(self, worker: int, seed: int | None = None) -> VecEnv:
        with borrowed_generators():
            seed_globals(self.setup.seed, Purpose.MAKING_ENVIRONMENTS, worker)
            task = self.setup.task
            count = self.config.num_envs
            seed = self._first_seed(worker) if seed is None else seed
            if not self.config.env_processes:
                return task.make(count, seed)
            # `env_processes` refuses a batched simulator before making it, which could take minutes.
            if task.is_batched:
                raise InputError(NOT_GYMNASIUM)
            return ProcessEnvs(partial(task.make, 1), count, seed, self.world.heartbeat)

    def _first_seed(self, worker: int) -> int:
        return small_seed(self.setup.seed, Purpose.ENVIRONMENTS, worker)

    def close(self) -> None:
        """Close the environments of this rank's workers."""
        for restarts in self._envs.values():
            restarts.close()


def _agents(envs: VecEnv) -> int:
    return len(getattr(envs, "agents", ())) or 1


def _require_reachable(envs: VecEnv, device: torch.device) -> None:
    """Raise InputError if a simulator runs on a GPU that is not the model's device."""
    if (place := getattr(envs, "device", device)).type != "cpu" and place != device:
        raise InputError(
            f"The simulator is on {place}, and the model on {device}. Set device=cuda, and give vec_env_fn "
            "a parameter `device`, which then gets the model's device."
        )
