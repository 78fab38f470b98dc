"""A hyperparameter search: a sweep that chooses each trial from the results so far, and prunes bad ones.

The search ends with a final round, in which the best trials' settings are trained again on new seeds.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ppg_mpi.config import SETTINGS
from ppg_mpi.envs.credentials import hidden
from ppg_mpi.envs.task import Task
from ppg_mpi.errors import InputError, did_you_mean
from ppg_mpi.job.resume import find_run
from ppg_mpi.plots.columns import MEAN_RETURN, RECENT_RETURN, STEPS, VERSUS_RANDOM
from ppg_mpi.plots.groups import Run, read_run
from ppg_mpi.plots.samples import Sample
from ppg_mpi.plots.scores import final_score
from ppg_mpi.sweeps import search_rules as rules
from ppg_mpi.sweeps.search_record import FINALS, TRIALS, SearchRecord, another_search, versions_of_search
from ppg_mpi.sweeps.search_rules import DIVERGED, FAILED, FINISHED, MILESTONES, PRUNED, RUNNING, Trial
from ppg_mpi.sweeps.search_space import Range, Space, examples
from ppg_mpi.sweeps.sweep import Child, Sweep
from ppg_mpi.sweeps.sweep_plan import PlannedRun, plan_folders, require_effects, spelt

# UNTUNED names the settings as the user gave them, which join a search's final round as the baseline.
UNTUNED = "untuned"
SEEDS_PER_SEARCH = 100_000
FIRST_FINAL_SEED = 50_000
# If this many trials fail before any finishes, the search stops, since the cause is not the values being
# tried.
MOST_FAILURES = 4


@dataclass(frozen=True)
class Goal:
    """What a search was asked to do: its search space, its budget and the log column to maximise."""

    folder: Path
    space: Space
    common: dict[str, Any]  # `common` holds the settings that all runs of the search share.
    seed: int
    trials: int
    finalists: int
    final_seeds: int
    column: str
    at_random: bool

    def plan(self, name: str, choices: dict[str, str], seed: int = 0) -> PlannedRun:
        """Plan the run in the subfolder `name`, with these values of the searched settings and this seed."""
        common = versions_of_search(self.folder) | self.common
        (run,) = plan_folders([(self.folder / name, choices | {"seed": str(seed)})], common)
        # A search's run takes its seed as its index, by which Slurm tasks spread their
        # runs over a host's GPUs.
        return replace(run, index=seed)

    def open_record(self) -> SearchRecord:
        """Make every check that is possible before a trial, and open the record. This writes nothing."""
        untuned = self.plan(UNTUNED, {})
        untuned.check_environment()
        tried = [self.plan(as_words(one).replace("/", "_")[:200], one) for one in examples(self.space)]
        for example in tried:
            example.check_environment()
        require_effects(self.space, tried)
        ranges = (f"{k}={one if isinstance(one, Range) else ','.join(one)}" for k, one in self.space.items())
        settings = hidden(vars(untuned.config))
        definition = {k: spelt(v) for k, v in settings.items() if not SETTINGS[k].bookkeeping}
        definition |= {
            "seed": str(self.seed),
            "stop_at_return": spelt(untuned.config.stop_at_return),
            "--over": " ".join(ranges),
            "--column": self.column,
            "--random": spelt(self.at_random),
        }
        record = SearchRecord(self.folder, definition)
        # To notice changed task files, compare them with a begun trial's record, since only a run records
        # which files the environment itself writes.
        for name, trial in record.runs.items():
            if begun := find_run({"log_dir": str(self.folder / name)}):
                task = Task.of(vars(self.plan(UNTUNED, trial.choices).config))
                if changes := task.identity().changes_since(begun.task):
                    raise another_search(self.folder, changes.values())
                break
        return record

    def has_all_trials(self, record: SearchRecord) -> bool:
        """Return whether no more trials will start, because there are enough or too many have failed."""
        states = [trial.state for trial in record.trials.values()]
        return len(states) >= self.trials or (
            states.count(FAILED) >= MOST_FAILURES and FINISHED not in states
        )

    def final(self, record: SearchRecord) -> dict[str, dict[str, Trial]]:
        """Return the final round's runs, started or not, by finalist and then by folder.

        The result is empty until all trials have ended.
        """
        trials = record.trials
        if not self.has_all_trials(record) or any(trial.state == RUNNING for trial in trials.values()):
            return {}
        players = {name: trials[name].choices for name in rules.finalists(trials, self.finalists)}
        if players:
            players[UNTUNED] = {}
        first = self.seed * SEEDS_PER_SEARCH + FIRST_FINAL_SEED
        final = {}
        for player, choices in players.items():
            seeds = {
                f"{FINALS}/{Path(player).name},seed={n}": n for n in range(first, first + self.final_seeds)
            }
            final[player] = {
                name: record.runs.get(name, Trial(choices, seed)) for name, seed in seeds.items()
            }
        return final

    def unfinished(self, record: SearchRecord) -> dict[str, Trial]:
        """Return the runs that are in progress, were interrupted, or wait to start in the final round."""
        final = {name: run for runs in self.final(record).values() for name, run in runs.items()}
        return {name: run for name, run in (record.trials | final).items() if run.state == RUNNING}

    def is_reached(self, record: SearchRecord) -> bool:
        """Return whether the search is complete."""
        return self.has_all_trials(record) and not self.unfinished(record)


class Search(Sweep):
    """Runs a search's trials, and then its final round.

    Several processes may work on one search. As in a sweep, a run belongs to the process that has locked its
    output file.
    """

    def __init__(
        self, goal: Goal, record: SearchRecord, most_jobs: int | None, say: Callable[[str], None]
    ) -> None:
        super().__init__([], most_jobs, say)
        self._goal = goal
        self._record = record

    def _opening(self) -> str:
        ended = sum(trial.state != RUNNING for trial in self._record.trials.values())
        return f"{self._goal.trials} trials, of which {ended} have ended."

    def _has_work(self) -> bool:
        return bool(self._running) or not self._goal.is_reached(self._record)

    def _start_what_fits(self) -> None:
        for child in self._running:
            self._require_column(child.run, is_over=False)
            self._judge(child)
        if self._running and not self._fits(self._running[-1]):
            return
        goal = self._goal
        record = self._record
        with record.editing():
            ours = {self._name(child.run) for child in self._running}
            for name, run in goal.unfinished(record).items():
                if name not in ours and self._try(name, run):
                    return
            if not goal.has_all_trials(record):
                trials = list(record.trials.values())
                choices = rules.propose(goal.space, trials, goal.seed, goal.at_random)
                self._try(
                    f"{TRIALS}/{len(trials):03d}", Trial(choices, goal.seed * SEEDS_PER_SEARCH + len(trials))
                )

    def _try(self, name: str, trial: Trial) -> bool:
        """Start a trial if there is room for it. Return False only if another process is running it."""
        self._record.runs[name] = trial
        try:
            child = self._size_up(self._goal.plan(name, trial.choices, trial.seed))
            return not self._fits(child) or self._start(child)
        except (InputError, OSError) as error:
            trial.state = FAILED
            trial.why = str(error)
            self._say(f"FAILED    {name}")
            return True

    def _require_column(self, run: PlannedRun, is_over: bool) -> None:
        """Raise an InputError as soon as a run's log shows that --column does not exist.

        The run can be resumed once the name is corrected.
        """
        column = self._goal.column
        config = run.config
        kind = column.lower().partition("/")[0]
        # Env/ and Extra/ columns appear only after an episode has ended or an extension's phase has run.
        may_come = {"env": config.vec_env_fn, "extra": config.extension}.get(kind) and not is_over
        if may_come or self._record.has_scores:
            return
        log = Sample(run.folder / ("eval.csv" if kind == "eval" else "progress.csv"), 2)
        if VERSUS_RANDOM in log.names and column == RECENT_RETURN:
            raise InputError(
                f"The mean return is meaningless in the competitive game of {run.folder}. "
                f"Give --column {VERSUS_RANDOM}."
            )
        if len(log) and column.lower() not in map(str.lower, log.names):
            raise InputError(
                f"--column {column} is not in the log of {run.folder}.{did_you_mean(column, log.names)} "
                f"Give one of these, and the search continues: {', '.join(log.names):.2000}"
            )

    def _judge(self, child: Child) -> None:
        """Prune a trial that has just passed a milestone, if its score there is too low."""
        name = self._name(child.run)
        log = child.run.folder / "progress.csv"
        trial = self._record.trials.get(name)
        if self._goal.at_random or trial is None or trial.state != RUNNING:
            return
        ahead = [share * child.run.config.interacts_total for share in MILESTONES][len(trial.milestones) :]
        if not ahead or not (steps := Sample(log, 2).last(STEPS)) >= ahead[0]:
            return
        with self._record.editing():
            trial = self._record.runs[name]
            try:
                trial.milestones.append(_score_until(self._curve(child.run), ahead[0]))
            except InputError:  # InputError means that the trial has not logged the score's column yet.
                trial.milestones.append(None)
            if rules.is_hopeless(trial, list(self._record.trials.values())):
                trial.state = PRUNED
                trial.steps = int(steps)
        if trial.state != RUNNING and child.process:
            child.process.terminate()

    def _ended(self, child: Child, failure: str | None) -> None:
        name = self._name(child.run)
        with self._record.editing():
            self._require_column(child.run, is_over=not failure)
            trial = self._record.runs[name]
            trial.steps = int(Sample(child.run.folder / "progress.csv", 2).steps.max(initial=0))
            if trial.state == RUNNING and (failure := failure or self._score(trial, child.run)):
                trial.state = DIVERGED if "non-finite" in failure.lower() else FAILED
                trial.why = failure
        score = trial.milestones[-1] if trial.state == PRUNED else trial.score
        outcome = ("" if score is None else f"{score:.4g} with ") + (
            as_words(trial.choices) or "the given settings"
        )
        self._say(f"{trial.state.replace(FAILED, 'FAILED'):<10}{name}: {outcome}")

    def _score(self, trial: Trial, run: PlannedRun) -> str | None:
        """Store a finished run's score in `trial`. Return the reason if it has no score, and else None."""
        try:
            curve = self._curve(run)
        except InputError as error:
            return str(error)
        last = curve
        # EpRewRecent stays empty until every environment has finished an episode, so EpRewMean stands in.
        if not len(curve.steps) and self._goal.column == RECENT_RETURN:
            last = read_run(curve.log, MEAN_RETURN, None, None)
        if not len(last.steps):
            return f"It logged no value of {self._goal.column}. Train for longer, or choose another --column."
        trial.state = FINISHED
        trial.score = final_score(last.steps, last.values)
        trial.milestones = [_score_until(curve, share * run.config.interacts_total) for share in MILESTONES]
        return None

    def _curve(self, run: PlannedRun) -> Run:
        return read_run(run.folder / "progress.csv", self._goal.column, None, None)

    def _name(self, run: PlannedRun) -> str:
        return str(run.folder.relative_to(self._goal.folder))


def _score_until(curve: Run, steps: float) -> float | None:
    """Return the mean of the last fifth of the rows up to `steps`. A single row is too noisy to prune by."""
    values = curve.values[curve.steps <= steps]
    return float(values[len(values) * 4 // 5 :].mean()) if len(values) else None


def as_words(choices: dict[str, str]) -> str:
    """Format a trial's values as "name=value name=value"."""
    return " ".join(f"{name}={value}" for name, value in choices.items())
