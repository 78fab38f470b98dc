"""The optimiser and its learning rate."""

from dataclasses import dataclass

from ppg_mpi.config.groups.base import Group, setting
from ppg_mpi.errors import InputError


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings(Group):
    """The settings for the optimiser and the learning rate schedule."""

    title = "Optimiser"

    optimizer: str = setting(
        "adam",
        "the optimiser: adam, soap, a class of torch.optim such as rmsprop, or package.module:function",
    )
    lr: float = setting(5e-4, "learning rate of the policy phase", ge=0)
    lr_schedule: str | None = setting(
        None,
        "schedule that scales lr and aux_lr, in place of lr_decay: constant, linear, trapezoid or "
        "module:function; or adaptive, which adjusts lr to keep the KL divergence near desired_kl",
    )
    lr_decay: bool = setting(
        False, "lower lr and aux_lr linearly, to 0 at interacts_total", needs="no_schedule"
    )
    lr_halved_at: int | None = setting(
        None,
        "also divide lr and aux_lr by 1 + steps / lr_halved_at, which halves them at this step; works "
        "with any schedule but adaptive",
        ge=1,
    )
    desired_kl: float = setting(
        0.01,
        "for lr_schedule=adaptive, the target KL divergence from the policy at the start of the iteration",
        gt=0,
        needs="adaptive",
    )
    beta1: float = setting(0.9, "Adam's first-moment decay", ge=0, lt=1, needs="adam")
    beta2: float = setting(0.999, "Adam's second-moment decay", ge=0, lt=1, needs="adam")
    adam_eps: float = setting(
        1e-8, "Adam's epsilon, in the policy phase and the auxiliary phase", gt=0, needs="adam"
    )
    weight_decay: float = setting(
        0.0, "decoupled weight decay of weight matrices and convolution filters, as in AdamW", ge=0
    )
    max_grad_norm: float | None = setting(
        None, "clip the gradient to this norm, in the policy phase and the auxiliary phase", gt=0
    )

    @property
    def adapts_lr(self) -> bool:
        """Whether the learning rate follows the adaptive (KL-based) schedule."""
        return str(self.lr_schedule).lower() == "adaptive"

    def _check(self) -> None:
        if self.adapts_lr and self.lr_halved_at:
            raise InputError("lr_schedule=adaptive sets the learning rate by itself. Set lr_halved_at=none.")
