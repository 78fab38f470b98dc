"""The ONNX file's metadata, and the controller that runs from it alone."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from ppg_mpi import cli
from ppg_mpi.envs import make_envs
from ppg_mpi.envs.mimic.options import Options
from ppg_mpi.errors import InputError
from ppg_mpi.motion.clip import QUADRUPED
from ppg_mpi.motion.metadata import controller_metadata
from ppg_mpi.motion.scene import Scene
from tests.motion.features import BOTH_CLIPS, CART, FOLDER
from tests.motion.scenes import MOTORS, OTHERS, SCENE, STANDING, written
from tests.support import ROOT
from tests.tasks import train_fn

plain_mujoco = pytest.importorskip("ppg_mpi.motion.plain_mujoco", reason="needs the onnx extra")


def controller_for(options, *inputs):
    metadata = controller_metadata(Options.read(options), ["obs/sensors", *inputs])
    metadata = {name: json.loads(text) for name, text in metadata.items()}
    scene = Scene(options["character"])
    return metadata, plain_mujoco.Robot(scene.model, metadata, scene.floor_height)


def seen(metadata, values):
    layout = [part for parts in metadata["inputs"].values() for part in parts]
    assert [len(values[name]) for name, _ in layout] == [size for _, size in layout]
    return np.concatenate([values[name] for name, _ in layout])


@pytest.mark.parametrize(
    ("actuators", "changes"),
    [
        (MOTORS, {}),
        (
            '<position joint="hip" kp="10" gear="2" inheritrange="1" timeconst=".02"/>' + OTHERS,
            {"loop": True},
        ),
        ('<position joint="hip" kp="10" kv="1"/>' + OTHERS, {"gains": {"*": [20, 0.5]}}),
    ],
    ids=["motors", "servos and a loop", "other gains"],
)
def test_the_controller_sees_and_moves_as_the_task_does(actuators, changes, tmp_path):
    """Past the end of a clip that turns. Under this integrator, a servo is exactly a PD controller."""
    options = written(tmp_path, actuators, SCENE.replace("implicitfast", "Euler"))
    rows = np.tile(STANDING, (8, 1))
    rows[:, [0, 2, 7, 8, 10]] += np.outer(np.sin(np.arange(8) / 4), [0.05, 0.01, 0.2, -0.3, -0.3])
    rows[:, 3:7] = Rotation.from_rotvec(np.outer(2 + np.arange(8), [0, 0, 0.06])).as_quat(scalar_first=True)
    rows[:, 2] += 0.005
    np.savetxt(options["motion"], rows, delimiter=",")
    options |= {"observation": "sensors", "random_start": False, "physics_hz": 250} | changes
    envs = make_envs("mimic", 1, 0, env_kwargs=options)
    metadata, robot = controller_for(options, "obs/reference")
    (task,) = plain_mujoco.tasks_of(robot, metadata)
    robot.place(*task.at(0))
    action = np.zeros(3)
    for step, drawn in enumerate(np.random.default_rng(0).normal(size=(15, 3))):
        ours = seen(metadata, robot.measure() | task.observe(step / 50) | {"last_action": action})
        np.testing.assert_allclose(ours, envs.observe()[0, : len(ours)], atol=1e-3)
        action = drawn
        envs.advance(action[None])
        robot.drive(task.targets(step / 50) + metadata["action_scale"] * action, (step + 1) / 50)


@pytest.mark.parametrize(
    ("command", "guide"), [([0.4, -0.2, 0.5], True), ([0, 0, 0], True), ([1, 0, 0], False)]
)
def test_the_controller_follows_a_command_as_the_task_does(command, guide):
    options = {"goal": "velocity", "character": str(QUADRUPED), "random_start": False, "guide": guide}
    envs = make_envs("mimic", 1, 0, env_kwargs=options)
    envs.command(np.array(command))
    metadata, robot = controller_for(options, "obs/goal", "obs/pace", "obs/clock")
    (task,) = plain_mujoco.tasks_of(robot, metadata)
    task.command = command
    task.begin(np.random.default_rng(0))
    action = np.zeros(12)
    for step, drawn in enumerate(np.random.default_rng(0).normal(size=(25, 12))):
        robot.data.qpos = envs._actual.qpos[0]
        robot.data.qvel = envs._actual._qvel[0]
        ours = seen(metadata, robot.measure() | task.observe(step / 50) | {"last_action": action})
        np.testing.assert_allclose(ours, envs.observe()[0, : len(ours)], atol=1e-5)
        action = drawn
        envs.advance(action[None])
        targets = task.targets(step / 50) + metadata["action_scale"] * action
        np.testing.assert_allclose(targets, envs._targets.last[0], atol=1e-6)


def test_the_metadata_has_the_files_limits_and_a_policy_that_sees_more_gets_none(tmp_path):
    options = written(tmp_path) | {"observation": "sensors"}
    metadata, _ = controller_for(options)
    assert metadata["joint_names"] == ["hip", "knee", "other"]
    assert metadata["torque_range"] == [[-9, 10], [-3, 3], [None, None]]
    with pytest.raises(InputError, match="sees obs/privileged"):
        controller_for(options, "obs/privileged")
    with pytest.raises(InputError, match="needs observation=sensors"):
        controller_for(options | {"observation": "state"})


def test_a_change_of_action_is_penalised():
    def rewards(**options):
        envs = make_envs(
            "mimic", 1, 0, env_kwargs=CART | {"episode_seconds": 0.1, "random_start": False} | options
        )
        steps = [envs.step(np.full((1, 3), value)) for value in (1, 1, -1)]
        return np.array([step.reward[0] for step in steps]), steps[-1].info_of(0)

    penalised, info = rewards()
    np.testing.assert_allclose(rewards(rewards={"action_rate": 0})[0] - penalised, [0.01, 0, 0.04], atol=1e-6)
    assert info["action_rate"] == pytest.approx(5 / 3)
    with pytest.raises(InputError, match="Did you mean action_rate"):
        rewards(rewards={"action_rat": 0})


def test_randomize_delays_the_targets(tmp_path):
    envs = make_envs("mimic", 64, 0, env_kwargs=written(tmp_path) | {"randomize": 1})
    assert 0 <= envs._variation.delays.min() < 0.002 < 0.013 < envs._variation.delays.max() <= 0.015
    pose = envs.clip.motions.each[0].poses[:1].repeat(2, 0)
    targets = pose + 0.5 * np.eye(11)[9]
    delayed, by_hand = (envs.clip.simulations(2) for _ in range(2))
    for simulations in delayed, by_hand:
        simulations.place(pose, np.zeros((2, 10)))
    delayed.step(targets, 0.02, np.array([0, 0.01]))
    by_hand.step(np.array([targets[0], pose[0]]), 0.01)
    by_hand.step(targets, 0.01)
    np.testing.assert_array_equal(delayed.bodies().pose, by_hand.bodies().pose)
    assert delayed.bodies().pose[0, 9] > 2 * delayed.bodies().pose[1, 9] > 0


@pytest.mark.slow
def test_an_exported_policy_plays_without_its_run_or_its_clips(tmp_path, capsys):
    def deploy(scene, *flags):
        status = cli.main(["deploy", policy, f"--scene={scene}", "--episodes=4", "--seconds=1", *flags])
        return status, *capsys.readouterr()

    folder = shutil.copytree(FOLDER, tmp_path / "cart")
    options = CART | BOTH_CLIPS | {"character": str(folder / "cart.xml")}
    sizes = {"workers": 1, "num_envs": 2, "nstep": 4, "hidden_sizes": (4,), "interacts_total": 8}
    train_fn(preset="robot", env_kwargs=options, log_dir=tmp_path / "run", **sizes)
    shutil.rmtree(folder)
    policy = str(tmp_path / "policy.onnx")
    moved = json.dumps({"character": CART["character"]})
    assert cli.main(["export", str(tmp_path / "run"), f"--out={policy}", f"--env_kwargs={moved}"]) == 0
    shutil.rmtree(tmp_path / "run")
    capsys.readouterr()

    status, out, err = deploy(CART["character"], "--json")
    report = json.loads(out)
    assert (status, report["fell"], report["fell/behind"], report["seconds"]) == (0, 0, 0, 1)
    assert report["joint_error"] < 0.3 and "Added to the scene: a floor" in err
    assert "fell in 4 of 4" in deploy(CART["character"], "--push=30", "--seconds=3")[1]
    assert "takes no command" in deploy(CART["character"], "--command=1,0,0")[2]
    assert "the scene has no joint steer" in deploy(written(tmp_path)["character"])[2]
    assert deploy(CART["character"], "--seconds=0.1", f"--video={tmp_path}/a.gif")[0] == 0
    assert (tmp_path / "a.gif").stat().st_size > 1000

    example = shutil.copy(ROOT / "scripts/examples/plain_mujoco.py", tmp_path)
    assert "import ppg_mpi" not in (text := (tmp_path / example).read_text()) and "from ppg_mpi" not in text
    command = [sys.executable, example, CART["character"], policy, "--episodes=2"]
    assert subprocess.check_output(command, text=True) == "The robot fell in 0 of 2 episodes.\n"

    (tmp_path / "policy.onnx").write_text("no model")
    assert "cannot load" in deploy(CART["character"])[2]
