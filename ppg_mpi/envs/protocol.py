"""What the trainer needs from a batch of environments."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

import numpy as np

from ppg_mpi.envs.actions import ActionSpec
from ppg_mpi.envs.observations import ObservationSpec
from ppg_mpi.envs.wrapper_state import WatchedWrappers, WrapperState

NOTHING: Mapping[Any, Any] = MappingProxyType({})
EpisodeOptions = Callable[[], dict[str, Any] | None]


def no_info(env: int) -> Mapping[str, Any]:
    return NOTHING


class Logged(NamedTuple):
    """A figure that a simulator reports at one step. data/simulator_log.py averages them by their `kind`.

    - "episode": a mean over the episodes that have just ended, or a batch with an entry for each environment.
    - "report": a mean over `weight` episodes, whenever those ended.
    - "reset" and "step": from a log that mixes means over episodes, which a reset writes, with means over all
      environments, which every step writes. The word says which of the two it seems to be.
    """

    value: Any
    kind: Literal["episode", "report", "reset", "step"]
    weight: float = 1.0


class Step(NamedTuple):
    """The outcome of one step of N environments. Every array has one entry for each of them.

    Environments that have a `device` give tensors on it in place of arrays, here and in `observe`.
    The next step may overwrite `final_obs`, and whatever `info_of` and `channels` refer to.
    """

    reward: np.ndarray  # float32
    terminated: np.ndarray  # The episode has ended, and nothing more can be earned.
    truncated: np.ndarray  # Only a time limit has ended the episode. It is never true with `terminated`.
    real: np.ndarray  # It is false for an environment that was only being reset, and for an absent agent.
    # The last observation of each episode that has ended; the other rows mean nothing. Where it is None, the
    # observation before this step stands in for it. Procgen, for one, never shows its last frame.
    final_obs: np.ndarray | None = None
    info_of: Callable[[int], Mapping[str, Any]] = no_info  # It takes an environment's index.
    score: np.ndarray | None = None  # The task's own reward, where a wrapper may have changed `reward`.
    lost_life: np.ndarray | None = None  # The episode is `terminated` for learning, but its game goes on.
    log: Mapping[str, Logged] = NOTHING  # A simulator's own figures.
    # Named float32 arrays of shape (N, size) for an extension. The model never sees them.
    channels: Mapping[str, np.ndarray] = NOTHING
    shortened: np.ndarray | None = None  # The episode that begins after this step has less time than others.
    # In a turn-based game, (N, seat): what the move did to every seat. `reward` is then the mover's, and
    # `terminated` and `truncated` are the whole game's.
    seat_reward: np.ndarray | None = None
    seat_terminated: np.ndarray | None = None
    seat_truncated: np.ndarray | None = None

    @property
    def done(self) -> np.ndarray:
        """Whether the next step belongs to another episode."""
        return self.terminated | self.truncated | ~self.real

    def by_seat(self) -> "Step":
        """With an entry for each seat of each game, whose episode is the whole game. Only turn-based games'
        steps change. Their arrays may have an axis of time in front.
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
    """N environments stepped together. The step that ends an episode also starts the next one.

    A class may also set `is_built_in`, if it runs no user's code and so draws from no global generator, and
    `steps_on_any_thread`. One with `agents` has a row for each of those. One with `seats` is a turn-based
    game: a row shows what the seat in `seats_to_move()` sees, and takes that seat's action.
    """

    num_envs: int
    observation_spec: ObservationSpec
    action_spec: ActionSpec
    frames_per_second: float  # for a video of one picture per step

    @property
    def on_resume(self) -> str:
        """What a resume does with running episodes; empty if it restores them from a saved state."""

    def observe(self) -> np.ndarray:
        """The current observations, (N, *observation_spec.shape). The next step may overwrite them."""

    def step(self, action: np.ndarray) -> Step:
        """Apply one action per environment, in the form that `ActionSpec.decode` takes."""

    def render(self) -> np.ndarray:
        """A uint8 (H, W, 3) picture of the first environment, which must be made with `render=True`."""

    def state_dict(self) -> dict[str, Any]:
        """A snapshot that later steps do not change: arrays, JSON values, and what `bytes()` takes."""

    def load_state_dict(self, state: dict[str, Any], tick: Callable[[], None] = lambda: None) -> bool:
        """Return to a snapshot. False means that this was impossible, and every episode was restarted.

        `tick` is called as a sign of life, if this takes long. A snapshot may name what it could not save:
        under "lost", and under "unsaved" if that is lost only when the episodes restart.
        """

    def close(self) -> None: ...


@runtime_checkable
class Masked(Protocol):
    """Environments whose `action_spec` is `masked`."""

    def action_mask(self) -> np.ndarray:
        """Which choices are legal now, as bool (N, choices of all components). The next step may overwrite
        it.
        """


@runtime_checkable
class Wrapped(Protocol):
    """Users' environments, whose wrappers may have a state that belongs to the policy."""

    wrappers: WatchedWrappers

    def adopt_wrappers(self, state: WrapperState, frozen: bool) -> list[str]:
        """Give all environments that state, and begin their episodes again. Returns the wrappers that they
        lack. Call it before the first step.
        """


@runtime_checkable
class StartsAfresh(Protocol):
    """Users' environments, which may carry something from one episode to the next."""

    def start_afresh(self, state: dict[str, Any] | None, seed: int) -> None:
        """Begin new episodes on that seed, with the attributes that a `state_dict` had.

        Their random generators get new seeds too, so that a failure does not come again at the same step.
        """


@runtime_checkable
class Spreadable(Protocol):
    """A batch whose episodes would all start together, and so all time out together."""

    def spread_episodes(self) -> np.ndarray:
        """Put each running episode's clock forward, now and whenever all episodes restart.

        Returns a flag for each environment whose episode this has shortened.
        """


@runtime_checkable
class TakesOptions(Protocol):
    """Environments whose episodes can be chosen."""

    def choose_episodes(self, options: EpisodeOptions) -> None:
        """Begin every episode anew. Call `options` for each of those, and for each later one."""


@runtime_checkable
class Replayable(Protocol):
    """Environments whose observations can be made again from a saved state and the actions that followed."""

    def save_states(self) -> list[bytes]:
        """One compressed state per environment."""

    def with_choices(self, states: list[bytes]) -> list[bytes]:
        """Those that `save_states` gave before a rollout, with the levels that were chosen during it."""

    def replay(self, states: list[bytes], actions: np.ndarray, tick: Callable[[], None]) -> np.ndarray:
        """The observation before each of the (K, T) actions, as uint8 (K, T, H, W, C).

        The live environments are untouched. `tick` is called as a sign of life, between trajectories.
        """
