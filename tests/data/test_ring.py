"""The ring of rollouts, as a run uses it."""

import copy

import numpy as np
import pytest
import torch

from ppg_mpi import Config, Trainer
from ppg_mpi.machine.memory import MemoryPlan
from ppg_mpi.training import assembly
from tests.tasks import CARTPOLE, PROCGEN, fingerprint, trained

pytestmark = pytest.mark.slow

WITH_A_PHASE = CARTPOLE | {"extension": "tests.lessons:Copier", "env_kwargs": {"max_episode_steps": 5}}


def test_each_field_is_allocated_once_and_only_kept_fields_have_slots_for_old_rollouts():
    with Trainer(Config(**CARTPOLE | {"n_pi": 3, "staleness": 1})) as trainer:
        trainer.step()
        places = {name: field.data_ptr() for name, field in trainer.ring._fields.items()}
        for _ in range(6):
            trainer.step()
        fields = trainer.ring._fields
    assert {name: field.data_ptr() for name, field in fields.items()} == places
    assert fields["obs"].shape == (4, 8, 8, 4) and fields["reward"].shape == (2, 8, 8)


@pytest.mark.parametrize("settings", [CARTPOLE | {"staleness": 2, "n_pi": 3}, WITH_A_PHASE])
def test_the_next_iteration_leaves_a_snapshot_alone(settings):
    def tensors(state):
        rollouts = state["workers"][1]["rollouts"]
        saved = [*rollouts["waiting"], *rollouts["kept"]]
        return [{name: one for name, one in own.items() if torch.is_tensor(one)} for own in saved]

    compared = 0
    with Trainer(Config(**settings | {"interacts_total": 1000})) as trainer:
        for _ in range(8):
            snapshot = tensors(trainer.state_dict(borrowed=True))
            before = copy.deepcopy(snapshot)
            trainer.step()
            torch.testing.assert_close(snapshot, before, rtol=0, atol=0)
            compared += len(snapshot)
    assert compared


def test_a_snapshot_that_is_not_borrowed_lasts():
    settings = CARTPOLE | {"staleness": 1}
    with Trainer(Config(**settings)) as trainer:
        trainer.step()
        snapshot = trainer.state_dict()
        for _ in range(3):
            trainer.step()
        trainer.load_state_dict(snapshot)
        while not trainer.finished:
            trainer.step()
    assert fingerprint(trainer.model) == fingerprint(trained(settings).model)


def test_a_run_that_outgrows_its_planned_length_keeps_every_rollout():
    settings = CARTPOLE | {"n_pi": 5}
    short = Trainer(Config(**settings | {"interacts_total": 1}))
    while short.iteration < 11:
        short.step()
    assert fingerprint(short.model) == fingerprint(trained(settings | {"interacts_total": 11 * 64}).model)


@pytest.mark.parametrize("settings", [PROCGEN | {"staleness": 1}, WITH_A_PHASE])
def test_old_observations_may_lie_apart_from_the_ring_as_they_do_beside_a_small_gpu(
    settings, monkeypatch, tmp_path
):
    expected = fingerprint(trained(settings).model)
    monkeypatch.setattr(assembly, "plan_memory", lambda *_: MemoryPlan("host", 0, 0))
    with Trainer(Config(**settings)) as first:
        for _ in range(3):
            first.step()
        first.save(tmp_path / "run")
        assert (
            len(first.ring._fields["obs"]) == first.config.staleness + 1 < len(first.ring._fields["host_obs"])
        )
    with Trainer(Config(**settings)) as second:
        second.resume(tmp_path / "run")
        while not second.finished:
            second.step()
    assert fingerprint(second.model) == expected


@pytest.mark.parametrize("length", [1, 4, 8])
def test_spans_hold_the_steps_of_their_rollouts_and_what_those_led_to(length):
    with Trainer(Config(**WITH_A_PHASE)) as trainer:
        trainer.step()
        ring = trainer.ring
        whole = ring.batch_of(0, 1)
        places = np.array([[0, env, start] for env in (3, 0) for start in range(0, 8, length)])
        spans, real = ring.spans(1, places, length, with_next=True)
    assert whole.done.any() and real.all()
    for name in "obs", "next_obs", "action", "done":
        assert getattr(spans, name).flatten(0, 1).equal(getattr(whole, name)[[3, 0]].flatten(0, 1))
