"""The setting `env_restarts`: replacing an environment that raises, or returns NaN or infinity."""

import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from ppg_mpi.envs.protocol import EpisodeOptions, StartsAfresh, Step, TakesOptions, VecEnv
from ppg_mpi.envs.spaces import as_array
from ppg_mpi.errors import EnvironmentFailed, InputError, NotFinite, SharedError

WHOLE_BATCH = -1  # Used in place of an environment's index when the whole batch has failed.


class Restarts:
    """Steps a batch of environments, and replaces environments that fail.

    Args:
        envs: The batch.
        make: A function that takes a seed and returns another such batch.
        seed: The seed with which `envs` was made.
        allowed: The number of failures to survive. The next one raises EnvironmentFailed.
        name: What messages call the batch.
    """

    def __init__(
        self, envs: VecEnv, make: Callable[[int], VecEnv], seed: int, allowed: int, name: str
    ) -> None:
        self.envs = envs
        self.failures = 0
        # One message for each environment failure not yet reported. The code that prints them clears the
        # list.
        self.news: list[str] = []
        self._make = make
        self._seed = seed
        self._allowed = allowed
        self._name = name
        self._options: EpisodeOptions | None = None
        self._seeds_drawn = 0
        self._has_given_up = False
        # A saved state of the batch, from which a failed environment's replacement takes its attributes.
        self._spare: dict[str, Any] = {}
        # The steps taken since `_spare`, the fallback state for failed environments, was saved.
        self._age = 0
        # For each replaced environment, the step count (`_age`) at which it would fail again if its restored
        # attributes caused the failure. If it does, the next replacement starts without them.
        self._relapses: dict[int, int] = {}
        self._connect()

    @property
    def has_options(self) -> bool:
        """Whether `choose_episodes` has been called."""
        return self._options is not None

    def choose_episodes(self, options: EpisodeOptions) -> None:
        """Call the batch's `choose_episodes`, and do the same for any batch that replaces it."""
        assert isinstance(self.envs, TakesOptions)
        self._options = options
        self.envs.choose_episodes(options)

    def keep_a_spare(self) -> None:
        """Save the attributes that a replacement environment will start from.

        Call this before each rollout.
        """
        self._relapses = {index: age - self._age for index, age in self._relapses.items() if age > self._age}
        self._age = 0
        if self._allowed and isinstance(self.envs, StartsAfresh):
            self._spare = self.envs.state_dict()

    def step(self, action: Any) -> Step:
        """Step the batch. For an environment that failed and was replaced, the step is not `real`."""
        self._age += 1
        try:
            step = self.envs.step(action)
            if self._allowed:
                self._require_finite(step)
        # InputError and SharedError report a misuse of the interface, which restarting the environments
        # cannot fix.
        except (InputError, SharedError):
            raise
        except Exception as error:
            self._replace(WHOLE_BATCH, error, partial(self._replace_all, error))
            return self._idle_step()
        return step

    def start_afresh(self, state: dict[str, Any]) -> None:
        """Start new episodes on new seeds.

        Users' environments keep the attributes that are saved in `state`.
        """
        if isinstance(self.envs, StartsAfresh):
            self.envs.start_afresh(state, self._new_seed())
        else:
            self._make_anew(self._new_seed())

    def state_dict(self) -> dict[str, Any] | None:
        """Return the counters that a resume needs, or None if there has been no restart."""
        if not self._seeds_drawn:
            return None
        relapses = [[index, age - self._age] for index, age in self._relapses.items()]
        return {"failures": self.failures, "seeds_drawn": self._seeds_drawn, "relapses": relapses}

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        """Restore the counters from a result of `state_dict`."""
        self.failures = state["failures"] if state else 0
        self._seeds_drawn = state["seeds_drawn"] if state else 0
        self._relapses = dict(state["relapses"]) if state else {}
        self._age = 0

    def close(self) -> None:
        """Close the batch."""
        # Ignore errors from closing failed environments, which would hide the error that stopped the run.
        if self._has_given_up:
            close_quietly(self.envs)
        else:
            self.envs.close()

    def _connect(self) -> None:
        """If the batch can replace a single environment, have it report each failure here."""
        envs: Any = self.envs
        if self._allowed and hasattr(envs, "replace_one"):
            envs.on_failure = lambda index, error: self._replace(
                index, error, partial(envs.replace_one, index)
            )

    def _replace(
        self, index: int, error: Exception, make: Callable[[dict[str, Any] | None, int], None]
    ) -> None:
        """Count a failure and call `make` to replace what failed.

        A failure of `make` counts too, and is retried.
        """
        is_a_relapse = self._relapses.pop(index, None) == self._age
        while True:
            self._count(index, error, is_a_relapse)
            try:
                make(None if is_a_relapse else self._spare, self._new_seed())
                break
            except SharedError:
                raise
            except Exception as next_error:
                error = next_error
                is_a_relapse = True
        if not is_a_relapse:
            self._relapses[index] = 2 * self._age

    def _count(self, index: int, error: Exception, is_a_relapse: bool) -> None:
        who = "An environment" if index == WHOLE_BATCH else f"Environment {index}"
        what = str(error) if isinstance(error, NotFinite) else f"raised {error!r:.200}"
        line = f"{who} of {self._name} {what}."
        if self.failures >= self._allowed:
            self._has_given_up = True
            if isinstance(error, NotFinite):
                raise EnvironmentFailed(line)
            raise EnvironmentFailed("\n".join([line, "".join(traceback.format_exception(error))])) from error
        self.failures += 1
        self.news.append(
            f"{line} Its attributes, such as a curriculum, start again." if is_a_relapse else line
        )

    def _replace_all(self, error: Exception, state: dict[str, Any] | None, seed: int) -> None:
        if not isinstance(self.envs, StartsAfresh):
            self._make_anew(seed)
        else:
            # After a NaN, a simulator is only reset and not made again: a reset clears the NaN, and some
            # simulators can be made only once in a process.
            if not (state and isinstance(error, NotFinite) and hasattr(self.envs, "device")):
                # Make the environments again with the run's original seed, as a resumed job would.
                self._make_anew(self._seed)
            self.envs.start_afresh(state, seed)
        self._require_finite(None)

    def _make_anew(self, seed: int) -> None:
        close_quietly(self.envs)
        self.envs = self._make(seed)
        self._connect()
        if self._options:
            self.choose_episodes(self._options)

    def _new_seed(self) -> int:
        self._seeds_drawn += 1
        return int(np.random.default_rng([self._seed, self._seeds_drawn]).integers(2**30))

    def _require_finite(self, step: Step | None) -> None:
        spec = self.envs.observation_spec
        if spec.non_finite_rows(as_array(self.envs.observe())):
            raise NotFinite("observation")
        if step is None:
            return
        if step.final_obs is not None and spec.non_finite_rows(
            as_array(step.final_obs)[as_array(step.truncated)]
        ):
            raise NotFinite("observation")
        if not np.isfinite(as_array(step.reward)).all():
            raise NotFinite("reward")

    def _idle_step(self) -> Step:
        """Return a step in which no environment is `real`, to stand in for a step that failed."""
        envs = self.envs
        reward: Any = np.zeros(envs.num_envs, np.float32)
        if hasattr(envs, "device"):
            reward = envs.observe().new_zeros(envs.num_envs).float()  # type: ignore[attr-defined]
        sizes = getattr(envs, "channel_sizes", {})
        channels = {name: np.zeros((envs.num_envs, size), np.float32) for name, size in sizes.items()}
        nobody = reward != 0
        step = Step(reward, nobody, nobody, real=nobody, channels=channels)
        if seats := getattr(envs, "seats", ()):
            unpaid = np.zeros((envs.num_envs, len(seats)), np.float32)
            return step._replace(seat_reward=unpaid, seat_terminated=unpaid != 0, seat_truncated=unpaid != 0)
        return step


def close_quietly(env: Any) -> None:
    """Close an environment and ignore errors, since one that has failed may also fail to close."""
    with suppress(Exception):
        env.close()
