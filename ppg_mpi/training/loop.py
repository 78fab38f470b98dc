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
    """The part of `ppg_mpi.Trainer` that trains, and that reads and writes no files.

    Its arguments are those of Assembly.
    """

    # `origin` describes where the initial weights were loaded from, or is None for random ones.
    origin: dict[str, Any] | None = None
    overlap: Overlap | None = None
    cloning: Cloning | None = None
    # `wrapper_state` is the state of the first environment's wrappers. Only rank 0 keeps it up to date.
    wrapper_state: WrapperState | None = None

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.iteration = 0  # `iteration` counts the iterations that have ended.
        self.interacts = 0  # `interacts` counts the steps trained on so far, over all workers.
        # `_last_steps` counts the last iteration's steps, which are fewer than usual if
        # preemption cut rollouts short.
        self._last_steps = self.steps_per_iteration
        self.preemption = Preemption(self.setup.config, self.world) if self.config.preempt else None
        self.seconds = 0.0
        self._failures = 0  # `_failures` counts the environment failures, over all workers.
        # `failure_news` holds a message for each new environment failure. The code that
        # prints them clears it.
        self.failure_news: list[str] = []
        self._stats: Row = {}
        self._stopped_under: list[float | None] | None = None
        # `_has_advanced` is true once `advance` has run since the loop was made or resumed.
        self._has_advanced = False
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
            # The extensions' buffers are noted again, because making each MPISolver has
            # overwritten them with rank 0's.
            self._hooks.tensors.note_buffers()

    def _make_phases(self) -> list[BasePhase]:
        """Return the phases in running order. A new phase's name must be added to BUILT_IN_NAMES too."""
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
        """Run the whole schedule, as a generator that yields wherever the run may be saved.

        Each call of `advance` runs this generator to its next yield.
        """
        # The first iteration does not collect and learn at the same time, so that the ring buffer's fields
        # and the CUDA graphs are made on one thread.
        has_learned = False
        while True:
            # A run that resumes in the middle of a phase finishes that phase before it collects again.
            if self.phase is None:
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
        """Collect until `staleness` + 1 rollouts are waiting to be trained on."""
        measure = self.runtime.stopwatch.measure
        ring = self.ring
        overlap = self._usable_overlap()
        acting = overlap.acting() if overlap else self._acting
        self.lr_schedule.require_positive_lr(self.interacts)
        while ring.collected - ring.trained <= self.config.staleness:
            if self.preemption:
                self.world.start_race()
            # Leaving `sharing_errors` waits for slower ranks, and that time counts as communication.
            with measure("communication"), self.world.sharing_errors(), measure("inference"):
                notes = self._collect_rollout(
                    self.workers, ring, acting, self.runtime, bool(self._hooks), self.preemption
                )
            self._add_rollout(notes)

    def _collect_while_learning(self, overlap: Overlap) -> None:
        """Collect one rollout, while the policy phase trains on the oldest waiting one in another thread."""
        measure = self.runtime.stopwatch.measure
        ring = self.ring
        self.lr_schedule.require_positive_lr(self.interacts)
        ring.make_room(ring.collected)
        learning = self.policy_phase.train(ring, self.iteration, self.lr_schedule.factor(self.interacts))
        collecting = partial(
            self._collect_rollout, self.workers, ring, overlap.acting(), self.runtime, extended=False
        )
        with measure("communication"), self.world.sharing_errors(), measure("inference"):
            notes = overlap.run(lambda: list(learning), collecting)
        self._add_rollout(notes)

    def _usable_overlap(self) -> Overlap | None:
        """Return the Overlap if every rank can use it now, and otherwise None.

        The ranks must agree, because overlapping changes the order of their collective operations.
        """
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
        """Check all workers' environment failures against `env_restarts`. All ranks must call this."""
        parts = gather_parts(self.world, ((one.restarts.failures, one.restarts.news) for one in self.workers))
        self._failures = sum(count for count, _ in parts)
        news = [line for _, lines in parts for line in lines]
        for worker in self.workers:
            worker.restarts.news = []
        if news and self._failures > self.config.env_restarts:
            raise EnvironmentFailed(news[-1])
        self.failure_news += news

    def read_demonstrations(self) -> None:
        """Load the demonstrations to clone. A subclass implements this, since the loop reads no files."""

    def adopt_wrappers(self, state: WrapperState) -> list[str]:
        """Give the environment wrappers another run's state. Return the wrappers that this run lacks."""
        self.wrapper_state = state
        for worker in self.workers:
            if not isinstance(worker.envs, Wrapped):
                return list(state["layers"])
            with borrowed_generators():
                seed_globals(self.setup.seed, Purpose.FIRST_EPISODES, worker.index)
                lacking = worker.envs.adopt_wrappers(state, frozen=False)
        return lacking

    def _end_iteration(self) -> Row:
        """Count the iteration, check `stop_at_return`, and return the iteration's row of progress.csv."""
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
        """Do the smallest piece of work after which the run can be saved. All ranks must call this together.

        That is one update of a resumable phase, such as the auxiliary phase. Elsewhere it is all the work up
        to the next such update, or up to the iteration's row.

        Returns:
            The log row that this work completed, or None. The row is an iteration's, or belongs to the log of
            the phase in which the call began.
        """
        start = time.perf_counter()
        iteration = self.iteration
        if self.phase is None or not self._has_advanced:
            # The kernels are checked against the model again, since the user may have changed
            # it between iterations.
            self.runtime.follow_model()
        self._has_advanced = True
        with self.runtime.active(), self.runtime.explaining_a_full_device():
            try:
                row = next(self._running)
            except BaseException:
                # An exception ends the generator `_running`, so the next `advance` needs a new one.
                self._running = self._run()
                raise
        if self.phase is None:
            # Each phase will read its last `keep` rollouts when it is next due. The ring buffer keeps those
            # of them that have been collected already.
            needed = max(phase.keep - 1 - (-self.iteration - 1) % phase.every for phase in self.phases)
            self.ring.forget_all_but(needed)
        self.seconds += time.perf_counter() - start
        if not row:
            return row
        row = {"Iter": self.iteration - 1, "Misc/InteractCount": self.interacts} | row
        if self.iteration > iteration:
            row = self._stats = row | self._cost_columns()
        return dict(row)

    def step(self) -> Row:
        """Run one iteration: collect a rollout and train on it. All ranks must call this together.

        An auxiliary phase that is due afterwards runs too, unless the iteration has finished the run. If the
        run has demonstrations, the first call clones them first. With `interacts_total=0` it only clones.

        Returns:
            The iteration's row of progress.csv, as a dict by column name.
        """
        iteration = self.iteration
        if self.is_cloning and not self.config.interacts_total:
            while self.is_cloning:
                self.advance()
            return self.stats()
        self.lr_schedule.require_positive_lr(self.interacts)
        try:
            while self.iteration == iteration or (self.phase and not self.finished):
                self.advance()
        except EnvironmentFailed as failure:
            error = failure.for_the_caller(self.world.size)
            raise error from error.__cause__
        return self.stats()

    def close(self) -> None:
        """Close the environments, and end the learning thread of `overlap`."""
        super().close()
        if self.overlap:
            self.overlap.close()

    @property
    def phase(self) -> BasePhase | None:
        """The phase that is under way or comes next, or None between iterations."""
        return next((phase for phase in self.phases if phase.due), None)

    @property
    def aux_phase_due(self) -> bool:
        """Whether the auxiliary phase is under way or comes next."""
        return isinstance(self.phase, AuxPhase)

    @property
    def expected_iterations(self) -> int:
        """The run's total number of iterations, if the remaining ones have as many steps as those so far."""
        each = self.interacts / self.iteration if self.iteration else self.steps_per_iteration
        return self.iteration + max(0, math.ceil((self.config.interacts_total - self.interacts) / each))

    @property
    def is_cloning(self) -> bool:
        """Whether the run still has demonstrations to clone."""
        return self.cloning is not None and self.cloning.due

    @property
    def finished(self) -> bool:
        """Whether the run has trained on `interacts_total` steps, or has been finished early."""
        if self.is_cloning:
            return False
        return self.interacts >= self.config.interacts_total or self._stopped_under == self._goals()

    def finish_early(self) -> None:
        """Mark the run as finished.

        It stays finished, even after a resume, until `interacts_total` or `stop_at_return` changes.
        """
        self._stopped_under = self._goals()

    def _goals(self) -> list[float | None]:
        return [self.config.interacts_total, self.config.stop_at_return]

    def is_due(self, every: int | None) -> bool:
        """Whether the last iteration passed a multiple of `every` steps, or ended the run."""
        return every is not None and (self.interacts % every < self._last_steps or self.finished)

    def stats(self) -> Row:
        """Return the last iteration's row of progress.csv, or an empty dict before the first iteration."""
        return dict(self._stats)

    def count_seconds(self, seconds: float) -> Row:
        """Add time that was spent outside the loop to the last iteration, and return its updated row."""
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
        """Return whether all ranks have bit-identical weights. All ranks must call this together."""
        return next(iter(self._learners.values())).solver.check_synced()

    @property
    def unsaved(self) -> list[str]:
        """The names of the things in users' objects that a checkpoint cannot save."""
        return self.users_state.unsaved

    # The run's state is copied in every iteration, on one thread: further torch threads would afterwards spin
    # on the other ranks' cores.
    @torch_threads(1)
    def state_dict(self, *, borrowed: bool = False) -> dict[str, Any]:
        """Return a snapshot of the run, which further training does not change.

        Args:
            borrowed: If true, the rollouts are not copied. The snapshot must then be written at once or, if
                it was taken between iterations, before the next iteration ends.

        Returns:
            A dict. "shared" holds what is the same on all ranks, and "workers" holds the state of each of
            this rank's workers, by index.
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
        """Restore the run from a snapshot.

        Args:
            state: A result of `state_dict`, whose "workers" include all of this rank's workers.

        Returns:
            The indices of this rank's workers whose environments had to begin new episodes.

        Raises:
            InputError: The snapshot does not fit this run, or it lacks some state and `lossy_resume` is not
                set.
        """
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
            self.world.heartbeat()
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
            # The extension's attributes are restored last, because environments that restart call its
            # episode_options, which may change them.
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
