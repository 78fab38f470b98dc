"""What the policy phase minimises, and for how many epochs."""

from dataclasses import dataclass
from typing import Any

from ppg_mpi.config.functions import listed
from ppg_mpi.config.groups.base import Group, setting
from ppg_mpi.config.motion_presets import AMP
from ppg_mpi.config.values import FunctionNames
from ppg_mpi.errors import InputError


@dataclass(frozen=True, kw_only=True)
class LossSettings(Group):
    """The settings for the losses and epochs of the policy phase."""

    title = "Losses of the policy phase"

    objective: str = setting(
        "ppo",
        "the RL loss; with none, only the losses of an extension are trained",
        choices=("ppo", "vtrace", "none"),
    )
    extension: FunctionNames | None = setting(  # noqa: RUF009
        None,
        "your own rewards, loss terms, phases and more, as package.module:Class; several are applied in "
        "order",
    )
    extension_kwargs: dict[str, Any] | None = setting(  # noqa: RUF009
        None, "a JSON object of arguments for the extension's class", hashable=False
    )
    n_epoch_pi: int = setting(1, "policy epochs per iteration", ge=1)
    n_epoch_vf: int = setting(
        1,
        "value function epochs per iteration; if this differs from n_epoch_pi, the two are trained "
        "separately",
        ge=0,
    )
    replay_rollouts: int = setting(
        0,
        "after each iteration, also train the value function on this many of the latest rollouts",
        ge=0,
        needs="ppo",
    )
    replay_epochs: int = setting(
        8,
        "epochs of value training for replay_rollouts, each on as many steps as one rollout has",
        ge=1,
        needs="replay",
    )
    clip_param: float = setting(0.2, "PPO's clipping range; 0 turns clipping off", ge=0, lt=1, needs="ppo")
    clip_value: float | None = setting(
        None,
        "clip the change of each value prediction to this range, as in PPO's clipped value loss",
        gt=0,
        needs="ppo value_epochs",
    )
    target_kl: float | None = setting(
        None,
        "skip the rest of an iteration's policy updates once an update's approximate KL (approxkl) "
        "exceeds this",
        gt=0,
    )
    kl_penalty: float = setting(
        0.0, "weight of the KL penalty towards the proximal policy", ge=0, needs="ppo"
    )
    entcoef: float = setting(0.01, "weight of the entropy bonus", ge=0, needs="objective")
    entcoef_final: float | None = setting(
        None,
        "weight of the entropy bonus at the end of the run, reached linearly from entcoef; none keeps it "
        "constant",
        ge=0,
        needs="objective",
    )
    vfcoef: float = setting(0.5, "weight of the value loss", ge=0, needs="objective value_epochs")
    change_coef: float = setting(
        0.0, "weight of an auxiliary loss that predicts where the action will change the image", ge=0
    )
    rho_clip_ratio: float = setting(
        1.0, "V-trace's cap on the importance ratio in each temporal difference", gt=0, needs="vtrace"
    )
    c_clip_ratio: float = setting(
        1.0, "V-trace's cap on the importance ratio in the trace", gt=0, needs="vtrace"
    )
    rho_pg_clip_ratio: float = setting(
        1.0, "V-trace's cap on the importance ratio in the policy gradient", gt=0, needs="vtrace"
    )

    @property
    def extensions(self) -> list[str]:
        """The names of the extensions, in the order in which they are applied."""
        return listed(self.extension)

    @property
    def keeps_presets_extension(self) -> bool:
        """Whether the first extension is AMP, which stays in place when a user adds extensions."""
        return self.extensions[:1] == [AMP]

    def _check(self) -> None:
        if self.objective == "none" and self.target_kl:
            raise InputError(
                "objective=none has no policy updates for target_kl to end. Leave target_kl out."
            )
        if self.objective == "vtrace" and self.n_epoch_pi != self.n_epoch_vf:
            raise InputError(
                "objective=vtrace has one loss for both policy and value. "
                "Make n_epoch_pi and n_epoch_vf equal."
            )
