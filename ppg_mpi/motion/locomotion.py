"""The task for `goal=velocity`: a legged robot follows velocity commands, without a motion clip.

A command has three entries: the forward speed and the leftward speed in m/s, and the turning rate to the left
in rad/s. The reward is a weighted sum of the terms in TERMS.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ppg_mpi.envs.mimic.options import SCORE, Options
from ppg_mpi.motion import measures, rotations, terrain
from ppg_mpi.motion.clip import Clip, shared_clip
from ppg_mpi.motion.episodes import GOALS, Characters
from ppg_mpi.motion.gait import Gait, eased
from ppg_mpi.motion.motion import ON_THE_GROUND, turned
from ppg_mpi.motion.physics import ALL, Bodies, Rows
from ppg_mpi.motion.picture import SceneCamera
from ppg_mpi.motion.scene_physics import SceneSimulations, scene_model
from ppg_mpi.motion.targets import Offsets, offset_scales

SECONDS_BETWEEN_COMMANDS = 2.5  # The mean time until a robot gets a new random velocity command.
# The fraction of the random velocity commands that are zero, which asks the robot to stand.
STANDING_SHARE = 0.1
RADIANS_PER_ACTION = 0.15  # One unit of action moves a joint's PD target by at most this many radians.
# Actions outside the legs are scaled by this, since their noise shakes the robot and helps it little.
OUTSIDE_THE_LEGS = 0.3
LOWEST_ROOT = 0.5  # The robot has fallen if its root is below this fraction of its standing height.
WIDEST_TILT = np.radians(60)
# The robot's largest random speed at the start of an episode, in m/s along each horizontal axis.
START_SPEED = 0.2
TOUCHING = 0.01  # A foot below this height, in metres, counts as touching the ground.


class Measured(NamedTuple):
    """The measurements from which the reward terms are computed. Each has one row per robot."""

    speed_error: np.ndarray  # The distance between the actual and the commanded horizontal velocity, in m/s.
    turn_error: np.ndarray  # The absolute difference between the actual and the commanded yaw rate, in rad/s.
    rise: np.ndarray  # The upward speed of the robot's root body, in m/s.
    tilt: np.ndarray  # The sine of the root body's tilt from upright.
    sway: np.ndarray  # The root body's combined roll and pitch rate, in rad/s.
    height: np.ndarray  # The root body's height, as a fraction of its standing height.
    # Each foot's height minus its height in the reference gait, as a fraction of the gait's foot lift.
    foot_errors: np.ndarray
    slides: np.ndarray  # The horizontal speed of each foot that touches the ground, and 0 for the others.
    joint_errors: np.ndarray  # Each joint's angle minus its angle in the reference gait.
    efforts: np.ndarray  # Each joint's PD torque, as a fraction of its torque limit.
    action_rate: np.ndarray


# The locomotion reward's terms. Their default weights are LOCOMOTION_REWARDS in envs/mimic/options.py.
TERMS: dict[str, Callable[[Measured], np.ndarray]] = {
    "alive": lambda now: np.ones_like(now.rise),
    "velocity": lambda now: np.exp(-now.speed_error / 0.4),
    "turning": lambda now: np.exp(-now.turn_error / 0.5),
    "gait": lambda now: np.exp(-((now.foot_errors / 0.4) ** 2)).mean(1),
    "tilt": lambda now: now.tilt**2,
    "sway": lambda now: now.sway**2,
    "bounce": lambda now: now.rise**2,
    "height": lambda now: (now.height - 1) ** 2,
    "slip": lambda now: np.mean(now.slides**2, 1),
    "posture": lambda now: np.mean(now.joint_errors**2, 1),
    "torque": lambda now: np.mean(now.efforts**2, 1),
    "action_rate": lambda now: now.action_rate,
}
_ERRORS = ("speed_error", "turn_error")


class AroundTheGait:
    """Turns actions into PD targets that are offsets from the gait, or from the stance without `guide`."""

    bound = Offsets.bound
    initial_std = Offsets.initial_std

    def __init__(self, clip: Clip, gait: Gait, commands: np.ndarray, guide: bool) -> None:
        self._clip = clip
        self._gait = gait
        self._commands = commands
        self._guide = guide
        self.scales = offset_scales(clip, RADIANS_PER_ACTION) * np.where(gait.in_legs, 1, OUTSIDE_THE_LEGS)
        self.lead_seconds = Offsets(clip).lead_seconds[clip.driven]
        # The indices in a pose vector of the joints that the policy drives.
        self.columns = clip.character.angles[np.isin(clip.character.rates, clip.driven)]
        self.last = np.zeros((len(commands), len(clip.driven)))
        self.paces = np.zeros((len(commands), 4))

    def __call__(self, action: np.ndarray, clips: np.ndarray, times: np.ndarray) -> np.ndarray:
        hz = self._clip.control_hz
        now = self._gait.pose(times * self._gait.hz, self.paces * self._guide)
        self.paces[:] = eased(self.paces, self._commands, 1 / hz)
        after = self._gait.pose((times + 1 / hz) * self._gait.hz, self.paces * self._guide)
        self.last = (now + after) / 2 + self.lead_seconds * (after - now) * hz + self.scales * action
        targets = self._clip.motions.each[0].poses[:1].repeat(len(action), 0)
        targets[:, self.columns] = self.last
        return targets


class Locomotion(Characters):
    """A batch of legged robots that follow velocity commands."""

    _actual: SceneSimulations
    _targets: AroundTheGait

    def __init__(self, options: Options, num_envs: int, seed: int) -> None:
        clip = shared_clip(options)
        assert clip.robot and clip.gait and options.rewards
        robot = self._robot = clip.robot
        self._gait = clip.gait
        model = robot.scene.model
        self._feet = np.array([robot.index(model.body(foot).name, "") for foot in clip.gait.feet])
        # The soles' positions relative to the feet's centres of mass.
        self._soles = clip.gait.soles - model.body_ipos[clip.gait.feet]
        self._weights = np.array([options.rewards[name] for name in TERMS])
        self._gains = clip.gains[robot.driven_joints].T
        self._torque_limits = np.abs(robot.actuators.torque_ranges).max(1)
        self._commands = np.zeros((num_envs, 3))
        self._sums = np.zeros((num_envs, len(TERMS) + len(_ERRORS)))
        self._by_user = False
        self._scene_camera: SceneCamera | None = None
        targets = AroundTheGait(clip, clip.gait, self._commands, options.guide)
        super().__init__(clip, options, targets, num_envs, seed)

    def steer(self, heading: float | None, target: np.ndarray | None, speed: float | None) -> None:
        raise ValueError("This task's goal is a velocity. Give a velocity, not a heading or a target.")

    def command(self, velocity: np.ndarray) -> None:
        self._commands[:] = velocity
        self._by_user = True
        self._look_again(ALL)

    def render(self) -> np.ndarray:
        """Return an RGB image of the first robot in its own scene."""
        if not self._scene_camera:
            model = scene_model(self._robot, self.clip.gains, self._options, for_show=True)
            self._scene_camera = SceneCamera(self._robot.scene, model)
        return self._scene_camera.take(self._actual.qpos[0])

    def close(self) -> None:
        if self._scene_camera:
            self._scene_camera.close()
            self._scene_camera = None

    def _first_state(
        self, rows: Rows, clips: np.ndarray, times: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        pose, velocity = super()._first_state(rows, clips, times, rng)
        if not self._by_user:
            self._commands[rows] = self._drawn_commands(rng, len(pose))
        if self._options.random_start:
            velocity[:, :3] = rng.uniform(-START_SPEED, START_SPEED, (len(pose), 3)) * ON_THE_GROUND
            if self._options.terrain:
                pose = turned(pose, rng.uniform(-np.pi, np.pi, len(pose)))
                pose[:, :3] += terrain.PERIOD * rng.uniform(-0.5, 0.5, (len(pose), 3)) * ON_THE_GROUND
        return pose, velocity

    def _judge(self, bodies: Bodies, fell: np.ndarray) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        feet = self._foot_states(bodies)
        now = self._measure(bodies, *feet)
        fell |= (now.height < LOWEST_ROOT) | (_upward(bodies) < np.cos(WIDEST_TILT))
        values = np.column_stack([*(term(now) for term in TERMS.values()), now.speed_error, now.turn_error])
        # Zero the reward terms of fallen robots. That includes diverged simulations, whose measurements are
        # meaningless.
        values[fell] = 0
        self._sums += values
        if not self._by_user:
            rng = self._stream(GOALS)
            changes = rng.random(self.num_envs) * SECONDS_BETWEEN_COMMANDS * self.clip.control_hz < 1
            self._commands[changes] = self._drawn_commands(rng, changes.sum())
        if self._options.terrain:
            self._actual.keep_within(terrain.PERIOD)
        # Clip the reward at zero, because negative rewards would teach the robot to end the episode by
        # falling.
        reward = np.maximum(rotations.dot(values[:, : len(TERMS)], self._weights), 0)
        return reward, self._see(bodies, feet[0], ALL)

    def _look(self, bodies: Bodies, rows: Rows) -> dict[str, np.ndarray]:
        return self._see(bodies, self._foot_states(bodies)[0], rows)

    def _clear(self, rows: Rows) -> None:
        self._sums[rows] = 0
        self._targets.paces[rows] = 0

    def _summary(self, row: int) -> dict[str, float]:
        steps = int(self._steps[row])
        info = dict(zip([*TERMS, *_ERRORS], (self._sums[row] / steps).tolist(), strict=True))
        following = (info["velocity"] + info["turning"]) / 2
        return info | {SCORE: float(following * steps / self._step_limits[row])}

    def _arrays(self) -> dict[str, np.ndarray]:
        own = {"commands": self._commands, "paces": self._targets.paces, "term_sums": self._sums}
        return super()._arrays() | own

    def _drawn_commands(self, rng: np.random.Generator, count: int) -> np.ndarray:
        moves = rng.random((count, 1)) >= STANDING_SHARE
        return moves * rng.uniform(-1, 1, (count, 3)) * self._options.top_speeds

    def _foot_states(self, bodies: Bodies) -> tuple[np.ndarray, np.ndarray]:
        """Return each sole's height above the ground and its horizontal speed, both (N, feet)."""
        arms = np.einsum("nfij,fj->nfi", bodies.axes[:, self._feet], self._soles)
        places = bodies.centers[:, self._feet] + arms
        velocities = bodies.linear[:, self._feet] + rotations.cross(bodies.angular[:, self._feet], arms)
        heights = places[..., 1] - terrain.ground_heights(places, self._options.terrain)
        return heights, np.hypot(velocities[..., 0], velocities[..., 2])

    def _height(self, bodies: Bodies) -> np.ndarray:
        """Return the height of the root's centre of mass, as a fraction of its standing height."""
        center = bodies.centers[:, 0]
        return (center[:, 1] - terrain.ground_heights(center, self._options.terrain)) / self._gait.root_height

    def _measure(self, bodies: Bodies, foot_heights: np.ndarray, foot_speeds: np.ndarray) -> Measured:
        gait = self._gait
        commands = self._commands
        paces = self._targets.paces
        cycles = self._times * gait.hz
        forward, rise, right = measures.in_heading_frame(bodies.velocity[:, :3], bodies.pose).T
        angles = bodies.pose[:, self._targets.columns]
        kp, kd = self._gains
        torques = kp * (self._targets.last - angles) - kd * bodies.velocity[:, self.clip.driven]
        return Measured(
            speed_error=np.hypot(forward - commands[:, 0], -right - commands[:, 1]),
            turn_error=np.abs(bodies.velocity[:, 4] - commands[:, 2]),
            rise=rise,
            tilt=np.sqrt(np.maximum(1 - _upward(bodies) ** 2, 0)),
            sway=np.hypot(bodies.velocity[:, 3], bodies.velocity[:, 5]),
            height=self._height(bodies),
            foot_errors=(foot_heights - gait.foot_heights(cycles, paces)) / gait.foot_lift,
            slides=foot_speeds * (foot_heights < TOUCHING),
            joint_errors=angles - gait.pose(cycles, paces),
            efforts=(torques / self._torque_limits).clip(-1, 1),
            action_rate=self._action_rates,
        )

    def _see(self, bodies: Bodies, foot_heights: np.ndarray, rows: Rows) -> dict[str, np.ndarray]:
        paces = self._targets.paces[rows]
        angle = 2 * np.pi * self._gait.hz * self._times[rows]
        velocity = measures.in_heading_frame(bodies.velocity[:, :3], bodies.pose)
        return {
            "sensors": self._sense(bodies, rows)[1],
            "goal": self._commands[rows],
            "pace": paces,
            "clock": np.column_stack([np.sin(angle), np.cos(angle)]) * paces[:, 3:],
            "privileged": np.column_stack([velocity, self._height(bodies), foot_heights]),
        }


def _upward(bodies: Bodies) -> np.ndarray:
    """Return the cosine of each root's tilt from upright."""
    return 1 - 2 * (bodies.pose[:, 4] ** 2 + bodies.pose[:, 6] ** 2)
