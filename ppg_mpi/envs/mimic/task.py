"""The imitation task as a batch of environments: starts, steps, endings and saved states."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ppg_mpi.envs.actions import ActionSpec
from ppg_mpi.envs.mimic import measures, rotations
from ppg_mpi.envs.mimic.clip import shared_clip
from ppg_mpi.envs.mimic.motion import ON_THE_GROUND
from ppg_mpi.envs.mimic.options import POLICY_HZ, SCORE, Options
from ppg_mpi.envs.mimic.physics import Bodies, Simulations, dynamic_model, kinematic_model
from ppg_mpi.envs.mimic.picture import Camera
from ppg_mpi.envs.mimic.targets import Absolute, Offsets
from ppg_mpi.envs.observations import ObservationSpec
from ppg_mpi.envs.protocol import Step
from ppg_mpi.errors import InputError

START_CLEARANCE = 0.001
_WEIGHTS = np.array(list(measures.REWARD_WEIGHTS.values()))


class MimicEnvs:
    on_resume = ""
    steps_on_any_thread = True
    frames_per_second = float(POLICY_HZ)

    def __init__(self, options: Options, num_envs: int, seed: int) -> None:
        self.num_envs, self._options = num_envs, options
        clip = self.clip = shared_clip(options)
        character = clip.character
        self._fall_bodies = (
            [
                index
                for index, joint in enumerate(character.joints)
                if joint.body.falls and not (options.spare_grounded and clip.grounded[index])
            ]
            if options.fall_bodies is None
            else [character.index(body, "fall_bodies") for body in options.fall_bodies]
        )
        self._actual = Simulations(dynamic_model(character, clip.gains, options), character, num_envs)
        self._reference = Simulations(kinematic_model(character), character, num_envs)
        self._reward = measures.Reward(character)
        self._targets = Offsets(clip) if options.actions == "offset" else Absolute(clip)
        self._camera: Camera | None = None

        self._steps, self._step_limits = np.zeros((2, num_envs), np.int64)
        self._start_times = np.zeros(num_envs)  # in the clip
        self._shifts = np.zeros((num_envs, 3))  # of the reference, along the ground
        self._term_sums = np.zeros((num_envs, len(_WEIGHTS)))
        self.restart(seed)
        size, bound = character.velocity_size - 6, self._targets.bound
        self.action_spec = ActionSpec(
            "box", (size,), (size,), "float32", (-bound,) * size, (bound,) * size, spread=self._targets.spread
        )
        self.observation_spec = ObservationSpec("vector", self._observations.shape[1:], "float32")

    def restart(self, seed: int) -> None:
        """Begin new episodes, which depend only on the seed."""
        self._seed, self._draws = seed, 0
        self._begin(np.arange(self.num_envs))
        self._observations = self._state(self._actual.bodies())

    def observe(self) -> np.ndarray:
        return self._observations

    def step(self, action: np.ndarray) -> Step:
        step = self.advance(action)
        if step.done.any():
            self._begin(np.flatnonzero(step.done))
            self._observations = self._state(self._actual.bodies())
        return step

    def advance(self, action: np.ndarray) -> Step:
        """Like `step`, but an episode that ends stays at its last state."""
        blew_up = self._actual.step(self._targets(self.action_spec.decode(action), self._times))
        self._steps += 1
        bodies = self._actual.bodies()
        fell = blew_up | (self._actual.clearance()[:, self._fall_bodies] <= 0).any(1)
        terms = np.where(fell[:, None], 0, self._reward.terms(bodies, self._follow_reference(bodies)))
        self._term_sums += terms

        self._observations = self._state(bodies)
        done = fell | (self._steps >= self._step_limits)
        ended, motion = np.flatnonzero(done).tolist(), self.clip.motion
        could_go_on = ~fell & (motion.loops | (self._times < motion.duration - 1e-9))
        timed_out = {row: self._observations[row] for row in ended if could_go_on[row]}
        terminal = {row: self._observations[row] for row in ended if not could_go_on[row]}
        infos = {row: self._summary(row, bool(fell[row])) for row in ended}
        return Step(rotations.dot(terms, _WEIGHTS).astype(np.float32), done, timed_out, infos, (), terminal)

    def render(self) -> np.ndarray:
        """The first character, with its reference beside it."""
        self._camera = self._camera or Camera(self.clip.character, copies=2)
        reference = self.clip.motion.at(self._times[:1])[0][0]
        reference[:3] += self._shifts[0]
        return self._camera.take([self._actual.bodies().pose[0], reference])

    def state_dict(self) -> dict[str, Any]:
        arrays = {name: array.copy() for name, array in self._arrays().items()}
        return arrays | {"seed": self._seed, "draws": self._draws, "checksum": self.clip.checksum}

    def load_state_dict(self, state: dict[str, Any], tick: Callable[[], None] = lambda: None) -> bool:
        if state["checksum"] != self.clip.checksum:
            raise InputError(
                "The motion, character or controller file is not the one that this run trained on. "
                "Put that back, or start a new run from this one's weights with init_from."
            )
        if state["physics"].shape != self._actual.state.shape:  # Another version of MuJoCo saved it.
            return False
        self._seed, self._draws = state["seed"], state["draws"]
        self._observations = self._observations.copy()
        for name, array in self._arrays().items():
            array[:] = state[name]
        return True

    def close(self) -> None:
        if self._camera:
            self._camera.close()
            self._camera = None

    @property
    def _times(self) -> np.ndarray:
        return self._start_times + self._steps / POLICY_HZ

    def _arrays(self) -> dict[str, np.ndarray]:
        return {
            "physics": self._actual.state,
            "observations": self._observations,
            "steps": self._steps,
            "step_limits": self._step_limits,
            "start_times": self._start_times,
            "shifts": self._shifts,
            "term_sums": self._term_sums,
        }

    def _state(self, bodies: Bodies) -> np.ndarray:
        motion, times = self.clip.motion, self._times
        turns = motion.cycles(times) * motion.cycle_turn if motion.cycle_turn else None
        return measures.state(bodies, motion.phase(times), turns)

    def _begin(self, rows: np.ndarray) -> None:
        """Reference state initialisation."""
        motion, options = self.clip.motion, self._options
        self._draws += 1
        times = (
            np.random.default_rng([self._seed, self._draws]).random(len(rows))
            * motion.duration
            * options.random_start
        )
        pose, velocity = motion.at(times)
        self._actual.place(pose, velocity, rows)
        pose[:, 1] += np.maximum(START_CLEARANCE - self._actual.clearance()[rows].min(1), 0)
        self._actual.place(pose, velocity, rows)
        steps_left = np.inf if motion.loops else np.ceil((motion.duration - times) * POLICY_HZ)
        self._step_limits[rows] = np.minimum(round(options.episode_seconds * POLICY_HZ), steps_left)
        self._start_times[rows] = times
        self._steps[rows] = self._shifts[rows] = self._term_sums[rows] = 0

    def _follow_reference(self, actual: Bodies) -> Bodies:
        """Whenever the clip wraps, the reference moves along the ground to where the character is."""
        motion, times = self.clip.motion, self._times
        pose, velocity = motion.at(times)
        wrapped = motion.cycles(times) > motion.cycles(self._start_times + (self._steps - 1) / POLICY_HZ)
        self._shifts[wrapped] = (actual.pose[wrapped, :3] - pose[wrapped, :3]) * ON_THE_GROUND
        pose[:, :3] += self._shifts
        self._reference.place(pose, velocity)
        return self._reference.bodies()

    def _summary(self, row: int, fell: bool) -> dict[str, float]:
        """Of an episode: each term's mean, and the return as a share of the most that was possible."""
        sums = self._term_sums[row]
        means = dict(zip(measures.REWARD_WEIGHTS, (sums / self._steps[row]).tolist(), strict=True))
        return means | {"fell": float(fell), SCORE: float(sums @ _WEIGHTS / self._step_limits[row])}
