"""Stale rollouts, and the moving average as the proximal policy."""

import math

import pytest

from tests.settings.tiny import TinyRun, checks, epochs, near, on_every_path

pytestmark = pytest.mark.slow


@checks("staleness")
@pytest.mark.parametrize("staleness", [0, 1, 3])
def test_a_rollout_waits_that_many_iterations(staleness):
    run = TinyRun(rewards=[1, 2, 3, 4, 5, 6], staleness=staleness)
    for iteration in (1, 2, 3):
        row = run.step()
        assert len(run.actions) == iteration + staleness
        assert (row["VFStats/VtargMean"], row["Misc/InteractCount"]) == near((iteration, iteration))


def stale_update(path, **settings):
    """The log and the gradient for an action with advantage 1, taken at 0.5 and now at 0.8."""
    run = TinyRun(path, rewards=[1], staleness=1, watched=1, moves=[{"chance": 0.8}], **settings)
    return run.step(2), run.updates[1].logit


@checks("staleness_loss")
@on_every_path
@pytest.mark.parametrize(
    ("loss", "pg", "gradient", "approxkl"),
    [
        ("decoupled", -1.6, -1.6 * 0.2, 0),  # weighted by the ratio, and clipped around the present policy
        ("behavior", -1.2, 0, 0.5 * math.log(1.6) ** 2),  # clipped around the policy that acted
        ("proximal", -1, -0.2, 0),  # as if the present policy had acted
    ],
)
def test_the_three_losses_for_stale_data(loss, pg, gradient, approxkl, path):
    row, logit = stale_update(path, staleness_loss=loss, clip_param=0.2)
    assert (row["Opt/pg"], logit, row["Opt/approxkl"]) == near((pg, gradient, approxkl))


@checks("staleness_loss", "clip_param")
@on_every_path
def test_the_decoupled_loss_clips_around_the_iterations_first_policy(path):
    # The action was taken at 0.5. The second iteration starts at 0.6, and its first update moves to 0.9.
    moves = [{}, {"chance": 0.6}, {"chance": 0.9}]
    run = TinyRun(path, rewards=[1], staleness=1, watched=1, clip_param=0.25, moves=moves, **epochs(2))
    assert run.step(2)["Opt/pg"] == near(-1.25 * 0.6 / 0.5)
    assert run.updates[-1].logit == near(0)


@checks("imp_samp_max")
@on_every_path
@pytest.mark.parametrize(("cap", "ratio"), [(1.25, 1.25), (1.7, 1.6), (0, 1.6)])
def test_the_importance_ratio_is_capped_and_keeps_its_gradient(cap, ratio, path):
    row, logit = stale_update(path, imp_samp_max=cap)
    assert (row["Opt/pg"], logit) == near((-ratio, -ratio * 0.2))
    assert row["Opt/imp_samp_clipfrac"] == (ratio < 1.6)


@checks("kl_ewma_decay")
@on_every_path
@pytest.mark.parametrize(("updates", "share"), [(1, 1 / (1 + 0.25)), (2, (1 + 0.25) / (1 + 0.25 + 0.25**2))])
def test_the_proximal_policy_is_the_moving_average_of_the_weights(updates, share, path):
    # The first update moves the logit from 0 to log 9, where it stays. The average has `share` of that.
    run = TinyRun(path, kl_ewma_decay=0.25, kl_penalty=1, moves=[{"chance": 0.9}], **epochs(updates + 1))
    row = run.step()
    log_ratio = math.log(0.9) - math.log(9**share / (9**share + 1))
    assert run.updates[-1].logit == near(log_ratio * 0.1)
    assert row["Opt/approxkl"] == near(0.5 * log_ratio**2)


@checks("kl_ewma_decay")
@on_every_path
@pytest.mark.parametrize("n_pi", [0, 1])
def test_the_moving_average_restarts_after_an_auxiliary_phase(n_pi, path):
    run = TinyRun(path, kl_ewma_decay=0.9, n_pi=n_pi, n_aux_epochs=1, moves=[{"chance": 0.9}])
    assert (run.step(2)["Opt/approxkl"] < 1e-9) == bool(n_pi)


@checks("kl_ewma_decay")
@on_every_path
def test_separate_value_epochs_do_not_advance_the_moving_average(path):
    # The first of two value updates moves the policy to 0.8. The average is still at 0.5 after both.
    run = TinyRun(path, kl_ewma_decay=0.25, n_epoch_vf=2, moves=[{"chance": 0.8}])
    assert run.step()["Opt/approxkl"] == near(0.5 * math.log(0.8 / 0.5) ** 2)
