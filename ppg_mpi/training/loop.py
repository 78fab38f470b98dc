"""The training loop: collect a rollout, then run each phase that is due. Start reading at `_run`."""

import math
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

from ppg_mpi.data.collect import collect
from ppg_mpi.data.collect_games import collection_for
from ppg_mpi.data.episodes import episode_columns, has_reached, normalized_column
from ppg_mpi.data.opponents import Snapshots
from ppg_mpi.data.preemption import LENGTH_COLUMN, Preemption
from ppg_mpi.data.randomness import Purpose, seed_globals
from ppg_mpi.data.ring import Notes, Ring
from ppg_mpi.envs.protocol import Wrapped
from ppg_mpi.envs.wrapper_state import WrapperState
from ppg_mpi.errors import EnvironmentFailed, InputError, exit_is_failure
from ppg_mpi.machine.inference import Inference
from ppg_mpi.machine.memory import peak_bytes
from ppg_mpi.machine.runtime import torch_threads
from ppg_mpi.models.build import weights_of
from ppg_mpi.parallel.moments import gather_parts, pool
from ppg_mpi.state.generators import borrowed_generators
from ppg_mpi.training.assembly import Assembly
from ppg_mpi.training.aux_phase import AuxPhase
from ppg_mpi.training.base_phase import BasePhase, Row
from ppg_mpi.training.cloning import Cloning
from ppg_mpi.training.end_of_iteration import EndOfIteration
from ppg_mpi.training.health import waiting_columns
from ppg_mpi.training.overlap import Overlap
from ppg_mpi.training.policy_change import policy_columns
from ppg_mpi.training.policy_phase import PolicyPhase
from ppg_mpi.training.self_play import SelfPlay
from ppg_mpi.training.user_phase import UserPhase
from ppg_mpi.training.users_state import UsersState
from ppg_mpi.training.value_replay import ValueReplay


class TrainingLoop(Assembly):
    """All of `ppg_mpi.Trainer` that needs no files."""

    origin: dict[str, Any] | None = None  # about the weights that it started from, if those were not new
    overlap: Overlap | None = None
    cloning: Cloning | None = None
    wrapper_state: WrapperState | None = None  # Only rank 0 keeps it up to date, from its first environment.

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.iteration = 0  # how many have ended
        self.interacts = 0  # steps trained on so far, over all workers
        self._last_steps = self.steps_per_iteration  # fewer, if the last iteration's rollouts were preempted
        self.preemption = Preemption(self.setup.config, self.world) if self.config.preempt else None
        self.seconds = 0.0
        self._failures = 0  # of all workers' environments
        self.failure_news: list[str] = []  # A line for each of those. Its reader clears it.
        self._stats: Row = {}
        self._stopped_under: list[float | None] | None = None
        self._has_advanced = False  # Since it was made or resumed.
        self._running = self._run()
        self._tasks = self.setup.task.parts
        self._snapshots = Snapshots(self.model, self.runtime)
        self._collect_rollout = partial(collect, kind=collection_for(self.workers[0], self._snapshots))
        try:
            with exit_is_failure(), self.runtime.active():
                self.phases = self._make_phases()
        except BaseException:
            self.close()
            raise
        self._learners = {learner.name: learner for phase in self.phases for learner in phase.learners}
        self.users_state = UsersState(
            self.workers,
            self._hooks.attributes if self._hooks else None,
            [learner.optimizer_state for learner in self._learners.values()],
            self.model.training_modules,
        )
        reads = [phase.reads for phase in self.phases]
        kept_fields = None if None in reads else {name for own in reads for name in own or ()}
        keep = max(phase.keep for phase in self.phases)
        self.ring = Ring(self.setup.config, self.workers, self.runtime, keep, kept_fields, self.memory.frames)
        self._acting = Inference(self.model, self.runtime)
        if self.config.overlap:
            self.overlap = Overlap(self.config, self.model, self.runtime, self.workers[0].envs)
        if self._hooks:
            self._hooks.tensors.note_buffers()  # The learners' solvers have given every rank those of rank 0.

    def _make_phases(self) -> list[BasePhase]:
        """In the order in which they run. A new one needs a name in extension.py's BUILT_IN_NAMES too."""
        parts: Any = self.setup, self.runtime, self.model, self._hooks, self.workers
        self.policy_phase = PolicyPhase(*parts)
        users = [UserPhase(phase, *parts) for phase in (self._hooks.phases if self._hooks else ())]
        auxiliary = [AuxPhase(self.policy_phase.ewma, *parts)] if self.config.has_aux_phase else []
        replay = [ValueReplay(self.policy_phase.returns, *parts)] if self.config.replay_rollouts else []
        games: list[BasePhase] = []
        if self.is_a_contest:
            games = [SelfPlay(self._snapshots, self.setup, self.runtime, self.model, self.workers)]
        first = []
        if self.config.demonstrations:
            statistics = self.policy_phase.obs_statistics
            self.cloning = Cloning(statistics, self.action_spec, self.setup, self.runtime, self.model)
            first = [self.cloning]
        return [
            *first,
            self.policy_phase,
            *replay,
            *users,
            *games,
            EndOfIteration(self._end_iteration),
            *auxiliary,
        ]

    def _run(self) -> Iterator[Row | None]:
        """The whole schedule. It yields wherever the run may be saved. `advance` takes it on from there."""
        has_learned = False  # The first iteration makes the ring's fields and the graphs, on one thread.
        while True:
            if self.phase is None:  # A resumed run may be inside a phase.
                overlap = self._usable_overlap() if has_learned else None
                if overlap is None:
                    self._collect()
                self.policy_phase.returns.note_progress(self.interacts)
                for phase in self.phases:
                    phase.due = (self.iteration + 1) % phase.every == 0
                if overlap:
                    self._collect_while_learning(overlap)
                has_learned = True
            for phase in self.phases:
                if phase.due:
                    yield from phase.train(self.ring, self.iteration, self.lr_schedule.factor(self.interacts))

    def _collect(self) -> None:
        """Until a rollout has waited `staleness` iterations."""
        measure = self.runtime.stopwatch.measure
        ring = self.ring
        overlap = self._usable_overlap()
        acting = overlap.acting() if overlap else self._acting
        self.lr_schedule.require_a_rate(self.interacts)
        while ring.collected - ring.trained <= self.config.staleness:
            if self.preemption:
                self.world.start_race()
            # The time at the end of the block is spent waiting for slower ranks.
            with measure("communication"), self.world.sharing_errors(), measure("inference"):
                notes = self._collect_rollout(
                    self.workers, ring, acting, self.runtime, bool(self._hooks), self.preemption
                )
            self._add_rollout(notes)

    def _collect_while_learning(self, overlap: Overlap) -> None:
        """One rollout, and meanwhile the policy phase on the oldest that waits."""
        measure = self.runtime.stopwatch.measure
        ring = self.ring
        self.lr_schedule.require_a_rate(self.interacts)
        ring.make_room(ring.collected)
        learning = self.policy_phase.train(ring, self.iteration, self.lr_schedule.factor(self.interacts))
        collecting = partial(
            self._collect_rollout, self.workers, ring, overlap.acting(), self.runtime, extended=False
        )
        with measure("communication"), self.world.sharing_errors(), measure("inference"):
            notes = overlap.run(lambda: list(learning), collecting)
        self._add_rollout(notes)

    def _usable_overlap(self) -> Overlap | None:
        """The ranks must agree, since they then make their collectives in another order."""
        if self.overlap is None or any(self.world.allgather(self.overlap.why_in_turn is not None)):
            return None
        return self.overlap

    def _add_rollout(self, notes: dict[int, Notes]) -> None:
        if self.config.env_restarts:
            self._count_failures()
        if self._hooks:
            with self.runtime.stopwatch.measure("inference"):
                self._hooks.write_rewards(self.ring, notes.keys())
        self.ring.add(notes)
        if self.world.rank == 0 and (wrappers := getattr(self.workers[0].envs, "wrappers", None)):
            self.wrapper_state = wrappers.state() or self.wrapper_state

    def _count_failures(self) -> None:
        """Each worker knows only its own, and the limit is for the run. Collective."""
        parts = gather_parts(self.world, ((one.restarts.failures, one.restarts.news) for one in self.workers))
        self._failures = sum(count for count, _ in parts)
        news = [line for _, lines in parts for line in lines]
        for worker in self.workers:
            worker.restarts.news = []
        if news and self._failures > self.config.env_restarts:
            raise EnvironmentFailed(news[-1])
        self.failure_news += news

    def read_demonstrations(self) -> None:
        """The loop touches no file, so this is for a subclass."""

    def adopt_wrappers(self, state: WrapperState) -> list[str]:
        """Start from the state of another run's wrappers. Returns those that this run lacks."""
        self.wrapper_state = state
        for worker in self.workers:
            if not isinstance(worker.envs, Wrapped):
                return list(state["layers"])
            with borrowed_generators():
                seed_globals(self.setup.seed, Purpose.FIRST_EPISODES, worker.index)
                lacking = worker.envs.adopt_wrappers(state, frozen=False)
        return lacking

    def _end_iteration(self) -> Row:
        episodes = pool(self.world, [worker.episodes.report(self.setup.workers) for worker in self.workers])
        if self.preemption:
            lengths = (self.policy_phase.columns[LENGTH_COLUMN.format(i)] for i in range(self.setup.workers))
            self._last_steps = self.setup.config.num_envs * int(sum(lengths))
        self.iteration = self.iteration + 1
        self.interacts = self.interacts + self._last_steps
        self.lr_schedule.next_iteration(self.interacts)
        self._tell_extensions_the_progress()
        if self.config.stop_at_return is not None and has_reached(episodes, self.config.stop_at_return):
            self.finish_early()
        row = episode_columns(episodes, self.config.log_new_eps)
        row |= normalized_column(row, self._tasks)
        if self.config.env_restarts:
            row["Misc/EnvRestarts"] = self._failures
        for phase in self.phases:
            row = row | phase.columns
            phase.columns = {}
        if self.config.objective == "none":
            is_kept = any(isinstance(phase, UserPhase) for phase in self.phases)
            row |= policy_columns(self.setup, self.world, self.ring, self._acting, is_kept)
        return row

    def _tell_extensions_the_progress(self) -> None:
        if self._hooks:
            self._hooks.note_progress(self.interacts / max(self.config.interacts_total, 1))

    @exit_is_failure()
    def advance(self) -> Row | None:
        """The smallest piece of work: one update of a resumable phase, or else the iteration up to the next.

        Returns the row that it finished, if any: an iteration's, or one for the log of the phase that it
        began in.
        """
        start = time.perf_counter()
        iteration = self.iteration
        if self.phase is None or not self._has_advanced:
            self.runtime.follow_model()  # Between iterations, its user may have changed it.
        self._has_advanced = True
        with self.runtime.active(), self.runtime.explaining_a_full_device():
            try:
                row = next(self._running)
            except BaseException:
                self._running = self._run()  # An exception ends a generator.
                raise
        if self.phase is None:
            # What the phase that looks back furthest will read, less the rollouts that come before it is due.
            needed = max(phase.keep - 1 - (-self.iteration - 1) % phase.every for phase in self.phases)
            self.ring.forget_all_but(needed)
        self.seconds += time.perf_counter() - start
        row = row and {"Iter": self.iteration - 1, "Misc/InteractCount": self.interacts} | row
        if row and self.iteration > iteration:
            row = self._stats = row | self._cost_columns()
        return row and dict(row)

    def step(self) -> Row:
        """One iteration, with the phases that follow it unless it finishes the run.

        The first call clones the demonstrations before that. With `interacts_total=0`, it does only this.
        """
        iteration = self.iteration
        if self.is_cloning and not self.config.interacts_total:
            while self.is_cloning:
                self.advance()
            return self.stats()
        self.lr_schedule.require_a_rate(self.interacts)
        try:
            while self.iteration == iteration or (self.phase and not self.finished):
                self.advance()
        except EnvironmentFailed as failure:
            error = failure.for_the_caller(self.world.size)
            raise error from error.__cause__
        return self.stats()

    def close(self) -> None:
        super().close()
        if self.overlap:
            self.overlap.close()

    @property
    def phase(self) -> BasePhase | None:
        """The one that is under way or comes next. None between iterations."""
        return next((phase for phase in self.phases if phase.due), None)

    @property
    def aux_phase_due(self) -> bool:
        return isinstance(self.phase, AuxPhase)

    @property
    def expected_iterations(self) -> int:
        """In the whole run, if the rest are as long as those so far."""
        each = self.interacts / self.iteration if self.iteration else self.steps_per_iteration
        return self.iteration + max(0, math.ceil((self.config.interacts_total - self.interacts) / each))

    @property
    def is_cloning(self) -> bool:
        return self.cloning is not None and self.cloning.due

    @property
    def finished(self) -> bool:
        if self.is_cloning:
            return False
        return self.interacts >= self.config.interacts_total or self._stopped_under == self._goals()

    def finish_early(self) -> None:
        """The run stays finished, also across a resume, until it is given other goals."""
        self._stopped_under = self._goals()

    def _goals(self) -> list[float | None]:
        return [self.config.interacts_total, self.config.stop_at_return]

    def is_due(self, every: int | None) -> bool:
        """Whether the last iteration passed a multiple of `every` steps, or ended the run."""
        return every is not None and (self.interacts % every < self._last_steps or self.finished)

    def stats(self) -> Row:
        """The last iteration's row of progress.csv; empty before the first."""
        return dict(self._stats)

    def count_seconds(self, seconds: float) -> Row:
        """Add time that was spent on the last iteration outside the loop. Returns its row."""
        self.seconds += seconds
        self._stats |= {"Misc/TimeElapsed": self.seconds, "IPS_total": self.interacts / self.seconds}
        return self.stats()

    def _cost_columns(self) -> Row:
        ours = {
            "Misc/TimeElapsed": self.seconds,
            "IPS_total": self.interacts / self.seconds,
            "CpuMaxMemory": peak_bytes(),
        }
        ranks = self.world.allgather(ours | self.runtime.stopwatch.lap())
        return (
            ranks[0] | {"CpuMaxMemory": max(rank["CpuMaxMemory"] for rank in ranks)} | waiting_columns(ranks)
        )

    def check_synced(self) -> bool:
        """Whether all ranks have the same weights, bit for bit. Every rank must ask, and gets the same
        answer.
        """
        return next(iter(self._learners.values())).solver.check_synced()

    @property
    def unsaved(self) -> list[str]:
        """What users' objects hold that no checkpoint can."""
        return self.users_state.unsaved

    # A job calls it at every iteration. Threads that woke to copy would then spin on other ranks' cores.
    @torch_threads(1)
    def state_dict(self, *, borrowed: bool = False) -> dict[str, Any]:
        """A snapshot that further training leaves alone: what all ranks share, and this rank's workers.

        A `borrowed` one copies no rollouts. It must be written at once or, if it was taken between
        iterations, before the end of the next.
        """
        shared = {
            "iteration": self.iteration,
            "seconds": self.seconds,
            "stats": self.stats(),
            "stopped_under": self._stopped_under,
            "schedule": {"total": self.lr_schedule.total, "cap": self.lr_schedule.cap},
            "weights": weights_of(self.model),
            "phases": {phase.name: phase.state_dict() for phase in self.phases},
            "learners": {name: learner.state_dict() for name, learner in self._learners.items()},
            "extension": self._hooks and self._hooks.tensors.state_dict(),
        }
        if self.wrapper_state:
            shared["wrappers"] = self.wrapper_state
        if self._hooks and self._hooks.info_keys.unseen:
            shared["unseen_info_keys"] = list(self._hooks.info_keys.unseen)
        workers = {
            worker.index: worker.state_dict()
            | {
                "rollouts": self.ring.state_dict(worker.index, copy=not borrowed),
                "metrics": {name: one.sums.state_dict(worker.index) for name, one in self._learners.items()},
                "extension": self._hooks and self._hooks.attributes.state_dict(worker.index),
            }
            for worker in self.workers
        }
        return {"shared": shared, "workers": workers}

    @exit_is_failure()
    def load_state_dict(self, state: dict[str, Any]) -> list[int]:
        """Returns those of this rank's workers whose environments had to begin new episodes."""
        shared = state["shared"]
        self._running = self._run()
        self._has_advanced = False
        if differing := shared["phases"].keys() ^ {phase.name for phase in self.phases}:
            raise InputError(
                f"The checkpoint does not fit the extension, which differs in the phase {min(differing)}. "
                "Resume with the extension that the run began with."
            )
        self.iteration = shared["iteration"]
        self.seconds = shared["seconds"]
        self._stats = shared["stats"]
        self.interacts = int(self._stats.get("Misc/InteractCount", self.iteration * self.steps_per_iteration))
        self._stopped_under = shared["stopped_under"]
        self.lr_schedule.cap = shared["schedule"]["cap"]
        if self.iteration and (old_total := shared["schedule"]["total"]) < self.lr_schedule.total:
            self.lr_schedule.extend(old_total, self.interacts - self.steps_per_iteration, self.interacts)
        self.model.load_state_dict(shared["weights"])
        self.wrapper_state = shared.get("wrappers")
        if self._hooks:
            self._hooks.tensors.load_state_dict(shared["extension"])
            self._hooks.info_keys.unseen = list(shared.get("unseen_info_keys", ()))
        self._tell_extensions_the_progress()
        for phase in self.phases:
            phase.load_state_dict(shared["phases"][phase.name])
        restarted = []
        lost = []
        for name, learner in self._learners.items():
            learner.load_state_dict(shared["learners"][name])
            lost += shared["learners"][name].get("lost", [])
        for worker in self.workers:
            self.world.tick()
            own = state["workers"][worker.index]
            for name in own["metrics"].keys() & self._learners.keys():
                self._learners[name].sums.load_state_dict(worker.index, own["metrics"][name])
            self.ring.load_state_dict(worker.index, own["rollouts"])
            with borrowed_generators():
                seed_globals(self.setup.seed, Purpose.MAKING_ENVIRONMENTS, worker.index, self.iteration)
                try:
                    exact = worker.load_state_dict(own)
                except Exception as error:
                    if isinstance(error, InputError) or not own["envs"].get("unsaved"):
                        raise
                    names = ", ".join(own["envs"]["unsaved"])
                    raise InputError(
                        f"The checkpoint could not hold {names}, without which the environment raised "
                        f"{error!r:.200}. Start a new run from these weights, with init_from."
                    ) from error
            if not exact:
                restarted.append(worker.index)
                lost += [] if self.config.fresh_episodes else own["envs"].get("unsaved", [])
            lost += own["envs"].get("lost", [])
            # After the environments, which call the extension's episode_options if they restart.
            if self._hooks:
                lost += self._hooks.attributes.load_state_dict(worker.index, own["extension"])
        lost += self.users_state.not_restored
        if lost and not self.config.lossy_resume:
            raise InputError(
                f"The checkpoint could not hold {', '.join(dict.fromkeys(lost))}, which would go back to its "
                "start. Add --lossy_resume to go on all the same. For an exact resume of later runs, give "
                "the object that holds it the methods state_dict and load_state_dict."
            )
        return restarted
