"""From BVH to robots of several builds, and the checks on the result."""

import json
import re

import mujoco
import numpy as np
import pytest

from ppg_mpi import cli
from ppg_mpi.errors import InputError
from ppg_mpi.motion.physics import Simulations, kinematic_model
from ppg_mpi.motion.retargeting.checks import Inspection
from ppg_mpi.motion.robot import Robot
from tests.motion.creatures import clip_of
from tests.motion.humanoids import humanoid
from tests.motion.recordings import BIPED, WALK, as_bvh

pytestmark = pytest.mark.filterwarnings("ignore:Gimbal lock")


@pytest.fixture
def convert(tmp_path, monkeypatch, capsys):
    """Returns the status, what was printed, and the file's own model in each frame."""
    monkeypatch.chdir(tmp_path)

    def run(robot, *flags, poses=WALK):
        (tmp_path / "robot.xml").write_text(robot)
        (tmp_path / "a.bvh").write_text(as_bvh(poses))
        (tmp_path / "a.csv").unlink(missing_ok=True)
        status = cli.main(["motion", "convert", "a.bvh", "--character=robot.xml", "--out=a.csv", *flags])
        printed = "".join(capsys.readouterr())
        assert (tmp_path / "a.csv").exists() == (status == 0)
        model = mujoco.MjModel.from_xml_string(robot)
        frames = []
        for row in np.loadtxt("a.csv", delimiter=",") if status == 0 else []:
            frames.append(mujoco.MjData(model))
            frames[-1].qpos = row
            mujoco.mj_forward(model, frames[-1])
        return status, printed, frames

    return run


def biped_places(*names):
    """(frames, names, 3), with Z up."""
    frames = Simulations(kinematic_model(BIPED.character), BIPED.character, len(WALK))
    frames.place(WALK, np.zeros((len(WALK), BIPED.character.velocity_size)))
    return frames.bodies().joints[:, [BIPED.character.index(name, "") for name in names]][..., [0, 2, 1]] * [
        1,
        -1,
        1,
    ]


def test_a_recording_is_retargeted_to_rows_of_hinges(convert):
    _, printed, frames = convert(humanoid(), "--loop")
    options = json.loads(printed.partition("For env_kwargs:")[2].splitlines()[0])
    motion = clip_of(character="robot.xml", motion="a.csv", **options).motions.each[0]
    assert motion.loops and len(motion.poses) == 31
    ours = [
        [data.body(name).xpos for name in ("left_knee_y", "right_ankle_x", "left_hand")] for data in frames
    ]
    np.testing.assert_allclose(ours[::3], biped_places("left_knee", "right_ankle", "left_hand"), atol=0.03)


BUILDS = {
    "no wrists, and elbows that rest bent": {"forearm": "0.2 0 0", "hands": False},
    "arms that rest stretched out": {"t_pose": True},
    "no arms": {"arms": False},
    "no waist, and a neck": {"waist": "", "neck": True},
    "the right side first": {"sides": (("right", -1), ("left", 1))},
    "thighs that would overlap": {"thigh": 0.083},
    "ankles that are tied to the knees": {"tied": True},
}


@pytest.mark.parametrize("build", BUILDS)
def test_any_biped_walks_forward_upright_and_whole(build, convert):
    status, printed, frames = convert(humanoid(**BUILDS[build]))
    assert status == 0, printed
    rows = np.array([data.qpos for data in frames])
    assert rows[-1, 0] - rows[0, 0] > 0.8 * (WALK[-1, 0] - WALK[0, 0])
    for data in frames:
        assert data.xmat[1, 0] > 0.95 and data.body("chest").xmat[8] > np.cos(np.radians(10))
        assert data.contact.dist.min(initial=0) > -0.005
        assert np.abs(data.efc_pos[: data.ne]).max(initial=0) < 0.002
        assert data.joint("left_knee_y").qpos[0] >= -1e-6
    assert np.abs(np.diff(rows[:, 7:], axis=0)).max() * 30 < 10
    # Each left limb swings when the recording's left one does.
    limbs = {"left_knee_y": "left_knee"} | ({} if build == "no arms" else {"left_elbow": "left_elbow"})
    ours = np.array([[data.body(name).xpos[0] - data.qpos[0] for name in limbs] for data in frames[::3]])
    theirs = biped_places(*limbs.values())[..., 0] - WALK[:, :1]
    assert all(np.corrcoef(pair)[0, 1] > 0.9 for pair in zip(ours.T, theirs.T, strict=True))


def test_the_printed_map_gives_the_same_clip_and_a_mirrored_one_is_refused(convert, tmp_path):
    _, printed, frames = convert(humanoid())
    text = printed.partition("The map:")[2].splitlines()[0]
    (tmp_path / "map.json").write_text(text)
    np.testing.assert_array_equal(convert(humanoid(), "--map=map.json")[2][-1].qpos, frames[-1].qpos)

    legs = {
        theirs: ours for theirs, ours in json.loads(text).items() if not re.search("shoulder|elbow", ours)
    }
    (tmp_path / "map.json").write_text(json.dumps(legs))
    assert re.search("held straight: .*left_elbow", convert(humanoid(), "--map=map.json")[1])

    mirrored = re.sub("left|right", lambda side: "left" if side[0] == "right" else "right", text)
    (tmp_path / "map.json").write_text(mirrored)
    status, printed, _ = convert(humanoid(), "--map=map.json")
    assert status == 2 and re.search(r"in frame \d+ .* travels 1\d\d degrees off .* left and right", printed)


def test_a_map_of_other_bodies_is_followed_joint_by_joint(convert, tmp_path):
    table = json.loads(convert(humanoid())[1].partition("The map:")[2].splitlines()[0])
    table = {theirs: re.sub("(hip|shoulder)_.", r"\1_z", ours) for theirs, ours in table.items()}
    table = {theirs: ours for theirs, ours in table.items() if "waist" not in ours} | {"rig:1": "chest"}
    (tmp_path / "map.json").write_text(json.dumps(table))
    status, printed, frames = convert(humanoid(), "--map=map.json")
    assert status == 0, printed
    ours = [[data.body("right_ankle_x").xpos] for data in frames[::3]]
    np.testing.assert_allclose(ours, biped_places("right_ankle"), atol=0.03)


def test_a_robot_that_cannot_take_the_poses_is_refused_with_the_frame_and_the_cause(convert):
    bowing = WALK.copy()
    bowing[5:, 7:11] = [np.cos(0.5), 0, 0, -np.sin(0.5)]
    stiff = humanoid(waist="").replace('axis="0 1 0" range="-150 150"', 'axis="0 1 0" range="-20 20"')
    status, printed, _ = convert(stiff, poses=bowing)
    assert status == 2 and re.search(r"in frame \d\d of the clip, at 0.\d\d s .* trunk leans", printed)

    raised = WALK.copy()
    shoulder = BIPED.character.quaternions[
        list(BIPED.character.balls).index(BIPED.character.index("left_shoulder", ""))
    ]
    raised[:, shoulder] = [np.cos(1.3), 0, 0, np.sin(1.3)]
    stiff = re.sub('(shoulder_.|elbow)" (axis="[^"]*") range="[^"]*"', r'\1" \2 range="-5 5"', humanoid())
    assert re.search(
        r"the left \w+ stays \d\d cm from its place, with left_shoulder_. .*at the limit",
        convert(stiff, poses=raised)[1],
    )

    sideways = humanoid().replace('<body name="pelvis"', '<body name="pelvis" euler="0 0 90"')
    assert "so that it faces along X" in convert(sideways)[1]


@pytest.mark.parametrize(
    ("joint", "angle", "cause"),
    [
        ("left_hip_x", -0.4, r"\w+_hip_z and \w+_hip_z overlap by"),
        ("left_knee_y", 0.1, "constraint tie_left is open by"),
        ("left_elbow", -1.5, "left_elbow turns at 45 rad/s"),
    ],
)
def test_the_checks_find_a_spoiled_frame(joint, angle, cause, tmp_path):
    (tmp_path / "robot.xml").write_text(humanoid(tied=True, thigh=0.07))
    robot = Robot(str(tmp_path / "robot.xml"))
    rows = np.tile(robot.scene.stance, (4, 1))
    assert Inspection(robot, rows, 1 / 30, "a.bvh", 1).run({}, np.zeros((4, 1)), None)
    rows[3, robot.scene.model.joint(joint).qposadr] = angle
    with pytest.raises(InputError, match=f"in frame 3 of the clip, at 1.10 s of the recording, .*{cause}"):
        Inspection(robot, rows, 1 / 30, "a.bvh", 1).run({}, np.zeros((4, 1)), None)
