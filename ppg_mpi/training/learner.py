"""The state that a phase keeps between iterations: its objectives, its optimiser and its logged sums."""

from typing import Any

import torch
from torch import nn

from ppg_mpi.config.setup import Setup
from ppg_mpi.data.randomness import Purpose, seed_globals
from ppg_mpi.errors import InputError
from ppg_mpi.machine.kernels import Choice
from ppg_mpi.machine.runtime import Runtime
from ppg_mpi.models.phasic import PhasicValueModel
from ppg_mpi.parallel.solver import MPISolver
from ppg_mpi.training.captured_update import CapturedUpdate
from ppg_mpi.training.fused_update import FusedUpdate
from ppg_mpi.training.hooks import Hooks
from ppg_mpi.training.metrics import LoggedSums
from ppg_mpi.training.objectives import Objective
from ppg_mpi.training.optimizers import OptimizerState, make_optimizer
from ppg_mpi.training.own_optimizer import OwnOptimizer
from ppg_mpi.training.update import AutogradUpdate, Update


class Learner:
    """Objectives, and the optimiser that minimises their sum. An Update makes the optimiser's steps.

    Args:
        name: The learner's name, which is also its key in a checkpoint.
        objectives: The parts of the loss.
        optimizer: The optimiser of a user's Phase. Or a learning rate and betas, from which an optimiser of
            the run's kind is made.
        setup: The run's resolved settings.
        runtime: The rank's device and kernels.
        model: The model that is trained.
        hooks: The run's extensions, if it has any.
    """

    def __init__(
        self,
        name: str,
        objectives: list[Objective],
        optimizer: torch.optim.Optimizer | tuple[float, tuple[float, float]],
        setup: Setup,
        runtime: Runtime,
        model: PhasicValueModel,
        hooks: Hooks | None,
    ) -> None:
        self.name = name
        self.objectives = objectives
        self.config = setup.config
        self.seed = setup.seed
        self.runtime = runtime
        self.model = model
        self.needs = frozenset().union(*(objective.needs for objective in objectives))
        self.whole_trajectories = any(objective.whole_trajectories for objective in objectives)
        # Built-in phases pass (lr, betas) as `optimizer`. Only an extension's Phase
        # passes an optimiser object.
        self.is_built_in = isinstance(optimizer, tuple)
        # `hooks` is None unless this learner's updates call the extensions.
        self.hooks = hooks if hooks and (hooks.changes_updates or not self.is_built_in) else None
        self.training_modules = self.hooks.training_modules if self.hooks else model.training_modules
        with runtime.world.sharing_errors():
            self._require_a_batch_to_normalize()
            if isinstance(optimizer, tuple):
                seed_globals(self.seed, Purpose.OPTIMIZER, name)
                weights = hooks.main_weights if hooks else dict(model.named_parameters())
                optimizer = make_optimizer(setup, weights, *optimizer)
        assert not isinstance(optimizer, tuple)
        self._initial_lrs = [float(group["lr"]) for group in optimizer.param_groups]
        # With one rank on a GPU, the solver clears `gradients_are_finite` instead of raising an error, which
        # would need a wait for the device. `Update.metrics` reads the flag later.
        self.gradients_are_finite = torch.ones((), dtype=torch.bool, device=runtime.device)
        self.solver = MPISolver(
            hooks.with_model if hooks else model,
            optimizer,
            runtime.world,
            backend=self.config.backend,
            max_grad_norm=self.config.max_grad_norm if self.is_built_in else None,
            weight_decay=self.config.weight_decay if self.is_built_in else 0.0,
            _all_finite=self.gradients_are_finite,
        )
        self.optimizer_state = OptimizerState(optimizer)
        self.sums = LoggedSums(runtime.world)
        # `logged_names` names the logged sums that an update in a CUDA graph returns as one tensor.
        self.logged_names: list[str] = []

    def _require_a_batch_to_normalize(self) -> None:
        config = self.config
        has_single_steps = config.num_envs * config.nstep < 2 * config.nminibatch
        if has_single_steps and any(isinstance(one, nn.BatchNorm1d) for one in self.model.training_modules):
            raise InputError(
                f"BatchNorm1d needs two steps or more in a minibatch, and nminibatch={config.nminibatch} "
                "leaves one. Lower nminibatch."
            )

    def make_update(self, choice: Choice | None) -> Update:
        """Return the Update for one run of the learner's phase: fused, captured as a graph, or autograd.

        `choice` comes from `runtime.kernels`. None selects plain autograd, as a user's loss needs.
        """
        kernels = self.runtime.kernels
        optimizer = self.solver.optimizer
        is_captured = choice is not None and kernels.captured_updates
        if isinstance(optimizer, OwnOptimizer):
            optimizer.use_kernel(kernels.optimizer.fused)
            optimizer.capture(self.runtime.learning_graphs if is_captured else None, f"the {self.name} step")
        if choice and choice.fused:
            return FusedUpdate(self)
        return CapturedUpdate(self) if is_captured else AutogradUpdate(self)

    def scale_lr(self, factor: float) -> None:
        """Set each parameter group's learning rate to its initial value times `factor`."""
        for group, initial_lr in zip(self.solver.optimizer.param_groups, self._initial_lrs, strict=True):
            group["lr"] = initial_lr * factor

    def state_dict(self) -> dict[str, Any]:
        return {"updates": self.solver.iter, **self.optimizer_state.save()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.solver.iter = state["updates"]
        self.optimizer_state.load(state)
        if isinstance(own := self.solver.optimizer, OwnOptimizer):
            own.updates = state["updates"]
