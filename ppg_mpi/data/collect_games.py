"""Collecting in multi-player games, where past snapshots may hold seats, or the seats take turns."""

from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppg_mpi.data.collect import Collection, joined
from ppg_mpi.data.opponents import NOBODY, Snapshots
from ppg_mpi.data.randomness import Purpose, stream
from ppg_mpi.data.ring import Notes
from ppg_mpi.data.turns import Trajectories, by_seat
from ppg_mpi.data.worker import Worker
from ppg_mpi.envs import Step
from ppg_mpi.envs.seats import takes_turns
from ppg_mpi.machine.graphs import Tensors
from ppg_mpi.models.phasic import POLICY, Inputs, required


def collection_for(worker: Worker, snapshots: Snapshots) -> Callable[..., Collection]:
    """Return the function that makes the right kind of Collection for this worker's task."""
    if takes_turns(worker.envs):
        return partial(TurnCollection, snapshots)
    return partial(GameCollection, snapshots) if worker.pairings else Collection


class GameCollection(Collection):
    """Collects in games against past snapshots. A step in which a snapshot acted is marked as not real."""

    def __init__(self, snapshots: Snapshots, *args: Any) -> None:
        super().__init__(*args)
        self._snapshots = snapshots
        self._pairings = [worker.pairings for worker in self._workers if worker.pairings]
        # `_snapshot_rows` flags, for each step, the rows in which an old copy of the policy
        # acted as the opponent.
        self._snapshot_rows: list[np.ndarray] = []
        for worker, pairings in zip(self._workers, self._pairings, strict=False):
            rng = stream(worker.seed, Purpose.PAIRINGS, worker.index, self._number)
            pairings.begin_rollout(rng, len(snapshots.slots))

    def advance(self, t: int, noise: Tensor) -> None:
        super().advance(t, noise)
        for pairings, step in zip(self._pairings, self._steps[-1], strict=False):
            pairings.pair_new_games(step)

    def _decide(self, obs: Tensor, mask: Tensor | None, noise: Tensor) -> Tensors:
        policy, value, action, state = super()._decide(obs, mask, noise)
        if not self._pairings:
            return policy, value, action, state
        workers = zip(self._workers, self._pairings, strict=True)
        slots = joined([pairings.slot_of_row(worker.envs) for worker, pairings in workers])
        self._snapshot_rows.append(slots != NOBODY)
        for slot in np.unique(slots[slots != NOBODY]).tolist():
            snapshot = self._snapshots.slots[slot]
            rows = self._runtime.tensor(np.flatnonzero(slots == slot))
            inputs = Inputs(obs, mask, self._state).map_inputs(itemgetter(rows))
            outputs = snapshot(inputs, POLICY)
            chosen = snapshot.model.distribution.sample(required(outputs.policy), noise[rows])
            action = action.index_copy(0, rows, chosen)
            if state is not None:
                state = state.index_copy(0, rows, snapshot.model.next_state(outputs, chosen))
        return policy, value, action, state

    def _arrange(
        self, fields: dict[str, Tensor], results: dict[str, np.ndarray], outcomes: list[Step]
    ) -> None:
        if self._snapshot_rows:
            results["real"] = results["real"] & ~np.stack(self._snapshot_rows, 1)


class TurnCollection(GameCollection):
    """Collects in turn-based games, where a row is a game and a step is a move by any of its seats.

    At the end of the rollout, data/turns.py sorts the moves into a trajectory for each seat.
    """

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        # The recurrent state is stored at every step. A turn-based rollout is later sorted by player, after
        # which a training sequence may begin at any step.
        self._steps_per_state = 1
        self._games = self._runtime.tensor(np.arange(len(self._obs)))
        self._movers = [self._seats_to_move()]
        # Each player has its own recurrent state, so that it cannot use what another player has seen.
        # `_seat_states` has the shape (game, seat, state_size).
        self._seat_states = self._state
        if self._state is not None:
            self._state = self._movers_state()

    def _seats_to_move(self) -> np.ndarray:
        workers: Any = self._workers
        return joined([worker.envs.seats_to_move() for worker in workers])

    def _movers_state(self) -> Tensor:
        return self._seat_states[self._games, self._runtime.tensor(self._movers[-1])].unsqueeze(1)

    def _carry_on(self, t: int, obs: Tensor, steps: list[Any], state: Tensor | None) -> None:
        self._movers.append(self._seats_to_move())
        if state is not None:
            moved = self._games, self._runtime.tensor(self._movers[-2])
            ended = joined([one.seat_terminated | one.seat_truncated | one.done[:, None] for one in steps])
            states = self._seat_states.index_put(moved, state[:, 0])
            self._seat_states = states.masked_fill(self._runtime.tensor(ended[..., None]), 0)
            self._state = self._movers_state()

    def _arrange(
        self, fields: dict[str, Tensor], results: dict[str, np.ndarray], outcomes: list[Step]
    ) -> None:
        names = (
            "reward",
            "terminated",
            "truncated",
            "real",
            "seat_reward",
            "seat_terminated",
            "seat_truncated",
        )
        whole = Step(**{name: joined([getattr(own, name) for own in outcomes], 1) for name in names})
        moves = by_seat(np.stack(self._movers), whole)
        length = len(self._steps)
        places = self._games[:, None], self._runtime.tensor(moves.order)
        self._obs[:, :length] = self._obs[places]
        fields |= {name: values[places] for name, values in fields.items() if values is not None}

        real = moves.real
        if self._snapshot_rows:
            real = real & ~np.take_along_axis(np.stack(self._snapshot_rows, 1), moves.order, 1)
        if self._model.recurrent_size:
            real = real & ~self._loses_its_state(moves, fields["state"])
        if self._model.state_size:
            fields["state"] = fields["state"][:, :: self._config.steps_per_state]
        results |= {"reward": moves.reward, "terminated": moves.terminated, "done": moves.done, "real": real}

        # A player gets no final observation of its game, so a time limit bootstraps from
        # the last one that it saw.
        last_seen = self._games[:, None], self._runtime.tensor(np.arange(length) + moves.cut)
        goes_on = self._runtime.tensor(moves.truncated | moves.cut)
        self._timeout_value[:, :length] = fields["value"][last_seen].where(goes_on, 0)
        if self._final_obs is not None:
            self._final_obs[:, :length] = self._obs[last_seen]

    def _loses_its_state(self, moves: Trajectories, state: Tensor) -> np.ndarray:
        """Flag the moves whose recurrent state an update cannot reproduce, which must not be trained on.

        An update clears the state between two episodes in a row of the rollout. That is wrong for a seat that
        entered the rollout with a non-zero state, if another seat's episode is sorted before its own.
        """
        starts = np.pad(moves.done[:, :-1], [(0, 0), (1, 0)], constant_values=True)
        first_move = np.maximum.accumulate(np.where(starts, np.arange(starts.shape[1]), 0), 1)
        remembers = torch.any(state != 0, 2).cpu().numpy()
        return moves.resumed & np.take_along_axis(remembers, first_move, 1)

    def _finish(self, start_states: list[list[bytes] | None]) -> dict[int, Notes]:
        notes = super()._finish(start_states)
        if self._seat_states is not None:
            for worker, rows in zip(self._workers, self._worker_rows, strict=True):
                worker.state = self._seat_states[rows]
        return notes
