"""Past snapshots of the policy as opponents, and the choice of the games in which they play."""

from typing import Any

import numpy as np

from ppg_mpi.config import Config
from ppg_mpi.envs import Step, VecEnv
from ppg_mpi.envs.seats import Seating, seat_names
from ppg_mpi.errors import InputError
from ppg_mpi.machine.inference import Inference
from ppg_mpi.machine.runtime import Runtime
from ppg_mpi.models.build import frozen_copy
from ppg_mpi.models.phasic import PhasicValueModel

KEPT_SNAPSHOTS = 8
# NOBODY is the snapshot index of a game whose opponent is the current policy and not an old copy of it.
NOBODY = -1


def require_sides(config: Config, envs: VecEnv) -> None:
    """Raise InputError if `opponents` is set for a task that has only one player."""
    if config.opponents and len(seat_names(envs)) < 2:
        raise InputError(
            "opponents needs a game of two players or more, and this task has one. Leave opponents out."
        )


class Snapshots:
    """The last KEPT_SNAPSHOTS frozen copies of the policy, in `slots`. All ranks have the same copies."""

    def __init__(self, model: PhasicValueModel, runtime: Runtime) -> None:
        self._model = model
        self._runtime = runtime
        self._taken = 0
        self.slots: list[Inference] = []

    def take(self) -> None:
        """Add a copy of the current model. If all slots are full it replaces the oldest, even mid-game."""
        slot = self._taken % KEPT_SNAPSHOTS
        self.slots[slot : slot + 1] = [self._copy()]
        self._taken += 1

    def _copy(self) -> Inference:
        return Inference(self._runtime.prepare(frozen_copy(self._model)), self._runtime)

    def state_dict(self) -> dict[str, Any]:
        """Return the snapshots' weights without copying them, since a snapshot never changes."""
        return {"taken": self._taken, "weights": [dict(one.model.state_dict()) for one in self.slots]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._taken = state["taken"]
        self.slots = [self._copy() for _ in state["weights"]]
        for snapshot, weights in zip(self.slots, state["weights"], strict=True):
            snapshot.model.load_state_dict(weights)


class Pairings:
    """Decides which of a worker's games are played against a snapshot.

    In a `share` of the games, the current policy holds one side and a snapshot holds all the others. In the
    remaining games, the current policy holds every side.
    """

    def __init__(self, envs: VecEnv, share: float) -> None:
        self._seating = Seating(envs)
        self._share = share
        # `_slot` holds, for each game, the index of the policy snapshot that is its opponent.
        self._slot = np.full(self._seating.games, NOBODY)
        self._own_side = np.zeros(self._seating.games, np.int64)

    def begin_rollout(self, rng: np.random.Generator, snapshots: int) -> None:
        """Choose one snapshot for all games that begin in this rollout, so that it can act in one batch."""
        self._rng = rng
        self._next_slot = int(rng.integers(snapshots)) if snapshots else NOBODY

    def slot_of_row(self, envs: VecEnv) -> np.ndarray:
        """Return the slot of the snapshot that acts next in each row, or NOBODY for the current policy."""
        seating = self._seating
        game = seating.game_of_row
        is_own = seating.side_of_seat[seating.seat_of_row(envs)] == self._own_side[game]
        return np.where(is_own, NOBODY, self._slot[game])

    def pair_new_games(self, step: Step) -> None:
        """Draw an opponent and a side for each game that begins after this step."""
        over = self._seating.games_over(step)
        if count := np.count_nonzero(over):
            self._slot[over] = np.where(self._rng.random(count) < self._share, self._next_slot, NOBODY)
            self._own_side[over] = self._rng.integers(len(self._seating.sides), size=count)

    def state_dict(self) -> dict[str, Any]:
        return {"slot": self._slot.copy(), "own_side": self._own_side.copy()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._slot = state["slot"].copy()
        self._own_side = state["own_side"].copy()
