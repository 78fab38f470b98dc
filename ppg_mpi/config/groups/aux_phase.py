"""PPG's auxiliary phase, which distils the value function into the policy's encoder."""

import math
from dataclasses import dataclass

from ppg_mpi.config.groups.base import Group, setting
from ppg_mpi.errors import InputError


@dataclass(frozen=True, kw_only=True)
class AuxPhaseSettings(Group):
    """The settings of PPG's auxiliary phase."""

    title = "Auxiliary phase"

    n_pi: int = setting(
        32, "policy iterations before each auxiliary phase; 0 turns the auxiliary phase off", ge=0
    )
    n_aux_epochs: int = setting(6, "epochs in each auxiliary phase; 0 turns the auxiliary phase off", ge=0)
    aux_mbsize: float = setting(
        4.0,
        "trajectories from each worker in an auxiliary minibatch: a whole number, or a fraction 1/k",
        ge=1e-9,
        needs="aux_phase",
    )
    aux_fraction: float = setting(
        1.0,
        "fraction of each auxiliary minibatch that is trained on, chosen at random",
        gt=0,
        le=1,
        needs="aux_phase",
    )
    aux_lr: float = setting(5e-4, "learning rate of the auxiliary phase", ge=0, needs="aux_phase")
    aux_beta1: float = setting(
        0.9, "Adam's first-moment decay in the auxiliary phase", ge=0, lt=1, needs="aux_phase adam"
    )
    aux_beta2: float = setting(
        0.999, "Adam's second-moment decay in the auxiliary phase", ge=0, lt=1, needs="aux_phase adam"
    )
    beta_clone: float = setting(
        1.0,
        "weight of the KL loss that keeps the policy unchanged during the auxiliary phase",
        ge=0,
        needs="aux_phase",
    )
    vf_true_weight: float = setting(
        1.0, "weight of the value head's loss in the auxiliary phase", ge=0, needs="aux_phase"
    )

    @property
    def aux_spans(self) -> int:
        """The number of time spans that each trajectory is cut into: k if `aux_mbsize` is 1/k, and else 1."""
        return max(1, round(1 / self.aux_mbsize))

    def _check(self) -> None:
        count = max(self.aux_mbsize, 1 / self.aux_mbsize)
        if not math.isclose(count, round(count), rel_tol=1e-6):
            raise InputError(f"aux_mbsize must be a whole number or 1/k, not {self.aux_mbsize}.")
