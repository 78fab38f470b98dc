"""What a run's log says is wrong with it, and what to try.

A run that has learned its task also has little entropy, small updates and nothing for its value function to
explain. So those count as troubles only while the return is stuck.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from ppg_mpi.config import DEFAULTS
from ppg_mpi.machine.stopwatch import ACTIVITIES
from ppg_mpi.plots.columns import MEAN_RETURN, RECENT_RETURN, VERSUS_RANDOM, VERSUS_SNAPSHOTS
from ppg_mpi.plots.groups import read_json
from ppg_mpi.plots.samples import MOST_ROWS, Sample

FEWEST_ROWS = 10
FEWEST_STEPS = 10_000
FEWEST_SECONDS = 30.0
# of choices; of numbers, in half-widths of their bounds
LOW_ENTROPY = 0.03
NARROW_SPREAD = 0.02
# The presets' runs have up to 0.1 while they learn, and 0.0005 or more before their rate decays.
LARGE_KL = 0.1
SMALL_KL = 3e-5
LOW_EXPLAINED_VARIANCE = 0.05
MOSTLY_CLIPPED = 0.6  # A Gaussian that spans its bounds has 0.32 outside them.
HUGE_OBSERVATION = 200.0
# Atari's slowest games; MuJoCo's time limit
LONGEST_EPISODE = 5000
LONG_EPISODE = 1000
# as shares of the time
LONG_WAITS = 0.25
SLOW_ENVIRONMENT = 0.9


class Hint(NamedTuple):
    name: str
    seen: str
    advice: str

    def __str__(self) -> str:
        return f"{self.seen} {self.advice}"


class Evidence:
    """A run's log and settings."""

    def __init__(self, folder: Path, rows: int = MOST_ROWS) -> None:
        self.folder = folder
        self.log = Sample(folder / "progress.csv", rows)
        self.settings: dict[str, Any] = DEFAULTS | read_json(folder / "config.json")

    def values(self, column: str) -> np.ndarray:
        return self.log[column][np.isfinite(self.log[column])]

    def typical(self, column: str, last_share: float = 1.0) -> float:
        """The median over this share of the rows. NaN, which fails every comparison, if there are too few."""
        values = self.values(column)
        return float(np.median(_last(values, last_share))) if len(values) >= FEWEST_ROWS else np.nan

    def now(self, name: str) -> str:
        value = self.settings[name]
        return f"{name} (now {value:g})" if isinstance(value, int | float) else name

    @property
    def task_name(self) -> str:
        return self.settings["vec_env_fn"] or self.settings["env_name"]

    @property
    def update_size(self) -> str:
        """The setting that decides it. An adaptive rate soon forgets the lr that it began with."""
        return self.now("desired_kl" if str(self.settings["lr_schedule"]).lower() == "adaptive" else "lr")

    @cached_property
    def time_shares(self) -> dict[str, float]:
        """Over the later half of the rows, since the first hold the warming up."""
        names = (*ACTIVITIES, "waiting")
        seconds = {name: np.nansum(_last(self.log[f"Time/{name}"], 0.5)) for name in names}
        total = sum(seconds[name] for name in ACTIVITIES)
        return {name: float(own / total) for name, own in seconds.items()} if total > 0 else {}

    @property
    def is_a_contest(self) -> bool:
        return VERSUS_RANDOM in self.log.names

    def recent_lead(self, column: str) -> tuple[float, float]:
        """A contest's score over the last third of the rows, and the standard error of that."""
        leads = _last(self.values(column), 1 / 3)
        if len(leads) < FEWEST_ROWS:
            return np.nan, np.nan
        scores = 1 + np.count_nonzero(
            np.diff(leads)
        )  # A row repeats the last score, until there is a new one.
        return float(leads.mean()), float(leads.std() / np.sqrt(scores))

    @cached_property
    def is_stuck(self) -> bool:
        """Whether the return is no better than at the start, or has lost most of what it gained.

        In a contest, whether the policy is no better than a random player.
        """
        if self.is_a_contest:
            lead, error = self.recent_lead(VERSUS_RANDOM)
            return lead <= error
        # Until EpRewRecent has a value, EpRewMean knows only the shortest episodes: in a maze, the wins.
        returns = self.values(RECENT_RETURN if RECENT_RETURN in self.log.names else MEAN_RETURN)
        if len(returns) < FEWEST_ROWS:
            return False
        means = [part.mean() for part in np.array_split(returns, 5)]
        # Three standard errors of a difference between two fifths. Noise is what differs between neighbours.
        margin = 3 * np.diff(returns).std() / np.sqrt(len(returns) // 5)
        start = min(means[0], returns[:3].mean())
        best = max(means)
        end = means[-1]
        has_fallen = best - end > max(margin, (best - start) / 2)
        # Weights from another run, or a clone, may have had nothing left to learn.
        had_a_head_start = self.settings["init_from"] or self.settings["demonstrations"]
        return has_fallen or (end - start <= margin and not had_a_head_start)


def find_hints(run: Evidence) -> list[Hint]:
    def first(*checks: Callable[[Evidence], Hint | None]) -> Hint | None:
        return next(filter(None, (check(run) for check in checks)), None)

    hints = []
    if len(run.log) >= FEWEST_ROWS and run.log.steps[-1] >= FEWEST_STEPS:
        # Each of these would bring about those after it, which would then only mislead.
        cause = first(_no_episode, _no_reward, _blind)
        if not cause and run.is_stuck and run.settings["objective"] != "none":
            cause = first(_large_updates, _collapsed, _small_updates, _constant_entry, _useless_value)
        hints += [cause or _loses_to_its_past(run), _huge_observation(run), _clipped(run)]
    if len(run.log) >= FEWEST_ROWS and run.log.last("Misc/TimeElapsed") >= FEWEST_SECONDS:
        hints.append(first(_slow_rank, _slow_environment))
    return [hint for hint in hints if hint]


def _last(values: np.ndarray, share: float) -> np.ndarray:
    return values[int(len(values) * (1 - share)) :]


def _no_episode(run: Evidence) -> Hint | None:
    steps = run.log.steps[-1]
    each = (run.log.last("Iter") + 1) * run.settings["nstep"]
    if run.settings["preempt"]:  # Rollouts are then shorter than nstep.
        each = min(each, steps / run.settings["workers"] / run.settings["num_envs"])
    enough = LONG_EPISODE if steps >= run.settings["interacts_total"] else LONGEST_EPISODE
    if len(run.values(MEAN_RETURN)) or not each > enough:
        return None
    return Hint(
        "no episode ends",
        f"No episode has ended in {each:,.0f} steps of each environment, so there is no return to show.",
        """Give the task a time limit: for a Gymnasium id, --env_kwargs '{"max_episode_steps": 1000}'.""",
    )


def _no_reward(run: Evidence) -> Hint | None:
    rewards = run.values("Misc/FrameRewMean")
    returns = run.values(MEAN_RETURN)
    of_agents = [run.values(name) for name in run.log.names if name.startswith("Agent/")]
    is_constant = len(returns) >= FEWEST_ROWS and np.allclose(
        returns, returns[0], 1e-9, 1e-9 * bool(of_agents)
    )
    if run.is_a_contest:
        if any(own.any() for own in of_agents) or rewards.any():
            return None
    elif is_constant and any(len(own) and np.ptp(own) for own in of_agents):
        return Hint(
            "zero-sum game",
            "The agents' returns vary and their mean does not, so it cannot show what the policy learns.",
            "Set opponents=0.2, which also scores the policy against a random player and its snapshots.",
        )
    if len(rewards) and not rewards.any() and not returns.any():
        seen = f"No reward has been seen in {run.log.steps[-1]:,.0f} steps."
    elif is_constant and run.is_stuck:
        seen = f"Every episode has earned {returns[0]:g}, so no reward tells a good action from a bad one."
    else:
        return None
    advice = (
        f"Reward partial progress, or explore more: raise {run.now('entcoef')}, or add a curiosity bonus."
    )
    return Hint("no reward", seen, advice)


def _loses_to_its_past(run: Evidence) -> Hint | None:
    lead, error = run.recent_lead(VERSUS_SNAPSHOTS)
    if not lead < -3 * error:
        return None
    return Hint(
        "loses to its past",
        f"The policy loses to its own earlier snapshots, by {-lead:.2g} a game, so it goes in circles.",
        f"Raise {run.now('entcoef')} or {run.now('opponents')}, or lower {run.update_size}.",
    )


def _blind(run: Evidence) -> Hint | None:
    if not (run.is_stuck and run.typical("Obs/ConstantShare") == 1 == run.values("Obs/ConstantShare").min()):
        return None
    return Hint(
        "constant observation",
        "The observation never changes, and the return is stuck.",
        "No setting helps: check what the environment's step returns, and that its camera draws.",
    )


def _constant_entry(run: Evidence) -> Hint | None:
    entry = run.typical("Obs/FirstConstant")
    if run.is_a_contest:  # A game's code has entries for what never happens.
        return None
    if not entry >= 0 or (run.values("Obs/FirstConstant") != entry).any():
        return None
    return Hint(
        "constant observation",
        f"Entry {entry:.0f} of the observation, counted from 0, never changes, and the return is stuck.",
        "If the policy needs it, check how the environment fills it in.",
    )


def _huge_observation(run: Evidence) -> Hint | None:
    largest = run.typical("Obs/Largest", 0.5)
    settings = run.settings
    if (
        not largest > HUGE_OBSERVATION
        or settings["normalize_obs"]
        or settings["encoder"] not in ("auto", "mlp")
    ):
        return None
    seen = f"Observations reach {largest:.3g}, and a network learns best from numbers near 1."
    return Hint("huge observation", seen, "Set normalize_obs.")


def _clipped(run: Evidence) -> Hint | None:
    share = run.typical("Act/ClippedShare", 0.25)
    if not share > MOSTLY_CLIPPED:
        return None
    seen = f"{share:.0%} of the actions are out of bounds, where the environment cannot tell them apart."
    if run.values("Act/ClippedShare")[0] > MOSTLY_CLIPPED and (run.settings["log_std_init"] or 0) > 0:
        return Hint("clipped actions", seen, f"Lower {run.now('log_std_init')}.")
    # A policy that has learned may rightly push as hard as it can.
    lower = f"{run.now('entcoef')} or " if run.settings["entcoef"] else ""
    return Hint("clipped actions", seen, f"Lower {lower}{run.update_size}.") if run.is_stuck else None


def _large_updates(run: Evidence) -> Hint | None:
    if not (kl := run.typical("Opt/approxkl")) > LARGE_KL:
        return None
    return Hint(
        "updates too large",
        f"Updates are too large: approxkl is {kl:.2g}, where 0.01 is usual, and the return is stuck.",
        f"Divide {run.update_size} by 10, or set target_kl=0.02.",
    )


def _small_updates(run: Evidence) -> Hint | None:
    kl = run.typical("Opt/approxkl")
    entropy = run.values("Opt/entropy")
    # approxkl is measured before each update, so with only one it is 0.
    if (
        not kl < SMALL_KL
        or np.ptp(entropy) > 0.02
        or run.settings["nminibatch"] * run.settings["n_epoch_pi"] == 1
    ):
        return None
    return Hint(
        "updates too small",
        f"Updates are too small: approxkl is {kl:.1g}, where 0.01 is usual, and the return is stuck.",
        f"Raise {run.update_size} tenfold or more.",
    )


def _collapsed(run: Evidence) -> Hint | None:
    entropy = run.typical("Opt/entropy", 0.25)
    spread = _spread(run.folder)
    if spread is None and 0 <= entropy < LOW_ENTROPY:
        seen = f"its entropy is {entropy:.2g}"
        more = run.now("entcoef")
    elif spread is not None and spread < NARROW_SPREAD:
        seen = f"its actions' spread is {spread:.2g}"
        more = f"{run.now('log_std_init')} or {run.now('entcoef')}"
    else:
        return None
    return Hint(
        "collapsed policy",
        f"The policy has collapsed: {seen}, so it tries nothing new, and the return is stuck.",
        f"Lower {run.update_size}, or raise {more}.",
    )


def _spread(folder: Path) -> float | None:
    """Of the widest continuous action, if there is one. The log's entropy depends on their units."""
    for name in ("latest", "model"):
        with suppress(OSError, SafetensorError), safe_open(folder / f"{name}.safetensors", "numpy") as file:
            return float(np.exp(file.get_tensor("log_std").max()))
    return None


def _useless_value(run: Evidence) -> Hint | None:
    explained = run.typical("VFStats/EV", 0.5)
    settings = run.settings
    # From images and rare rewards, a sound value function may need much of the run to explain anything.
    is_early = len(run.log) < 2 * FEWEST_ROWS or run.log.steps[-1] < settings["interacts_total"] / 2
    if is_early or not explained < LOW_EXPLAINED_VARIANCE:
        return None
    advice = f"Lower {run.now('gamma')}"
    can_remember = settings["recurrent"] == "none" and not any(
        map(settings.get, ("last_action", "change_coef"))
    )
    advice += "; or, if the observation hides something, set recurrent=gru." if can_remember else "."
    if untrained := [name for name in ("vfcoef", "n_epoch_vf") if not settings[name]]:
        advice = f"Raise {run.now(untrained[0])}."
    seen = f"The value function explains nothing: VFStats/EV is {explained:.2f}, and the return is stuck."
    return Hint("useless value", seen, advice)


def _slow_rank(run: Evidence) -> Hint | None:
    share = run.time_shares.get("waiting", 0)
    rank = run.typical("Time/slowest_rank", 0.5)
    if share < LONG_WAITS or np.mean(_last(run.log["Time/slowest_rank"], 0.5) == rank) < 0.8:
        return None
    return Hint(
        "slow rank",
        f"Rank {rank:.0f} keeps the others waiting for {share:.0%} of the time.",
        "Give it a core of its own (see ppg-mpi doctor), resume on fewer ranks, or set preempt.",
    )


def _slow_environment(run: Evidence) -> Hint | None:
    if (share := run.time_shares.get("environment", 0)) < SLOW_ENVIRONMENT:
        return None
    return Hint(
        "slow environment",
        f"The environment takes {share:.0%} of the time.",
        f"Start more ranks, with as many workers, or learn more from each step: "
        f"raise {run.now('n_epoch_pi')} and n_epoch_vf.",
    )
