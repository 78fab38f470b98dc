"""The `VecEnv` protocol, which is what the trainer needs from a batch of environments.

The other protocols in this module are optional abilities, which callers test for with `isinstance`.
The methods are documented here, and not again in each class that implements them.
"""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

import numpy as np

from ppg_mpi.envs.actions import ActionSpec
from ppg_mpi.envs.observations import ObservationSpec
from ppg_mpi.envs.wrapper_state import WatchedWrappers, WrapperState

NOTHING: Mapping[Any, Any] = MappingProxyType({})
# A function that returns the `options` for the reset that starts an episode, or None for an ordinary reset.
EpisodeOptions = Callable[[], dict[str, Any] | None]


def no_info(env: int) -> Mapping[str, Any]:
    """The default `Step.info_of`: every environment's info is empty."""
    return NOTHING


class Logged(NamedTuple):
    """A metric that a simulator reports at one step. data/simulator_log.py averages these by their `kind`.

    Attributes:
        value: A number, an array or a tensor.
        kind: What the value is a mean of. "episode" is a mean over the episodes that have just ended, or a
            batch with an entry for each environment. "report" is a mean over `weight` episodes, whenever
            those ended. "reset" and "step" come from a log that mixes means over episodes, which a reset
            writes, with means over all environments, which every step writes; the kind is the adapter's guess
            at which of the two the value is.
        weight: The number of episodes that a "report" covers.
    """

    value: Any
    kind: Literal["episode", "report", "reset", "step"]
    weight: float = 1.0


class Step(NamedTuple):
    """The outcome of one step of N environments.

    Environments that have a `device` return tensors on that device in place of arrays, here and in `observe`.
    The next step may overwrite `final_obs`, and whatever `info_of` and `channels` refer to.

    Attributes:
        reward: float32 (N,). The rewards to learn from. In a turn-based game, the reward of the player who
            moved.
        terminated: bool (N,). The episode has ended, and no more reward can follow. In a turn-based game,
            this flag and `truncated` refer to the whole game.
        truncated: bool (N,). Only a time limit has ended the episode. Never true together with `terminated`.
        real: bool (N,). Whether the step is a transition to learn from. False for an environment that spent
            the step on a reset, and for an agent that is not in an episode.
        final_obs: (N, *observation_spec.shape). The last observation of each episode that has ended; the
            other rows are meaningless. If this is None, the observation before the step is used instead.
            Procgen, for example, never shows an episode's last frame.
        info_of: A function that takes an environment's index and returns its info dict.
        score: (N,). The task's original reward, if a wrapper may have changed `reward`.
        lost_life: bool (N,). The episode is `terminated` for learning, but the game continues, as when an
            Atari player loses a life.
        log: The metrics that a simulator reports, by name.
        channels: Named float32 arrays of shape (N, size) for an extension. The model never sees them.
        shortened: bool (N,). The episode that begins after this step has a shorter time limit than usual.
        seat_reward: (N, seats), in a turn-based game. The reward that the move gave to each player.
        seat_terminated: bool (N, seats), in a turn-based game. Each player's terminated flag.
        seat_truncated: bool (N, seats), in a turn-based game. Each player's truncated flag.
    """

    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    real: np.ndarray
    final_obs: np.ndarray | None = None
    info_of: Callable[[int], Mapping[str, Any]] = no_info
    score: np.ndarray | None = None
    lost_life: np.ndarray | None = None
    log: Mapping[str, Logged] = NOTHING
    channels: Mapping[str, np.ndarray] = NOTHING
    shortened: np.ndarray | None = None
    seat_reward: np.ndarray | None = None
    seat_terminated: np.ndarray | None = None
    seat_truncated: np.ndarray | None = None

    @property
    def done(self) -> np.ndarray:
        """For each environment, whether its next step belongs to another episode."""
        return self.terminated | self.truncated | ~self.real

    def by_seat(self) -> "Step":
        """Return a turn-based step with one entry for each seat (player) of each game, as (N * seats,).

        A seat's episode is the whole game. The arrays may have a leading time axis. The step of any other
        kind of environment is returned unchanged.
        """
        if self.seat_reward is None:
            return self
        seats = self.seat_reward.shape[-1]
        return Step(
            self.seat_reward.reshape(*self.reward.shape[:-1], -1),
            self.terminated.repeat(seats, -1),
            self.truncated.repeat(seats, -1),
            self.real.repeat(seats, -1),
            info_of=lambda row: self.info_of(row // seats),
        )


class VecEnv(Protocol):
    """N environments that are stepped together. The step that ends an episode also starts the next one.

    Attributes:
        num_envs: N, the number of rows in every batch.
        observation_spec: The shape and dtype of an encoded observation, and how to encode one.
        action_spec: The actions that the model chooses among, and how to decode them.
        frames_per_second: The frame rate of a video that has one picture per step.

    An implementation may also define these attributes:

    - `is_built_in`: true if it runs no user code, and so draws from no global random generator.
    - `steps_on_any_thread`: true if `step` may be called from a thread other than the one that made it.
    - `agents`: the names of the agents of a multi-agent task. Each agent of each environment has a row.
    - `seats`: the names of the players of a turn-based game. Each game has a row, which shows the observation
      of the player that `seats_to_move()` gives, and takes that player's action.
    """

    num_envs: int
    observation_spec: ObservationSpec
    action_spec: ActionSpec
    frames_per_second: float

    @property
    def on_resume(self) -> str:
        """Text for the run's summary that says what a resume does with the running episodes.

        The text is empty if a resume restores the episodes from a saved state.
        """

    def observe(self) -> np.ndarray:
        """Return the current observations, (N, *observation_spec.shape). The next step may overwrite them."""

    def step(self, action: np.ndarray) -> Step:
        """Step every environment once, and start a new episode wherever one ends.

        Args:
            action: One action per environment, in the form that `ActionSpec.decode` takes: (N,) indices for a
                Discrete space, and otherwise (N, components).

        Returns:
            The rewards and end-of-episode flags. `observe` returns the new observations.
        """

    def render(self) -> np.ndarray:
        """Return a uint8 (H, W, 3) picture of the first environment.

        The environments must have been made with `render=True`.
        """

    def state_dict(self) -> dict[str, Any]:
        """Return a snapshot that later steps do not change.

        The snapshot may hold arrays, JSON values, and objects that `bytes()` accepts. It may list the names
        of what it could not save: under "lost", or under "unsaved" for state that is lost only if the
        episodes have to restart.
        """

    def load_state_dict(self, state: dict[str, Any], heartbeat: Callable[[], None] = lambda: None) -> bool:
        """Restore a snapshot.

        Args:
            state: A result of `state_dict`.
            heartbeat: A function to call regularly during a slow restore, to show that the rank has not hung.

        Returns:
            True if the running episodes were restored. False if that was impossible, and every episode was
            restarted.
        """

    def close(self) -> None:
        """Release the environments' resources, such as threads, processes and windows."""


@runtime_checkable
class Masked(Protocol):
    """Environments whose `action_spec` is `masked`."""

    def action_mask(self) -> np.ndarray:
        """Return which choices are legal now, as bool (N, sum(action_spec.sizes)).

        The next step may overwrite the array.
        """


@runtime_checkable
class Wrapped(Protocol):
    """Environments whose wrappers may have state that the policy depends on, such as running statistics."""

    wrappers: WatchedWrappers

    def adopt_wrappers(self, state: WrapperState, frozen: bool) -> list[str]:
        """Load wrapper state into every environment, and restart the episodes. Call before the first step.

        Args:
            state: A result of `wrappers.state()`, usually from the run that trained the policy.
            frozen: Whether normalisers should stop updating their statistics.

        Returns:
            The names of the wrappers in `state` that these environments lack.
        """


@runtime_checkable
class StartsAfresh(Protocol):
    """Environments that can start new episodes and keep what outlasts an episode, such as a curriculum."""

    def start_afresh(self, state: dict[str, Any] | None, seed: int) -> None:
        """Start new episodes from `seed`, with the environments' attributes as saved in `state`.

        The environments' own random generators are reseeded too, so that a failure does not recur at the same
        step.

        Args:
            state: A result of `state_dict`, or None to keep the current attributes.
            seed: The seed from which the new episodes' seeds are derived.
        """


@runtime_checkable
class Spreadable(Protocol):
    """A batch whose episodes would all start together, and so all time out together."""

    def spread_episodes(self) -> np.ndarray:
        """Stagger the time-outs by advancing each running episode's step counter by a random amount.

        The counters are advanced now, and again whenever all episodes restart.

        Returns:
            bool (N,), true for each environment whose episode was shortened.
        """


@runtime_checkable
class TakesOptions(Protocol):
    """Environments whose resets take options, with which an extension can choose levels or start states."""

    def choose_episodes(self, options: EpisodeOptions) -> None:
        """Restart every episode. From now on, call `options` at each reset to get that reset's options."""


@runtime_checkable
class Replayable(Protocol):
    """Environments whose observations can be regenerated from a saved state and the actions that followed."""

    def save_states(self) -> list[bytes]:
        """Return one compressed state per environment."""

    def with_choices(self, states: list[bytes]) -> list[bytes]:
        """Append the levels chosen during a rollout to the states that `save_states` gave before it."""

    def replay(self, states: list[bytes], actions: np.ndarray, heartbeat: Callable[[], None]) -> np.ndarray:
        """Regenerate the observations of K trajectories of T steps, without touching the live environments.

        Args:
            states: The K states from which the trajectories started.
            actions: (K, T). The actions that were taken.
            heartbeat: A function to call between trajectories, to show that the rank has not hung.

        Returns:
            uint8 (K, T, H, W, C). The observation before each action.
        """
