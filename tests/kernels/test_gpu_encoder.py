"""The encoder's Triton kernels against torch in float64: on a GPU, or on a CPU with TRITON_INTERPRET=1."""

import importlib.util
import os

import pytest
import torch

from ppg_mpi import ImpalaEncoder
from ppg_mpi.kernels import gpu_encoder
from ppg_mpi.machine.encoder_check import TOLERANCES, relative_errors, why_the_kernels_fail

HAS_TRITON = importlib.util.find_spec("triton") is not None
INTERPRETING = HAS_TRITON and os.environ.get("TRITON_INTERPRET") == "1"
on_a_gpu = pytest.mark.skipif(not (HAS_TRITON and torch.cuda.is_available()), reason="needs a GPU and Triton")
interpreted = pytest.mark.skipif(not INTERPRETING, reason="needs Triton and TRITON_INTERPRET=1")
FORMS = [
    pytest.param("cpu", "float32", id="triton-interpreter", marks=interpreted),
    *(pytest.param("cuda", precision, marks=on_a_gpu) for precision in TOLERANCES),
]
ENCODERS = {
    "paper": {},
    "benchmark": {"chans": (16, 16, 32), "blocks": (0, 1, 2), "pool": True, "peaks": True},
    "odd sizes": {"obs_shape": (21, 13, 4), "chans": (5, 40), "blocks": (1, 0), "stride": 2},
}


@pytest.fixture
def also_on_a_cpu(monkeypatch):
    monkeypatch.setattr(gpu_encoder, "takes", lambda frames, chans: gpu_encoder._precision.get())


@pytest.mark.parametrize("name", ENCODERS)
@pytest.mark.parametrize(("device", "precision"), FORMS)
def test_the_map_and_every_gradient_are_torchs(device, precision, name, request):
    if device == "cpu":
        request.getfixturevalue("also_on_a_cpu")
    torch.manual_seed(0)
    encoder = ImpalaEncoder(**ENCODERS[name], kernel="torch").to(device)
    for weight in encoder.parameters():
        weight.data += 0.02 * torch.randn_like(weight)  # The biases start at zero.
    shape = 1 if device == "cpu" else 67, *encoder.obs_shape
    frames = torch.randint(256, shape, dtype=torch.uint8, device=device)
    frames[:, 2:9, :9] = 77  # In a flat region, every value of a pool's window is the maximum.
    with gpu_encoder.using(precision):
        assert "_StackBackward" in str(encoder.last_map(frames).grad_fn.next_functions)
    of_map, *of_gradients = relative_errors(encoder, frames, precision)
    print(f"Errors: {of_map:.2g} in the map, and up to {max(of_gradients):.2g} in a gradient.")
    assert 0 < of_map < TOLERANCES[precision][0]
    assert all(error < TOLERANCES[precision][1] for error in of_gradients), of_gradients


def stack_in_torch(maps, weights, stride):
    x = torch.nn.functional.conv2d(maps.permute(0, 3, 1, 2) / 255, *weights, stride, 1)
    return torch.nn.functional.max_pool2d(x, 3, 2, 1).permute(0, 2, 3, 1)


def with_a_wrong_gradient(maps, weights, stride):
    weight, bias = weights
    return stack_in_torch(maps, [weight, 2 * bias - bias.detach()], stride)


def without_a_compiler(*_):
    raise RuntimeError("Failed to find C compiler")


@pytest.mark.parametrize(
    ("stack", "reason"),
    [
        (stack_in_torch, "None"),
        (lambda *arguments: 1.01 * stack_in_torch(*arguments), "differ from torch"),
        (lambda *arguments: torch.nan * stack_in_torch(*arguments), "differ from torch"),
        (with_a_wrong_gradient, "differ from torch"),
        (without_a_compiler, "C compiler"),
    ],
)
def test_the_check_at_the_start_of_a_run_finds_a_fault(stack, reason, also_on_a_cpu, monkeypatch):
    monkeypatch.setattr(gpu_encoder, "stack", stack)
    encoder = ImpalaEncoder((8, 8, 3), (4,), blocks=(0,), kernel="torch")
    random_state = torch.get_rng_state()
    assert reason in str(why_the_kernels_fail(encoder, "float32"))
    assert torch.equal(torch.get_rng_state(), random_state) and encoder.dense.weight.dtype == torch.float32


def test_a_replaced_convolution_is_noticed():
    encoder = ImpalaEncoder()
    assert encoder.has_its_own_stacks()
    encoder.stack1.entry = torch.nn.Conv2d(16, 32, 3, padding=2, dilation=2)
    assert not encoder.has_its_own_stacks()
