"""Cleans up a recording for simulation: drops calibration frames, closes loops, and fits it to the floor."""

import numpy as np
from scipy.ndimage import gaussian_filter1d, percentile_filter

from ppg_mpi.motion import rotations
from ppg_mpi.motion.character import Character
from ppg_mpi.motion.motion import ON_THE_GROUND, cycle_turn, turned
from ppg_mpi.motion.physics import GRAVITY, survey
from ppg_mpi.motion.retargeting.skeleton import Skeleton

_SEAM_SECONDS = 0.5
_SMOOTHING_SECONDS = 0.03
# The window, in seconds, over which the floor's height is estimated. It must outlast a jump.
_LONGER_THAN_A_JUMP = 2.0
# A frame counts as standing if its lowest point is this near the floor, as a fraction of the character's
# size.
_NEAR_FLOOR = 0.08
_DEEPEST = 0.003  # How far the character may sink into the floor, as a fraction of its size.


def calibration_frames(recording: Skeleton) -> tuple[int, int]:
    """Count the calibration frames at the start and at the end: still poses that jump to the motion."""
    moves = rotations.length(np.diff(recording.positions, axis=0)).max((1, 2)) / recording.size

    def leading(moves: np.ndarray) -> int:
        count = 0
        for index, move in enumerate(moves[:-2]):
            if move > max(0.1, 4 * np.median(moves[index + 1 : index + 6])):
                count = index + 1
            elif move > 1e-6:
                break
        return count

    first = leading(moves)
    return first, leading(moves[first:][::-1])


def with_seam_closed(poses: np.ndarray, character: Character, frame_seconds: float) -> np.ndarray:
    """Return the poses with the clip's end blended into the pose at which the next cycle starts."""
    again = turned(poses[:1], np.array([cycle_turn(poses)]))
    gap = character.change(poses[-1:], again)
    gap[:, :3] *= 1 - ON_THE_GROUND
    eased = min(len(poses) - 1, max(1, round(_SEAM_SECONDS / frame_seconds)))
    progress = np.maximum(1 - np.arange(len(poses))[::-1, None] / eased, 0)
    return character.moved(poses, gap * progress**2 * (3 - 2 * progress))


def on_the_floor(poses: np.ndarray, character: Character, frame_seconds: float, loops: bool) -> np.ndarray:
    """Return the poses raised or lowered so that the character touches the floor except in jumps.

    The shift varies between frames, because the character's feet differ from the actor's and recorded floors
    can slope.
    """
    clearances, centers = survey(character, poses)
    lowest = clearances.min(1)
    width = _SMOOTHING_SECONDS / frame_seconds
    height = np.average(centers[..., 1], 1, character.masses)
    acceleration = np.diff(np.pad(height, 1, "reflect", reflect_type="odd"), 2) / frame_seconds**2
    # Smooth the vertical acceleration only a little, or the push-off would hide the start of a jump's free
    # fall.
    in_free_fall = gaussian_filter1d(acceleration, width / 2) < -GRAVITY / 2
    size = np.ptp(centers, axis=1).max()
    window = min(round(_LONGER_THAN_A_JUMP / frame_seconds), len(poses)) | 1
    near_floor = lowest < percentile_filter(lowest, 10, window) + _NEAR_FLOOR * size
    frames = np.arange(len(poses))
    standing = np.union1d(frames[near_floor & ~in_free_fall], [lowest.argmin()])
    floor = np.minimum(np.interp(frames, standing, lowest[standing]), lowest)
    floor = gaussian_filter1d(floor, width, mode="wrap" if loops else "nearest")
    # Limit how far the feet sink into the floor, because the smoothed floor height lags behind a landing.
    floor = np.minimum(floor, lowest + _DEEPEST * size)
    if loops:
        floor[-1] = floor[0]
    lowered = poses.copy()
    lowered[:, 1] -= floor
    return lowered
