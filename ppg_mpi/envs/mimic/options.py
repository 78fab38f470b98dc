"""The task's `env_kwargs`. This needs no MuJoCo, so that settings are checked before it is imported."""

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from ppg_mpi.envs.mimic.files import is_number
from ppg_mpi.errors import InputError, did_you_mean

NAME = "mimic"
FILES = ("motion", "character", "controller")
POLICY_HZ = 30
TEST_SECONDS = 20.0
SCORE = "normalized_return"  # in the info of an episode's last step
# For a run that was stored before an option existed: the value that describes how it was trained.
BEFORE_IT_EXISTED: dict[str, Any] = {"loop_turns": False, "spare_grounded": False, "check_keys": False}


@dataclass(frozen=True)
class Options:
    motion: str | None = None  # The three files. None is the built-in biped's.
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
        if options.character and not (options.motion and options.controller):
            raise InputError("A character needs its own motion and controller files. Give all three.")
        # Absolute, so that a run can be resumed and evaluated from any folder.
        paths = {name: os.path.abspath(os.path.expanduser(given[name])) for name in FILES if given.get(name)}
        return replace(options, **paths)  # type: ignore[arg-type]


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


_PATH = ("a file's path", lambda value: value is None or (isinstance(value, str | os.PathLike) and value))
_SWITCH = ("true or false", lambda value: isinstance(value, bool))
_RULES: dict[str, tuple[str, Any]] = {
    **dict.fromkeys(FILES, _PATH),
    **dict.fromkeys(("random_start", "torque_limits", "self_collision"), _SWITCH),
    **dict.fromkeys(("spare_grounded", "loop_turns", "check_keys"), _SWITCH),
    "fall_bodies": ("a list of joints' names or IDs", lambda value: value is None or isinstance(value, list)),
    "episode_seconds": _between(0.1, 1000),
    "actions": ("offset or absolute", lambda value: value in ("offset", "absolute")),
    "physics_hz": (
        f"a multiple of {POLICY_HZ}, up to 6000",
        lambda value: type(value) is int and 0 < value <= 6000 and value % POLICY_HZ == 0,
    ),
    "armature": _between(0, 10, or_none=True),
    "friction": _between(0.01, 10),
}
