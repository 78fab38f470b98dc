"""The mimic task's `env_kwargs`.

This module needs no MuJoCo, so settings are checked before that is imported.
"""

import json
import math
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, inspect

from ppg_mpi.envs.mimic.sources import clips_in, is_robot_file, listed_clips
from ppg_mpi.errors import InputError, did_you_mean

NAME = "mimic"
# The function that makes the mimic task. It is imported by name, because ppg_mpi/envs must not depend on
# ppg_mpi/motion.
MAKER = "ppg_mpi.motion.task:make_characters"
FILES = ("motion", "character", "controller")
DEEPMIMIC_HZ = 30
DEFAULT_FPS = 30
# The mimic task's defaults for physics=simplified and physics=file. A friction of None keeps the robot file's
# own.
SIMPLIFIED_DEFAULTS = {"control_hz": DEEPMIMIC_HZ, "friction": 0.81, "self_collision": False}
FILE_DEFAULTS = {"control_hz": 50, "friction": None, "self_collision": True}
# The default weight of the reward penalty on changes of action, when a robot tracks clips with physics=file.
ROBOT_ACTION_RATE = -0.01
# The default weights of the reward terms in ppg_mpi/motion/locomotion.py.
LOCOMOTION_REWARDS = {
    "alive": 0.3,
    "velocity": 1.5,
    "turning": 1.0,
    "gait": 0.5,
    "tilt": -3.0,
    "sway": -0.03,
    "bounce": -0.3,
    "height": -5.0,
    "slip": -0.2,
    "posture": -1.0,
    "torque": -0.1,
    "action_rate": -0.05,
}
# The mimic task's options that apply only to velocity commands (goal=velocity), and only to following clips.
_FOR_COMMANDS = ("top_speeds", "stance", "guide", "terrain")
_FOR_CLIPS: tuple[str, ...] = (
    "motion",
    "controller",
    "fps",
    "quaternion",
    "loop",
    "loop_turns",
    "check_keys",
    "actions",
    "style",
    "error_limit",
    "retry_share",
)
# The lowest default simulation rates, for physics=simplified and physics=file. physics_hz defaults to the
# smallest multiple of control_hz that reaches them.
LEAST_SIMPLIFIED_HZ = 120
LEAST_FILE_HZ = 200
TEST_SECONDS = 20.0
SCORE = "normalized_return"  # The key of the normalised score in the info of an episode's last step.

# A type's `description` completes the error message "The mimic task's OPTION must be ...".
FilePath = Annotated[str, Meta(min_length=1, description="a file's path")]
FilePaths = Annotated[list[FilePath], Meta(min_length=1, description="a list of paths")]
Joints = Annotated[list[int | str], Meta(description="a list of joints' names or IDs")]
PhysicsRate = Annotated[int, Meta(gt=0, le=6000, description="a multiple of control_hz, up to 6000")]
ControlRate = Annotated[int, Meta(ge=10, le=1000, description="a whole number from 10 to 1000")]
Rate = Annotated[float, Meta(ge=1, le=10_000)]
Rates = Annotated[dict[str, Rate], Meta(description="a table of those by files' names or patterns")]
Order = Literal["wxyz", "xyzw"]
Orders = Annotated[dict[str, Order], Meta(description="a table of those by files' names or patterns")]
Weights = Annotated[
    dict[str, Annotated[float, Meta(ge=-1e6, le=1e6)]],
    Meta(description='a table of weights by the names of terms, such as {"action_rate": -0.05}'),
]
Speed = Annotated[float, Meta(ge=0, le=20)]
Speeds = Annotated[
    tuple[Speed, Speed, Speed], Meta(description="three numbers from 0 to 20: forward, sideways and turning")
]
Angles = Annotated[
    dict[str, float],
    Meta(description='a table of radians by joints\' names or patterns, such as {"*knee*": 0.6}'),
]
Gain = Annotated[float, Meta(ge=0, le=1e9)]
Gains = Annotated[
    dict[str, tuple[Gain, Gain]],
    Meta(
        description="a table of Kp and Kd by joints' names or patterns, "
        'such as {"*": [40, 2], "*knee*": [100, 5]}'
    ),
]


@dataclass(frozen=True)
class Options:
    """The mimic task's options, which the manual describes one by one.

    The defaults here are those for DeepMimic's characters. `read` replaces some of them for a robot.
    """

    # If motion, character or controller is None, the built-in biped's is used.
    motion: FilePath | FilePaths | None = None
    character: FilePath | None = None
    controller: FilePath | None = None
    fall_bodies: Joints | None = None
    spare_grounded: bool = True
    loop_turns: bool = True
    check_keys: bool = True
    episode_seconds: Annotated[float, Meta(ge=0.1, le=1000)] = 4.0
    random_start: bool = True
    actions: Literal["offset", "absolute"] = "offset"
    # The `physics` option is only for robots (MJCF or URDF files), not for DeepMimic characters.
    physics: Literal["file", "simplified"] | None = None
    control_hz: ControlRate = DEEPMIMIC_HZ
    physics_hz: PhysicsRate = LEAST_SIMPLIFIED_HZ
    torque_limits: bool = True
    # The joints' added rotor inertia. None derives it from a character's mass, or keeps a robot's own.
    armature: Annotated[float, Meta(ge=0, le=10)] | None = None
    friction: Annotated[float, Meta(ge=0.01, le=10)] | None = 0.81
    self_collision: bool = False
    fps: Rate | Rates = DEFAULT_FPS  # fps, quaternion and loop describe a robot's CSV clip.
    # The order of a quaternion's components in a CSV clip. None detects it from the clip.
    quaternion: Order | Orders | None = None
    loop: bool = False
    gains: Gains | None = None
    # Weights by reward term. `Options.read` fills in the defaults of the terms that are left out.
    rewards: Weights | None = None
    observation: Literal["state", "sensors"] = "state"
    error_limit: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    retry_share: Annotated[float, Meta(ge=0, le=1)] = 0.0
    randomize: bool | Annotated[float, Meta(ge=0, le=2)] = 0.0
    goal: Literal["none", "heading", "target", "velocity"] = "none"
    # The options top_speeds, stance, guide and terrain apply only with goal=velocity.
    top_speeds: Speeds = (1.0, 0.5, 1.0)
    stance: Angles | None = None
    guide: bool = True
    terrain: Annotated[float, Meta(ge=0, le=0.5)] = 0.0
    style: Literal["track", "amp"] = "track"
    # Whether the observation also holds the data for AMP (adversarial motion priors), for a critic to read.
    observe_style: bool = False

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> "Options":
        """Check a user's `env_kwargs`, fill in the defaults, and make the paths absolute."""
        types = {item.name: item.type for item in fields(cls)}
        for name, value in given.items():
            if name not in types:
                hint = did_you_mean(name, types) or f" It has {', '.join(types)}."
                raise InputError(f"The mimic task has no option {name!r:.60}.{hint}")
            try:
                # Validate the option's value after a round trip through JSON, since that is how a run stores
                # it.
                msgspec.convert(json.loads(json.dumps(value, default=os.fspath)), types[name])
            except (ValueError, TypeError):
                wanted = _in_words(inspect.type_info(types[name]))
                raise InputError(f"The mimic task's {name} must be {wanted}, not {value!r:.60}.") from None
        # Keep the options as given and not as msgspec converted them, because the run records the given
        # values.
        defaults = _defaults_for(given)
        options = cls(**{**defaults, **given, "physics": defaults["physics"]})
        if options.physics_hz % options.control_hz:
            raise InputError(
                f"The mimic task's physics_hz must be a multiple of {options.control_hz}, its control_hz, "
                f"not {options.physics_hz}. Change one."
            )
        if options.physics != "file" and options.friction is None:
            raise InputError(
                "friction is None, but only physics=file takes the friction from the robot's file. Give "
                "friction a number."
            )
        _check_the_goal(options)
        if options.physics and options.goal != "velocity" and not is_robot_file(options.character):
            raise InputError(
                "The option physics is a choice for robots. Give an MJCF or URDF file as character, or leave "
                "physics out."
            )
        if options.style == "amp" and (
            options.goal == "none" or options.actions != "offset" or options.error_limit
        ):
            raise InputError(
                "style=amp follows a goal, and no reference clip. Set goal to heading or target, and leave "
                "out actions and error_limit."
            )
        if options.observe_style and options.style != "amp":
            raise InputError(
                "observe_style adds AMP's data to the observation. Set style=amp, or leave observe_style out."
            )
        if is_robot_file(options.character):
            if options.goal != "velocity" and (options.controller or not options.motion):
                raise InputError(
                    "A robot needs a motion, as a CSV or .npz, and takes no controller file. Its PD gains "
                    "come from the file, or from gains. To walk without a clip, use the preset locomotion."
                )
        elif options.character and not (options.motion and options.controller):
            raise InputError(
                "A character needs its own motion and controller files. Give all three options: character, "
                "motion and controller."
            )
        elif for_csv := [
            name for name in ("fps", "quaternion", "loop") if getattr(options, name) != getattr(cls, name)
        ]:
            raise InputError(
                f"The option {for_csv[0]} describes a robot's CSV clip, and the character is not a robot. "
                "Give an MJCF file as character, or leave the option out."
            )
        options = replace(options, rewards=_weights(options))
        options = replace(options, **{name: _absolute(given[name]) for name in FILES if given.get(name)})
        # Expand a motion folder into its clip files, so that the run records each clip and a resume notices
        # changes.
        if any(map(os.path.isdir, options.motion_files)):
            for_a_robot = is_robot_file(options.character)
            clips = [clip for path in options.motion_files for clip in clips_in(path, for_a_robot)]
            options = replace(options, motion=clips)
        return options

    @property
    def motion_files(self) -> list[str]:
        """The option `motion` as a list of paths, which is empty for the built-in clip."""
        return [self.motion] if isinstance(self.motion, str) else self.motion or []


def _defaults_for(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the defaults that depend on the character and on its physics."""
    has_commands = given.get("goal") == "velocity"
    physics = given.get("physics") or (
        "file" if has_commands or is_robot_file(given.get("character")) else None
    )
    defaults: dict[str, Any] = FILE_DEFAULTS if physics == "file" else SIMPLIFIED_DEFAULTS
    if has_commands:
        defaults = defaults | {"observation": "sensors"}
    control_hz = given.get("control_hz", defaults["control_hz"])
    least_hz = LEAST_FILE_HZ if physics == "file" else LEAST_SIMPLIFIED_HZ
    return defaults | {"physics": physics, "physics_hz": control_hz * math.ceil(least_hz / control_hz)}


def _check_the_goal(options: Options) -> None:
    has_commands = options.goal == "velocity"
    for name in _FOR_CLIPS if has_commands else _FOR_COMMANDS:
        value = getattr(options, name)
        if (tuple(value) if name == "top_speeds" else value) != getattr(Options, name):
            use = "for following clips, and goal=velocity has none" if has_commands else "for goal=velocity"
            raise InputError(
                f"The option {name} is {use}. Leave it out. The preset for goal=velocity is locomotion."
            )
    if not has_commands:
        return
    if options.character and not is_robot_file(options.character):
        raise InputError("goal=velocity is for robots. Give an MJCF or URDF file as character.")
    if options.physics != "file" or options.observation != "sensors":
        raise InputError(
            "goal=velocity needs physics=file and observation=sensors. Leave those two out, since they are "
            "its defaults."
        )


def _weights(options: Options) -> dict[str, float] | None:
    """Return the reward weights with their defaults, or None if none is given and all defaults are 0."""
    given = options.rewards or {}
    defaults = {"action_rate": ROBOT_ACTION_RATE if options.physics == "file" else 0.0}
    if options.style == "amp":
        defaults = {}
    if options.goal == "velocity":
        defaults = LOCOMOTION_REWARDS
    for name in given.keys() - defaults.keys():
        known = f"only {', '.join(defaults)}" if defaults else "none"
        raise InputError(
            f"The option rewards names {name!r:.40}, and this task has {known} to "
            f"set.{did_you_mean(name, defaults)}"
        )
    if given or any(defaults.values()):
        return defaults | given
    return None


def _absolute(path: Any) -> Any:
    """Make a path or a list of paths absolute, so that a run can be resumed and evaluated from any folder."""
    if isinstance(path, list | tuple):
        return list(map(_absolute, path))
    return os.path.abspath(os.path.expanduser(path))


def in_full(given: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return the options with every default written out.

    A run records them all, because a policy works only under the physics that it was trained with.
    """
    options = Options.read(given or {})
    # top_speeds becomes a list, so that it compares equal to the value read back from JSON.
    return asdict(options) | {"top_speeds": list(options.top_speeds)}


def count_clips(given: Mapping[str, Any] | None) -> int:
    """Return the number of clips in the files that these `env_kwargs` name."""
    return sum(len(listed_clips(path)) for path in Options.read(given or {}).motion_files)


def _in_words(kind: inspect.Type) -> str:
    """Describe the values that an option's type allows, for an error message."""
    match kind:
        case inspect.Metadata(extra_json_schema={"description": words}):
            return words
        case inspect.UnionType(types=types):
            return ", or ".join(_in_words(one) for one in types if one != inspect.NoneType())
        case inspect.LiteralType(values=values):
            return f"one of {', '.join(map(str, values))}"
        case inspect.FloatType(ge=low, le=high):
            return f"a number from {low:g} to {high:g}"
        case inspect.BoolType():
            return "true or false"
    raise TypeError(
        f"The option type {kind} needs a description for error messages. Annotate it with "
        "Meta(description=...)."
    )
