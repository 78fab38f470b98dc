"""Evaluating a policy on a fixed set of episodes.

Each episode has its own environment and random generator, and runs to its end. Stopping at the first N
episodes to finish would favour short ones. Episodes run in fixed groups that are divided among the ranks, so
the model sees the same batches, and the results are bit-identical, for any number of ranks.

A batched simulator (`vec_env_fn`) is created only once. Each of its environments runs a number of episodes
that is fixed beforehand.
"""

import functools
import statistics
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from typing import Any, cast

import numpy as np

from ppg_mpi.config import Config
from ppg_mpi.data.demonstrations import Demonstration
from ppg_mpi.data.episodes import numbers_in
from ppg_mpi.data.matches import RANDOM, Contestant, is_a_contest, play_games
from ppg_mpi.data.randomness import Purpose, seed_globals
from ppg_mpi.envs import Masked, Step, VecEnv
from ppg_mpi.envs.games import LEVEL_COUNT
from ppg_mpi.envs.masks import require_a_legal_action
from ppg_mpi.envs.mixed import wrappers_of
from ppg_mpi.envs.protocol import Wrapped
from ppg_mpi.envs.restarts import Restarts
from ppg_mpi.envs.seats import Seating, seat_names, takes_turns
from ppg_mpi.envs.spaces import as_array
from ppg_mpi.envs.task import Task
from ppg_mpi.envs.wrapper_state import Scaling, WrapperState
from ppg_mpi.errors import EnvironmentFailed, exit_is_failure
from ppg_mpi.evaluation.tape import Tape
from ppg_mpi.machine.runtime import torch_threads
from ppg_mpi.models.acting import choose_actions
from ppg_mpi.models.phasic import PhasicValueModel
from ppg_mpi.parallel.world import World
from ppg_mpi.runs.printing import print_note
from ppg_mpi.state.generators import borrowed_generators

GROUP_SIZE = 16
# MAX_STEPS, the default limit on an evaluation episode, is above the time limits of Procgen (6,000) and Atari
# with frame skip (27,000).
MAX_STEPS = 30_000
# best.safetensors is selected on TRAINING_SEED's episodes, so an unbiased score needs a different seed.
TRAINING_SEED = 0
DEFAULT_SEED = 1


@dataclass(frozen=True)
class Episode:
    """An evaluation episode: its level and seed, and its results once it has been run."""

    levels: str  # `levels` is "train" for the levels that the run trained on, or "unseen".
    level: int | None  # `level` is None if the task has no levels.
    seed: int
    reward: float = 0.0
    length: int = 0
    finished: bool = False
    # `info` holds the info entries that `log_info` names, from the episode's last step.
    info: dict[str, float] = field(default_factory=dict)
    # `agents` holds each agent's return, and `reward` is their mean.
    agents: dict[str, float] = field(default_factory=dict)
    # `number` is the episode's index in the evaluation. In a competitive game, it decides the policy's side.
    number: int = 0
    task: str = ""  # `task` names the episode's task, if the run has several.
    # `recorded` holds the episode's steps as demonstrations, if `Player.records` is set.
    recorded: tuple[Demonstration, ...] = field(default=(), compare=False)
    # In a game against a random opponent, `reward` and `agents` cover only the policy's side.
    against_random: bool = False


def held_out_levels(task: Task) -> str:
    """Return the set of levels that gives the held-out score: "unseen" if the task has any, else "train"."""
    return "unseen" if task.has_unseen_levels else "train"


def plan_episodes(task: Task, levels: str, count: int, seed: int) -> list[Episode]:
    """Choose the level and seed of each evaluation episode.

    Levels are drawn at random, and none is repeated until all have been used. A task's cases, such as a
    character's motion clips, count as its levels, and each gets at least one episode.

    Args:
        task: The task. A list of tasks gets `count` episodes of each, interleaved.
        levels: "train" or "unseen".
        count: The number of episodes.
        seed: Determines the levels and the episodes' seeds.
    """
    if task.parts:
        plans = [
            [replace(episode, task=part.name) for episode in plan_episodes(part, levels, count, seed)]
            for part in task.parts
        ]
        return [episode for one_of_each in zip(*plans, strict=True) for episode in one_of_each]
    rng = np.random.default_rng([seed, levels == "unseen"])
    cases = task.scoring.count_cases(task.env_kwargs)
    seeds = rng.integers(2**31, size=max(count, cases)).tolist()
    if cases > 1:
        return [Episode(levels, index % cases, one, number=index) for index, one in enumerate(seeds)]
    if task.procgen is None or task.procgen[1] == "exploration":
        return [Episode(levels, None, one, number=number) for number, one in enumerate(seeds)]
    start = task.start_level
    trained = task.num_levels or LEVEL_COUNT
    available = LEVEL_COUNT - trained if levels == "unseen" else trained
    drawn = np.resize(rng.choice(available, min(count, available), replace=False), count)
    chosen = drawn + trained * (drawn >= start) if levels == "unseen" else drawn + start
    return [Episode(levels, level, one) for level, one in zip(chosen.tolist(), seeds, strict=True)]


def task_of(task: Task, episode: Episode) -> Task:
    """Return the task narrowed to the episode's game, and to its level or case."""
    task = replace(task, env_name=episode.task or task.env_name)
    if task.procgen is None and episode.level is not None:
        return replace(task, case=episode.level)
    return replace(task, num_levels=int(episode.level is not None), start_level=episode.level or 0)


class Played(Restarts):
    """Environments for evaluation, whose wrappers are given the state that they had in training."""

    def __init__(self, player: "Player", task: Task, count: int, seed: int, render: bool) -> None:
        self._player = player
        self._scaling: Scaling | None = None
        make = functools.partial(self._make_for_the_policy, task, count, render)
        super().__init__(make(seed), make, seed, player.env_restarts, "the evaluation")
        self.keep_a_spare()
        self.tape = Tape(self.envs)

    def _make_for_the_policy(self, task: Task, count: int, render: bool, seed: int) -> VecEnv:
        envs = task.make(count, seed, render)
        if state := wrappers_of(task.name, self._player.wrappers):
            lacking = (
                envs.adopt_wrappers(state, frozen=True)
                if isinstance(envs, Wrapped)
                else list(state["layers"])
            )
            if lacking and state["scaling"]:
                self._scaling = Scaling(state, envs.observation_spec)
            elif lacking:
                _warn_once(f"The policy was trained with the wrapper {lacking[0]}, which {task.name} lacks.")
        return envs

    def observe(self) -> np.ndarray:
        """Return the batch of observations, normalised as in training. Raise if any is not finite."""
        obs = as_array(self.envs.observe())
        if self.envs.observation_spec.non_finite_rows(obs):
            raise _non_finite("observation")
        return self._scaling(obs) if self._scaling else obs

    def step(self, action: Any) -> Step:
        """Step the environments, and record the step if the player keeps demonstrations."""
        if not self._player.records:
            return super().step(action)
        self.tape.before_step(self.envs, self.observe(), action)
        failures = self.failures
        step = super().step(action)
        final_obs = None if step.final_obs is None else as_array(step.final_obs)
        if final_obs is not None and self._scaling:
            final_obs = self._scaling(final_obs)
        self.tape.after_step(step, final_obs)
        if self.failures > failures:
            self.tape.clear()
        return step

    def step_and_score(self, action: np.ndarray) -> tuple[Step, np.ndarray | None]:
        """Take a step, and return it with the rewards that count towards the score.

        The rewards are None if the environments failed and were restarted.
        """
        step = self.step(action)
        if self.news:
            print_note(f"warning: {self.news[-1]} Its episode is run again with another seed.")
            self.news = []
            return step, None
        is_own = step.score is not None and not self._player.wrapped_rewards
        reward = _finite("reward", as_array(step.reward))
        return step, as_array(step.score) if is_own else reward


@functools.cache
def _warn_once(text: str) -> None:
    print_note(f"warning: {text}")


@dataclass(frozen=True)
class Player:
    """Runs a model for evaluation episodes on a task."""

    model: PhasicValueModel
    task: Task
    deterministic: bool = False
    # Episodes are cut off after `max_steps` steps, since some environments have no time limit.
    max_steps: int = MAX_STEPS
    log_info: Sequence[str] = ()
    batch_size: int = 1  # `batch_size` is the most environments that evaluation requests from a `vec_env_fn`.
    wrappers: WrapperState | None = None
    # With `wrapped_rewards`, the score sums the rewards that the wrappers return, and not the raw ones.
    wrapped_rewards: bool = False
    # `env_restarts` is how many environment failures are tolerated in each episode, or in a whole simulator.
    env_restarts: int = 0
    # `opponents` is the run's setting of that name. A value above 0 marks the game as competitive.
    opponents: float = 0.0
    records: bool = False  # With `records`, each episode keeps its steps for use as demonstrations.

    @classmethod
    def of(
        cls, model: PhasicValueModel, task: Task, config: Config, wrappers: WrapperState | None
    ) -> "Player":
        """Create a Player with a run's settings, and with its wrappers' saved state."""
        return cls(
            model,
            task,
            task.scoring.deterministic,
            MAX_STEPS,
            config.log_info or (),
            config.num_envs,
            wrappers,
            config.log_wrapped_rewards,
            config.env_restarts,
            config.opponents,
        )

    def play_all(self, episodes: Sequence[Episode], world: World) -> list[Episode]:
        """Divide the episodes among the ranks, run them, and return all results in order.

        Every rank must call this, and every rank gets all the results.
        """
        size = len(episodes) if self.task.is_batched else GROUP_SIZE
        groups = [episodes[start : start + size] for start in range(0, len(episodes), size)]
        with world.sharing_errors():
            mine = []
            for group in groups[world.rank :: world.size]:
                mine.append(self.play(group, world.heartbeat))
                if (
                    world.rank == 0
                    and len(mine) == 1
                    and len(groups) > 1
                    and not any(one.finished for one in mine[0])
                ):
                    print(
                        f"warning: None of the first {len(group)} episodes ended within {self.max_steps:,} "
                        "steps, so the rest may take long. Give the environment a time limit, or give "
                        "ppg-mpi eval a lower --max_steps.",
                        file=sys.stderr,
                        flush=True,
                    )
        by_rank = world.allgather(mine)
        return [one for i in range(len(groups)) for one in by_rank[i % world.size][i // world.size]]

    @exit_is_failure()
    def play(
        self,
        episodes: Sequence[Episode],
        heartbeat: Callable[[], None],
        film: Callable[[VecEnv], None] | None = None,
    ) -> list[Episode]:
        """Run the episodes together on this rank, and return them with their results.

        Args:
            episodes: The episodes to run, from `plan_episodes`.
            heartbeat: Called at every step to show that this rank is not stuck.
            film: Called with the first episode's environment before every step, to record a frame.
        """
        rngs = [np.random.default_rng([episode.seed, 1]) for episode in episodes]
        rewards = [0.0] * len(episodes)
        lengths = [0] * len(episodes)
        infos: list[dict[str, float]] = [{} for _ in episodes]
        states = np.zeros((len(episodes), self.model.state_size), np.float32)
        playing = list(range(len(episodes)))
        finished = [False] * len(episodes)
        wanted = [*self.log_info, *filter(None, [self.task.scoring.score_in_info])]
        # Evaluation uses one torch thread. The thread count changes floating-point rounding, and would
        # otherwise depend on the number of ranks.
        with ExitStack() as stack, torch_threads(1), borrowed_generators():
            seed_globals(episodes[0].seed, Purpose.EVALUATION)
            if self.task.is_batched:
                size = min(len(episodes), self.batch_size)
                seed = episodes[0].seed
                batch = stack.enter_context(closing(Played(self, self.task, size, seed, film is not None)))
                return self._play_batch(batch, [replace(one, seed=seed) for one in episodes], heartbeat, film)
            envs = []
            for episode in episodes:
                heartbeat()
                one = Played(self, task_of(self.task, episode), 1, episode.seed, film is not None)
                envs.append(stack.enter_context(closing(one)))
            if takes_turns(envs[0].envs) or (self.opponents and seat_names(envs[0].envs)):
                return [self._play_game(*pair, heartbeat, film) for pair in zip(envs, episodes, strict=True)]
            if hasattr(envs[0].envs, "agents"):
                return [
                    self._play_batch(own, [episode], heartbeat, film)[0]
                    for own, episode in zip(envs, episodes, strict=True)
                ]
            while playing := [i for i in playing if not finished[i] and lengths[i] < self.max_steps]:
                heartbeat()
                if film:
                    film(envs[0].envs)
                obs = np.concatenate([envs[i].observe() for i in playing])
                noise = np.concatenate([self.model.distribution.noise(rngs[i], 1) for i in playing])
                masks = self._masks([envs[i].envs for i in playing])
                state = states[playing] if states.size else None
                actions, state = choose_actions(
                    self.model, obs, None if self.deterministic else noise, masks, state
                )
                if state is not None:
                    states[playing] = state
                for i, action in zip(playing, _finite("action", actions), strict=True):
                    step, score = envs[i].step_and_score(action[None])
                    if score is None:
                        rewards[i] = 0.0
                        lengths[i] = 0
                        states[i] = 0
                        continue
                    rewards[i] += float(score[0])
                    lengths[i] += 1
                    if step.done[0] and (step.lost_life is None or not step.lost_life[0]):
                        info = step.info_of(0)
                        infos[i] = numbers_in(info, [*wanted, *self.task.scoring.cases_in(info)])
                        finished[i] = True
        return [
            replace(
                episode,
                reward=rewards[i],
                length=lengths[i],
                finished=finished[i],
                info=infos[i],
                recorded=envs[i].tape.take([0]),
            )
            for i, episode in enumerate(episodes)
        ]

    @functools.cached_property
    def _is_a_contest(self) -> bool:
        with closing(self.task.make(1, 0)) as envs:
            return is_a_contest(self.task, envs, self.opponents)

    def _play_game(
        self,
        table: Played,
        episode: Episode,
        heartbeat: Callable[[], None],
        film: Callable[[VecEnv], None] | None,
    ) -> Episode:
        """Play one game of a multi-player task.

        In a competitive game, the policy takes one side, which rotates with the episode's number, against
        random players. Otherwise the policy controls every side.
        """
        seating = Seating(table.envs)
        sides = seating.sides
        lineup = np.zeros(len(sides), int)
        if self._is_a_contest:
            lineup[np.arange(len(sides)) != episode.number % len(sides)] = 1
        players = [Contestant(self.model, self.deterministic), RANDOM]
        rng = np.random.default_rng([episode.seed, 1])
        (game,) = play_games(table, players, lineup[None], rng, self.max_steps, heartbeat, film)
        return replace(
            episode,
            reward=game.return_of(0),
            length=game.length,
            finished=game.finished,
            info=numbers_in(game.info, self.log_info),
            agents={sides[at]: float(game.returns[at]) for at in np.flatnonzero(lineup == 0)},
            against_random=self._is_a_contest,
            recorded=table.tape.take(np.flatnonzero(lineup[seating.side_of_seat] == 0).tolist()),
        )

    def _play_batch(
        self,
        batch: Played,
        episodes: Sequence[Episode],
        heartbeat: Callable[[], None],
        film: Callable[[VecEnv], None] | None,
    ) -> list[Episode]:
        """Run episodes in a batch of N environments, where environment i runs episodes i, i + N, and so on.

        The batch has one row for each agent of each environment.
        """
        envs: Any = batch.envs
        agents = getattr(envs, "agents", [])
        results = list(episodes)
        size = envs.num_envs // (len(agents) or 1)
        rng = np.random.default_rng([episodes[0].seed, 1])
        turn = np.arange(size)
        cut_off = np.zeros(size, bool)
        returns, lengths = np.zeros((2, size, len(agents) or 1))
        elapsed = np.zeros(size, int)
        state = None
        while (due := turn < len(episodes)).any():
            heartbeat()
            # A batched simulator cannot reset single environments. So once all with episodes left have hit
            # the step limit, the whole batch restarts, by loading a state that holds only a new seed.
            if cut_off[due].all():
                envs.load_state_dict({"seed": int(rng.integers(2**31))})
                batch.tape.clear()
                cut_off[:] = False
                returns[:] = 0
                lengths[:] = 0
                elapsed[:] = 0
                state = None
            if film:
                film(envs)
            obs = batch.observe()
            noise = None if self.deterministic else self.model.distribution.noise(rng, len(obs))
            actions, state = choose_actions(self.model, obs, noise, self._masks([envs]), state)
            step, score = batch.step_and_score(_finite("action", actions))
            if score is None:
                envs = batch.envs
                cut_off[:] = False
                returns[:] = 0
                lengths[:] = 0
                elapsed[:] = 0
                state = None
                continue
            done = as_array(step.done)
            ended = as_array(step.terminated | step.truncated)
            real = as_array(step.real).reshape(size, -1)
            if state is not None:
                state[done] = 0
            returns += score.reshape(size, -1)
            lengths += real
            elapsed += real.any(1)
            over = envs.over if agents else done & real[:, 0]
            for env in np.flatnonzero(due & ~cut_off & (over | (elapsed >= self.max_steps))).tolist():
                played = np.flatnonzero(lengths[env])
                rows = (env * len(real[0]) + played).tolist()
                infos = [numbers_in(step.info_of(row), self.log_info) for row in rows if ended[row]]
                results[turn[env]] = replace(
                    episodes[turn[env]],
                    reward=float(returns[env, played].mean()),
                    length=int(elapsed[env]),
                    finished=bool(over[env]),
                    info=means_by_key(infos),
                    agents={agents[at]: float(returns[env, at]) for at in played if agents},
                    recorded=batch.tape.take(rows),
                )
                turn[env] += size
                cut_off[env] = not over[env]
                returns[env] = 0
                lengths[env] = 0
                elapsed[env] = 0
        return results

    def _masks(self, envs: list[VecEnv]) -> np.ndarray | None:
        if not envs[0].action_spec.masked:
            return None
        masks = np.concatenate([cast(Masked, one).action_mask() for one in envs])
        require_a_legal_action(masks, envs[0].action_spec, f"of the evaluation ({self.task.name})")
        return masks


def means_by_key(tables: Sequence[dict[str, float]]) -> dict[str, float]:
    """Return the mean of each key's values, over the dicts that have that key."""
    names = dict.fromkeys(name for table in tables for name in table)
    return {name: statistics.fmean(table[name] for table in tables if name in table) for name in names}


def _finite(what: str, array: np.ndarray) -> np.ndarray:
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise _non_finite(what)
    return array


def _non_finite(what: str) -> EnvironmentFailed:
    return EnvironmentFailed(
        f"Evaluation met a non-finite {what}. Check the environment for NaN and overflow."
    )
