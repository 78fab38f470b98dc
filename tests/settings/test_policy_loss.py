"""The terms of PPO's loss, as they are logged and as their gradients reach the optimiser.

Unless a test says otherwise, an episode is one step and the value is 0, so the advantage A is the reward. The
action was taken with probability 0.5. If it now has probability p, its ratio is p / 0.5, and the derivative
of its log-probability by its logit is 1 - p.
"""

import math
from unittest import mock

import numpy as np
import pytest
import torch
from gymnasium import spaces

from ppg_mpi import Extension
from tests.settings.tiny import VTRACE, TinyRun, checks, epochs, near, on_every_path

pytestmark = pytest.mark.slow
UNBOUNDED = spaces.Box(-np.inf, np.inf, (1,))


@on_every_path
def test_only_the_torch_path_uses_autograd(path):
    """Otherwise the tests in this folder would not reach the C code."""
    with (
        mock.patch("torch.autograd.backward", wraps=torch.autograd.backward) as backward,
        mock.patch("torch.autograd.grad", wraps=torch.autograd.grad) as grad,
    ):
        TinyRun(path, n_pi=1 if path == "fused impala" else 0).step()
    assert (backward.called or grad.called) == (path == "torch")


@checks("objective")
@on_every_path
@pytest.mark.parametrize(("objective", "pg"), [({"objective": "ppo"}, -3), (VTRACE, 3 * math.log(2))])
def test_on_fresh_data_the_objectives_have_different_losses_and_the_same_gradient(objective, pg, path):
    # PPO's loss is -A ratio, and V-trace's is -A log p.
    run = TinyRun(path, rewards=[3], **objective)
    assert run.step()["Opt/pg"] == near(pg)
    (update,) = run.updates
    assert update.logit == near(-3 * 0.5)


@checks("objective")
def test_without_an_objective_a_reward_teaches_nothing():
    class OnlyTheValue(Extension):
        def loss(self, model, batch, outputs):
            return {"value": 7 * outputs.value.mean()}

    run = TinyRun(rewards=[3], objective="none", normalize_advantage=True, extension=OnlyTheValue)
    run.step()
    (update,) = run.updates
    assert (update.logit, update.value) == near((0, 7))


@checks("clip_param")
@on_every_path
@pytest.mark.parametrize(
    ("clip_param", "advantage", "chance", "pg", "gradient", "clipfrac"),
    [
        (0.25, 1, 0.8, -1.25, 0, 1),  # A ratio of 1.6 gains no more than one of 1.25,
        (0.25, -1, 0.8, 1.6, 1.6 * 0.2, 1),  # but loses in full.
        (0.25, -1, 0.2, 0.75, 0, 1),  # A ratio of 0.4 gains no more than one of 0.75,
        (0.25, 1, 0.2, -0.4, -0.4 * 0.8, 1),  # but loses in full.
        (0.25, 1, 0.6, -1.2, -1.2 * 0.4, 0),
        (0.25, -1, 0.4, 0.8, 0.8 * 0.6, 0),
        (0, 1, 0.8, -1.6, -1.6 * 0.2, 0),
    ],
)
def test_clipping_ends_the_gain_from_a_ratio(clip_param, advantage, chance, pg, gradient, clipfrac, path):
    run = TinyRun(path, rewards=[advantage], clip_param=clip_param, moves=[{"chance": chance}], **epochs(2))
    row = run.step()
    assert (row["Opt/pg"], row["Opt/clipfrac"]) == near((pg, clipfrac))
    assert run.updates[1].logit == near(gradient)


@checks("kl_penalty")
@on_every_path
def test_the_kl_penalty_pulls_the_policy_back(path):
    run = TinyRun(path, kl_penalty=3, moves=[{"chance": 0.8}], **epochs(2))
    row = run.step()
    approxkl = 0.5 * math.log(1.6) ** 2
    assert row["Opt/approxkl"] == near(approxkl)
    assert (row["Opt/pi_kl"], row["Opt/loss_pi"]) == near((3 * approxkl, 3 * approxkl))
    assert run.updates[1].logit == near(3 * math.log(1.6) * 0.2)


@checks("entcoef")
@on_every_path
@pytest.mark.parametrize("objective", [{}, VTRACE], ids=["ppo", "vtrace"])
def test_the_entropy_bonus_lowers_the_likelier_action(objective, path):
    run = TinyRun(path, entcoef=3, moves=[{"chance": 0.8}], **epochs(2), **objective)
    row = run.step()
    entropy = -0.8 * math.log(0.8) - 0.2 * math.log(0.2)
    assert row["Opt/entropy"] == near(entropy)
    assert (row["Opt/negent"], row["Opt/loss_pi"]) == near((-3 * entropy, -3 * entropy))
    # The entropy's derivative by the logit is -p (1 - p) log(p / (1 - p)).
    assert run.updates[1].logit == near(3 * 0.8 * 0.2 * math.log(4))


@checks("entcoef_final")
@on_every_path
@pytest.mark.parametrize("objective", [{}, VTRACE], ids=["ppo", "vtrace"])
@pytest.mark.parametrize(("first", "last", "weights"), [(4, 0, [4, 3, 2, 1]), (0, 8, [0, 2, 4, 6])])
def test_the_entropy_bonus_moves_linearly_to_its_final_weight(first, last, weights, objective, path):
    settings = {"entcoef": first, "entcoef_final": last, "interacts_total": 4}
    run = TinyRun(path, action_space=UNBOUNDED, **settings, **objective)
    rows = [run.step() for _ in weights]
    assert [-update.gradients["log_std"].item() for update in run.updates] == near(weights)
    assert [-row["Opt/negent"] / row["Opt/entropy"] for row in rows] == near(weights)


@checks("log_std_fall")
@on_every_path
def test_the_noise_can_fall_only_at_an_even_pace(path):
    run = TinyRun(path, action_space=UNBOUNDED, log_std_init=-1, log_std_fall=2, interacts_total=4)
    found = []
    for learned in (-9, -9, -1.5, -9):
        run.model.log_std.data.fill_(learned)
        run.step()
        found.append(run.model.log_std.item())
    assert found == near([-1, -1.5, -1.5, -2.5])


@checks("smooth_noise_steps")
def test_the_noise_keeps_its_size_while_its_correlation_falls_to_none():
    run = TinyRun(action_space=UNBOUNDED, nstep=2000, smooth_noise_steps=4000, interacts_total=6000)
    run.step(3)
    rollouts = np.reshape(run.actions, (3, 2000))
    correlations = [np.corrcoef(noise[1:], noise[:-1])[0, 1] for noise in rollouts]
    assert correlations == pytest.approx([0.98, 0.49, 0], abs=0.05)
    assert rollouts.std(1) == pytest.approx([1, 1, 1], abs=0.2)


def test_the_learning_rate_rises_while_the_noise_is_smooth():
    run = TinyRun(action_space=UNBOUNDED, smooth_noise_steps=4, lr=1, interacts_total=5)
    run.step(5)
    assert [update.lr for update in run.updates] == near([1 / 16, 4 / 16, 9 / 16, 1, 1])


@checks("entcoef", "log_std_init")
@on_every_path
def test_the_entropy_bonus_widens_a_gaussian(path):
    run = TinyRun(path, action_space=UNBOUNDED, entcoef=3, log_std_init=-1)
    assert run.step()["Opt/entropy"] == near(0.5 * math.log(2 * math.pi * math.e) - 1)
    assert run.updates[0].gradients["log_std"].item() == near(-3)


@on_every_path
def test_a_gaussian_moves_towards_a_rewarded_action(path):
    run = TinyRun(path, action_space=UNBOUNDED, rewards=[3], log_std_init=math.log(2))
    run.step()
    z = run.actions[0].item() / 2
    (update,) = run.updates
    assert update.logit == near(-3 * z / 2)
    assert update.gradients["log_std"].item() == near(-3 * (z**2 - 1))


@checks("vfcoef")
@on_every_path
@pytest.mark.parametrize("objective", [{}, VTRACE], ids=["ppo", "vtrace"])
def test_the_value_loss_is_the_weighted_mean_squared_error(objective, path):
    run = TinyRun(path, rewards=[2, 6], nstep=2, vfcoef=3, **objective)
    run.set(value=1)
    assert run.step()["Opt/loss_vf"] == near(3 * (1**2 + 5**2) / 2)
    assert run.updates[0].value == near(3 * 2 * (-1 - 5) / 2)


@checks("clip_value")
@on_every_path
@pytest.mark.parametrize(
    ("target", "value", "error", "gradient"),
    [
        (5, 3, 3.75, 0),  # A value that rose from 1 to 3 gains no more than one of 1.25.
        (-5, -3, 5.75, 0),  # One that fell to -3 gains no more than one of 0.75.
        (5, -1, 6, -6),  # One that went the wrong way loses in full.
        (5, 1.2, 3.8, -3.8),
    ],
)
def test_clipping_ends_the_gain_from_a_change_of_the_value(target, value, error, gradient, path):
    run = TinyRun(path, rewards=[target], vfcoef=0.5, clip_value=0.25, moves=[{"value": value}], **epochs(2))
    run.set(value=1)
    assert run.step()["Opt/loss_vf"] == near(0.5 * error**2)
    assert run.updates[1].value == near(gradient)


@checks("change_coef")
@pytest.mark.parametrize("kernel", ["torch", "fused"])
def test_the_predicted_change_rises_where_the_picture_changes(kernel):
    run = TinyRun("fused impala", kernel=kernel, encoder="impala-peak", episode_steps=9, change_coef=3)
    row = run.step()
    # The last map has 16 places. The target is 1 at the blinking one and 0 elsewhere, and the prediction 0.
    variance = 1 / 16 - 1 / 16**2 + 1e-4
    assert row["Opt/change_unexplained"] == near(1 / 16 / variance)
    # The head has an output for each action, and a last one that is added to them all.
    expected = [0, 0, 3 * 2 * (-1 / 16) / variance]
    expected[run.actions[0]] = expected[2]
    assert run.updates[0].gradients["change_head.bias"].tolist() == near(expected)
