"""What the trainer needs from a batch of environments."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from ppg_mpi.envs.actions import ActionSpec
from ppg_mpi.envs.observations import ObservationSpec

NOTHING: Mapping[int, Any] = MappingProxyType({})
EpisodeOptions = Callable[[], dict[str, Any] | None]


class Step(NamedTuple):
    """The outcome of one step. Its tables go by the environments' indices."""

    reward: np.ndarray  # float32 (N,)
    done: np.ndarray  # bool (N,)
    timed_out: dict[int, np.ndarray]  # the final observation, where only a time limit ended the episode
    infos: Mapping[int, Mapping[str, Any]] = NOTHING  # where an episode ended
    skipped: tuple[int, ...] = ()  # these spent the step on a reset. They count as done, but did not play
    terminal: Mapping[int, np.ndarray] = NOTHING  # the final observation of a real end, if it is known
    info_of: Callable[[int], Mapping[str, Any]] | None = None  # any environment's, until the next step
    score: np.ndarray | None = None  # the game's own reward, if `reward` is clipped
    lost_life: tuple[int, ...] = ()  # these are done for learning, but their game goes on


class VecEnv(Protocol):
    """N environments stepped together. The step that ends an episode also starts the next one."""

    num_envs: int
    observation_spec: ObservationSpec
    action_spec: ActionSpec
    on_resume: str  # what a resume does with running episodes; empty if it restores them from a saved state
    frames_per_second: float  # for a video of one picture per step

    def observe(self) -> np.ndarray:
        """The current observations, (N, *observation_spec.shape). The next step may overwrite them."""

    def step(self, action: np.ndarray) -> Step:
        """Apply one action per environment, in the form that `ActionSpec.decode` takes."""

    def render(self) -> np.ndarray:
        """A uint8 (H, W, 3) picture of the first environment, which must be made with `render=True`."""

    def state_dict(self) -> dict[str, Any]:
        """A snapshot that later steps do not change: arrays, bytes and JSON values."""

    def load_state_dict(self, state: dict[str, Any], tick: Callable[[], None] = lambda: None) -> bool:
        """Return to a snapshot. False means that this was impossible, and every episode was restarted.

        `tick` is called as a sign of life, if this takes long. A snapshot may name what it could not save:
        under "lost", and under "unsaved" if that is lost only when the episodes restart.
        """

    def close(self) -> None: ...


@runtime_checkable
class Masked(Protocol):
    """Environments that were made with `action_mask=True`."""

    def action_mask(self) -> np.ndarray:
        """Which choices are legal now, as bool (N, choices of all components). The next step may overwrite
        it.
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

        The live environments are untouched. `tick` is called as a sign of life, once per trajectory.
        """
