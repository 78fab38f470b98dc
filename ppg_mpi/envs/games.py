"""Procgen's games, modes and level ranges, and checks of them. A bad value would abort the process in C."""

import re
from collections.abc import Mapping
from numbers import Integral

from ppg_mpi.envs.scores import SCORE_RANGES
from ppg_mpi.errors import InputError, did_you_mean

GAMES = tuple(SCORE_RANGES)
GAMES_BY_MODE = {
    "easy": GAMES,
    "hard": GAMES,
    "extreme": ("chaser", "dodgeball", "leaper", "starpilot"),
    "memory": ("caveflyer", "dodgeball", "heist", "jumper", "maze", "miner"),
    "exploration": ("caveflyer", "climber", "coinrun", "heist", "jumper", "leaper", "maze", "ninja"),
}
OPTIONS = (
    "center_agent",
    "paint_vel_info",
    "restrict_themes",
    "use_backgrounds",
    "use_monochrome_assets",
    "use_sequential_levels",
)
# The number of Procgen levels. They are numbered from 0, and start_level + num_levels must fit an int32.
LEVEL_COUNT = 2**31 - 1


def game_and_mode(name: str, distribution_mode: str) -> tuple[str, str] | None:
    """Return the Procgen game and mode that a name stands for, or None for any other task.

    envpool's task names include the mode, which then takes the place of `distribution_mode`.
    """
    if name.lower() in GAMES:
        return name.lower(), distribution_mode
    task = re.fullmatch(r"envpool:([A-Z][a-z]+)([A-Z][a-z]+)-v0", name)
    if task and task[1].lower() in GAMES and task[2].lower() in GAMES_BY_MODE:
        return task[1].lower(), task[2].lower()
    return None


def is_procgen(name: str) -> bool:
    """Whether the name is a Procgen game or a Procgen task of envpool, and so takes the level settings."""
    return game_and_mode(name, "hard") is not None


def check_procgen_settings(name: str, distribution_mode: str, num_levels: int, start_level: int) -> None:
    """Raise InputError unless the task supports this distribution mode and these levels."""
    task = game_and_mode(name, distribution_mode)
    if task is None:
        if (distribution_mode, num_levels, start_level) != ("hard", 0, 0):
            raise InputError(
                f"distribution_mode, num_levels and start_level are for Procgen games, and {name} is not one."
                + (did_you_mean(name, GAMES) or " Leave them out.")
            )
        return
    game, mode = task
    if distribution_mode not in GAMES_BY_MODE:
        raise InputError(
            f"distribution_mode must be one of {', '.join(GAMES_BY_MODE)}, not {distribution_mode!r}."
            + did_you_mean(str(distribution_mode), GAMES_BY_MODE)
        )
    if distribution_mode not in (mode, "hard"):
        raise InputError(
            f"The Procgen task {name} plays in {mode} mode. Leave out distribution_mode={distribution_mode}."
        )
    if game not in GAMES_BY_MODE[mode]:
        modes = ", ".join(other for other, games in GAMES_BY_MODE.items() if game in games)
        raise InputError(
            f"The Procgen game {game} has no {mode} mode. Set distribution_mode to one of {modes}."
        )
    for setting, value in ("num_levels", num_levels), ("start_level", start_level):
        if not isinstance(value, Integral) or value < 0:
            raise InputError(f"{setting} must be a whole number, 0 or more, not {value!r}.")
    if int(start_level) + int(num_levels) > LEVEL_COUNT:
        raise InputError(f"start_level + num_levels must be at most {LEVEL_COUNT:,}. Lower one of them.")
    if mode == "exploration" and (num_levels or start_level):
        raise InputError(
            "Procgen's exploration mode plays one fixed level. Leave out num_levels and start_level."
        )
    if start_level and not num_levels:
        raise InputError(
            f"Procgen would ignore start_level={start_level}, because num_levels=0 means all levels. "
            "Set num_levels too, or leave out start_level."
        )


def check_procgen_options(options: Mapping[str, object]) -> None:
    """Raise InputError unless Procgen supports these `env_kwargs`."""
    for name, value in options.items():
        if name in ("distribution_mode", "num_levels", "start_level"):
            raise InputError(f"{name} is a setting of its own. Move it out of env_kwargs.")
        if name == "use_generated_assets":
            raise InputError(
                "Procgen cannot save its state with use_generated_assets. Leave that out of env_kwargs."
            )
        if name not in OPTIONS:
            raise InputError(
                f"Procgen's env_kwargs are {', '.join(OPTIONS)}; not "
                f"{name!r:.60}.{did_you_mean(name, OPTIONS)}"
            )
        if not isinstance(value, bool):
            raise InputError(f"Procgen's {name} must be true or false, not {value!r:.60}.")
