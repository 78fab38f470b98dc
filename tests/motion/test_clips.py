"""Robots' clips as other programs save them, folders of clips, and the motion that eval writes."""

import json
import shutil

import mujoco
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ppg_mpi import Config, cli
from ppg_mpi.envs.task import Task
from ppg_mpi.errors import InputError
from ppg_mpi.motion import qpos
from ppg_mpi.motion.physics import Simulations, kinematic_model
from ppg_mpi.motion.retargeting.bvh import read_recording
from ppg_mpi.motion.robot import Robot
from ppg_mpi.motion.writing import as_bvh
from ppg_mpi.runs import migration
from tests.motion.creatures import clip_of
from tests.motion.features import CART, FOLDER
from tests.motion.humanoids import humanoid
from tests.motion.recordings import BIPED, WALK
from tests.tasks import train_fn

JOINTS = ["steer", "drive", "left", "right", "lift"]
ROWS = np.array([[0, 0, 0.1, 1, 0, 0, 0, 0.1, 0.2, 0.3, 0.4, 0.5]] * 3)
ROOT = ["x", "y", "z", "qw", "qx", "qy", "qz"]
BARE_CART = {"character": CART["character"]}


def read(folder, above, rows=ROWS, **options):
    np.savetxt(folder / "a.csv", rows, delimiter=",", header=above, comments="")
    clip = clip_of(**BARE_CART, motion=str(folder / "a.csv"), **options)
    return qpos.as_qpos(clip.motions.each[0].poses, clip.character), clip.motions.durations[0]


@settings(max_examples=12)
@given(
    order=st.permutations(range(5)),
    spelling=st.sampled_from(["{}_dof", "{}Joint", "cart/{}", "{} (rad)", "qpos.{}"]),
    case=st.sampled_from([str, str.upper, str.title]),
    start=st.sampled_from([ROOT, ["# x", *ROOT[1:]], []]),
    below=st.sampled_from(["", "\nm,m,m,-,-,-,-,rad,rad,rad,rad,rad"]),
)
def test_a_header_is_matched_in_any_spelling(order, spelling, case, start, below, tmp_path_factory):
    names = [spelling.format(case(JOINTS[joint])) for joint in order]
    rows = ROWS[:, [*range(7), *np.add(order, 7)]]
    found, _ = read(tmp_path_factory.mktemp("clip"), ",".join([*start, *names]) + below, rows)
    np.testing.assert_allclose(found, ROWS, atol=1e-9)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("lift,right,left,drive,stear", "has 'stear', which is no joint of the robot. Did you mean steer"),
        ("lift,right,left,drive,drive", "has no column for steer"),
        ("q4,q3,q2,q1,q0", "has 'q4', which is no joint"),
        ("time,lift,right,left,drive,steer", "13 names for 12 columns"),
    ],
)
def test_a_header_that_cannot_be_matched_is_refused(names, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read(tmp_path, ",".join([*ROOT, names]))


def test_a_file_can_state_its_rate_and_order_and_a_stored_run_ignores_that(tmp_path):
    ambiguous = ROWS.copy()
    ambiguous[:, 3:7] = [0, 0, 0, 1]
    for above in "# fps=4 quaternion=xyzw", "# FPS: 4\nx,y,z,qx,qy,qz,qw,q0,q1,q2,q3,q4":
        found, duration = read(tmp_path, above, ambiguous)
        np.testing.assert_allclose(found, ROWS, atol=1e-9)
        assert duration == 0.5
    with pytest.raises(InputError, match=r"says that its fps is 4.0, and the option fps says 8"):
        read(tmp_path, "# fps=4", fps=8)
    with pytest.raises(InputError, match="misstates fps"):
        read(tmp_path, "# fps=fast")
    stored = migration.settings({"env_name": "mimic", "env_kwargs": BARE_CART}, 2)["env_kwargs"]
    del stored["character"]
    found, duration = read(tmp_path, "# fps=4\n" + ",".join(ROOT) + ",lift,right,left,drive,stear", **stored)
    np.testing.assert_allclose(found, ROWS, atol=1e-9)
    assert duration == pytest.approx(2 / 30)


@pytest.fixture(scope="module")
def walker(tmp_path_factory):
    """A robot, a clip of it, and the arrays of that clip with the joints in MuJoCo's order."""
    path = tmp_path_factory.mktemp("walker") / "robot.xml"
    path.write_text(humanoid(sides=(("right", -1), ("left", 1))))
    robot = Robot(str(path))
    rows = np.tile(robot.scene.stance, (5, 1))
    rows[:, 7:] += np.random.default_rng(0).uniform(-0.2, 0.2, rows[:, 7:].shape)
    frames = [robot.scene.posed(row) for row in rows]
    bodies = [1, *range(robot.scene.model.nbody - 1, 1, -1)]
    arrays = {
        "fps": np.array([50]),
        "joint_pos": rows[:, 7:],
        "body_pos_w": np.array([data.xpos[bodies] for data in frames], np.float32),
        "body_quat_w": np.array([data.xquat[bodies] for data in frames], np.float32),
    }
    return robot, rows, arrays


def breadth_first(model, key):
    found = [1]
    for body in found:
        found += sorted(np.flatnonzero(model.body_parentid == body), key=key)
    return [model.body_jntadr[body] - 1 for body in found[1:] if model.body_jntnum[body]]


def test_an_npz_is_read_in_the_order_that_its_bodies_show(walker, tmp_path):
    robot, rows, arrays = walker
    model = mujoco.MjModel.from_xml_path(robot.where)
    names = [model.joint(joint).name for joint in range(1, model.njnt)]
    backward = list(range(len(names)))[::-1]
    orders = [
        backward[::-1],
        breadth_first(model, int),
        breadth_first(model, lambda body: model.body(body).name),
    ]
    for order, more in [*((one, {}) for one in orders), (backward, {"joint_names": names[::-1]})]:
        np.savez(tmp_path / "a.npz", **arrays | {"joint_pos": arrays["joint_pos"][:, order]} | more)
        poses, fps = qpos.read_poses(str(tmp_path / "a.npz"), robot)
        np.testing.assert_allclose(qpos.as_qpos(poses, robot), rows, atol=1e-6)
        assert fps == 50


def test_a_bad_npz_is_refused(walker, tmp_path):
    robot, _, arrays = walker
    path = tmp_path / "a.npz"
    for message, changes in {
        "cm off.*joint_names": {"joint_pos": arrays["joint_pos"][:, ::-1]},
        "has 3 joints": {"joint_pos": np.zeros((5, 3))},
        "They must be": {"body_pos_w": np.zeros(3)},
        "fps must be one number": {"fps": [0]},
        "fps holds NaN": {"fps": np.nan},
        "not an archive of plain arrays": {"fps": {}},
    }.items():
        np.savez(path, **arrays | changes)
        with pytest.raises(InputError, match=message):
            qpos.read_poses(str(path), robot)
    np.savez(path, qpos=ROWS)
    with pytest.raises(InputError, match="has no fps, only qpos"):
        qpos.read_poses(str(path), robot)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "clips/more").mkdir(parents=True)
    shutil.copy(FOLDER / "ahead.csv", tmp_path / "clips")
    np.savetxt(
        tmp_path / "clips/more/still.csv", ROWS[:, [0, 1, 2, 4, 5, 6, 3, *range(7, 12)]], delimiter=","
    )
    np.savetxt(tmp_path / "clips/own.csv", ROWS, delimiter=",", header="fps=2")
    for other in "README.md", "._own.csv":
        (tmp_path / "clips" / other).write_text("no clip")
    return BARE_CART | {
        "motion": str(tmp_path / "clips"),
        "fps": {"ahead": 4, "more/*.csv": 8},
        "quaternion": {"st*": "xyzw"},
    }


def test_each_clip_of_a_folder_has_its_own_rate_and_order(folder, tmp_path):
    clip = clip_of(**folder)
    assert dict(zip(clip.names, clip.motions.durations, strict=True)) == {"ahead": 3, "still": 0.25, "own": 1}
    np.testing.assert_allclose(clip.motions.each[1].poses, clip.motions.each[2].poses)
    with pytest.raises(InputError, match="fps names 'ahaed', which fits no clip"):
        clip_of(**folder | {"fps": {"ahaed": 4}})
    before = Task.of(vars(Config.from_preset("robot", env_kwargs=folder))).identity()
    np.savetxt(tmp_path / "clips/own.csv", ROWS, delimiter=",", header="fps=3")
    assert Task.of(vars(Config.from_preset("robot", env_kwargs=folder))).identity().changes_since(before)
    with pytest.raises(InputError, match=r"has no .txt or .json file"):
        clip_of(motion=folder["motion"])


@pytest.mark.slow
def test_eval_plays_every_clip_and_writes_the_motion(folder, tmp_path, capsys):
    sizes = {"workers": 1, "num_envs": 2, "nstep": 4, "hidden_sizes": (4,), "interacts_total": 8}
    options = folder | {"random_start": False}
    train_fn(preset="robot", env_kwargs=options, log_dir=tmp_path / "run", seed=0, **sizes)
    command = ["eval", str(tmp_path / "run"), "--episodes=1", "--json"]
    capsys.readouterr()
    assert cli.main([*command, f"--motion_out={tmp_path}/out.csv"]) == 0
    score = json.loads(capsys.readouterr().out)["train"]
    assert {f"normalized_return/{name}" for name in ("ahead", "still", "own")} <= set(score["info"])
    assert score["episodes"] == 3
    # The file is a clip, whose rate is the policy's. The cart has driven on at 1 m/s.
    motion = clip_of(**BARE_CART, motion=str(tmp_path / "out.csv")).motions.each[0]
    assert motion.duration == pytest.approx(149 / 50)
    assert motion.poses[-1, 0] == pytest.approx(3, abs=0.2)
    assert cli.main([*command, f"--motion_out={tmp_path}/out.bvh"]) == 0
    recording, seconds = read_recording(str(tmp_path / "out.bvh"))
    np.testing.assert_allclose(recording.positions[:, 0, 2] / 100, motion.poses[:, 0], atol=1e-5)
    assert seconds == 0.02
    for name, message in ("out.npz", "writes .csv or .bvh"), ("out.csv", "exists already"):
        assert cli.main([*command, f"--motion_out={tmp_path / name}"]) == 2
        assert message in capsys.readouterr().err


def test_a_bvh_file_has_each_body_where_it_was(tmp_path):
    cart = tmp_path / "cart"
    shutil.copytree(FOLDER, cart)
    (cart / "cart.xml").write_text(
        (FOLDER / "cart.xml").read_text().replace('"lift" axis', '"lift" pos=".1 0 0" axis')
    )
    robot = Robot(str(cart / "cart.xml"))
    for character, poses in (BIPED.character, WALK), (robot, qpos.as_poses(ROWS, "wxyz", robot)):
        (tmp_path / "a.bvh").write_text(as_bvh(poses, character, 0.1))
        recording, _ = read_recording(str(tmp_path / "a.bvh"))
        frames = Simulations(kinematic_model(character), character, len(poses))
        frames.place(poses, np.zeros((len(poses), character.velocity_size)))
        joints = [recording.names.index(name) for name in getattr(character, "body_names", character.names)]
        found = recording.positions[:, joints][..., ::-1] * [0.01, 0.01, -0.01]
        np.testing.assert_allclose(found, frames.bodies().joints, atol=1e-5)


@pytest.mark.parametrize(("out", "flags"), [("a.npz", [f"--character={CART['character']}"]), ("a.fbx", [])])
def test_convert_refuses_an_extension_that_it_does_not_write(out, flags, tmp_path, capsys):
    assert cli.main(["motion", "convert", "a.bvh", f"--out={tmp_path / out}", *flags]) == 2
    assert "End --out in one of those" in capsys.readouterr().err
