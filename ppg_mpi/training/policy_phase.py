"""The epochs of one policy iteration."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppg_mpi.config import Config
from ppg_mpi.data.batch import Batch, Minibatch
from ppg_mpi.data.randomness import Purpose, stream
from ppg_mpi.errors import InputError
from ppg_mpi.models.ewma import EwmaModel
from ppg_mpi.training.objectives import PPO, Objective, ValueRegression, VTrace
from ppg_mpi.training.stage import Agent, Stage

# Scripts written for OpenAI's trainer read these, so every run has them all, in this order.
STANDARD_COLUMNS = [
    f"Opt/{name}"
    for name in (
        "entropy",
        "negent",
        "pg",
        "pi_kl",
        "clipfrac",
        "approxkl",
        "imp_samp_clipfrac",
        "loss_pi",
        "loss_vf",
    )
]
POLICY_STAGE, VALUE_STAGE = "policy", "value"  # Also keys of a checkpoint.


class PolicyPhase:
    """One stage for both losses; or, if their epoch counts differ, a value stage and then a policy stage."""

    def __init__(self, agent: Agent) -> None:
        config = self._config = agent.setup.config
        self._seed = agent.setup.seed
        self.objective = {"ppo": PPO, "vtrace": VTrace}[config.objective](config, agent.model, agent.runtime)
        self.ewma = None
        if isinstance(self.objective, PPO) and config.kl_ewma_decay is not None:
            self.ewma = EwmaModel(agent.model, config.kl_ewma_decay)
            self.objective.ewma = agent.runtime.prepare(self.ewma.model)

        value: list[Objective] = [] if "value" in self.objective.needs else [ValueRegression(config)]
        extra: list[Objective] = [agent.hooks] if agent.hooks else []
        if config.n_epoch_pi == config.n_epoch_vf:
            plan = {POLICY_STAGE: [self.objective, *value, *extra]}
        else:
            plan = {VALUE_STAGE: value, POLICY_STAGE: [self.objective, *extra]}
        self._epochs = {VALUE_STAGE: config.n_epoch_vf, POLICY_STAGE: config.n_epoch_pi}
        self.stages = {
            name: Stage(name, objectives, agent, config.lr, (config.beta1, config.beta2))
            for name, objectives in plan.items()
            if self._epochs[name]
        }
        if self.stages[POLICY_STAGE].whole_trajectories and not config.keeps_trajectories_whole:
            raise InputError(
                "The extension needs whole trajectories. "
                "Set minibatch_unit=trajectory, and nminibatch to num_envs or less."
            )

    def train(self, batches: list[Batch], iteration: int, lr_factor: float) -> dict[str, float]:
        """Learn from this rank's batches, one for each worker. Returns the last epoch's log columns."""
        if self.ewma and iteration == 0:
            self.ewma.reset()  # The caller may have loaded other weights since the copy was made.
        rngs = [stream(self._seed, Purpose.POLICY_SHUFFLE, batch.worker, iteration) for batch in batches]
        columns = dict.fromkeys(STANDARD_COLUMNS, 0.0)
        for name, stage in self.stages.items():
            stage.scale_lr(lr_factor)
            first_update = stage.solver.iter
            self._run_epochs(name, batches, rngs)
            columns |= stage.report()
        return columns | ({"Opt/updates": stage.solver.iter - first_update} if self._config.target_kl else {})

    def _run_epochs(self, name: str, batches: list[Batch], rngs: list[np.random.Generator]) -> None:
        config, stage = self._config, self.stages[name]
        target_kl = config.target_kl if name == POLICY_STAGE else None
        for epochs_left in reversed(range(self._epochs[name])):
            stage.metrics.clear()  # With target_kl any epoch may be the last, so all are logged.
            dealt = [
                deal(config, rng, stage.whole_trajectories or config.recurrent != "none") for rng in rngs
            ]
            for steps_by_worker in zip(*dealt, strict=True):
                stage.update(
                    map(Minibatch, batches, steps_by_worker), log=epochs_left == 0 or bool(target_kl)
                )
                if self.ewma and name == POLICY_STAGE:
                    self.ewma.update()
                if target_kl and stage.last_mean("Opt/approxkl") > target_kl:
                    return

    def state_dict(self) -> dict[str, Any]:
        return {
            "learners": {name: stage.state_dict() for name, stage in self.stages.items()},
            "ewma": self.ewma and self.ewma.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, stage in self.stages.items():
            stage.load_state_dict(state["learners"][name])
        if self.ewma:
            self.ewma.load_state_dict(state["ewma"])


def deal(config: Config, rng: np.random.Generator, as_sequences: bool) -> list[Tensor]:
    """Shuffle a worker's trajectories, spans or single steps into `nminibatch` groups, for `Batch.take`."""
    units = np.arange(config.num_envs * config.nstep).reshape(-1, config.shuffled_length)
    groups = np.array_split(units[rng.permutation(len(units))], config.nminibatch)
    return [torch.from_numpy(group if as_sequences else group.reshape(-1, 1)) for group in groups]
