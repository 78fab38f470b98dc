"""Playing games between given players, without learning. Self-play scores, `eval` and `match` use this."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np

from ppg_mpi.data.randomness import Purpose, seed_globals
from ppg_mpi.envs import ActionSpec, Masked, VecEnv
from ppg_mpi.envs.masks import require_a_legal_action
from ppg_mpi.envs.restarts import Restarts
from ppg_mpi.envs.seats import Seating, takes_turns
from ppg_mpi.envs.task import Task
from ppg_mpi.errors import EnvironmentFailed
from ppg_mpi.models.acting import choose_actions
from ppg_mpi.models.phasic import PhasicValueModel
from ppg_mpi.state.generators import borrowed_generators

# To find out whether one side's gain is the others' loss, `is_a_contest` plays PROBED_GAMES random games in
# all. They are spread over PROBED_ENVS environments, and a game is cut off after PROBED_STEPS steps.
PROBED_ENVS = 4
PROBED_GAMES = 16
PROBED_STEPS = 250


class Contestant(NamedTuple):
    """A player in a match: a model, which samples its actions unless it is `deterministic`."""

    # A `model` of None stands for a player that chooses uniformly among the legal actions.
    model: PhasicValueModel | None
    deterministic: bool = False


RANDOM = Contestant(None)


class Game(NamedTuple):
    """The result of one game."""

    # `lineup` holds, for each side (team) of the game, the index of the contestant that played it.
    lineup: np.ndarray
    returns: np.ndarray  # `returns` holds each side's return, averaged over its players.
    gains: np.ndarray  # `gains` holds each side's sum of positive rewards, averaged over its players.
    length: int
    finished: bool
    info: Mapping[str, Any]  # `info` is the environment's info dict at the game's last step.

    def return_of(self, player: int) -> float:
        """Return the mean return of the sides that this player held."""
        return float(self.returns[self.lineup == player].mean())

    @property
    def lead(self) -> float:
        """Half the difference between the returns of players 0 and 1.

        In a zero-sum game of two sides, this is player 0's return.
        """
        return (self.return_of(0) - self.return_of(1)) / 2


def swapped_lineups(sides: int, count: int, first: int = 0) -> np.ndarray:
    """Return which of the players 0 and 1 holds each side in `count` games, as a (game, side) array.

    In each game, one player holds one side and the other player holds all the rest. In the next game they
    swap. `first` is the number of the first game in that sequence.
    """
    number = np.arange(first, first + count)[:, None]
    is_alone = np.arange(sides) == number // 2 % sides
    return np.where(is_alone, number % 2, 1 - number % 2)


def play_games(
    batch: Restarts,
    players: Sequence[Contestant],
    lineups: np.ndarray,
    rng: np.random.Generator,
    max_steps: int,
    heartbeat: Callable[[], None],
    film: Callable[[VecEnv], None] | None = None,
) -> list[Game]:
    """Play one game for each lineup, and return the results in the order of the lineups.

    Each environment is a table. Table i of N plays the games i, i + N and so on. Taking whichever games end
    first would favour the short ones.

    Args:
        batch: The environments.
        players: The contestants.
        lineups: (game, side), the index of the player that holds each side.
        rng: The source of all random actions.
        max_steps: A game is cut off after this many steps. Its table then plays no more, and that table's
            later games are missing from the result.
        heartbeat: Called at every step to show that this rank is not stuck.
        film: Is called with the environments before every step, to record a video.
    """
    seating = Seating(batch.envs)
    table_of_row = seating.game_of_row
    # `number` holds the index of the game that each environment is playing.
    number = np.arange(seating.games)
    returns, gains = np.zeros((2, seating.games, seating.seats))
    lengths = np.zeros(seating.games, int)
    widest = max(player.model.state_size if player.model else 0 for player in players)
    states = np.zeros((seating.games, seating.seats, widest), np.float32)
    games: dict[int, Game] = {}
    while (is_due := number < len(lineups)).any():
        heartbeat()
        envs = batch.envs
        if film:
            film(envs)
        obs = envs.observe()
        if envs.observation_spec.non_finite_rows(obs):
            raise _non_finite("observation")
        mask = cast(Masked, envs).action_mask() if envs.action_spec.masked else None
        if mask is not None:
            require_a_legal_action(mask, envs.action_spec, "of the match")
        seat = seating.seat_of_row(envs)
        player_of_row = lineups[number[table_of_row] % len(lineups), seating.side_of_seat[seat]]
        actions = random_actions(envs.action_spec, mask, len(obs), rng)
        for index, (model, deterministic) in enumerate(players):
            rows = np.flatnonzero((player_of_row == index) & is_due[table_of_row])
            if model is None or not len(rows):
                continue
            place = table_of_row[rows], seat[rows], slice(model.state_size)
            noise = None if deterministic else model.distribution.noise(rng, len(rows))
            legal = None if mask is None else mask[rows]
            state = states[place] if model.state_size else None
            actions[rows], state = choose_actions(model, obs[rows], noise, legal, state)
            if state is not None:
                states[place] = state

        failures = batch.failures
        step = batch.step(actions)
        of_seats = step.by_seat()
        reward = (of_seats.reward if of_seats.score is None else of_seats.score).reshape(returns.shape)
        if not np.isfinite(reward).all():
            raise _non_finite("reward")
        returns += reward
        gains += reward.clip(min=0)
        lengths += 1
        states[of_seats.done.reshape(returns.shape)] = 0
        over = seating.games_over(step)
        # After an environment fails, all running games start again, so none of them is scored.
        has_failed = batch.failures > failures
        for table in np.flatnonzero(is_due & (over | (lengths >= max_steps)) & (not has_failed)).tolist():
            games[number[table]] = Game(
                lineups[number[table]],
                seating.by_side(returns[table]),
                seating.by_side(gains[table]),
                int(lengths[table]),
                bool(over[table]),
                dict(of_seats.info_of(table * seating.seats)),
            )
            number[table] += seating.games if over[table] else len(lineups)
        returns[over] = 0
        gains[over] = 0
        lengths[over] = 0
    # The video of a turn-based game also shows the position after the last move.
    if film and seating.takes_turns:
        film(batch.envs)
    return [games[key] for key in sorted(games)]


def random_actions(
    spec: ActionSpec, mask: np.ndarray | None, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return `count` random legal actions, encoded as the model's are.

    A continuous action is uniform between its bounds, or within 1 of its centre if it is unbounded.
    """
    draws = rng.random((count, sum(spec.choices)))
    if mask is not None:
        draws[~mask] = -1
    components = np.split(draws, np.cumsum(spec.choices), 1)[:-1] if spec.choices else []
    columns = [component.argmax(1) for component in components]
    if not spec.numbers:
        return columns[0] if spec.kind == "discrete" else np.stack(columns, 1)
    centers, scales = spec.centers_and_scales(model_version=2)
    numbers = centers + scales * rng.uniform(-1, 1, (count, spec.numbers))
    return np.column_stack([*columns, numbers]).astype(np.float32)


def is_a_contest(task: Task, envs: VecEnv, opponents: float) -> bool:
    """Return whether one side's gain is the others' loss, so that self-play's mean return means nothing.

    Setting `opponents` declares a task to be a contest. For a turn-based game, a few random games decide: in
    a contest, the sum of the sides' returns varies much less than the separate returns do.
    """
    if opponents or not takes_turns(envs):
        return opponents > 0
    sides = len(Seating(envs).sides)
    if sides == 1:
        return False
    make = partial(task.make, PROBED_ENVS)
    with borrowed_generators():
        seed_globals(0, Purpose.EVALUATION)
        with closing(Restarts(make(0), make, 0, PROBED_GAMES, "the first random games")) as batch:
            lineups = np.zeros((PROBED_GAMES, sides), int)
            games = play_games(batch, [RANDOM], lineups, np.random.default_rng(0), PROBED_STEPS, lambda: None)
    totals = np.array([game.returns for game in games])
    # If random play always gets the same returns, judge the game by its positive rewards alone. In Hanabi,
    # for example, a random team always loses all that it has earned.
    if not totals.std(0).any():
        totals = np.array([game.gains for game in games])
    return bool(totals.sum(1).var() <= totals.var(0).sum() / 2)


def _non_finite(what: str) -> EnvironmentFailed:
    return EnvironmentFailed(f"A match met a non-finite {what}. Check the environment for NaN and overflow.")
