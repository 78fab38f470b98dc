"""What the trainer needs from a batch of environments."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from ppg_mpi.envs.actions import ActionSpec
from ppg_mpi.envs.observations import ObservationSpec

NOTHING: Mapping[Any, Any] = MappingProxyType({})
EpisodeOptions = Callable[[], dict[str, Any] | None]


class OnDemand(Mapping[int, Any]):
    """A table whose entries are made when they are read. Of thousands of episodes' ends, most never are."""

    def __init__(self, indices: list[int], entry: Callable[[int], Any]) -> None:
        self._indices, self._entry = indices, entry

    def __getitem__(self, index: int) -> Any:
        at = bisect_left(self._indices, index)
        if self._indices[at : at + 1] != [index]:
            raise KeyError(index)
        return self._entry(index)

    def __iter__(self) -> Iterator[int]:
        return iter(self._indices)

    def __len__(self) -> int:
        return len(self._indices)


class Rows(OnDemand):
    """A table that is the rows of one array or tensor. The indices rise."""

    def __init__(self, indices: np.ndarray, rows: Any) -> None:
        super().__init__(indices.tolist(), lambda index: rows[indices.searchsorted(index)])
        self.rows = rows


class Step(NamedTuple):
    """The outcome of one step. Its tables go by the environments' indices.

    Environments that have a `device` give tensors on it in place of arrays, here and in `observe`.
    """

    reward: np.ndarray  # float32 (N,)
    done: np.ndarray  # bool (N,)
    timed_out: Mapping[int, np.ndarray]  # the final observation, where only a time limit ended the episode
    infos: Mapping[int, Mapping[str, Any]] = NOTHING  # where an episode ended; sound until the next step
    skipped: tuple[int, ...] = ()  # these were being reset, or are absent agents. They count as done
    terminal: Mapping[int, np.ndarray] = NOTHING  # the final observation of a real end, if it is known
    info_of: Callable[[int], Mapping[str, Any]] | None = None  # any environment's, until the next step
    score: np.ndarray | None = None  # the game's own reward, if `reward` is clipped
    lost_life: tuple[int, ...] = ()  # these are done for learning, but their game goes on
    log: Mapping[str, Any] = NOTHING  # a simulator's own means over the episodes that have just ended


class VecEnv(Protocol):
    """N environments stepped together. The step that ends an episode also starts the next one."""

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
