"""How rewards become value targets and advantages."""

from dataclasses import dataclass

from ppg_mpi.config.groups.base import Group, setting


@dataclass(frozen=True, kw_only=True)
class ReturnSettings(Group):
    """The settings for discounting, reward scaling and advantage estimation."""

    title = "Rewards and advantages"

    gamma: float = setting(0.999, "discount factor", ge=0, le=1)
    lambda_: float = setting(0.95, "lambda of GAE and V-trace", ge=0, le=1)
    horizon_growth: float = setting(
        1.0,
        "lengthen the horizon during training: 1 - gamma and 1 - lambda_ shrink by this factor over the run",
        ge=1,
    )
    normalize_advantage: bool = setting(True, "standardise advantages over all workers", needs="ppo")
    recompute_advantages: bool = setting(
        False,
        "recompute advantages and value targets after each epoch that trains the value function",
        needs="ppo",
    )
    clip_reward: float | None = setting(
        None, "learn from rewards clipped to plus or minus this; the logs show them unclipped", gt=0
    )
    normalize_reward: bool = setting(True, "divide rewards by the standard deviation of their discounted sum")
    reward_gamma: float = setting(
        0.99,
        "discount factor of the sum of rewards that normalize_reward uses",
        ge=0,
        le=1,
        needs="reward_scaling",
    )
