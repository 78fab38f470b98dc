"""Moving averages (EWMA) of the policy and of the advantage statistics, and training on stale rollouts."""

from dataclasses import dataclass

from ppg_mpi.config.groups.base import Group, setting


@dataclass(frozen=True, kw_only=True)
class StalenessSettings(Group):
    """The settings for PPO-EWMA and for training on stale rollouts."""

    title = "EWMA and staleness"

    kl_ewma_decay: float | None = setting(
        None,
        "use an exponential moving average of the weights, with this decay, as PPO's proximal policy",
        ge=0,
        le=1,
        needs="ppo",
    )
    adv_ewma_decay: float = setting(
        0.0,
        "decay of the moving averages that normalise advantages; 0 uses only the current iteration",
        ge=0,
        le=1,
        needs="ppo advantage_scaling",
    )
    staleness: int = setting(0, "iterations that a rollout waits before it is trained on", ge=0)
    overlap: bool = setting(
        False,
        "collect the next rollout while training on the previous one; this raises staleness to at least 1",
        bookkeeping=True,
    )
    staleness_loss: str = setting(
        "decoupled",
        "how PPO's loss treats stale rollouts",
        choices=("decoupled", "behavior", "proximal"),
        needs="ppo staleness",
    )
    imp_samp_max: float = setting(
        100.0,
        "upper limit on the importance ratio to the policy that collected the data; 0 or less is no limit",
        needs="ppo",
    )

    def _check(self) -> None:
        if self.overlap and not self.staleness:
            object.__setattr__(self, "staleness", 1)
