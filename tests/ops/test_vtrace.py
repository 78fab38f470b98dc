"""Every form of vtrace_loss, against expected values and against the plain form in float64.

Triton's form runs on a GPU, or on the CPU when Triton is installed and TRITON_INTERPRET=1.
"""

import contextlib
import ctypes
import importlib
import importlib.util
import json
import math
import mmap
import os
from unittest import mock

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from ppg_mpi.kernels import library
from ppg_mpi.kernels import vtrace as fused
from ppg_mpi.ops.vtrace import vtrace_loss, vtrace_loss_from_log_probs, vtrace_targets
from tests.support import GOLDEN

INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"
HAS_TRITON = importlib.util.find_spec("triton") is not None
HAS_GPU = torch.cuda.is_available()


def needs(form, present, what):
    return pytest.param(form, marks=pytest.mark.skipif(not present, reason=f"needs {what}"))


NATIVE = [
    needs(name, name in library.instruction_sets(), f"the native library and a CPU that runs {name}")
    for name in ("portable", "avx2", "avx512")
]
FUSED = [
    *NATIVE,
    needs("triton-interpreter", HAS_TRITON and INTERPRETING, "Triton and TRITON_INTERPRET=1"),
    needs("triton-cuda", HAS_TRITON and HAS_GPU and not INTERPRETING, "a GPU and Triton"),
]
FORMS = ["torch", needs("torch-cuda", HAS_GPU, "a GPU"), *FUSED]
every_form = pytest.mark.parametrize("form", FORMS)


def selecting(form):
    if form == "triton-interpreter":
        passes = importlib.import_module("ppg_mpi.kernels.vtrace_triton")
        return mock.patch.object(fused, "_passes", lambda device_type: passes)
    if form in library.instruction_sets():
        return mock.patch.dict(os.environ, PPG_MPI_ISA=form)
    return contextlib.nullcontext()


def evaluate(form, inputs, upstream=(1.0, 0.5, -0.25), **settings):
    """The three losses, and the gradients of their weighted sum for the logits and the value."""
    inputs = {name: x.detach().to("cuda" if form.endswith("cuda") else "cpu") for name, x in inputs.items()}
    leaves = [inputs["target_logits"].requires_grad_(), inputs["value"].requires_grad_()]
    with selecting(form):
        losses = vtrace_loss(**inputs, **settings, kernel="torch" if form.startswith("torch") else "fused")
        grads = torch.autograd.grad(sum(u * loss for u, loss in zip(upstream, losses, strict=True)), leaves)
    return [x.detach().cpu().double() for x in (*losses, *grads)]


def converted(inputs, dtype):
    return {name: x.to(dtype) if x.is_floating_point() else x for name, x in inputs.items()}


def assert_close(results, expected):
    """A relative error of 1e-5. Where terms of about 1 cancel, the result may be off by their rounding."""
    rows = expected[3][..., 0].numel()
    for index, (got, want) in enumerate(zip(results, expected, strict=True)):
        rounding = 5e-7 / (rows if index >= 3 else 1)
        assert got.shape == want.shape and got.isfinite().all()
        assert (got - want).norm() <= max(1e-5 * want.norm(), rounding), f"result {index}"


def assert_matches_float64(form, inputs, **options):
    results = evaluate(form, inputs, **options)
    assert_close(results, evaluate("torch", converted(inputs, torch.float64), **options))
    return results


def window(steps=5, batch=3, choices=7, seed=0):
    rng = torch.Generator().manual_seed(seed)
    return dict(
        target_logits=torch.randn(steps, batch, choices, generator=rng),
        behaviour_logits=torch.randn(steps, batch, choices, generator=rng),
        action=torch.randint(choices, (steps, batch), generator=rng),
        value=torch.randn(steps + 1, batch, generator=rng),
        reward=torch.randn(steps, batch, generator=rng),
        weight=torch.rand(steps, batch, generator=rng),
        done=torch.rand(steps, batch, generator=rng) < 0.1,
    )


@every_form
@pytest.mark.parametrize("case", ["defaults", "weighted"])
def test_golden(form, case):
    golden = json.loads((GOLDEN / "vtrace.json").read_text())
    expected = golden["cases"][case]
    inputs = {name: torch.tensor(x) for name, x in golden["inputs"].items()}
    if not expected["use_weight"]:
        del inputs["weight"]
    names = ["policy_loss", "value_loss", "entropy_loss", "grad_target_logits", "grad_value"]
    assert_close(
        evaluate(form, inputs, **expected["settings"]),
        [torch.tensor(expected[name], dtype=torch.float64) for name in names],
    )


shares = st.sampled_from([0, 0.5, 0.9, 0.99, 1])
clips = st.sampled_from([0, 0.7, 1, 1.5, 3])


@every_form
@given(
    shape=st.tuples(st.integers(1, 20), st.integers(1, 20), st.integers(1, 70)),
    seed=st.integers(0, 1000),
    absent=st.sets(st.sampled_from(["weight", "done"])),
    options=st.fixed_dictionaries(
        dict(
            gamma=shares,
            lambda_=shares,
            rho_clip_ratio=clips,
            c_clip_ratio=clips,
            rho_pg_clip_ratio=clips | st.just(math.inf),
            upstream=st.tuples(*[st.sampled_from([0.0, 1.0, -0.3, 2.0])] * 3),
        )
    ),
)
@example(shape=(1, 1, 1), seed=0, absent=set(), options={})
@example(shape=(1, 33, 16), seed=0, absent=set(), options={})
@example(shape=(2, 2, 5000), seed=0, absent=set(), options={})
@example(shape=(300, 2, 3), seed=0, absent={"done"}, options=dict(gamma=1, lambda_=1, c_clip_ratio=1.5))
def test_random_shapes_and_settings(form, shape, seed, absent, options):
    inputs = {name: x for name, x in window(*shape, seed).items() if name not in absent}
    assert_matches_float64(form, inputs, **options)


@every_form
@pytest.mark.parametrize("upstream", [(1, 0, 0), (0, 1, 0), (0, 0, 1)])
def test_each_loss_has_its_own_gradient(form, upstream):
    *_, logits_grad, value_grad = assert_matches_float64(form, window(), upstream=upstream)
    assert value_grad.any() == bool(upstream[1]) and logits_grad.any() != bool(upstream[1])
    assert not value_grad[-1].any()


@every_form
def test_masked_actions_equal_absent_ones(form):
    inputs = window(choices=5)
    wide = dict(inputs, action=inputs["action"] + 17)
    for name in ("target_logits", "behaviour_logits"):
        wide[name] = torch.nn.functional.pad(inputs[name], (17, 3), value=-math.inf)
    expected = evaluate("torch", converted(inputs, torch.float64), upstream=(1, 1, 100))
    expected[3] = torch.nn.functional.pad(expected[3], (17, 3))
    results = evaluate(form, wide, upstream=(1, 1, 100))
    assert_close(results, expected)
    assert not results[3][..., :17].any()


@every_form
@pytest.mark.parametrize("policies", [["target"], ["behaviour"], ["target", "behaviour"]])
def test_a_masked_action_that_was_taken(form, policies):
    inputs = window()
    for policy in policies:
        inputs[f"{policy}_logits"][2, 1, inputs["action"][2, 1]] = -math.inf
    logits_grad = assert_matches_float64(form, inputs, upstream=(1, 1, 0))[3]
    assert logits_grad[2, 1].any() == ("target" not in policies)


@every_form
@pytest.mark.parametrize(("scale", "offset"), [(1, 1e4), (1, -1e4), (1e4, 0), (30, 0)])
def test_huge_logits(form, scale, offset):
    inputs = window(20, 9, 19)
    for name in ("target_logits", "behaviour_logits"):
        inputs[name] = inputs[name] * scale + offset
    assert_matches_float64(form, inputs)


@every_form
@pytest.mark.filterwarnings("ignore:.*invalid value:RuntimeWarning")
@pytest.mark.parametrize("name", ["target_logits", "behaviour_logits", "value", "reward"])
def test_nan_is_not_hidden(form, name):
    inputs = window(choices=40)
    inputs[name].view(-1)[4] = math.nan
    policy_loss, value_loss, _, logits_grad, _ = evaluate(form, inputs)
    assert policy_loss.isnan() and value_loss.isnan() and logits_grad.isnan().any()


@every_form
def test_other_layouts_and_dtypes(form):
    inputs = {name: x.transpose(0, -1).contiguous().transpose(0, -1) for name, x in window().items()}
    assert not any(x.is_contiguous() for x in inputs.values())
    assert_matches_float64(form, inputs)
    inputs.update(
        action=inputs["action"].to(torch.uint8),
        reward=inputs["reward"].double(),
        done=inputs["done"].float(),
        weight=torch.tensor(2).expand(5, 3),
    )
    assert_matches_float64(form, inputs)


@every_form
def test_a_window_equals_its_two_episodes(form):
    inputs = window(steps=8)
    inputs["done"][3] = True
    halves = [
        evaluate(form, {name: x[start : start + 4 + (name == "value")] for name, x in inputs.items()})
        for start in (0, 4)
    ]
    losses = [(first + second) / 2 for first, second in zip(halves[0][:3], halves[1][:3], strict=True)]
    grads = [torch.cat([halves[0][index][:4], halves[1][index]]) / 2 for index in (3, 4)]
    assert_close(evaluate(form, inputs), losses + grads)


@every_form
def test_equal_policies_give_the_targets_of_gae(form):
    inputs = window(steps=12)
    value, reward, done = inputs["value"], inputs["reward"], inputs["done"]
    gae = torch.zeros_like(value)
    for t in reversed(range(12)):
        gae[t] = reward[t] + 0.9 * ~done[t] * (value[t + 1] + 0.8 * gae[t + 1]) - value[t]
    target, _ = vtrace_targets(torch.zeros_like(reward), value, reward, done, gamma=0.9, lambda_=0.8)
    torch.testing.assert_close(target, (value + gae)[:-1])

    inputs["behaviour_logits"] = inputs["target_logits"]
    del inputs["weight"]
    value_grad = evaluate(form, inputs, upstream=(0, 1, 0), gamma=0.9, lambda_=0.8)[4]
    torch.testing.assert_close(-value_grad.float() * reward.numel() / 2, gae)


def test_targets_of_two_steps():
    # Ratios 2 and 0.5. D_1 = 0.5 (1 + 0.5 * 4 - 2) = 0.5 and D_0 = 1.5 (3 + 0.5 * 2 - 1) + 0.5 * 0.8 * 0.5.
    value = torch.tensor([[1.0], [2.0], [4.0]], requires_grad=True)
    target, advantage = vtrace_targets(
        torch.tensor([[2.0], [0.5]]).log(),
        value,
        torch.tensor([[3.0], [1.0]]),
        gamma=0.5,
        lambda_=0.8,
        rho_clip_ratio=1.5,
        rho_pg_clip_ratio=4,
    )
    assert target.flatten().tolist() == pytest.approx([5.7, 2.5])
    assert advantage.flatten().tolist() == pytest.approx([6.5, 0.5])
    assert not target.requires_grad and not advantage.requires_grad


def test_log_probs_give_the_same_losses():
    inputs = window()
    expected = vtrace_loss(**inputs)
    target = torch.distributions.Categorical(logits=inputs.pop("target_logits"))
    behaviour = torch.distributions.Categorical(logits=inputs.pop("behaviour_logits"))
    action = inputs.pop("action")
    policies = target.log_prob(action), behaviour.log_prob(action), target.entropy()
    torch.testing.assert_close(vtrace_loss_from_log_probs(*policies, **inputs), expected)
    with pytest.raises(ValueError, match=r"^entropy must have shape \(5, 3\)"):
        vtrace_loss_from_log_probs(*policies[:2], torch.zeros(5, 3, 1), **inputs)


@pytest.mark.parametrize("kernel", ["auto", "torch"])
def test_only_the_target_logits_and_the_value_get_gradients(kernel):
    inputs = {name: x.requires_grad_(x.is_floating_point()) for name, x in window().items()}
    total, value_loss, _ = vtrace_loss(**inputs, kernel=kernel)
    total += value_loss  # In place, which a view of a shared buffer would refuse.
    total.backward()
    assert [name for name, x in inputs.items() if x.grad is not None] == ["target_logits", "value"]


@pytest.mark.parametrize("form", NATIVE)
def test_threads_change_no_bit(form):
    inputs = window(97, 71, 15)
    alone = assert_matches_float64(form, inputs)
    torch.set_num_threads(3)
    assert all(map(torch.equal, evaluate(form, inputs), alone))


def before_a_forbidden_page(tensor):
    """A copy whose last byte is the last that the process may touch."""
    memory = torch.frombuffer(mmap.mmap(-1, 2 * mmap.PAGESIZE), dtype=torch.uint8)
    guard = ctypes.c_void_p(memory.data_ptr() + mmap.PAGESIZE)
    assert ctypes.CDLL(None).mprotect(guard, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    end = memory[mmap.PAGESIZE - tensor.nbytes : mmap.PAGESIZE]
    return end.view(tensor.dtype).view(tensor.shape).copy_(tensor)


@pytest.mark.parametrize("form", NATIVE)
@pytest.mark.parametrize("shape", [(1, 1, 1), (5, 3, 2), (7, 7, 1), (2, 17, 19)])
def test_nothing_past_a_tensors_end_is_touched(form, shape):
    inputs = window(*shape)
    inputs["done"] = inputs["done"].float()
    guarded = {name: before_a_forbidden_page(x) for name, x in inputs.items()}
    new_empty = torch.Tensor.new_empty
    with mock.patch.object(torch.Tensor, "new_empty", lambda *a: before_a_forbidden_page(new_empty(*a))):
        results = evaluate(form, guarded)
    assert all(map(torch.equal, results, evaluate(form, inputs)))


@pytest.mark.parametrize("form", FUSED)
def test_auto_is_fused_and_allocates_only_the_gradient(form):
    device = "cuda" if form.endswith("cuda") else "cpu"
    inputs = {name: x.to(device) for name, x in window(choices=1000).items()}
    logits = inputs["target_logits"].requires_grad_()
    with selecting(form), torch.autograd.profiler.profile(profile_memory=True) as profile:
        sum(vtrace_loss(**inputs)).backward()
    sizes = [max(e.self_cpu_memory_usage, e.self_device_memory_usage) for e in profile.function_events]
    assert logits.nbytes <= sum(size for size in sizes if size > 0) < 1.5 * logits.nbytes


def test_a_gradient_on_huge_pages_matches_the_plain_one():
    inputs = window(choices=1 + 2**20 // window()["action"].numel())
    logits = inputs["target_logits"].requires_grad_()
    (fast,), (plain,) = (
        torch.autograd.grad(sum(vtrace_loss(**inputs, kernel=kernel)), logits)
        for kernel in ("fused", "torch")
    )
    assert (fast - plain).norm() <= 1e-5 * plain.norm()


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_other_dtypes_fall_back_on_torch(dtype):
    inputs = converted(window(), dtype)
    losses = vtrace_loss(**inputs)
    assert losses.value_loss.dtype == torch.promote_types(dtype, torch.float32)
    expected = vtrace_loss(**converted(inputs, torch.float64))
    torch.testing.assert_close(losses, expected, check_dtype=False)
    with pytest.raises(ValueError, match=f"target_logits is {dtype}; convert"):
        vtrace_loss(**inputs, kernel="fused")


def test_a_missing_library_falls_back_on_torch(monkeypatch):
    monkeypatch.setattr(library, "why_unavailable", lambda: "the native library is not built")
    monkeypatch.setattr(fused, "_passes", fused._passes.__wrapped__)
    assert vtrace_loss(**window()) == vtrace_loss(**window(), kernel="torch")
    with pytest.raises(ValueError, match="not built"):
        vtrace_loss(**window(), kernel="fused")


@pytest.mark.parametrize("kernel", ["auto", "torch"])
@pytest.mark.parametrize(
    ("name", "bad"),
    [
        ("target_logits", torch.zeros(5, 3)),
        ("target_logits", torch.zeros(0, 3, 7)),
        ("behaviour_logits", torch.zeros(5, 3, 6)),
        ("action", torch.zeros(3, 5, dtype=torch.long)),
        ("action", torch.zeros(5, 3)),
        ("action", torch.full((5, 3), 7)),
        ("action", torch.full((5, 3), -1)),
        ("value", torch.zeros(5, 3)),
        ("value", torch.zeros(6, 3, device="meta")),
        ("reward", torch.zeros(5, 3, 1)),
        ("reward", None),
        ("weight", torch.zeros(3)),
        ("done", torch.zeros(5, 3).numpy()),
        ("gamma", 1.5),
        ("lambda_", math.nan),
        ("c_clip_ratio", -1),
        ("kernel", "fast"),
    ],
)
def test_bad_arguments_are_named(kernel, name, bad):
    with pytest.raises(ValueError, match=f"^{name} "):
        vtrace_loss(**{**window(), "kernel": kernel, name: bad})
