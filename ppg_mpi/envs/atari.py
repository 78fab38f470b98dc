"""Atari's standard preprocessing, from Gymnasium's wrappers, with resets that do not reload the ROM."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ppg_mpi.envs.imports import import_quietly
from ppg_mpi.envs.layers import layers_of
from ppg_mpi.errors import InputError, install_hint

ATARI_FRAMES = 4  # How many Atari frames an observation stacks, unless the frame_stack setting is given.
# Turn off the emulator's frame skip, because the AtariPreprocessing wrapper skips frames itself.
ATARI_OPTIONS: dict[str, Any] = {"frameskip": 1}


def require(module: str) -> None:
    """Import a module that Atari needs, or raise InputError with the command that installs it."""
    try:
        library = import_quietly(module)
    except ImportError as error:
        raise InputError(f"Atari needs {module} ({error}). {install_hint('atari')}") from None
    if module == "ale_py":
        # Log only errors, or the Atari emulator would print a banner for each environment.
        library.ALEInterface.setLoggerMode(library.LoggerMode.Error)


def _check_options(game: Any, stickiness: float) -> None:
    """Raise InputError for ALE options that the preprocessing cannot work with."""
    if game._frameskip != 1:
        raise InputError(
            f"atari=true skips 4 frames itself, so frameskip={game._frameskip} would skip them twice. Leave "
            "that out of env_kwargs, or set atari=false."
        )
    if game.sound_obs or len(game.observation_space.shape) == 1:
        option = "sound_obs" if game.sound_obs else "obs_type=ram"
        raise InputError(
            f"atari=true preprocesses the screen alone, and cannot do so with {option}. Leave that out of "
            "env_kwargs, or set atari=false."
        )
    if not 0 <= stickiness < 1:
        raise InputError(
            f"repeat_action_probability must be at least 0 and below 1, not {stickiness:g}. Correct it in "
            "env_kwargs."
        )


def is_bare_atari(env: Any) -> bool:
    """Whether `env` is an Atari game whose observations are the emulator's own, without preprocessing."""
    game = getattr(env, "unwrapped", env)
    return hasattr(game, "ale") and env.observation_space is game.observation_space


def _is_plain_game(env: Any) -> bool:
    """Whether `env` is ALE's own class with discrete actions, in no wrapper that could change a step."""
    from ale_py.env import AtariEnv
    from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker

    *wrappers, game = layers_of(env)
    only_checked = all(type(wrapper) in (OrderEnforcing, PassiveEnvChecker) for wrapper in wrappers)
    return only_checked and type(game) is AtariEnv and not game.continuous


def with_preprocessing(make: Callable[[], Any]) -> Callable[[], Any]:
    """Wrap a function that makes an Atari game, so that the game gets sticky actions and preprocessing."""
    import gymnasium
    from gymnasium import wrappers

    class QuickReset(gymnasium.Wrapper):
        """Starts each episode from a snapshot of the emulator, with randomness from the episode's seed.

        ALE's own seeded reset would load the ROM again, only to seed its sticky actions. Gymnasium's
        StickyAction wrapper provides those instead.
        """

        _skips_observations = False

        def __init__(self, env: Any) -> None:
            super().__init__(env)
            self._game = env.unwrapped
            self._game.ale.setFloat("repeat_action_probability", 0.0)
            self._game.reset(seed=0)
            self._loaded = self._game.ale.cloneState(include_rng=True)
            if _is_plain_game(env):
                self._skips_observations = True

        def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
            if seed is not None:
                self._game.np_random, _ = gymnasium.utils.seeding.np_random(seed)
                self._game.ale.restoreState(self._loaded)
            return self.env.reset(options=options)

        def step(self, action: Any) -> Any:
            if self._skips_observations:
                # AtariPreprocessing discards each step's observation, and reads the frames that it needs from
                # ALE. Making no observation saves a fifth of a step's time.
                game = self._game
                reward = float(game.ale.act(game._action_set[action]))
                terminated = game.ale.game_over(with_truncation=False)
                return None, reward, terminated, game.ale.game_truncated(), game._get_info()
            # AtariPreprocessing begins episodes with no-ops, sent as the Discrete action 0. A game with
            # continuous actions needs a vector of zeros instead.
            if isinstance(self.action_space, gymnasium.spaces.Box) and np.ndim(action) == 0:
                action = np.zeros(self.action_space.shape, np.float32)
            return self.env.step(action)

    def make_wrapped() -> Any:
        require("cv2")
        env = make()
        if not hasattr(env.unwrapped, "ale"):
            raise InputError(
                f"atari=true needs a game such as ALE/Pong-v5, not {env.unwrapped}. Name one, or set "
                "atari=false."
            )
        stickiness = env.unwrapped.ale.getFloat("repeat_action_probability")
        _check_options(env.unwrapped, stickiness)
        env = wrappers.StickyAction(QuickReset(env), stickiness)
        env.metadata = env.metadata | {"render_fps": 15}
        return wrappers.AtariPreprocessing(env)

    return make_wrapped
