"""Procgen as a VecEnv, with saved states and replay."""

import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from ppg_mpi.envs.actions import ActionSpec
from ppg_mpi.envs.observations import ObservationSpec
from ppg_mpi.envs.procgen_packages import Games
from ppg_mpi.envs.protocol import Step
from ppg_mpi.errors import InputError

NUM_ACTIONS = 15
FORCE_RESET = -1


class ProcgenEnvs:
    """Procgen does not tell a time limit from a death, so no step is reported as timed out."""

    observation_spec = ObservationSpec("image", (64, 64, 3), "uint8")
    action_spec = ActionSpec("discrete", (NUM_ACTIONS,))
    frames_per_second = 15.0
    on_resume = ""
    steps_on_any_thread = True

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
        self._package, version = package
        self._settings = {"env_name": game, "distribution_mode": mode, "rand_seed": seed, **options}
        self._games = Games(
            self._package, num_envs, render_mode="rgb_array" if render else None, **self._settings
        )
        self._replayer: Games | None = None
        # This label on every state, and zlib's checksum, keep foreign or damaged bytes from the C code.
        self._label = f"{game} {mode}, {self._package} {version}".encode()
        self._saved: list[bytes] | None = None  # the checkpoint and the auxiliary store want the same states

    def observe(self) -> np.ndarray:
        return self._games.frames

    def step(self, action: np.ndarray) -> Step:
        games = self._games
        games.actions[:] = _checked(action, (self.num_envs,))
        games.advance()
        self._saved = None
        infos = {index: games.info(index) for index in np.flatnonzero(games.ended).tolist()}
        return Step(games.rewards.copy(), games.ended.astype(bool), {}, infos)

    def render(self) -> np.ndarray:
        return self._games.picture()

    def save_states(self) -> list[bytes]:
        if self._saved is None:
            self._saved = [
                zlib.compress(self._label + b"\n" + state, 1) for state in self._games.get_states()
            ]
        return list(self._saved)

    def replay(self, states: list[bytes], actions: np.ndarray, tick: Callable[[], None]) -> np.ndarray:
        actions = _checked(actions, (len(states), *np.shape(actions)[-1:]))
        if self._replayer is None:
            # One game plays each trajectory in turn: it suits any batch, and its sprites stay in the cache.
            self._replayer = Games(self._package, 1, **self._settings)
        game = self._replayer
        frame = game.frames[0]
        frames = np.empty((*actions.shape, *frame.shape), np.uint8)
        for trajectory, state, played in zip(frames, states, actions.tolist(), strict=True):
            game.set_state(0, self._unpack(state))
            trajectory[:1] = frame
            for time, action in enumerate(played[:-1], 1):
                game.actions[0] = action
                game.advance()
                trajectory[time] = frame
            tick()
        return frames

    def state_dict(self) -> dict[str, Any]:
        return {"states": self.save_states()}

    def load_state_dict(self, state: dict[str, Any], tick: Callable[[], None] = lambda: None) -> bool:
        self._saved = None
        try:
            states = [self._unpack(packed) for packed in state.get("states", [])]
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
        self._games.close()
        if self._replayer is not None:
            self._replayer.close()

    def _unpack(self, packed: bytes) -> bytes:
        try:
            label, _, state = zlib.decompress(packed).partition(b"\n")
        except zlib.error as error:
            raise InputError(f"A saved Procgen state is damaged ({error}).") from None
        if label != self._label:
            raise InputError(
                f"A saved Procgen state is from {label[:80].decode(errors='replace')} and cannot be played "
                f"by {self._label.decode()}. Use the game and the package that saved it."
            )
        return state


def _checked(action: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Procgen takes any integer silently, and resets the game on -1."""
    action = np.asarray(action)
    if action.shape != shape or action.dtype.kind not in "iu":
        raise ValueError(f"Expected integer actions of shape {shape}, not {action.dtype} {action.shape}.")
    if action.size and (action.min() < 0 or action.max() >= NUM_ACTIONS):
        raise ValueError(
            f"Procgen's actions are 0 to {NUM_ACTIONS - 1}, not {action.min()} to {action.max()}."
        )
    return action
