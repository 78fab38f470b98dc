"""The task for `style=track`: each character follows a reference motion for DeepMimic's reward."""

import numpy as np

from ppg_mpi.envs.mimic.options import SCORE, Options
from ppg_mpi.motion import measures, rotations, senses
from ppg_mpi.motion.clip import shared_clip
from ppg_mpi.motion.episodes import GOALS, Characters
from ppg_mpi.motion.motion import ON_THE_GROUND, turned, turned_velocities
from ppg_mpi.motion.physics import ALL, Bodies, Rows, Simulations, kinematic_model
from ppg_mpi.motion.targets import Absolute, Offsets

# The share of the reward for following the heading or target goal. The rest is for imitating the clip.
GOAL_WEIGHT = 0.3
_WEIGHTS = np.array(list(measures.REWARD_WEIGHTS.values()))


class Tracking(Characters):
    """A batch of characters that imitate clips frame by frame."""

    def __init__(self, options: Options, num_envs: int, seed: int) -> None:
        clip = shared_clip(options)
        self._reference = Simulations(kinematic_model(clip.character), clip.character, num_envs)
        self._reward = measures.Reward(clip.character)
        # How far each character's reference motion is shifted along the ground.
        self._shifts = np.zeros((num_envs, 3))
        # The angle by which each character's reference motion is rotated about the vertical (Y) axis.
        self._turns = np.zeros(num_envs)
        self._term_sums = np.zeros((num_envs, len(_WEIGHTS)))
        self._error_sums = np.zeros(num_envs)
        self._rate_sums = np.zeros(num_envs)
        targets = Offsets(clip) if options.actions == "offset" else Absolute(clip)
        super().__init__(clip, options, targets, num_envs, seed)

    def _judge(self, bodies: Bodies, fell: np.ndarray) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        reference = self._follow_reference(bodies)
        error = measures.body_error(bodies, reference)
        fell |= error > (self._options.error_limit or np.inf)
        terms = np.where(fell[:, None], 0, self._reward.terms(bodies, reference))
        self._term_sums += terms
        self._error_sums += error
        reward = rotations.dot(terms, _WEIGHTS)
        if self._steering:
            reward += GOAL_WEIGHT * (self._steering.advance(bodies, fell, self._stream(GOALS)) - reward)
        if self._options.rewards:
            self._rate_sums += self._action_rates
            # Clip the reward at zero, because negative rewards would teach the character to fall.
            reward = np.maximum(reward + ~fell * self._options.rewards["action_rate"] * self._action_rates, 0)
        return reward, self._see(bodies, reference, ALL)

    def _look(self, bodies: Bodies, rows: Rows) -> dict[str, np.ndarray]:
        needs_reference = self._steering or self._shows_reference
        return self._see(bodies, self._follow_reference(bodies, rows) if needs_reference else None, rows)

    def _clear(self, rows: Rows) -> None:
        self._shifts[rows] = self._term_sums[rows] = self._error_sums[rows] = self._rate_sums[rows] = 0

    def _summary(self, row: int) -> dict[str, float]:
        """Return each reward term's mean, and a score: the return as a fraction of the highest possible."""
        sums = self._term_sums[row]
        steps = int(self._steps[row])
        info = dict(zip(measures.REWARD_WEIGHTS, (sums / steps).tolist(), strict=True))
        info["body_error"] = float(self._error_sums[row] / steps)
        if self._options.rewards:
            info["action_rate"] = float(self._rate_sums[row] / steps)
        total = sums @ _WEIGHTS
        if self._steering:
            info |= self._steering.summary(row, steps)
            total += GOAL_WEIGHT * (info["goal"] * steps - total)
        info[SCORE] = float(total / self._step_limits[row])
        if len(self.clip.names) > 1:
            info[f"{SCORE}/{self.clip.names[self._clips[row]]}"] = info[SCORE]
        return info

    def _shown(self, bodies: Bodies) -> list[np.ndarray]:
        return [bodies.pose[0], self._follow_reference(bodies).pose[0]]

    def _seconds_left(self, clips: np.ndarray, times: np.ndarray) -> np.ndarray:
        motions = self.clip.motions
        return np.where(motions.loops[clips], np.inf, motions.durations[clips] - times)

    def _arrays(self) -> dict[str, np.ndarray]:
        own = {"shifts": self._shifts, "term_sums": self._term_sums, "error_sums": self._error_sums}
        if self._options.rewards:
            own["rate_sums"] = self._rate_sums
        return super()._arrays() | own

    @property
    def _shows_reference(self) -> bool:
        return self._options.observation == "sensors" or len(self.clip.motions.each) > 1

    def _follow_reference(self, actual: Bodies, rows: Rows = ALL) -> Bodies:
        """Return the reference's current state, which is moved to the character whenever the clip restarts.

        With a steering goal, the reference moves and turns with the character at every step, because the goal
        decides where to go.
        """
        motions = self.clip.motions
        clips = self._clips[rows]
        times = self._times[rows]
        pose, velocity = motions.at(clips, times)
        before = self._start_times[rows] + (self._steps[rows] - 1) / self.clip.control_hz
        moves = motions.cycles(clips, times) > motions.cycles(clips, before)
        if self._steering:
            turns = rotations.heading(actual.pose[:, 3:7]) - rotations.heading(pose[:, 3:7])
            pose = turned(pose, turns)
            velocity = turned_velocities(velocity, turns)
            moves[:] = True
            self._turns[rows] = turns
        gaps = (actual.pose[:, :3] - pose[:, :3]) * ON_THE_GROUND
        self._shifts[rows] = np.where(moves[:, None], gaps, self._shifts[rows])
        pose[:, :3] += self._shifts[rows]
        self._reference.place(pose, velocity, rows)
        return self._reference.bodies(rows)

    def _see(self, bodies: Bodies, reference: Bodies | None, rows: Rows) -> dict[str, np.ndarray]:
        character = self.clip.character
        motions = self.clip.motions
        clips = self._clips[rows]
        times = self._times[rows]
        pose = bodies.pose
        parts = {}
        if has_sensors := self._options.observation == "sensors":
            pose, parts["sensors"] = self._sense(bodies, rows)
        else:
            turns = None
            # With a steering goal or an observed reference, the world heading is irrelevant, so rotate it out
            # of the observation.
            if self._steering or self._shows_reference:
                turns = rotations.heading(pose[:, 3:7])
            elif motions.cycle_turns.any():
                turns = motions.cycles(clips, times) * motions.cycle_turns[clips]
            parts["state"] = measures.state(bodies, motions.phase(clips, times), turns)
        if self._shows_reference and reference:
            count = len(senses.AHEAD_SECONDS)
            poses, velocities = motions.at(
                clips.repeat(count), np.add.outer(times, senses.AHEAD_SECONDS).ravel()
            )
            if self._steering:
                turns = self._turns[rows].repeat(count)
                poses = turned(poses, turns)
                velocities = turned_velocities(velocities, turns)
            parts["reference"] = senses.coming_reference(character, pose, poses, velocities, self.clip.driven)
            # The reward depends on keeping up with the reference motion, so show the policy its offset from
            # the reference.
            if not has_sensors:
                parts["state"] = np.hstack([senses.drift(bodies, reference), parts["state"][:, 1:]])
        if self._steering:
            parts["goal"] = self._steering.observe(pose, rows)
        if has_sensors and reference:
            seconds_left = self._seconds_left(clips, times)
            parts["privileged"] = senses.privileged(character, bodies, reference, seconds_left)
        return parts
