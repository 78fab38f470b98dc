"""Learning rate schedules: the factor by which the initial learning rates are multiplied during a run."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from ppg_mpi.config.functions import import_function
from ppg_mpi.config.setup import Setup
from ppg_mpi.errors import InputError, SharedError

SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda progress: 1.0,
    "linear": lambda progress: 1 - progress,
    "trapezoid": lambda progress: min(1.0, 2 * (1 - progress)),
    # The adaptive schedule's factor is 1, because the policy phase sets the learning
    # rate with an AdaptiveRate.
    "adaptive": lambda progress: 1.0,
}
# After `interacts_total` has been raised, the learning rate grows by at most this factor in each iteration.
FASTEST_RISE = 1.1


@dataclass
class AdaptiveRate:
    """The adaptive learning rate of rsl_rl, which keeps the KL of an iteration's updates near a target."""

    rate: float
    desired_kl: float

    def follow(self, kl: float) -> None:
        """Adjust the learning rate, given the KL between the iteration's first policy and the current one."""
        if kl > 2 * self.desired_kl:
            self.rate = max(1e-5, self.rate / 1.5)
        elif kl < self.desired_kl / 2:
            self.rate = min(1e-2, self.rate * 1.5)


class LrSchedule:
    """A run's schedule, combined with `lr_halved_at` and with the cap that applies to an extended run."""

    def __init__(self, setup: Setup) -> None:
        config = setup.config
        self.total = config.interacts_total
        self._halved_at = config.lr_halved_at or math.inf
        self._name = config.lr_schedule or ("linear" if config.lr_decay else "constant")
        function = setup.functions.get("lr_schedule") or SCHEDULES.get(self._name.lower())
        self._function = function or import_function("lr_schedule", self._name, list(SCHEDULES))
        self._at(0.0, InputError)
        # `cap` limits the learning rate's factor while it climbs back to the schedule after
        # `interacts_total` was raised.
        self.cap: float | None = None

    def factor(self, steps: int) -> float:
        """Return the factor on the learning rates after this many steps of training."""
        return min(self._planned(steps, self.total), self.cap or math.inf)

    def next_iteration(self, steps: int) -> None:
        """Raise the cap, or remove it once it has reached the schedule."""
        if self.cap:
            self.cap = self.cap * FASTEST_RISE if self.cap < self._planned(steps, self.total) else None

    def extend(self, old_total: int, last_steps: int, steps: int) -> None:
        """Cap the factor at its last value, because the run has been extended beyond `old_total` steps.

        A decayed learning rate must not jump back up: steps that are ten times as large wreck a converged
        policy. `last_steps` and `steps` are the run's step counts before and after its last iteration.
        """
        last = min(self._planned(last_steps, old_total), self.cap or math.inf)
        if 0 < last < self._planned(steps, self.total):
            self.cap = last

    def require_positive_lr(self, steps: int) -> None:
        """Raise InputError if training is to go on after the schedule has ended at a learning rate of 0."""
        if steps >= self.total and not self.factor(steps):
            raise InputError(
                f"The run has made its {self.total:,} steps, and the {self._name} schedule has brought the "
                "learning rate to 0. Raise interacts_total, or set lr_schedule=constant."
            )

    def _planned(self, steps: int, total: int) -> float:
        return self._at(steps / max(total, 1)) / (1 + steps / self._halved_at)

    def _at(self, progress: float, error_type: type[Exception] = SharedError) -> float:
        contract = (
            f"The lr_schedule {self._name} must take the progress and return a finite number, 0 or more"
        )
        try:
            factor = float(self._function(min(progress, 1.0)))
        except Exception as error:
            raise error_type(f"{contract}. At {progress:g}: {error!r}") from error
        if not 0 <= factor < math.inf:
            raise error_type(f"{contract}. At {progress:g} it gave {factor}.")
        return factor
