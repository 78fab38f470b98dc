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
    title = "Losses of the policy phase"

    objective: str = setting(
        "ppo", "the loss; none leaves only an extension's", choices=("ppo", "vtrace", "none")
    )
    extension: FunctionNames | None = setting(  # noqa: RUF009
        None,
        "your own reward, loss terms, phases and more: package.module:Class, or several, applied in order",
    )
    extension_kwargs: dict[str, Any] | None = setting(  # noqa: RUF009
        None, "a JSON object of arguments for the extension's class", hashable=False
    )
    n_epoch_pi: int = setting(1, "policy epochs per iteration", ge=1)
    n_epoch_vf: int = setting(
        1, "value epochs per iteration; if it differs from n_epoch_pi, they run separately", ge=0
    )
    replay_rollouts: int = setting(
        0, "after each iteration, train the value on this many of the last rollouts", ge=0, needs="ppo"
    )
    replay_epochs: int = setting(
        8, "epochs of that, each on one rollout's worth of them", ge=1, needs="replay"
    )
    clip_param: float = setting(0.2, "PPO's clipping range; 0 turns clipping off", ge=0, lt=1, needs="ppo")
    clip_value: float | None = setting(
        None, "clip the value's change to this, as PPO clips the policy's", gt=0, needs="ppo value_epochs"
    )
    target_kl: float | None = setting(
        None, "end an iteration's policy updates after one whose approxkl is above this", gt=0
    )
    kl_penalty: float = setting(
        0.0, "weight of the KL penalty towards the proximal policy", ge=0, needs="ppo"
    )
    entcoef: float = setting(0.01, "weight of the entropy bonus", ge=0, needs="objective")
    entcoef_final: float | None = setting(
        None,
        "that weight at the end of the run, reached linearly; none keeps entcoef",
        ge=0,
        needs="objective",
    )
    vfcoef: float = setting(0.5, "weight of the value loss", ge=0, needs="objective value_epochs")
    change_coef: float = setting(
        0.0, "weight of the loss for predicting where the action will change the image", ge=0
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
        return listed(self.extension)

    @property
    def keeps_presets_extension(self) -> bool:
        return self.extensions[:1] == [AMP]

    def _check(self) -> None:
        if self.objective == "none" and self.target_kl:
            raise InputError("objective=none has no policy updates for target_kl to end. Leave that out.")
        if self.objective == "vtrace" and self.n_epoch_pi != self.n_epoch_vf:
            raise InputError("objective=vtrace has one loss. Make n_epoch_pi and n_epoch_vf equal.")
