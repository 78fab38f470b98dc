"""Training with graphs, imitated on a CPU, against eager training. That finds any frozen value."""

import re
import warnings

import pytest
import torch

from ppg_mpi import Config, Trainer
from ppg_mpi.job.summary import summary
from ppg_mpi.machine import graphs
from ppg_mpi.machine.runtime import Runtime
from ppg_mpi.training import objectives
from ppg_mpi.training.own_optimizer import OwnOptimizer
from tests.machine.imitated_graphs import Imitation
from tests.tasks import CARTPOLE, CURIOUS, fingerprint
from tests.training.test_no_waiting import RUNS

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:The CUDA graph")]

# The learning rate falls, and SOAP's bases are refreshed, within six iterations.
CHANGING = {"kernel": "torch", "lr_schedule": "linear", "lr_decay": False, "max_grad_norm": 0.5}
PLAIN = CARTPOLE | {"horizon_growth": 4}


class Eager:
    """It calls each function anew, and so freezes nothing."""

    def __init__(self, recorder):
        pass

    def call(self, name, function, inputs=(), reads=(), changes=()):
        return function(*inputs)


@pytest.fixture(autouse=True)
def imitated(monkeypatch):
    monkeypatch.setattr(graphs, "recorder_for", lambda device: Imitation())
    monkeypatch.setattr(Runtime, "on_gpu", True)


def outcome(settings, between=lambda trainer: None):
    total = 7 * settings["workers"] * settings["num_envs"] * settings["nstep"]
    rows = []
    with Trainer(Config(**settings | CHANGING | {"interacts_total": total})) as trainer:
        while trainer.interacts < total * 6 // 7:
            rows.append({name: value for name, value in trainer.step().items() if name.startswith("Opt/")})
            between(trainer)
    return fingerprint(trainer.model), rows


def eager_outcome(*arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(graphs, "Graphs", Eager)
        return outcome(*arguments)


@pytest.mark.parametrize("name", RUNS)
def test_replays_give_the_weights_and_the_logs_of_eager_training(name):
    before = Imitation.replays
    assert outcome(RUNS[name]) == eager_outcome(RUNS[name])
    assert Imitation.replays - before > 20


def freeze_a_layer(trainer):
    trainer.model.value_encoder.requires_grad_(trainer.iteration != 2)


def move_a_weight(trainer):
    trainer.model.policy_head.weight.data = 0.9 * trainer.model.policy_head.weight.data


def replace_a_layer(trainer):
    trainer.model.policy_encoder.activation = "relu"


def reload(trainer):
    trainer.load_state_dict(trainer.state_dict())


@pytest.mark.parametrize("optimizer", ["adam", "soap"])
@pytest.mark.parametrize("change", [freeze_a_layer, move_a_weight, replace_a_layer, reload])
def test_a_graph_follows_what_the_user_does_between_iterations(change, optimizer):
    settings = PLAIN | {"optimizer": optimizer}
    assert outcome(settings, change) == eager_outcome(settings, change) != outcome(settings | {"seed": 2})


def test_a_frozen_value_is_found(monkeypatch):
    monkeypatch.setattr(OwnOptimizer, "lr_tensor", lambda optimizer: optimizer.param_groups[0]["lr"])
    assert outcome(PLAIN)[0] != eager_outcome(PLAIN)[0]


def read_from_the_device(patch):
    mean = objectives.mean
    patch.setattr(objectives, "mean", lambda values, weights: mean(values, weights) * bool(weights.any()))


def fail_after_a_backward_pass(patch):
    """Only while it is recorded, as a call does that CUDA forbids there."""
    record = Imitation.record
    backward = torch.autograd.backward

    def backward_and_fail(loss, *_, **__):
        backward(loss * torch.nan)  # A recording computes nothing, so its gradients may hold anything.
        raise RuntimeError("not permitted")

    def record_and_fail(recorder, function):
        with pytest.MonkeyPatch.context() as inner:
            inner.setattr(torch.autograd, "backward", backward_and_fail)
            return record(recorder, function)

    patch.setattr(Imitation, "record", record_and_fail)


def replay_wrongly(patch):
    record = Imitation.record

    def record_wrongly(recorder, function):
        replay, results = record(recorder, function)
        return lambda: (replay(), results and results[0].mul_(1.1)), results

    patch.setattr(Imitation, "record", record_wrongly)


def replay_nothing(patch):
    """As for work on another stream, which is done once while the graph is recorded."""
    patch.setattr(Imitation, "record", lambda recorder, function: (lambda: None, function()))


def step_too_far(patch):
    record = Imitation.record

    def record_with_a_higher_rate(recorder, function):
        with pytest.MonkeyPatch.context() as inner:
            inner.setattr(OwnOptimizer, "lr_tensor", lambda optimizer: 1.1 * optimizer._lr_tensor)
            return record(recorder, function)

    patch.setattr(Imitation, "record", record_with_a_higher_rate)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (read_from_the_device, r"policy update could not be recorded \(_local_scalar_dense"),
        (fail_after_a_backward_pass, "policy update could not be recorded"),
        (replay_wrongly, "policy update differs from the eager call"),
        (replay_nothing, "policy update differs from the eager call"),
        (step_too_far, "policy step differs from the eager call"),
    ],
)
def test_a_graph_that_fails_is_given_up_with_a_warning_and_no_harm(fault, message, monkeypatch):
    expected = eager_outcome(PLAIN)
    fault(monkeypatch)
    with pytest.warns(RuntimeWarning) as caught:
        warnings.simplefilter("always")
        assert outcome(PLAIN) == expected
    assert sum(bool(re.search(message, str(one.message))) for one in caught) == 1


@pytest.mark.parametrize(
    ("settings", "line"),
    [
        (CARTPOLE, "graphs    for acting and updates"),
        (CURIOUS, "graphs    for acting, and not for updates (they call an extension's loss or augment)"),
        (CARTPOLE | {"encoder": "tests.tasks:NoisyEncoder"}, "graphs    none (the model has a NoisyEncoder"),
    ],
)
def test_the_summary_says_what_is_captured(settings, line):
    with Trainer(Config(**settings, kernel="torch")) as trainer:
        assert line in summary(trainer, {}, None)
        assert torch.tensor(trainer.step()["Opt/entropy"]).isfinite()
