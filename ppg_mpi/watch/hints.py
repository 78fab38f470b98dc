"""Hints that diagnose training problems from a run's log, and say what to try.

A run that has solved its task also has low entropy, small updates and little variance for its value function
to explain. These signs therefore count as problems only while the return is stuck.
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
# A policy has collapsed if the entropy of its discrete actions is below LOW_ENTROPY, or if the standard
# deviation of its continuous actions, in units of half their range, is below LOW_STD.
LOW_ENTROPY = 0.03
LOW_STD = 0.02
# Healthy runs of the presets have an approxkl of up to 0.1, and of at least 0.0005 until their learning rate
# decays.
LARGE_KL = 0.1
SMALL_KL = 3e-5
LOW_EXPLAINED_VARIANCE = 0.05
# MOSTLY_CLIPPED is a share of actions outside their bounds. For comparison, a centred Gaussian whose standard
# deviation reaches the bounds has 0.32.
MOSTLY_CLIPPED = 0.6
HUGE_OBSERVATION = 200.0
# LONGEST_EPISODE is in steps, and is about as long as an episode of Atari's slowest games.
LONGEST_EPISODE = 5000
LONG_EPISODE = 1000  # LONG_EPISODE is in steps, and equals MuJoCo's time limit.
# A run gets a hint if its ranks spend this fraction of the time waiting, mostly for the same slow rank.
LONG_WAITS = 0.25
# A run gets a hint if it spends more than this fraction of its time in the environment.
SLOW_ENVIRONMENT = 0.9


class Hint(NamedTuple):
    """A training problem: its short name, what the log shows, and what to try."""

    name: str
    seen: str
    advice: str

    def __str__(self) -> str:
        return f"{self.seen} {self.advice}"


class Evidence:
    """A run's settings and a sample of its log, with the statistics that the hints are based on."""

    def __init__(self, folder: Path, rows: int = MOST_ROWS) -> None:
        self.folder = folder
        self.log = Sample(folder / "progress.csv", rows)
        self.settings: dict[str, Any] = DEFAULTS | read_json(folder / "config.json")

    def values(self, column: str) -> np.ndarray:
        """Return the finite values of a log column."""
        return self.log[column][np.isfinite(self.log[column])]

    def typical(self, column: str, last_share: float = 1.0) -> float:
        """Return a column's median over the last `last_share` of its values.

        With too few values it returns NaN, which makes every comparison with a threshold false.
        """
        values = self.values(column)
        return float(np.median(_last(values, last_share))) if len(values) >= FEWEST_ROWS else np.nan

    def now(self, name: str) -> str:
        """Format a setting's name with its current value, as in "lr (now 0.001)"."""
        value = self.settings[name]
        return f"{name} (now {value:g})" if isinstance(value, int | float) else name

    @property
    def task_name(self) -> str:
        """The run's `vec_env_fn` if it has one, and else its `env_name`."""
        return self.settings["vec_env_fn"] or self.settings["env_name"]

    @property
    def update_size(self) -> str:
        """The setting that controls the size of updates, with its value.

        With an adaptive schedule that is `desired_kl`, since the initial `lr` soon stops mattering.
        """
        return self.now("desired_kl" if str(self.settings["lr_schedule"]).lower() == "adaptive" else "lr")

    @cached_property
    def time_shares(self) -> dict[str, float]:
        """The fraction of the time spent on each activity.

        The first half of the log is skipped as warm-up.
        """
        names = (*ACTIVITIES, "waiting")
        seconds = {name: np.nansum(_last(self.log[f"Time/{name}"], 0.5)) for name in names}
        total = sum(seconds[name] for name in ACTIVITIES)
        return {name: float(own / total) for name, own in seconds.items()} if total > 0 else {}

    @property
    def is_a_contest(self) -> bool:
        """Whether the run is self-play in a competitive game, and so is scored against a random player."""
        return VERSUS_RANDOM in self.log.names

    def recent_lead(self, column: str) -> tuple[float, float]:
        """Return the mean of a self-play score over the last third of the log, and its standard error."""
        leads = _last(self.values(column), 1 / 3)
        if len(leads) < FEWEST_ROWS:
            return np.nan, np.nan
        # The number of scores is the number of changes in the column, since log rows repeat the latest score.
        scores = 1 + np.count_nonzero(np.diff(leads))
        return float(leads.mean()), float(leads.std() / np.sqrt(scores))

    @cached_property
    def is_stuck(self) -> bool:
        """Whether the return is no better than at the start, or has lost most of what it gained.

        In a competitive game, this is whether the policy is no better than a random player.
        """
        if self.is_a_contest:
            lead, error = self.recent_lead(VERSUS_RANDOM)
            return lead <= error
        # EpRewRecent is preferred, since early values of EpRewMean cover only the shortest episodes,
        # such as a maze's wins.
        returns = self.values(RECENT_RETURN if RECENT_RETURN in self.log.names else MEAN_RETURN)
        if len(returns) < FEWEST_ROWS:
            return False
        means = [part.mean() for part in np.array_split(returns, 5)]
        # To count, a change in return must exceed three standard errors of the difference between two fifths
        # of the log. The noise is estimated from the differences between neighbouring rows.
        margin = 3 * np.diff(returns).std() / np.sqrt(len(returns) // 5)
        start = min(means[0], returns[:3].mean())
        best = max(means)
        end = means[-1]
        has_fallen = best - end > max(margin, (best - start) / 2)
        # A flat return does not count as stuck after `init_from` or cloning, which may have
        # left nothing to learn.
        had_a_head_start = self.settings["init_from"] or self.settings["demonstrations"]
        return has_fallen or (end - start <= margin and not had_a_head_start)


def find_hints(run: Evidence) -> list[Hint]:
    """Return the hints that apply to a run. A run that has only just started gets none."""

    def first(*checks: Callable[[Evidence], Hint | None]) -> Hint | None:
        return next(filter(None, (check(run) for check in checks)), None)

    hints = []
    if len(run.log) >= FEWEST_ROWS and run.log.steps[-1] >= FEWEST_STEPS:
        # Only the first learning problem found gets a hint, since each causes the symptoms of
        # those checked after it.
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
    # With `preempt`, rollouts may be shorter than nstep, so each environment's steps are taken from the log.
    if run.settings["preempt"]:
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
    tolerance = 1e-9 if of_agents else 0.0
    is_constant = len(returns) >= FEWEST_ROWS and np.allclose(returns, returns[0], 1e-9, tolerance)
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
    # A competitive game gets no hint on constant observation entries, since it normally has some for
    # situations that never occur.
    if run.is_a_contest:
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
    # A policy that is learning may be right to saturate its actions, so hint only if the return is stuck.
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
    # approxkl is measured before each update, so it is always 0 if an iteration has only one update.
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
    std = _action_std(run.folder)
    if std is None and 0 <= entropy < LOW_ENTROPY:
        seen = f"its entropy is {entropy:.2g}"
        more = run.now("entcoef")
    elif std is not None and std < LOW_STD:
        seen = f"its actions' standard deviation is {std:.2g}"
        more = f"{run.now('log_std_init')} or {run.now('entcoef')}"
    else:
        return None
    return Hint(
        "collapsed policy",
        f"The policy has collapsed: {seen}, so it tries nothing new, and the return is stuck.",
        f"Lower {run.update_size}, or raise {more}.",
    )


def _action_std(folder: Path) -> float | None:
    """Return the largest standard deviation of the continuous actions, or None if there are none.

    It is read from the weights, because the logged entropy depends on the actions' units.
    """
    for name in ("latest", "model"):
        with suppress(OSError, SafetensorError), safe_open(folder / f"{name}.safetensors", "numpy") as file:
            return float(np.exp(file.get_tensor("log_std").max()))
    return None


def _useless_value(run: Evidence) -> Hint | None:
    explained = run.typical("VFStats/EV", 0.5)
    settings = run.settings
    # With images and sparse rewards, a healthy value function may need much of the run to explain any
    # variance.
    is_early = len(run.log) < 2 * FEWEST_ROWS or run.log.steps[-1] < settings["interacts_total"] / 2
    if is_early or not explained < LOW_EXPLAINED_VARIANCE:
        return None
    advice = f"Lower {run.now('gamma')}"
    has_other_settings = settings.get("last_action") or settings.get("change_coef")
    can_be_recurrent = settings["recurrent"] == "none" and not has_other_settings
    advice += "; or, if the observation hides something, set recurrent=gru." if can_be_recurrent else "."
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
