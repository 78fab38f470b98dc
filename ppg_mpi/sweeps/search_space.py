"""What a search may try: a range or some choices for each setting."""

import itertools
import math
import random
import re
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, get_args

from ppg_mpi.config import SETTINGS, Config
from ppg_mpi.envs.task import TASK_SETTINGS
from ppg_mpi.errors import InputError
from ppg_mpi.sweeps.sweep_plan import read_choice, read_grid, setting_name, spelt

FORMS = "lr=log:1e-4:1e-2, gamma=0.9:0.999 or nstep=32,64,128"
MOST_EXAMPLES = 200
TYPES = {item.name: {item.type, *get_args(item.type)} for item in fields(Config)}


@dataclass(frozen=True)
class Range:
    """The range of a numeric setting, including both ends. With `log`, it is sampled on a log scale."""

    low: Any  # `low` and `high` are both int, or both float.
    high: Any
    log: bool

    def __str__(self) -> str:
        prefix = "log:" if self.log else ""
        return f"{prefix}{self.low}:{self.high}"

    def text_of(self, value: float) -> str:
        """Format a value, rounded to just enough digits to tell a few hundred values in the range apart."""
        if isinstance(self.low, float):
            width = min(value if self.log else math.inf, self.high - self.low)
            value = min(max(round(value, 2 - math.floor(math.log10(width))), self.low), self.high)
        return spelt(value)


Space = dict[str, Range | list[str]]


def read_space(texts: list[str], usual: Callable[[str], Any] = lambda name: None) -> Space:
    """Parse the --over flags into a search space.

    Args:
        texts: The flags' values, such as "lr=log:1e-4:1e-2" or "nstep=32,64".
        usual: Returns the value that an option, such as env_kwargs.g, has without the search, or None. If
            that is a float, the option's range is continuous.
    """
    space: Space = {}
    for text in texts:
        name, _, values = text.partition("=")
        name = setting_name(name)
        if not values.strip():
            raise InputError(f"--over takes a setting and what to try, as in {FORMS}, not {text!r:.60}.")
        _require_tunable(name)
        if name in space:
            raise InputError(f"--over has {name} twice. Give it once.")
        if "." in name:
            is_range = bool(re.fullmatch(r"\s*(log\s*:.*|[-+.\de ]+:[-+.\de :]+)", values, re.IGNORECASE))
        else:
            is_range = ":" in values and bool(TYPES.get(name, set()) & {int, float})
        space[name] = one = _read_range(name, values, usual) if is_range else read_grid([text])[name]
        if isinstance(one, list) and len(one) < 2:
            raise InputError(f"--over {text} leaves nothing to choose. Write it as in {FORMS}.")
    return dict(sorted(space.items()))


def _require_tunable(name: str) -> None:
    if name == "seed":
        raise InputError("A search gives each run a new seed. Leave seed out of --over.")
    if name in ("preset", "interacts_total", *TASK_SETTINGS):
        raise InputError(
            f"All of a search's trials share their {name}. Compare its values with ppg-mpi sweep."
        )
    if name in SETTINGS and SETTINGS[name].bookkeeping:
        raise InputError(f"{name} does not change what a run learns. Leave it out of --over.")


def _read_range(name: str, text: str, usual: Callable[[str], Any]) -> Range:
    parts = [part.strip() for part in text.split(":")]
    log = parts[0].lower() == "log"
    if len(parts) != 2 + log or "," in text:
        raise InputError(f"{name}={text:.60} is not a range. Write it as in {FORMS}.")
    low, high = (read_choice(name, part) for part in parts[log:])
    if not {type(low), type(high)} <= {int, float} or not -math.inf < low < high < math.inf:
        raise InputError(f"{name}={text} is not a range. Give two numbers, the lower first.")
    # An option such as env_kwargs.g has no declared type. Its range 0:1 is taken as continuous, since a user
    # who meant just those two integers would have listed them as choices.
    if "." in name and (float in (type(low), type(high), type(usual(name))) or high - low == 1):
        low = float(low)
        high = float(high)
    if log and low <= 0:
        raise InputError(f"{name}={text} is a log range, which must begin above 0. Raise its lower end.")
    return Range(low, high, log)


def examples(space: Space) -> list[dict[str, str]]:
    """Return sample combinations to validate before any trial: the choices, and some values of each range."""
    rng = random.Random(0)
    options = []
    for one in space.values():
        if isinstance(one, Range):
            inside = [rng.randint(one.low, one.high) for _ in range(6)] if isinstance(one.low, int) else []
            one = list(dict.fromkeys(map(spelt, [one.low, one.high, *inside])))
        options.append(one)
    combinations: Any = itertools.product(*options)
    if math.prod(map(len, options)) > MOST_EXAMPLES:
        combinations = (map(rng.choice, options) for _ in range(MOST_EXAMPLES))
    return [dict(zip(space, values, strict=True)) for values in combinations]
