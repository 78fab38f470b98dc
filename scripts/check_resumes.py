"""Resume generated environments and extensions, and count how each came out.

    python -m scripts.check_resumes [--cases 500] [--first 0]

A case keeps a random graph of objects, from which its rewards come. Each part of the graph is changed through
one path and read through another, so a resume that parts two references, or loses anything, gives other
weights. A case must resume exactly, unless it has a part that nothing can save and is told so by name, or
draws from a global generator and is warned of that.
"""

import argparse
import contextlib
import dataclasses
import io
import itertools
import random
import sys
import tempfile
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch

from ppg_mpi import Config, Extension, Trainer

SETTINGS: dict[str, Any] = {
    "seed": 1,
    "threads": 1,
    "device": "cpu",
    "workers": 2,
    "num_envs": 2,
    "nstep": 48,
}
SETTINGS |= {"nminibatch": 1, "n_aux_epochs": 0, "hidden_sizes": (4,), "interacts_total": 10**6}
# Refused before training; or the first checkpoint named what it cannot hold, or warned of a global generator.
SOUND = ("exact", "refused", "named", "warned")


class Pair(NamedTuple):
    first: Any
    second: Any


@dataclasses.dataclass(frozen=True)
class Cell:
    row: int


@dataclasses.dataclass(slots=True)
class Slotted:
    value: Any


class Box:
    def __init__(self, value: Any) -> None:
        self.value = value
        self.itself = self

    def add(self, number: float) -> None:
        self.value += number


class Table(dict[str, Any]):
    pass


class Asked:
    """Only its own methods can save it."""

    def __init__(self) -> None:
        self.text = io.StringIO()

    def state_dict(self) -> dict[str, str]:
        return {"text": self.text.getvalue()}

    def load_state_dict(self, state: dict[str, str]) -> None:
        self.text = io.StringIO()
        self.text.write(state["text"])


class Mean(torch.nn.Module):
    total: torch.Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("total", torch.zeros(2))
        self.calls = 0

    def forward(self, number: float) -> None:
        self.total = self.total + number
        self.calls += 1


class Part(NamedTuple):
    make: Callable[[], tuple[Any, Any]]  # the object to change, and the one to read
    change: Callable[[Any, float], Any]
    read: Callable[[Any], Any]


def twice(make: Callable[[], Any]) -> Callable[[], tuple[Any, Any]]:
    return lambda: (thing := make(), thing)


def with_view(make: Callable[[], Any], first: Any, second: Any) -> Callable[[], tuple[Any, Any]]:
    return lambda: ((whole := make())[first], whole[second])


def add(numbers: Any, number: float) -> None:
    numbers += number


def drawing(make: Callable[[], Any], draw: Callable[[Any], Any]) -> Part:
    return Part(twice(make), lambda generator, _: draw(generator), draw)


def replacing(first: Any, following: Callable[[Any], Any], read: Callable[[Any], Any]) -> Part:
    def change(box: Box, _: float) -> None:
        box.value = following(box.value)

    return Part(twice(lambda: Box(first)), change, lambda box: read(box.value))


def frozen_layer() -> torch.nn.Linear:
    return torch.nn.Linear(1, 1).requires_grad_(False)


PARTS = {
    "object": Part(twice(lambda: Box(0.0)), Box.add, lambda box: box.itself.value),
    "method": Part(lambda: ((box := Box(0.0)).add, box), lambda method, x: method(x), lambda box: box.value),
    "list": Part(twice(list), list.append, lambda items: sum(items[-9:]) + len(items)),
    "deque": Part(twice(lambda: deque(maxlen=5)), deque.append, sum),
    "set": Part(twice(set), lambda cells, x: cells.add(Cell(int(40 * x))), len),
    "counter": Part(twice(Counter), lambda counts, x: counts.update([(int(9 * x), 1)]), lambda c: c[3, 1]),
    "lists by key": Part(
        twice(lambda: defaultdict(list)),
        lambda d, x: d[Cell(int(3 * x))].append(x),
        lambda d: len(d[Cell(1)]),
    ),
    "bytes": Part(twice(bytearray), lambda data, x: data.append(int(99 * x)), lambda data: sum(data[-9:])),
    "array": Part(twice(lambda: np.zeros(3, np.float32)), add, np.sum),
    "large array": Part(with_view(lambda: np.zeros(20_000), slice(3), slice(None)), add, lambda a: a[1]),
    "archive": Part(twice(list), lambda rows, x: rows.append(np.full(200, x)), lambda r: r[len(r) // 2][0]),
    "array view": Part(with_view(lambda: np.zeros((4, 3)).T, np.s_[::-1, 1], np.s_[1:]), add, np.sum),
    "tensor view": Part(with_view(lambda: torch.zeros(4, 3).T, np.s_[:, 1], np.s_[1:]), add, torch.sum),
    "module": Part(lambda: ((mean := Mean()), mean), lambda m, x: m(x), lambda m: m.total[0] + m.calls),
    "weight": Part(lambda: ((layer := frozen_layer()).bias.data, layer), add, lambda one: one(torch.ones(1))),
    "NumPy's generator": drawing(lambda: np.random.default_rng(1), lambda generator: generator.random()),
    "spawning": drawing(lambda: np.random.default_rng(2), lambda generator: generator.spawn(1)[0].random()),
    "RandomState": drawing(lambda: np.random.RandomState(3), lambda generator: generator.normal()),
    "Python's generator": drawing(lambda: random.Random(4), lambda generator: generator.gauss(0, 1)),
    "torch's generator": drawing(torch.Generator, lambda generator: torch.rand((), generator=generator)),
    "space": drawing(lambda: gymnasium.spaces.Discrete(9, seed=5), lambda space: space.sample()),
    "count": drawing(itertools.count, next),
    "cycle": drawing(lambda: itertools.cycle([1, 2, 3, 5, 8, 13, 21]), next),
    "range": replacing(range(1), lambda levels: range(len(levels) + 1), len),
    "named tuple": replacing(Pair(0, 1), lambda pair: Pair(pair.second, sum(pair) % 97), sum),
    "NumPy's scalar": replacing(np.float32(0), lambda number: number + np.float32(0.3), float),
    "state_dict": Part(twice(Asked), lambda one, _: one.text.write("a"), lambda one: one.text.tell()),
    "generator function": drawing(lambda: (number for number in itertools.count()), next),
}
# How to put a value into a holder, and how to get it out again.
HOLDERS: list[tuple[Callable[[Any], Any], Callable[[Any], Any]]] = [
    (lambda value: [None, value], lambda holder: holder[1]),
    (lambda value: (value,), lambda holder: holder[0]),
    (lambda value: Pair(0, value), lambda holder: holder.second),
    (lambda value: {Cell(0): value}, lambda holder: holder[Cell(0)]),
    (lambda value: OrderedDict(key=value), lambda holder: holder["key"]),
    (lambda value: Table(key=value), lambda holder: holder["key"]),
    (lambda value: {Box(value)}, lambda holder: next(iter(holder)).value),
    *((make, lambda holder: holder.value) for make in (Box, Slotted, lambda one: SimpleNamespace(value=one))),
]


class Recipe:
    """What a case's graph is made of, when each part is made, and where its two ends are kept."""

    def __init__(self, case: int) -> None:
        rng = random.Random(case)
        self.role = rng.choice(["environment", "environment", "vector", "extension", "extension"])
        self.iterations = rng.randint(1, 7)
        self.parts = [
            SimpleNamespace(
                name=rng.choice(list(PARTS)),
                made_in=rng.choice([[0], [0], [2], range(1, 999), range(0, 999, 7)]),  # which episodes
                paths=[rng.choices(HOLDERS, k=rng.randint(0, 3)) for _ in range(2)],
                owners=[rng.randrange(2), rng.randrange(2)],
            )
            for _ in range(rng.randint(1, 4))
        ]
        self.counts_in_its_class = self.role != "vector" and rng.random() < 0.15

    @property
    def can_be_saved(self) -> bool:
        """An object that is made later cannot be asked for its state, since a resume could not make it."""
        return not any(
            part.name == "generator function" or (part.name == "state_dict" and not self._is_known(part))
            for part in self.parts
        )

    @property
    def draws_globally(self) -> bool:
        """A new layer takes its weights from torch's global generator, which no replay repeats."""
        return any(part.name == "weight" and part.made_in != [0] for part in self.parts)

    @staticmethod
    def _is_known(part: Any) -> bool:
        return part.made_in == [0] and not all(HOLDERS[6] in path for path in part.paths)

    def begin_episode(self, owners: list[Any], episode: int) -> None:
        for number, part in enumerate(self.parts):
            for end, value in enumerate(PARTS[part.name].make() if episode in part.made_in else ()):
                for put, _ in part.paths[end]:
                    value = put(value)
                vars(owners[part.owners[end]])[f"part_{number}_{end}"] = value

    def step(self, owners: list[Any], number: float) -> float:
        """Change every part by a number between 0 and 1. Returns a reward that depends on them all."""
        total = 0.0
        for place, part in enumerate(self.parts):
            ends = [vars(owners[part.owners[end]]).get(f"part_{place}_{end}") for end in range(2)]
            if ends[0] is not None:
                for end in range(2):
                    for _, get in reversed(part.paths[end]):
                        ends[end] = get(ends[end])
                PARTS[part.name].change(ends[0], number)
                total += float(PARTS[part.name].read(ends[1]))
        if self.counts_in_its_class:
            type(owners[1]).steps += 1
            total += type(owners[1]).steps
        return float(np.sin(total))


class Inner(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)
    steps = 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.time = 0
        return self.np_random.random(1, np.float32), {}

    def step(self, action: Any) -> Any:
        self.time += 1
        reward = float(action == self.action_space.sample())
        return self.np_random.random(1, np.float32), reward, False, self.time == 11, {}


class Outer(gymnasium.Wrapper):
    """The graph is spread over this wrapper and the environment inside it."""

    def __init__(self, case: int) -> None:
        super().__init__(Inner())
        self.case = case
        self.episodes = 0
        recipe_of(case).begin_episode([self, self.env], 0)

    def reset(self, **options: Any) -> Any:
        self.episodes += 1
        recipe_of(self.case).begin_episode([self, self.env], self.episodes)
        return self.env.reset(**options)

    def step(self, action: Any) -> Any:
        obs, reward, *rest = self.env.step(action)
        return obs, float(reward) + recipe_of(self.case).step([self, self.env], float(obs[0])), *rest


class Helper(torch.nn.Module):
    steps = 0


class Bonus(Extension):
    """The graph is spread over this extension and a module of it. Each rollout counts as an episode."""

    def __init__(self, model: Any, case: int) -> None:
        self.case = case
        self.helper = Helper()
        self.rollouts = 0
        recipe_of(case).begin_episode([self, self.helper], 0)

    def reward(self, batch: Any) -> torch.Tensor:
        self.rollouts += 1
        recipe = recipe_of(self.case)
        recipe.begin_episode([self, self.helper], self.rollouts)
        bonus = [recipe.step([self, self.helper], number) for number in batch.obs[0, :, 0].tolist()]
        return batch.reward + torch.tensor(bonus)


recipe_of = cache(Recipe)


def vector_of(case: int, num_envs: int, seed: int) -> Any:
    return gymnasium.vector.SyncVectorEnv([partial(Outer, case)] * num_envs)


def outcome_of(case: int, folder: Path) -> str:
    """One of SOUND, or else what went wrong."""
    recipe = recipe_of(case)
    roles: dict[str, dict[str, Any]] = {
        "environment": {"env_fn": partial(Outer, case)},
        "vector": {"vec_env_fn": partial(vector_of, case)},
        "extension": {"env_fn": Inner, "extension": partial(Bonus, case=case)},
    }

    def new_trainer() -> Trainer:
        Inner.steps = Helper.steps = 0  # as in a new process
        return Trainer(Config(**SETTINGS), **roles[recipe.role])

    def weights_later(trainer: Trainer) -> list[Any]:
        trainer.step()
        trainer.step()
        return [weight.tolist() for weight in trainer.model.parameters()]

    said = io.StringIO()
    with contextlib.redirect_stderr(said):
        try:
            trainer = new_trainer()
        except ValueError as error:
            return "refused" if not recipe.can_be_saved and ".part_" in str(error) else repr(error)
        with trainer:
            for _ in range(recipe.iterations):
                trainer.step()
            trainer.save(folder)
            is_named = "cannot hold" in said.getvalue() and ".part_" in said.getvalue()
            is_warned = "draws from a global random generator" in said.getvalue()
            expected = weights_later(trainer)
        with new_trainer() as trainer:
            try:
                trainer.resume(folder)
                result = "exact" if weights_later(trainer) == expected else "differs"
            except ValueError as error:
                result = repr(error)
    if is_named:
        return "named, though it can be saved" if recipe.can_be_saved else "named"
    return "warned" if result == "differs" and is_warned and recipe.draws_globally else result


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cases", type=int, default=500)
    parser.add_argument("--first", type=int, default=0)
    arguments = parser.parse_args()
    counts: Counter[tuple[str, str]] = Counter()
    for case in range(arguments.first, arguments.first + arguments.cases):
        with tempfile.TemporaryDirectory() as folder:
            outcome = outcome_of(case, Path(folder, "run"))
        recipe = recipe_of(case)
        if outcome not in SOUND:
            print(
                f"case {case}, {recipe.role} with {[part.name for part in recipe.parts]}: {outcome}",
                flush=True,
            )
            outcome = "wrong"
        counts[recipe.role, outcome] += 1
    for (role, outcome), count in sorted(counts.items()):
        print(f"{role:<12}{outcome:<8}{count:>4}")
    return int(any(outcome == "wrong" for _, outcome in counts))


if __name__ == "__main__":
    sys.exit(main())
