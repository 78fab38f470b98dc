"""Every implementation of Update, against the formulas in float64 under plain autograd."""

import copy
import math

import pytest
import torch
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from ppg_mpi import Config, ImpalaEncoder
from ppg_mpi.data.batch import Minibatch
from ppg_mpi.kernels import library
from ppg_mpi.machine import graphs
from ppg_mpi.models.build import frozen_copy
from ppg_mpi.models.phasic import EVERYTHING, LAST_MAP
from ppg_mpi.training import objectives
from ppg_mpi.training.captured_update import CapturedUpdate
from ppg_mpi.training.fused_update import FusedUpdate
from ppg_mpi.training.update import AutogradUpdate, Update
from tests.machine.imitated_graphs import Imitation
from tests.training import made_up

# Each with its `kernel` setting and its instruction set.
IMPLEMENTATIONS = [
    (AutogradUpdate, "torch", ""),
    (CapturedUpdate, "torch", ""),
    *[(AutogradUpdate, "fused", isa) for isa in library.instruction_sets()[-1:]],
    *[(FusedUpdate, "fused", isa) for isa in library.instruction_sets()],
]
ARCHS = st.sampled_from(["dual", "shared", "detach"])
MLPS = st.fixed_dictionaries(
    {
        "hidden_sizes": st.lists(st.integers(1, 40), min_size=1, max_size=3),
        "activation": st.sampled_from(["tanh", "relu", "elu", "silu"]),
        "arch": ARCHS,
        "normalize_obs": st.booleans(),
    }
)
IMPALAS = st.fixed_dictionaries(
    {
        "encoder": st.sampled_from(["impala", "impala-gap", "impala-peak"]),
        "arch": ARCHS,
        "last_action": st.booleans(),
    }
)
BENCHMARKS = st.fixed_dictionaries(
    {
        "encoder": st.just("impala-peak"),
        "arch": ARCHS,
        "last_action": st.booleans(),
        "change_coef": st.just(0.7),
    }
)
LOSS_SETTINGS = st.fixed_dictionaries(
    {
        "clip_param": st.sampled_from([0, 0.2]),
        "clip_value": st.sampled_from([None, 0.3]),
        "imp_samp_max": st.sampled_from([0, 1.3]),
        "entcoef": st.sampled_from([0, 0.3]),
        "kl_penalty": st.sampled_from([0, 0.7]),
        "micro_batch": st.sampled_from([5, 1000]),
    }
)
WIDE = {"hidden_sizes": [70, 301, 270], "activation": "elu"}  # Its weights are copied for the backward pass.
BENCHMARK = {"encoder": "impala-peak", "arch": "shared", "last_action": True, "change_coef": 0.7}


def in_float64(model):
    model = copy.deepcopy(model).double()
    for module in model.modules():
        if isinstance(module, ImpalaEncoder):
            module.kernel = "torch"
    return model


def expected_terms(config, model, ewma, losses, batch):
    """The loss and the logged terms, for a batch that has only real steps."""
    batch = batch.map(lambda tensor: tensor.double() if tensor.is_floating_point() else tensor)
    outputs = model.run(batch, EVERYTHING | LAST_MAP if config.change_coef else EVERYTHING)
    distribution = model.distribution
    exact_kl = distribution.kl(batch.old_policy, outputs.policy).mean()
    error = (outputs.value - batch.target) ** 2
    if losses == "distil":
        aux_error = (outputs.aux_value - batch.target) ** 2
        terms = {"pol_distance": exact_kl, "vf_aux": aux_error.mean() / 2, "vf_true": error.mean() / 2}
        return config.beta_clone * exact_kl + terms["vf_aux"] + config.vf_true_weight * terms[
            "vf_true"
        ], terms

    loss = 0
    terms = {}
    if "policy" in losses:
        now, entropy = distribution.log_prob_and_entropy(outputs.policy, batch.action)
        proximal = distribution.log_prob(ewma.run(batch).policy, batch.action) if ewma else batch.proximal
        capped = (now - batch.log_prob).exp() > (config.imp_samp_max or math.inf)
        behaviour = torch.where(capped, now.detach() - math.log(config.imp_samp_max or 1), batch.log_prob)
        ratio = (now - proximal).exp()
        clipped = ratio.clamp(1 - config.clip_param, 1 + config.clip_param) if config.clip_param else ratio
        gain = torch.minimum(ratio * batch.advantage, clipped * batch.advantage)
        pg = -((proximal - behaviour).exp() * gain).mean()
        kl = ((now - proximal) ** 2).mean() / 2
        loss = pg - config.entcoef * entropy.mean() + config.kl_penalty * kl
        terms = {
            "entropy": entropy.mean(),
            "negent": -config.entcoef * entropy.mean(),
            "pg": pg,
            "pi_kl": config.kl_penalty * kl,
            "clipfrac": (clipped != ratio).double().mean(),
            "approxkl": kl,
            "imp_samp_clipfrac": capped.double().mean(),
            "loss_pi": loss,
            "kl": exact_kl,
        }
    if "policy" in losses and config.change_coef:
        known = batch.change[:, 0, 0] >= 0
        by_action = model.change_head(outputs.last_map[known, 0].transpose(1, 2))
        predicted = by_action[torch.arange(len(by_action)), :, batch.action[known, 0]] + by_action[..., -1]
        target = batch.change[known, 0]
        share = predicted.sum()  # With no target it is 0, and so is the head's gradient.
        if known.any():
            share = ((predicted - target) ** 2).mean() / (target.var(correction=0) + 1e-4)
        terms["change_unexplained"] = share
        loss = loss + config.change_coef * share
    if "value" in losses:
        if config.clip_value:
            near = outputs.value.clamp(batch.value - config.clip_value, batch.value + config.clip_value)
            error = torch.maximum(error, (near - batch.target) ** 2)
        terms["loss_vf"] = config.vfcoef * error.mean()
        loss = loss + terms["loss_vf"]
    return loss, {f"Opt/{name}": term for name, term in terms.items()}


def objectives_for(config, model, ewma, losses):
    made = []
    if "policy" in losses:
        made.append(objectives.PPO(config, model, ewma))
    if "policy" in losses and config.change_coef:
        made.append(objectives.ChangePrediction(config, model))
    if "value" in losses:
        made.append(objectives.ValueRegression(config))
    return made or [objectives.Distillation(config, model)]


@pytest.mark.parametrize(("implementation", "kernel", "isa"), IMPLEMENTATIONS)
@pytest.mark.filterwarnings("error:The CUDA graph")
@settings(max_examples=60)
@example(WIDE, {}, 270, "box", 12, 100, "policy value", 1)
@example(BENCHMARK, {"micro_batch": 5}, 1, "discrete", 5, 7, "ewma policy value", 1)
@example(BENCHMARK, {"micro_batch": 1000}, 1, "masked", 5, 100, "policy value", 0.6)
@given(
    shape=MLPS | IMPALAS | BENCHMARKS,
    options=LOSS_SETTINGS,
    inputs=st.integers(1, 20),
    kind=st.sampled_from(["discrete", "masked", "box", "bounded"]),
    size=st.integers(1, 18),
    length=st.sampled_from([1, 7, 70]),
    losses=st.sampled_from(["policy", "value", "policy value", "ewma policy value", "distil"]),
    share_real=st.sampled_from([1, 0.6]),
)
def test_the_gradient_and_the_logged_terms_are_those_of_the_formulas(
    implementation, kernel, isa, shape, options, inputs, kind, size, length, losses, share_real
):
    is_image = "encoder" in shape
    if (
        shape.get("last_action")
        or shape.get("change_coef")
        or (losses == "distil" and implementation is FusedUpdate)
    ):
        kind = kind if kind == "masked" else "discrete"
    sizes = made_up.SMALL_IMPALA if is_image else {}
    config = Config(**shape, **sizes, **options, kernel=kernel, beta_clone=3, vf_true_weight=0.4)
    spec = made_up.FRAMES if is_image else made_up.vectors(inputs)
    # The change is measured against the variance within a pass, and the passes would hold other steps.
    in_passes = config.change_coef and config.micro_batch == 5
    share_real = 1 if in_passes else share_real
    is_captured = implementation is CapturedUpdate
    if is_captured and config.micro_batch == 5:
        length = min(length, 7)  # Six passes show as much as sixty, and recording one is slow.

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PPG_MPI_ISA", isa)
        patch.setattr(graphs, "recorder_for", lambda device: Imitation() if is_captured else None)
        patch.setattr(graphs, "WARM_UP_CALLS", 1)
        model = made_up.make_model(config, spec, kind, size)
        ewma = made_up.perturbed(frozen_copy(model)) if "ewma" in losses else None
        minibatches = []
        for worker in 0, 1:
            batch = made_up.make_batch(model, spec, length, kind == "masked", worker, share_real)
            steps = torch.randperm(3 * length)[: 2 * length + worker, None]
            minibatches.append(Minibatch(batch, steps, int(batch.real.flatten()[steps].sum())))
        total = sum(minibatch.real_steps for minibatch in minibatches)
        assume(total)
        learner = made_up.make_learner(config, model, spec, objectives_for(config, model, ewma, losses))
        if ewma:
            learner.runtime.prepare(ewma)
        update = implementation(learner)
        update.step(minibatches, log=True)

    wide = in_float64(model)
    wide_ewma = ewma and in_float64(ewma)
    expected = {}
    parts = [minibatch.gather() for minibatch in minibatches]
    if is_captured:  # It takes the workers as one batch.
        both = {name: torch.cat([getattr(part, name) for part in parts]) for name in parts[0].tensors()}
        parts = [parts[0].replace(**both)]
    for part in parts:
        real = part.real.flatten().nonzero()[:, 0]
        for some in real.split(5 if in_passes else len(real)) if len(real) else ():
            loss, terms = expected_terms(config, wide, wide_ewma, losses, part.rows(some))
            (loss * len(some) / total).backward()
            for name, term in terms.items():
                expected[name] = expected.get(name, 0) + term.item() * len(some) / total
    logged = update.metrics()
    assert list(logged) == list(expected)
    assert logged == pytest.approx(expected, rel=1e-4, abs=2e-5)
    gradients = learner.solver.optimizer.gradients
    found = {
        name: gradients[weight].double() for name, weight in model.named_parameters() if weight in gradients
    }
    wanted = {name: weight.grad for name, weight in wide.named_parameters() if weight.grad is not None}
    torch.testing.assert_close(found, wanted, atol=2e-5, rtol=1e-4)


def test_no_implementation_is_left_out():
    known = {*Update.__subclasses__(), *AutogradUpdate.__subclasses__(), *FusedUpdate.__subclasses__()}
    assert {kind for kind, _, _ in IMPLEMENTATIONS} == known or library.why_unavailable()


@pytest.mark.parametrize(
    ("ratio", "advantage", "options", "loss", "slope"),
    [
        (1.5, 1, {}, -1.2, 0),
        (1.5, -1, {}, 1.5, 1.5),
        (0.5, -1, {}, 0.8, 0),
        (1.5, 1, {"clip_param": 0}, -1.5, -1.5),
        (1.5, -1, {"clip_param": 0, "imp_samp_max": 1.25}, 1.25, 1.25),
    ],
)
def test_the_clipped_loss_by_hand(ratio, advantage, options, loss, slope):
    """`slope` is by the action's log-probability. At even odds, its logit has half of that."""
    config = Config(entcoef=0, **options)
    spec = made_up.vectors(1)
    model = made_up.make_model(config, spec, size=2)
    batch = made_up.make_batch(model, spec, length=1).rows(slice(1))
    logits = torch.zeros(1, 1, 2, requires_grad=True)
    one = torch.ones(1, 1)
    batch = batch.replace(action=0 * batch.action, log_prob=one * math.log(0.5 / ratio), proximal=None)
    outputs = model.run(batch)._replace(policy=logits)
    terms = objectives.PPO(config, model)(batch.replace(advantage=one * advantage), outputs, log=False)
    terms.loss.backward()
    assert (terms.loss.item(), 2 * logits.grad[0, 0, 0].item()) == pytest.approx((loss, slope))
