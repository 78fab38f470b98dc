"""Self-play in competitive games: taking snapshots, and scoring against them and a random player."""

import math
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from typing import Any

from ppg_mpi.config.setup import Setup
from ppg_mpi.data.matches import RANDOM, Contestant, play_games, swapped_lineups
from ppg_mpi.data.opponents import KEPT_SNAPSHOTS, Snapshots
from ppg_mpi.data.randomness import Purpose, seed_globals, stream
from ppg_mpi.data.ring import Ring
from ppg_mpi.data.worker import Worker
from ppg_mpi.envs import VecEnv
from ppg_mpi.envs.protocol import Wrapped
from ppg_mpi.envs.restarts import Restarts
from ppg_mpi.envs.seats import Seating
from ppg_mpi.errors import InputError
from ppg_mpi.machine.runtime import Runtime
from ppg_mpi.models.build import frozen_copy
from ppg_mpi.models.phasic import PhasicValueModel
from ppg_mpi.parallel.moments import Moments, pool
from ppg_mpi.training.base_phase import BasePhase, Row

VERSUS_RANDOM = "Versus/Random"
VERSUS_SNAPSHOTS = "Versus/Snapshots"
# A run takes twice as many opponent snapshots as it keeps, so the kept ones span the last half of the run.
SNAPSHOTS_IN_A_RUN = 2 * KEPT_SNAPSHOTS
MOST_ITERATIONS_BETWEEN_SCORES = 16
# The games for Versus/Random, and those for Versus/Snapshots, each take about SHARE_OF_STEPS of the steps
# collected since they were last played.
SHARE_OF_STEPS = 0.03
MOST_GAMES = 256  # One worker plays at most MOST_GAMES games for each Versus/ score.


class SelfPlay(BasePhase):
    """The phase that takes snapshots of the policy, and scores the policy in matches.

    A score is the policy's mean `Game.lead` over games with alternating sides, so 0 is an even match. Scoring
    does not happen in every iteration, and each row of the log repeats the latest scores.
    """

    name = "self_play"

    def __init__(
        self,
        snapshots: Snapshots,
        setup: Setup,
        runtime: Runtime,
        model: PhasicValueModel,
        workers: list[Worker],
    ) -> None:
        config = setup.config
        if config.stop_at_return is not None:
            raise InputError(
                "stop_at_return follows the mean return, which says nothing where one side's gain is "
                f"another's loss. Leave it out, or raise Stop in a callback that reads {VERSUS_RANDOM}."
            )
        self._snapshots = snapshots
        self._setup = setup
        self._runtime = runtime
        self._model = model
        self._workers = workers
        self._seating = Seating(workers[0].envs)
        self._iterations = math.ceil(
            config.interacts_total / (setup.workers * config.num_envs * config.nstep)
        )
        self._snapshot_every = max(1, math.ceil(self._iterations / SNAPSHOTS_IN_A_RUN))
        self._score_every = min(math.ceil(self._snapshot_every / 2), MOST_ITERATIONS_BETWEEN_SCORES)
        self._scores = dict.fromkeys((VERSUS_RANDOM, VERSUS_SNAPSHOTS), math.nan)

    def train(self, ring: Ring, iteration: int, lr_factor: float) -> Iterator[Row | None]:
        world = self._runtime.world
        if iteration % self._score_every == 0 or iteration + 1 == self._iterations:
            policy = Contestant(frozen_copy(self._model))
            with self._runtime.stopwatch.measure("auxiliary"), world.sharing_errors():
                parts = [self._play(policy, worker, iteration) for worker in self._workers]
            self._scores |= {name: float(leads.mean) for name, leads in pool(world, parts).items()}
        if iteration % self._snapshot_every == 0:
            self._snapshots.take()
        self.columns = dict(self._scores)
        self.due = False
        # `yield from ()` makes `train` a generator, although a run cannot be saved in
        # the middle of this phase.
        yield from ()

    def _play(self, policy: Contestant, worker: Worker, iteration: int) -> dict[str, Moments]:
        """Play one worker's matches, in new environments so that the training episodes are not disturbed."""
        config = self._setup.config
        seating = self._seating
        usual_length = worker.episodes.mean_length
        # No match is played before a training game has ended, since the game might never end.
        if math.isnan(usual_length):
            return {}
        steps = SHARE_OF_STEPS * self._score_every * seating.games * config.nstep
        count = 2 * math.ceil(min(steps / usual_length, MOST_GAMES) / 2)
        lineups = swapped_lineups(len(seating.sides), count, first=count * (worker.index + iteration))
        rng = stream(self._setup.seed, Purpose.MATCHES, worker.index, iteration)
        seed_globals(self._setup.seed, Purpose.MATCHES, worker.index, iteration)
        opponents = {VERSUS_RANDOM: RANDOM}
        if slots := self._snapshots.slots:
            opponents[VERSUS_SNAPSHOTS] = Contestant(frozen_copy(slots[rng.integers(len(slots))].model))
        make = partial(self._make_envs, worker, min(count, seating.games))
        max_steps = round(100 + 10 * usual_length)
        leads = {}
        for name, opponent in opponents.items():
            seed = int(rng.integers(2**31))
            with closing(Restarts(make(seed), make, seed, config.env_restarts, "a match")) as batch:
                games = play_games(
                    batch, [policy, opponent], lineups, rng, max_steps, self._runtime.world.heartbeat
                )
            leads[name] = Moments.of([game.lead for game in games])
        return leads

    def _make_envs(self, worker: Worker, count: int, seed: int) -> VecEnv:
        envs = self._setup.task.make(count, seed)
        state = worker.envs.wrappers.state() if isinstance(worker.envs, Wrapped) else None
        if state and isinstance(envs, Wrapped):
            envs.adopt_wrappers(state, frozen=True)
        return envs

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "scores": dict(self._scores),
            "snapshots": self._snapshots.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._scores = {name: state["scores"][name] for name in self._scores}
        self._snapshots.load_state_dict(state["snapshots"])
