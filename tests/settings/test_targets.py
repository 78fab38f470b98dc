"""From rewards to value targets and advantages."""

import math

import pytest

from ppg_mpi import Extension
from tests.settings.tiny import VTRACE, TinyRun, checks, epochs, near, on_every_path
from tests.tasks import Witness

pytestmark = pytest.mark.slow
with_each_objective = pytest.mark.parametrize("objective", [{}, VTRACE], ids=["ppo", "vtrace"])
with_each_kernel = pytest.mark.parametrize("path", ["torch", "fused mlp"])


def mean_target(run):
    """Of the last update, read from the value's gradient, which is V - target at the default vfcoef."""
    return run.value - run.updates[-1].value


@checks("gamma")
@with_each_kernel
@with_each_objective
@pytest.mark.parametrize(
    ("episode", "target"),
    [
        ({"episode_steps": 9}, 1 + 0.75 * 4),
        ({"episode_steps": 1, "time_limit": True}, 1 + 0.75 * 4),
        ({"episode_steps": 1}, 1),
    ],
    ids=["goes on", "time limit", "terminated"],
)
def test_gamma_discounts_the_next_value(episode, target, objective, path):
    run = TinyRun(path, rewards=[1], gamma=0.75, **episode, **objective)
    run.set(value=4)
    assert run.step()["VFStats/VtargMean"] == near(target)
    assert mean_target(run) == near(target)


@checks("gamma", "lambda_")
@with_each_kernel
@with_each_objective
@pytest.mark.parametrize("episodes", [1, 2])
def test_lambda_mixes_the_next_value_with_the_next_return(episodes, objective, path):
    horizon = {"gamma": 0.75, "lambda_": 0.25}
    run = TinyRun(path, rewards=[1, 8], episode_steps=2, nstep=2 * episodes, **horizon, **objective)
    run.set(value=4)
    row = run.step()
    # The targets are 1 + 0.75 (0.75 x 4 + 0.25 x 8) = 4.75, and 8.
    assert (row["VFStats/VtargMean"], row["VFStats/VtargStd"]) == near((6.375, 1.625))
    assert (row["VFStats/AdvMean"], row["VFStats/AdvStd"]) == near((2.375, 1.625))
    assert mean_target(run) == near(6.375)
    # PPO's advantages are the targets less 4. V-trace's first one is 1 + 0.75 x 8 - 4, from the next target.
    assert row["Opt/pg"] == near((3 + 4) / 2 * math.log(2) if objective else -2.375)


@checks("horizon_growth")
@pytest.mark.parametrize(
    ("value", "first_targets"),
    [(1, [0.2, 0.6, 0.8, 0.9]), (0, [0.2 * 0.6, 0.6 * 0.8, 0.8 * 0.9, 0.9 * 0.95])],
    ids=["gamma", "gamma times lambda"],
)
def test_the_horizon_grows_by_equal_factors(value, first_targets):
    # Growing 16 times in four iterations, 1 - gamma and 1 - lambda halve in each.
    horizon = {"gamma": 0.2, "lambda_": 0.6, "horizon_growth": 16, "interacts_total": 8}
    run = TinyRun(rewards=[0, 1], episode_steps=2, nstep=2, **horizon)
    run.set(value=value)
    # The first step's target is gamma ((1 - lambda) V + lambda), and the second's is 1.
    assert [2 * run.step()["VFStats/VtargMean"] - 1 for _ in range(4)] == near(first_targets)


@checks("recompute_advantages")
@on_every_path
@pytest.mark.parametrize(("recompute", "target", "advantage"), [(False, 1, 1), (True, 1 + 4 / 2, 3 - 4)])
def test_the_second_epoch_has_targets_and_advantages_from_the_new_values(recompute, target, advantage, path):
    settings = {"gamma": 0.5, "recompute_advantages": recompute, **epochs(2)}
    run = TinyRun(path, rewards=[1], episode_steps=9, moves=[{"value": 4}], **settings)
    run.step()
    assert run.updates[1].value == near(4 - target)
    assert run.updates[1].logit == near(-advantage / 2)


def test_separate_policy_epochs_follow_the_last_value_epoch():
    settings = {"gamma": 0.5, "recompute_advantages": True, "n_epoch_vf": 2, "n_epoch_pi": 1}
    run = TinyRun(rewards=[1], episode_steps=9, moves=[{"value": 2}, {"value": 6}], **settings)
    run.step()
    assert run.updates[2].logit == near(-(1 + 6 / 2 - 6) / 2)


@checks("replay_rollouts", "replay_epochs")
@on_every_path
def test_the_value_is_trained_again_on_draws_from_the_last_rollouts(path):
    run = TinyRun(path, rewards=[1, 2, 3, 4], replay_rollouts=2, replay_epochs=20)
    for kept in ({1}, {1, 2}, {2, 3}, {3, 4}):
        run.updates.clear()
        run.step()
        replayed = run.updates[1:]
        assert len(replayed) == 20 and {round(-update.value, 4) for update in replayed} == kept
        assert not any(update.logit for update in replayed)


@on_every_path
@pytest.mark.parametrize(("chance", "ratio"), [(0.1, 0.1 / 0.5), (0.9, 1)])
def test_a_replayed_target_is_vtraces_for_the_present_policy_and_value(chance, ratio, path):
    replay = {"replay_rollouts": 1, "replay_epochs": 1, "gamma": 0.5, "clip_reward": 3}
    run = TinyRun(path, rewards=[7], episode_steps=9, moves=[{"chance": chance, "value": 2}], **replay)
    run.step()
    assert run.updates[1].value == near(-ratio * (3 + 0.5 * 2 - 2))


def test_a_replayed_time_limit_is_bootstrapped():
    run = TinyRun(rewards=[1], time_limit=True, replay_rollouts=1, replay_epochs=1, gamma=0.5)
    run.set(value=4)
    run.step()
    assert run.updates[1].value == near(4 - (1 + 0.5 * 4))


@checks("clip_reward")
def test_rewards_are_clipped_for_learning_and_logged_whole():
    run = TinyRun(rewards=[5, -7, 1], clip_reward=2)
    rows = [run.step() for _ in range(3)]
    assert [row["VFStats/VtargMean"] for row in rows] == near([2, -2, 1])
    assert [row["EpRewMean"] for row in rows] == near([5, -1, -1 / 3])


@checks("normalize_reward")
@pytest.mark.parametrize("batch", [{"nstep": 2}, {"num_envs": 2}, {"workers": 2}], ids=str)
@pytest.mark.parametrize(
    ("rewards", "scaled_mean"), [([2, 10], 6 / 4), ([100, 102], 10), ([-100, -102], -10)]
)
def test_rewards_are_divided_by_their_standard_deviation_and_clipped_to_ten(rewards, scaled_mean, batch):
    row = TinyRun(rewards=rewards, normalize_reward=True, **batch).step()
    # The running statistics start with a count of 1e-4.
    assert row["Misc/FrameRewMean"] == pytest.approx(scaled_mean, rel=1e-3)
    assert row["VFStats/VtargMean"] == pytest.approx(scaled_mean, rel=1e-3)


@checks("reward_gamma")
@pytest.mark.parametrize(("nstep", "iterations", "reward"), [(2, 1, 6), (4, 1, 6), (1, 2, 8)])
def test_the_standard_deviation_is_that_of_an_episodes_discounted_sums(nstep, iterations, reward):
    # The sums are 4 and 8 + 0.25 x 4 = 9, in each episode and across rollouts. Their deviation is 2.5.
    run = TinyRun(rewards=[4, 8], episode_steps=2, nstep=nstep, normalize_reward=True, reward_gamma=0.25)
    assert run.step(iterations)["Misc/FrameRewMean"] == pytest.approx(reward / 2.5, rel=1e-3)


@checks("normalize_advantage")
@pytest.mark.parametrize(("normalize", "expected"), [(True, [-1, 1]), (False, [1, 5])])
def test_advantages_are_standardised_over_all_workers(normalize, expected):
    run = TinyRun(rewards=[1, 5], workers=2, normalize_advantage=normalize, extension=Witness)
    run.step()
    assert sorted(batch.advantage.item() for batch in run.trainer.extension.pieces["policy"]) == near(
        expected
    )


@checks("adv_ewma_decay", "normalize_advantage")
@on_every_path
def test_earlier_advantages_count_with_their_decay(path):
    run = TinyRun(path, rewards=[1, 3, 6, 8], nstep=2, normalize_advantage=True, adv_ewma_decay=0.25)
    row = run.step(2)
    # The count is 0.25 x 2 + 2, the sum 0.25 x 4 + 14, and the sum of squares 0.25 x 10 + 100.
    assert (row["VFStats/AdvEwmaMean"], row["VFStats/AdvEwmaStd"]) == near((6, math.sqrt(5)))
    assert row["Opt/pg"] == near(-(7 - 6) / math.sqrt(5))


@checks("extension")
@with_each_kernel
def test_an_extensions_reward_is_the_one_that_is_learned_from(path):
    class Bonus(Extension):
        def reward(self, batch):
            return batch.reward + 3

    run = TinyRun(path, rewards=[1], extension=Bonus)
    assert run.step()["EpRewMean"] == 1
    assert mean_target(run) == near(4)


def vtrace_at_a_ratio_of_1_6(path, **settings):
    """The second update sees the first step's action at a probability of 0.8, where it was taken at 0.5."""
    run = TinyRun(path, moves=[{"chance": 0.8}], **VTRACE, **epochs(2), **settings)
    run.step()
    return run


@checks("rho_clip_ratio")
@with_each_kernel
@pytest.mark.parametrize(("cap", "rho"), [(1.25, 1.25), (2, 1.6)])
def test_rho_weighs_the_temporal_difference(cap, rho, path):
    run = vtrace_at_a_ratio_of_1_6(path, rewards=[3], rho_clip_ratio=cap)
    assert mean_target(run) == near(rho * 3)
    assert run.updates[1].logit == near(-3 * 0.2)


@checks("rho_pg_clip_ratio")
@with_each_kernel
@pytest.mark.parametrize(("cap", "rho"), [(1.25, 1.25), (2, 1.6)])
def test_rho_pg_weighs_the_policy_gradient(cap, rho, path):
    run = vtrace_at_a_ratio_of_1_6(path, rewards=[3], rho_pg_clip_ratio=cap)
    assert mean_target(run) == near(3)
    assert run.updates[1].logit == near(-rho * 3 * 0.2)
    assert run.trainer.stats()["Opt/imp_samp_clipfrac"] == (cap < 1.6)


@checks("c_clip_ratio")
@with_each_kernel
@pytest.mark.parametrize(("cap", "c"), [(1.25, 1.25), (2, 1.6)])
def test_c_weighs_the_trace(cap, c, path):
    # The second step's ratio is 0.4 or 1.6, so its rho is 0.25 either way, and its target 0.25 x 8 = 2.
    episode = {"rewards": [0, 8], "episode_steps": 2, "nstep": 2, "gamma": 0.75, "lambda_": 1}
    run = vtrace_at_a_ratio_of_1_6(path, rho_clip_ratio=0.25, c_clip_ratio=cap, **episode)
    assert mean_target(run) == near((0.75 * c * 2 + 2) / 2)
