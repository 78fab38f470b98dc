"""How many steps a run collects, and how they are divided among its updates."""

import math

import pytest

from tests.settings.tiny import TinyRun, checks, epochs, near, on_every_path
from tests.tasks import Witness

pytestmark = pytest.mark.slow


@checks("workers", "num_envs", "nstep")
def test_each_worker_collects_nstep_steps_in_each_of_its_environments():
    run = TinyRun(workers=2, num_envs=3, nstep=5, extension=Witness)
    assert run.step()["Misc/InteractCount"] == len(run.actions) == 30
    shapes = {batch.worker: tuple(batch.reward.shape) for batch in run.trainer.extension.rollouts}
    assert shapes == {0: (3, 5), 1: (3, 5)}


@checks("workers", "num_envs", "nstep")
@on_every_path
@pytest.mark.parametrize("size", ["workers", "num_envs", "nstep"])
def test_the_gradient_is_the_mean_over_all_steps(size, path):
    run = TinyRun(path, rewards=[1, 2, 9], **{size: 3})
    run.step()
    assert [update.value for update in run.updates] == near([-4])


@checks("interacts_total")
@pytest.mark.parametrize(("total", "iterations"), [(1, 1), (12, 2), (13, 3)])
def test_a_run_ends_with_the_iteration_that_reaches_its_total(total, iterations):
    run = TinyRun(workers=2, nstep=3, interacts_total=total)
    for _ in range(iterations):
        assert not run.trainer.finished
        run.step()
    assert run.trainer.finished


def minibatches(path, **settings):
    """The steps of each update, among 4 environments x 4 steps that are numbered as they were taken.

    Step n pays 2^n, so the value's gradient, which is minus the mean reward, tells which were in the update.
    """
    run = TinyRun(path, rewards=[2**step for step in range(16)], num_envs=4, nstep=4, **settings)
    run.step()
    sums = [round(-update.value * 16 / settings["nminibatch"]) for update in run.updates]
    return [[step for step in range(16) if total >> step & 1] for total in sums]


@checks("nminibatch", "minibatch_unit")
@on_every_path
@pytest.mark.parametrize(
    ("nminibatch", "expected"),
    [
        (4, [[0, 4, 8, 12], [1, 5, 9, 13], [2, 6, 10, 14], [3, 7, 11, 15]]),
        (8, [[0, 4], [1, 5], [2, 6], [3, 7], [8, 12], [9, 13], [10, 14], [11, 15]]),
    ],
)
def test_minibatches_are_trajectories_or_equal_spans_of_them(nminibatch, expected, path):
    assert sorted(minibatches(path, nminibatch=nminibatch, minibatch_unit="trajectory")) == expected


@checks("minibatch_unit")
@on_every_path
def test_single_steps_are_shuffled_anew_in_each_epoch_and_each_is_used_once(path):
    found = minibatches(path, nminibatch=4, minibatch_unit="step", **epochs(2))
    first, second = found[:4], found[4:]
    for epoch in (first, second):
        assert [len(steps) for steps in epoch] == [4] * 4
        assert sorted(step for steps in epoch for step in steps) == list(range(16))
    # By chance, one shuffle in millions would keep the trajectories whole, or repeat the other epoch.
    assert any(len({step % 4 for step in steps}) > 1 for steps in first)
    assert sorted(first) != sorted(second)


@checks("n_epoch_pi", "n_epoch_vf")
@on_every_path
@pytest.mark.parametrize(
    ("n_epoch_pi", "n_epoch_vf", "expected"),
    [(3, 3, ["PV"] * 3), (1, 2, ["V", "V", "P"]), (3, 1, ["V", "P", "P", "P"]), (2, 0, ["P", "P"])],
)
def test_equal_epochs_are_joined_and_otherwise_the_values_come_first(n_epoch_pi, n_epoch_vf, expected, path):
    run = TinyRun(path, rewards=[1], n_epoch_pi=n_epoch_pi, n_epoch_vf=n_epoch_vf)
    run.step()
    trained = [("P" if update.logit else "") + ("V" if update.value else "") for update in run.updates]
    assert trained == expected


@checks("target_kl")
@on_every_path
@pytest.mark.parametrize(("target_kl", "updates"), [(0.110, 2), (0.111, 4)])
def test_the_update_whose_kl_passes_the_target_is_the_last(target_kl, updates, path):
    # From the second update on, approxkl is 0.5 log(0.8 / 0.5)^2 = 0.1105.
    run = TinyRun(path, target_kl=target_kl, moves=[{"chance": 0.8}], **epochs(4))
    assert run.step()["Opt/updates"] == len(run.updates) == updates


@checks("batch_divisor")
def test_a_divided_batch_trains_with_the_papers_rules():
    undivided = {"workers": 2, "num_envs": 4, "n_pi": 1, "n_aux_epochs": 1, "lr": 1, "aux_lr": 1}
    run = TinyRun(batch_divisor=4, kl_ewma_decay=8 / 9, **undivided)
    assert run.step()["Misc/InteractCount"] == 2
    run.step(3)
    # Four iterations, and then an auxiliary epoch over their 4 x 2 trajectories.
    assert [update.lr for update in run.updates] == near([1 / 2] * 4 + [1 / math.sqrt(2)] * 8)
    config = run.trainer.config
    assert (config.workers, config.num_envs) == (1, 2)
    assert (config.kl_ewma_decay, config.adv_ewma_decay) == near((32 / 33, 3 / 5))
