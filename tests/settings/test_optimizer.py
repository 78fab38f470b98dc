"""The optimiser's steps, and its learning rate over a run.

At the default vfcoef, the gradient of either value is V - target, and here the target is the reward.
"""

import math

import pytest

from tests.settings.tiny import TinyRun, checks, epochs, near, on_every_path

pytestmark = pytest.mark.slow
AUXILIARY = {"n_pi": 1, "n_aux_epochs": 1}
# With gradients of -1 and then -2 and a decay of 0.25, Adam's corrected means give them weights of 1 to 4.
SECOND_STEPS = [
    (0.25, 0, (0.2 * 1 + 0.8 * 2) / 2),
    (0, 0.25, 2 / math.sqrt(0.2 * 1**2 + 0.8 * 2**2)),
]


@checks("lr", "aux_lr")
@on_every_path
def test_adams_first_step_is_the_learning_rate(path):
    run = TinyRun(path, rewards=[5], optimizer="adam", lr=0.1, aux_lr=0.3, **AUXILIARY)
    run.step()
    # Both phases train the value, and only the auxiliary phase trains the other.
    assert (run.value, run.aux_value) == near((0.1 + 0.3, 0.3))


@checks("beta1", "beta2")
@on_every_path
@pytest.mark.parametrize(("beta1", "beta2", "second_step"), SECOND_STEPS)
def test_adams_second_step_follows_the_betas(beta1, beta2, second_step, path):
    run = TinyRun(path, rewards=[1, 2.1], optimizer="adam", lr=0.1, beta1=beta1, beta2=beta2)
    run.step(2)
    assert run.value == near(0.1 + 0.1 * second_step)


@checks("aux_beta1", "aux_beta2")
@on_every_path
@pytest.mark.parametrize(("beta1", "beta2", "second_step"), SECOND_STEPS)
def test_the_auxiliary_adam_has_its_own_betas_and_is_kept_across_phases(beta1, beta2, second_step, path):
    adam = {"optimizer": "adam", "aux_lr": 0.1, "aux_beta1": beta1, "aux_beta2": beta2}
    run = TinyRun(path, rewards=[1, 2.1], **adam, **AUXILIARY)
    run.step(2)
    assert run.aux_value == near(0.1 + 0.1 * second_step)


@checks("adam_eps")
@on_every_path
def test_epsilon_is_added_to_the_gradients_size_in_both_phases(path):
    run = TinyRun(
        path, rewards=[2], optimizer="adam", adam_eps=3, lr=1, aux_lr=1, vf_true_weight=0, **AUXILIARY
    )
    run.step()
    assert (run.value, run.aux_value) == near((2 / (2 + 3), 2 / (2 + 3)))


@checks("weight_decay")
@on_every_path
@pytest.mark.parametrize("optimizer", ["adam", "soap", "sgd", "adamw"])
def test_weight_decay_shrinks_the_matrices_that_an_update_trains(optimizer, path):
    run = TinyRun(path, optimizer=optimizer, lr=0.1, weight_decay=2, n_epoch_pi=2, n_epoch_vf=1)
    heads = run.model.policy_head, run.model.value_head, run.model.aux_value_head
    for head in heads:
        head.weight.data.fill_(1)
    run.model.policy_head.bias.data.fill_(1)
    run.step()  # The features and the reward are zero, and so is every gradient.
    assert [head.weight.mean().item() for head in heads] == near([0.8**2, 0.8, 1])
    assert run.model.policy_head.bias.tolist() == [1, 1]


@checks("optimizer")
@on_every_path
@pytest.mark.parametrize(
    ("optimizer", "step"),
    [("sgd", 5), ("RMSprop", 1 / math.sqrt(1 - 0.99)), ("soap", 1 / 10)],  # SOAP warms up over 10 updates.
)
def test_each_optimiser_takes_its_own_first_step(optimizer, step, path):
    run = TinyRun(path, rewards=[5], optimizer=optimizer, lr=0.1)
    run.step()
    assert run.value == near(0.1 * step)


@checks("beta1", "beta2", "adam_eps")
@pytest.mark.parametrize(("beta1", "beta2", "second_step"), SECOND_STEPS)
def test_soap_reads_adams_settings(beta1, beta2, second_step):
    # A bias gets plain Adam, at 0.1 and then 0.2 of the learning rate.
    run = TinyRun(rewards=[1, 2.1], optimizer="soap", lr=1, beta1=beta1, beta2=beta2)
    run.step(2)
    assert run.value == near(0.1 + 0.2 * second_step)
    run = TinyRun(rewards=[2], optimizer="soap", lr=1, adam_eps=3)
    run.step()
    assert run.value == near(0.1 * 2 / (2 + 3))


# The logits' gradients are -2 and 2, and the value's is -1, so the norm is 3.
NORM_OF_3 = {"rewards": [4], "vfcoef": 1 / 8}


@checks("max_grad_norm")
@on_every_path
@pytest.mark.parametrize(("limit", "factor", "aux_factor"), [(0.6, 0.2, 0.12), (4, 1, 0.8), (6, 1, 1)])
def test_a_larger_gradient_is_scaled_to_the_norm_in_both_phases(limit, factor, aux_factor, path):
    # The auxiliary phase's gradients are -3 and -4, with a norm of 5.
    run = TinyRun(path, max_grad_norm=limit, vf_true_weight=0.75, **NORM_OF_3, **AUXILIARY)
    run.step()
    policy, auxiliary = run.updates
    assert (policy.logit, policy.value) == near((-2 * factor, -1 * factor))
    assert (auxiliary.value, auxiliary.aux_value) == near((-3 * aux_factor, -4 * aux_factor))


@checks("max_grad_norm")
@on_every_path
@pytest.mark.parametrize(("limit", "gradient"), [(0.6, 0.2), (4, 1)])
def test_adam_steps_with_the_clipped_gradient(limit, gradient, path):
    # Only through its epsilon does Adam's first step show the gradient's size.
    run = TinyRun(path, max_grad_norm=limit, optimizer="adam", adam_eps=1, lr=1, **NORM_OF_3)
    run.step()
    assert run.value == near(gradient / (gradient + 1))


@checks("lr_decay", "lr_schedule", "lr_halved_at")
@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        ({}, [1, 1, 1, 1, 1]),
        ({"lr_decay": True}, [1, 0.8, 0.6, 0.4, 0.2]),
        ({"lr_schedule": "linear"}, [1, 0.8, 0.6, 0.4, 0.2]),
        ({"lr_schedule": "trapezoid"}, [1, 1, 1, 0.8, 0.4]),
        ({"lr_decay": True, "lr_schedule": "constant"}, [1, 1, 1, 1, 1]),
        ({"lr_decay": True, "lr_schedule": "tests.tasks:halving"}, [1, 0.9, 0.8, 0.7, 0.6]),
        ({"lr_halved_at": 8}, [1, 2 / 3, 1 / 2, 2 / 5, 1 / 3]),
        ({"lr_halved_at": 4, "lr_schedule": "trapezoid"}, [1, 1 / 2, 1 / 3, 0.8 / 4, 0.4 / 5]),
    ],
    ids=str,
)
def test_both_phases_follow_the_schedule(schedule, factors):
    # Five iterations of 4 steps. Each but the last is followed by one auxiliary update.
    run = TinyRun(workers=2, nstep=2, interacts_total=20, lr=1, aux_lr=3, **AUXILIARY, **schedule)
    run.step(5)
    rates = [update.lr for update in run.updates]
    assert rates[0::2] == near(factors)
    # The auxiliary phase counts the iteration before it as done.
    assert rates[1::2] == near([3 * factor for factor in factors[1:]])


@checks("lr_halved_at")
@on_every_path
def test_adams_steps_shrink_with_the_schedule(path):
    # Without momentum, each of Adam's steps is the learning rate.
    run = TinyRun(path, rewards=[5], optimizer="adam", beta1=0, beta2=0, lr=0.6, lr_halved_at=1)
    run.step(3)
    assert run.value == near(0.6 + 0.3 + 0.2)


@checks("desired_kl", "lr_schedule")
@on_every_path
@pytest.mark.parametrize(
    ("desired_kl", "rates"),
    [
        (0.11, [9e-3, 6e-3, 4e-3]),
        (0.12, [9e-3, 9e-3, 9e-3]),
        (0.44, [4e-3, 4e-3, 4e-3]),
        (0.45, [4e-3, 6e-3, 9e-3]),
        (0.45, [6e-3, 9e-3, 1e-2]),
        (0.11, [1.8e-5, 1.2e-5, 1e-5]),
    ],
)
def test_the_adaptive_learning_rate_follows_the_kl_before_each_step(desired_kl, rates, path):
    # After the first update, the KL from (0.5, 0.5) to (0.8, 0.2) is log 1.25 = 0.223.
    adaptive = {"lr_schedule": "adaptive", "desired_kl": desired_kl, "lr": rates[0], "aux_lr": 0.5}
    run = TinyRun(path, moves=[{"chance": 0.8}], **adaptive, **epochs(3), **AUXILIARY)
    row = run.step()
    assert (row["Opt/kl"], row["Opt/lr"] / rates[-1]) == near((math.log(1.25), 1))
    run.step()
    # The auxiliary phase keeps its own learning rate, and the next iteration starts where this one ended.
    assert [update.lr for update in run.updates[:5]] == pytest.approx([*rates, 0.5, rates[-1]], rel=1e-5)


@checks("desired_kl")
@on_every_path
def test_on_stale_data_the_kl_is_from_the_iterations_first_policy(path):
    # The rollout was collected at 0.5. The second iteration starts at 0.8, and moves to 0.6.
    moves = [{}, {"chance": 0.8}, {"chance": 0.6}]
    run = TinyRun(path, lr_schedule="adaptive", staleness=1, moves=moves, **epochs(2))
    assert run.step(2)["Opt/kl"] == near(0.8 * math.log(0.8 / 0.6) + 0.2 * math.log(0.2 / 0.4))


def test_the_adaptive_learning_rate_cannot_be_halved():
    with pytest.raises(ValueError, match="lr_halved_at"):
        TinyRun(lr_schedule="adaptive", lr_halved_at=64, **epochs(2))
