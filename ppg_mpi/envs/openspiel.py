"""OpenSpiel's games as a VecEnv, with a row for each game. A step is one move, by whoever's turn it is."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ppg_mpi.envs.actions import ActionSpec
from ppg_mpi.envs.imports import installed
from ppg_mpi.envs.observations import ObservationSpec
from ppg_mpi.envs.protocol import Step
from ppg_mpi.errors import InputError, did_you_mean, install_hint

PREFIX = "openspiel:"
PICTURE_SIDE = 480  # The side of a game's rendered picture, in pixels.


def is_state(thing: Any) -> bool:
    """Whether `thing` is the state of an OpenSpiel game. This does not import OpenSpiel."""
    return hasattr(thing, "legal_actions_mask") and hasattr(thing, "information_state_tensor")


def observation_of(state: Any) -> np.ndarray:
    """Return the encoded observation of the player whose turn it is."""
    view = _View(state.get_game())
    obs = np.zeros(view.size, np.float32)
    view.write(state, state.current_player(), obs)
    return obs


class _View:
    """Encodes what one player sees of a game's state.

    This is the player's information state, if the game provides one. Otherwise it is the player's observation
    followed by the player's index, one-hot, since many boards do not show whose turn it is.
    """

    def __init__(self, game: Any) -> None:
        self._has_information_state = game.get_type().provides_information_state_tensor
        self._width = (
            game.information_state_tensor_size()
            if self._has_information_state
            else game.observation_tensor_size()
        )
        self.size = self._width + (0 if self._has_information_state else game.num_players())

    def write(self, state: Any, seat: int, zeros: np.ndarray) -> None:
        if self._has_information_state:
            zeros[:] = state.information_state_tensor(seat)
        else:
            zeros[: self._width] = state.observation_tensor(seat)
            zeros[self._width + seat] = 1


class OpenSpielEnvs:
    """A batch of one OpenSpiel game.

    Chance moves, such as dealing a card, are made inside a step. A game is saved as its history of moves.
    """

    frames_per_second = 2.0
    on_resume = ""
    is_built_in = True
    # The state of the running games, which `_restart_all` initialises.
    _states: list[Any]
    _returns_so_far: np.ndarray
    _legal: np.ndarray
    _to_move: np.ndarray

    def __init__(self, name: str, options: Mapping[str, Any], num_envs: int, seed: int, render: bool) -> None:
        game = self._game = load_game(name, options)
        self._view = _View(game)
        self.num_envs = num_envs
        self.seats = [f"player_{seat}" for seat in range(game.num_players())]
        self.observation_spec = ObservationSpec("vector", (self._view.size,), "float32")
        self.action_spec = ActionSpec("discrete", (game.num_distinct_actions(),), masked=True)
        kind = game.get_type()
        self.hides_nothing = kind.information == kind.Information.PERFECT_INFORMATION
        self._seed = seed
        self._steps = 0
        self._renders = render
        # For rendering: the final position of game 0 as text, if the last step ended that game.
        self._last_position: str | None = None
        self._all_false = np.zeros(num_envs, bool)
        self._all_true = ~self._all_false
        self._restart_all()

    def observe(self) -> np.ndarray:
        return self._observations

    def action_mask(self) -> np.ndarray:
        return self._legal

    def seats_to_move(self) -> np.ndarray:
        """Return the index of the player whose turn it is in each game, as (N,)."""
        return self._to_move

    def step(self, action: np.ndarray) -> Step:
        games = np.arange(self.num_envs)
        # Check that the moves are legal, because OpenSpiel does not and may crash on an illegal one.
        if not self._legal[games, action].all():
            raise ValueError(
                f"{self._game} was given an illegal action. Choose only actions that the action mask allows."
            )
        self._steps += 1
        rng = self._chance_generator()
        over = np.zeros(self.num_envs, bool)
        returns = []
        self._last_position = None
        for index, (state, move) in enumerate(zip(self._states, action.tolist(), strict=True)):
            state.apply_action(move)
            _apply_chance_moves(state, rng)
            returns.append(state.returns())
            if state.is_terminal():
                over[index] = True
                if index == 0 and self._renders:
                    self._last_position = str(state)
                self._states[index] = self._new_game(rng)
        totals = np.array(returns)
        rewards = (totals - self._returns_so_far).astype(np.float32)
        self._returns_so_far = np.where(over[:, None], 0, totals)
        movers_reward = rewards[games, self._to_move]
        self._read_observations()
        ended = over[:, None].repeat(len(self.seats), 1)
        return Step(
            movers_reward,
            over,
            self._all_false,
            self._all_true,
            seat_reward=rewards,
            seat_terminated=ended,
            seat_truncated=np.zeros_like(ended),
        )

    def render(self) -> np.ndarray:
        return _picture_of_text(self._last_position or str(self._states[0]))

    def state_dict(self) -> dict[str, Any]:
        histories = [state.history() for state in self._states]
        return {
            "seed": self._seed,
            "steps": self._steps,
            "lengths": np.array(list(map(len, histories))),
            "moves": np.array([move for history in histories for move in history], np.int64),
            "paid": self._returns_so_far.copy(),
        }

    def load_state_dict(self, state: dict[str, Any], heartbeat: Callable[[], None] = lambda: None) -> bool:
        self._seed = state["seed"]
        self._steps = state["steps"]
        self._returns_so_far = state["paid"].copy()
        self._states = [self._game.new_initial_state() for _ in range(self.num_envs)]
        histories = np.split(state["moves"], np.cumsum(state["lengths"])[:-1])
        for position, history in zip(self._states, histories, strict=True):
            heartbeat()
            for move in history.tolist():
                # A saved move that is now illegal means that the checkpoint is from an OpenSpiel with
                # different rules.
                if move not in position.legal_actions():
                    self._restart_all()
                    return False
                position.apply_action(move)
        self._read_observations()
        return True

    def close(self) -> None:
        pass

    def _chance_generator(self) -> np.random.Generator:
        """Return the generator for this step's chance moves."""
        return np.random.default_rng([self._seed, self._steps])

    def _restart_all(self) -> None:
        rng = self._chance_generator()
        self._states = [self._new_game(rng) for _ in range(self.num_envs)]
        # Each player's total reward so far in each running game.
        self._returns_so_far = np.zeros((self.num_envs, len(self.seats)))
        self._read_observations()

    def _new_game(self, rng: np.random.Generator) -> Any:
        while True:  # Start again if chance alone ends the new game, as when a blackjack player is dealt 21.
            state = self._game.new_initial_state()
            _apply_chance_moves(state, rng)
            if not state.is_terminal():
                return state

    def _read_observations(self) -> None:
        """Read each game's observation, player to move and legal actions."""
        seats = [state.current_player() for state in self._states]
        self._observations = np.zeros((self.num_envs, self._view.size), np.float32)
        for state, seat, row in zip(self._states, seats, self._observations, strict=True):
            self._view.write(state, seat, row)
        self._to_move = np.array(seats)
        self._legal = np.array([state.legal_actions_mask() for state in self._states], bool)


def load_game(name: str, options: Mapping[str, Any]) -> Any:
    """Load an OpenSpiel game. A game of simultaneous moves is converted to a turn-based one.

    `name` may include parameters, as in kuhn_poker(players=3). Alternatively, `options` holds them.
    """
    if not installed("pyspiel"):
        raise InputError(f"{PREFIX}{name} needs OpenSpiel. {install_hint('games')}")
    import pyspiel

    short_name = name.partition("(")[0]
    known = pyspiel.registered_names()
    if short_name not in known:
        raise InputError(
            f"OpenSpiel has no game {short_name!r:.60}.{did_you_mean(short_name, known)} "
            "pyspiel.registered_names() lists its games."
        )
    if options and name != short_name:
        raise InputError(
            f"Give the parameters of {short_name} in its name or in env_kwargs, and not in both."
        )
    try:
        game = pyspiel.load_game(name, dict(options)) if options else pyspiel.load_game(name)
    except (pyspiel.SpielError, TypeError, ValueError, IndexError) as error:
        why = str(error).partition("\n")[0].rstrip(".")
        raise InputError(f"OpenSpiel cannot make {name}: {why:.300}. Correct its parameters.") from None
    kind = game.get_type()
    obstacles = {
        "is a mean-field game": kind.dynamics == kind.Dynamics.MEAN_FIELD,
        "draws its own random numbers, so that no run could be repeated or resumed": (
            kind.chance_mode == kind.ChanceMode.SAMPLED_STOCHASTIC
        ),
        "gives its players no observation as numbers": not (
            kind.provides_information_state_tensor or kind.provides_observation_tensor
        ),
    }
    if obstacle := next((words for words, holds in obstacles.items() if holds), None):
        raise InputError(f"OpenSpiel's {short_name} {obstacle}. Choose another game.")
    return pyspiel.convert_to_turn_based(game) if kind.dynamics == kind.Dynamics.SIMULTANEOUS else game


def _apply_chance_moves(state: Any, rng: np.random.Generator) -> None:
    """Sample and apply chance moves until a player is to move or the game is over."""
    while state.is_chance_node():
        left = rng.random()
        for outcome, probability in state.chance_outcomes():  # noqa: B007 (used after the loop)
            left -= probability
            if left < 0:
                break
        state.apply_action(outcome)


def _picture_of_text(text: str) -> np.ndarray:
    """Draw a position, which OpenSpiel gives only as text.

    Each character gets a cell, so that boards line up.
    """
    if not installed("PIL"):
        raise InputError(f"Filming an OpenSpiel game needs Pillow. {install_hint('games')}")
    from PIL import Image, ImageDraw, ImageFont

    lines = text.expandtabs().splitlines() or [""]
    columns = max(map(len, lines))
    cell = max(4, PICTURE_SIDE // (max(columns, len(lines), 4) + 2))
    left = (PICTURE_SIDE - cell * (columns - 1)) // 2
    top = (PICTURE_SIDE - cell * (len(lines) - 1)) // 2
    font = ImageFont.load_default(cell)
    picture = Image.new("RGB", (PICTURE_SIDE, PICTURE_SIDE), "white")
    pen = ImageDraw.Draw(picture)
    for row, line in enumerate(lines):
        for column, character in enumerate(line):
            pen.text((left + cell * column, top + cell * row), character, "black", font, anchor="mm")
    return np.asarray(picture)
