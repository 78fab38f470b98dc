"""Several clips, retries, randomised physics and goals: what each does, and that each is learned."""

import json

import gymnasium
import numpy as np
import pytest

from ppg_mpi import cli, load_policy, train_fn
from ppg_mpi.envs import make_envs
from ppg_mpi.errors import InputError
from ppg_mpi.motion import biped, senses
from ppg_mpi.motion.motion import Motions, as_table, turned
from tests.motion.creatures import clip_of, write
from tests.motion.features import BOTH_CLIPS, CART
from tests.motion.recordings import WALK

SINGLE = "ppg_mpi.envs.mimic.single:Mimic-v0"


def carts(count, **options):
    return make_envs("mimic", count, 0, env_kwargs=CART | options)


def still(envs):
    return envs.step(np.zeros((envs.num_envs, *envs.action_spec.shape)))


def test_clips_in_one_table_are_as_each_is_alone(tmp_path):
    tables = {
        "turning": as_table(turned(WALK, np.linspace(0, 2, len(WALK))), 0.1, loops=True),
        "once": as_table(WALK[:7], 0.13, loops=False),
        "walk": biped.walk(),
    }
    each = clip_of(motion=list(write(tmp_path, tables).values())).motions.each
    clips, times = np.arange(90) % 3, np.linspace(0, 3, 90)
    together = np.hstack(Motions(each).at(clips, times))
    for index, motion in enumerate(each):
        np.testing.assert_allclose(together[index::3], np.hstack(motion.at(times[index::3])), atol=1e-12)


def test_a_file_of_clips_sets_their_shares_and_the_policy_sees_what_comes(tmp_path):
    (tmp_path / "data").mkdir()
    write(tmp_path / "data", {"walk": biped.walk(), "slow": as_table(WALK, 0.2, loops=True)})
    entries = [{"Weight": 3, "File": "data/walk.txt"}, {"Weight": 1, "File": "data/slow.txt"}]
    envs = make_envs("mimic", 200, 0, env_kwargs=write(tmp_path / "data", {"motion": {"Motions": entries}}))
    assert envs.clip.names == ["walk", "slow"] and 35 < envs._clips.sum() < 65
    state, reference = envs.observation_spec.parts
    assert (state.name, state.size, reference.name) == ("state", 3 + 15 * 15, "reference")
    # The right knee is the seventh entry of an action. It is the same in the reference 0.4 s on.
    knee = envs.clip.character.angles[0]
    now, later = (envs.clip.motions.at(envs._clips, envs._times + ahead)[0][:, knee] for ahead in (0, 0.4))
    last = envs.observe()[:, state.size + 25 :].reshape(200, len(senses.AHEAD_SECONDS), -1)[:, -1]
    np.testing.assert_allclose(last[:, 3 + 6], later - now, atol=1e-6)
    envs._shifts[:] = [0, 0, 0.3]
    still(envs)
    drift = envs._follow_reference(bodies := envs._actual.bodies()).pose[:, :3:2] - bodies.pose[:, :3:2]
    np.testing.assert_allclose(envs.observe()[:, :2], drift, atol=0.03)
    assert np.median(drift[:, 1]) > 0.25
    entries[0]["File"] = "data/run.txt"
    with pytest.raises(InputError, match=r"Motions\[0\]: there is no file data/run.txt"):
        clip_of(**write(tmp_path, {"motion": {"Motions": entries}}))


@pytest.mark.parametrize(("share", "least", "most"), [(0, 0.1, 0.25), (0.5, 0.5, 0.67)])
def test_more_episodes_start_shortly_before_failures(share, least, most):
    starts = carts(1, retry_share=share, **BOTH_CLIPS)._starts
    starts.record(np.ones(400, int), np.repeat([2.1, 0.5], 200), np.repeat([True, False], 200))
    clips, times = starts.draw(np.random.default_rng(0), 1000)
    assert least < np.mean((clips == 1) & (times > 1) & (times <= 2)) < most


def test_the_body_error_is_in_metres_and_can_end_an_episode(monkeypatch):
    for limit, steps in (None, 3), (0.05, 1):
        envs = carts(1, error_limit=limit, episode_seconds=0.1, random_start=False, retry_share=0.5)

        def hover(*_, envs=envs):
            pose, velocity = envs.clip.motions.at(envs._clips, envs._times + 1 / 30)
            pose[:, :3] += [5, 0.07, 0]
            envs._actual.place(pose, velocity)
            return np.zeros(1, bool)

        monkeypatch.setattr(envs._actual, "step", hover)
        info = [still(envs) for _ in range(steps)][-1].info_of(0)
        assert info["body_error"] == pytest.approx(0.07)
        assert info["fell"] == envs._starts.failures.sum() == bool(limit)


def test_randomize_varies_the_physics_pushes_and_blurs_only_the_sensors():
    plain, varied = (carts(64, observation="sensors", random_start=False, randomize=on) for on in (0, 1))
    batch = varied._actual._batch
    friction, masses = (
        batch.expanded("geom_friction")[:, 0, 0],
        batch.expanded("body_mass")[:, 1] / 3.5,
    )
    assert (
        0.5 <= friction.min() < 0.6 < 1.7 < friction.max() <= 2
        and 0.86 < masses.min() < 0.9 < 1.1 < masses.max()
    )
    gap, hidden = varied.observe() - plain.observe(), plain.observation_spec.parts[-1].size
    assert not gap[:, -hidden:].any()
    np.testing.assert_allclose(np.abs(gap[:, [4, 6, 9]]).max(0), [0.2, 0.02, 0.5], rtol=0.2)
    pose = plain._actual.bodies().pose
    assert 0.008 < np.abs(varied._variation.reached(pose) - pose).max() <= 0.01
    for envs, jolts in (plain, range(1)), (varied, range(5, 40)):
        sideways = [still(envs) and envs._actual.bodies().velocity[:, 2] for _ in range(30)]
        assert np.count_nonzero(np.abs(sideways).max(0) > 0.03) in jolts


def test_a_user_steers_and_the_reward_follows_the_goal():
    def last_step(goal, **steering):
        env = gymnasium.make(SINGLE, **CART, goal=goal, random_start=False, episode_seconds=0.2)
        env.reset(seed=0)
        seen = env.unwrapped.steer(**steering)["goal"]
        return seen, [env.step(np.zeros(3)) for _ in range(6)][-1][4]

    (_, ahead), (seen, left) = (last_step("heading", heading=angle, speed=1) for angle in (0, np.pi / 2))
    np.testing.assert_allclose(seen, [0, 1, 1], atol=1e-6)
    assert ahead["goal"] > 0.97 and ahead["heading_error"] < 1
    assert left["goal"] == pytest.approx((np.exp(-4) + 0.5) / 2, abs=0.01) and 89 < left["heading_error"] < 91
    assert ahead["normalized_return"] - left["normalized_return"] == pytest.approx(
        0.3 * (ahead["goal"] - left["goal"])
    )
    np.testing.assert_allclose(last_step("target", target=(3, -3), speed=2)[0], [0.707, -0.707, 2], atol=1e-3)
    with pytest.raises(ValueError, match="goal is a target"):
        last_step("target", heading=1)


def test_goals_move_on(tmp_path):
    envs = carts(16, goal="heading", random_start=False)
    before = envs._steering._headings.copy()
    for _ in range(30):
        still(envs)
    assert 0.05 < np.median(np.abs(envs._steering._headings - before)) < 0.4
    envs = carts(1, goal="target", random_start=False, episode_seconds=0.2)
    envs._steering._targets[:] = [0.6, 0, 0]
    assert [still(envs) for _ in range(6)][-1].info_of(0)["targets_reached"] == 1
    with pytest.raises(InputError, match="stays in place"):
        make_envs(
            "mimic",
            1,
            0,
            env_kwargs=write(tmp_path, {"motion": as_table(WALK[[0, 0]], 1, True)}) | {"goal": "heading"},
        )


QUICK = {"preset": "robot", "workers": 1, "nstep": 16, "hidden_sizes": (32,), "seed": 0, "gamma": 0.9}
QUICK |= {"n_epoch_pi": 4, "n_epoch_vf": 4, "lr": 0.005, "clip_param": 0.4}


@pytest.mark.slow
def test_one_policy_learns_to_hold_up_the_arm_in_two_clips(tmp_path, capsys):
    """It sags past the error limit, in one clip forward and in the other backward."""
    rows, options = (
        [],
        {"randomize": 0.2, "episode_seconds": 1, "error_limit": 0.025, "gains": {"steer": [0, 100]}},
    )
    train_fn(
        **QUICK,
        env_kwargs=CART | BOTH_CLIPS | options | {"self_collision": False},  # It would rest on a wheel.
        interacts_total=16_000,
        log_dir=tmp_path,
        callback=rows.append,
    )
    assert rows[1]["Info/fell"] > 0.9 and rows[-1]["Info/fell"] < 0.35
    capsys.readouterr()
    assert cli.main(["eval", str(tmp_path), "--episodes=6", "--json"]) == 0
    scores = json.loads(capsys.readouterr().out)["train"]["info"]
    assert scores["normalized_return/ahead"] > 0.5 and scores["normalized_return/behind"] > 0.5


@pytest.mark.slow
def test_a_cart_learns_to_turn_where_its_user_steers(tmp_path):
    frames = np.tile(np.loadtxt(CART["motion"], delimiter=",")[0], (200, 1))
    frames[:, [0, 8, 9, 10]] = np.outer(range(200), [0.25, 2.5, 2.5, 2.5])
    np.savetxt(tmp_path / "long.csv", frames, delimiter=",")
    options = {
        "motion": str(tmp_path / "long.csv"),
        "fps": 10,
        "gains": {"lift": [100, 5]},
        "goal": "heading",
    }
    run = tmp_path / "run"
    train_fn(
        **QUICK,
        env_kwargs=CART | options | {"episode_seconds": 1},
        log_std_init=0.7,
        interacts_total=30_000,
        log_dir=run,
    )
    policy = load_policy(run)
    env = gymnasium.make(SINGLE, **policy.config.env_kwargs | {"random_start": False})
    for heading in -1.5, 1.5:
        env.reset(seed=0)
        obs, cosines = env.unwrapped.steer(heading=heading), []
        for _ in range(30):
            obs = env.step(policy.act(obs, deterministic=True))[0]
            cosines.append(obs["goal"][0])
        assert max(cosines) > np.cos(0.5)
