"""`physics=file`: the task's robot and the file's own, side by side in plain MuJoCo."""

import mujoco
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ppg_mpi.envs import make_envs
from ppg_mpi.envs.mimic.sources import checksum_with_includes
from ppg_mpi.errors import InputError
from ppg_mpi.motion import qpos
from ppg_mpi.motion.robot import Robot
from ppg_mpi.motion.scene_physics import TO_Y_UP
from ppg_mpi.motion.targets import offset_scales
from ppg_mpi.runs import migration
from tests.motion.creatures import clip_of
from tests.motion.scenes import MOTORS, OTHERS, SCENE, written

# With each, the file's controls for targets of the hip, the knee and the other leg.
SERVOS = {
    '<position joint="hip" kp="40" kv="1" armature=".3" damping="2"/>': [[1, 0, 0]],
    '<position joint="hip" kp="10" gear="2" forcerange="-10 10"/>': [[2, 0, 0]],
    '<position joint="hip" kp="20" inheritrange="1"/>': [[1, 0, 0]],
    '<position joint="hip" kp="40" forcerange="-5 50" ctrlrange="-1 .3"/>': [[1, 0, 0]],
    2 * '<position joint="hip" kp="40" forcerange="-3 3"/>': [[1, 0, 0], [1, 0, 0]],
    '<position joint="hip" kp="40" timeconst=".05"/><velocity joint="hip" kv="2"/>': [[1, 0, 0], [0, 0, 0]],
    '<position joint="hip" kp="40"/><position tendon="both" kp="9"/>': [[1, 0, 0], [0, 1, -0.5]],
}


def side_by_side(options, controls, seed=0):
    """The largest distance between our bodies and the file's in 0.4 s, and the geoms that touched there."""
    clip = clip_of(**options)
    ours = clip.simulations(2)
    pose = clip.motions.each[0].poses[:1].repeat(2, 0)
    velocity = np.zeros((2, 10))
    velocity[:, :6] = np.hstack([TO_Y_UP @ [0.3, 0.1, 0], TO_Y_UP @ [0, 0, 0.5]])
    ours.place(pose, velocity)
    model = mujoco.MjModel.from_xml_path(options["character"])
    data = mujoco.MjData(model)
    data.qvel[6:12] = [0.3, 0.1, 0, 0, 0, 0.5]
    rng = np.random.default_rng(seed)
    distance = 0
    touched = set()
    for _ in range(20):
        targets = pose.copy()
        targets[:, 7:10] = rng.uniform(-1, 1, 3) + np.array([-0.5, 0, 0.5])
        ours.step(targets, 0.02)
        for _ in range(5):
            data.ctrl = controls(targets[0, 7:10], data.qpos[14:17], data.qvel[12:15])
            mujoco.mj_step(model, data)
            touched |= {frozenset(model.geom(one).name for one in pair) for pair in data.contact.geom}
        mujoco.mj_kinematics(model, data)
        theirs = (data.xipos[2:] - [0, 0, 0.2]) @ TO_Y_UP.T
        distance = max(distance, np.abs(ours.bodies().centers - theirs).max())
    return distance, touched


@pytest.mark.parametrize("servos", SERVOS)
@settings(max_examples=2)
@given(seed=st.integers(0, 99))
def test_at_the_files_step_the_motion_is_the_files(servos, seed, tmp_path_factory):
    options = written(tmp_path_factory.mktemp("scene"), servos + OTHERS) | {"physics_hz": 250}
    gears = np.array([*SERVOS[servos], [0, 1, 0], [0, 0, 1]])
    distance, touched = side_by_side(options, lambda targets, *_: gears @ targets, seed)
    assert distance < 1e-8
    assert {"foot", "floor"} in touched


def test_motors_move_as_under_a_pd_controller_and_each_option_changes_that(tmp_path):
    options = written(tmp_path, text=SCENE.replace("implicitfast", "Euler"))
    options |= {"gains": {"*": [30, 1]}, "physics_hz": 250}

    def controls(targets, angles, rates):
        return (30 * (targets - angles) - rates) / [10, 1, -1]

    distance, touched = side_by_side(options, controls)
    assert distance < 1e-8
    assert {"foot", "peg"} in touched
    for change in {"self_collision": False}, {"friction": 0.1}, {"armature": 0.5}, {"torque_limits": False}:
        assert side_by_side(options | change, controls)[0] > 0.005, change
    assert 1e-8 < side_by_side(options | {"physics_hz": 200}, controls)[0] < 0.1


def test_gains_replace_a_servos_and_its_range_of_controls_stays(tmp_path):
    hip = '<position joint="hip" kp="{}" kv="{}" gear="2" ctrlrange="-.4 .4"/>'
    clip = clip_of(**written(tmp_path, hip.format(50, 3) + OTHERS), gains={"hip": [40, 2]})
    expected = mujoco.MjModel.from_xml_string(SCENE.replace("ACTUATORS", hip.format(10, 0.5) + OTHERS))
    for name in "actuator_gainprm", "actuator_biasprm", "actuator_ctrlrange":
        np.testing.assert_allclose(getattr(clip.model, name), getattr(expected, name))
    np.testing.assert_allclose(clip.robot.actuators.target_ranges[0], [-0.2, 0.2])


def test_a_passive_joint_has_no_action_and_no_gains(tmp_path):
    options = written(tmp_path)
    envs = make_envs("mimic", 1, 0, env_kwargs=options | {"gains": {"*": [30, 1]}, "observation": "sensors"})
    assert envs.action_spec.shape == (3,)
    assert [part.size for part in envs.observation_spec.parts[:2]] == [6 + 3 * 3, 30 + 4 * 3]
    assert envs.clip.gains[-1].tolist() == [0, 0]
    assert envs.clip.model.joint("tail").stiffness == 2
    with pytest.raises(InputError, match="'ta\\*', which fits only passive joints"):
        clip_of(**options, gains={"ta*": [1, 1]})


def test_the_summary_names_what_the_file_lacks(tmp_path):
    facts = make_envs("mimic", 1, 0, env_kwargs=written(tmp_path)).about_the_robot.split("; ")
    assert facts == [
        "3 driven joints, at 50 Hz",
        "physics at 200 Hz, and in the file at 250",
        "no torque limit on other",
        "gains derived from the inertias for hip, knee, other",
        "passive: tail",
    ]


def test_derived_gains_follow_the_inertia_the_load_and_the_limit(tmp_path):
    arm = """<body pos="0 0 .2"><joint name="arm" damping="0"/>
    <inertial pos="0 0 0" mass="1" diaginertia=".01 .01 .01"/>
    </body><body name="tail" """
    text = SCENE.replace('<body name="tail" ', arm)
    robot = Robot(written(tmp_path, MOTORS + '<motor joint="arm"/>', text)["character"])
    hip, knee, other, arm = robot.actuators.gains().values
    # The hip's motor gives 20 N m one way and 10 the other, and its joint takes 9 and 30.
    assert (hip[0], knee[0]) == (10, 3)
    assert other[0] > 9 * robot.masses.sum() * 0.3
    kp = 0.03 * (2 * np.pi * 5) ** 2
    np.testing.assert_allclose(arm, [kp, 1.4 * np.sqrt(kp * 0.03)], rtol=0.02)


def test_a_stiff_servo_gets_smaller_actions(tmp_path):
    clip = clip_of(**written(tmp_path), gains={"*": [50, 1]})
    np.testing.assert_allclose(offset_scales(clip), [0.25 * 10 / 50, 0.02, 0.1])


@pytest.mark.parametrize("actuator", ['<velocity joint="hip"/>', '<muscle joint="hip" lengthrange="0 1"/>'])
def test_an_actuator_that_takes_no_target_is_refused(actuator, tmp_path):
    options = written(tmp_path, actuator + OTHERS)
    with pytest.raises(InputError, match=r"actuator 0 is not a position servo .* physics=simplified"):
        clip_of(**options)
    assert clip_of(**options, physics="simplified", gains={"hip": [9, 1]}).gains[1, 0] == 9


INERTIAL = """<inertial><mass value="{}"/>
<inertia ixx=".01" iyy=".01" izz=".01" ixy="0" ixz="0" iyz="0"/></inertial>"""
LEG = f"""<link name="leg{{0}}">{INERTIAL.format(0.3)}
<collision><origin xyz="0 0 -.2"/><geometry><sphere radius=".05"/></geometry></collision></link>
<joint name="hip{{0}}" type="revolute"><parent link="top"/><child link="leg{{0}}"/><origin xyz="{{1}} 0"/>
<axis xyz="0 1 0"/><limit lower="-1" upper="1" effort="12" velocity="9"/></joint>"""
LEGS = "".join(LEG.format(*leg) for leg in enumerate([".2 .1", ".2 -.1", "-.2 .1", "-.2 -.1"]))
URDF = f"""<robot name="table"><link name="top">{INERTIAL.format(3)}
<collision><geometry><mesh filename="package://table/meshes/top.obj"/></geometry></collision></link>
{LEGS}</robot>"""


def test_a_urdf_gets_a_free_root_a_floor_and_motors_and_stands(tmp_path):
    for folder in "urdf", "meshes":
        (tmp_path / folder).mkdir()
    mesh = tmp_path / "meshes/top.obj"
    mesh.write_text("v 0 0 0\nv .1 0 0\nv 0 .1 0\nv 0 0 .1\nf 1 3 2\nf 1 2 4\nf 1 4 3\nf 2 3 4\n")
    pose = [0, 0, 0.25, 1, *[0] * 7]
    options = written(tmp_path / "urdf", text=URDF, name="table.urdf", pose=pose)
    envs = make_envs("mimic", 1, 0, env_kwargs=options | {"random_start": False})
    assert all(envs.step(np.zeros((1, 4))).reward[0] > 0.95 for _ in range(40))
    assert envs.clip.robot.actuators.torque_ranges.tolist() == [[-12, 12]] * 4
    assert envs.about_the_robot.endswith("a floor, a motor on each joint")
    np.testing.assert_allclose(
        np.loadtxt([qpos.as_csv(envs._actual.bodies().pose, envs.clip.robot)], delimiter=","), pose, atol=0.01
    )
    before = checksum_with_includes(options["character"])
    mesh.write_text(mesh.read_text().replace(".1", ".2"))
    assert checksum_with_includes(options["character"]) != before


def test_control_hz_sets_the_steps_length(tmp_path):
    for options, hz, physics_hz in (
        ({}, 50, 200),
        ({"control_hz": 30}, 30, 210),
        ({"physics": "simplified"}, 30, 120),
    ):
        options |= {"episode_seconds": 0.2, "random_start": False, "gains": {"hip": [9, 1], "[ko]*": [9, 1]}}
        envs = make_envs("mimic", 1, 0, env_kwargs=written(tmp_path) | options)
        ends = [envs.advance(np.zeros((1, *envs.action_spec.shape))).truncated[0] for _ in range(hz // 5)]
        assert ends.index(True) == hz // 5 - 1
        assert envs.clip.model.opt.timestep == 1 / physics_hz
        assert envs._actual._time[0] == pytest.approx(1 + 1 / hz)
    with pytest.raises(InputError, match="physics_hz must be a multiple of 50"):
        clip_of(**written(tmp_path), physics_hz=120)
    with pytest.raises(InputError, match="physics is a choice for robots"):
        clip_of(physics="file")


def test_a_stored_robot_keeps_its_physics(tmp_path):
    stored = migration.settings(
        {"env_name": "mimic", "env_kwargs": written(tmp_path) | {"gains": {"*": [9, 1]}}}, 2
    )
    clip = clip_of(**stored["env_kwargs"])
    assert (clip.control_hz, clip.model.opt.timestep, len(clip.driven)) == (30, 1 / 120, 4)
    assert not clip.model.dof_frictionloss.any()
