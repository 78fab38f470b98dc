"""`randomize`: other physics in each environment, pushes, and noisy sensors. The sizes are those at 1."""

import numpy as np

from ppg_mpi.motion.clip import Clip
from ppg_mpi.motion.physics import Bodies, Rows, Simulations

# up or down
FRICTION_FACTOR = 2.0
MASS_FACTOR = 1.15
DELAY = 0.015  # seconds from an action until its targets reach the servos
ZERO_ERROR = 0.01  # radians
# along each level axis; on average
PUSH_SPEED = 0.5
SECONDS_BETWEEN_PUSHES = 1.0
# of a joint, in radians and rad/s
ANGLE_NOISE = 0.01
RATE_NOISE = 0.5
TILT_NOISE = 0.02
GYRO_NOISE = 0.2


class Variation:
    def __init__(self, clip: Clip, simulations: Simulations, amount: float, seed: int) -> None:
        character = self._character = clip.character
        self._simulations = simulations
        self._amount = amount
        self._control_hz = clip.control_hz
        rng = np.random.default_rng([seed, 0, 1])
        count = len(simulations.state)
        simulations.vary(
            FRICTION_FACTOR ** self._within(rng, count),
            MASS_FACTOR ** self._within(rng, (count, len(character.joints))),
        )
        self._zeros = ZERO_ERROR * self._within(rng, (count, character.velocity_size))
        self._zeros[:, :6] = 0
        # Only a robot in its own scene starts with its servos holding its pose, which a delay needs.
        self.delays = rng.uniform(0, amount * DELAY, count) if clip.robot else None
        joints = character.velocity_size - 6
        self._pose_noise = np.repeat([0, TILT_NOISE, ANGLE_NOISE], [3, 3, joints])
        self._velocity_noise = np.repeat([0, GYRO_NOISE, RATE_NOISE], [3, 3, joints])

    def push(self, rng: np.random.Generator) -> None:
        pushed = rng.random((len(self._zeros), 1)) < 1 / (SECONDS_BETWEEN_PUSHES * self._control_hz)
        self._simulations.push(pushed * self._within(rng, (len(pushed), 3)) * [PUSH_SPEED, 0, PUSH_SPEED])

    def reached(self, targets: np.ndarray) -> np.ndarray:
        """Where controllers pull the joints, if their sensors' zeros are off."""
        return self._character.moved(targets, -self._zeros)

    def measured(self, bodies: Bodies, rows: Rows, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The pose and the velocity as sensors give them."""
        noise = self._within(rng, (2, *bodies.velocity.shape))
        pose = self._character.moved(bodies.pose, self._zeros[rows] + noise[0] * self._pose_noise)
        return pose, bodies.velocity + noise[1] * self._velocity_noise

    def _within(self, rng: np.random.Generator, shape: int | tuple[int, ...]) -> np.ndarray:
        return rng.uniform(-self._amount, self._amount, shape)
