"""The observation's parts other than DeepMimic's state. Vectors are in the axes of the file's root body."""

import numpy as np

from ppg_mpi.motion import measures, rotations
from ppg_mpi.motion.character import Character
from ppg_mpi.motion.motion import ON_THE_GROUND
from ppg_mpi.motion.physics import Bodies

AHEAD_SECONDS = np.array([0, 4, 12]) / 30  # The policy observes the reference motion this many seconds ahead.
# The discriminator sees velocities multiplied by this many seconds. Unscaled, the tremor from exploration
# noise would give the policy away, and the discriminator would ignore all else.
STYLE_SECONDS = 0.05
_ALL_JOINTS = slice(6, None)  # The joints' entries in a velocity vector, which follow the root's six.
_DOWN = np.array([0, -1.0, 0])


def sensors(
    character: Character,
    pose: np.ndarray,
    velocity: np.ndarray,
    last_action: np.ndarray,
    driven: np.ndarray | slice = _ALL_JOINTS,
) -> np.ndarray:
    """Return what an IMU and joint encoders measure, followed by the last action.

    Each row holds gravity's direction (3), the root's angular velocity (3), the driven joints' angles, their
    velocities, and `last_action`.
    """
    imu = _in_root_axes(character, pose, np.stack(np.broadcast_arrays(_DOWN, velocity[:, 3:6]), 1))
    angles = np.empty_like(velocity)
    angles[:, character.rates] = pose[:, character.angles]
    angles[:, character.spins] = rotations.to_vector(pose[:, character.quaternions])
    return np.hstack([imu, angles[:, driven], velocity[:, driven], last_action])


def coming_reference(
    character: Character, pose: np.ndarray, poses: np.ndarray, velocities: np.ndarray, driven: np.ndarray
) -> np.ndarray:
    """Return the `reference` part of the observation.

    Each row starts with the reference's current joint velocities. Then, for each time in AHEAD_SECONDS, it
    has the rotation from the character's root to the reference's, the same for each driven joint, and the
    reference's height and root velocities.

    Args:
        character: The character.
        pose: The characters' poses, (N, pose_size).
        poses: The reference poses, (N * len(AHEAD_SECONDS), pose_size), with each character's rows together.
        velocities: The reference velocities, in the same order as `poses`.
        driven: The indices of the driven joints in a velocity vector.
    """
    count = len(pose)
    own = pose.repeat(len(AHEAD_SECONDS), 0)
    change = character.change(own, poses)
    ahead = [
        _in_root_axes(character, own, change[:, None, 3:6]),
        change[:, driven],
        poses[:, 1:2],
        _in_root_axes(character, poses, velocities[:, :6].reshape(-1, 2, 3)),
    ]
    return np.hstack([velocities[:: len(AHEAD_SECONDS), driven], np.hstack(ahead).reshape(count, -1)])


def privileged(
    character: Character, actual: Bodies, reference: Bodies, seconds_left: np.ndarray
) -> np.ndarray:
    """Return what only a simulator knows, such as the root's velocity, drift and end-effector errors."""
    ends, wanted = (measures.over_the_ground(one, character.end_effectors) for one in (actual, reference))
    way = (reference.pose[:, :3] - actual.pose[:, :3]) * ON_THE_GROUND
    vectors = np.concatenate([actual.velocity[:, None, :3], way[:, None], wanted - ends], 1)
    return np.column_stack(
        [
            _in_root_axes(character, actual.pose, vectors),
            ends[..., 1],
            actual.pose[:, 1],
            measures.body_error(actual, reference),
            # The critic sees the time left in the clip, since rewards stop when the clip ends.
            seconds_left.clip(0, 2),
        ]
    )


def drift(actual: Bodies, reference: Bodies) -> np.ndarray:
    """Return how far ahead and to the right the reference is, (N, 2), in metres.

    The length is capped at one metre, beyond which the root's reward term is nearly zero.
    """
    way = measures.in_heading_frame(reference.pose[:, :3] - actual.pose[:, :3], actual.pose)[:, ::2]
    return way / np.maximum(rotations.length(way), 1)


def style(character: Character, bodies: Bodies) -> np.ndarray:
    """Return the features that AMP's discriminator sees.

    They omit the horizontal position and the heading.
    """
    pose = bodies.pose
    velocity = STYLE_SECONDS * bodies.velocity
    ends = bodies.joints[:, character.end_effectors] - pose[:, None, :3]
    vectors = _in_root_axes(character, pose, np.concatenate([velocity[:, None, :3], ends], 1))
    return np.hstack([pose[:, 1:2], vectors, sensors(character, pose, velocity, pose[:, :0])])


def _in_root_axes(character: Character, pose: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Rotate world vectors (N, K, 3) into the root's axes, and flatten them to (N, 3 * K)."""
    back = rotations.inverse(rotations.product(pose[:, 3:7], character.root_axes))
    return rotations.rotate(back[:, None], vectors).reshape(len(pose), -1)
