"""The fused MLP against torch. tests/training/test_updates.py checks its losses and gradients."""

import math

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from ppg_mpi import Config
from ppg_mpi.data.batch import Minibatch
from ppg_mpi.kernels import library
from ppg_mpi.models.fused import OUTPUTS, FusedMlp
from ppg_mpi.training.fused_update import FusedUpdate
from ppg_mpi.training.objectives import PPO, ValueRegression
from tests.training.made_up import make_batch, make_learner, make_model, vectors
from tests.training.test_updates import MLPS, WIDE

pytestmark = pytest.mark.skipif(bool(library.why_unavailable()), reason="needs the native library")


def model_and_batch(config, inputs=3, kind="discrete", size=3, length=5):
    model = make_model(config, vectors(inputs), kind, size)
    return model, make_batch(model, vectors(inputs), length, masked=kind == "masked")


def backward(config, model, objectives, batch, steps):
    update = FusedUpdate(make_learner(config, model, vectors(batch.obs.shape[2]), objectives))
    return update.backward(Minibatch(batch, steps, len(steps)), log=False)


@pytest.mark.parametrize("isa", library.instruction_sets())
@example(options=WIDE, inputs=270, kind="box", size=12, length=100)
@given(
    options=MLPS,
    inputs=st.integers(1, 20),
    kind=st.sampled_from(["discrete", "masked", "box", "bounded"]),
    size=st.integers(1, 18),
    length=st.sampled_from([1, 7, 100]),
)
def test_the_outputs_are_torchs(isa, options, inputs, kind, size, length):
    model, batch = model_and_batch(Config(**options), inputs, kind, size, length)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PPG_MPI_ISA", isa)
        mlp = FusedMlp(model)
    atol = 1e-5 if options == WIDE else 2e-6  # Longer sums round more.
    outputs = mlp.run(batch, OUTPUTS)
    torch.testing.assert_close(outputs[:2], model.run(batch)[:2], atol=atol, rtol=1e-5)
    wanted = torch.rand(3, length) < 0.6
    some = mlp.calls.some_values(batch.obs.where(wanted[..., None], torch.nan), wanted)
    assert some.equal(outputs.value.where(wanted, 0))


def test_the_policy_reads_only_its_columns():
    config = Config(normalize_obs=True, activation="elu")
    model, batch = model_and_batch(config, inputs=5, length=50)
    model.policy_columns, model.policy_encoder.layers[0] = torch.tensor([0, 2, 3]), torch.nn.Linear(3, 64)
    objectives, steps = [PPO(config, model, None), ValueRegression(config)], torch.arange(150)[:, None]
    gradients = backward(config, model, objectives, batch, steps).gradients
    sum(objective(batch, model.run(batch), log=False).loss for objective in objectives).backward()
    torch.testing.assert_close(list(gradients.values()), [weight.grad for weight in gradients])
    seen = FusedMlp(model).run(batch, OUTPUTS)
    torch.testing.assert_close(seen[:2], model.run(batch)[:2])
    unseen = batch.obs.index_fill(2, torch.tensor([1, 4]), torch.nan)
    hidden = FusedMlp(model).run(batch.replace(obs=unseen), OUTPUTS)
    assert torch.equal(hidden.policy, seen.policy) and hidden.value.isnan().all()
    model.policy_columns = torch.tensor([0, 2, 5])
    with pytest.raises(ValueError, match="columns of the observation"):
        FusedMlp(model)


@pytest.mark.parametrize("activation", ["tanh", "elu", "silu"])
@pytest.mark.parametrize("scale", [1e-20, 300, 1e30])
def test_activations_hold_far_from_zero(activation, scale):
    model, batch = model_and_batch(Config(activation=activation, hidden_sizes=(9,)))
    batch = batch.replace(obs=batch.obs * scale)
    torch.testing.assert_close(
        FusedMlp(model).run(batch, OUTPUTS)[:2], model.run(batch)[:2], atol=1e-5, rtol=1e-4
    )
    assert FusedMlp(model).run(batch.replace(obs=batch.obs * torch.nan), OUTPUTS).value.isnan().all()


def test_a_steps_bits_do_not_depend_on_its_batch_or_on_a_nan_before():
    model, batch = model_and_batch(Config(), length=100)
    mlp = FusedMlp(model)
    whole = mlp.run(batch, OUTPUTS)
    assert mlp.run(batch.replace(obs=batch.obs * torch.nan), OUTPUTS).value.isnan().all()
    part = mlp.run(batch.replace(obs=batch.obs[2:, 37:40]), OUTPUTS)
    assert torch.equal(part.policy, whole.policy[2:, 37:40]) and torch.equal(
        part.value, whole.value[2:, 37:40]
    )


def test_it_follows_swapped_weights_and_leaves_frozen_ones():
    config = Config()
    model, batch = model_and_batch(config)
    model.value_encoder.requires_grad_(False)
    mlp = FusedMlp(model)
    model.value_head.weight.data = 2 * model.value_head.weight.data
    torch.testing.assert_close(mlp.run(batch, OUTPUTS).value, model.run(batch).value)
    gradients = backward(config, model, [ValueRegression(config)], batch, torch.arange(4)).gradients
    assert set(gradients) == set(model.value_head.parameters())


def test_wrong_tensors_never_reach_the_c_code():
    config = Config()
    model, batch = model_and_batch(config)
    objectives = [PPO(config, model)]
    for steps in [-1], [15]:
        with pytest.raises(IndexError):
            backward(config, model, objectives, batch, torch.tensor(steps))
    for wrong in (
        {"obs": batch.obs[..., :2]},
        {"action": batch.action.int()},
        {"advantage": batch.advantage[:1]},
    ):
        with pytest.raises(ValueError, match="needs a"):
            backward(config, model, objectives, batch.replace(**wrong), torch.arange(3))
    out_of_range = batch.replace(action=batch.action + 99)
    assert math.isnan(backward(config, model, objectives, out_of_range, torch.arange(3)).loss)
