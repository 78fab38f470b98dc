"""The imitation task, against its formulas worked out one character at a time."""

import importlib
import json
from dataclasses import fields
from pathlib import Path

import av
import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from ppg_mpi import Config, cli, train_fn
from ppg_mpi.envs import make_envs
from ppg_mpi.envs.mimic.files import Table
from ppg_mpi.envs.mimic.options import FILES, Options
from ppg_mpi.envs.task import Task
from ppg_mpi.errors import InputError
from ppg_mpi.motion import biped, measures
from ppg_mpi.motion.deepmimic import DeepMimicCharacter
from ppg_mpi.motion.motion import as_table, deepmimic_motion, turned
from ppg_mpi.motion.physics import Simulations, kinematic_model
from ppg_mpi.motion.targets import Absolute
from ppg_mpi.runs import migration
from tests.motion.creatures import clip_of, kinematics, local_turns, quadruped, write
from tests.support import run
from tests.tasks import outcome, rows

SMALL = {"preset": "mimic", "seed": 0, "num_envs": 2, "nstep": 32, "hidden_sizes": (8,), "workers": 1}


def mimic(count=4, **options):
    return make_envs("mimic", count, 0, env_kwargs=options)


def play(envs, steps, noise=0.0):
    rng = np.random.default_rng(0)
    return [
        envs.step(noise * rng.normal(size=(envs.num_envs, *envs.action_spec.shape))) for _ in range(steps)
    ]


def plainly(table, character, pose, velocity):
    """Velocities come from the kinematics of a moment later."""
    places, centers, shapes = kinematics(table, pose)
    _, later_centers, later_shapes = kinematics(table, character.moved(pose[None], 1e-7 * velocity[None])[0])
    forward = local_turns(pose)[0].apply([1, 0, 0])
    heading = Rotation.from_rotvec([0, -np.arctan2(-forward[2], forward[0]), 0])
    linear, angular = (later_centers - centers) / 1e-7, (later_shapes * shapes.inv()).as_rotvec() / 1e-7
    return places, centers, shapes, linear, angular, heading


@settings(max_examples=8)
@given(seed=st.integers(0, 99), time=st.floats(0, 2), heading=st.floats(-3, 3))
def test_state_and_reward_follow_the_formulas(seed, time, heading):
    tables = quadruped(seed)
    table, character = tables["character"], DeepMimicCharacter(Table(tables["character"], "c"))
    poses, velocities = deepmimic_motion(Table(tables["motion"], "m"), character).at(
        np.array([time, time + 0.04])
    )
    poses = character.moved(poses, np.tile(heading * np.eye(character.velocity_size)[4], (2, 1)))
    both = Simulations(kinematic_model(character), character, 2)
    both.place(poses, velocities)
    bodies = both.bodies()
    sides = [plainly(table, character, *pair) for pair in zip(poses, velocities, strict=True)]

    places, centers, shapes, linear, angular, turn = sides[0]
    np.testing.assert_allclose(bodies.joints[0], places, atol=1e-9)
    where, how_fast = [], []
    for body, shape in enumerate(shapes):
        frame = turn if body else Rotation.identity()
        where += [turn.apply(centers[body] - places[0]), *frame.apply(shape.apply([[0, 1, 0], [1, 0, 0]]))]
        how_fast += list(frame.apply([linear[body], angular[body]]))
    expected = np.concatenate([[0.25, places[0, 1]], *where, *how_fast])
    np.testing.assert_allclose(measures.state(bodies, np.array([0.25, 0]))[0], expected, atol=1e-4)

    weights = np.array([joint["DiffWeight"] for joint in table["Skeleton"]["Joints"]])
    weights, masses = weights / weights.sum() * 11 / 15, np.array([b["Mass"] for b in table["BodyDefs"]])
    angles = np.array([(a.inv() * b).magnitude() for a, b in zip(*map(local_turns, poses), strict=True)])
    squares = (velocities[0] - velocities[1]) ** 2
    spins = np.concatenate([squares[3:21].reshape(6, 3).sum(1), squares[21:], [0]])
    ends = [side[5].apply(side[0][6:] - side[0][0] * [1, 0, 1]) for side in sides]
    root = (
        np.sum((poses[0, :3] - poses[1, :3]) ** 2)
        + 0.1 * angles[0] ** 2
        + 0.01 * squares[:3].sum()
        + 0.001 * spins[0]
    )
    drift = masses @ (sides[0][3] - sides[1][3]) / masses.sum()
    costs = [
        2 * weights @ angles**2,
        0.1 * weights @ spins,
        10 * np.sum((ends[0] - ends[1]) ** 2),
        5 * root,
        drift @ drift,
    ]
    terms = measures.Reward(character).terms(bodies, type(bodies)(*(part[::-1] for part in bodies)))
    np.testing.assert_allclose(-np.log(terms[0]), costs, rtol=1e-4, atol=1e-6)


def test_a_character_held_on_its_reference_earns_1_and_the_reference_follows_it_at_a_wrap(monkeypatch):
    envs = mimic(1, random_start=False, episode_seconds=1.5)

    def hold(*_):
        pose, velocity = envs.clip.motions.each[0].at(envs._times + 1 / 30)
        pose[:, 2] += 0.1 * (envs._steps >= 10)
        envs._actual.place(pose, velocity)
        return np.zeros(1, bool)

    monkeypatch.setattr(envs._actual, "step", hold)
    steps = play(envs, 45)
    rewards, aside = np.concatenate([step.reward for step in steps]), 0.8 + 0.2 * np.exp(-5 * 0.1**2)
    np.testing.assert_allclose(rewards[:29], [1] * 10 + [aside] * 19, atol=1e-6)
    np.testing.assert_allclose(rewards[31:], 1, atol=1e-6)
    assert steps[-1].info_of(0)["normalized_return"] == pytest.approx(rewards.mean())
    assert steps[-1].truncated[0] and not any(step.done[0] for step in steps[:-1])


@pytest.mark.parametrize("stored", [{}, migration.FORMAT_1_MIMIC_OPTIONS])
def test_every_cycle_of_a_turning_loop_looks_and_pays_the_same(stored, tmp_path, monkeypatch):
    curve = turned(clip_of().motions.each[0].poses, np.linspace(0, 2, 31))
    files = write(tmp_path, {"motion": as_table(curve, 1 / 30, loops=True)})
    envs, onward = mimic(1, **files, **stored), clip_of(**files).motions.each[0]

    def follow(*_):
        envs._actual.place(*onward.at(envs._times + 1 / 30))
        return np.zeros(1, bool)

    monkeypatch.setattr(envs._actual, "step", follow)
    rewards, states = zip(*((play(envs, 1)[0].reward[0], envs.observe()[0]) for _ in range(31)), strict=True)
    assert (min(rewards) > 0.999, np.allclose(states[0], states[30], atol=1e-4)) == (not stored, not stored)


def test_a_body_that_the_clip_lays_on_the_ground_does_not_fall(tmp_path):
    lying = clip_of().motions.each[0].poses[[0, 0]]
    lying[:, 1:7] = [0.1, 0, np.sqrt(0.5), 0, 0, np.sqrt(0.5)]
    files = write(tmp_path, {"motion": as_table(lying, 1, loops=True)})
    now, before = (mimic(1, **files, **stored) for stored in ({}, migration.FORMAT_1_MIMIC_OPTIONS))
    assert not any(step.done[0] for step in play(now, 8)) and any(step.done[0] for step in play(before, 8))


def test_light_characters_move_like_heavier_ones(tmp_path):
    def rewards(share):
        character, controller = biped.character(), biped.controller()
        for part in character["Skeleton"]["Joints"] + character["BodyDefs"] + controller["PDControllers"]:
            part |= {key: share * part[key] for key in ("Mass", "TorqueLim", "Kp", "Kd") if key in part}
        files = write(tmp_path, {"character": character, "controller": controller, "motion": biped.walk()})
        return [step.reward for step in play(mimic(**files, torque_limits=False), 10)]

    np.testing.assert_allclose(rewards(0.01), rewards(0.5), atol=1e-3)


def test_starts_are_spread_over_the_clip_and_clear_the_ground(tmp_path):
    tables = quadruped()
    for frame in tables["motion"]["Frames"]:
        frame[2] = 0.1
    envs = mimic(64, **write(tmp_path, tables))
    phases = envs.observe()[:, 0]
    assert phases.min() < 0.1 and phases.max() > 0.9
    np.testing.assert_allclose(envs._actual.clearance().min(1), 0.001)
    # MuJoCo's own distance from each shape to the ground.
    mujoco, batch = importlib.import_module("mujoco"), envs._actual._batch
    data = batch.get_data(0)
    mujoco.mj_forward(batch.model, data)
    shapes = [batch.model.body(str(body)).geomadr[0] for body in range(11)]
    distances = [mujoco.mj_geomDistance(batch.model, data, 0, shape, 9, None) for shape in shapes]
    np.testing.assert_allclose(envs._actual.clearance()[0], distances, atol=1e-9)


def test_a_fall_earns_nothing_and_only_a_time_limit_bootstraps(tmp_path):
    fall = next(step for step in play(mimic(1), 120, noise=3) if step.done[0])
    assert (fall.reward[0], fall.terminated[0], fall.info_of(0)["fell"]) == (0, True, 1)
    assert [step.done[0] for step in play(mimic(1, fall_bodies=[]), 120, noise=3)].index(True) == 119
    files = write(tmp_path, quadruped(loop="none"))
    *early, last = play(mimic(1, **files, fall_bodies=[], random_start=False), 27)
    assert last.done[0] and last.reward[0] > 0 and last.terminated[0] and not any(s.done[0] for s in early)


def test_a_blow_up_ends_the_episode():
    envs = mimic(2, fall_bodies=[])
    envs._actual._qvel[0, 1] = 500
    (step,) = play(envs, 1)
    assert step.done.tolist() == [True, False] and step.reward[0] == 0 and np.isfinite(envs.observe()).all()


def test_every_option_changes_the_steps():
    def seen(**options):
        envs = mimic(**options)
        return np.array([step.reward for step in play(envs, 12, noise=8)]).tobytes()

    changes = {
        "fall_bodies": ["left_ankle", 5], "episode_seconds": 0.2, "random_start": False,
        "actions": "absolute",
        "physics_hz": 240, "torque_limits": False, "armature": 0.2, "friction": 0.1, "self_collision": True,
        "gains": {"*knee": [90, 9]}, "error_limit": 0.03, "randomize": True, "goal": "heading",
        "control_hz": 60, "rewards": {"action_rate": -0.001},
    }  # fmt: skip
    tested_apart = {
        "physics",
        "top_speeds",
        "stance",
        "guide",
        "terrain",
        "loop_turns",
        "spare_grounded",
        "check_keys",
        "fps",
        "quaternion",
        "loop",
        "observation",
        "retry_share",
        "observe_style",
        "style",
    }
    assert {*changes, *FILES, *tested_apart} == {item.name for item in fields(Options)}
    assert len({seen(), seen(), *(seen(**{name: value}) for name, value in changes.items())}) == 1 + len(
        changes
    )


def test_a_run_from_before_the_later_options_is_still_the_same_task():
    first = {
        "episode_seconds",
        "random_start",
        "actions",
        "physics_hz",
        "torque_limits",
        "friction",
        "self_collision",
    }
    stored = migration.settings(
        {"env_name": "mimic", "env_kwargs": {name: getattr(Options, name) for name in first}}
    )
    assert not Task.of(vars(Config(**stored))).identity().changes_since(Task.of(stored).identity())


def test_absolute_actions_are_deepmimics(tmp_path):
    action = np.random.default_rng(0).uniform(-0.5, 0.5, 19)
    (target,) = Absolute(clip_of(**write(tmp_path, quadruped())))(action[None], None, None)
    turns = Rotation.concatenate(local_turns(target)[1:6])
    np.testing.assert_allclose(turns.as_rotvec().ravel(), np.pi * action[:15])
    np.testing.assert_allclose(target[27:], -0.5 + 2 * 3 * action[15:])


def test_the_controllers_pull_each_joint_to_its_target(tmp_path):
    tables = quadruped()
    tables["motion"]["Frames"] = [
        [1, 0, 50, *tables["motion"]["Frames"][0][3:]]
    ] * 2  # A still pose, falling.
    envs, action = mimic(1, **write(tmp_path, tables)), np.linspace(-3, 3, 19)[None]
    for _ in range(40):
        envs.step(action)
    change = envs.clip.character.change(envs.clip.motions.each[0].poses[:1], envs._actual.bodies().pose)
    np.testing.assert_allclose(change[:, 6:], 0.1 * action, atol=1e-3)


def test_the_built_in_walk_is_periodic_and_its_feet_do_not_slide():
    clip = clip_of()
    np.testing.assert_allclose(
        clip.motions.each[0].poses[0, 1:], clip.motions.each[0].poses[-1, 1:], atol=1e-8
    )
    frames = Simulations(kinematic_model(clip.character), clip.character, 31)
    frames.place(clip.motions.each[0].poses, clip.motions.each[0].velocities)
    foot = clip.character.names.index("right_ankle")
    np.testing.assert_allclose(frames.clearance().min(1), 0, atol=1e-7)
    assert (
        np.ptp(frames.bodies().joints[:19, foot], axis=0).max() < 1e-7 < 0.05 < frames.clearance()[24, foot]
    )


@pytest.mark.filterwarnings("ignore:.*WARN")
def test_gymnasium_gets_the_same_task():
    env = gymnasium.make("ppg_mpi.envs.mimic.single:Mimic-v0", random_start=False, episode_seconds=0.2)
    check_env(env.unwrapped, skip_render_check=True)
    env.reset()
    results, steps = (
        [env.step(np.zeros(env.action_space.shape)) for _ in range(6)],
        play(mimic(1, random_start=False, episode_seconds=0.2), 6),
    )
    assert [result[1] for result in results] == [step.reward[0] for step in steps]
    assert results[-1][2:4] == (False, True)
    np.testing.assert_array_equal(results[-1][0], steps[-1].final_obs[0])


@pytest.mark.slow
def test_a_run_keeps_its_physics_finds_moved_files_and_refuses_changed_ones(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert cli.main(["motion", "example", "a"]) == 0 and cli.main(["motion", "example", "a"]) == 2
    files = {"motion": "a/walk.txt", "character": "a/character.txt", "controller": "a/controller.txt"}
    settings = SMALL | {"env_kwargs": files | {"physics_hz": 150}, "lr_schedule": "constant"}
    train_fn(**settings, log_dir="whole", interacts_total=192)
    train_fn(**settings, log_dir="run", interacts_total=64)
    saved = json.loads(Path("run/config.json").read_text())["env_kwargs"]
    assert (saved["physics_hz"], saved["friction"], saved["motion"]) == (
        150,
        0.81,
        str(tmp_path / "a/walk.txt"),
    )
    train_fn(**settings, log_dir="run", interacts_total=128, resume=True)
    Path("a").rename("b")
    moved = {name: path.replace("a/", "b/") for name, path in files.items()}
    train_fn(log_dir="run", resume=True, interacts_total=192, env_kwargs=moved)
    assert outcome("run") == outcome("whole") and 0 < float(rows("run")[-1]["Info/pose"]) < 1
    with pytest.raises(InputError, match="cannot change env_kwargs"):
        train_fn(log_dir="run", resume=True, env_kwargs={"physics_hz": 120})

    def score(*flags):
        capsys.readouterr()
        assert cli.main(["eval", *flags, "--episodes=1", "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    report = score("run")
    assert (
        report["deterministic"]
        and report["train"] == score("whole", "--env_kwargs", json.dumps(moved))["train"]
    )
    assert report["train"]["normalized_score"] == pytest.approx(report["train"]["mean_return"] / 600)
    assert score("run", "--sample")["train"] != report["train"]
    Path("b/walk.txt").write_text(Path("b/walk.txt").read_text().replace("0.033333333", "0.04"))
    with pytest.raises(InputError, match="not the one that this run trained on"):
        train_fn(log_dir="run", resume=True, interacts_total=256)


@pytest.mark.slow
def test_videos_show_the_character_its_reference_and_its_goal_without_a_display(tmp_path):
    def colors(path):
        with av.open(str(path)) as video:
            pictures = [frame.to_ndarray(format="rgb24").astype(int) for frame in video.decode()]
        warmth = pictures[0][..., 0] - pictures[0][..., 2]
        green = pictures[0][..., 1] - pictures[0][..., ::2].max(-1)
        return len(pictures), (warmth > 60).sum() > 300, (warmth < -50).sum() > 300, (green > 50).sum() > 50

    train_fn(**SMALL, env_kwargs={"goal": "heading"}, log_dir=tmp_path / "run", interacts_total=64)
    command = ["-m", "ppg_mpi", "eval", tmp_path / "run", "--episodes=1", "--video_seconds=0.1", "--video"]
    run(None, *command, tmp_path / "a.mp4")
    assert colors(tmp_path / "a.mp4") == (3, True, True, True)
    files = write(tmp_path, quadruped())
    command = ["-m", "ppg_mpi", "motion", "play", files["motion"], "--character", files["character"]]
    run(None, *command, "--seconds=0.1", "--video", tmp_path / "b.gif")
    assert colors(tmp_path / "b.gif") == (3, False, True, False)
    refusal = run(None, *command, "--video", tmp_path / "c.gif", env={"PYOPENGL_PLATFORM": "egl"}, status=2)
    assert "libosmesa6" in refusal.stderr
