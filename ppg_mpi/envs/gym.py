"""Environments of Gymnasium or legacy gym 0.26 as a VecEnv.

These environments cannot save their state, so a resume restores them by replay. Every episode starts from its
own seed, and its actions are recorded. Repeating the actions restores the episode, and a running checksum of
the observations shows whether that worked. State that outlasts an episode is saved twice: as it was just
before the reset at which the replay begins, and as it is at the checkpoint.
"""

import copy
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from zlib import crc32

import numpy as np

from ppg_mpi.envs.actions import ActionSpec
from ppg_mpi.envs.atari import is_bare_atari
from ppg_mpi.envs.carryover import Carryover
from ppg_mpi.envs.history import MAX_REPLAY_STEPS, ActionHistory
from ppg_mpi.envs.masks import Masks, refuse_a_late_mask, with_masks
from ppg_mpi.envs.observations import ObservationSpec
from ppg_mpi.envs.own_rewards import as_one_number, tap_rewards
from ppg_mpi.envs.protocol import EpisodeOptions, Step
from ppg_mpi.envs.restarts import close_quietly
from ppg_mpi.envs.space_seeds import SpaceSeeds
from ppg_mpi.envs.spaces import as_array
from ppg_mpi.envs.wrapper_state import WatchedWrappers, WrapperState, adopt
from ppg_mpi.errors import InputError, NotFinite, SharedError
from ppg_mpi.state.attributes import without_classes
from ppg_mpi.state.generators import global_states
from ppg_mpi.state.values import decode, encode

# A resume rebuilds an environment by replaying its actions since its attributes were last saved. Saving is
# slow, so saves are at least FEWEST_REPLAY_STEPS steps apart, plus one per BYTES_PER_STEP bytes.
FEWEST_REPLAY_STEPS = 200
BYTES_PER_STEP = 1000


@dataclass
class _Replay:
    """The record of one environment's episodes since the reset from which a resume would replay it."""

    seed: int  # The reset seed of the first episode to replay. Each later episode's seed is one higher.
    start: int  # The step of the action history at which the first episode to replay began.
    # The environment's attributes just before the replay's first reset, as saved by `Carryover.save`.
    carried: dict[str, Any] | None = None
    # The `options` passed to reset() in each episode to replay.
    options: list[Any] = field(default_factory=list)
    total: float = 0.0  # The sum of the rewards since the replay's start. A resume must reproduce it.
    checksum: int = 0  # The CRC-32 of the observations since the replay's start. A resume must reproduce it.


class GymEnvs:
    """A VecEnv of single Gymnasium environments, which are stepped one after another.

    Args:
        env_fn: A function that returns a new environment at each call.
        num_envs: The number of environments.
        seed: The seed from which every episode's seed is derived.
        masked: Whether to use action masks. None uses them if the first reset offers one.
    """

    on_resume = "replays the running episodes from their seeds; if they come out differently, starts new ones"
    _options: EpisodeOptions | None = None
    # An optional callback for an environment that fails, given its index and the error. The callback must
    # replace the environment with `replace_one`, or raise.
    on_failure: Callable[[int, Exception], None] | None = None

    def __init__(
        self, env_fn: Callable[[], Any], num_envs: int, seed: int, masked: bool | None = None
    ) -> None:
        self.num_envs = num_envs
        self.envs: list[Any] = []
        self._env_fn = env_fn
        self._all_real = np.ones(num_envs, bool)
        self._first_seeds = first_seeds(seed, num_envs)
        try:
            self._start(env_fn, masked)
        except BaseException:
            self.close()  # Environments left open may have threads that keep the process alive.
            raise

    def _start(self, env_fn: Callable[[], Any], masked: bool | None) -> None:
        num_envs = self.num_envs
        self.envs.append(_checked(env_fn()))
        self.observation_spec = ObservationSpec.from_space(self.envs[0].observation_space)
        self.action_spec = ActionSpec.from_space(self.envs[0].action_space)
        self.envs.extend(_checked(env_fn()) for _ in range(num_envs - 1))
        self._check_alike()
        self.description = describe(self.envs[0])
        self.is_bare_atari = is_bare_atari(self.envs[0])
        self.frames_per_second = float(getattr(self.envs[0], "metadata", {}).get("render_fps") or 30)
        self._observations = np.empty((num_envs, *self.observation_spec.shape), self.observation_spec.dtype)
        self._wants_masks = masked
        self._masks: Masks | None = None
        # Whether it is an error for a step to give an action mask, since the first reset gave none. It is
        # None before that reset.
        self._awaits_a_mask: bool | None = None
        self._history = ActionHistory()
        self._space_seeds = list(map(SpaceSeeds, self.envs))
        self._own_rewards = list(map(tap_rewards, self.envs))
        self._has_own_rewards = any(self._own_rewards)
        self.wrappers = WatchedWrappers(self.envs[0])
        self._replays = [_Replay(one, 0) for one in self._first_seeds]
        for index in range(num_envs):
            self._reset(index, None)
        # Record the environments' initial attributes only after their first reset, because many open their
        # simulator then.
        self.carryovers = list(map(Carryover, self.envs))
        self._untouched = True

    def choose_episodes(self, options: EpisodeOptions) -> None:
        self._options = options
        self._restart_all()

    def adopt_wrappers(self, state: WrapperState, frozen: bool) -> list[str]:
        for index, (env, replay) in enumerate(zip(self.envs, self._replays, strict=True)):
            lacking = adopt(env, state, frozen)
            seed = replay.seed + len(replay.options) - 1
            self._replays[index] = _Replay(seed, self._history.steps, self.carryovers[index].save())
            self._reset(index, replay.options[-1])
        return lacking

    @property
    def unsaved(self) -> list[str]:
        """The names of the attributes that a checkpoint cannot save."""
        return sorted({name for carryover in self.carryovers for name in carryover.unsaved})

    def observe(self) -> np.ndarray:
        return self._observations

    def step(self, action: np.ndarray) -> Step:
        self._untouched = False
        self._history.append(action, lambda: min(replay.start for replay in self._replays))
        failed: dict[int, Exception] = {}
        step_one = partial(self._try_step, failed) if self.on_failure else self._step_one
        raw, rewards, terminated, truncated, infos = zip(
            *map(step_one, range(self.num_envs), self._decode(action)), strict=True
        )
        self._observations = np.stack(raw) if self.on_failure else self.observation_spec.encode(list(raw))
        real = self._all_real.copy()
        reward = np.array(rewards, np.float32)
        for replay, obs, one in zip(self._replays, self._observations, reward.tolist(), strict=True):
            replay.checksum = crc32(obs, replay.checksum)
            replay.total += one
        score = self._scores(rewards) if self._has_own_rewards else None
        final_obs = None
        if any(terminated) or any(truncated):
            final_obs = self._observations.copy()
            for index in range(self.num_envs):
                if terminated[index] or truncated[index]:
                    self._try_next_episode(index)
        for index, error in failed.items():
            assert self.on_failure
            real[index] = False
            self.on_failure(index, error)
        return Step(
            reward, np.array(terminated), np.array(truncated), real, final_obs, infos.__getitem__, score
        )

    def _try_step(self, failed: dict[int, Exception], index: int, action: Any) -> tuple[Any, ...]:
        """Like `_step_one`, but the observation is encoded, and a failure is noted in `failed`."""
        try:
            raw, reward, terminated, truncated, info = self._step_one(index, action)
            obs = self.observation_spec.encode(raw)
            if not terminated and self.observation_spec.non_finite_rows(obs[None]):
                raise NotFinite("observation")
            if not np.isfinite(np.float32(reward)):
                raise NotFinite("reward")
        except (InputError, SharedError):
            raise
        except Exception as error:
            failed[index] = error
            return self._observations[index], 0.0, False, False, {}
        return obs, reward, terminated, truncated, info

    def _try_next_episode(self, index: int) -> None:
        try:
            self._start_next_episode(index)
            self._require_a_finite_start(index)
        except Exception as error:
            if self.on_failure is None or isinstance(error, InputError | SharedError):
                raise
            self.on_failure(index, error)

    def _require_a_finite_start(self, index: int) -> None:
        if self.on_failure and self.observation_spec.non_finite_rows(self._observations[index : index + 1]):
            raise NotFinite("observation")

    def replace_one(self, index: int, state: dict[str, Any] | None, seed: int) -> None:
        """Replace one environment by a new one, with the attributes that the old one had in `state`."""
        close_quietly(self.envs[index])
        env = self.envs[index] = _checked(self._env_fn())
        self._space_seeds[index] = SpaceSeeds(env)
        self._own_rewards[index] = tap_rewards(env)
        if index == 0:
            self.wrappers = WatchedWrappers(env)
        # Reset the replacement environment with the seed of a resumed job's first reset, because checkpoints
        # store attributes as changes since that reset.
        self._replays[index] = _Replay(self._first_seeds[index], self._history.steps)
        self._reset(index, None)
        carryover = Carryover(env)
        carryover.succeed(self.carryovers[index])
        self.carryovers[index] = carryover
        if state:
            carryover.load(without_classes(state["attributes"][index]))
        self._begin_on(index, seed)
        self._require_a_finite_start(index)

    def start_afresh(self, state: dict[str, Any] | None, seed: int) -> None:
        self._untouched = False
        for carryover, saved in zip(self.carryovers, state["attributes"] if state else (), strict=False):
            carryover.load(saved)
        for index, own_seed in enumerate(first_seeds(seed, self.num_envs)):
            self._begin_on(index, own_seed)

    def _begin_on(self, index: int, seed: int) -> None:
        self.carryovers[index].reseed(seed)
        self._replays[index] = _Replay(seed, self._history.steps)
        self._start_next_episode(index, new_replay=True)

    def _scores(self, rewards: Sequence[float]) -> np.ndarray:
        taps = self._own_rewards
        scores = [tap.total(one) if tap else one for tap, one in zip(taps, rewards, strict=True)]
        return np.array(list(map(as_one_number, scores, rewards)), np.float32)

    def action_mask(self) -> np.ndarray:
        assert self._masks is not None
        return self._masks.legal

    def render(self) -> np.ndarray:
        return picture_of(self.envs[0])

    def state_dict(self) -> dict[str, Any]:
        replays = self._replays
        attributes = [carryover.save(quick=True) for carryover in self.carryovers]
        return {
            "seeds": [replay.seed for replay in replays],
            "lengths": [self._history.steps - replay.start for replay in replays],
            "actions": self._history.since(min(replay.start for replay in replays)),
            "returns": np.array([replay.total for replay in replays]),
            "checksums": [replay.checksum for replay in replays],
            "options": [list(replay.options) for replay in replays],
            "carried": [replay.carried for replay in replays],
            "attributes": attributes,
            "unsaved": self.unsaved,
            "lost": self.carryovers[0].iterators,
            "shown": self._shown() if self.needs_no_replay else None,
        }

    @property
    def needs_no_replay(self) -> bool:
        """Whether the last `state_dict` is enough to continue from, even if a replay differs."""
        return bool(self.carryovers[0].shared) or all(carryover.is_whole for carryover in self.carryovers)

    def _shown(self) -> dict[str, Any]:
        """Return what `_continue_from_attributes` needs. Checkpoints store it under the key "shown"."""
        return {
            "observations": self._observations.copy(),
            "legal": self._masks and self._masks.legal.copy(),
            "are_shared": bool(self.carryovers[0].shared),
            "made": [carryover.first_checksum for carryover in self.carryovers],
        }

    def load_state_dict(self, state: dict[str, Any], heartbeat: Callable[[], None] = lambda: None) -> bool:
        fits = len(state.get("seeds", ())) == self.num_envs
        exact = fits
        generators = global_states()
        if fits:
            self._history = ActionHistory(state["actions"])
            for index, (seed, length) in enumerate(zip(state["seeds"], state["lengths"], strict=True)):
                replay = _Replay(seed, self._history.steps - length, state["carried"][index])
                exact &= self._replay(index, replay, state["options"][index], heartbeat)
                exact &= replay.checksum == state["checksums"][index]
                exact &= bool(replay.total == state["returns"][index])
        # Load the saved attributes even if the replays matched the checkpoint: environments may share an
        # object, which each of their replays has changed.
        for carryover, saved in zip(self.carryovers, state.get("attributes", ()), strict=False):
            carryover.load(saved)
        if fits and not exact and state["shown"] and not state["unsaved"]:
            # After a replay that differs from the checkpoint, restoring the attributes is exact only if the
            # cause is shared class attributes or a global random generator.
            is_explained = state["shown"]["are_shared"] or global_states() != generators
            exact = is_explained and self._continue_from_attributes(state)
        if not exact:
            self._restart_all()
        self._untouched = False
        return exact

    def _continue_from_attributes(self, state: dict[str, Any]) -> bool:
        """Continue from the restored attributes after a replay that differed. Return whether that is exact.

        A replay differs if environments draw from a global generator, or affect each other through a class
        attribute. The attributes are still the environments' entire state, provided that all were restored.
        """
        if any(carryover.not_restored for carryover in self.carryovers):
            return False
        # A checkpoint omits attributes that never changed, so check that this job's environments started with
        # the same values as the saved ones.
        if state["shown"]["made"] != [carryover.first_checksum for carryover in self.carryovers]:
            return False
        self._observations = state["shown"]["observations"].copy()
        if self._masks:
            self._masks.legal[:] = state["shown"]["legal"]
        for index, replay in enumerate(self._replays):
            replay.options = list(state["options"][index])
            replay.total = float(state["returns"][index])
            replay.checksum = state["checksums"][index]
        return True

    def close(self) -> None:
        for env in self.envs:
            env.close()

    def _decode(self, actions: np.ndarray) -> Any:
        if self.action_spec.parts:
            return list(map(self.action_spec.decode, actions))
        decoded = self.action_spec.decode(actions)
        return decoded.tolist() if self.action_spec.kind == "discrete" else decoded

    def _step_one(self, index: int, action: Any) -> tuple[Any, Any, bool, bool, Any]:
        """Step one environment, and return copies of its results.

        Environments may share a buffer, or reuse it at a reset.
        """
        if tap := self._own_rewards[index]:
            tap.clear()
        raw, reward, terminated, truncated, info = self.envs[index].step(action)
        ended = terminated or truncated
        if self._masks and not ended:
            self._masks.read(index, raw, info, self.envs[index])
        elif self._awaits_a_mask:
            refuse_a_late_mask(info)
        raw = raw.copy() if isinstance(raw, np.ndarray) else copy.deepcopy(raw)
        reward = reward if isinstance(reward, float) else np.asarray(reward).item()
        only_truncated = bool(truncated and not terminated)
        return raw, reward, bool(terminated), only_truncated, dict(info) if ended else info

    def _reset(self, index: int, options: Any) -> None:
        """Start the next episode, and add it to the environment's replay.

        `options` come from `encode`, or are None.
        """
        replay = self._replays[index]
        env = self.envs[index]
        seed = (replay.seed + len(replay.options)) % 2**31
        replay.options.append(options)
        self._space_seeds[index].seed(seed)
        raw, info = env.reset(seed=seed) if options is None else env.reset(seed=seed, options=decode(options))
        if self._awaits_a_mask is None:
            spec = self.action_spec = with_masks(self.action_spec, self._wants_masks, raw, info, env)
            self._masks = Masks(spec, self.num_envs) if spec.masked else None
            self._awaits_a_mask = self._wants_masks is None and not spec.masked and bool(spec.choices)
        if self._masks:
            self._masks.read(index, raw, info, env)
        self._observations[index] = self.observation_spec.encode(raw)
        replay.checksum = crc32(self._observations[index], replay.checksum)

    def _start_next_episode(self, index: int, new_replay: bool = False) -> None:
        replay = self._replays[index]
        carryover = self.carryovers[index]
        now = self._history.steps
        enough = 0
        if carryover:
            enough = min(FEWEST_REPLAY_STEPS + carryover.bytes // BYTES_PER_STEP, MAX_REPLAY_STEPS // 2)
        if new_replay or now - replay.start >= enough:
            self._replays[index] = _Replay((replay.seed + len(replay.options)) % 2**31, now, carryover.save())
        options = self._options() if self._options else None
        self._reset(index, None if options is None else encode(options))

    def _restart_all(self) -> None:
        for index in range(self.num_envs):
            self._start_next_episode(index, new_replay=True)

    def _replay(self, index: int, replay: _Replay, options: list[Any], heartbeat: Callable[[], None]) -> bool:
        """Replay one environment's episodes, each with its reset options.

        Return False if some of the actions were not kept, or if the number of episodes differs.
        """
        heartbeat()
        made = self._replays[index]
        carryover = self.carryovers[index]
        self._replays[index] = replay
        if replay.carried is not None:
            carryover.load(replay.carried)
            self._reset(index, options[0])
        elif self._untouched and made.carried is None and made.seed == replay.seed:
            # Skip the reset: the environment is already at this episode's start, and a curriculum would count
            # a second reset.
            replay.options = made.options
            replay.checksum = made.checksum
        else:
            self._reset(index, options[0])
            if not self._untouched:
                carryover.load()
        actions = self._history.since(replay.start)
        if len(actions) < self._history.steps - replay.start:
            return False
        for action in self._decode(actions[:, index]) if len(actions) else ():
            heartbeat()
            raw, reward, terminated, truncated, _ = self._step_one(index, action)
            self._observations[index] = self.observation_spec.encode(raw)
            replay.checksum = crc32(self._observations[index], replay.checksum)
            replay.total += np.asarray(reward, np.float32).item()
            if terminated or truncated:
                if len(replay.options) == len(options):
                    return False
                self._reset(index, options[len(replay.options)])
        return len(replay.options) == len(options)

    def _check_alike(self) -> None:
        if len({id(getattr(env, "unwrapped", env)) for env in self.envs}) < self.num_envs:
            raise InputError(
                "env_fn returned the same environment twice. It must make a new one at each call."
            )
        for env in self.envs[1:]:
            specs = ObservationSpec.from_space(env.observation_space), ActionSpec.from_space(env.action_space)
            if specs != (self.observation_spec, self.action_spec):
                raise InputError(
                    "env_fn returned environments with different spaces. Make it give them all the same "
                    "observation and action spaces."
                )


def first_seeds(seed: int, num_envs: int) -> list[int]:
    """Return the seed of each environment's first episode. Each later episode's seed is one higher."""
    return ((np.random.default_rng(seed).integers(2**31, size=num_envs) + 1) % 2**31).tolist()


def picture_of(env: Any) -> np.ndarray:
    """Render an environment as an (H, W, C) array.

    For a vector environment, return the first one's picture.
    """
    try:
        picture = env.render()
    # Catch everything, since each drawing library has its own errors for a missing package or display.
    except Exception as error:
        raise InputError(
            f"The environment cannot draw: {str(error).rstrip('.')}. "
            "(For MuJoCo without a display, set MUJOCO_GL=egl or MUJOCO_GL=osmesa.)"
        ) from error
    picture = as_array(picture[0] if isinstance(picture, list | tuple) else picture)
    if picture.ndim not in (3, 4):
        raise InputError('The environment draws no pictures. Make it with render_mode="rgb_array".')
    return picture[0] if picture.ndim == 4 else picture


def describe(env: Any) -> str:
    """Describe an environment by its id or class, its arguments, its time limit and its wrappers.

    Runs store this text and compare it on a resume, so its format must not change.
    """
    spec = getattr(getattr(env, "unwrapped", env), "spec", None)
    words = [getattr(spec, "id", None) or type(getattr(env, "unwrapped", env)).__name__]
    words += [
        f"{key}={value}"
        for key, value in getattr(spec, "kwargs", {}).items()
        if isinstance(value, str | int | float)
    ]
    while hasattr(env, "unwrapped") and env is not env.unwrapped and hasattr(env, "env"):
        name = type(env).__name__
        limit = vars(env).get("_max_episode_steps")
        if name not in ("OrderEnforcing", "PassiveEnvChecker"):
            words.append(f"{name}({limit})" if limit else name)
        env = env.env
    return " ".join(words)


def takes_a_seed(env: Any) -> bool:
    """Whether the environment's `reset` accepts `seed=`."""
    try:
        inspect.signature(env.reset).bind_partial(seed=0)
    except TypeError:
        return False
    except ValueError:  # `inspect.signature` may raise for a function written in C.
        pass
    return True


def _checked(env: Any) -> Any:
    if hasattr(env, "single_action_space"):
        raise InputError(
            "env_fn returned a vector environment. It must return a single one; or pass it as vec_env_fn."
        )
    if not all(
        hasattr(env, name) for name in ("observation_space", "action_space", "reset", "step", "close")
    ):
        raise InputError(f"env_fn must return a Gymnasium or gym environment, not {type(env).__name__}.")
    if not takes_a_seed(getattr(env, "unwrapped", env)):
        raise InputError(
            "The environment's reset() takes no seed, as before gym 0.26. Update it, or wrap it in "
            "gym.wrappers.EnvCompatibility."
        )
    return env
