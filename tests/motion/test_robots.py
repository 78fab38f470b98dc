"""MJCF characters and their clips, against plain MuJoCo."""

import shutil
from pathlib import Path

import mujoco
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from ppg_mpi import Config
from ppg_mpi.envs import make_envs
from ppg_mpi.envs.mimic.sources import checksum_with_includes
from ppg_mpi.envs.task import Task
from ppg_mpi.errors import InputError
from ppg_mpi.motion import qpos
from ppg_mpi.motion.physics import Simulations, kinematic_model
from ppg_mpi.motion.robot import Robot
from tests.motion.creatures import clip_of
from tests.motion.features import CART, FOLDER

TO_Y_UP = np.array([[1, 0, 0], [0, 0, 1], [0, -1, 0]])
SIMPLIFIED = {"physics": "simplified"}
ROWS = np.loadtxt(CART["motion"], delimiter=",")
# A scene with a floor, a loose ball, every kind of shape and joint, and a root that rests turned.
SCENE = """<mujoco><option timestep="0.01"/><size nkey="2"/>
<asset><mesh name="wedge" vertex="0 0 0  .2 0 0  0 .1 0  0 0 .3"/></asset>
<worldbody><geom name="floor" type="plane" size="1 1 1"/><light/><camera/>
<body name="trunk" euler="0 0 40"><freejoint/><geom type="box" size=".1 .2 .05" euler="10 20 0"/>
  <body pos=".2 0 0"><joint name="a" range="-60 60" damping="1"/><joint name="b" axis="1 0 0" pos="0 .1 0"/>
    <geom type="mesh" mesh="wedge" pos="0 .1 0"/>
    <body pos="0 0 -.2" name="foot"><geom type="cylinder" size=".05 .1"/></body></body>
  <body pos="-.2 0 0"><joint name="c" type="ball"/><geom type="capsule" size=".03 .1" euler="0 50 0"/>
    <body pos="0 0 -.2"><joint name="d" type="slide" stiffness="7"/>
      <geom type="ellipsoid" size=".03 .04 .05"/>
</body></body></body>
<body pos="3 0 1"><freejoint/><geom size=".1"/></body></worldbody>
<actuator><position joint="a" kp="10" kv="1" gear="2" forcerange="-3 3"/>
<motor joint="b" gear="5" ctrlrange="-4 4"/><motor joint="c" gear="1 0 0"/></actuator>
<sensor><gyro site="missing"/></sensor></mujoco>"""


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    path = tmp_path_factory.mktemp("scene") / "scene.xml"
    path.write_text(SCENE)
    return Robot(str(path)), mujoco.MjModel.from_xml_string(SCENE.replace('<gyro site="missing"/>', ""))


def cart_clip(folder, rows, **options):
    text = rows if isinstance(rows, str) else "\n".join(",".join(map(str, row)) for row in rows)
    (folder / "a.csv").write_bytes(text.encode())
    return clip_of(**CART | {"motion": str(folder / "a.csv")} | options)


@settings(max_examples=6)
@given(seed=st.integers(0, 99))
def test_bodies_are_where_the_file_puts_them(seed, scene):
    (robot, model), rng = scene, np.random.default_rng(seed)
    data = mujoco.MjData(model)
    data.qpos[:14] = rng.uniform(-1, 1, 14)
    mujoco.mj_normalizeQuat(model, data.qpos)
    mujoco.mj_forward(model, data)
    poses = qpos.as_poses(data.qpos[None, :14], "wxyz", robot)
    np.testing.assert_allclose(
        np.loadtxt([qpos.as_csv(poses, robot)], delimiter=","), data.qpos[:14], atol=1e-8
    )
    ours = Simulations(kinematic_model(robot), robot, 1)
    ours.place(poses, np.zeros((1, robot.velocity_size)))
    np.testing.assert_allclose(
        ours.bodies().centers[0], data.xipos[[1, 2, 2, 3, 4, 5]] @ TO_Y_UP.T, atol=1e-9
    )
    distances = [mujoco.mj_geomDistance(model, data, 0, shape, 9, None) for shape in range(1, 6)]
    np.testing.assert_allclose(ours.clearance()[0], np.insert(distances, 1, np.inf), atol=2e-3)
    assert kinematic_model(robot).body_mass.sum() == pytest.approx(model.body_mass[:6].sum())


def test_gains_and_torque_limits_come_from_the_file_or_from_gains(scene, tmp_path):
    robot, model = scene
    np.testing.assert_array_equal(robot.gains[[1, 2, 5]], [[40, 4], [np.nan, np.nan], [0, 0]])
    assert [joint.torque_limit for joint in robot.joints[1:3]] == [6, 20]
    np.savetxt(tmp_path / "a.csv", [model.qpos0[:14] + 0.3 * np.eye(14)[2]] * 2, delimiter=",")
    options = {"character": robot.where, "motion": str(tmp_path / "a.csv")} | SIMPLIFIED
    with pytest.raises(InputError, match="no PD gains for b, c"):
        clip_of(**options)
    with pytest.raises(InputError, match="'knee', which fits no joint"):
        clip_of(**options, gains={"knee": [1, 1]})
    options["gains"] = {"b": [5, 0.5], "[bc]*": [9, 1]}
    clip = clip_of(**options, fall_bodies=["foot"])
    assert clip.gains[[1, 2, 4]].tolist() == [[40, 4], [5, 0.5], [9, 1]] and clip.fall_bodies[0, 3]
    # The passive slide keeps its spring, and the servo's joint its damper.
    assert clip.model.jnt_stiffness.max() == 7 and clip.model.dof_damping.max() == 1
    assert make_envs("mimic", 1, 0, env_kwargs=options).step(np.zeros((1, 6))).reward[0] > 0.5
    cart = clip_of(**CART | SIMPLIFIED)
    assert cart.gains[5].tolist() == [3, 0.3] and not cart.model.jnt_stiffness[-1]


def changed_cart(folder, old, new):
    shutil.copytree(FOLDER, folder, dirs_exist_ok=True)
    path = folder / "cart.xml"
    path.write_text(path.read_text().replace(old, new))
    return CART | SIMPLIFIED | {"character": str(path)}


TENDON = (
    '<tendon><fixed name="t"><joint joint="lift" coef="1"/></fixed></tendon><actuator><motor tendon="t"/>'
)


def test_weak_springs_are_no_gains_and_a_tendons_joint_is_not_passive(tmp_path):
    with pytest.raises(InputError, match=r"no PD gains for .*lift"):
        clip_of(
            **changed_cart(tmp_path, '<motor joint="lift"/>', '<motor joint="lift" forcerange="-99 99"/>')
        )
    pulled = changed_cart(tmp_path, '<motor joint="lift"/>', "</actuator>" + TENDON)
    assert clip_of(**pulled, gains={"*": [1, 1]}).character.gains[5].tolist() == [3, 0.3]


def test_a_joints_own_damping_adds_to_the_lead_and_fused_bodies_load(tmp_path):
    servo = changed_cart(tmp_path, '<motor joint="lift"/>', '<position joint="lift" kp="6" kv="0.9"/>')
    assert make_envs("mimic", 1, 0, env_kwargs=servo)._targets.lead_seconds[-1] == pytest.approx(0.2)
    fused = changed_cart(tmp_path, "<compiler ", '<compiler fusestatic="true" ')
    assert clip_of(**fused).character.names == clip_of(**CART).character.names


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (("<freejoint/>", ""), "no free joint"),
        (("wheels.xml", "tyres.xml"), "cannot load .*tyres.xml"),
        (("<worldbody>", '<default><geom contype="0" conaffinity="0"/></default><worldbody>'), "No geom"),
    ],
)
def test_a_file_that_is_no_robot_is_refused(change, message, tmp_path):
    path = shutil.copytree(FOLDER, tmp_path / "cart") / "cart.xml"
    path.write_text(path.read_text().replace(*change))
    with pytest.raises(InputError, match=message):
        Robot(str(path))


def test_the_identity_covers_included_files_wherever_they_are(tmp_path):
    folder = shutil.copytree(FOLDER, tmp_path / "cart")
    before, moved = Task("mimic", CART), Task("mimic", CART | {"character": str(folder / "cart.xml")})
    assert not moved.identity().changes_since(before.identity())
    state = before.make(1, 0).state_dict()
    assert moved.make(1, 0).load_state_dict(state)
    (folder / "wheels.xml").write_text((FOLDER / "wheels.xml").read_text().replace("0.5", "0.6"))
    assert list(moved.identity().changes_since(before.identity())) == ["env_kwargs.character"]
    with pytest.raises(InputError, match="not the one that this run trained on"):
        moved.make(1, 0).load_state_dict(state)


def test_the_identity_covers_meshes_and_listed_clips_but_not_comments(tmp_path):
    (tmp_path / "parts").mkdir()
    (tmp_path / "a.xml").write_text(
        "<compiler meshdir='parts'/><mesh file='a.stl'/><!-- <include file='b.xml'/> -->"
    )
    (tmp_path / "list.txt").write_text('{"Motions": [{"File": "parts/clip.txt"}]}')
    seen = []
    for names in ("parts/a.stl", "parts/clip.txt", "b.xml"), ("b.xml",), ("parts/a.stl", "parts/clip.txt"):
        for name in names:
            (tmp_path / name).write_text(str(len(seen)))
        seen.append([checksum_with_includes(str(tmp_path / name)) for name in ("a.xml", "list.txt")])
    assert seen[0] == seen[1] and not set(seen[1]) & set(seen[2])


def turned_rows(turn, scalar_first=True):
    rows = ROWS.copy()
    rows[:, 3:7] = Rotation.from_euler("xyz", turn).as_quat(scalar_first=scalar_first)
    return rows


def test_the_quaternions_order_is_found_if_only_one_is_upright(tmp_path):
    backward, forward = [0, 0, 2.5], [0, 0, 0.3]
    for turn, options in (backward, {}), (forward, {"quaternion": "xyzw"}):
        found = cart_clip(tmp_path, turned_rows(turn, scalar_first=False), **options).motions.each[0]
        expected = Rotation.from_euler("y", turn[2]).as_quat(scalar_first=True)
        np.testing.assert_allclose(found.poses[0, 3:7], expected, atol=1e-9)
    assert found.duration == 3 and not found.loops
    other = cart_clip(tmp_path, ROWS, fps=8, loop=True).motions.each[0]
    assert other.duration == 1.5 and other.loops


CLEAN = Path(CART["motion"]).with_name("behind.csv").read_text()
SWAPPED = "".join(",".join([*row[:7], *row[:6:-1]]) + "\n" for row in (x.split(",") for x in CLEAN.split()))


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", ",\r\n\r\n"),
        "A title\n\n" + CLEAN.replace(",", ";").replace(".", ","),
        "# qpos at 4 Hz\n" + CLEAN.replace(",", "  "),
        "".join('"' + '","'.join(row.split(",")).replace(".", ",") + '"\r' for row in CLEAN.split()),
        CLEAN.replace(",", "\t"),
        "x,y,z,qw,qx,qy,qz,lift,right,left,drive,steer\n" + SWAPPED,
    ],
)
def test_a_clip_as_people_save_it_reads_the_same(text, tmp_path):
    clean = cart_clip(tmp_path, CLEAN).motions.each[0].poses
    np.testing.assert_array_equal(cart_clip(tmp_path, text).motions.each[0].poses, clean)


def changed(columns, values):
    rows = ROWS.copy()
    rows[:, columns] = values
    return rows


REFUSALS = {
    "line 1: it has 13 columns, but .* needs 12": np.column_stack([range(13), ROWS]),
    "are in degrees": changed(11, 45),
    "line 1: lift is at 2, outside its range of -3.5 to 1.5": changed(11, 2),
    "upright both ways": turned_rows([0, 0, 0.3], scalar_first=False),
    "upright neither way": turned_rows([0, 1.57, 0]),
    "length is not 1": changed(3, 0),
    "not on the floor": changed(2, 100),
    "line 1, column 3: write a finite number": changed(2, np.nan),
    "not '#REF!'": "#REF!" + CLEAN[1:],
    "has 1 rows": ROWS[:1],
    "not UTF-8 text": CLEAN.encode("utf-16-le").decode(),
    "stray quote": '"' + CLEAN,
    "is not a CSV file": "HIERARCHY\n",
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_bad_clip_is_refused(message, tmp_path):
    with pytest.raises(InputError, match=message):
        cart_clip(tmp_path, REFUSALS[message])


def test_options_that_do_not_fit_the_character_are_refused():
    for options, message in (
        ({"fps": 50}, "describes a robot's CSV"),
        ({"motion": CART["motion"]}, "MJCF file as character"),
        ({"character": CART["character"]}, "needs a motion"),
        (CART | {"gains": {"*": 40}}, "table of Kp and Kd"),
    ):
        with pytest.raises(InputError, match=message):
            clip_of(**options)
    options = Config.from_preset("robot", env_kwargs=CART).env_kwargs
    assert (options["observation"], options["fps"]) == ("sensors", 4)
