"""DeepMimic's state features and imitation reward, computed for a batch of characters."""

import numpy as np

from ppg_mpi.motion import rotations
from ppg_mpi.motion.character import Character
from ppg_mpi.motion.physics import Bodies

REWARD_WEIGHTS = {"pose": 0.5, "velocity": 0.05, "end_effectors": 0.15, "root": 0.2, "center_of_mass": 0.1}


def state(bodies: Bodies, phase: np.ndarray, turns: np.ndarray | None = None) -> np.ndarray:
    """Return DeepMimic's state features.

    Args:
        bodies: The characters' state.
        phase: Each character's phase in its clip, (N,), from 0 to 1.
        turns: An angle about Y, (N,), to remove from the root's features. A looping clip that turns needs
            this, so that every cycle looks the same to the policy.

    Returns:
        An array (N, 2 + 15 J): the phase, the root's height, 9 numbers for each body's position and
        orientation, and then 6 for each body's velocity.
    """
    root = bodies.pose[:, :3]
    count = len(phase)
    vectors = np.stack(
        [
            bodies.centers - root[:, None],
            bodies.axes[..., 1],
            bodies.axes[..., 0],
            bodies.linear,
            bodies.angular,
        ],
        2,
    )
    turned = in_heading_frame(vectors, bodies.pose)
    # Leave the root's orientation and velocities in world axes, so that the observation shows which way the
    # character faces.
    turned[:, 0, 1:] = vectors[:, 0, 1:]
    if turns is not None:
        turned[:, 0, 1:] = rotations.rotate(rotations.about_y(-turns)[:, None], vectors[:, 0, 1:])
    parts = [
        phase[:, None],
        root[:, 1:2],
        turned[:, :, :3].reshape(count, -1),
        turned[:, :, 3:].reshape(count, -1),
    ]
    return np.concatenate(parts, 1, dtype=np.float32)


class Reward:
    """DeepMimic's imitation reward for one kind of character."""

    def __init__(self, character: Character) -> None:
        self._character = character
        joints = character.joints
        weights = np.array([joint.weight for joint in joints])
        # Rescale the joint weights by the joint count, since DeepMimic tuned its reward for a character with
        # 15 joints.
        self._weights = weights / weights.sum() * len(joints) / 15
        self._mass_shares = character.masses / character.masses.sum()

    def terms(self, actual: Bodies, reference: Bodies) -> np.ndarray:
        """Return the reward's terms, (N, 5), each from 0 to 1, in the order of REWARD_WEIGHTS."""
        character = self._character
        weights = self._weights
        dot = rotations.dot
        turns = (
            rotations.angle_between(
                actual.pose[:, character.quaternions], reference.pose[:, character.quaternions]
            )
            ** 2
        )
        shifts = (actual.pose - reference.pose) ** 2
        speeds = (actual.velocity - reference.velocity) ** 2
        pose = dot(turns, weights[character.balls]) + dot(
            shifts[:, character.angles], weights[character.hinges]
        )
        velocity = dot(speeds[:, 3:], weights[character.owners[3:]])
        ends = ((self._end_effectors(actual) - self._end_effectors(reference)) ** 2).sum((1, 2))
        root = (
            shifts[:, :3].sum(1)
            + 0.1 * turns[:, 0]
            + 0.01 * speeds[:, :3].sum(1)
            + 0.001 * speeds[:, 3:6].sum(1)
        )
        drift = np.einsum("njk,j->nk", actual.linear - reference.linear, self._mass_shares)
        return np.exp(-np.column_stack([2 * pose, 0.1 * velocity, 10 * ends, 5 * root, dot(drift, drift)]))

    def _end_effectors(self, bodies: Bodies) -> np.ndarray:
        return in_heading_frame(over_the_ground(bodies, self._character.end_effectors), bodies.pose)


def over_the_ground(bodies: Bodies, joints: np.ndarray) -> np.ndarray:
    """Return the joints' positions, (N, joints, 3), relative to the point on the ground below the root."""
    return bodies.joints[:, joints] - bodies.pose[:, None, :3] * [1, 0, 1]


def body_error(actual: Bodies, reference: Bodies) -> np.ndarray:
    """Return the bodies' mean distance from the reference's, (N,), in metres, ignoring horizontal drift."""
    drift = (actual.pose[:, :3] - reference.pose[:, :3]) * [1, 0, 1]
    return rotations.length(actual.joints - reference.joints - drift[:, None]).mean((1, 2))


def in_heading_frame(vectors: np.ndarray, pose: np.ndarray) -> np.ndarray:
    """Rotate world vectors (N, ..., 3) about Y into the frame in which each pose's root faces along X."""
    heading = rotations.heading(pose[:, 3:7]).reshape(-1, *[1] * (vectors.ndim - 2))
    cos = np.cos(heading)
    sin = np.sin(heading)
    turned = vectors.copy()
    turned[..., 0] = cos * vectors[..., 0] - sin * vectors[..., 2]
    turned[..., 2] = sin * vectors[..., 0] + cos * vectors[..., 2]
    return turned
