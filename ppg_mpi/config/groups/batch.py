"""How much is collected in each iteration, and how it is cut into minibatches."""

from dataclasses import dataclass

from ppg_mpi.config.groups.base import Group, setting
from ppg_mpi.errors import InputError


@dataclass(frozen=True, kw_only=True)
class BatchSettings(Group):
    title = "Batch"

    workers: int | None = setting(
        None, "logical workers, divided among the ranks; none is one for each rank", ge=1, le=65536
    )
    num_envs: int = setting(64, "environments per worker", ge=1, le=16384)
    env_processes: bool = setting(
        False, "give each Gymnasium environment a process, so that slow ones use all cores"
    )
    nstep: int = setting(256, "steps per environment in each iteration", ge=1)
    nminibatch: int = setting(8, "minibatches per epoch", ge=1)
    minibatch_unit: str = setting(
        "trajectory", "what the policy phase shuffles", choices=("trajectory", "step"), needs="no_memory"
    )
    preempt: float | None = setting(
        None, "end every worker's rollout once this share of the workers has finished", gt=0, le=1
    )
    preempt_from: str | None = setting(
        None, "repeat a run with preempt: its folder, whose log has each rollout's length"
    )
    batch_divisor: int = setting(
        1, "divide the batch by this, and adjust other settings to keep the learning curve", ge=1
    )

    def _check(self) -> None:
        if self.preempt_from and not self.preempt:
            raise InputError("preempt_from repeats a run with preempt. Give that run's preempt too.")
        steps = self.num_envs * self.nstep
        if self.nminibatch > steps:
            raise InputError(f"nminibatch={self.nminibatch} is above num_envs x nstep = {steps}. Lower it.")
        cuts_in_time = self.minibatch_unit == "trajectory" and self.nminibatch > self.num_envs
        if cuts_in_time and (self.nminibatch % self.num_envs or steps % self.nminibatch):
            raise InputError(
                f"nminibatch={self.nminibatch} is above num_envs={self.num_envs}, so each is cut into "
                f"equal spans. Make it num_envs times a divisor of nstep={self.nstep}, "
                "or set minibatch_unit=step."
            )
