"""Checks that a robot could follow a retargeted clip. Z is up, as in the robot's scene."""

from typing import NamedTuple

import numpy as np
from scipy.ndimage import uniform_filter1d

from ppg_mpi.errors import InputError
from ppg_mpi.motion import rotations
from ppg_mpi.motion.posing import Aim, Poser
from ppg_mpi.motion.retargeting.skeleton import unit
from ppg_mpi.motion.robot import Robot

# The largest accepted angle, in degrees, between the robot's and the recording's directions of travel, each
# relative to its own pelvis.
WIDEST_COURSE = 60.0
WIDEST_LEAN = 25.0  # The largest accepted angle, in degrees, between the robot's trunk and the recording's.
DEEPEST_OVERLAP = 0.01  # How many metres the robot's parts may penetrate each other in a retargeted clip.
# The largest accepted violation of a MuJoCo equality constraint, such as a closed linkage, in a retargeted
# clip.
WIDEST_OPENING = 0.005
# The largest accepted distance of a body part from its target, as a fraction of the robot's height.
FARTHEST_MISS = 0.25
TOP_JOINT_SPEED = 30.0  # The highest joint speed accepted in a retargeted clip, in rad/s.
# The direction of travel is checked only above this speed, in robot heights per second.
_SLOWEST_TRAVEL = 0.2
_AT_A_LIMIT = 0.005  # A joint within this many radians of the end of its range counts as at its limit.
_UP = np.array([0, 0, 1.0])


class Original(NamedTuple):
    """The recording's trunk in each frame. The quaternions are relative to standing and facing along X."""

    path: np.ndarray
    pelvis: np.ndarray
    chest: np.ndarray
    our_bodies: tuple[int, int]  # The MuJoCo body IDs of the robot's pelvis and chest.


class Inspection:
    """Checks a retargeted clip. Each check raises InputError at its worst frame, or describes its result.

    Args:
        robot: The robot.
        qpos: The clip, (frames, pose_size), with Z up.
        seconds: The time between frames.
        where: The recording's file, for messages.
        start: The time of the clip's first frame in the recording, in seconds.
    """

    def __init__(self, robot: Robot, qpos: np.ndarray, seconds: float, where: str, start: float) -> None:
        self._robot = robot
        self._qpos = qpos
        self._seconds = seconds
        self._where = where
        self._start = start
        scene = robot.scene
        poser = Poser(scene, robot.posable_joints)
        standing = rotations.inverse(poser.data.xquat)
        self._height = float(poser.data.xipos[scene.bodies, 2].max() - scene.floor_height)
        self._overlaps = []
        self._openings = []
        turns = []
        whole = scene.stance.copy()
        for row in qpos:
            whole[scene.in_qpos] = row
            poser.place(whole)
            self._overlaps.append(poser.deepest_overlap())
            self._openings.append(poser.widest_opening())
            turns.append(rotations.product(poser.data.xquat, standing))
        # (frames, bodies, 4): each body's rotation from its standing pose, as a quaternion.
        self._turns = np.array(turns)

    def run(self, aims: dict[str, Aim], errors: np.ndarray, original: Original | None) -> list[str]:
        """Run all checks, and return their descriptions. `errors` is (frames, aims), in metres."""
        found = [self._course(original), self._lean(original)] if original else []
        found += [self._loops(), self._overlap(), self._limits(aims, errors), self._speed()]
        return [one for one in found if one]

    def _course(self, original: Original) -> str:
        second = round(1 / self._seconds)
        pelvis = self._turns[:, original.our_bodies[0]]
        courses = []
        for path, turns in (self._qpos[:, :3], pelvis), (original.path, original.pelvis):
            velocity = np.gradient(path, self._seconds, axis=0) * [1, 1, 0]
            courses.append(uniform_filter1d(rotations.rotate(rotations.inverse(turns), velocity), second, 0))
        ours, theirs = courses
        travels = rotations.length(theirs)[:, 0] > _SLOWEST_TRAVEL * self._height
        if not travels.any():
            return ""
        angles = _degrees_between(ours, theirs) * travels
        if angles.max() > WIDEST_COURSE:
            cause = f"the robot travels {angles.max():.0f} degrees off the way that the recording does"
            raise self._refusal(angles.argmax(), cause, "Check that left and right are not swapped in --map")
        return f"it travels at most {angles.max():.0f} degrees off the recording's way"

    def _lean(self, original: Original) -> str:
        chest = self._turns[:, original.our_bodies[1]]
        ours, theirs = (rotations.rotate(rotations.inverse(turns), _UP) for turns in (chest, original.chest))
        angles = _degrees_between(ours, theirs)
        if angles.max() > WIDEST_LEAN:
            cause = f"the robot's trunk leans {angles.max():.0f} degrees away from the recording's"
            raise self._refusal(angles.argmax(), cause, "Check the ranges of its hips and waist")
        leans = _degrees_between(ours, _UP)
        return f"its trunk leans by {leans.mean():.0f} degrees on average, and at most {leans.max():.0f}"

    def _loops(self) -> str:
        width, name = max(self._openings)
        if width > WIDEST_OPENING:
            cause = f"the equality constraint {name} is open by {100 * width:.1f} cm"
            raise self._refusal(self._openings.index((width, name)), cause, "Check the ranges of its joints")
        return f"its loops are closed to {1000 * width:.1f} mm" if name else ""

    def _overlap(self) -> str:
        depth, names = max(self._overlaps)
        if depth > DEEPEST_OVERLAP:
            cause = f"{names} overlap by {100 * depth:.1f} cm"
            raise self._refusal(
                self._overlaps.index((depth, names)), cause, "Check the shapes of those bodies"
            )
        return f"its parts overlap by at most {100 * depth:.1f} cm"

    def _limits(self, aims: dict[str, Aim], errors: np.ndarray) -> str:
        """Check that each body part stays near its target. A joint at its limit is otherwise harmless."""
        robot = self._robot
        model = robot.scene.model
        joints = [robot.joints[index] for index in robot.hinges]
        low, high = np.reshape([joint.limits or (-np.inf, np.inf) for joint in joints], (-1, 2)).T
        angles = self._qpos[:, robot.angles]
        is_stopped = np.minimum(angles - low, high - angles) < _AT_A_LIMIT
        if errors.max() > FARTHEST_MISS * self._height:
            frame, worst = np.unravel_index(errors.argmax(), errors.shape)
            part, aim = list(aims.items())[worst]
            stopped = [joint.name for joint, stops in zip(joints, is_stopped[frame], strict=True) if stops]
            stopped = [one for one in stopped if model.joint(one).bodyid[0] in robot.scene.lineage(aim.body)]
            cause = f"the {part} stays {100 * errors.max():.0f} cm from its place"
            if stopped:
                cause += f", with {' and '.join(stopped)} at the limit"
            raise self._refusal(frame, cause, "Check the ranges of its joints")
        if not is_stopped.any():
            return "no joint reaches a limit"
        shares = is_stopped.mean(0)
        return f"{joints[shares.argmax()].name} is most often at a limit, in {shares.max():.0%} of the frames"

    def _speed(self) -> str:
        robot = self._robot
        speeds = np.abs(np.diff(self._qpos[:, robot.angles], axis=0)) / self._seconds
        if not speeds.size:
            return ""
        frame, column = np.unravel_index(speeds.argmax(), speeds.shape)
        name = robot.names[robot.hinges[column]]
        if speeds.max() > TOP_JOINT_SPEED:
            cause = f"{name} turns at {speeds.max():.0f} rad/s"
            raise self._refusal(frame + 1, cause, "Check the recording for a jump")
        return f"the fastest joint is {name}, at {speeds.max():.1f} rad/s"

    def _refusal(self, frame: int | np.integer, cause: str, fix: str) -> InputError:
        time = self._start + frame * self._seconds
        return InputError(
            f"{self._robot.where} cannot follow {self._where}: in frame {frame} of the clip, at {time:.2f} s "
            f"of the recording, {cause}. {fix}, or leave that part out with --start and --end."
        )


def _degrees_between(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    return np.degrees(np.arccos(rotations.dot(unit(one), unit(other)).clip(-1, 1)))
