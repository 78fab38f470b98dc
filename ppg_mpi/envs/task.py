"""The one description of a task: it makes environments, says what they can do, and gives its identity."""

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

UNNAMED = "custom"  # The env_name of a run that was given only a function.


class Scoring(NamedTuple):
    """How a task's own field evaluates a policy."""

    deterministic: bool = False
    score_in_info: str | None = None  # the entry of an episode's last info that is its normalised score
    env_kwargs: Mapping[str, Any] = {}
    count_cases: Callable[[Mapping[str, Any] | None], int] = lambda env_kwargs: 1  # They are played in turn.

    def cases_in(self, names: Iterable[str]) -> list[str]:
        """Those entries of an info that give the score in one case of the task, as SCORE/CASE."""
        prefix = f"{self.score_in_info}/"
        return sorted({name for name in names if self.score_in_info and name.startswith(prefix)})


# DeepMimic plays without noise, for 20 s, and reports the return as a share of the highest possible.
SCORING = {mimic.NAME: Scoring(True, mimic.SCORE, {"episode_seconds": mimic.TEST_SECONDS}, mimic.count_clips)}
CHECKSUMS = {mimic.NAME: checksum_with_includes}  # for a task whose files name further files


@dataclass(frozen=True)
class EnvFunctions:
    """The part of a task that comes as Python objects, where the rest comes as settings."""

    env_fn: Callable[..., Any] | None = None
    vec_env_fn: Callable[..., Any] | None = None
    eval_env_fn: Callable[[], Any] | None = None

    def check(self) -> None:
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
        return self.env_fn is not None or self.vec_env_fn is not None


@dataclass(frozen=True)
class Task:
    env_name: str
    env_kwargs: Mapping[str, Any] | None = None
    action_mask: bool | None = None
    atari: bool = False
    frame_stack: int | None = None
    distribution_mode: str = "hard"
    num_levels: int = 0
    start_level: int = 0
    vec_env_fn: str | None = None  # It is imported only to make environments, and `functions` win over it.
    functions: EnvFunctions = field(default_factory=EnvFunctions)
    device: str = "cpu"  # offered to a simulator
    with_state: bool = False  # whether the critic asks for a PettingZoo environment's state
    env_version: int = 2
    check: Callable[[VecEnv], None] | None = None  # is shown the environments that `make` makes
    case: int | None = None  # the only one that they play; see `Scoring`

    @classmethod
    def of(cls, settings: Mapping[str, Any], functions: EnvFunctions | None = None) -> "Task":
        own = {name: settings[name] for name in TASK_SETTINGS if name in settings}
        with_state = "state" in (settings.get("critic_obs") or ())
        version = settings.get("env_version", cls.env_version)
        return cls(**own, functions=functions or EnvFunctions(), with_state=with_state, env_version=version)

    @property
    def name(self) -> str:
        function = self.functions.env_fn or self.functions.vec_env_fn
        return name_of(function) if function else self.vec_env_fn or self.env_name

    @property
    def given_as(self) -> str:
        if self.functions.env_fn:
            return "env_fn"
        return "vec_env_fn" if self.functions.vec_env_fn or self.vec_env_fn else "env_name"

    @property
    def parts(self) -> list["Task"]:
        """The tasks of a list. It is empty for a single task."""
        names = names_in(self.env_name) if self.given_as == "env_name" else []
        return [replace(self, env_name=name) for name in names] if len(names) > 1 else []

    @property
    def is_batched(self) -> bool:
        """Then making one environment may take as long as making thousands."""
        return self.given_as == "vec_env_fn"

    @property
    def procgen(self) -> tuple[str, str] | None:
        """The game and its mode; None for other environments."""
        return game_and_mode(self.name, self.distribution_mode)

    @property
    def has_unseen_levels(self) -> bool:
        return all(part.procgen for part in self.parts or [self]) and 0 < self.num_levels < LEVEL_COUNT

    @property
    def scoring(self) -> Scoring:
        return SCORING.get(self.name, Scoring())

    def make(self, num_envs: int, seed: int, render: bool = False) -> VecEnv:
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
        """It reads the task's files, and makes no environment. `describe` gives its `makes`."""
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
        """`identity` with what the user's code has made, which its name does not settle."""
        description = getattr(envs, "description", "") if ":" in self.name else ""
        return replace(identity, makes=without_incidentals(description, identity.arguments))

    def _arguments(self, of_function: bool) -> dict[str, Any]:
        defaults = {"action_mask": None, "frame_stack": None} | ({} if of_function else FOR_NAMED_TASKS)
        changed = {name: value for name in defaults if (value := getattr(self, name)) != defaults[name]}
        if self.env_version == 1 and not self.action_mask:  # None and false are then the same.
            changed.pop("action_mask", None)
        return changed | {f"env_kwargs.{name}": value for name, value in (self.env_kwargs or {}).items()}


TASK_SETTINGS = tuple(
    item.name
    for item in fields(Task)
    if item.name not in ("functions", "device", "with_state", "env_version", "check", "case")
)


def stored_identity(settings: Mapping[str, Any], stored: Identity) -> Identity:
    """The task of a stored run. Its settings win over its record, since environments are made from them."""
    task = Task.of(settings)
    if task.vec_env_fn:
        stored = replace(stored, maker=task.vec_env_fn, given_as="vec_env_fn")
    carried = {
        name: value for name, value in stored.arguments.items() if name.startswith(f"{stored.given_as}.")
    }
    maker = stored.maker if stored.is_function else task.env_name
    return replace(stored, maker=maker, arguments=task._arguments(stored.is_function) | carried)


def checks_its_options(maker: str) -> bool:
    """Whether its `env_kwargs` go to code of ours, which never imports or unpickles what they name."""
    return maker == mimic.NAME


def complete_options(env_name: str, options: dict[str, Any] | None) -> dict[str, Any] | None:
    """`env_kwargs` as a run records them."""
    return mimic.in_full(options) if env_name == mimic.NAME else options
