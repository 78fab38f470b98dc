"""How much is collected in each iteration, and how it is cut into minibatches."""

from dataclasses import dataclass

from ppg_mpi.config.groups.base import Group, setting
from ppg_mpi.errors import InputError


@dataclass(frozen=True, kw_only=True)
class BatchSettings(Group):
    """The settings for the size of rollouts and minibatches."""

    title = "Batch"

    workers: int | None = setting(
        None,
        "number of workers, each with its own environments, divided among the MPI ranks; none is one "
        "per rank",
        ge=1,
        le=65536,
    )
    num_envs: int = setting(64, "environments per worker", ge=1, le=16384)
    env_processes: bool = setting(
        False, "run each Gymnasium environment in its own process, so that slow environments use all cores"
    )
    nstep: int = setting(
        256, "steps collected from each environment in an iteration (the rollout length)", ge=1
    )
    nminibatch: int = setting(8, "minibatches per epoch", ge=1)
    minibatch_unit: str = setting(
        "trajectory",
        "the unit that is shuffled into the policy phase's minibatches",
        choices=("trajectory", "step"),
        needs="feedforward",
    )
    preempt: float | None = setting(
        None,
        "end every worker's rollout once this fraction of the workers has finished collecting, as in DD-PPO",
        gt=0,
        le=1,
    )
    preempt_from: str | None = setting(
        None, "the folder of a run that used preempt; its logged rollout lengths are reused, to reproduce it"
    )
    batch_divisor: int = setting(
        1,
        "divide the batch size by this number, and adjust other settings to keep the same learning curve",
        ge=1,
    )

    def _check(self) -> None:
        if self.preempt_from and not self.preempt:
            raise InputError(
                "preempt_from repeats a run with preempt, but preempt is not set. "
                "Give that run's preempt too."
            )
        steps = self.num_envs * self.nstep
        if self.nminibatch > steps:
            raise InputError(
                f"nminibatch={self.nminibatch} is above num_envs x nstep = {steps}. Lower nminibatch."
            )
        cuts_in_time = self.minibatch_unit == "trajectory" and self.nminibatch > self.num_envs
        if cuts_in_time and (self.nminibatch % self.num_envs or steps % self.nminibatch):
            raise InputError(
                f"nminibatch={self.nminibatch} is above num_envs={self.num_envs}, so each trajectory is cut "
                f"into equal spans. Make it num_envs times a divisor of nstep={self.nstep}, or set "
                "minibatch_unit=step."
            )
