"""A whole IMPALA model's losses and gradients in C, against torch and autograd."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ppg_mpi import Config
from ppg_mpi.data.batch import Batch
from ppg_mpi.envs import ActionSpec, ObservationSpec
from ppg_mpi.kernels import library
from ppg_mpi.models.build import build_model, frozen_copy
from ppg_mpi.training.fused_losses import FusedLosses
from ppg_mpi.training.objectives import PPO, Distillation, ValueRegression
from tests.kernels.encoders import noise
from tests.kernels.test_mlp import assert_as_autograd, perturbed

pytestmark = pytest.mark.skipif(bool(library.why_unavailable()), reason="needs the native library")

SHAPE, SMALL = (9, 6, 3), {"chans": (5,), "blocks": (1,), "outsize": 11}
RUNTIME = SimpleNamespace(fused_mlp=None, fuses_frames=True, micro_batch=256)


def model_and_batch(config, kind="discrete", length=4):
    torch.manual_seed(length)
    spec = ActionSpec("box" if kind == "box" else "discrete", (5,))
    model = perturbed(build_model(config, ObservationSpec("image", SHAPE, "uint8"), spec))
    mask = (torch.rand(3, length, 5) < 0.6).index_fill(2, torch.tensor(0), True) if kind == "masked" else None
    batch = Batch(noise(3 * length, SHAPE).unflatten(0, (3, -1)), mask=mask, worker=0)
    with torch.no_grad():
        old, value, *_ = perturbed(frozen_copy(model)).run(batch)
    action, (target, advantage) = (
        model.distribution.sample(old, torch.randn(3, length, 5)),
        torch.randn(2, 3, length),
    )
    played = {"action": action, "log_prob": model.distribution.log_prob(old, action), "value": value}
    return model, batch.replace(**played, old_policy=old, target=target, advantage=advantage)


@pytest.mark.parametrize("isa", library.instruction_sets())
@settings(max_examples=40)
@given(
    arch=st.sampled_from(["dual", "shared", "detach"]),
    encoder=st.sampled_from(["impala", "impala-gap", "impala-peak"]),
    kind=st.sampled_from(["discrete", "masked", "box"]),
    length=st.sampled_from([1, 7, 70]),
    losses=st.sampled_from(["policy", "value", "policy value", "ewma policy value", "distil"]),
)
def test_terms_and_gradients_are_autograds(isa, arch, encoder, kind, length, losses):
    config = Config(**SMALL, arch=arch, encoder=encoder, beta_clone=3, vf_true_weight=0.4)
    model, batch = model_and_batch(config, kind, length)
    ewma = perturbed(frozen_copy(model)) if "ewma" in losses else None
    kinds = {
        "policy": PPO(config, model, ewma),
        "value": ValueRegression(config),
        "distil": Distillation(config, model),
    }
    objectives = [objective for name, objective in kinds.items() if name in losses]
    steps = torch.randperm(3 * length)[: 2 * length + 1, None]
    places = {weight: torch.full_like(weight, torch.nan) for weight in model.policy_encoder.parameters()}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PPG_MPI_ISA", isa)
        fused = FusedLosses.covering(objectives, config, RUNTIME, model, places)
        if (kind, losses) == ("box", "distil"):
            assert fused is None
            return
        terms = fused.backward(batch, steps, log=True)
    assert all(fused.gradients.get(weight, place) is place for weight, place in places.items())
    assert_as_autograd(terms, fused.gradients, model, objectives, batch.take(steps))


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.policy_encoder.register_forward_hook(lambda *_: None),
        lambda model: model.policy_encoder.dense.weight.register_hook(lambda grad: grad),
        lambda model: setattr(model, "value_encoder", model.policy_encoder),
        lambda model: setattr(model.value_encoder, "kernel", "torch"),
        lambda model: setattr(model.value_encoder, "dense", torch.nn.Linear(3, 11)),
        lambda model: setattr(model, "aux_value_head", torch.nn.Linear(10, 1)),
        lambda model: model.to(memory_format=torch.channels_last),
        lambda model: model.double(),
    ],
)
def test_a_changed_model_is_left_to_autograd(change):
    config = Config(**SMALL)
    model, _ = model_and_batch(config)
    assert FusedLosses.covering([ValueRegression(config)], config, RUNTIME, model, {})
    change(model)
    assert FusedLosses.covering([ValueRegression(config)], config, RUNTIME, model, {}) is None
