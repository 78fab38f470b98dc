"""The fused MLP and its losses, against torch and autograd."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from ppg_mpi import Config
from ppg_mpi.data.batch import Batch
from ppg_mpi.envs import ActionSpec, ObservationSpec
from ppg_mpi.kernels import library
from ppg_mpi.models.build import build_model, frozen_copy
from ppg_mpi.models.fused import OUTPUTS, FusedMlp
from ppg_mpi.training.fused_losses import FusedLosses
from ppg_mpi.training.objectives import PPO, ValueRegression

pytestmark = pytest.mark.skipif(bool(library.why_unavailable()), reason="needs the native library")

MODELS = st.fixed_dictionaries(
    {
        "hidden_sizes": st.lists(st.integers(1, 40), min_size=1, max_size=3),
        "activation": st.sampled_from(["tanh", "relu", "elu", "silu"]),
        "arch": st.sampled_from(["dual", "shared", "detach"]),
        "normalize_obs": st.booleans(),
        "clip_param": st.sampled_from([0, 0.2]),
        "clip_value": st.sampled_from([None, 0.3]),
        "imp_samp_max": st.sampled_from([0, 1.3]),
        "entcoef": st.sampled_from([0, 0.3]),
        "kl_penalty": st.sampled_from([0, 0.7]),
    }
)
WIDE = {"hidden_sizes": [70, 301, 270], "activation": "elu"}  # Its weights are copied for the backward pass.


def assert_as_autograd(terms, gradients, model, objectives, batch):
    found = {name: gradients.get(weight) for name, weight in model.named_parameters()}
    plain = [objective(batch, model.run(batch), log=True) for objective in objectives]
    (loss := sum(one.loss for one in plain)).backward()
    logged = {name: term for one in plain for name, term in one.logged.items()}
    assert list(terms.logged) == list(logged)
    torch.testing.assert_close((terms.loss, terms.logged), (loss, logged), atol=2e-5, rtol=1e-4)
    expected = {name: weight.grad for name, weight in model.named_parameters()}
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-4)


def perturbed(model):
    with torch.no_grad():
        for tensor in model.state_dict().values():
            tensor.add_(0.2 * torch.rand_like(tensor) - 0.1)
    return model


def model_and_batch(config, inputs=3, kind="discrete", size=3, length=5):
    torch.manual_seed(inputs + size)
    bounds = {"low": (1.0,) * size, "high": tuple(range(2, 2 + size))} if kind == "box" and inputs % 2 else {}
    spec = ActionSpec("box" if kind == "box" else "discrete", (size,), **bounds)
    model = perturbed(build_model(config, ObservationSpec("vector", (inputs,), "float32"), spec))
    mask = (
        (torch.rand(3, length, size) < 0.6).index_fill(2, torch.tensor(0), True) if kind == "masked" else None
    )
    batch = Batch(torch.randn(3, length, inputs), mask=mask, worker=0)
    with torch.no_grad():
        policy, value, *_ = model.run(batch)
    action = model.distribution.sample(policy, torch.randn(3, length, size))
    log_prob, noise = model.distribution.log_prob(policy, action), 0.4 * torch.randn(5, 3, length)
    fields = {"log_prob": log_prob, "proximal": log_prob, "value": value, "target": value, "advantage": 0}
    return model, batch.replace(
        action=action, **{name: base + more for (name, base), more in zip(fields.items(), noise, strict=True)}
    )


@pytest.mark.parametrize("isa", library.instruction_sets())
@settings(max_examples=60)
@example(options=WIDE, inputs=270, kind="box", size=12, length=100, losses="policy value")
@given(
    options=MODELS,
    inputs=st.integers(1, 20),
    kind=st.sampled_from(["discrete", "masked", "box"]),
    size=st.integers(1, 18),
    length=st.sampled_from([1, 7, 100]),
    losses=st.sampled_from(["policy", "value", "policy value", "ewma policy value"]),
)
def test_outputs_terms_and_gradients_are_torchs(isa, options, inputs, kind, size, length, losses):
    config = Config(**options)
    model, batch = model_and_batch(config, inputs, kind, size, length)
    objectives = [PPO(config, model, None)] * ("policy" in losses) + [ValueRegression(config)] * (
        "value" in losses
    )
    if "ewma" in losses:
        objectives[0].ewma = perturbed(frozen_copy(model))
    steps = torch.randperm(3 * length)[: 2 * length + 1, None]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PPG_MPI_ISA", isa)
        mlp = FusedMlp(model)
        fused = FusedLosses(config, objectives, mlp)
        terms = fused.backward(batch, steps, log=True)
    atol = 1e-5 if options == WIDE else 2e-6  # Longer sums round more.
    torch.testing.assert_close(mlp.run(batch, OUTPUTS)[:2], model.run(batch)[:2], atol=atol, rtol=1e-5)
    assert_as_autograd(terms, fused.gradients, model, objectives, batch.take(steps))


@pytest.mark.parametrize("kind", ["discrete", "masked", "box"])
def test_the_exact_kl_is_the_distributions(kind):
    config = Config()
    model, batch = model_and_batch(config, kind=kind, size=5, length=50)
    now, old = (one.run(batch).policy.detach() for one in (model, perturbed(frozen_copy(model))))
    losses, steps = (
        FusedLosses(config, [PPO(config, model, None)], FusedMlp(model)),
        torch.randperm(150)[:139],
    )
    for policy in old, now:
        kl = losses.backward(batch.replace(old_policy=policy), steps, log=True).logged["Opt/kl"]
        assert kl == pytest.approx(
            float(model.distribution.kl(policy, now).flatten()[steps].mean()), 1e-4, 1e-7
        )


def test_the_policy_reads_only_its_columns():
    config = Config(normalize_obs=True, activation="elu")
    model, batch = model_and_batch(config, inputs=5, length=50)
    model.policy_columns, model.policy_encoder.layers[0] = torch.tensor([0, 2, 3]), torch.nn.Linear(3, 64)
    objectives, steps = [PPO(config, model, None), ValueRegression(config)], torch.arange(150)[:, None]
    fused = FusedLosses(config, objectives, FusedMlp(model))
    fused.backward(batch, steps, log=False)
    sum(objective(batch, model.run(batch), log=False).loss for objective in objectives).backward()
    torch.testing.assert_close(list(fused.gradients.values()), [weight.grad for weight in fused.gradients])
    seen = fused.fused.run(batch, OUTPUTS)
    torch.testing.assert_close(seen[:2], model.run(batch)[:2])
    hidden = fused.fused.run(
        batch.replace(obs=batch.obs.index_fill(2, torch.tensor([1, 4]), torch.nan)), OUTPUTS
    )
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
    fused = FusedLosses(config, [ValueRegression(config)], mlp)
    fused.backward(batch, torch.arange(4), log=False)
    assert set(fused.gradients) == set(model.value_head.parameters())


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.policy_head.register_forward_hook(lambda *_: None),
        lambda model: model.policy_head.weight.register_hook(lambda grad: grad),
        lambda model: model.policy_encoder.layers.append(torch.nn.Dropout()),
        lambda model: setattr(model, "value_head", torch.nn.Linear(64, 1, bias=False)),
        lambda model: setattr(model, "value_head", torch.nn.Linear(63, 1)),
        lambda model: setattr(model, "value_encoder", model.policy_encoder),
        lambda model: setattr(model.value_encoder, "activation", "relu"),
        lambda model: torch.nn.utils.parametrizations.weight_norm(model.policy_head),
        lambda model: model.double(),
    ],
)
def test_a_changed_model_is_refused(change):
    model, _ = model_and_batch(Config())
    change(model)
    with pytest.raises(ValueError, match=r"hooks|of your own|needs a|share|has no"):
        FusedMlp(model)


def test_wrong_tensors_never_reach_the_c_code():
    config = Config()
    model, batch = model_and_batch(config)
    losses = FusedLosses(config, [PPO(config, model, None)], FusedMlp(model))
    for steps in [-1], [15]:
        with pytest.raises(IndexError):
            losses.backward(batch, torch.tensor(steps), log=False)
    for wrong in (
        {"obs": batch.obs[..., :2]},
        {"action": batch.action.int()},
        {"advantage": batch.advantage[:1]},
    ):
        with pytest.raises(ValueError, match="needs a"):
            losses.backward(batch.replace(**wrong), torch.arange(3), log=False)
    assert losses.backward(batch.replace(action=batch.action + 99), torch.arange(3), log=False).loss.isnan()
