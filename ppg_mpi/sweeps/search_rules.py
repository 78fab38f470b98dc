"""A search's decisions: what to try next, what to prune, and which trials reach the final round."""

import itertools
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ppg_mpi.errors import InputError, install_hint
from ppg_mpi.sweeps.search_space import Range, Space

try:
    import optuna
    from optuna.distributions import (
        BaseDistribution,
        CategoricalDistribution,
        FloatDistribution,
        IntDistribution,
    )
    from optuna.trial import TrialState, create_trial
except ImportError as error:
    raise InputError(f"A search needs Optuna ({error}). {install_hint('tune')}") from None

RUNNING = "running"
FINISHED = "finished"
PRUNED = "pruned"
DIVERGED = "diverged"
FAILED = "failed"
# MILESTONES maps a fraction of a trial's steps to a percentile. A trial whose score is then below that
# percentile of the other trials' is pruned. The first is lenient, since good settings may start slowly.
MILESTONES = {0.25: 25, 0.5: 50, 0.75: 50}
FEWEST_RIVALS = 4  # No trial is pruned until this many others have a score at the same milestone.
RANDOM_TRIALS = 8  # The first trials are random, until there are enough results for TPE to learn from.
# A search space with more combinations than this is not listed in full, since its trials seldom repeat.
MOST_COMBINATIONS = 100_000


@dataclass
class Trial:
    """One run of a search: the values that it tries, as text, and its result so far."""

    choices: dict[str, str]
    seed: int
    state: str = RUNNING
    # `milestones` holds the trial's score at each of the MILESTONES that it has passed.
    milestones: list[float | None] = field(default_factory=list)
    score: float | None = None
    steps: int = 0
    why: str = ""  # `why` gives the reason if the trial failed or diverged.

    @property
    def merit(self) -> tuple[int, float]:
        """A key that sorts trials from worst to best: by how far they got, and then by their score."""
        if self.score is not None:
            return len(MILESTONES) + 1, self.score
        if self.state == PRUNED:
            return len(self.milestones), self.milestones[-1] or 0
        return 0, 0


def propose(space: Space, trials: Sequence[Trial], seed: int, at_random: bool) -> dict[str, str]:
    """Choose the next trial's values with the tree-structured Parzen estimator (TPE), or at random.

    TPE avoids values near those of running trials. Every choice of a setting is tried before any is repeated,
    and so is every combination if there are few enough.
    """
    rng = np.random.default_rng([seed, len(trials)])
    choices = _sample(space, trials, seed, at_random)
    for name, untried in untried_choices(space, trials).items():
        if choices[name] not in untried:
            choices[name] = untried[rng.integers(len(untried))]
    if any(trial.choices == choices for trial in trials) and (others := _untried_combinations(space, trials)):
        others = [others[index] for index in rng.permutation(len(others))]
        if at_random or len(trials) < RANDOM_TRIALS:
            return others[0]
        return min(others, key=lambda other: sum(other[name] != choices[name] for name in space))
    return choices


def untried_choices(space: Space, trials: Sequence[Trial]) -> dict[str, list[str]]:
    """Return the choices that no trial has tried yet, for each setting that has some left."""
    untried = {}
    for name, one in space.items():
        tried = {trial.choices[name] for trial in trials}
        if isinstance(one, list) and (left := [choice for choice in one if choice not in tried]):
            untried[name] = left
    return untried


def _untried_combinations(space: Space, trials: Sequence[Trial]) -> list[dict[str, str]]:
    """List the combinations not yet tried, or none if the space is continuous or too large to list."""
    options: list[Sequence[Any]] = []
    for one in space.values():
        if isinstance(one, Range) and isinstance(one.low, float):
            return []
        options.append(range(one.low, one.high + 1) if isinstance(one, Range) else one)
    if math.prod(map(len, options)) > MOST_COMBINATIONS:
        return []
    tried = {tuple(trial.choices[name] for name in space) for trial in trials}
    combinations = (tuple(map(str, values)) for values in itertools.product(*options))
    return [dict(zip(space, values, strict=True)) for values in combinations if values not in tried]


def _sample(space: Space, trials: Sequence[Trial], seed: int, at_random: bool) -> dict[str, str]:
    with _silence():
        sampler = optuna.samplers.TPESampler(
            n_startup_trials=len(trials) + 1 if at_random else RANDOM_TRIALS,
            seed=int(np.random.SeedSequence([seed, len(trials)]).generate_state(1)[0]),
            multivariate=True,
            constant_liar=True,
        )
        values = _study(space, trials, sampler).ask(_distributions(space)).params
    return {
        name: one.text_of(values[name]) if isinstance(one, Range) else values[name]
        for name, one in space.items()
    }


def is_hopeless(trial: Trial, trials: Sequence[Trial]) -> bool:
    """Return whether `trial` should be pruned, judged at the last milestone that it has passed."""
    at = len(trial.milestones) - 1
    score = trial.milestones[-1]
    others = [one.milestones[at] for one in trials if one is not trial and len(one.milestones) > at]
    rivals = [other for other in others if other is not None]
    if score is None or len(rivals) < FEWEST_RIVALS:
        return False
    return bool(score < np.percentile(rivals, list(MILESTONES.values())[at]))


def finalists(trials: dict[str, Trial], count: int) -> list[str]:
    """Return the names of the `count` best finished trials, skipping any that repeat another's settings."""
    best: dict[str, str] = {}
    for name, trial in sorted(trials.items(), key=lambda item: item[1].merit, reverse=True):
        if trial.state == FINISHED:
            best.setdefault(str(sorted(trial.choices.items())), name)
    return list(best.values())[:count]


def importances(space: Space, trials: Sequence[Trial]) -> dict[str, float]:
    """Estimate each setting's importance by PED-ANOVA (arXiv 2304.10255), as fractions that sum to 1.

    The result is empty if there are too few trials or settings.
    """
    judged = [trial for trial in trials if trial.state not in (RUNNING, FAILED)]
    if len(space) < 2 or len(judged) < RANDOM_TRIALS or len({trial.merit for trial in judged}) < 3:
        return {}
    with _silence():
        evaluator = optuna.importance.PedAnovaImportanceEvaluator(
            target_quantile=0.25, evaluate_on_local=False
        )
        return optuna.importance.get_param_importances(_study(space, judged), evaluator=evaluator)


def _study(space: Space, trials: Sequence[Trial], sampler: Any = None) -> optuna.Study:
    """Build an Optuna study from the trials. Their values are their ranks, so unscored trials count too."""
    study = optuna.create_study(direction="maximize", sampler=sampler)
    distributions = _distributions(space)
    ranks = {merit: rank for rank, merit in enumerate(sorted({trial.merit for trial in trials}))}
    for trial in trials:
        values = {
            name: type(one.low)(trial.choices[name]) if isinstance(one, Range) else trial.choices[name]
            for name, one in space.items()
        }
        ended = trial.state != RUNNING
        study.add_trial(
            create_trial(
                state=TrialState.COMPLETE if ended else TrialState.RUNNING,
                value=ranks[trial.merit] if ended else None,
                params=values,
                distributions=distributions,
            )
        )
    return study


def _distributions(space: Space) -> dict[str, BaseDistribution]:
    distributions: dict[str, BaseDistribution] = {}
    for name, one in space.items():
        if not isinstance(one, Range):
            distributions[name] = CategoricalDistribution(one)
        elif isinstance(one.low, int):
            distributions[name] = IntDistribution(one.low, one.high, log=one.log)
        else:
            distributions[name] = FloatDistribution(one.low, one.high, log=one.log)
    return distributions


@contextmanager
def _silence() -> Iterator[None]:
    """Suppress Optuna's messages about each new study, and its warnings about experimental features."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield
