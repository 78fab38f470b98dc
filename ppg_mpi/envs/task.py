"""`Task` describes a run's task: it makes the environments, and gives the identity that a resume checks."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple, cast

from ppg_mpi.envs.credentials import revealed
from ppg_mpi.envs.games import LEVEL_COUNT, game_and_mode
from ppg_mpi.envs.identity import INCIDENTAL, Identity, texts_in_all, without_incidentals
from ppg_mpi.envs.imports import import_function
from ppg_mpi.envs.make import FOR_NAMED_TASKS, make_envs
from ppg_mpi.envs.mimic import options as mimic
from ppg_mpi.envs.mimic.sources import checksum_with_includes
from ppg_mpi.envs.mixed import make_mixed
from ppg_mpi.envs.naming import carried_values, name_of
from ppg_mpi.envs.protocol import VecEnv
from ppg_mpi.envs.task_lists import names_in
from ppg_mpi.errors import InputError

UNNAMED = "custom"  # The env_name recorded for a run that was given an environment function and no name.


class Scoring(NamedTuple):
    """The conventions by which a policy is evaluated on a task.

    Attributes:
        deterministic: Whether the policy takes its most likely action instead of sampling.
        score_in_info: The key, in an episode's last info, of its normalised score.
        env_kwargs: Options that override the training options during evaluation.
        count_cases: A function from `env_kwargs` to the number of the task's cases, such as motion clips.
            Evaluation takes the cases in turn.
    """

    deterministic: bool = False
    score_in_info: str | None = None
    env_kwargs: Mapping[str, Any] = {}
    count_cases: Callable[[Mapping[str, Any] | None], int] = lambda env_kwargs: 1

    def cases_in(self, names: Iterable[str]) -> list[str]:
        """Return the info keys that hold the score of a single case. They have the form SCORE/CASE."""
        prefix = f"{self.score_in_info}/"
        return sorted({name for name in names if self.score_in_info and name.startswith(prefix)})


# The mimic task is evaluated as in DeepMimic: without action noise, for 20 s, with the return as a fraction
# of the maximum.
SCORING = {mimic.NAME: Scoring(True, mimic.SCORE, {"episode_seconds": mimic.TEST_SECONDS}, mimic.count_clips)}
# Checksum functions, by task, for input files that include other files, as a robot's XML does.
CHECKSUMS = {mimic.NAME: checksum_with_includes}


@dataclass(frozen=True)
class EnvFunctions:
    """The functions that make a task's environments, when they are passed as Python objects."""

    env_fn: Callable[..., Any] | None = None
    vec_env_fn: Callable[..., Any] | None = None
    eval_env_fn: Callable[[], Any] | None = None

    def check(self) -> None:
        """Raise InputError if a value is not callable, or if both `env_fn` and `vec_env_fn` are given."""
        for name, function in vars(self).items():
            if function is not None and not callable(function):
                example = " num_envs, seed: gymnasium.make_vec" if "vec" in name else ": gymnasium.make"
                raise InputError(
                    f"{name} must be a function, such as lambda{example}(...), not {function!r:.60}."
                )
        if self.env_fn and self.vec_env_fn:
            raise InputError("env_fn and vec_env_fn both make the environments. Give one of them.")

    @property
    def replace_the_name(self) -> bool:
        """Whether a function makes the training environments, in place of `env_name`."""
        return self.env_fn is not None or self.vec_env_fn is not None


@dataclass(frozen=True)
class Task:
    """Everything that is needed to make a run's environments.

    Most fields are the settings of the same name.
    """

    env_name: str
    env_kwargs: Mapping[str, Any] | None = None
    action_mask: bool | None = None
    atari: bool = False
    frame_stack: int | None = None
    distribution_mode: str = "hard"
    num_levels: int = 0
    start_level: int = 0
    # The import path of the function that makes a batch of environments. It is imported only when needed, and
    # a callable in `functions` overrides it.
    vec_env_fn: str | None = None
    functions: EnvFunctions = field(default_factory=EnvFunctions)
    # The torch device passed to a batched simulator's function, if that takes a `device` argument.
    device: str = "cpu"
    with_state: bool = False  # Whether the critic observes a PettingZoo environment's global state.
    env_version: int = 2
    # A callback that validates each new batch of environments. It may raise InputError.
    check: Callable[[VecEnv], None] | None = None
    # If set, the index of the only evaluation case, such as one motion clip, that the environments run.
    case: int | None = None

    @classmethod
    def of(cls, settings: Mapping[str, Any], functions: EnvFunctions | None = None) -> "Task":
        """Build the task that a run's settings describe."""
        own = {name: settings[name] for name in TASK_SETTINGS if name in settings}
        with_state = "state" in (settings.get("critic_obs") or ())
        version = settings.get("env_version", cls.env_version)
        return cls(**own, functions=functions or EnvFunctions(), with_state=with_state, env_version=version)

    @property
    def name(self) -> str:
        """The name of the user's function, or else `env_name`."""
        function = self.functions.env_fn or self.functions.vec_env_fn
        return name_of(function) if function else self.vec_env_fn or self.env_name

    @property
    def given_as(self) -> str:
        """The setting through which the task was given: "env_fn", "vec_env_fn" or "env_name"."""
        if self.functions.env_fn:
            return "env_fn"
        return "vec_env_fn" if self.functions.vec_env_fn or self.vec_env_fn else "env_name"

    @property
    def parts(self) -> list["Task"]:
        """The individual tasks, if `env_name` lists several. The list is empty for a single task."""
        names = names_in(self.env_name) if self.given_as == "env_name" else []
        return [replace(self, env_name=name) for name in names] if len(names) > 1 else []

    @property
    def is_batched(self) -> bool:
        """Whether the task is a vector environment, of which one may take as long to make as thousands."""
        return self.given_as == "vec_env_fn"

    @property
    def procgen(self) -> tuple[str, str] | None:
        """The Procgen game and its distribution mode, or None for any other task."""
        return game_and_mode(self.name, self.distribution_mode)

    @property
    def has_unseen_levels(self) -> bool:
        """Whether the task is Procgen with a limited set of levels, so that others remain for testing."""
        return all(part.procgen for part in self.parts or [self]) and 0 < self.num_levels < LEVEL_COUNT

    @property
    def scoring(self) -> Scoring:
        """The conventions by which a policy is evaluated on this task."""
        return SCORING.get(self.name, Scoring())

    def make(self, num_envs: int, seed: int, render: bool = False) -> VecEnv:
        """Make `num_envs` environments. With `render`, the first of them can draw pictures."""
        if parts := {part.name: part for part in self.parts}:
            return make_mixed(
                list(parts),
                lambda name, count, own_seed: parts[name].make(count, own_seed, render),
                num_envs,
                seed,
            )
        options = {name: getattr(self, name) for name in TASK_SETTINGS if name != "env_name"}
        options["env_kwargs"] = revealed(self.env_kwargs)
        options |= {"env_fn": self.functions.env_fn, "vec_env_fn": self.functions.vec_env_fn}
        if self.vec_env_fn and not self.functions.replace_the_name:
            options["vec_env_fn"] = import_function("vec_env_fn", self.vec_env_fn)
        envs = make_envs(
            self.env_name,
            num_envs,
            seed,
            render=render,
            device=self.device,
            with_state=self.with_state,
            env_version=self.env_version,
            **options,
        )
        if self.case is not None:
            cast(Any, envs).play_only(self.case)
        try:
            if self.check:
                self.check(envs)
        except InputError:
            envs.close()
            raise
        return envs

    def for_evaluation(self) -> "Task":
        """Return the task to evaluate on: that of `eval_env_fn`, or this one with its evaluation options."""
        if function := self.functions.eval_env_fn:
            return Task(
                UNNAMED,
                action_mask=self.action_mask,
                frame_stack=self.frame_stack,
                functions=EnvFunctions(function),
                with_state=self.with_state,
                env_version=self.env_version,
            )
        return replace(self, env_kwargs={**(self.env_kwargs or {}), **self.scoring.env_kwargs})

    def identity(self) -> Identity:
        """Return the task's identity. This reads the task's files, but makes no environment.

        The identity's `makes` field is therefore empty; `describe` fills it in.
        """
        function = self.functions.env_fn or self.functions.vec_env_fn
        given_as = self.given_as
        carried = {f"{given_as}.{k}": v for k, v in carried_values(function).items() if k not in INCIDENTAL}
        identity = Identity(
            self.name, given_as, self._arguments(given_as != "env_name") | carried
        ).with_files()
        if checksum := CHECKSUMS.get(self.name):
            paths = dict(texts_in_all(identity.arguments))
            return replace(identity, files={place: checksum(paths[place]) for place in identity.files})
        return identity

    def describe(self, envs: VecEnv, identity: Identity) -> Identity:
        """Add to `identity` a description of the environments that the user's code has made.

        The name of a user's function alone does not determine what the function returns.
        """
        description = getattr(envs, "description", "") if ":" in self.name else ""
        return replace(identity, makes=without_incidentals(description, identity.arguments))

    def _arguments(self, of_function: bool) -> dict[str, Any]:
        defaults: dict[str, Any] = {"action_mask": None, "frame_stack": None}
        if not of_function:
            defaults |= FOR_NAMED_TASKS
        changed = {name: value for name in defaults if (value := getattr(self, name)) != defaults[name]}
        # With env_version=1, action_mask=None and action_mask=False both mean no mask, so neither is
        # recorded.
        if self.env_version == 1 and not self.action_mask:
            changed.pop("action_mask", None)
        return changed | {f"env_kwargs.{name}": value for name, value in (self.env_kwargs or {}).items()}


TASK_SETTINGS = tuple(
    item.name
    for item in fields(Task)
    if item.name not in ("functions", "device", "with_state", "env_version", "check", "case")
)


def stored_identity(settings: Mapping[str, Any], stored: Identity) -> Identity:
    """Return the identity of a stored run's task.

    Where the run's settings and its stored identity disagree, the settings win, because the environments are
    made from the settings.
    """
    task = Task.of(settings)
    if task.vec_env_fn:
        stored = replace(stored, maker=task.vec_env_fn, given_as="vec_env_fn")
    carried = {
        name: value for name, value in stored.arguments.items() if name.startswith(f"{stored.given_as}.")
    }
    maker = stored.maker if stored.is_function else task.env_name
    return replace(stored, maker=maker, arguments=task._arguments(stored.is_function) | carried)


def checks_its_options(maker: str) -> bool:
    """Whether only this package reads the task's `env_kwargs`, so that they cannot name code to run."""
    return maker == mimic.NAME


def complete_options(env_name: str, options: dict[str, Any] | None) -> dict[str, Any] | None:
    """Return `env_kwargs` as a run records them. For the mimic task, all defaults are written out."""
    return mimic.in_full(options) if env_name == mimic.NAME else options
