"""A round-robin tournament between policies, for `ppg-mpi match`."""

import itertools
import math
import statistics
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ppg_mpi.data.matches import Contestant, Game, play_games, swapped_lineups
from ppg_mpi.data.randomness import Purpose, seed_globals
from ppg_mpi.envs import VecEnv
from ppg_mpi.envs.protocol import Wrapped
from ppg_mpi.envs.restarts import Restarts
from ppg_mpi.envs.seats import Seating
from ppg_mpi.envs.task import Task
from ppg_mpi.envs.wrapper_state import WrapperState
from ppg_mpi.errors import exit_is_failure
from ppg_mpi.evaluation.ratings import ratings, score
from ppg_mpi.machine.runtime import torch_threads
from ppg_mpi.ops.student import t_95
from ppg_mpi.parallel.world import World
from ppg_mpi.state.generators import borrowed_generators

# Games are played in fixed groups of this size, so that the results do not depend on the number of ranks.
GROUP_SIZE = 64
Pair = tuple[int, int]


class Tournament(NamedTuple):
    """A round robin, in which every pair of players plays the same number of games."""

    task: Task
    players: Sequence[Contestant]
    wrappers: WrapperState | None
    games: int  # `games` is the number of games that each pair of players plays.
    seed: int
    max_steps: int

    def play(self, world: World) -> dict[Pair, list[Game]]:
        """Play all games, divided among the ranks, and return them by pair. Every rank must call this.

        Within each game's result, the pair's first player has index 0.
        """
        pairs = list(itertools.combinations(range(len(self.players)), 2))
        groups = list(itertools.product(pairs, range(0, self.games, GROUP_SIZE)))
        with world.sharing_errors():
            own = [self._play_group(*group, world) for group in groups[world.rank :: world.size]]
        by_rank = world.allgather(own)
        games: dict[Pair, list[Game]] = {pair: [] for pair in pairs}
        for index, (pair, _) in enumerate(groups):
            games[pair] += by_rank[index % world.size][index // world.size]
        return games

    @exit_is_failure()
    def _play_group(self, pair: Pair, first_game: int, world: World) -> list[Game]:
        rng = np.random.default_rng([self.seed, *pair, first_game])
        seed = int(rng.integers(2**31))
        count = min(GROUP_SIZE, self.games - first_game)
        make = partial(self._make_envs, count)
        with torch_threads(1), borrowed_generators():
            seed_globals(seed, Purpose.EVALUATION)
            with closing(Restarts(make(seed), make, seed, 0, "the match")) as batch:
                lineups = swapped_lineups(len(Seating(batch.envs).sides), count, first_game)
                players = [self.players[index] for index in pair]
                games = play_games(batch, players, lineups, rng, self.max_steps, world.heartbeat)
        # The games' info dicts are dropped, since they may hold objects that cannot be sent to other ranks.
        return [game._replace(info={}) for game in games]

    def _make_envs(self, count: int, seed: int) -> VecEnv:
        envs = self.task.make(count, seed)
        if self.wrappers and isinstance(envs, Wrapped):
            envs.adopt_wrappers(self.wrappers, frozen=True)
        return envs


def standings(names: Sequence[str], games: dict[Pair, list[Game]], anchor: int) -> dict[str, Any]:
    """Return each pair's results and each player's Elo rating, as a dict for JSON.

    The player with the higher return wins a game. The player with index `anchor` has the rating 0.
    """
    results = {}
    pairs = []
    for pair, played in games.items():
        leads = np.array([game.lead for game in played])
        wins, draws, losses = (int(np.count_nonzero(flags)) for flags in (leads > 0, leads == 0, leads < 0))
        results[pair] = wins, draws, losses
        points = score(wins, draws, losses)
        returns = [game.return_of(0) for game in played]
        pairs.append(
            {
                "first": names[pair[0]],
                "second": names[pair[1]],
                "games": len(played),
                "wins": wins,
                "draws": draws,
                "losses": losses,
                "cut_off": sum(not game.finished for game in played),
                "score": points.value,
                "score_interval": [points.low, points.high],
                "mean_return": statistics.fmean(returns),
                "margin": t_95(len(returns)) * statistics.stdev(returns) / math.sqrt(len(returns)),
            }
        )
    players = [
        {"name": name, "rating": rating.value, "rating_interval": [rating.low, rating.high]}
        for name, rating in zip(names, ratings(results, anchor), strict=True)
    ]
    return {"pairs": pairs, "players": players}
