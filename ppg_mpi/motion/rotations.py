"""Operations on vectors and unit quaternions (w, x, y, z), which lie along the last axis of an array."""

import numpy as np

IDENTITY = np.array([1.0, 0, 0, 0])
_CONJUGATE = np.array([1.0, -1, -1, -1])
# Row i of the 4 x 4 matrix that left-multiplies by a quaternion q is q[_PARTS[i]] * _SIGNS[i].
_PARTS = np.array([[0, 1, 2, 3], [1, 0, 3, 2], [2, 3, 0, 1], [3, 2, 1, 0]])
_SIGNS = np.array([[1.0, -1, -1, -1], [1, 1, -1, 1], [1, 1, 1, -1], [1, -1, 1, 1]])


def dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the dot product over the last axis."""
    return np.einsum("...i,...i->...", a, b)


def cross(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the cross product. For small arrays this is faster than `np.cross`, which mostly runs checks."""
    result = np.empty(a.shape)
    for i, j, k in (0, 1, 2), (1, 2, 0), (2, 0, 1):
        np.subtract(a[..., j] * b[..., k], a[..., k] * b[..., j], out=result[..., i])
    return result


def length(vector: np.ndarray) -> np.ndarray:
    """Return the Euclidean norm over the last axis, which is kept with size 1."""
    return np.sqrt(dot(vector, vector))[..., None]


def product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the quaternion product: the rotation b, followed by a."""
    return np.einsum("...ij,...j->...i", a[..., _PARTS] * _SIGNS, b)


def inverse(q: np.ndarray) -> np.ndarray:
    """Return the opposite rotation."""
    return q * _CONJUGATE


def rotate(q: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """Return `vector`, (..., 3), rotated by `q`."""
    pure = np.concatenate([np.zeros_like(vector[..., :1]), vector], -1)
    return product(product(q, pure), inverse(q))[..., 1:]


def from_vector(vector: np.ndarray) -> np.ndarray:
    """Convert a rotation vector (the axis times the angle) to a quaternion."""
    half = length(vector) / 2
    return np.concatenate([np.cos(half), vector * (np.sinc(half / np.pi) / 2)], -1)


def to_vector(q: np.ndarray) -> np.ndarray:
    """Convert a quaternion to a rotation vector (the axis times the angle), with an angle of at most pi."""
    half = np.arctan2(length(q[..., 1:]), np.abs(q[..., :1]))
    return q[..., 1:] * np.copysign(2 / np.sinc(half / np.pi), q[..., :1])


def from_euler(x: float, y: float, z: float) -> np.ndarray:
    """Return the quaternion that rotates about the fixed X axis, then Y, then Z."""
    about_x, about_y, about_z = from_vector(np.diag([x, y, z]))
    return product(about_z, product(about_y, about_x))


def angle_between(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the angle of the rotation from a to b, from 0 to pi."""
    return 2 * np.arccos(np.minimum(np.abs(dot(a, b)), 1))


def yaw(q: np.ndarray) -> np.ndarray:
    """Return the angle of a rotation's twist about Y, from -pi to pi."""
    return 2 * np.arctan2(q[..., 2] * np.copysign(1, q[..., 0]), np.abs(q[..., 0]))


def about_y(angles: np.ndarray) -> np.ndarray:
    """Return the quaternions that rotate about Y by `angles`."""
    return from_vector(np.multiply.outer(angles, [0, 1.0, 0]))


def heading(q: np.ndarray) -> np.ndarray:
    """Return the angle about Y from the world's X axis to the rotated X axis."""
    w, x, y, z = q.T
    return np.arctan2(2 * (w * y - x * z), 1 - 2 * (y * y + z * z))


Z_TO_Y = from_euler(-np.pi / 2, 0, 0)  # Rotates MuJoCo's Z-up world into this package's Y-up world.
