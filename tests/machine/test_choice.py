"""Which kernels a run gets, and the reasons that its summary gives."""

import pytest
import torch

from ppg_mpi import Config, Trainer
from ppg_mpi.config.presets import PRESETS
from ppg_mpi.errors import InputError
from ppg_mpi.job.summary import summary
from ppg_mpi.kernels import library
from ppg_mpi.machine import runtime as runtime_module
from ppg_mpi.training.fused_update import FusedUpdate
from tests.tasks import CARTPOLE, PROCGEN
from tests.training.made_up import FRAMES, SMALL_IMPALA, make_model, make_runtime, vectors

pytestmark = pytest.mark.skipif(bool(library.why_unavailable()), reason="needs the native library")

SHORT = {"num_envs": 2, "nstep": 4, "nminibatch": 1, "micro_batch": 3, "seed": 0, "device": "cpu"}


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["ppg", "ppo-ewma", "benchmark", "rapid", "control"])
def test_these_presets_update_without_autograd_however_large_the_minibatch(preset, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "backward", None)
    with Trainer(Config(**PRESETS[preset] | SHORT | {"n_pi": 1, "workers": 1})) as trainer:
        assert "\nupdate    fused\n" in summary(trainer, {}, None)
        assert trainer.step()["Opt/entropy"] > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "line"),
    [
        (PROCGEN | {"kernel": "torch"}, "update    autograd (kernel=torch was asked for)"),
        (PROCGEN | {"recurrent": "gru"}, "update    autograd (the fused model does not support recurrent"),
        (PROCGEN | {"recurrent": "gru"}, "recurrent fused"),
        (PROCGEN | {"extension": "tests.tasks:Witness"}, "update    autograd (an extension's loss"),
        (CARTPOLE | {"objective": "vtrace"}, "only PPO's loss); in the auxiliary phase, fused"),
        (CARTPOLE | {"env_name": "Pendulum-v1"}, "update    fused; in the auxiliary phase, autograd (the"),
    ],
)
def test_the_summary_gives_the_reason(settings, line):
    with Trainer(Config(**settings)) as trainer:
        assert line in summary(trainer, {}, None)


@pytest.mark.slow
def test_it_is_chosen_once_and_again_only_when_the_model_is_changed(monkeypatch):
    choices = []
    fused_passes = []
    choose = runtime_module.choose_kernels
    backward = FusedUpdate.backward
    monkeypatch.setattr(
        runtime_module, "choose_kernels", lambda *args, **more: choices.append(0) or choose(*args, **more)
    )
    monkeypatch.setattr(FusedUpdate, "backward", lambda *args: fused_passes.append(0) or backward(*args))

    def two_steps(trainer):
        fused_passes.clear()
        trainer.step(), trainer.step()
        return len(choices), bool(fused_passes)

    with Trainer(Config(**PROCGEN)) as trainer:
        assert two_steps(trainer) == (1, True)
        hook = trainer.model.policy_encoder.dense.register_forward_hook(lambda *_: None)
        assert two_steps(trainer) == (2, False)
        hook.remove()
        assert two_steps(trainer) == (3, True)


EITHER = [
    lambda model: model.policy_head.register_forward_hook(lambda *_: None),
    lambda model: model.policy_encoder.register_forward_hook(lambda *_: None),
    lambda model: model.policy_head.weight.register_hook(lambda grad: grad),
    lambda model: setattr(model, "value_encoder", model.policy_encoder),
    lambda model: setattr(model, "value_head", torch.nn.Linear(model.value_head.in_features, 1, bias=False)),
    lambda model: setattr(model, "aux_value_head", torch.nn.Linear(10, 1)),
    lambda model: torch.nn.utils.parametrizations.weight_norm(model.policy_head),
    lambda model: model.double(),
]
OF_MLPS = [
    lambda model: model.policy_encoder.layers.append(torch.nn.Dropout()),
    lambda model: setattr(model.value_encoder, "activation", "relu"),
]
OF_IMPALAS = [
    lambda model: setattr(model.value_encoder, "dense", torch.nn.Linear(3, 11)),
    lambda model: model.to(memory_format=torch.channels_last),
]


@pytest.mark.parametrize(
    ("spec", "change"),
    [(vectors(3), change) for change in EITHER + OF_MLPS]
    + [(FRAMES, change) for change in EITHER + OF_IMPALAS],
)
def test_a_changed_model_is_left_to_torch(spec, change):
    config = Config(**SMALL_IMPALA)
    model = make_model(config, spec)
    runtime = make_runtime(config, model, spec)
    assert runtime.kernels.acting.fused and runtime.kernels.policy_update.fused
    change(model)
    runtime.follow_model()
    assert not (runtime.kernels.acting.fused or runtime.kernels.policy_update.fused)


def test_a_kernel_that_was_asked_for_is_not_given_up_in_silence():
    config = Config(kernel="fused")
    model = make_model(config, vectors(3))
    runtime = make_runtime(config, model, vectors(3))
    EITHER[0](model)
    with pytest.raises(InputError, match="kernel=fused cannot be used: there are hooks on a layer"):
        runtime.follow_model()


def test_vtrace_without_a_kernel_does_not_excuse_a_model_without_one():
    config = Config(kernel="fused", objective="vtrace", recurrent="gru")
    make_runtime(config, make_model(config, vectors(3)), vectors(3))
    with pytest.raises(InputError, match="does not support recurrent"):
        make_runtime(config, make_model(config, vectors(3), "box"), vectors(3))


def test_a_recurrent_core_leaves_its_kernel_for_a_hook_or_autocast():
    config = Config(recurrent="gru", recurrent_size=4, arch="shared")
    model = make_model(config, vectors(3))
    runtime = make_runtime(config, model, vectors(3))
    features = torch.randn(2, 5, 64)
    expected, _ = model.policy_core(features, torch.zeros(2, 4), None)
    with torch.autocast("cpu"):
        found, _ = model.policy_core(features, torch.zeros(2, 4), None)
    torch.testing.assert_close(found.float(), expected, atol=0.03, rtol=0)

    calls = []
    model.policy_core.cell.register_forward_hook(lambda *_: calls.append(0))
    runtime.follow_model()
    model.policy_core(features, torch.zeros(2, 4), None)
    assert len(calls) == 5
