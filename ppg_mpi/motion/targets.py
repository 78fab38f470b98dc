"""Converts the policy's actions into target poses for the PD controllers."""

import math
from typing import Protocol

import numpy as np

from ppg_mpi.motion.clip import Clip

# How many radians one unit of action shifts a joint's PD target. It is small enough that a character stays
# upright under a new policy's exploration noise, whose standard deviation is 1.
RADIANS_PER_OFFSET = 0.1
# For a stiff servo, one unit of action is scaled down to ask for this fraction of the torque limit, but it
# still shifts the target by at least LEAST_RADIANS_PER_OFFSET.
TORQUE_PER_OFFSET = 0.25
LEAST_RADIANS_PER_OFFSET = 0.02


class Targets(Protocol):
    """Maps actions (N, driven joints), clip indices (N,) and times (N,) to target poses (N, pose_size)."""

    bound: float  # Each entry of an action lies between -bound and bound.
    initial_std: float  # The standard deviation of a new policy's action noise.

    def __call__(self, action: np.ndarray, clips: np.ndarray, times: np.ndarray) -> np.ndarray: ...


def offset_scales(clip: Clip, most: float = RADIANS_PER_OFFSET) -> np.ndarray:
    """Return, for each entry of an action, the radians by which one unit moves the joint's target."""
    if not clip.robot:
        return np.full(len(clip.driven), most)
    limits = np.abs(clip.robot.actuators.torque_ranges).max(1)
    kp = np.maximum(clip.gains[clip.robot.driven_joints, 0], 1e-9)
    return (TORQUE_PER_OFFSET * limits / kp).clip(LEAST_RADIANS_PER_OFFSET, most)


class Offsets:
    """Treats actions as offsets from the reference motion, so an action of zero follows the reference."""

    bound = math.pi / RADIANS_PER_OFFSET
    initial_std = 1.0

    def __init__(self, clip: Clip) -> None:
        self._clip = clip
        kp, kd = clip.gains[clip.character.owners].T
        kd = kd + clip.passive_damping
        self.scales = offset_scales(clip)
        # A PD controller lags a moving target by Kd / Kp seconds, so the target is moved that far ahead.
        self.lead_seconds = np.divide(kd, kp, out=np.zeros_like(kd), where=kp > 0)

    def __call__(self, action: np.ndarray, clips: np.ndarray, times: np.ndarray) -> np.ndarray:
        pose, velocity = self._clip.motions.at(clips, times + 0.5 / self._clip.control_hz)
        change = velocity * self.lead_seconds
        change[:, self._clip.driven] += self.scales.astype(action.dtype) * action
        return self._clip.character.moved(pose, change)


class AroundTheMean:
    """Treats actions as offsets from the mean of `poses`, for tasks that have no reference motion."""

    bound = Offsets.bound
    initial_std = Offsets.initial_std

    def __init__(self, clip: Clip, poses: np.ndarray) -> None:
        character = self._character = clip.character
        self._driven = clip.driven
        self._scales = offset_scales(clip)
        changes = character.change(poses[:1].repeat(len(poses), 0), poses)
        self._mean = character.moved(poses[:1], changes.mean(0, keepdims=True))

    def __call__(self, action: np.ndarray, clips: np.ndarray, times: np.ndarray) -> np.ndarray:
        change = np.zeros((len(action), self._character.velocity_size))
        change[:, self._driven] = self._scales.astype(action.dtype) * action
        return self._character.moved(self._mean.repeat(len(action), 0), change)

    def actions_for(self, poses: np.ndarray) -> np.ndarray:
        """Return the actions whose targets are `poses`."""
        return self._character.change(self._mean.repeat(len(poses), 0), poses)[:, self._driven] / self._scales


class Absolute:
    """DeepMimic's original action space, in which actions are absolute targets.

    An action u gives a ball joint the rotation vector `pi * u`, and a hinge the angle `middle + 2 * (high -
    low) * u`.
    """

    bound = 2.0
    initial_std = 0.05

    def __init__(self, clip: Clip) -> None:
        character = self._character = clip.character
        self._driven = clip.driven
        limits = [character.joints[index].limits or (-math.pi, math.pi) for index in character.hinges]
        low, high = np.reshape(limits, (-1, 2)).T
        self._middle = np.zeros(character.pose_size)
        self._middle[character.quaternions[:, 0]] = 1
        self._middle[character.angles] = (low + high) / 2
        self._scale = np.full(character.velocity_size, math.pi)
        self._bounds = np.full(character.velocity_size, 2.0)
        self._scale[character.rates] = 2 * (high - low)
        self._bounds[character.rates] = 1

    def __call__(self, action: np.ndarray, clips: np.ndarray, times: np.ndarray) -> np.ndarray:
        change = np.zeros((len(action), self._character.velocity_size))
        change[:, self._driven] = action
        change = change.clip(-self._bounds, self._bounds) * self._scale
        return self._character.moved(np.tile(self._middle, (len(action), 1)), change)
