"""When the auxiliary phase runs, on which steps, and what it minimises."""

from collections import Counter

import pytest

from tests.settings.tiny import PATHS, TinyRun, checks, near, on_every_path
from tests.tasks import CARTPOLE, Witness, rows, train_fn

pytestmark = pytest.mark.slow


@checks("n_pi", "n_aux_epochs")
@pytest.mark.parametrize(
    ("n_pi", "n_aux_epochs", "expected"),
    [(2, 1, "PPaaPPaaPP"), (2, 2, "PPaaaaPPaaaaPP"), (3, 1, "PPPaaaPPP"), (0, 1, "PPPPPP"), (2, 0, "PPPPPP")],
)
def test_it_follows_every_n_pi_iterations_but_the_last(n_pi, n_aux_epochs, expected):
    """P is a policy update, and a is an auxiliary one, of which an epoch has one for each iteration."""
    run = TinyRun(rewards=[1], n_pi=n_pi, n_aux_epochs=n_aux_epochs, interacts_total=6)
    run.step(6)
    assert "".join("a" if update.aux_value else "P" for update in run.updates) == expected


@checks("n_pi")
@on_every_path
def test_an_epoch_has_each_target_of_the_last_n_pi_iterations_once(path):
    run = TinyRun(path, rewards=[1, 2, 3, 4, 5, 6], n_pi=3, n_aux_epochs=1)
    run.step(6)
    assert sorted(-update.aux_value for update in run.updates[-3:]) == near([4, 5, 6])


def auxiliary_minibatches(**settings):
    """Of one epoch over 4 trajectories of 4 steps. A step is known by its target, from 1 to 16."""
    sizes = {"num_envs": 2, "nstep": 4, "n_pi": 2, "n_aux_epochs": 1}
    run = TinyRun(rewards=range(1, 17), extension=Witness, **sizes, **settings)
    run.step(2)
    return [batch.target.flatten().tolist() for batch in run.trainer.extension.pieces["auxiliary"]]


@checks("aux_mbsize")
@pytest.mark.parametrize(("mbsize", "steps"), [(1, [4] * 4), (2, [8, 8]), (3, [12, 4]), (1 / 2, [2] * 8)])
def test_a_minibatch_has_that_many_trajectories(mbsize, steps):
    minibatches = auxiliary_minibatches(aux_mbsize=mbsize)
    assert [len(targets) for targets in minibatches] == steps
    assert Counter(target for targets in minibatches for target in targets) == Counter(range(1, 17))


@checks("aux_fraction")
def test_a_fraction_keeps_the_updates_and_uses_that_share_of_each():
    whole = auxiliary_minibatches(aux_mbsize=2)
    parts = auxiliary_minibatches(aux_mbsize=2, aux_fraction=0.25)
    assert [len(set(part)) for part in parts] == [2, 2]
    assert all(set(part) < set(targets) for part, targets in zip(parts, whole, strict=True))


@checks("aux_fraction")
@on_every_path
def test_the_loss_is_the_mean_over_the_fraction(path):
    run = TinyRun(path, rewards=[1, 10, 100, 1000], nstep=4, n_pi=1, n_aux_epochs=1, aux_fraction=0.25)
    run.step()
    assert round(-run.updates[1].aux_value, 2) in (1, 10, 100, 1000)


@checks("beta_clone")
@on_every_path
def test_cloning_pulls_the_policy_back_to_where_the_phase_found_it(path):
    # The policy update moves the action from 0.5 to 0.6, and the first auxiliary update on to 0.8.
    run = TinyRun(path, n_pi=1, n_aux_epochs=2, beta_clone=3, moves=[{"chance": 0.6}, {"chance": 0.8}])
    run.step()
    # The derivative of KL(old || current) by a logit is the current probability less the old one.
    assert [update.logit for update in run.updates[1:]] == near([0, 3 * (0.8 - 0.6)])


@checks("vf_true_weight")
@on_every_path
def test_only_the_value_heads_error_is_weighted(path):
    run = TinyRun(path, rewards=[5], n_pi=1, n_aux_epochs=1, vf_true_weight=3, vfcoef=7)
    run.set(value=1, aux_value=3)
    run.step()
    assert (run.updates[1].value, run.updates[1].aux_value) == near((3 * (1 - 5), 3 - 5))


@checks("beta_clone", "vf_true_weight")
def test_the_log_has_each_term_with_and_without_its_weight(tmp_path):
    train_fn(**CARTPOLE | PATHS["torch"], beta_clone=3, vf_true_weight=5, log_dir=tmp_path)
    row = rows(tmp_path, "aux_phase")[-1]
    terms = ("pol_distance", "vf_aux", "vf_true")
    assert [float(row[f"scaled/{term}"]) / float(row[f"unscaled/{term}"]) for term in terms] == near(
        [3, 1, 5]
    )
