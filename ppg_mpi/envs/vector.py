"""A user's vector environment with Gymnasium's methods as a VecEnv, in any autoreset mode.

The episodes of a vector environment cannot be seeded one by one. A resume therefore replays every step from
the start, unless there are too many.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any
from zlib import crc32

import numpy as np

from ppg_mpi.envs.actions import ActionSpec
from ppg_mpi.envs.adapters.base import Adapter, attribute, close, numbers_under, unwrapped
from ppg_mpi.envs.carryover import Carryover
from ppg_mpi.envs.gym import describe, picture_of
from ppg_mpi.envs.history import MAX_REPLAY_STEPS, ActionHistory
from ppg_mpi.envs.layers import wrappers_elsewhere
from ppg_mpi.envs.masks import MASK_KEY, as_masks, find_mask, refuse_a_late_mask, with_masks
from ppg_mpi.envs.observations import ObservationSpec
from ppg_mpi.envs.own_rewards import OwnBatchRewards
from ppg_mpi.envs.protocol import Step
from ppg_mpi.envs.space_seeds import SpaceSeeds
from ppg_mpi.envs.spaces import as_array
from ppg_mpi.envs.wrapper_state import WatchedWrappers, WrapperState, adopt
from ppg_mpi.errors import InputError, SharedError

# The most bytes of actions that are recorded for replay on resume. Every checkpoint holds these actions.
MAX_REPLAY_BYTES = 2**28
# The info keys of an episode's last observation: in Gymnasium 1 and rsl_rl, in Gymnasium 0.29 and ManiSkill,
# and in Stable-Baselines3.
FINAL_OBS_NAMES = ("final_obs", "final_observation", "terminal_observation")


class VectorEnvs:
    """A VecEnv around a vector environment that works with NumPy arrays.

    TorchEnvs overrides methods from `_read_spaces` onwards to work with tensors.

    Args:
        adapter: The adapter around the user's environment.
        first: The (observations, info) that `adapter.start(seed)` returned.
        seed: The seed that was given to `adapter.start`.
        masked: Whether to use action masks. None uses them if `first` offers one.
    """

    observation_spec: ObservationSpec
    action_spec: ActionSpec
    _observations: Any
    _resetting: Any  # For each environment, whether its next step will only reset it.
    # The CRC-32 of all observations and rewards since the action history began. A resume must reproduce it.
    _checksum: int
    # The environment's attributes just before the reset from which a resume replays the actions. None means
    # that the replay starts from a newly made environment.
    _begun_with: dict[str, Any] | None = None
    _spreads = False  # Whether to stagger the time-outs of episodes that start together.

    def __init__(self, adapter: Adapter, first: tuple[Any, Any], seed: int, masked: bool | None) -> None:
        from gymnasium import vector

        env = self._env = adapter.outermost
        num_envs = self.num_envs = adapter.num_envs
        self._adapter = adapter
        self._read_spaces(first[0])
        if any(part.path[:1] == ("actor",) for part in self.observation_spec.parts):
            self.observation_spec = replace(self.observation_spec, is_of_a_simulator=True)
        self.action_spec = with_masks(self.action_spec, masked, first[0], _with_stacked_masks(first[1]), env)
        self._masked = self.action_spec.masked
        self._awaits_a_mask = masked is None and not self._masked and bool(self.action_spec.choices)
        self.description = describe(getattr(env, "envs", [env])[0])
        metadata = attribute(env, "metadata") or {}
        self.frames_per_second = float(metadata.get("render_fps") or 30)
        self._time_limit_is_final = adapter.time_limit_is_final()
        self._set_by_resets = set(numbers_under(first[1], "log"))
        self._declared = adapter.autoreset_mode() or self._usual_mode()
        self._mode = vector.AutoresetMode(self._declared or "NextStep").name
        # Gymnasium's NEXT_STEP autoreset wastes a step on each reset. With a plain SyncVectorEnv, avoid that
        # by resetting finished environments ourselves.
        if self._mode == "NEXT_STEP" and type(env) is vector.SyncVectorEnv:
            self._mode = "DISABLED"
        action_bytes = 8 * len(self.action_spec.choices) + 4 * self.action_spec.numbers
        self._replay_steps = min(MAX_REPLAY_STEPS, MAX_REPLAY_BYTES // (num_envs * action_bytes))
        self._space_seeds = list(map(SpaceSeeds, self._with_members()))
        self._own_rewards = OwnBatchRewards(env)
        self.wrappers = WatchedWrappers(env)
        self._start(seed, first)
        self._as_made = seed, self._observations
        self._carryover = self._make_carryover()
        self.carryovers = [self._carryover]

    @property
    def on_resume(self) -> str:
        return (
            f"replays every step, up to {self._replay_steps:,} per environment; after that, or if they "
            "come out differently, starts new episodes"
        )

    @property
    def unsaved(self) -> list[str]:
        """The names of what a checkpoint cannot save."""
        names = sorted(self._carryover.unsaved)
        if hasattr(unwrapped(self._env), "processes"):
            names.append("the environments in other processes")
        return names

    @property
    def wrappers_elsewhere(self) -> list[str]:
        """The names of the wrappers that run in an AsyncVectorEnv's subprocesses."""
        return wrappers_elsewhere(self._env)

    def observe(self) -> Any:
        return self._observations

    def action_mask(self) -> np.ndarray:
        return self._legal

    def step(self, action: Any) -> Step:
        self._steps += 1
        if is_kept := self._steps <= self._replay_steps:
            self._history.append(as_array(action), lambda: 0)
        self._own_rewards.clear()
        if len(results := self._send(action)) != 5:
            raise SharedError(
                f"The vector environment's step returned {len(results)} results. It must return "
                "(observations, rewards, terminated, truncated, info), as in Gymnasium."
            )
        raw, reward, terminated, truncated, info = results
        reward = self._one_per_env("rewards", reward, "float32")
        terminated = self._one_per_env("terminated flags", terminated, "bool")
        ended = terminated | self._one_per_env("truncated flags", truncated, "bool")
        if self._mode == "NEXT_STEP" and self._resets_at_once(reward, ended, info):
            self._mode = "SAME_STEP"
            self._resetting = self._all_false()
        if self._time_limit_is_final:
            terminated = ended
        if self._awaits_a_mask:
            refuse_a_late_mask(_with_stacked_masks(info))

        real = ~self._resetting
        if self._mode == "NEXT_STEP":
            reward[self._resetting] = 0
            self._resetting = ended if self._adapter.flags_idle_rows else ended & real
            ended = ended & real
            terminated = terminated & real
        before = self._observations
        self._store_observations(raw, info)
        final_obs = self._observations
        if self._mode == "SAME_STEP":
            with self._reporting_misfit("final observations", SharedError):
                final_obs = self._final_obs(info, ended, before) if _has_final_obs(info) else None
        step = Step(
            reward=reward,
            terminated=terminated,
            truncated=ended & ~terminated,
            real=real,
            final_obs=final_obs,
            info_of=partial(_last_info, info),
            score=self._own_rewards.total(reward),
            log=self._adapter.log(info, ended, self._set_by_resets),
        )
        if self._mode == "DISABLED" and ended.any():
            step = self._reset_ended(step, ended)
        if is_kept:
            self._checksum = crc32(
                as_array(reward).data, crc32(as_array(self._observations).data, self._checksum)
            )
        return step

    def _resets_at_once(self, reward: Any, ended: Any, info: Any) -> bool:
        """Detect the SAME_STEP autoreset mode, which many environments use without declaring it.

        Only that mode puts final observations in the info, or gives a reward or an end in the step right
        after an episode's end.
        """
        if not self._declared and (reward[self._resetting].any() or ended[self._resetting].any()):
            return True
        return _has_final_obs(info) and bool(ended.any())

    def _reset_ended(self, step: Step, ended: Any) -> Step:
        """Reset the `ended` environments, and return the step with its infos copied before the reset."""
        rows = np.flatnonzero(as_array(ended))
        infos = {index: step.info_of(index) for index in rows.tolist()}
        before = self._observations
        raw, reset_info = self._adapter.reset_some(self._as(ended, "bool"))
        self._store_observations(raw, reset_info, rows)
        if not self._adapter.has_read_the_mask and (before != self._observations)[~ended].any():
            raise SharedError(
                "The vector environment's automatic resets are off, and its reset has restarted running "
                'episodes too. Make its reset use options["reset_mask"], as in Gymnasium, or take env_ids, '
                "as in mjlab; or turn automatic resets on."
            )
        # Merge the reset's log into the step's, because simulators report finished episodes' statistics on
        # reset.
        of_reset = self._adapter.log(reset_info, ended, numbers_under(reset_info, "log"))
        return step._replace(
            info_of=lambda index: infos[index] if index in infos else step.info_of(index),
            log={**of_reset, **step.log},
        )

    def spread_episodes(self) -> np.ndarray:
        self._spreads = (
            self._adapter.version > 1 and attribute(self._adapter.env, "init_at_random_ep_len") is not False
        )
        return self._spread()

    def _spread(self) -> np.ndarray:
        """Advance the episodes' step counters, and return which were advanced.

        The amounts depend only on the seed, so a replay gets the same episode lengths.
        """
        if not self._spreads or (clock := self._adapter.clock()) is None:
            return np.zeros(self.num_envs, bool)
        steps, limit = clock
        rng = np.random.default_rng([self._seed, self.num_envs])
        shares = (rng.permutation(self.num_envs) + rng.random(self.num_envs)) / self.num_envs
        counts = (
            np.nan_to_num(shares * as_array(limit).ravel(), posinf=0).astype(np.int64).reshape(steps.shape)
        )
        steps[:] = steps.new_tensor(counts) if hasattr(steps, "new_tensor") else counts
        return counts.ravel() > 0

    def render(self) -> np.ndarray:
        return picture_of(self._env)

    def adopt_wrappers(self, state: WrapperState, frozen: bool) -> list[str]:
        lacking = adopt(self._env, state, frozen, getattr(self, "device", "cpu"))
        self._start_again(self._seed)
        return lacking

    def start_afresh(self, state: dict[str, Any] | None, seed: int) -> None:
        if state:
            self._carryover.load(state["attributes"])
        self._carryover.reseed(seed)
        self._start_again(seed)

    def _start_again(self, seed: int) -> None:
        self._begun_with = self._carryover.save()
        self._start(seed)

    def state_dict(self) -> dict[str, Any]:
        actions = self._history.since(0) if self._steps <= self._replay_steps else None
        return {
            "seed": self._seed,
            "steps": self._steps,
            "actions": actions,
            "checksum": self._checksum,
            "begun_with": None if actions is None else self._begun_with,
            "attributes": self._carryover.save(quick=actions is not None),
            "unsaved": self.unsaved,
        }

    def load_state_dict(self, state: dict[str, Any], heartbeat: Callable[[], None] = lambda: None) -> bool:
        if state.get("actions") is not None and "checksum" in state and self._replay_steps:
            self._replay_steps = max(self._replay_steps, len(state["actions"]))
            self._begun_with = state["begun_with"]
            if self._begun_with:
                self._carryover.load(self._begun_with)
                self._start(state["seed"])
            # A newly made environment is already at the replay's start and is not reset again, since a
            # curriculum would count the second reset.
            elif self._steps or state["seed"] != self._seed:
                self._start(state["seed"])
                # Restore the initial attributes, so that the episode step counters are not staggered twice.
                self._carryover.load()
                self._spread()
                if self._carryover and self._seed == self._as_made[0]:
                    self._observations = self._as_made[1]
            for action in state["actions"]:
                heartbeat()
                self.step(action)
            if self._checksum == state["checksum"]:
                # Load the saved attributes even though the replay matched: other workers' environments may
                # share an object, which each replay has changed.
                self._carryover.load(state["attributes"])
                return True
        # A checkpoint from another kind of environment may have no dict of attributes to load.
        if isinstance(state.get("attributes"), dict):
            self._carryover.load(state["attributes"])
        self._start_again(
            int(np.random.default_rng([state.get("seed", 0), state.get("steps", 0)]).integers(2**30))
        )
        return False

    def close(self) -> None:
        close(self._env)

    def _start(self, seed: int, first: tuple[Any, Any] | None = None) -> None:
        self._seed = seed
        self._history = ActionHistory()
        self._checksum = 0
        self._steps = 0
        self._resetting = self._all_false()
        for number, seeds in enumerate(self._space_seeds):
            seeds.seed(seed * len(self._space_seeds) + number)
        self._store_observations(*(first or self._adapter.reset(seed)))
        self._spread()

    def _one_per_env(self, what: str, values: Any, dtype: str) -> Any:
        """Convert `values` to a new (N,) array of `dtype`.

        `what` names them in the error for a wrong shape.
        """
        with self._reporting_misfit(what, SharedError):
            array = self._as(values, dtype)
            if len(flat := array.reshape(-1)) != self.num_envs:
                raise ValueError(f"The batch's shape is {tuple(array.shape)}.")
        return flat

    def _store_observations(self, raw: Any, info: Any, rows: np.ndarray | None = None) -> None:
        """Store the observations and action masks.

        After a reset of only some `rows`, the others have no info.
        """
        with self._reporting_misfit("observations", SharedError if self._steps else InputError):
            self._observations = self._encode(raw)
            if self._observations.shape != (self.num_envs, *self.observation_spec.shape):
                raise ValueError(f"The batch's shape is {tuple(self._observations.shape)}.")
        if self._masked:
            mask = find_mask(raw, _with_stacked_masks(info), self._env)
            if rows is None:
                self._legal = as_masks(mask, self.action_spec, self.num_envs)
            elif getattr(mask, "dtype", None) == np.dtype(object):
                self._legal[rows] = as_masks(mask[rows], self.action_spec, len(rows))
            else:
                self._legal[rows] = as_masks(mask, self.action_spec, self.num_envs)[rows]
            # Allow every action in an environment whose next step is only a reset, since it ignores the
            # action.
            self._legal[as_array(self._resetting)] = True

    @contextmanager
    def _reporting_misfit(self, what: str, kind: type[Exception]) -> Iterator[None]:
        """Turn a ValueError in the block into an error of type `kind`, which says that `what` did not fit."""
        try:
            yield
        except ValueError as error:
            raise kind(
                f"The vector environment returned {what} that do not fit. {error} It must return one for "
                f"each of its {self.num_envs} environments."
            ) from None

    def _read_spaces(self, first_obs: Any) -> None:
        spaces = [self._adapter.observation_space(), self._adapter.action_space()]
        if any(space is None for space in spaces):
            raise InputError(
                f"The {type(self._env).__name__} from vec_env_fn lacks single_observation_space or "
                "single_action_space. Give it both, as a Gymnasium vector environment has."
            )
        self.observation_spec = ObservationSpec.from_space(spaces[0])
        self.action_spec = ActionSpec.from_space(spaces[1])

    def _usual_mode(self) -> str | None:
        """Return the autoreset mode to assume if the environment declares none, or None to detect it."""
        return None

    def _with_members(self) -> list[Any]:
        return [self._env, *getattr(unwrapped(self._env), "envs", ())]

    def _make_carryover(self) -> Carryover:
        return Carryover(*self._with_members())

    def _send(self, action: Any) -> Any:
        return self._adapter.step(self.action_spec.decode(action))

    def _encode(self, raw: Any) -> Any:
        return self.observation_spec.encode(raw).copy()

    def _as(self, values: Any, dtype: str) -> Any:
        return as_array(values).astype(dtype)

    def _all_false(self) -> Any:
        """Return a false flag for each environment."""
        return np.zeros(self.num_envs, bool)

    def _final_obs(self, info: Any, ended: Any, before: Any) -> Any:
        """Return the last observations of the episodes that ended.

        Where the info has none, the observation `before` the step is used as the nearest one, as in rsl_rl.
        """
        final = before.copy()
        for index in np.flatnonzero(ended).tolist():
            if (given := final_obs_in(info_of_one(info, index))) is not None:
                final[index] = self.observation_spec.encode(given)
        return final


def info_of_one(info: Any, index: int) -> Mapping[str, Any]:
    """Return one environment's info from a vector environment's.

    That is either a list of infos, or a dict of batches in which `_name` flags the environments that reported
    `name`.
    """
    if isinstance(info, list | tuple):
        if index < len(info) and info[index]:
            return info[index]
        return {}
    return {
        name: info_of_one(values, index) if isinstance(values, Mapping) else values[index]
        for name, values in info.items()
        if isinstance(values, Mapping) or (_is_batch(values) and index < len(values))
        if f"_{name}" not in info or info[f"_{name}"][index]
    }


def final_obs_in(info: Mapping[str, Any]) -> Any:
    """Return the final observation in an info, under any library's name for it, or None."""
    return next((info[name] for name in FINAL_OBS_NAMES if name in info), None)


def _last_info(info: Any, index: int) -> Mapping[str, Any]:
    """Return one environment's info from the step itself, not from an automatic reset that followed it."""
    own = info_of_one(info, index)
    return own.get("final_info") or own


def _with_stacked_masks(info: Any) -> Any:
    """Convert a list of infos that all have masks to one dict with a list of masks.

    Return other infos unchanged.
    """
    if isinstance(info, list | tuple) and info and all(one and MASK_KEY in one for one in info):
        return {MASK_KEY: [one[MASK_KEY] for one in info]}
    return info


def _is_batch(values: Any) -> bool:
    return isinstance(values, list | tuple) or getattr(values, "ndim", 0) > 0


def _has_final_obs(info: Any) -> bool:
    return any(
        one and final_obs_in(one) is not None for one in (info if isinstance(info, list | tuple) else [info])
    )
