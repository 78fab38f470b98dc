"""Moving averages (EWMA) of the policy and of the advantage statistics, and training on stale rollouts."""

from dataclasses import dataclass

from ppg_mpi.config.groups.base import Group, setting


@dataclass(frozen=True, kw_only=True)
class StalenessSettings(Group):
    title = "EWMA and staleness"

    kl_ewma_decay: float | None = setting(
        None,
        "use a moving average of the weights, with this decay, as the proximal policy",
        ge=0,
        le=1,
        needs="ppo",
    )
    adv_ewma_decay: float = setting(
        0.0, "decay of the advantage statistics", ge=0, le=1, needs="ppo advantage_scaling"
    )
    staleness: int = setting(0, "iterations that a rollout waits before it is trained on", ge=0)
    overlap: bool = setting(
        False,
        "collect the next rollout while the last is trained on; it raises staleness to 1",
        bookkeeping=True,
    )
    staleness_loss: str = setting(
        "decoupled",
        "how PPO's loss treats stale rollouts",
        choices=("decoupled", "behavior", "proximal"),
        needs="ppo staleness",
    )
    imp_samp_max: float = setting(100.0, "cap on the importance ratio; 0 or less is no cap", needs="ppo")

    def _check(self) -> None:
        if self.overlap and not self.staleness:
            object.__setattr__(self, "staleness", 1)
