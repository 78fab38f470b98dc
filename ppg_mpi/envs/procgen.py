"""Procgen as a VecEnv, with saved states and replay."""

import struct
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any, cast

import numpy as np

from ppg_mpi.envs.actions import ActionSpec
from ppg_mpi.envs.games import LEVEL_COUNT
from ppg_mpi.envs.observations import ObservationSpec
from ppg_mpi.envs.procgen_groups import GameGroups, advance_together
from ppg_mpi.envs.procgen_packages import Games
from ppg_mpi.envs.protocol import EpisodeOptions, Step
from ppg_mpi.errors import InputError, SharedError

NUM_ACTIONS = 15
FORCE_RESET = -1
ANY_LEVEL = -1
# Procgen games are stepped in this many groups per thread. With fewer, threads would often sit idle while one
# generates a level.
GROUPS_PER_THREAD = 4
# The binary layout of the level range in a Procgen game's saved state: the first level and the range's end.
LEVEL_RANGE = struct.Struct("<ii")


@dataclass(frozen=True)
class SavedState:
    """One game's state.

    It is compressed only when `bytes()` is called, since most snapshots are never written.
    """

    labelled: bytes

    def __bytes__(self) -> bytes:
        return zlib.compress(self.labelled, 1)


class ProcgenEnvs:
    """A batch of one Procgen game.

    Procgen does not distinguish a time limit from a death, so no step is reported as truncated.

    Args:
        package: The name and version of the Procgen package.
        game: The game's name.
        mode: The distribution mode.
        num_envs: The number of environments.
        seed: The seed from which Procgen draws the levels.
        options: Further arguments for Procgen, such as `num_levels`.
        render: Whether `render` will be called.
    """

    observation_spec = ObservationSpec("image", (64, 64, 3), "uint8")
    action_spec = ActionSpec("discrete", (NUM_ACTIONS,))
    frames_per_second = 15.0
    on_resume = ""
    is_built_in = True

    def __init__(
        self,
        package: tuple[str, str],
        game: str,
        mode: str,
        num_envs: int,
        seed: int,
        options: dict[str, Any],
        render: bool,
    ) -> None:
        self.num_envs = num_envs
        self._all_false = np.zeros(num_envs, bool)
        self._all_true = ~self._all_false
        self._package, version = package
        self._settings = {"env_name": game, "distribution_mode": mode, "rand_seed": seed, **options}
        self._render_mode = "rgb_array" if render else None
        self._games: Games | GameGroups = self._make_games(num_envs)
        # The number of native threads that step the games. With 0, Python calls the library directly.
        self.threads = 0
        self._replayer: Games | GameGroups | None = None
        # Every saved game state starts with this label. The label and zlib's checksum keep another game's
        # state, or damaged bytes, from reaching Procgen's C code.
        self._label = f"{game} {mode}, {self._package} {version}".encode()
        # A cache of the games' serialised states, since the checkpoint and the rollout buffer both ask for
        # them.
        self._saved: list[SavedState] | None = None
        self._options: EpisodeOptions | None = None
        # For each game, the levels that `episode_options` chose since the last call of `with_choices`.
        self._chosen: list[list[int]] = [[] for _ in range(num_envs)]
        self._level_maker: tuple[Games, int] | None = None

    def use_threads(self, threads: int, frames: np.ndarray | None = None) -> None:
        """Step and replay on the native library's threads from now on. The results do not change.

        Args:
            threads: The number of threads.
            frames: A uint8 (N, 64, 64, 3) buffer for the observations, or None to allocate one.
        """
        # Copy each game's state from the single batch into the per-thread groups. Procgen seeds a batch from
        # one generator, so fresh groups would play different levels.
        whole = self._games
        states = list(map(whole.get_state, range(self.num_envs)))
        # Free the old batch of games first, so that the per-thread groups can reuse its memory.
        whole.close()
        parts = np.array_split(range(self.num_envs), min(self.num_envs, GROUPS_PER_THREAD * threads))
        self._games = GameGroups([self._make_games(len(part)) for part in parts], threads, frames)
        self.threads = threads
        for index, state in enumerate(states):
            self._games.set_state(index, state)

    def choose_episodes(self, options: EpisodeOptions) -> None:
        self._options = options
        self._saved = None
        for index in range(self.num_envs):
            self._begin_level(self._games, index, self._choose_level())

    def observe(self) -> np.ndarray:
        return self._games.frames

    def step(self, action: np.ndarray) -> Step:
        self._games.actions[:] = _checked(action, (self.num_envs,))
        self._games.advance()
        return self._after_a_step()

    @staticmethod
    def step_together(batches: Sequence["ProcgenEnvs"], actions: Sequence[np.ndarray]) -> list[Step]:
        """Step several batches in one native loop. `use_threads` must have been called on each."""
        for envs, action in zip(batches, actions, strict=True):
            envs._games.actions[:] = _checked(action, (envs.num_envs,))
        advance_together([cast(GameGroups, envs._games) for envs in batches])
        return [envs._after_a_step() for envs in batches]

    def _after_a_step(self) -> Step:
        games = self._games
        self._saved = None
        terminated = games.ended.astype(bool)
        # Read the finished games' infos now, because choosing their next levels overwrites the infos.
        infos = {index: games.info(index) for index in terminated.nonzero()[0].tolist()}
        step = Step(
            reward=games.rewards.copy(),
            terminated=terminated,
            truncated=self._all_false,
            real=self._all_true,
            info_of=lambda index: infos.get(index) or games.info(index),
        )
        for index in infos if self._options else ():
            self._chosen[index].append(level := self._choose_level())
            self._begin_level(games, index, level)
        return step

    def render(self) -> np.ndarray:
        return self._games.picture()

    def save_states(self) -> list[bytes]:
        return list(map(bytes, self.state_dict()["states"]))

    def with_choices(self, states: list[bytes]) -> list[bytes]:
        chosen = self._chosen
        self._chosen = [[] for _ in states]
        return [
            state + np.array(levels, "<i4").tobytes() for state, levels in zip(states, chosen, strict=True)
        ]

    def replay(self, states: list[bytes], actions: np.ndarray, heartbeat: Callable[[], None]) -> np.ndarray:
        actions = _checked(actions, (len(states), *np.shape(actions)[-1:]))
        # Each thread replays all its trajectories on one game instance, which keeps the sprites in the CPU
        # cache.
        lanes = max(1, self.threads)
        if self._replayer is None:
            games = [Games(self._package, 1, **self._settings) for _ in range(lanes)]
            self._replayer = GameGroups(games, lanes) if lanes > 1 else games[0]
        frames = np.empty((*actions.shape, *self.observation_spec.shape), np.uint8)
        for first in range(0, len(states), lanes):
            rows = slice(first, first + lanes)
            self._replay_side_by_side(self._replayer, states[rows], actions[rows], frames[rows])
            heartbeat()
        return frames

    def _replay_side_by_side(
        self, games: Games | GameGroups, states: list[bytes], actions: np.ndarray, frames: np.ndarray
    ) -> None:
        count = len(states)
        advance = partial(games.advance, count) if isinstance(games, GameGroups) else games.advance
        # (game index, levels) for each replayed trajectory whose later levels were chosen by an extension.
        choosing = []
        for lane, state in enumerate(states):
            start, levels = self._unpack(state)
            games.set_state(lane, start)
            if levels:
                choosing.append((lane, levels))
        taken = games.actions[:count]
        shown = games.frames[:count]
        frames[:, :1] = shown[:, None]
        for time, action in enumerate(actions.T[:-1], 1):
            taken[:] = action
            advance()
            for lane, levels in choosing:
                if levels and games.ended[lane]:
                    self._begin_level(games, lane, levels.pop(0))
            frames[:, time] = shown

    def state_dict(self) -> dict[str, Any]:
        if self._saved is None:
            states = map(self._games.get_state, range(self.num_envs))
            self._saved = [SavedState(self._label + b"\n" + state) for state in states]
        return {"states": list(self._saved)}

    def load_state_dict(self, state: dict[str, Any], heartbeat: Callable[[], None] = lambda: None) -> bool:
        self._saved = None
        self._chosen = [[] for _ in self._chosen]
        try:
            states = [self._unpack(packed)[0] for packed in state.get("states", [])]
        except InputError:
            states = []
        if len(states) != self.num_envs:
            self._games.actions[:] = FORCE_RESET
            self._games.advance()
            return False
        for index, one in enumerate(states):
            self._games.set_state(index, one)
        return True

    def close(self) -> None:
        for games in filter(None, (self._games, self._replayer, self._level_maker and self._level_maker[0])):
            games.close()

    def _make_games(self, count: int) -> Games:
        return Games(self._package, count, render_mode=self._render_mode, **self._settings)

    def _choose_level(self) -> int:
        assert self._options is not None
        options = self._options() or {}
        first = self._settings.get("start_level", 0)
        count = self._settings.get("num_levels", LEVEL_COUNT)
        if self._settings["distribution_mode"] == "exploration":
            count = 0  # Procgen's exploration mode has one fixed level, so no level can be chosen.
        level = options.get("level")
        if options and not (len(options) == 1 and isinstance(level, Integral) and 0 <= level - first < count):
            raise SharedError(
                f'For Procgen, episode_options must return None or {{"level": n}}, with one of the run\'s '
                f"{count:,} levels from {first} on. It returned {options!r:.60}."
            )
        return ANY_LEVEL if level is None else int(level)

    def _begin_level(self, games: Games | GameGroups, index: int, level: int) -> None:
        """Restart one game on the given level.

        Procgen has no call for this. A spare game therefore loads this game's state, edited to have a range
        of one level, and is reset. Its new state is then copied back, with the original range.
        """
        if level == ANY_LEVEL:
            return
        if self._level_maker is None:
            marker = 123_456_789
            spare = Games(self._package, 1, **self._settings | {"start_level": marker, "num_levels": 1})
            self._level_maker = spare, spare.get_state(0).index(LEVEL_RANGE.pack(marker, marker + 1))
        spare, start = self._level_maker
        old = games.get_state(index)
        end = start + LEVEL_RANGE.size
        spare.set_state(0, old[:start] + LEVEL_RANGE.pack(level, level + 1) + old[end:])
        spare.actions[0] = FORCE_RESET
        spare.advance()
        new = spare.get_state(0)
        games.set_state(index, new[:start] + old[start:end] + new[end:])

    def _unpack(self, packed: bytes | SavedState) -> tuple[bytes, list[int]]:
        """Return a game's uncompressed state, and the levels that `with_choices` appended to it."""
        reader = zlib.decompressobj()
        try:
            label, _, state = reader.decompress(bytes(packed)).partition(b"\n")
            if not reader.eof:
                raise zlib.error("the compressed state is cut short")
        except zlib.error as error:
            raise InputError(
                f"A saved Procgen state is damaged ({error}). Restore the checkpoint from a backup."
            ) from None
        if label != self._label:
            raise InputError(
                f"A saved Procgen state is from {label[:80].decode(errors='replace')} and cannot be played "
                f"by {self._label.decode()}. Use the game and the package that saved it."
            )
        return state, np.frombuffer(reader.unused_data, "<i4").tolist()


def _checked(action: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Check the actions' shape and range.

    Procgen would accept any integer silently, and reset the game on -1.
    """
    action = np.asarray(action)
    if action.shape != shape or action.dtype.kind not in "iu":
        raise ValueError(
            f"Expected integer actions of shape {shape}, not {action.dtype} {action.shape}. Give Procgen an "
            "integer array of that shape."
        )
    if action.size and (action.min() < 0 or action.max() >= NUM_ACTIONS):
        raise ValueError(
            f"Procgen's actions are 0 to {NUM_ACTIONS - 1}, not {action.min()} to {action.max()}. Keep every "
            "action in that range."
        )
    return action
