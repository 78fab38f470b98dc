"""The parts of an observation beyond DeepMimic's state. Vectors are in the axes of the root's own file."""

import numpy as np

from ppg_mpi.motion import measures, rotations
from ppg_mpi.motion.character import Character
from ppg_mpi.motion.motion import ON_THE_GROUND
from ppg_mpi.motion.physics import Bodies

AHEAD_SECONDS = np.array([0, 4, 12]) / 30  # when the policy is shown the reference
# In a style, a velocity counts as the change that it makes in this time. In its own units, the tremor that
# exploration causes would give the policy away, and the discriminator would look at nothing else.
STYLE_SECONDS = 0.05
_ALL_JOINTS = slice(6, None)  # of a velocity
_DOWN = np.array([0, -1.0, 0])


def sensors(
    character: Character,
    pose: np.ndarray,
    velocity: np.ndarray,
    last_action: np.ndarray,
    driven: np.ndarray | slice = _ALL_JOINTS,
) -> np.ndarray:
    """What an IMU and the joints' encoders give: gravity's direction, the gyro, angles, and their rates."""
    imu = _in_root_axes(character, pose, np.stack(np.broadcast_arrays(_DOWN, velocity[:, 3:6]), 1))
    angles = np.empty_like(velocity)
    angles[:, character.rates] = pose[:, character.angles]
    angles[:, character.spins] = rotations.to_vector(pose[:, character.quaternions])
    return np.hstack([imu, angles[:, driven], velocity[:, driven], last_action])


def coming_reference(
    character: Character, pose: np.ndarray, poses: np.ndarray, velocities: np.ndarray, driven: np.ndarray
) -> np.ndarray:
    """The reference's joint velocities now. Then, at each of AHEAD_SECONDS: the turn that would bring the
    root to the reference's, the same for each joint, and the reference's own height and root velocities.

    `poses` and `velocities` have those times of the first character, then of the second, and so on.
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
    """What only a simulator knows: the root's velocity and drift, and where the end effectors are."""
    ends, wanted = (measures.over_the_ground(one, character.end_effectors) for one in (actual, reference))
    way = (reference.pose[:, :3] - actual.pose[:, :3]) * ON_THE_GROUND
    vectors = np.concatenate([actual.velocity[:, None, :3], way[:, None], wanted - ends], 1)
    return np.column_stack(
        [
            _in_root_axes(character, actual.pose, vectors),
            ends[..., 1],
            actual.pose[:, 1],
            measures.body_error(actual, reference),
            seconds_left.clip(0, 2),  # The end of a clip ends the rewards.
        ]
    )


def drift(actual: Bodies, reference: Bodies) -> np.ndarray:
    """(N, 2): how far ahead and to the right the reference is, up to a metre, where the reward is spent."""
    way = measures.in_heading_frame(reference.pose[:, :3] - actual.pose[:, :3], actual.pose)[:, ::2]
    return way / np.maximum(rotations.length(way), 1)


def style(character: Character, bodies: Bodies) -> np.ndarray:
    """What AMP's discriminator sees of a state. Neither its place on the ground nor its heading shows."""
    pose = bodies.pose
    velocity = STYLE_SECONDS * bodies.velocity
    ends = bodies.joints[:, character.end_effectors] - pose[:, None, :3]
    vectors = _in_root_axes(character, pose, np.concatenate([velocity[:, None, :3], ends], 1))
    return np.hstack([pose[:, 1:2], vectors, sensors(character, pose, velocity, pose[:, :0])])


def _in_root_axes(character: Character, pose: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """(N, K, 3) vectors in world axes become (N, 3 K)."""
    back = rotations.inverse(rotations.product(pose[:, 3:7], character.root_axes))
    return rotations.rotate(back[:, None], vectors).reshape(len(pose), -1)
