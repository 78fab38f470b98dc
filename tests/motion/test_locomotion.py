"""Following velocity commands: the gait, the reward's terms, rough ground, and steering."""

import json

import gymnasium
import mujoco
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ppg_mpi import cli, load_policy
from ppg_mpi.envs import make_envs
from ppg_mpi.envs.mimic.options import LOCOMOTION_REWARDS
from ppg_mpi.errors import InputError
from ppg_mpi.motion import locomotion, terrain
from ppg_mpi.motion.clip import QUADRUPED
from tests.motion.creatures import clip_of
from tests.motion.features import CART
from tests.motion.humanoids import humanoid
from tests.tasks import train_fn

SINGLE = "ppg_mpi.envs.mimic.single:Mimic-v0"


def walkers(count=1, **options):
    return make_envs("mimic", count, 0, env_kwargs={"goal": "velocity"} | options)


def episode(command, **options):
    """The rewards and the info of a second without actions."""
    envs = walkers(episode_seconds=1, random_start=False, **options)
    envs.command(np.array(command))
    steps = [envs.advance(np.zeros((1, 12))) for _ in range(50)]
    return np.array([step.reward[0] for step in steps]), steps[-1].info_of(0), envs


def posed(clip, cycles, command):
    scene = clip.robot.scene
    qpos = clip.gait.stance.copy()
    qpos[7:] = clip.gait.pose(np.array([cycles]), np.array([[*command, any(command)]]))[0]
    return scene.posed(qpos)


def sole_places(clip, cycles, command):
    data = posed(clip, cycles, command)
    feet = zip(clip.gait.feet, clip.gait.soles, strict=True)
    return np.array([data.xpos[foot] + data.xmat[foot].reshape(3, 3) @ sole for foot, sole in feet])


@pytest.mark.parametrize("legs", [2, 4])
def test_the_gait_lifts_the_feet_in_turn_and_moves_the_others_against_the_command(legs, tmp_path):
    # The biped's legs are straight at rest.
    (tmp_path / "biped.xml").write_text(
        humanoid().replace('knee_y" axis="0 1 0" range="-150', 'knee_y" axis="0 1 0" range="0')
    )
    clip = clip_of(goal="velocity", character=str(tmp_path / "biped.xml") if legs == 2 else None)
    gait = clip.gait
    assert gait.foot_phases.tolist() == [0.5, 0, 0, 0.5][:legs]
    lifts = sole_places(clip, 0.25, [0.1, 0, 0]) - sole_places(clip, 0.25, [0, 0, 0])
    np.testing.assert_allclose(lifts[:, 2], gait.foot_lift * (gait.foot_phases == 0), atol=0.003)
    command = [0.3, 0.1, -0.4]
    before, after = (sole_places(clip, cycles, command)[gait.foot_phases == 0] for cycles in (0.7, 0.8))
    ground = command * np.array([1, 1, 0]) + np.cross([0, 0, command[2]], (before + after) / 2)
    np.testing.assert_allclose((after - before) * gait.hz / 0.1, -ground, atol=0.02)


def test_a_planted_foot_with_an_ankle_turns_against_the_command(tmp_path):
    (tmp_path / "biped.xml").write_text(humanoid())
    clip = clip_of(goal="velocity", character=str(tmp_path / "biped.xml"))
    foot = clip.gait.feet[clip.gait.foot_phases.argmin()]
    before, after = (
        posed(clip, cycles, [0, 0, 0.8]).xmat[foot].reshape(3, 3).copy() for cycles in (0.7, 0.8)
    )
    turn = after @ before.T
    assert np.arctan2(turn[1, 0], turn[0, 0]) * clip.gait.hz / 0.1 == pytest.approx(-0.8, abs=0.05)


@pytest.mark.parametrize("cycles", [0.5, 1])
def test_a_foot_lands_and_leaves_the_ground_without_a_jump_in_velocity(cycles):
    gait = clip_of(goal="velocity").gait
    before, now, after = gait.pose(cycles + np.array([-1e-5, 0, 1e-5]), np.tile([1, 0.5, 1, 1], (3, 1)))
    np.testing.assert_allclose((after - now) / 1e-5, (now - before) / 1e-5, atol=1e-3)


@pytest.mark.parametrize("steps", [25, 29, 33])
@pytest.mark.parametrize("command", [[-1, -0.5, -1], [0, 0, 0]])
def test_a_new_command_does_not_jerk_the_targets(steps, command):
    envs = walkers(random_start=False, gains={"*": [200, 1]})
    targets = []
    for step in range(steps + 5):
        envs.command(np.array([1, 0.5, 1] if step < steps else command))
        envs.advance(np.zeros((1, 12)))
        targets.append(envs._targets.last[0])
    changes = np.abs(np.diff(targets, axis=0)).max(1)
    assert changes[steps - 1 :].max() < 1.2 * changes[: steps - 1].max()


def test_an_action_moves_an_arm_less_than_a_leg(tmp_path):
    (tmp_path / "biped.xml").write_text(humanoid())
    envs = walkers(character=str(tmp_path / "biped.xml"), gains={"*": [10, 1]})
    names = [envs.clip.robot.joints[index].name for index in envs.clip.robot.driven_joints]
    scales = dict(zip(names, envs._targets.scales, strict=True))
    knee, elbow = (next(scales[name] for name in names if part in name) for part in ("knee", "elbow"))
    assert (knee, elbow) == pytest.approx((0.15, 0.045))


def test_the_reward_is_the_weighted_sum_of_the_logged_terms():
    assert list(locomotion.TERMS) == list(LOCOMOTION_REWARDS)
    rewards, info, _ = episode([0.3, 0, 0], rewards={"alive": 5})
    weights = LOCOMOTION_REWARDS | {"alive": 5}
    assert rewards.mean() == pytest.approx(sum(weights[name] * info[name] for name in weights))
    assert all(info[name] > 0 for name in weights if name != "action_rate")
    with pytest.raises(InputError, match="Did you mean tilt"):
        walkers(rewards={"tlit": 1})


def test_without_the_guide_it_stands_and_the_errors_are_the_command():
    _, info, envs = episode([0.3, -0.4, 0.5], guide=False)
    assert (info["speed_error"], info["turn_error"]) == pytest.approx((0.5, 0.5), abs=0.03)
    assert info["velocity"] == pytest.approx(np.exp(-0.5 / 0.4), abs=0.04)
    assert np.abs(envs._actual.qpos[0, :2]).max() < 0.05
    # On legs too stiff to sag, the guide alone takes it some of the way, in the right directions.
    for command, entry in ([0.4, 0, 0], 0), ([0, 0.4, 0], 1), ([0, 0, 1], 6):
        _, info, envs = episode(command, gains={"*": [200, 3]})
        assert envs._actual.qpos[0, entry] > 0.1
        assert info["turn_error" if command[2] else "speed_error"] < 0.75 * max(command)


def test_commands_are_drawn_within_the_top_speeds_and_change():
    envs = walkers(64, top_speeds=[2, 0, 0.5])
    first = envs._commands.copy()
    np.testing.assert_allclose(np.abs(first).max(0), [2, 0, 0.5], rtol=0.1)
    assert 1 < np.sum(~first.any(1)) < 16
    ended = np.any([envs.advance(np.zeros((64, 12))).done for _ in range(15)], 0)
    assert 0 < np.sum((envs._commands != first).any(1) & ~ended) < 12


def test_stance_sets_the_joints_and_the_height():
    low, usual = (clip_of(goal="velocity", stance=stance).gait for stance in ({"*hip": 1, "*knee": -2}, None))
    assert low.angles[:3].tolist() == [0, 1, -2]
    assert usual.root_height - low.root_height == pytest.approx(0.4 * (np.cos(0.6) - np.cos(1)))


@settings(max_examples=20)
@given(x=st.floats(-7, 7), y=st.floats(-7, 7))
def test_the_grounds_height_is_the_one_that_mujoco_has(x, y):
    model = walkers(terrain=0.1).clip.model
    data = mujoco.MjData(model)
    mujoco.mj_kinematics(model, data)
    # A ray along the very edge of a cell can miss both sides.
    start = np.array([x + 1.1e-4, y + 2.3e-4, 1])
    depth = mujoco.mj_rayHfield(model, data, 0, start, np.array([0, 0, -1.0]))
    assert terrain.ground_heights(start[[0, 2, 1]] * [1, 1, -1], 0.1) == pytest.approx(1 - depth, abs=1e-5)


def test_on_rough_ground_it_starts_anywhere_on_top_and_is_moved_back_at_the_edge():
    envs = walkers(16, terrain=0.08)
    places = envs._actual.qpos
    assert np.ptp(places[:, :2], axis=0).min() > 4 and np.ptp(places[:, 2]) > 0.01
    np.testing.assert_allclose(envs._actual.clearance().min(1), 0.001, atol=1e-9)
    envs.command(np.zeros(3))
    places[:, 0] += terrain.PERIOD
    assert not np.any([envs.step(np.zeros((16, 12))).done for _ in range(10)])
    assert np.abs(places[:, 0]).max() <= terrain.PERIOD / 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"motion": CART["motion"]}, "motion is for following clips"),
        ({"error_limit": 0.25}, "The preset for goal=velocity is locomotion"),
        ({"goal": "none", "terrain": 0.1}, "terrain is for goal=velocity"),
        ({"physics": "simplified"}, "needs physics=file"),
        ({"character": "humanoid3d.txt"}, "is for robots"),
        ({"stance": {"*knee": 1}}, "Give radians from -2.6 to -0.4"),
        ({"stance": {"elbow": 1}}, "fits no joint"),
        ({"top_speeds": [1, 1]}, "three numbers"),
    ],
)
def test_options_that_do_not_fit_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        walkers(**options)


@pytest.mark.slow
def test_the_quadruped_learns_to_go_where_it_is_steered(tmp_path, capsys):
    """With the guide alone, its speed is well short of the command."""
    pytest.importorskip("onnxruntime", reason="needs the onnx extra")
    options = {"top_speeds": [1, 0, 0], "episode_seconds": 2}
    sizes = {"workers": 1, "num_envs": 32, "hidden_sizes": (32,), "interacts_total": 80_000, "lr": 0.01}
    train_fn(preset="locomotion", env_kwargs=options, log_dir=tmp_path, seed=0, **sizes)
    policy = load_policy(tmp_path)
    env = gymnasium.make(SINGLE, **policy.config.env_kwargs)

    def score(act):
        scores = []
        for speed in -0.8, 0.8:
            env.reset(seed=0)
            obs = env.unwrapped.steer(velocity=(speed, 0, 0))
            done = False
            while not done:
                obs, _, fell, cut_off, info = env.step(act(obs))
                done = fell or cut_off
            scores.append(info["normalized_return"])
        return np.mean(scores)

    learned, unlearned = (
        score(lambda obs: policy.act(obs, deterministic=True)),
        score(lambda obs: np.zeros(12)),
    )
    assert learned > unlearned + 0.1
    with pytest.raises(ValueError, match="goal is a velocity"):
        env.unwrapped.steer(heading=1)

    assert cli.main(["export", str(tmp_path), f"--out={tmp_path}/a.onnx"]) == 0
    capsys.readouterr()
    flags = [f"--scene={QUADRUPED}", "--command=0.6,0,0", "--episodes=2", "--seconds=3", "--json"]
    assert cli.main(["deploy", f"{tmp_path}/a.onnx", *flags]) == 0
    report = json.loads(capsys.readouterr().out)
    # Three seeds have speed errors of 0.10 to 0.23.
    assert report["fell"] == 0 and report["speed_error"] < 0.4 and report["foot_lift"] > 0.02
