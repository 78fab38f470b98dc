"""The task's `env_kwargs`. This needs no MuJoCo, so that settings are checked before it is imported."""

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from ppg_mpi.errors import InputError, did_you_mean
from ppg_mpi.motion.files import is_number
from ppg_mpi.motion.sources import is_mjcf

NAME = "mimic"
FILES = ("motion", "character", "controller")
POLICY_HZ = 30
TEST_SECONDS = 20.0
SCORE = "normalized_return"  # in the info of an episode's last step


@dataclass(frozen=True)
class Options:
    motion: str | list[str] | None = None  # The three files. None is the built-in biped's.
    character: str | None = None
    controller: str | None = None
    fall_bodies: list[int | str] | None = None
    spare_grounded: bool = True
    loop_turns: bool = True
    check_keys: bool = True
    episode_seconds: float = 4.0
    random_start: bool = True
    actions: str = "offset"
    physics_hz: int = 120
    torque_limits: bool = True
    armature: float | None = None  # None goes by the character's mass.
    friction: float = 0.81
    self_collision: bool = False
    fps: float = 30  # These three describe a robot's CSV.
    quaternion: str | None = None  # None works it out.
    loop: bool = False
    gains: dict[str, list[float]] | None = None
    observation: str = "state"
    error_limit: float | None = None
    retry_share: float = 0.0
    randomize: float = 0.0
    goal: str = "none"
    style: str = "track"

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> "Options":
        known = [item.name for item in fields(cls)]
        for name, value in given.items():
            if name not in known:
                hint = did_you_mean(name, known) or f" It has {', '.join(known)}."
                raise InputError(f"The mimic task has no option {name!r:.60}.{hint}")
            wanted, holds = _RULES[name]
            if not holds(value):
                raise InputError(f"The mimic task's {name} must be {wanted}, not {value!r:.60}.")
        options = cls(**given)
        if options.style == "amp" and (
            options.goal == "none" or options.actions != "offset" or options.error_limit
        ):
            raise InputError(
                "style=amp follows a goal, and no reference. Set goal to heading or target, and leave out "
                "actions and error_limit."
            )
        if is_mjcf(options.character):
            if options.controller or not options.motion:
                raise InputError(
                    "An MJCF character needs a motion, as a CSV, and takes no controller file. Its PD gains "
                    "come from the file, or from gains."
                )
        elif options.character and not (options.motion and options.controller):
            raise InputError("A character needs its own motion and controller files. Give all three.")
        elif for_csv := [
            name for name in ("fps", "quaternion", "loop") if getattr(options, name) != getattr(cls, name)
        ]:
            raise InputError(
                f"{for_csv[0]} describes a robot's CSV. Give an MJCF file as character, or leave it out."
            )
        return replace(options, **{name: _absolute(given[name]) for name in FILES if given.get(name)})


def _absolute(path: Any) -> Any:
    """So that a run can be resumed and evaluated from any folder."""
    return list(map(_absolute, path)) if isinstance(path, list) else os.path.abspath(os.path.expanduser(path))


def in_full(given: Mapping[str, Any] | None) -> dict[str, Any]:
    """With every default written out: a policy works only under the physics that it was trained with."""
    return asdict(Options.read(given or {}))


def _between(low: float, high: float, or_none: bool = False) -> tuple[str, Any]:
    return (
        f"a number from {low:g} to {high:g}",
        lambda value: (
            (or_none and value is None)
            or (is_number(value) and not isinstance(value, bool) and low <= value <= high)
        ),
    )


def _one_of(*words: str | None) -> tuple[str, Any]:
    return " or ".join(filter(None, words)), lambda value: value in words


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike) and bool(value)


def _are_gains(value: Any) -> bool:
    return isinstance(value, dict) and all(
        isinstance(pair, list | tuple) and len(pair) == 2 and all(map(_between(0, 1e9)[1], pair))
        for pair in value.values()
    )


_PATH = ("a file's path", lambda value: value is None or _is_path(value))
_SWITCH = ("true or false", lambda value: isinstance(value, bool))
_RULES: dict[str, tuple[str, Any]] = {
    **dict.fromkeys(("character", "controller"), _PATH),
    "motion": (
        "a file's path, or a list of paths",
        lambda value: _PATH[1](value) or (isinstance(value, list) and value and all(map(_is_path, value))),
    ),
    **dict.fromkeys(("random_start", "torque_limits", "self_collision", "loop"), _SWITCH),
    **dict.fromkeys(("spare_grounded", "loop_turns", "check_keys"), _SWITCH),
    "fall_bodies": ("a list of joints' names or IDs", lambda value: value is None or isinstance(value, list)),
    "episode_seconds": _between(0.1, 1000),
    "actions": _one_of("offset", "absolute"),
    "physics_hz": (
        f"a multiple of {POLICY_HZ}, up to 6000",
        lambda value: type(value) is int and 0 < value <= 6000 and value % POLICY_HZ == 0,
    ),
    "armature": _between(0, 10, or_none=True),
    "friction": _between(0.01, 10),
    "fps": _between(1, 10_000),
    "quaternion": _one_of("wxyz", "xyzw", None),
    "gains": (
        'a table of Kp and Kd by joints\' names or patterns, such as {"*": [40, 2], "*knee*": [100, 5]}',
        lambda value: value is None or _are_gains(value),
    ),
    "observation": _one_of("state", "sensors"),
    "error_limit": _between(0.01, 100, or_none=True),
    "retry_share": _between(0, 1),
    "randomize": ("true, false or a number from 0 to 2", lambda value: is_number(value) and 0 <= value <= 2),
    "goal": _one_of("none", "heading", "target"),
    "style": _one_of("track", "amp"),
}
