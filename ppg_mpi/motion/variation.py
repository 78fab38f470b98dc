"""Domain randomisation (`randomize`): varied physics, pushes and sensor noise.

The constants are the largest variations at randomize=1.
"""

import numpy as np

from ppg_mpi.motion.clip import Clip
from ppg_mpi.motion.physics import Bodies, Rows, Simulations

FRICTION_FACTOR = 2.0  # Randomisation multiplies or divides the friction by up to this factor.
MASS_FACTOR = 1.15  # Randomisation multiplies or divides each body's mass by up to this factor.
DELAY = 0.015  # The longest random delay, in seconds, from an action until its targets reach the servos.
ZERO_ERROR = 0.01  # The largest random constant offset of a joint encoder, in radians.
PUSH_SPEED = 0.5  # The largest change of velocity from a random push, in m/s along each horizontal axis.
SECONDS_BETWEEN_PUSHES = 1.0  # The mean time between random pushes on the character.
ANGLE_NOISE = 0.01  # The largest sensor noise on a joint's angle, in radians.
RATE_NOISE = 0.5  # The largest sensor noise on a joint's velocity, in rad/s.
TILT_NOISE = 0.02  # The largest sensor noise on the root body's orientation, in radians.
GYRO_NOISE = 0.2  # The largest sensor noise on the root body's angular velocity, in rad/s.


class Variation:
    """Randomises a batch of simulations. `amount` is the `randomize` option, which scales the variations."""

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
        # Delay actions only for a robot in its own scene, since only its servos have valid targets before the
        # first action.
        self.delays = rng.uniform(0, amount * DELAY, count) if clip.robot else None
        joints = character.velocity_size - 6
        self._pose_noise = np.repeat([0, TILT_NOISE, ANGLE_NOISE], [3, 3, joints])
        self._velocity_noise = np.repeat([0, GYRO_NOISE, RATE_NOISE], [3, 3, joints])

    def push(self, rng: np.random.Generator) -> None:
        """Push each character horizontally, with the probability that belongs to one control step."""
        pushed = rng.random((len(self._zeros), 1)) < 1 / (SECONDS_BETWEEN_PUSHES * self._control_hz)
        self._simulations.push(pushed * self._within(rng, (len(pushed), 3)) * [PUSH_SPEED, 0, PUSH_SPEED])

    def reached(self, targets: np.ndarray) -> np.ndarray:
        """Return the poses that the PD controllers really pull towards, given the encoders' offsets."""
        return self._character.moved(targets, -self._zeros)

    def measured(self, bodies: Bodies, rows: Rows, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return the poses and velocities as the noisy sensors measure them."""
        noise = self._within(rng, (2, *bodies.velocity.shape))
        pose = self._character.moved(bodies.pose, self._zeros[rows] + noise[0] * self._pose_noise)
        return pose, bodies.velocity + noise[1] * self._velocity_noise

    def _within(self, rng: np.random.Generator, shape: int | tuple[int, ...]) -> np.ndarray:
        return rng.uniform(-self._amount, self._amount, shape)
