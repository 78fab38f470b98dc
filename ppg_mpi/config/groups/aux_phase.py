"""PPG's auxiliary phase, which distils the value function into the policy's encoder."""

import math
from dataclasses import dataclass

from ppg_mpi.config.groups.base import Group, setting
from ppg_mpi.errors import InputError


@dataclass(frozen=True, kw_only=True)
class AuxPhaseSettings(Group):
    title = "Auxiliary phase"

    n_pi: int = setting(32, "policy iterations per auxiliary phase; 0 is no such phase", ge=0)
    n_aux_epochs: int = setting(6, "epochs per auxiliary phase; 0 is no such phase", ge=0)
    aux_mbsize: float = setting(
        4.0, "trajectories per worker in a minibatch: a whole number, or 1/k", ge=1e-9, needs="aux_phase"
    )
    aux_fraction: float = setting(
        1.0, "the random share of each minibatch that is used", gt=0, le=1, needs="aux_phase"
    )
    aux_lr: float = setting(5e-4, "learning rate of the auxiliary phase", ge=0, needs="aux_phase")
    aux_beta1: float = setting(0.9, "Adam's first-moment decay", ge=0, lt=1, needs="aux_phase adam")
    aux_beta2: float = setting(0.999, "Adam's second-moment decay", ge=0, lt=1, needs="aux_phase adam")
    beta_clone: float = setting(
        1.0, "weight of the KL term that holds the policy in place", ge=0, needs="aux_phase"
    )
    vf_true_weight: float = setting(1.0, "weight of the value head's loss", ge=0, needs="aux_phase")

    @property
    def aux_spans(self) -> int:
        """The k of `aux_mbsize` = 1/k: how many spans of time each trajectory is cut into."""
        return max(1, round(1 / self.aux_mbsize))

    def _check(self) -> None:
        count = max(self.aux_mbsize, 1 / self.aux_mbsize)
        if not math.isclose(count, round(count), rel_tol=1e-6):
            raise InputError(f"aux_mbsize must be a whole number or 1/k, not {self.aux_mbsize}.")
