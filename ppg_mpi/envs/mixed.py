"""Several tasks as one batch of environments. Each task has a fixed range of the batch's rows."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any, cast

import numpy as np

from ppg_mpi.envs.fit import describe_spaces, same_observations
from ppg_mpi.envs.mimic import options as mimic
from ppg_mpi.envs.procgen import ProcgenEnvs
from ppg_mpi.envs.protocol import EpisodeOptions, Masked, StartsAfresh, Step, TakesOptions, VecEnv, Wrapped
from ppg_mpi.envs.seats import seat_names
from ppg_mpi.envs.wrapper_state import WrapperState
from ppg_mpi.errors import InputError

# A function that makes one task's batch from the task's name, a number of environments and a seed.
MakePart = Callable[[str, int, int], VecEnv]
# Listed tasks' observation spaces are compared as this model_version sees them, since it tells the most
# apart.
STRICTEST_MODEL = 3


def make_mixed(names: Sequence[str], make: MakePart, count: int, seed: int) -> "MixedEnvs":
    """Make `count` environments, divided among the tasks as evenly as possible.

    Each task gets at least one.
    """
    if mimic.NAME in names:
        raise InputError(
            f"{mimic.NAME} cannot be in a list of tasks. Give it several clips in env_kwargs instead, to "
            "train on several motions."
        )
    sizes = map(len, np.array_split(range(max(count, len(names))), len(names)))
    parts: dict[str, VecEnv] = {}
    with ExitStack() as on_failure:
        for name, size, own_seed in zip(names, sizes, _seeds(seed, len(names)), strict=True):
            parts[name] = make(name, size, own_seed)
            on_failure.callback(parts[name].close)
            _require_alike(names[0], name, parts)
        on_failure.pop_all()
    are_procgen = all(isinstance(part, ProcgenEnvs) for part in parts.values())
    return (MixedProcgen if are_procgen else MixedEnvs)(parts, make, seed)


def rows_by_task(envs: VecEnv) -> Mapping[str, slice]:
    """Return each task's range of rows, by name. The result is empty for a batch of a single task."""
    return envs.rows if isinstance(envs, MixedEnvs) else {}


def wrappers_of(task: str, state: WrapperState | None) -> WrapperState | None:
    """Return one task's part of a multi-task run's wrapper state.

    A single-task run's state is returned whole.
    """
    if not (state and state.get("by_task")):
        return state
    prefix = f"{task}: "
    own = {name.removeprefix(prefix): one for name, one in state["layers"].items() if name.startswith(prefix)}
    return {"layers": own, "scaling": None} if own else None


class MixedEnvs:
    """A VecEnv that concatenates the batches of several tasks with equal spaces.

    Args:
        parts: Each task's environments, by the task's name.
        make: A function that makes one task's environments again.
        seed: The seed from which the tasks' seeds were derived.
    """

    def __init__(self, parts: dict[str, VecEnv], make: MakePart, seed: int) -> None:
        self.parts = parts
        self._make = make
        self._seed = seed
        self._options: EpisodeOptions | None = None
        self.rows: dict[str, slice] = {}
        self.num_envs = 0
        for name, part in parts.items():
            self.rows[name] = slice(self.num_envs, self.num_envs + part.num_envs)
            self.num_envs += part.num_envs
        self._task_of_row = [name for name, part in parts.items() for _ in range(part.num_envs)]
        self._first = next(iter(parts))
        first = parts[self._first]
        self.observation_spec = first.observation_spec
        self.action_spec = first.action_spec
        self.frames_per_second = first.frames_per_second
        self.on_resume = next(filter(None, (part.on_resume for part in parts.values())), "")
        self.description = ", ".join(filter(None, self._of_each("description", "")))
        self.is_built_in = all(self._of_each("is_built_in", False))
        self.is_bare_atari = all(self._of_each("is_bare_atari", False))
        self.wrappers = SimpleNamespace(state=self._wrapper_state)

    @property
    def carryovers(self) -> list[Any]:
        """The Carryover objects of all tasks' environments."""
        return [one for own in self._of_each("carryovers", ()) for one in own]

    @property
    def unsaved(self) -> list[str]:
        """The names of the attributes that a checkpoint cannot save, in any of the tasks."""
        return sorted(set().union(*self._of_each("unsaved", ())))

    @property
    def needs_no_replay(self) -> bool:
        """Whether every task can continue from its last `state_dict` without an exact replay."""
        return all(getattr(part, "needs_no_replay", not part.on_resume) for part in self.parts.values())

    def observe(self) -> np.ndarray:
        return np.concatenate([part.observe() for part in self.parts.values()])

    def action_mask(self) -> np.ndarray:
        return np.concatenate([cast(Masked, part).action_mask() for part in self.parts.values()])

    def step(self, action: np.ndarray) -> Step:
        before = self.observe()
        steps = {name: part.step(action[self.rows[name]]) for name, part in self.parts.items()}
        final_obs = None
        for name, step in steps.items():
            if step.final_obs is not None:
                final_obs = before
                final_obs[self.rows[name]] = step.final_obs
        return self._joined(steps)._replace(final_obs=final_obs)

    def _joined(self, steps: dict[str, Step]) -> Step:
        def column(name: str, stand_in: Callable[[Step], np.ndarray] | None = None) -> Any:
            given = [getattr(step, name) for step in steps.values()]
            if stand_in and all(one is None for one in given):
                return None
            pairs = zip(given, steps.values(), strict=True)
            return np.concatenate(
                [stand_in(step) if one is None and stand_in else one for one, step in pairs]
            )

        def info_of(row: int) -> Mapping[str, Any]:
            name = self._task_of_row[row]
            return steps[name].info_of(row - self.rows[name].start)

        return Step(
            column("reward"),
            column("terminated"),
            column("truncated"),
            column("real"),
            info_of=info_of,
            score=column("score", lambda step: step.reward),
            lost_life=column("lost_life", lambda step: np.zeros_like(step.real)),
        )

    def render(self) -> np.ndarray:
        return self.parts[self._first].render()

    def choose_episodes(self, options: EpisodeOptions) -> None:
        self._options = options
        for name, part in self.parts.items():
            if not isinstance(part, TakesOptions):
                raise InputError(
                    f"The task {name} takes no episode_options, which an extension sets. Leave out that "
                    "task, or the extension."
                )
            part.choose_episodes(options)

    def adopt_wrappers(self, state: WrapperState, frozen: bool) -> list[str]:
        lacking: list[str] = []
        for name, part in self.parts.items():
            if own := wrappers_of(name, state):
                lacking += part.adopt_wrappers(own, frozen) if isinstance(part, Wrapped) else own["layers"]
        return lacking

    def _wrapper_state(self) -> WrapperState | None:
        states = {
            name: part.wrappers.state() for name, part in self.parts.items() if isinstance(part, Wrapped)
        }
        layers = {
            f"{task}: {name}": layer
            for task, state in states.items()
            if state
            for name, layer in state["layers"].items()
        }
        return {"layers": layers, "scaling": None, "by_task": True} if layers else None

    def start_afresh(self, state: dict[str, Any] | None, seed: int) -> None:
        states = state["each"] if state else [None] * len(self.parts)
        for name, own_state, own_seed in zip(self.parts, states, _seeds(seed, len(self.parts)), strict=True):
            part = self.parts[name]
            if isinstance(part, StartsAfresh):
                part.start_afresh(own_state, own_seed)
                continue
            part.close()
            part = self.parts[name] = self._make(name, part.num_envs, own_seed)
            if self._options:
                cast(TakesOptions, part).choose_episodes(self._options)

    def state_dict(self) -> dict[str, Any]:
        each = [part.state_dict() for part in self.parts.values()]
        missed = {
            key: sorted({name for own in each for name in own.get(key, ())}) for key in ("unsaved", "lost")
        }
        return {"each": each, **missed}

    def load_state_dict(self, state: dict[str, Any], heartbeat: Callable[[], None] = lambda: None) -> bool:
        pairs = zip(self.parts.values(), state["each"], strict=True)
        exact = [part.load_state_dict(own, heartbeat) for part, own in pairs]
        # If any task failed to resume exactly, restart them all, because the caller discards every running
        # episode.
        if any(exact) and not all(exact):
            self.start_afresh(state, self._seed + 1)
        return all(exact)

    def close(self) -> None:
        for part in self.parts.values():
            part.close()

    def _of_each(self, attribute: str, default: Any) -> list[Any]:
        return [getattr(part, attribute, default) for part in self.parts.values()]


class MixedProcgen(MixedEnvs):
    """Several Procgen games as one batch. Each saved state begins with a byte that identifies its game."""

    @property
    def _games(self) -> list[ProcgenEnvs]:
        return cast(list[ProcgenEnvs], list(self.parts.values()))

    @property
    def threads(self) -> int:
        """The number of native threads that step the games, or 0 if Python steps them."""
        return self._games[0].threads

    def use_threads(self, threads: int, frames: np.ndarray | None = None) -> None:
        """Call `ProcgenEnvs.use_threads` for each game, with that game's rows of `frames`."""
        for games, rows in zip(self._games, self.rows.values(), strict=True):
            games.use_threads(threads, None if frames is None else frames[rows])

    def step(self, action: np.ndarray) -> Step:
        actions = [action[rows] for rows in self.rows.values()]
        if self.threads:
            steps = ProcgenEnvs.step_together(self._games, actions)
        else:
            steps = list(map(ProcgenEnvs.step, self._games, actions))
        return self._joined(dict(zip(self.parts, steps, strict=True)))

    def save_states(self) -> list[bytes]:
        return [
            bytes([index]) + state for index, games in enumerate(self._games) for state in games.save_states()
        ]

    def with_choices(self, states: list[bytes]) -> list[bytes]:
        pairs = zip(self._games, self.rows.values(), strict=True)
        return [state for games, rows in pairs for state in games.with_choices(states[rows])]

    def replay(self, states: list[bytes], actions: np.ndarray, heartbeat: Callable[[], None]) -> np.ndarray:
        frames = np.empty((*actions.shape, *self.observation_spec.shape), np.uint8)
        indices = np.array([state[0] for state in states])
        for index in np.unique(indices):
            own = np.flatnonzero(indices == index)
            frames[own] = self._games[index].replay([states[at][1:] for at in own], actions[own], heartbeat)
        return frames


def _seeds(seed: int, count: int) -> list[int]:
    return np.random.default_rng([seed, count]).integers(2**31, size=count).tolist()


def _require_alike(first: str, name: str, parts: dict[str, VecEnv]) -> None:
    ours = parts[first]
    theirs = parts[name]
    if seat_names(theirs):
        raise InputError(
            f"{name} has agents or seats, and a list in env_name takes tasks of one agent. Train on it alone."
        )
    same = same_observations(ours.observation_spec, theirs.observation_spec, STRICTEST_MODEL)
    if not same or ours.action_spec != theirs.action_spec:
        raise InputError(
            f"One policy plays all tasks, but {first} has "
            f"{describe_spaces(ours.observation_spec, ours.action_spec)}, and {name} has "
            f"{describe_spaces(theirs.observation_spec, theirs.action_spec)}. List tasks with equal spaces."
        )
    if ours.action_spec.masked != theirs.action_spec.masked:
        raise InputError(
            f"Only one of {first} and {name} offers an action mask. Give both one, or set action_mask=false."
        )
