"""The optimiser and its learning rate."""

from dataclasses import dataclass

from ppg_mpi.config.groups.base import Group, setting
from ppg_mpi.errors import InputError


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings(Group):
    title = "Optimiser"

    optimizer: str = setting(
        "adam", "adam, soap, a class of torch.optim such as rmsprop, or package.module:function"
    )
    lr: float = setting(5e-4, "learning rate of the policy phase", ge=0)
    lr_schedule: str | None = setting(
        None,
        "a factor on lr and aux_lr that replaces lr_decay: constant, linear, trapezoid or module:function; "
        "or adaptive, which moves lr to hold desired_kl",
    )
    lr_decay: bool = setting(
        False, "lower lr and aux_lr linearly, to 0 at interacts_total", needs="no_schedule"
    )
    lr_halved_at: int | None = setting(
        None, "on top of any schedule but adaptive, divide lr and aux_lr by 1 + steps / this", ge=1
    )
    desired_kl: float = setting(
        0.01,
        "the KL divergence from an iteration's first policy that lr_schedule=adaptive aims for",
        gt=0,
        needs="adaptive",
    )
    beta1: float = setting(0.9, "Adam's first-moment decay", ge=0, lt=1, needs="adam")
    beta2: float = setting(0.999, "Adam's second-moment decay", ge=0, lt=1, needs="adam")
    adam_eps: float = setting(1e-8, "Adam's epsilon, in both phases", gt=0, needs="adam")
    weight_decay: float = setting(
        0.0, "each update shrinks the matrices and filters by this times the learning rate, as in AdamW", ge=0
    )
    max_grad_norm: float | None = setting(None, "clip the gradient to this norm, in both phases", gt=0)

    @property
    def adapts_lr(self) -> bool:
        return str(self.lr_schedule).lower() == "adaptive"

    def _check(self) -> None:
        if self.adapts_lr and self.lr_halved_at:
            raise InputError("lr_schedule=adaptive sets the learning rate by itself. Set lr_halved_at=none.")
