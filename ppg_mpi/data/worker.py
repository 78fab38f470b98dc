"""A logical worker, which collects in the same way on whichever rank holds it."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from ppg_mpi.config.setup import Setup
from ppg_mpi.data.episodes import Episodes
from ppg_mpi.data.opponents import Pairings
from ppg_mpi.data.randomness import Purpose, stream
from ppg_mpi.envs import Step, VecEnv
from ppg_mpi.envs.mixed import MixedProcgen, rows_by_task
from ppg_mpi.envs.procgen import ProcgenEnvs
from ppg_mpi.envs.protocol import Spreadable
from ppg_mpi.envs.restarts import Restarts
from ppg_mpi.envs.seats import seat_names, takes_turns
from ppg_mpi.kernels import library
from ppg_mpi.machine.runtime import Runtime
from ppg_mpi.ops.distributions import Distribution

# With `smooth_noise_steps`, the action noise of consecutive steps has this correlation at the start of the
# run.
FIRST_CORRELATION = 0.98

# The threads that draw action noise start only at first use, not on import.
_noise_threads = ThreadPoolExecutor(2, "ppg_mpi noise")


class Worker:
    """One worker's environments and running episodes. Its rollouts are stored in the rank's Ring.

    Args:
        index: The worker's number in the whole run, which selects its random streams.
        restarts: The environments, in the wrapper that replaces them after a failure.
        setup: The run's resolved settings.
        runtime: The rank's device and threads.
        state_size: The length of the model's state, or 0 if the model has none.
    """

    def __init__(
        self, index: int, restarts: Restarts, setup: Setup, runtime: Runtime, state_size: int
    ) -> None:
        config = self.config = setup.config
        self.index = index
        self.restarts = restarts
        envs = restarts.envs
        self.seed = setup.seed
        self._heartbeat = runtime.world.heartbeat
        # In a turn-based game, all players take turns in one row of the batch, but each has its own episodes.
        seats = len(seat_names(envs)) if takes_turns(envs) else 1
        self.episodes = Episodes(
            config.num_envs * seats, config.log_info or (), seat_names(envs), rows_by_task(envs)
        )
        self.pairings = Pairings(envs, config.opponents) if config.opponents else None
        self._spread_episodes()
        # `draws_globally` is set once this worker's environments have used a global random generator.
        self.draws_globally = False
        # `info_keys` names the entries of each step's info dict that are recorded for extensions.
        self.info_keys: tuple[str, ...] = ()
        # `info_names` holds every key that the environments' info dicts have had since this job began.
        self.info_names: set[str] = set()
        self.channel_sizes: tuple[tuple[str, int], ...] = tuple(getattr(envs, "channel_sizes", {}).items())
        # `running_return` is each environment's discounted sum of rewards, with which
        # training/returns.py scales them.
        self.running_return = np.zeros(config.num_envs)
        # `_noise_ahead` holds the action noise that a background thread is drawing, by rollout number.
        self._noise_ahead: dict[int, Future[np.ndarray]] = {}
        self._steps_per_rollout = setup.workers * config.num_envs * config.nstep
        self._runtime = runtime
        self._give_procgen_threads()
        # `state` is the model's recurrent state for each environment and player, or None if it has none.
        self.state: torch.Tensor | None = None
        if state_size:
            self.state = torch.zeros(
                config.num_envs, seats, state_size, dtype=torch.float32, device=runtime.device
            )

    @property
    def envs(self) -> VecEnv:
        return self.restarts.envs

    def step(self, action: Any) -> Step:
        """Step the worker's environments with one action each."""
        failures = self.restarts.failures
        step = self.restarts.step(action)
        if self.restarts.failures > failures and isinstance(self.envs, Spreadable):
            step = step._replace(shortened=self.envs.spread_episodes())
        return step._replace(score=None) if self.config.log_wrapped_rewards else step

    def _give_procgen_threads(self) -> None:
        """Let Procgen use all of the rank's cores and, for a GPU, render straight into pinned memory."""
        envs = self.envs
        runtime = self._runtime
        threads = runtime.environment_threads
        if (
            isinstance(envs, ProcgenEnvs | MixedProcgen)
            and (threads > 1 or runtime.on_gpu)
            and not library.why_unavailable()
        ):
            envs.use_threads(threads, runtime.host_buffer(envs.observe().shape, torch.uint8).numpy())

    def _spread_episodes(self) -> None:
        """Stagger the episodes' ends, and keep the shortened episodes from lowering the logged returns."""
        if isinstance(self.envs, Spreadable):
            self.episodes.leave_out(self.envs.spread_episodes())

    def action_noise(self, distribution: Distribution, rollout: int) -> np.ndarray:
        """Return the noise for sampling all actions of this rollout, of shape (time, environment, ...)."""
        ahead = self._noise_ahead.pop(rollout, None)
        # Draw the next rollout's noise in the background, because the GPU would otherwise wait for it.
        if self._runtime.on_gpu:
            self._noise_ahead = {
                rollout + 1: _noise_threads.submit(self._draw_noise, distribution, rollout + 1)
            }
        return ahead.result() if ahead else self._draw_noise(distribution, rollout)

    def _draw_noise(self, distribution: Distribution, rollout: int) -> np.ndarray:
        rng = stream(self.seed, Purpose.ACTIONS, self.index, rollout)
        config = self.config
        noise = distribution.noise(rng, config.nstep, config.num_envs)
        steps_so_far = rollout * self._steps_per_rollout
        if steps_so_far < config.smooth_noise_steps:
            correlation = FIRST_CORRELATION * (1 - steps_so_far / config.smooth_noise_steps)
            # Only the noise of continuous actions, which fills the last columns, is correlated over time.
            _correlate(noise[..., -self.envs.action_spec.numbers :], correlation)
        return noise

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {
            "envs": self.envs.state_dict(),
            "restarts": self.restarts.state_dict(),
            "episodes": self.episodes.state_dict(),
            "running_return": self.running_return.copy(),
            "recurrent_state": self.state,
        }
        if self.pairings:
            state["pairings"] = self.pairings.state_dict()
        return state

    def load_state_dict(self, state: dict[str, Any]) -> bool:
        """Restore the worker, and return whether its running episodes continue.

        The result is False if `fresh_episodes` is set, or if the environments could not be restored.
        """
        self.restarts.load_state_dict(state["restarts"])
        self.episodes.load_state_dict(state["episodes"])
        if self.pairings:
            self.pairings.load_state_dict(state["pairings"])
        if self.config.fresh_episodes:
            self.restarts.start_afresh(state["envs"])
            # `start_afresh` has made new Procgen games, which need their threads again.
            self._give_procgen_threads()
            exact = False
        else:
            exact = self.envs.load_state_dict(state["envs"], self._heartbeat)
        self.running_return = state["running_return"] * exact
        if self.state is not None:
            self.state = (
                state["recurrent_state"].to(self.state.device) if exact else torch.zeros_like(self.state)
            )
        if not exact:
            self.episodes.restart()
            self._spread_episodes()
        return exact


def _correlate(noise: np.ndarray, correlation: float) -> None:
    """Correlate standard normal noise along its first axis, in place. Each entry stays standard normal.

    With independent noise, consecutive actions cancel out, so a new policy never moves far enough in one
    direction to find a distant reward.
    """
    new_share = (1 - correlation**2) ** 0.5
    for t in range(1, len(noise)):
        noise[t] = correlation * noise[t - 1] + new_share * noise[t]
