"""The imitation task as a batch of environments: starts, steps, endings and saved states."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ppg_mpi.envs.actions import ActionSpec
from ppg_mpi.envs.mimic import measures, rotations, senses
from ppg_mpi.envs.mimic.clip import shared_clip
from ppg_mpi.envs.mimic.motion import ON_THE_GROUND, turned, turned_velocities
from ppg_mpi.envs.mimic.options import POLICY_HZ, SCORE, Options
from ppg_mpi.envs.mimic.physics import ALL, Bodies, Rows, Simulations, kinematic_model
from ppg_mpi.envs.mimic.picture import Camera
from ppg_mpi.envs.mimic.starts import Starts
from ppg_mpi.envs.mimic.steering import GOAL_WEIGHT, Steering
from ppg_mpi.envs.mimic.targets import Absolute, Offsets
from ppg_mpi.envs.mimic.variation import Variation
from ppg_mpi.envs.observations import ObservationSpec, Part
from ppg_mpi.envs.protocol import Step
from ppg_mpi.errors import InputError

START_CLEARANCE = 0.001
_WEIGHTS = np.array(list(measures.REWARD_WEIGHTS.values()))
_PUSHES, _NOISE, _GOALS = 2, 3, 4  # random streams


class MimicEnvs:
    on_resume = ""
    steps_on_any_thread = True
    frames_per_second = float(POLICY_HZ)

    def __init__(self, options: Options, num_envs: int, seed: int) -> None:
        self.num_envs, self._options = num_envs, options
        clip = self.clip = shared_clip(options)
        character = clip.character
        self._fall_bodies = clip.fall_bodies
        self._actual = Simulations(clip.model, character, num_envs)
        self._reference = Simulations(kinematic_model(character), character, num_envs)
        self._reward = measures.Reward(character)
        self._targets = Offsets(clip) if options.actions == "offset" else Absolute(clip)
        self._starts = Starts(clip, options)
        self._steering = None if options.goal == "none" else Steering(clip, options.goal, num_envs)
        self._camera: Camera | None = None

        size, bound = character.velocity_size - 6, self._targets.bound
        self.action_spec = ActionSpec(
            "box", (size,), (size,), "float32", (-bound,) * size, (bound,) * size, spread=self._targets.spread
        )
        self._clips, self._steps, self._step_limits = np.zeros((3, num_envs), np.int64)
        self._start_times = np.zeros(num_envs)  # in the clip
        self._shifts = np.zeros((num_envs, 3))  # of the reference, along the ground
        self._turns = np.zeros(num_envs)  # of the reference, about Y
        self._term_sums, self._error_sums = np.zeros((num_envs, len(_WEIGHTS))), np.zeros(num_envs)
        self._last_actions = np.zeros((num_envs, size))
        self.restart(seed)
        self.observation_spec = ObservationSpec(
            "vector", self._observations.shape[1:], "float32", self._parts if len(self._parts) > 1 else ()
        )

    def restart(self, seed: int) -> None:
        """Begin new episodes, which depend only on the seed."""
        self._reseed(seed, draws=0, ticks=0)
        self._starts.failures[:] = 0
        self._begin(ALL)

    def observe(self) -> np.ndarray:
        return self._observations

    def step(self, action: np.ndarray) -> Step:
        step = self.advance(action)
        if step.done.any():
            self._begin(np.flatnonzero(step.done))
        return step

    def advance(self, action: np.ndarray) -> Step:
        """Like `step`, but an episode that ends stays at its last state."""
        self._last_actions[:] = action = self.action_spec.decode(action)
        targets = self._targets(action, self._clips, self._times)
        if self._variation:
            self._variation.push(self._stream(_PUSHES))
            targets = self._variation.reached(targets)
        blew_up = self._actual.step(targets)
        self._steps += 1
        self._ticks += 1

        bodies = self._actual.bodies()
        reference = self._follow_reference(bodies)
        error = measures.body_error(bodies, reference)
        fell = blew_up | ((self._actual.clearance() <= 0) & self._fall_bodies[self._clips]).any(1)
        fell |= error > (self._options.error_limit or np.inf)
        terms = np.where(fell[:, None], 0, self._reward.terms(bodies, reference))
        self._term_sums += terms
        self._error_sums += error
        reward = rotations.dot(terms, _WEIGHTS)
        if self._steering:
            reward += GOAL_WEIGHT * (self._steering.advance(bodies, fell, self._stream(_GOALS)) - reward)

        self._observations = _joined(self._see(bodies, reference))
        done = fell | (self._steps >= self._step_limits)
        if ended := np.flatnonzero(done).tolist():
            self._starts.record(self._clips[ended], self._times[ended], fell[ended])
        could_go_on = ~fell & (self._seconds_left(self._clips, self._times) > 1e-9)
        timed_out = {row: self._observations[row] for row in ended if could_go_on[row]}
        terminal = {row: self._observations[row] for row in ended if not could_go_on[row]}
        infos = {row: self._summary(row, bool(fell[row])) for row in ended}
        return Step(reward.astype(np.float32), done, timed_out, infos, (), terminal)

    def steer(self, heading: float | None, target: np.ndarray | None, speed: float | None) -> None:
        if not self._steering:
            raise ValueError("This task has no goal to steer. Train with goal set to heading or target.")
        self._steering.steer(heading, target, speed)
        self._look_again(ALL)

    def render(self) -> np.ndarray:
        """The first character, with its reference beside it, and its goal."""
        self._camera = self._camera or Camera(self.clip.character, copies=2)
        bodies = self._actual.bodies()
        goal = self._steering.marker(bodies.pose)[0] if self._steering else None
        return self._camera.take([bodies.pose[0], self._follow_reference(bodies).pose[0]], goal)

    def state_dict(self) -> dict[str, Any]:
        arrays = {name: array.copy() for name, array in self._arrays().items()}
        counts = {"seed": self._seed, "draws": self._draws, "ticks": self._ticks}
        return arrays | counts | {"checksum": self.clip.checksum}

    def load_state_dict(self, state: dict[str, Any], tick: Callable[[], None] = lambda: None) -> bool:
        if state["checksum"] != self.clip.checksum:
            raise InputError(
                "The motion, character or controller file is not the one that this run trained on. "
                "Put that back, or start a new run from this one's weights with init_from."
            )
        if state["physics"].shape != self._actual.state.shape:  # Another version of MuJoCo saved it.
            return False
        self._reseed(state["seed"], state["draws"], state.get("ticks", 0))
        self._observations = self._observations.copy()
        for name, array in self._arrays().items():
            array[:] = state.get(name, 0)  # Older runs lack those that their options never used.
        return True

    def close(self) -> None:
        if self._camera:
            self._camera.close()
            self._camera = None

    @property
    def _times(self) -> np.ndarray:
        return self._start_times + self._steps / POLICY_HZ

    def _seconds_left(self, clips: np.ndarray, times: np.ndarray) -> np.ndarray:
        motions = self.clip.motions
        return np.where(motions.loops[clips], np.inf, motions.durations[clips] - times)

    def _arrays(self) -> dict[str, np.ndarray]:
        return {
            "physics": self._actual.state,
            "observations": self._observations,
            "clips": self._clips,
            "steps": self._steps,
            "step_limits": self._step_limits,
            "start_times": self._start_times,
            "shifts": self._shifts,
            "term_sums": self._term_sums,
            "error_sums": self._error_sums,
            "failures": self._starts.failures,
        } | (self._steering.arrays() if self._steering else {})

    def _reseed(self, seed: int, draws: int, ticks: int) -> None:
        """`draws` counts the times that episodes began, and `ticks` the steps."""
        self._seed, self._draws, self._ticks = seed, draws, ticks
        amount = float(self._options.randomize)
        self._variation = Variation(self.clip.character, self._actual, amount, seed) if amount else None

    def _stream(self, purpose: int) -> np.random.Generator:
        return np.random.default_rng([self._seed, self._ticks, purpose])

    def _begin(self, rows: Rows) -> None:
        """Reference state initialisation."""
        self._draws += 1
        rng = np.random.default_rng([self._seed, self._draws])
        clips, times = self._starts.draw(rng, len(self._clips[rows]))
        pose, velocity = self.clip.motions.at(clips, times)
        self._actual.place(pose, velocity, rows)
        self._actual.lift(np.maximum(START_CLEARANCE - self._actual.clearance(rows).min(1), 0), rows)
        steps_left = np.ceil(self._seconds_left(clips, times) * POLICY_HZ)
        self._step_limits[rows] = np.minimum(round(self._options.episode_seconds * POLICY_HZ), steps_left)
        self._clips[rows], self._start_times[rows] = clips, times
        for array in self._steps, self._shifts, self._term_sums, self._error_sums, self._last_actions:
            array[rows] = 0
        if self._steering:
            self._steering.begin(rows, clips, pose, rng)
        self._look_again(rows)

    def _follow_reference(self, actual: Bodies, rows: Rows = ALL) -> Bodies:
        """Whenever the clip wraps, the reference moves along the ground to where the character is.

        With a goal it does so at every step, and turns with the character, since the goal says where to go.
        """
        motions, clips, times = self.clip.motions, self._clips[rows], self._times[rows]
        pose, velocity = motions.at(clips, times)
        before = self._start_times[rows] + (self._steps[rows] - 1) / POLICY_HZ
        moves = motions.cycles(clips, times) > motions.cycles(clips, before)
        if self._steering:
            turns = rotations.heading(actual.pose[:, 3:7]) - rotations.heading(pose[:, 3:7])
            pose, velocity, moves[:] = turned(pose, turns), turned_velocities(velocity, turns), True
            self._turns[rows] = turns
        gaps = (actual.pose[:, :3] - pose[:, :3]) * ON_THE_GROUND
        self._shifts[rows] = np.where(moves[:, None], gaps, self._shifts[rows])
        pose[:, :3] += self._shifts[rows]
        self._reference.place(pose, velocity, rows)
        return self._reference.bodies(rows)

    def _look_again(self, rows: Rows) -> None:
        bodies = self._actual.bodies(rows)
        needs_reference = self._steering or self._options.observation == "sensors"
        parts = self._see(bodies, self._follow_reference(bodies, rows) if needs_reference else None, rows)
        self._parts = tuple(Part((name,), part.shape[1:]) for name, part in parts.items())
        if rows is ALL:
            self._observations = _joined(parts)
        else:
            self._observations = self._observations.copy()  # The last step's final observations are views.
            self._observations[rows] = _joined(parts)

    def _see(self, bodies: Bodies, reference: Bodies | None, rows: Rows = ALL) -> dict[str, np.ndarray]:
        """The parts of these characters' observations."""
        character, motions = self.clip.character, self.clip.motions
        clips, times, pose, velocity = self._clips[rows], self._times[rows], bodies.pose, bodies.velocity
        has_sensors, parts = self._options.observation == "sensors", {}
        shows_reference = has_sensors or len(motions.each) > 1
        if has_sensors:
            if self._variation:
                pose, velocity = self._variation.measured(bodies, rows, self._stream(_NOISE))
            parts["sensors"] = senses.sensors(character, pose, velocity, self._last_actions[rows])
        else:
            turns = None
            if self._steering:  # With a goal, no direction in the world is special.
                turns = rotations.heading(pose[:, 3:7])
            elif motions.cycle_turns.any():
                turns = motions.cycles(clips, times) * motions.cycle_turns[clips]
            state = measures.state(bodies, motions.phase(clips, times), turns)
            parts["state"] = state[:, 1:] if shows_reference else state  # The first entry is the phase.
        if shows_reference:
            count = len(senses.AHEAD_SECONDS)
            poses, velocities = motions.at(
                clips.repeat(count), np.add.outer(times, senses.AHEAD_SECONDS).ravel()
            )
            if self._steering:
                turns = self._turns[rows].repeat(count)
                poses, velocities = turned(poses, turns), turned_velocities(velocities, turns)
            parts["reference"] = senses.coming_reference(character, pose, poses, velocities)
        if self._steering:
            parts["goal"] = self._steering.observe(pose, rows)
        if has_sensors and reference:
            parts["privileged"] = senses.privileged(
                character, bodies, reference, self._seconds_left(clips, times)
            )
        return parts

    def _summary(self, row: int, fell: bool) -> dict[str, float]:
        """Of an episode: each term's mean, and the return as a share of the most that was possible."""
        sums, steps = self._term_sums[row], int(self._steps[row])
        info = dict(zip(measures.REWARD_WEIGHTS, (sums / steps).tolist(), strict=True))
        info |= {"fell": float(fell), "body_error": float(self._error_sums[row] / steps)}
        total = sums @ _WEIGHTS
        if self._steering:
            info |= self._steering.summary(row, steps)
            total += GOAL_WEIGHT * (info["goal"] * steps - total)
        info[SCORE] = float(total / self._step_limits[row])
        if len(self.clip.names) > 1:
            info[f"{SCORE}/{self.clip.names[self._clips[row]]}"] = info[SCORE]
        return info


def _joined(parts: dict[str, np.ndarray]) -> np.ndarray:
    return np.concatenate(list(parts.values()), 1, dtype=np.float32)
